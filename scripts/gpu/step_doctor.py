"""`bulkhead doctor` passes, and sees the device."""

import asyncio
import subprocess
import time

from fixture import Fixture
from results import progress, require


async def run(fixture: Fixture) -> None:
    started = time.monotonic()
    process = await asyncio.create_subprocess_exec(
        fixture.binary, "doctor", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output = (await process.communicate())[0].decode(errors="replace")
    finally:
        if process.returncode is None:
            process.kill()
    seconds, lines = time.monotonic() - started, output.splitlines()
    progress(f"bulkhead doctor says:\n{output.rstrip()}")
    faults = "\n".join([line for line in lines if "FAILED" in line] or lines[-6:])
    require(process.returncode == 0, f"it exited with {process.returncode} after {seconds:.1f} s\n{faults}")
    # Having no GPU is no fault to the doctor.
    require(any(line.startswith(fixture.device) for line in lines), f"it does not list {fixture.device}\n{faults}")
    fixture.report.correctness("doctor", f"passed in {seconds:.1f} s", "passes", True)
