"""Starts `torch_peer.py` ahead of time, and later asks it one question."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from results import require


class PeerProcess:
    def __init__(self, task: str, device: str, work_dir: Path):
        packages = ["torch", "transformers"] if task == "transformers" else ["torch"]
        self.missing = [name for name in packages if not importlib.util.find_spec(name)]
        self.log, self.process = work_dir / f"{task}.log", None
        if not self.missing:
            command = [sys.executable, "-P", str(Path(__file__).with_name("torch_peer.py")), task, device]
            environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            with open(self.log, "w") as log:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
                )

    async def ask(self, **request: object) -> Any:
        """The answer has only the key `skipped` if the peer cannot run here."""
        if not self.process:
            return {"skipped": f"not installed: {', '.join(self.missing)}"}
        try:
            output, _ = await asyncio.to_thread(self.process.communicate, json.dumps(request).encode())
        finally:
            self.stop()
        last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-6:])
        require(self.process.returncode == 0, f"torch's process exited with {self.process.returncode}\n{last_lines}")
        return json.loads(output.splitlines()[-1])

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
