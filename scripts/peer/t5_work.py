"""The work that Bulkhead and CTranslate2 both do with flan-t5-small."""

import random
import sys
from collections.abc import Callable
from functools import partial

import worker

MODEL = "google/flan-t5-small"
END_TOKEN = 1
INPUT_TOKENS = 927
# For each work: its new tokens, the tokens that its rate counts, and the rounds in a turn.
WORKS = {"encode": (1, INPUT_TOKENS, 5), "generate": (128, 128, 3)}

# Takes the input's ids and a number of new tokens. Returns how many tokens were read, and how many written.
Generate = Callable[[list[int], int], tuple[int, int]]


def measure(generate: Generate, work: str) -> float:
    """Tokens per second of a whole request, whose token counts are checked."""
    new_tokens, counted_tokens, rounds = WORKS[work]
    ids = [*random.Random(0).choices(range(100, 30_000), k=INPUT_TOKENS - 1), END_TOKEN]

    def request(count: int) -> None:
        if (counts := generate(ids, count)) != (INPUT_TOKENS, count):
            sys.exit(f"a request read and wrote {counts} tokens, and not {(INPUT_TOKENS, count)}")

    # Untimed, so that the model is loaded and its buffers are allocated.
    request(1)
    return counted_tokens / worker.median_seconds(partial(request, new_tokens), rounds)
