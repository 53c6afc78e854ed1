"""Keeps `letters` out of the output. Written against wit/ alone; scripts/build-python-filter builds it."""

import json
import string
import struct
from itertools import pairwise

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.filter import Allowed_Bits, Constraint, Ending, Request, Vocabulary
from wit_world.imports.types import Error_InvalidParams

# These outlive a call. The server snapshots them after `init`, and each request starts from a copy.
tokens_with: dict[str, int] = {}
"""For each letter, a number whose bit `i` is set when token `i` holds that letter."""
mask: list[int] = []


class Filter(exports.Filter):
    def init(self, config_json: str, vocabulary: Vocabulary) -> None:
        texts = [vocabulary.bytes[start:end].lower() for start, end in pairwise(vocabulary.offsets)]
        for token in vocabulary.special + vocabulary.end:
            texts[token] = b""
        for letter in string.ascii_lowercase:
            byte = ord(letter)
            tokens_with[letter] = int("".join(["1" if byte in text else "0" for text in reversed(texts)]), 2)
        mask[:] = [0] * ((len(texts) + 31) // 32)

    def start(self, request: Request) -> None:
        params = json.loads(request.params_json)
        letters = params.get("letters") if isinstance(params, dict) else None
        if not isinstance(letters, str) or not set(letters) <= tokens_with.keys():
            raise Err(Error_InvalidParams('`letters` must be a string of the letters a to z, such as "ae"'))
        allowed = (1 << 32 * len(mask)) - 1
        for letter in set(letters):
            allowed &= ~tokens_with[letter]
        mask[:] = struct.unpack(f"<{len(mask)}I", allowed.to_bytes(4 * len(mask), "little"))

    def step(self, appended: list[int]) -> Constraint:
        return Constraint(Allowed_Bits(mask), bias=[])

    def finish(self, appended: list[int], ending: Ending) -> None:
        pass
