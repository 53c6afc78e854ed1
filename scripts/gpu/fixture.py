"""What the steps share: sizes, checkpoints, servers, the driver and the report."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import checkpoints
import random_llama
from driver import Driver
from peer_process import PeerProcess
from random_llama import Shape
from results import Failure, Report, progress, require
from server import Server

T = TypeVar("T")


@dataclass(frozen=True)
class Sizes:
    shape: Shape = random_llama.LLAMA_3_8B
    streams: int = 32
    few_streams: int = 8
    short_prompt_tokens: int = 32
    reference_prompt_tokens: int = 300
    prefill_tokens: int = 2048
    long_prompt_tokens: int = 4096
    checked_tokens: int = 24
    timed_tokens: int = 64
    repeats: int = 3
    copy_bytes: int = 1 << 30
    product_size: int = 8192
    timed_swaps: int = 5
    drift_swaps: int = 100
    cancellations: int = 1000


SMALL = Sizes(
    shape=random_llama.SMALL,
    streams=4,
    few_streams=2,
    short_prompt_tokens=4,
    reference_prompt_tokens=36,
    prefill_tokens=36,
    long_prompt_tokens=40,
    checked_tokens=4,
    timed_tokens=6,
    repeats=1,
    copy_bytes=1 << 20,
    product_size=128,
    timed_swaps=2,
    drift_swaps=4,
    cancellations=8,
)


@dataclass(frozen=True)
class Model:
    """`form` is `bf16`, `q8` or `q4`."""

    form: str
    shape: Shape

    @property
    def name(self) -> str:
        return f"{self.form}-{self.shape.layers}-layers"


@dataclass(frozen=True)
class Ceilings:
    memory_bytes_per_second: float
    bus_bytes_per_second: float


class Fixture:
    def __init__(self, binary: Path, device: str, is_small: bool, work_dir: Path):
        self.binary, self.device, self.is_small, self.work_dir = binary, device, is_small, work_dir
        self.sizes, self.report = SMALL if is_small else Sizes(), Report(self.log_tail)
        # One generator serves all steps, so no prompt repeats and comes from the prefix cache by accident.
        self.random = random.Random(0)
        self.peers: dict[str, PeerProcess] = {}
        self.rates: dict[tuple[Model, int], float] = {}
        self.servers: list[Server] = []
        self.started_servers = 0
        self.shared: Server | None = None
        self.writes: dict[tuple[Shape, bool], asyncio.Task[Path]] = {}

    def full(self, form: str) -> Model:
        return Model(form, self.sizes.shape)

    def two_layers(self, form: str) -> Model:
        return Model(form, replace(self.sizes.shape, layers=2))

    def prompt(self, tokens: int) -> list[int]:
        return self.sizes.shape.prompt_ids(self.random, tokens)

    def checkpoint(self, model: Model) -> "asyncio.Task[Path]":
        """The first call starts writing it in the background."""
        key = (model.shape, model.form == "q4")

        def write() -> Path:
            started = time.monotonic()
            path = checkpoints.ensure(self.work_dir, *key)
            progress(f"{path.name} was ready in {time.monotonic() - started:.1f} s")
            return path

        if key not in self.writes:
            self.writes[key] = asyncio.create_task(asyncio.to_thread(write))
        return self.writes[key]

    async def wait_for_checkpoints(self) -> None:
        """Writing them would disturb a measurement. The shared server starts meanwhile."""
        await self.shared_server()
        await asyncio.shield(asyncio.gather(*self.writes.values()))

    async def register(self, server: Server, model: Model) -> None:
        # The shield keeps a step's deadline from cancelling a checkpoint that later steps need.
        source = await asyncio.shield(self.checkpoint(model))
        options = {"source": str(source), **({"quantize": "q8"} if model.form == "q8" else {})}
        await server.call("PUT", f"/models/{model.name}", options)

    async def start_server(self, name: str, *flags: str) -> Server:
        self.started_servers += 1
        server = Server(f"{name}-{self.started_servers}", self.binary, self.work_dir, list(flags))
        self.servers.append(server)
        await server.wait_until_up()
        return server

    def stop_server(self, server: Server) -> None:
        self.servers.remove(server)
        if server is self.shared:
            self.shared = None
        server.stop()
        self.report.warnings(f"warnings of the {server.name} server", server.warnings())

    async def stop_broken_servers(self) -> None:
        """A server may crash after the last request that would have noticed, so that too is a failure."""
        for server in self.servers.copy():
            if not await server.is_healthy():
                self.report.failure(f"the {server.name} server", Failure("it has exited, or fails /health"))
                self.stop_server(server)

    async def shared_server(self) -> Server:
        """One server lasts from step to step, and is replaced if it has died or lost its GPU."""
        await self.stop_broken_servers()
        self.shared = self.shared or await self.start_server("shared", f"--device={self.device}")
        return self.shared

    async def serving(self, model: Model) -> Server:
        """The shared server, with this model loaded on the device."""
        server = await self.shared_server()
        states = {entry["name"]: entry["state"] for entry in (await server.status())["models"]}
        if model.name not in states:
            await self.register(server, model)
        if states.get(model.name) != "loaded":
            started = time.monotonic()
            await server.call("POST", "/models/load", {"model": model.name})
            progress(f"{model.name} loaded in {time.monotonic() - started:.1f} s")
            await self.require_device(server, model.name, self.device)
        return server

    async def require_device(self, server: Server, model: str, expected: str) -> None:
        """A model that a GPU cannot run goes to the CPU, where it would pass every check."""
        if self.device != "cpu":
            device = (await server.model_status(model))["device"]
            require(device == expected, f"{model} is on {device}, not on {expected}")

    @cached_property
    def driver(self) -> Driver | None:
        return Driver(int(self.device.removeprefix("cuda:"))) if self.device.startswith("cuda:") else None

    @cached_property
    def ceilings(self) -> Ceilings | None:
        if not self.driver:
            return None
        memory, bus = self.driver.copy_rates(self.sizes.copy_bytes)
        self.report.figure("GPU", self.driver.name())
        self.report.figure("ceiling: copy on the device", f"{memory / 1e9:,.0f} GB/s, read plus written")
        self.report.figure("ceiling: copy from pinned memory", f"{bus / 1e9:.1f} GB/s")
        return Ceilings(memory, bus)

    def log_tail(self) -> list[str]:
        return [line for server in self.servers for line in server.log_tail()]

    @asynccontextmanager
    async def attempt(self, check: str) -> AsyncIterator[None]:
        """An error becomes a failing row, and the step goes on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.report.failure(check, error)

    def stop_servers(self, keep: Server | None = None) -> None:
        for server in [server for server in self.servers if server is not keep]:
            self.stop_server(server)

    def close(self) -> None:
        self.stop_servers()
        for peer in self.peers.values():
            peer.stop()


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error also cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
