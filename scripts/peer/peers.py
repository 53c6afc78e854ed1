"""Runs commands and servers, and makes the Python environments that the peers are installed in."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
WORK = Path(os.environ.get("PEER_DIR", CACHE / "bulkhead" / "peer")).resolve()
THREADS = len(os.sched_getaffinity(0))
GRANITE = "granite-3.1-1b-a400m-instruct"


def hub_id(size: str) -> str:
    """`size` is that of a SmolLM2, or GRANITE."""
    return f"ibm-granite/{size}" if size == GRANITE else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def run(*command: object, env: dict[str, str] | None = None) -> str:
    """Return what a command prints. Its log is shown only if it fails."""
    words = [str(word) for word in command]
    print("+", *words, file=sys.stderr)
    done = subprocess.run(words, check=False, env=os.environ | (env or {}), capture_output=True, errors="replace")
    if done.returncode != 0:
        sys.exit(f"{done.stderr[-4000:]}\n{words[0]} failed")
    return done.stdout


def python(*packages: str) -> Path:
    """An interpreter that has `packages`."""
    if not (WORK / "bin" / "pip").exists():
        run(sys.executable, "-m", "venv", WORK)
    pip_install(WORK, packages)
    return WORK / "bin" / "python"


def pytorch_python(name: str, *packages: str) -> Path:
    """Likewise, with PyTorch. It comes from conda-forge, since the build on PyPI brings gigabytes of CUDA."""
    prefix = WORK / name
    if not (prefix / "bin" / "pip").exists():
        torch = ["pytorch-cpu", "torchvision=*=cpu*"]
        run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", *torch, "pip")
    pip_install(prefix, packages)
    return prefix / "bin" / "python"


def pip_install(prefix: Path, packages: tuple[str, ...]) -> None:
    record = prefix / "installed.txt"
    installed = record.read_text().split() if record.exists() else []
    if missing := [package for package in packages if package not in installed]:
        run(prefix / "bin" / "pip", "install", *missing)
        # OpenVINO depends on this package, which reports its use over the network, and works without it.
        run(prefix / "bin" / "pip", "uninstall", "--yes", "openvino-telemetry")
        record.write_text("\n".join(installed + missing))


@contextmanager
def bulkhead(binary: Path, flags: list[str], env: dict[str, str]) -> Iterator[str]:
    """Run `bulkhead serve`, and yield its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with serving(
        "bulkhead", [binary, "serve", *flags, "--port", port, "--data-dir", WORK / "data"], env, f"{url}/status"
    ):
        yield url


@contextmanager
def serving(name: str, command: list[object], env: dict[str, str], ready_url: str) -> Iterator[Any]:
    """Run a server, and yield its first answer at `ready_url`."""
    WORK.mkdir(parents=True, exist_ok=True)
    log_path, direct = WORK / f"{name}.log", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log_path.open("w") as log:
        process = subprocess.Popen([str(word) for word in command], env=os.environ | env, stdout=log, stderr=log)
    try:
        answer = None
        while answer is None:
            if process.poll() is not None:
                sys.exit(f"{name} ended; see {log_path}")
            try:
                answer = json.load(direct.open(ready_url, timeout=5))
            except OSError:
                time.sleep(0.2)
        wait_until_childless(process.pid)
        yield answer
    finally:
        process.terminate()
        process.wait()


def wait_until_childless(pid: int) -> None:
    """A server may go on setting itself up in a child process, as Bulkhead does to compile its plugins."""
    seen_at = time.monotonic()
    while time.monotonic() < seen_at + 1:
        # A thread may end while it is looked at.
        with suppress(OSError):
            if any(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")):
                seen_at = time.monotonic()
        time.sleep(0.05)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ollama_program() -> Path:
    if found := shutil.which("ollama"):
        return Path(found)
    prefix = WORK / "conda"
    if not (prefix / "bin" / "ollama").exists():
        if not shutil.which("micromamba"):
            sys.exit("put ollama on PATH, or micromamba to install it with")
        run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", "ollama=*=cpu*")
    return prefix / "bin" / "ollama"


@contextmanager
def ollama(models: dict[str, Path], parallel: int) -> Iterator[tuple[str, str]]:
    """Yield the URL and the name of an Ollama that holds one model at a time, of these named GGUF files."""
    program = ollama_program()
    url = f"http://127.0.0.1:{free_port()}"
    env = {"HOME": str(WORK), "OLLAMA_HOST": url, "OLLAMA_MODELS": str(WORK / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NUM_PARALLEL": str(parallel)}
    with serving("ollama", [program, "serve"], env, f"{url}/api/version") as answer:
        for name, path in models.items():
            # Left alone, it would make a chat of each prompt and count only physical cores.
            lines = [f"FROM {path}", "TEMPLATE {{ .Prompt }}", f"PARAMETER num_thread {THREADS}", "PARAMETER num_gpu 0"]
            (WORK / "Modelfile").write_text("\n".join(lines))
            run(program, "create", name, "--file", WORK / "Modelfile", env=env)
        yield url, f"Ollama {answer['version']}"
