"""Turns figures into Markdown and SVG, and puts them in a page."""

import os
import re
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

from peers import THREADS

INK, FAINT, OURS, THEIRS = "#24292f", "#57606a", "#0b5cad", "#aab2bb"


@dataclass
class Race:
    """Tokens per second on one kind of work, as medians over the turns."""

    model: str
    weights: str
    work: str
    peer: str
    peer_version: str
    ours: float
    theirs: float
    # The median of the turns' ratios, which need not be the ratio of the medians.
    ratio: float
    target: float
    # The most that the hardware allows, and its GB/s, GFLOP/s and 8-bit GOP/s. Each is 0 if it was not measured.
    limit: float
    hardware: list[float]


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [headings, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:]])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def against(ratio: float, target: float) -> list[str]:
    """The cells for a ratio and its target."""
    return [f"{ratio:.2f}", f"{target:.1f}" + ("" if ratio >= target else ", **missed**")]


def race_table(races: list[Race]) -> str:
    headings = ["Model", "Weights", "Work", "Peer", "Bulkhead", "The peer", "Ratio", "Target"]
    rows = [
        [race.model, race.weights, race.work, race.peer, figure(race.ours), figure(race.theirs)]
        + against(race.ratio, race.target)
        + [f"{race.ours / race.limit:.0%} of {figure(race.limit)}" if race.limit else ""]
        for race in races
    ]
    lost = "; ".join(f"{race.model}, {race.weights}, {race.work} ({race.peer})" for race in races if race.ratio < 1)
    body = table([*headings, "Share of the hardware's limit"], rows)
    return f"{body}\n\nRows in which the peer is faster: {lost or 'none'}."


def race_notes(races: list[Race], isa: str) -> str:
    """The machine, the instruction set and the peers' versions."""
    names = list(dict.fromkeys(f"{race.peer} {race.peer_version}" for race in races))
    peers = " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else names[0]
    notes = f"{measured(peers)} Bulkhead ran its `{isa}` kernels."
    read, floats, integers = (max(peaks) for peaks in zip(*(race.hardware for race in races), strict=True))
    if read and floats and integers:
        notes += (
            f" With them this hardware reads {read:.0f} GB/s, and multiplies at {floats:,.0f} GFLOP/s in floating"
            f" point and {integers:,.0f} GOP/s in 8 bits."
        )
    return notes


def measured(peer: str | None = None) -> str:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    beside = f", beside {peer}" if peer else ""
    return f"Measured with {THREADS} threads on {cpu[1] if cpu else os.uname().machine}{beside}."


def chart(races: list[Race]) -> str:
    """A panel for each kind of work, each with a scale of its own, and in it two bars for each kind of weights."""
    works = list(dict.fromkeys(race.work for race in races))
    weights = list(dict.fromkeys(race.weights for race in races))
    left, top, panel, longest, row, bar = 84, 74, 200, 106, 52, 18
    width, height = left + panel * len(works), top + row * len(weights)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, length: float, thickness: float, color: str) -> str:
        return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{thickness}" fill="{color}"/>'

    bold, faint = 'font-weight="bold"', f'fill="{FAINT}"'
    parts = [box(0, 0, width, height, "#fff"), text(16, 26, "Tokens per second", f'{bold} font-size="15"')]
    for x, name, color in [(left + panel, "Bulkhead", OURS), (left + panel + 100, "llama.cpp", THEIRS)]:
        parts += [box(x, 15, 12, 12, color), text(x + 18, 26, name)]
    parts += [text(16, top + row * index + bar + 5, name) for index, name in enumerate(weights)]
    for column, work in enumerate(works):
        x, own = left + panel * column, [race for race in races if race.work == work]
        scale = longest / max(max(race.ours, race.theirs) for race in own)
        parts.append(text(x, top - 12, work, bold))
        for race in own:
            y, ours, theirs = top + row * weights.index(race.weights), race.ours * scale, race.theirs * scale
            parts += [box(x, y, ours, bar, OURS), box(x, y + bar + 1, theirs, bar, THEIRS)]
            parts.append(text(x + ours + 5, y + 14, f"{figure(race.ours)} ({race.ratio:.1f}×)"))
            parts.append(text(x + theirs + 5, y + bar + 15, figure(race.theirs), faint))
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>', *parts, "</svg>\n"])


def fill(page: Path, part: str, markdown: str) -> None:
    """Replace what stands between a part's two markers."""
    begin, end = f"<!-- {part} -->", f"<!-- /{part} -->"
    text, count = re.subn(f"(?s){begin}.*{end}", lambda _: f"{begin}\n\n{markdown}\n\n{end}", page.read_text())
    if count != 1:
        sys.exit(f"{page} lacks {begin} and {end}")
    page.write_text(text)
