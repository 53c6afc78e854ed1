"""A Bulkhead server of the check's own."""

import asyncio
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from client import Client
from results import Failure, progress, require

TINY = Path(__file__).resolve().parents[2] / "tests/data/tiny"
TAIL_LINES = 10


class Server(Client):
    def __init__(self, name: str, binary: Path, work_dir: Path, flags: list[str]):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            super().__init__(unused.getsockname()[1])
        self.name, self.log = name, work_dir / f"{name}.log"
        # The work folder may be in shared memory, where compiled plugins are often not allowed to run.
        self.folder = tempfile.TemporaryDirectory(prefix="bulkhead-server-")
        folders = [f"--data-dir={self.folder.name}/data", f"--cache-dir={self.folder.name}/cache"]
        # Without a model of ours, the server would download its default one.
        command = [str(binary), "serve", f"--port={self.port}", f"--model=default={TINY / 'llama3'}", *folders, *flags]
        # A random model repeats itself, so drafts would inflate the speeds that are compared with the bandwidth.
        command.append("--speculation=off")
        with open(self.log, "w") as output:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    async def wait_until_up(self) -> None:
        started = time.monotonic()
        while not await self.is_healthy():
            require(self.process.poll() is None, f"the {self.name} server exited with {self.process.returncode}")
            await asyncio.sleep(0.02)
        progress(f"the {self.name} server started in {time.monotonic() - started:.1f} s")

    async def is_healthy(self) -> bool:
        try:
            await self.call("GET", "/health")
        except (OSError, Failure):
            return False
        return True

    def log_lines(self) -> list[str]:
        return [line for line in self.log.read_text(errors="replace").splitlines() if line.strip()]

    def log_tail(self) -> list[str]:
        """Ordinary requests are left out, since hundreds of them may follow the cause of a failure."""
        lines = [line for line in self.log_lines() if " INFO request " not in line or " cause=" in line]
        ending = [] if self.process.poll() is None else [f"(exit status {self.process.returncode})"]
        return [f"{self.name}.log: {line}" for line in lines[-TAIL_LINES:] + ending]

    def warnings(self) -> list[str]:
        """A kernel that falls back to a slower one says so only here. Times are cut off, so that repeats are equal."""
        return list(dict.fromkeys(line.partition(" WARN ")[2] for line in self.log_lines() if " WARN " in line))

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()
