"""An HTTP client that is cheap enough to time thousands of tokens a second on one thread."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

from results import Failure, require


@dataclass(frozen=True)
class Timing:
    """When a request was sent, and when each of its tokens arrived."""

    sent: float
    arrivals: list[float]


class Client:
    def __init__(self, port: int):
        self.port = port

    @asynccontextmanager
    async def send(self, method: str, path: str, body: object) -> AsyncIterator[asyncio.StreamReader]:
        """Gives the reply's body. Under HTTP/1.0 that is never chunked, and ends with the connection."""
        content = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            writer.write(head.encode() + content)
            try:
                status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
            except asyncio.IncompleteReadError:
                raise Failure(f"{method} {path} got no answer") from None
            if status >= 300:
                raise Failure(f"{method} {path} answered {status}: {(await reader.read()).decode()}")
            yield reader

    async def call(self, method: str, path: str, body: object = None) -> Any:
        async with self.send(method, path, body) as reader:
            return json.loads(await reader.read() or "null")

    async def status(self) -> Any:
        return await self.call("GET", "/status")

    async def model_status(self, model: str) -> Any:
        return next(entry for entry in (await self.status())["models"] if entry["name"] == model)

    async def unload(self, model: str) -> None:
        await self.call("POST", "/models/unload", {"model": model})

    async def unload_all(self, keep: str | None = None) -> None:
        for model in (await self.status())["models"]:
            if model["name"] != keep and model["state"] != "unloaded":
                await self.unload(model["name"])

    async def generate(self, model: str, text: str, tokens: int, **parameters: object) -> Any:
        """The details of a greedy reply from TGI's route, which alone gives token ids."""
        parameters = {"max_new_tokens": tokens, "details": True, **parameters}
        reply = await self.call("POST", "/generate", {"model": model, "inputs": text, "parameters": parameters})
        return reply["details"]

    async def generate_scored(self, model: str, text: str, tokens: int) -> Any:
        """Like `generate`, with the log-probabilities of the prompt too."""
        details = await self.generate(model, text, tokens, decoder_input_details=True)
        require(len(details["tokens"]) == tokens, f"a reply had {len(details['tokens'])} of its {tokens} tokens")
        return details

    async def complete(self, model: str, prompt: list[int], tokens: int, **options: object) -> Any:
        return await self.call("POST", "/v1/completions", completion(model, prompt, tokens, options))

    async def timed_stream(self, model: str, prompt: list[int], tokens: int, **options: object) -> Timing:
        """Events are parsed only after the last has come, so that parsing delays no reading."""
        body = completion(model, prompt, tokens, {**options, "stream": True, "stream_options": {"include_usage": True}})
        sent, lines = time.perf_counter(), []
        async with self.send("POST", "/v1/completions", body) as reader:
            unfinished = b""
            while data := await reader.read(1 << 16):
                now = time.perf_counter()
                *finished, unfinished = (unfinished + data).split(b"\n")
                lines += [(now, line) for line in finished]
        events = [(arrival, event) for arrival, line in lines if (event := parse_event(line))]
        arrivals = [arrival for arrival, event in events if event["choices"]]
        require(len(arrivals) == tokens, f"a stream had {len(arrivals)} of its {tokens} tokens")
        cached_tokens = events[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        require(cached_tokens == 0, "a timed prompt came from the prefix cache")
        return Timing(sent, arrivals)

    async def stream_until(
        self, model: str, prompt: list[int], tokens: int, hangs_up: Callable[[int], bool], **options: object
    ) -> None:
        """After each token, `hangs_up` is given the count so far."""
        body = completion(model, prompt, tokens, {**options, "stream": True})
        async with self.send("POST", "/v1/completions", body) as reader:
            count = 0
            async for line in reader:
                if parse_event(line) and hangs_up(count := count + 1):
                    return
        raise Failure(f"a stream ended after {count} tokens, before its client hung up")


def completion(model: str, prompt: list[int], tokens: int, options: dict[str, object]) -> dict[str, object]:
    return {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, **options}


def sampled(seed: int) -> dict[str, Any]:
    return {"temperature": 1.0, "top_p": 0.9, "seed": seed}


def parse_event(line: bytes) -> Any:
    if not line.startswith(b"data: {"):
        return None
    event = json.loads(line.removeprefix(b"data: "))
    if "error" in event:
        raise Failure(f"a stream failed: {event['error']}")
    return event
