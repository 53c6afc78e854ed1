"""A server with two models and a budget that holds one."""

import time
from dataclasses import dataclass
from typing import Any, Self

import checkpoints
from fixture import Fixture, Model
from results import require
from server import Server


@dataclass
class Swapper:
    fixture: Fixture
    server: Server
    # The first is the one that was used last.
    names: list[str]
    weights_bytes: int
    prompt: list[int]
    expected: Any = None

    @classmethod
    async def start(cls, fixture: Fixture, model: Model, name: str) -> Self:
        weights_bytes = checkpoints.bf16_bytes(model.shape.tensors())
        shared = await fixture.serving(model)
        await shared.unload_all(keep=model.name)
        memory = ledger(fixture, await shared.status())
        await shared.unload_all()
        # The spare part is for KV pages, and is too small for a second copy of the weights.
        budget_bytes = memory["used"] - memory["prefix_cache"] + weights_bytes * 3 // 4
        limit = "--max-loaded-models=1" if fixture.device == "cpu" else f"--gpu-memory={budget_bytes}"
        server = await fixture.start_server(name, f"--device={fixture.device}", limit)
        await server.unload_all()
        await fixture.register(server, model)
        await server.call("PUT", "/models/other", {"source": str(checkpoints.link(await fixture.checkpoint(model)))})
        return cls(fixture, server, [model.name, "other"], weights_bytes, fixture.prompt(4))

    async def check_reply(self) -> None:
        """Both models have the same weights, so every reply must equal the first, to the bit."""
        reply = (await self.server.complete(self.names[0], self.prompt, 1, logprobs=5))["choices"]
        self.expected = self.expected or reply
        require(reply == self.expected, f"a reply changed from {self.expected} to {reply}")

    async def swap(self) -> float:
        """The seconds from a request for the model that is not loaded until its first token."""
        self.names.reverse()
        loads = (await self.server.model_status(self.names[0]))["loads"]
        started = time.perf_counter()
        await self.check_reply()
        seconds = time.perf_counter() - started
        loaded, evicted = [await self.server.model_status(name) for name in self.names]
        require(loaded["loads"] == loads + 1 and evicted["state"] == "unloaded", f"no swap: {loaded}, {evicted}")
        await self.fixture.require_device(self.server, self.names[0], self.fixture.device)
        return seconds


def ledger(fixture: Fixture, status: Any) -> Any:
    return status["memory" if fixture.device == "cpu" else "gpu_memory"]
