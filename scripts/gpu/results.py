"""The table of results, and the progress that leads up to it."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

STARTED = time.monotonic()

# Longer text would push the other columns out of sight, so it goes under its row.
CELL_CHARACTERS = 64
DETAIL_CHARACTERS = 400
WARNING_LINES = 8


class Failure(Exception):
    """A check did not hold, or could not be made."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def describe_surprise(error: BaseException) -> str:
    """An unforeseen error may be a fault of this script, so it comes with the line that met it."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent]
    place = f" at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""
    return f"{type(error).__name__}{place}: {error}"


def progress(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Row:
    check: str
    measured: str
    target: str
    verdict: str
    details: Sequence[str] = ()


class Report:
    def __init__(self, log_tail: Callable[[], list[str]]):
        self.rows: list[Row] = []
        self.log_tail = log_tail

    def add(self, row: Row) -> None:
        self.rows.append(row)
        details = [detail[:DETAIL_CHARACTERS] for detail in row.details]
        progress("\n    ".join([f"{row.check}: {row.measured} {row.verdict}", *details]))

    def correctness(self, check: str, measured: str, target: str, holds: bool) -> None:
        self.add(Row(check, measured, target, "ok" if holds else "FAILED", () if holds else self.log_tail()))

    def speed(self, check: str, measured: str, target: str, is_met: bool) -> None:
        self.add(Row(check, measured, target, "met" if is_met else "missed"))

    def figure(self, check: str, measured: str) -> None:
        self.add(Row(check, measured, "", ""))

    def skip(self, check: str, reason: str) -> None:
        self.add(Row(check, reason, "", "skipped"))

    def warnings(self, check: str, lines: list[str]) -> None:
        if unseen := [line for line in lines if not any(line in row.details for row in self.rows)]:
            self.add(Row(check, f"{len(unseen)} in its log", "", "warned", unseen[:WARNING_LINES]))

    def failure(self, check: str, error: BaseException) -> None:
        cause = str(error) if isinstance(error, Failure) else describe_surprise(error)
        fits = "\n" not in cause and len(cause) <= CELL_CHARACTERS
        summary, lines = (cause, []) if fits else ("see below", cause.splitlines())
        self.add(Row(check, summary, "", "FAILED", [*lines, *self.log_tail()]))

    def has_failure(self) -> bool:
        return any(row.verdict == "FAILED" for row in self.rows)

    def table(self) -> str:
        rows = [Row("check", "measured", "target", "verdict"), *self.rows]
        cells = [(row.check, row.measured, row.target, row.verdict) for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = []
        shown: set[str] = set()
        for row, texts in zip(rows, cells, strict=True):
            lines.append("  ".join(map(str.ljust, texts, widths)).rstrip())
            # One fault often fails many checks in the same words.
            unseen = [f"    {detail[:DETAIL_CHARACTERS]}" for detail in row.details if detail not in shown]
            lines += unseen or ["    (as above)"] * bool(row.details)
            shown.update(row.details)
        return "\n".join(lines)
