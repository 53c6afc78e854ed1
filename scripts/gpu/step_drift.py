"""Through swaps and cancellations, the GPU's memory stays within the budget and comes back."""

import asyncio
import time
from contextlib import suppress

from client import sampled
from fixture import Fixture, together
from results import require
from swapper import Swapper, ledger

MIB = 1 << 20

# The driver rounds allocations up, and holds graphs and the code that it loads on first use.
BUDGET_SLACK_BYTES = 128 * MIB
DRIFT_SLACK_BYTES = 16 * MIB

# Clients hang up long before this.
REPLY_TOKENS = 1000
SETTLE_S = 10


async def run(fixture: Fixture) -> None:
    sizes, report = fixture.sizes, fixture.report
    # The stand-in driver of small runs counts each process's memory apart, so it cannot see the server's.
    driver = None if fixture.is_small else fixture.driver
    source = "by the driver" if driver else "by /status only"
    budget_slack_bytes, drift_slack_bytes = (BUDGET_SLACK_BYTES, DRIFT_SLACK_BYTES) if driver else (0, 0)
    swapper = await Swapper.start(fixture, fixture.two_layers("bf16"), "drift")
    server, samples = swapper.server, []

    async def sample() -> int:
        samples.append(driver.used_bytes() if driver else ledger(fixture, await server.status())["used"])
        return samples[-1]

    async def watch() -> None:
        while True:
            await asyncio.sleep(0.02)
            await sample()

    async def record_drift(check: str, baseline_bytes: int, started: float) -> None:
        seconds = time.monotonic() - started
        await server.unload_all()
        # Memory may be freed a moment after the unload is answered.
        deadline = time.monotonic() + 2
        while (drift_bytes := await sample() - baseline_bytes) > drift_slack_bytes and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        measured = f"{drift_bytes / MIB:+.1f} MiB {source}, in {seconds:.1f} s"
        report.correctness(check, measured, f"{drift_slack_bytes // MIB} MiB", drift_bytes <= drift_slack_bytes)

    empty_bytes = await sample() if driver else 0
    watcher = asyncio.create_task(watch())
    try:
        # What is set up once, on first use, is not drift.
        await swapper.check_reply()
        await swapper.swap()
        await cancel_requests(swapper, sizes.streams)
        await sample()
        await server.unload_all()
        await asyncio.sleep(0.2)
        baseline_bytes, started = await sample(), time.monotonic()

        for _ in range(sizes.drift_swaps):
            await swapper.swap()
        await record_drift(f"drift: after {sizes.drift_swaps} swaps", baseline_bytes, started)

        started = time.monotonic()
        await swapper.check_reply()
        await cancel_requests(swapper, sizes.cancellations)
        await swapper.check_reply()
        await record_drift(f"drift: after {sizes.cancellations} cancellations", baseline_bytes, started)
        if watcher.done():
            await watcher
    finally:
        watcher.cancel()

    peak_bytes, budget_bytes = max(samples) - empty_bytes, ledger(fixture, await server.status())["budget"]
    require(peak_bytes >= swapper.weights_bytes, f"the weights were never seen in memory {source}")
    measured, target = f"{peak_bytes / MIB:,.0f} MiB {source}", f"{budget_bytes / MIB:,.0f} MiB"
    report.correctness("drift: peak use", measured, target, peak_bytes <= budget_bytes + budget_slack_bytes)


async def cancel_requests(swapper: Swapper, count: int) -> None:
    """A third of the clients hang up within milliseconds, and the others after a few tokens."""
    fixture, server, sizes = swapper.fixture, swapper.server, swapper.fixture.sizes
    seeds = iter(range(count))

    async def hang_up(seed: int) -> None:
        prompt = fixture.prompt(fixture.random.randint(1, sizes.reference_prompt_tokens))
        last = fixture.random.randint(1, sizes.checked_tokens)
        with suppress(TimeoutError):
            async with asyncio.timeout(fixture.random.uniform(0.001, 0.02) if seed % 3 == 0 else None):
                options = sampled(seed) if seed % 2 else {}
                await server.stream_until(swapper.names[0], prompt, REPLY_TOKENS, lambda n: n == last, **options)

    async def client() -> None:
        for seed in seeds:
            await hang_up(seed)

    generated_before = (await server.status())["tokens"]["generated"]
    await together(client() for _ in range(sizes.streams))
    deadline = time.monotonic() + SETTLE_S
    while ledger(fixture, status := await server.status())["kv"] or any(status["requests"].values()):
        require(time.monotonic() < deadline, f"cancelled requests go on or hold pages: {status}")
        await asyncio.sleep(0.02)
    generated = status["tokens"]["generated"] - generated_before
    require(generated < count * REPLY_TOKENS / 2, f"{count} cancelled requests generated {generated} tokens")
