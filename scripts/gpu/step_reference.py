"""Greedy replies on the device, against what transformers, peft and the CPU compute in f32."""

import json
from typing import Any

import pooling
from agreement import Agreement, token_ids
from fixture import Fixture, Model, together
from results import require
from server import TINY, Server

FORMS = ["bf16", "q4", "q8"]
ADAPTERS = TINY.with_name("adapters")
CPU_FAMILIES = {"starcoder2"}
# The files of recorded replies, with the settings to load their checkpoints with. The newer families are held in f32,
# because in so narrow a model the rounding of bf16 can send a token to another expert.
RECORDINGS: dict[str, dict[str, str]] = {"greedy.jsonl": {}, "families.jsonl": {"dtype": "f32"}}


async def run(fixture: Fixture) -> None:
    await tiny_checkpoints(fixture)
    async with fixture.attempt("reference: tiny that pool"):
        await pooling.check(fixture)
    async with fixture.attempt(check := "reference: tiny adapters"):
        (await tiny_adapters(fixture)).record(fixture.report, check)
    # The `cpu` back end rounds the inputs of quantized products to 8 bits, while candle computes in f32.
    cpu = await fixture.start_server("cpu", "--device=cpu", "--backend=candle", "--max-loaded-models=1")
    for form in FORMS:
        async with fixture.attempt(check := f"reference: two layers in {form}"):
            (await against_cpu(fixture, cpu, fixture.two_layers(form))).record(fixture.report, check)
    await (await fixture.shared_server()).unload_all()


async def against_cpu(fixture: Fixture, cpu: Server, model: Model) -> Agreement:
    """The CPU scores the device's own reply, which is faster than decoding and lets every position be compared."""
    text = model.shape.prompt_text(fixture.random, fixture.sizes.reference_prompt_tokens)
    details = await (await fixture.serving(model)).generate_scored(model.name, text, fixture.sizes.checked_tokens)
    await fixture.register(cpu, model)
    scores = (await cpu.complete(model.name, token_ids(details), 0, echo=True, logprobs=1))["choices"][0]["logprobs"]
    logprobs, likeliest = scores["token_logprobs"][1:], scores["top_logprobs"][1:]
    gaps = [max(top.values()) - logprob for top, logprob in zip(likeliest, logprobs, strict=True)]
    return Agreement.of_scored(details, logprobs, gaps)


async def tiny_checkpoints(fixture: Fixture) -> None:
    """Each checkpoint is judged alone. Those that pass share a row, which shows the worst of them."""
    cases = [
        {**json.loads(line), "settings": settings}
        for file, settings in RECORDINGS.items()
        for line in (TINY / file).read_text().splitlines()
    ]
    names = list(dict.fromkeys(case["model"] for case in cases))
    passed = {}
    for name in names:
        # A server that cannot start ends the step, instead of failing again for each checkpoint.
        server, check = await fixture.shared_server(), f"reference: tiny {name}"
        async with fixture.attempt(check):
            agreement = await tiny_checkpoint(fixture, server, name, [case for case in cases if case["model"] == name])
            if agreement.holds():
                passed[name] = agreement
            else:
                agreement.record(fixture.report, check)
    if passed:
        worst = max(passed, key=lambda name: passed[name].largest)
        passed[worst].record(fixture.report, f"reference: {len(passed)} of {len(names)} tiny, at worst {worst}")


async def tiny_checkpoint(fixture: Fixture, server: Server, name: str, cases: list[Any]) -> Agreement:
    await server.call("PUT", f"/models/{name}", {"source": str(TINY / name), **cases[0]["settings"]})
    agreement = await follow_cases(fixture, server, cases)
    await fixture.require_device(server, name, "cpu" if name in CPU_FAMILIES else fixture.device)
    await server.unload(name)
    return agreement


async def tiny_adapters(fixture: Fixture) -> Agreement:
    """These adapters share the tiny Llama, and differ in their ranks and targets."""
    server, cases = await fixture.shared_server(), []
    for case in map(json.loads, (ADAPTERS / "greedy.jsonl").read_text().splitlines()):
        name, folder = f"adapter-{case['model']}", ADAPTERS / case["model"]
        await server.call("PUT", f"/models/{name}", {"source": str(TINY / "llama3"), "adapter": str(folder)})
        cases.append({**case, "model": name})
    agreement = await follow_cases(fixture, server, cases)
    await fixture.require_device(server, cases[0]["model"], fixture.device)
    await server.unload_all()
    return agreement


async def follow_cases(fixture: Fixture, server: Server, cases: list[Any]) -> Agreement:
    """The cases run together and then alone, which shows a race between the blocks of a kernel."""
    agreement = Agreement()

    async def generate(case: Any) -> Any:
        count = len(case["ids"][: fixture.sizes.checked_tokens])
        return (await server.generate(case["model"], case["prompt"], count))["tokens"]

    async def follow(case: Any) -> Any:
        pieces = await server.call("POST", "/tokenize", {"model": case["model"], "inputs": case["prompt"]})
        require([piece["id"] for piece in pieces] == case["prompt_ids"], "the prompt was tokenized differently")
        tokens = await generate(case)
        agreement.add_reply(tokens, case["ids"][: fixture.sizes.checked_tokens], case["logprobs"], case["margins"])
        return tokens

    batched = await together(map(follow, cases))
    if cases[0]["model"] not in CPU_FAMILIES:
        require(batched == [await generate(case) for case in cases], "a reply depends on its batch")
    return agreement
