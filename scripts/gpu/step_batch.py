"""A reply is the same to the bit whatever else the server is doing, and sampling keeps to a mask."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from client import sampled
from fixture import Fixture, Model, together
from results import require
from server import Server

FORMS = ["bf16", "q4"]

# The other streams must outlast the replies that are compared.
CROWD_TOKENS = 4096

NAME_PATTERN = "^[a-z ]{6,12}$"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": NAME_PATTERN},
        "age": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


async def run(fixture: Fixture) -> None:
    # A server that cannot start ends the step, instead of failing again for each check.
    await fixture.shared_server()
    for form in FORMS:
        async with fixture.attempt(f"batch: {form}"):
            await invariance(fixture, fixture.full(form))
    async with fixture.attempt("batch: JSON schema"):
        await schema(fixture, fixture.full("bf16"))


async def invariance(fixture: Fixture, model: Model) -> None:
    sizes, server = fixture.sizes, await fixture.serving(model)
    # The odd lengths leave the last page and the last tile of each prompt partly filled.
    lengths = {"short": sizes.short_prompt_tokens - 1, "long": sizes.prefill_tokens + 3}
    probes = {
        f"{kind} {length}": (fixture.prompt(tokens), options)
        for length, tokens in lengths.items()
        for kind, options in {"greedy": {}, "sampled": sampled(1)}.items()
    }

    async def ask(probe: str, **changes: object) -> Any:
        prompt, options = probes[probe]
        return await server.complete(model.name, prompt, sizes.checked_tokens, **{"logprobs": 2, **options, **changes})

    def record(situation: str, replies: list[Any], key: str = "logprobs") -> None:
        pairs = zip(probes, replies, strict=True)
        changed = [probe for probe, reply in pairs if choice(reply)[key] != choice(alone[probe])[key]]
        measured = f"changed: {', '.join(changed)}" if changed else f"{len(replies)} greedy and sampled replies equal"
        fixture.report.correctness(f"batch: {model.form} {situation}", measured, "as alone", not changed)

    alone = {probe: await ask(probe) for probe in probes}
    for reply in alone.values():
        logprobs = choice(reply)["logprobs"]["token_logprobs"]
        require(len(logprobs) == sizes.checked_tokens and None not in logprobs, f"a reply is unsound: {logprobs}")
    other_seed = await ask("sampled short", seed=2)
    require(choice(other_seed)["text"] != choice(alone["sampled short"])["text"], "two seeds gave the same reply")

    cached = [await ask(probe) for probe in probes]
    require(cached_tokens(cached[-1]), "a repeated prompt did not come from the prefix cache")
    record("from the prefix cache", cached)
    record("without log-probabilities", await together(ask(probe, logprobs=None) for probe in probes), "text")

    # Unloading empties the prefix cache, so that the prompts too are computed among the others.
    await server.unload(model.name)
    server = await fixture.serving(model)
    async with crowd(fixture, server, model):
        crowded = await together(map(ask, probes))
    require(not any(map(cached_tokens, crowded)), "the prefix cache outlived its model")
    record(f"among {sizes.streams} others", crowded)


@asynccontextmanager
async def crowd(fixture: Fixture, server: Server, model: Model) -> AsyncIterator[None]:
    """Greedy and sampled streams of unequal lengths, which all decode from before the block until after it."""
    decoding: set[int] = set()

    async def stream(index: int) -> None:
        def note(_: int) -> bool:
            decoding.add(index)
            return False

        prompt = fixture.prompt(fixture.random.randint(1, 4 * fixture.sizes.short_prompt_tokens))
        await server.stream_until(model.name, prompt, CROWD_TOKENS, note, **(sampled(index) if index % 2 else {}))

    streams = asyncio.create_task(together(map(stream, range(fixture.sizes.streams))))
    try:
        while len(decoding) < fixture.sizes.streams and not streams.done():
            await asyncio.sleep(0.005)
        yield
        if streams.done():
            await streams
    finally:
        streams.cancel()


async def schema(fixture: Fixture, model: Model) -> None:
    server, prompt = await fixture.serving(model), fixture.prompt(fixture.sizes.short_prompt_tokens)
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    replies = await together(
        server.complete(model.name, prompt, 300, response_format=response_format, **sampled(seed))
        for seed in range(fixture.sizes.streams // 2)
    )
    texts = [choice(reply)["text"] for reply in replies]
    for text in texts:
        require(fits_schema(text), f"a reply broke the schema: {text!r}")
    measured = f"{len(texts)} sampled replies fit, {len(set(texts))} distinct"
    fixture.report.correctness("batch: JSON schema", measured, "fit, and vary", len(set(texts)) > 1)


def fits_schema(text: str) -> bool:
    try:
        value = json.loads(text)
        return len(value) == 2 and bool(re.fullmatch(NAME_PATTERN, value["name"])) and value["age"] in range(10, 100)
    except (ValueError, KeyError, TypeError):
        return False


def choice(reply: Any) -> Any:
    return reply["choices"][0]


def cached_tokens(reply: Any) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
