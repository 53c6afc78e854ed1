"""The loop of a peer's benchmark, which keeps its model loaded between turns.

A benchmark first prints one line of JSON about the peer. Then, for each line of names of work on its standard input,
it prints one line of JSON with the tokens per second of each.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable


def serve(about: dict[str, str], measure: Callable[[str], float]) -> None:
    print(json.dumps(about), flush=True)
    for line in sys.stdin:
        print(json.dumps({work: measure(work) for work in line.split()}), flush=True)


def median_seconds(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
