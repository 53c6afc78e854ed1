"""The whole model beside transformers on the same weights, for speed and for agreement."""

from agreement import Agreement, token_ids
from fixture import Fixture
from step_speed import greedy_rate

SPEED_TARGET = 3.0


async def run(fixture: Fixture) -> None:
    sizes, report, model, peer = fixture.sizes, fixture.report, fixture.full("bf16"), fixture.peers["transformers"]
    if peer.missing:
        return report.skip("transformers", (await peer.ask())["skipped"])
    await fixture.wait_for_checkpoints()
    rate = await greedy_rate(fixture, model, sizes.streams)
    server = await fixture.serving(model)
    text = model.shape.prompt_text(fixture.random, sizes.reference_prompt_tokens)
    details = await server.generate_scored(model.name, text, sizes.timed_tokens)

    # The peer needs the GPU's memory, most of all for the weights in f32.
    await server.unload_all()
    answer = await peer.ask(
        folder=str(await fixture.checkpoint(model)),
        prompts=[fixture.prompt(sizes.short_prompt_tokens) for _ in range(sizes.streams)],
        tokens=sizes.timed_tokens,
        repeats=sizes.repeats,
        scored=token_ids(details),
    )
    if "skipped" in answer:
        return report.skip("transformers", answer["skipped"])

    name, peer_rate = f"transformers {answer['version']}", answer["tokens_per_second"]
    measured = f"{rate:,.0f} tok/s against {peer_rate:,.0f}, {rate / peer_rate:.2f}x"
    report.speed(f"{name}: {sizes.streams} streams", measured, f"{SPEED_TARGET}x", rate >= SPEED_TARGET * peer_rate)
    Agreement.of_scored(details, answer["logprobs"], answer["gaps"]).record(report, f"{name}: all layers, against f32")
