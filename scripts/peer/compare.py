#!/usr/bin/env python3
"""Measure Bulkhead and its peers in one run, and write the tables and charts of docs/performance.md.

It needs a quiet Linux machine. The peers are installed in PEER_DIR, by default ~/.cache/bulkhead/peer.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import engines
import peers
import report
from races import ENGINE_PARTS, Races
from report import Race, figure, measured

ROOT = peers.HERE.parents[1]
# Each way of holding the embedding model, with the option that selects it.
EMBEDDERS = {"Bulkhead, bf16": "", "Bulkhead, f32": "dtype = 'f32'", "Bulkhead, q8": "quantize = 'q8'"}
Figures = dict[str, float]
CLIENTS = 8
USUAL_PARTS = ["engine", "context", "http", "swap", "serving", "speculation", "sharing"]
SLOW_PARTS = ["experts", "embeddings", "plugins", "soak"]
# Variables that would change what Bulkhead or a peer does.
SETTING_PREFIXES = ("BULKHEAD_", "CT2_", "DNNL_", "GGML_", "MKL_", "ONEDNN_", "OV_")


class Comparison:
    """The parts that races.py does not measure. Each method that is named after one returns its Markdown."""

    def __init__(self, binary: Path, docs: Path, is_quick: bool) -> None:
        self.binary, self.docs, self.is_quick = binary, docs, is_quick
        self.size, self.other_size = ("135M", "360M") if is_quick else ("360M", "135M")
        self.model = peers.hub_id(self.size)

    def http(self) -> str:
        def load(url: str) -> Figures:
            size = ["--requests", CLIENTS, "--output-tokens=16"] if self.is_quick else ["--requests", 3 * CLIENTS]
            # Ollama breaks off a reply that keeps repeating one token.
            body = '--extra-body={"frequency_penalty": 0.3}'
            return self.bench("serve", "--url", url, "--model", self.size, "--clients", CLIENTS, body, *size)

        # Replies to random words repeat themselves, which would flatter speculation.
        flags = [f"--model={self.size}={self.model}"]
        with peers.bulkhead(self.binary, flags, {"BULKHEAD_SPECULATION": "off"}) as url:
            ours = load(url)
        with peers.ollama({self.size: engines.gguf(self.size)}, CLIENTS) as (url, name):
            theirs = load(url)

        def row(label: str, *keys: str) -> list[str]:
            return [label, *(" / ".join(figure(side[key]) for key in keys) for side in (ours, theirs))]

        speed = "output_tokens_per_second"
        rows = [
            row("Output tokens per second", speed) + report.against(ours[speed] / theirs[speed], 2),
            row("Time to the first token, ms, p50 / p99", "first_token_p50_ms", "first_token_p99_ms") + ["", ""],
            row("Time between tokens, ms, p50 / p99", "between_tokens_p50_ms", "between_tokens_p99_ms") + ["", ""],
            row("Mean tokens in a prompt / a reply", "mean_prompt_tokens", "mean_output_tokens") + ["", ""],
        ]
        return f"{report.table(['', 'Bulkhead', 'Ollama', 'Ratio', 'Target'], rows)}\n\n{measured(name)}"

    def swap(self) -> str:
        with peers.ollama({size: engines.gguf(size) for size in (self.size, self.other_size)}, 1) as (url, name):
            models = ["--model", self.model, "--other", peers.hub_id(self.other_size)]
            peer = ["--peer", url, "--peer-model", self.size, "--peer-other", self.other_size]
            times = self.bench("swap", *models, *peer, *(["--rounds=1"] if self.is_quick else []))
        row = [f"{times['swap_seconds']:.2f} s", f"{times['peer_seconds']:.2f} s", f"{times['ratio']:.2f}"]
        return f"{report.table(['Bulkhead', 'Ollama', 'Ratio'], [row])}\n\n{measured(name)}"

    def embeddings(self) -> str:
        python = peers.pytorch_python("pytorch", "sentence-transformers", "onnxruntime", "onnx")
        count, config = 99 if self.is_quick else 1000, peers.WORK / "embeddings.toml"
        source = "source = 'sentence-transformers/all-MiniLM-L6-v2'"
        config.write_text("".join(f"[models.'{name}']\n{source}\n{option}\n" for name, option in EMBEDDERS.items()))
        with peers.bulkhead(self.binary, [f"--config={config}"], {}) as url:
            figures = json.loads(peers.run(python, peers.HERE / "embeddings.py", url, peers.THREADS, count, *EMBEDDERS))

        speeds = {name: side["texts_per_second"] for name, side in figures["sides"].items()}
        best_peer = max(speed for name, speed in speeds.items() if name not in EMBEDDERS)
        rows = []
        for name, side in figures["sides"].items():
            ratio = speeds[name] / best_peer
            verdict = report.against(ratio, 1.3) if EMBEDDERS.get(name) == "" else [f"{ratio:.2f}", ""]
            rows.append([name, figure(speeds[name]), *verdict, f"{side['least_cosine']:.5f}"])
        headings = ["", "Texts per second", "Ratio to the fastest peer", "Target", "Least cosine"]
        return f"{report.table(headings, rows)}\n\n{measured()} The texts have {figures['tokens']:,} tokens."

    def serving(self) -> str:
        return promises("transcript" if self.is_quick else "serving")

    def speculation(self) -> str:
        return promises("speculation")

    def sharing(self) -> str:
        return promises("adapters" if self.is_quick else "sharing")

    def plugins(self) -> str:
        return promises("schema" if self.is_quick else "plugins")

    def soak(self) -> str:
        duration = ["--duration=10s"] if self.is_quick else []
        verdict = output_of([self.binary, "bench", "soak", "--plot", self.docs / "soak.svg", *duration])
        return f"![Resident memory during the soak](soak.svg)\n\n```text\n{verdict}\n```\n\n{measured()}"

    def bench(self, *args: object) -> Figures:
        return json.loads(peers.run(self.binary, "bench", *args, "--json"))


def promises(group: str) -> str:
    return f"{output_of(['cargo', 'bench', '--quiet', '--bench', 'promises', '--', group])}\n\n{measured()}"


def output_of(command: list[Any]) -> str:
    """Of a check, whose report belongs in the page even when it ends in a miss."""
    done = subprocess.run(command, check=False, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if not done.stdout or done.returncode not in (0, 1):
        sys.exit(f"{command[0]} failed")
    return done.stdout.strip()


def instruction_sets(binary: Path, choice: str | None) -> dict[str, str]:
    """Bulkhead's name for the instruction set of each table to measure. If AVX2 is the best, it has the only table."""
    kernels = dict(re.findall(r"^kernels (\S+) +(passed.*)", peers.run(binary, "doctor"), re.MULTILINE))
    native = next(name for name, verdict in kernels.items() if "is used" in verdict)
    if choice == "avx2" and "avx2" not in kernels:
        sys.exit("this CPU has no AVX2; leave out --isa")
    if choice == "avx2" or native == "avx2":
        return {"avx2": "avx2"}
    return {"native": native} | ({"avx2": "avx2"} if "avx2" in kernels and not choice else {})


def engine_table(races: Races, part: str, record: Path, chart: Path) -> str:
    """Measure one of ENGINE_PARTS. The other parts' rows are those of their latest run, which `record` keeps."""
    saved = json.loads(record.read_text()) if record.exists() else {}
    saved[part] = [asdict(race) for race in getattr(races, part)()]
    record.write_text(json.dumps(saved, indent=1))
    rows = {name: [Race(**race) for race in saved.get(name, [])] for name in ENGINE_PARTS}
    markdown = race_section([race for name in ENGINE_PARTS for race in rows[name]], races.isa)
    if not rows["llama"]:
        return markdown
    chart.write_text(report.chart(rows["llama"]))
    return f"![Tokens per second of Bulkhead and llama.cpp on {rows['llama'][0].model}]({chart.name})\n\n{markdown}"


def race_section(races: list[Race], isa: str) -> str:
    return f"{report.race_table(races)}\n\n{report.race_notes(races, isa)}"


def sections(args: argparse.Namespace, binary: Path, docs: Path) -> Iterator[tuple[str, str]]:
    """Run the parts, and after each yield the name of its markers and the Markdown that goes between them."""
    isas = instruction_sets(binary, args.isa)
    races = {
        table: Races(binary, isa, args.turns or (1 if args.quick else 3), args.quick) for table, isa in isas.items()
    }
    for table, isa in isas.items():
        record = (docs if args.quick else peers.WORK) / f"engine-{isa}.json"
        chart = docs / ("engine.svg" if table == "native" else f"engine-{table}.svg")
        for part in ENGINE_PARTS:
            if part in args.parts or "engine" in args.parts:
                yield f"engine-{table}", engine_table(races[table], part, record, chart)
    first = next(iter(races.values()))
    for part in args.parts:
        if part in ("context", "experts"):
            yield part, race_section(getattr(first, part)(), first.isa)
        elif part not in ("engine", *ENGINE_PARTS):
            yield part, getattr(Comparison(binary, docs, args.quick), part)()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = (
        f"{', '.join(USUAL_PARTS)} (the default is all of those), {', '.join(SLOW_PARTS)}, "
        f"or some of engine's rows: {', '.join(ENGINE_PARTS)}"
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=USUAL_PARTS, help=choices)
    isa_help = "for engine, which by default has both, and for context and experts, which by default are native"
    parser.add_argument("--isa", choices=["native", "avx2"], help=isa_help)
    parser.add_argument("--turns", type=int, metavar="N", help="for each side in those parts; 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="try the script on little work and a copy of the page")
    parser.add_argument("--binary", type=Path, help="measure this bulkhead, and build none, but for the promises")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*USUAL_PARTS, *SLOW_PARTS, *ENGINE_PARTS}:
        parser.error(f"there is no part called {unknown.pop()}")
    if args.turns is not None and args.turns < 1:
        parser.error("--turns must be at least 1")
    return args


def main() -> None:
    args = parse_args()
    for name in [name for name in os.environ if name.startswith(SETTING_PREFIXES)]:
        del os.environ[name]
    os.environ |= {"BULKHEAD_THREADS": str(peers.THREADS), "BULKHEAD_DEVICE": "cpu"}
    if not args.binary:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    binary = args.binary or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "bulkhead"
    page = ROOT / "docs" / "performance.md"
    if args.quick:
        page = Path(shutil.copy(page, tempfile.mkdtemp()))

    written: dict[str, str] = {}
    for marker, markdown in sections(args, binary.resolve(), page.parent):
        report.fill(page, marker, markdown)
        written[marker] = markdown
    print("", *written.values(), f"wrote {page}", sep="\n\n")
    if any("**missed**" in markdown or "\nfailed\n" in markdown for markdown in written.values()):
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
