"""The rows in which Bulkhead and another engine take turns on the same work, and the ratio that each has to reach."""

import json
import sys
import time
import urllib.request
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import engines
import peers
import t5_work
from engines import Engine, Measure
from report import Race

LABELS = {
    "decode_batch_1": "decode ×1",
    "decode_batch_8": "decode ×8",
    "decode_batch_32": "decode ×32",
    "prefill_512": "prefill 512",
    "prefill_4096": "prefill 4,096",
    "decode_at_512": "decode ×1 at 512",
    "decode_at_4096": "decode ×1 at 4,096",
    "encode": f"encode {t5_work.INPUT_TOKENS}",
    "generate": f"encode {t5_work.INPUT_TOKENS}, decode 128",
}
ENGINE_WORKS = ["decode_batch_1", "decode_batch_8", "decode_batch_32", "prefill_512"]
# For each kind of GGUF file, the ratio to reach on each of ENGINE_WORKS.
TARGETS: dict[str, list[float]] = {"BF16": [1, 1.7, 2, 1.5], "Q8_0": [1.3, 2, 2.4, 2.4], "Q4_K_M": [1, 1, 1, 1]}
WEIGHTS = {"BF16": "bf16", "Q8_0": "8-bit", "Q4_K_M": "Q4_K_M"}
# The parts whose rows share an instruction set's table, in its order.
ENGINE_PARTS = ["llama", "openvino", "large", "t5"]


@dataclass
class Races:
    """Each method that is named after a part measures that part's rows."""

    binary: Path
    isa: str
    turns: int
    is_quick: bool

    @property
    def size(self) -> str:
        return "135M" if self.is_quick else "360M"

    def llama(self) -> list[Race]:
        kinds = ["Q4_K_M"] if self.is_quick else list(TARGETS)
        return [race for kind in kinds for race in self.beside_llama_cpp(self.size, kind, on_each_work(TARGETS[kind]))]

    def large(self) -> list[Race]:
        size = self.size if self.is_quick else "1.7B"
        return self.beside_llama_cpp(size, "Q4_K_M", {"decode_batch_1": 1.3, "prefill_512": 1.8})

    def experts(self) -> list[Race]:
        return self.beside_llama_cpp(peers.GRANITE, "BF16", on_each_work([1, 1.5, 1, 1]))

    def context(self) -> list[Race]:
        tokens = 512 if self.is_quick else 4096
        targets = {f"prefill_{tokens}": 1.0, f"decode_at_{tokens}": 1.0}
        return self.beside_llama_cpp(self.size, "BF16", targets, f"--context={tokens}")

    def openvino(self) -> list[Race]:
        ours = partial(self.bench_engine, ["--model", peers.hub_id(self.size), "--quantize=q8"])
        with engines.openvino(self.isa, self.size) as peer:
            return self.take_turns(f"SmolLM2-{self.size}", "8-bit", ours, peer, {"prefill_512": 1.3})

    def t5(self) -> list[Race]:
        flags = ["--model", t5_work.MODEL, "--quantize=q8"]
        env = {"BULKHEAD_ISA": self.isa, "BULKHEAD_SPECULATION": "off"}
        with engines.ctranslate2(self.isa) as peer, peers.bulkhead(self.binary, flags, env) as url:

            def ours(works: list[str]) -> dict[str, float]:
                return {work: t5_work.measure(partial(complete, url), work) for work in works}

            return self.take_turns("flan-t5-small", "8-bit", ours, peer, {"encode": 1.1, "generate": 1.8})

    def beside_llama_cpp(self, size: str, kind: str, targets: dict[str, float], *flags: str) -> list[Race]:
        file, repo = engines.gguf(size, kind), peers.hub_id(size)
        model = {"BF16": [repo], "Q8_0": [repo, "--quantize=q8"]}.get(kind, [str(file)])
        ours = partial(self.bench_engine, ["--model", *model, *flags])
        with engines.llama_cpp(self.isa, file) as peer:
            name = repo.split("/")[1].removesuffix("-Instruct").removesuffix("-instruct")
            return self.take_turns(name, WEIGHTS[kind], ours, peer, targets)

    def bench_engine(self, flags: list[str], works: list[str]) -> dict[str, float]:
        only = [f"--only={work}" for work in works] if set(works) < set(ENGINE_WORKS) else []
        command = [self.binary, "bench", "engine", *flags, *only, "--json"]
        return json.loads(peers.run(*command, env={"BULKHEAD_ISA": self.isa}))

    def take_turns(
        self, model: str, weights: str, ours: Measure, peer: Engine, targets: dict[str, float]
    ) -> list[Race]:
        def turn(side: Measure) -> dict[str, float]:
            # The other side's threads may still be spinning.
            time.sleep(0.3)
            return side(list(targets))

        pairs = [(turn(ours), turn(peer.measure)) for _ in range(self.turns)]
        races = []
        for work, target in targets.items():
            rates = [(our[work], their[work]) for our, their in pairs]
            print(f"{model} {weights} {work}:", *(f"{a:.1f}/{b:.1f}" for a, b in rates), file=sys.stderr)
            race = Race(
                model=model,
                weights=weights,
                work=LABELS[work],
                peer=peer.name,
                peer_version=peer.version,
                ours=median(our for our, _ in rates),
                theirs=median(their for _, their in rates),
                ratio=median(our / their for our, their in rates),
                target=target,
                limit=best_peak(pairs, f"{work}_limit"),
                hardware=[best_peak(pairs, key) for key in ("read_gb_per_second", "float_gflops", "int8_gops")],
            )
            races.append(race)
        return races


def on_each_work(targets: list[float]) -> dict[str, float]:
    return dict(zip(ENGINE_WORKS, targets, strict=True))


def best_peak(pairs: list[tuple[dict[str, float], dict[str, float]]], key: str) -> float:
    """The highest that Bulkhead's turns found, since noise can only lower a peak, or 0 if they have no such figure."""
    return max(ours.get(key, 0) for ours, _ in pairs)


def complete(url: str, ids: list[int], new_tokens: int) -> tuple[int, int]:
    """A greedy reply that cannot end early. Returns how many tokens were read, and how many written."""
    body = {"prompt": ids, "max_tokens": new_tokens, "temperature": 0, "logit_bias": {t5_work.END_TOKEN: -100}}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        usage = json.load(reply)["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"]
