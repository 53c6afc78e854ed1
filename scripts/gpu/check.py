"""Checks and measures a built Bulkhead on a GPU, with a random checkpoint of a billion parameters.

It needs 2.5 GB in the temporary folder, 8 GB of memory, and a GPU that no other process is using.
"""

import argparse
import importlib.util
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import random_llama
from driver import Driver
from server import Failure, Server, serve

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20
BATCHES = [1, 8, 32]

# Tokens must be equal up to a margin this small, and log-probabilities this close, each and on average.
MARGIN, EACH, MEAN = 0.15, 0.15, 0.03

# Allows for the driver's rounding, and for code that it loads on first use.
SLACK_BYTES = 128 * MIB


def prompt(seed: int, letters: int) -> str:
    return "".join(random.Random(seed).choices("abcdefgh ", k=letters))


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


class Check:
    def __init__(self, args: argparse.Namespace, folder: Path):
        self.binary, self.device, self.folder = args.binary.resolve(), args.device, folder
        self.rounds, self.storm, self.tokens = (6, 40, 16) if args.small else (100, 1000, 128)
        self.llama = folder / "llama"
        self.weights_bytes = random_llama.write(self.llama, random_llama.SMALL if args.small else random_llama.BILLION)
        self.driver = None if self.device == "simulated" else Driver(int(self.device.partition(":")[2] or 0))

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        return serve(self.binary, self.folder, f"--device={self.device}", f"--model=llama={self.llama}", *flags)

    def doctor(self) -> None:
        require(subprocess.call([self.binary, "doctor"]) == 0, "`bulkhead doctor` found a fault")

    def agreement(self) -> None:
        """Prompts of unequal lengths, all at once, against the CPU in f32. Its own back end would round too."""
        prompts = [prompt(letters, letters) for letters in (3, 40, 75, 300)]
        cases = {
            "bf16": {"source": str(self.llama)},
            "q8": {"source": str(self.llama), "quantize": "q8"},
            "t5": {"source": str(ROOT / "tests/data/tiny/t5"), "dtype": "bf16"},
        }
        with self.serve("--backend=candle") as server, ThreadPoolExecutor(len(prompts)) as pool:
            for name, options in cases.items():
                replies = []
                for device in (self.device, "cpu"):
                    server.call("PUT", "/models/subject", {**options, "device": device})
                    details = {"details": True, "decoder_input_details": name != "t5", "top_n_tokens": 2}
                    asked = [pool.submit(server.generate, "subject", text, 24, **details) for text in prompts]
                    replies.append([reply.result()["details"] for reply in asked])
                errors = [error for ours, cpu in zip(*replies, strict=True) for error in differences(ours, cpu)]
                worst, mean = max(errors), statistics.mean(errors)
                print(f"{name}: {len(errors)} log-probabilities differ by {worst:.4f} at most, {mean:.4f} on average")
                require(worst <= EACH and mean <= MEAN, f"{name} is too far from the CPU")

            grammar = {"type": "regex", "value": "[a-f]{20}"}
            texts = [
                server.generate("llama", "a", 20, grammar=grammar, top_p=0.9, seed=seed)["generated_text"]
                for seed in (1, 1, 2)
            ]
            require(all(re.fullmatch(grammar["value"], text) for text in texts), f"the mask was not kept: {texts}")
            require(texts[0] == texts[1] != texts[2], f"the seeds 1, 1 and 2 gave {texts}")

    def swaps(self) -> None:
        """Two models in a budget that holds one."""
        other = self.folder / "other"
        other.mkdir()
        for file in self.llama.iterdir():
            os.link(file, other / file.name)
        with self.serve() as server:
            server.generate("llama", "a", 1)
            budget_bytes = server.status()["gpu_memory"]["used"] * 3 // 2
        with self.serve(f"--model=other={other}", f"--gpu-memory={budget_bytes}") as server:
            expected, seconds = server.tokens("llama"), []
            with self.watch(server):
                for name in ["llama", "other"] * self.rounds:
                    started = time.monotonic()
                    require(server.tokens(name) == expected, "a reply changed after a swap")
                    seconds.append(time.monotonic() - started)
            require(server.model("other")["loads"] >= self.rounds, "the models were not swapped")
        median = statistics.median(seconds)
        print(f"{len(seconds)} swaps: {median:.3f} s to the reply, {self.weights_bytes / median / 1e9:.2f} GB/s")

    def cancellations(self) -> None:
        def hang_up(seed: int) -> None:
            source = random.Random(seed)
            parameters = {"max_new_tokens": 500, "temperature": 1.0}
            body = {"model": "llama", "inputs": prompt(seed, source.randint(1, 400)), "parameters": parameters}
            with closing(server.send("POST", "/generate_stream", body)) as connection:
                if seed % 3 == 0:
                    return time.sleep(source.uniform(0, 0.02))
                with connection.getresponse() as response:
                    lines = [response.readline() for _ in range(source.randint(1, 20))]
                require(response.status == 200 and not any(b'"error"' in line for line in lines), f"it failed: {lines}")

        with self.serve() as server, ThreadPoolExecutor(32) as pool:
            expected = server.tokens("llama")
            with self.watch(server):
                list(pool.map(hang_up, range(self.storm)))
                deadline = time.monotonic() + 30
                while (status := server.status())["gpu_memory"]["kv"] or any(status["requests"].values()):
                    require(time.monotonic() < deadline, f"cancelled requests go on, or hold pages: {status}")
                    time.sleep(0.05)
                require(server.tokens("llama") == expected, "a reply changed after the cancellations")
        print(f"{self.storm} requests were cancelled")

    @contextmanager
    def watch(self, server: Server) -> Iterator[None]:
        """Memory must stay within the budget meanwhile, and come back once the models are unloaded."""
        source, slack_bytes = ("the driver", SLACK_BYTES) if self.driver else ("the ledger", 0)
        used_bytes = self.driver.used_bytes if self.driver else lambda: server.status()["gpu_memory"]["used"]
        server.unload()
        samples, done = [used_bytes()], threading.Event()

        def sample() -> None:
            while not done.wait(0.01):
                samples.append(used_bytes())

        with ThreadPoolExecutor(1) as pool:
            sampling = pool.submit(sample)
            try:
                yield
            finally:
                done.set()
            sampling.result()
        budget_bytes = server.status()["gpu_memory"]["budget"]
        server.unload()
        peak_bytes, left_bytes = max(samples) - samples[0], used_bytes() - samples[0]
        print(f"by {source}: a peak of {peak_bytes / MIB:.0f} of {budget_bytes / MIB:.0f} MiB, {left_bytes} bytes left")
        require(peak_bytes >= self.weights_bytes, "the weights were never seen in the device's memory")
        require(peak_bytes <= budget_bytes + slack_bytes, "the budget was exceeded")
        require(left_bytes <= slack_bytes, "memory did not come back")

    def speed(self) -> None:
        """Greedy tokens a second, from short prompts to whole replies."""

        def run(batch: int) -> None:
            list(pool.map(lambda seed: server.generate("llama", prompt(seed, 16), self.tokens), range(batch)))

        with self.serve() as server, ThreadPoolExecutor(max(BATCHES)) as pool:
            self.report("Bulkhead over HTTP", run)
        if self.driver:
            steps = self.driver.bytes_per_second() / self.weights_bytes
            print_rates("the bandwidth limit", [steps * batch for batch in BATCHES])
        if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
            return print("transformers is skipped: it or torch is not installed")

        import torch
        import transformers

        device = self.device if self.driver else "cpu"
        if self.driver and not torch.cuda.is_available():
            return print("transformers is skipped: this torch has no CUDA")
        model = transformers.AutoModelForCausalLM.from_pretrained(self.llama).to(device, torch.bfloat16)

        def run_peer(batch: int) -> None:
            ids = torch.randint(256, (batch, 12), device=device)
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=self.tokens, do_sample=False).cpu()

        self.report(f"transformers {transformers.__version__}", run_peer)

    def report(self, name: str, run: Callable[[int], None]) -> None:
        def rate(batch: int) -> float:
            started = time.monotonic()
            run(batch)
            return batch * self.tokens / (time.monotonic() - started)

        # The median of three, after one that warms up.
        print_rates(name, [statistics.median([rate(batch) for _ in range(4)][1:]) for batch in BATCHES])


def print_rates(name: str, rates: list[float]) -> None:
    print(f"{name}: tokens/s", ", ".join(f"{rate:.0f} for {batch}" for batch, rate in zip(BATCHES, rates, strict=True)))


def differences(ours: Any, cpu: Any) -> Iterator[float]:
    """In the log-probabilities of the prompt, and of the output up to a near tie that went the other way."""
    for token, expected in zip(ours["prefill"][1:], cpu["prefill"][1:], strict=True):
        yield abs(token["logprob"] - expected["logprob"])
    for token, expected, (first, second) in zip(ours["tokens"], cpu["tokens"], cpu["top_tokens"], strict=False):
        if token["id"] != expected["id"]:
            return require(first["logprob"] - second["logprob"] < MARGIN, f"{token} came in the place of {expected}")
        yield abs(token["logprob"] - expected["logprob"])


def main() -> bool:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument(
        "--binary", type=Path, default=ROOT / "target/release/bulkhead", help="built with the cuda feature"
    )
    parser.add_argument("--device", default="cuda", help="cuda[:N], or simulated to try this script without a GPU")
    parser.add_argument("--small", action="store_true", help="a tiny checkpoint and few rounds")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"there is no {args.binary}; run `cargo build --release --features cuda`, or give --binary")

    failed = []
    with tempfile.TemporaryDirectory(prefix="bulkhead-gpu-") as folder:
        try:
            check = Check(args, Path(folder))
        except (Failure, OSError) as error:
            sys.exit(f"cannot start on {args.device}: {error}")
        for step in (check.doctor, check.agreement, check.swaps, check.cancellations, check.speed):
            print(f"== {step.__name__}", flush=True)
            try:
                step()
            except Failure as failure:
                print(f"FAILED: {failure}")
                failed.append(step.__name__)
    print(f"Failed: {', '.join(failed)}" if failed else f"All checks passed on {args.device}")
    return not failed


if __name__ == "__main__":
    sys.exit(not main())
