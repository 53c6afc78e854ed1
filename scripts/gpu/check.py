"""Checks and measures a built Bulkhead on a GPU, with random weights in the shape of Llama 3 8B.

It needs 25 GB for checkpoints, 32 GB of memory, and a GPU of 40 GB that no other process is using. It uses torch
and transformers if they are installed. It exits with 1 if a check of correctness fails or a step does not finish.
A speed that falls short of its target is only shown as missed.
"""

import argparse
import asyncio
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import step_batch
import step_doctor
import step_drift
import step_reference
import step_speed
import step_swap
import step_transformers
from fixture import Fixture
from peer_process import PeerProcess
from results import STARTED, Failure, progress

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINTS_BYTES = 25 * 10**9

# However slow the earlier steps are, each later one gets this long.
RESERVED_S = 25


@dataclass(frozen=True)
class Step:
    run: Callable[[Fixture], Awaitable[None]]
    deadline_s: float
    # The forms in which it needs the two-layer model and the full one, so that they can be written ahead of time.
    two_layer_forms: tuple[str, ...] = ()
    full_forms: tuple[str, ...] = ()
    peer_task: str | None = None


# The most informative come first.
STEPS = {
    "doctor": Step(step_doctor.run, 90),
    "reference": Step(step_reference.run, 150, two_layer_forms=("bf16", "q4")),
    "batch": Step(step_batch.run, 90, full_forms=("bf16", "q4")),
    "speed": Step(step_speed.run, 150, full_forms=("bf16", "q4"), peer_task="peak"),
    "transformers": Step(step_transformers.run, 120, full_forms=("bf16",), peer_task="transformers"),
    "swap": Step(step_swap.run, 60, full_forms=("bf16",)),
    "drift": Step(step_drift.run, 120, two_layer_forms=("bf16",)),
}


def prepare(fixture: Fixture, step: Step) -> None:
    """Starts in the background what would otherwise keep the step waiting."""
    for model in [*map(fixture.two_layers, step.two_layer_forms), *map(fixture.full, step.full_forms)]:
        fixture.checkpoint(model)
    if step.peer_task:
        fixture.peers[step.peer_task] = PeerProcess(step.peer_task, fixture.device, fixture.work_dir)


async def run_step(fixture: Fixture, name: str, deadline_s: float) -> None:
    progress(f"== {name}, within {deadline_s:.0f} s")
    try:
        async with asyncio.timeout(deadline_s):
            await STEPS[name].run(fixture)
            await fixture.stop_broken_servers()
    except Exception as error:  # noqa: BLE001
        is_late = isinstance(error, TimeoutError)
        fixture.report.failure(name, Failure(f"it did not finish in {deadline_s:.0f} s") if is_late else error)
        # The shared server may be stuck, so the next step gets a new one.
        fixture.stop_servers()
    else:
        fixture.stop_servers(keep=fixture.shared)


async def run_steps(fixture: Fixture, names: list[str], limit_s: float) -> None:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        for name in names:
            prepare(fixture, STEPS[name])
        for index, name in enumerate(names):
            left_s, steps_left = STARTED + limit_s - time.monotonic(), len(names) - index
            share_s = max(left_s - RESERVED_S * (steps_left - 1), left_s / steps_left, 0)
            await run_step(fixture, name, min(STEPS[name].deadline_s, share_s))
    except asyncio.CancelledError:
        fixture.report.failure("the run", Failure("it was interrupted"))
    finally:
        fixture.close()


def temporary_parent() -> str | None:
    """Shared memory, if the checkpoints fit there with room to spare, since a disk may take minutes to fill."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > CHECKPOINTS_BYTES
    return "/dev/shm" if has_room and memory_bytes > 3 * CHECKPOINTS_BYTES else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; all by default")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to try this script without a GPU")
    parser.add_argument("--small", action="store_true", help="a very small model and few rounds")
    parser.add_argument("--work-dir", type=Path, help="keeps the logs, and the checkpoints for the next run")
    parser.add_argument("--time-limit", type=float, default=470, metavar="SECONDS", help="for all steps together")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]}; the steps are {', '.join(STEPS)}")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda:N or cpu, not {arguments.device}")
    if not (arguments.binary.is_file() and os.access(arguments.binary, os.X_OK)):
        parser.error(f"{arguments.binary} is not a program; run `cargo build --release`, or give --binary")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in STEPS if name in (arguments.steps or STEPS)]
    device = "cuda:0" if arguments.device == "cuda" else arguments.device
    with ExitStack() as cleanup:
        work_dir = arguments.work_dir or Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bulkhead-gpu-", dir=temporary_parent()))
        )
        work_dir.mkdir(parents=True, exist_ok=True)
        progress(f"working in {work_dir}, which has {shutil.disk_usage(work_dir).free / 1e9:.0f} GB free")
        fixture = Fixture(arguments.binary.resolve(), device, arguments.small, work_dir.resolve())
        # The table is printed before the runner closes, since that waits for checkpoints that are being written.
        cleanup.enter_context(runner := asyncio.Runner())
        runner.run(run_steps(fixture, names, arguments.time_limit))
        fixture.report.figure("time in all", f"{time.monotonic() - STARTED:.0f} s")
        print(f"\n{fixture.report.table()}", flush=True)
    return int(fixture.report.has_failure())


if __name__ == "__main__":
    sys.exit(main())
