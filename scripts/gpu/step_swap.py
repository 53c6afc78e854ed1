"""How fast one model replaces another, against the bus."""

import statistics

from fixture import Fixture
from swapper import Swapper

BUS_TARGET = 0.60


async def run(fixture: Fixture) -> None:
    await fixture.wait_for_checkpoints()
    ceilings = fixture.ceilings
    swapper = await Swapper.start(fixture, fixture.full("bf16"), "swap")
    await swapper.check_reply()
    seconds = statistics.median([await swapper.swap() for _ in range(fixture.sizes.timed_swaps)])
    rate = swapper.weights_bytes / seconds
    check = f"swap: {swapper.weights_bytes / 1e9:.3g} GB, to the first token"
    measured = f"{seconds:.3f} s, {rate / 1e9:.1f} GB/s"
    if ceilings:
        share = rate / ceilings.bus_bytes_per_second
        fixture.report.speed(check, f"{measured}, {share:.0%} of the bus", f"{BUS_TARGET:.0%}", share >= BUS_TARGET)
    else:
        fixture.report.figure(check, measured)
