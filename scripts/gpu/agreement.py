"""How closely log-probabilities and greedy tokens follow a reference."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Self

from results import Report

# Below this lead over the runner-up, rounding may choose another token.
MARGIN = 0.15
LARGEST_ERROR, MEAN_ERROR = 0.15, 0.03


@dataclass
class Agreement:
    errors: list[float] = field(default_factory=list)
    wrong_tokens: int = 0

    @classmethod
    def of_scored(cls, details: Any, logprobs: list[float], gaps: list[float]) -> Self:
        """Compares TGI's `details` with a reference that was given the same prompt and reply to score.

        For each token but the first, the reference has its log-probability and its gap to the likeliest token.
        """
        agreement = cls(wrong_tokens=sum(gap >= MARGIN for gap in gaps[-len(details["tokens"]) :]))
        for token, expected in zip(details["prefill"][1:] + details["tokens"], logprobs, strict=True):
            agreement.add_logprob(token["logprob"], expected)
        return agreement

    def add_logprob(self, ours: float | None, expected: float) -> None:
        """JSON spells NaN as null."""
        error = math.inf if ours is None else abs(ours - expected)
        self.errors.append(math.inf if math.isnan(error) else error)

    def add_reply(self, tokens: Any, ids: list[int], logprobs: list[float], margins: list[float]) -> None:
        """After two replies part, their positions can no longer be compared."""
        for token, expected_id, logprob, margin in zip(tokens, ids, logprobs, margins, strict=False):
            if token["id"] != expected_id:
                self.wrong_tokens += margin >= MARGIN
                return
            self.add_logprob(token["logprob"], logprob)
        self.wrong_tokens += len(tokens) != len(ids)

    @property
    def largest(self) -> float:
        return max(self.errors, default=math.inf)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.errors or [math.inf])

    def holds(self) -> bool:
        return not self.wrong_tokens and self.largest <= LARGEST_ERROR and self.mean <= MEAN_ERROR

    def record(self, report: Report, check: str) -> None:
        measured = f"largest error {self.largest:.4f}, mean {self.mean:.4f} of {len(self.errors)}"
        measured += f"; {self.wrong_tokens} wrong tokens" if self.wrong_tokens else ""
        report.correctness(check, measured, f"{LARGEST_ERROR}, {MEAN_ERROR}", self.holds())


def token_ids(details: Any) -> list[int]:
    return [token["id"] for token in details["prefill"] + details["tokens"]]
