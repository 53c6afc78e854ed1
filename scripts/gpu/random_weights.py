"""Random tensors in the encodings of safetensors and GGUF, written as fast as the disk takes them.

A tensor repeats a random tile whose length is a prime above any row count, so no two of its rows are equal.
"""

import math
import random
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import BinaryIO

from random_llama import Tensor

TILE_BLOCKS = 131_071
QUANTILES = 4096

# Without it, every writer would make its own copy of a tile that is not cached yet.
TILE_LOCK = threading.Lock()


@dataclass(frozen=True)
class Encoding:
    ggml_type: int
    block_weights: int
    block_bytes: int
    make_tile: Callable[[random.Random, NormalDist], bytes]

    def size_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


def float_tile(source: random.Random, normal: NormalDist, size_bytes: int) -> bytes:
    """A bf16 is the upper two bytes of an f32."""
    values = [struct.pack("<f", normal.inv_cdf((index + 0.5) / QUANTILES)) for index in range(QUANTILES)]
    return b"".join(source.choices([value[-size_bytes:] for value in values], k=TILE_BLOCKS))


def quantized_tile(source: random.Random, block_bytes: int, scale_offset: int, scale: float) -> bytes:
    """Random codes, and in each block an f16 scale of either sign."""
    tile = bytearray(source.randbytes(TILE_BLOCKS * block_bytes))
    sizes = [sign * scale * percent / 100 for sign in (-1, 1) for percent in range(70, 131)]
    scales = struct.pack(f"<{TILE_BLOCKS}e", *source.choices(sizes, k=TILE_BLOCKS))
    tile[scale_offset::block_bytes], tile[scale_offset + 1 :: block_bytes] = scales[::2], scales[1::2]
    return bytes(tile)


def code_deviation(bits: int) -> float:
    return 2**bits / math.sqrt(12)


F32 = Encoding(0, 1, 4, lambda source, normal: float_tile(source, normal, 4))
BF16 = Encoding(30, 1, 2, lambda source, normal: float_tile(source, normal, 2))
Q4_0 = Encoding(2, 32, 18, lambda source, normal: quantized_tile(source, 18, 0, normal.stdev / code_deviation(4)))
# A weight is the product of a 6-bit code, an 8-bit scale and the block's scale.
Q6_K = Encoding(
    14,
    256,
    210,
    lambda source, normal: quantized_tile(source, 210, 208, normal.stdev / code_deviation(6) / code_deviation(8)),
)


@cache
def tile(encoding: Encoding, role: str, mean: float, deviation: float) -> bytes:
    """Several periods of the tile where it is short, since large writes are faster."""
    period = encoding.make_tile(random.Random(role), NormalDist(mean, deviation))
    return period * math.ceil((4 << 20) / len(period))


def write(file: BinaryIO, tensor: Tensor, encoding: Encoding) -> None:
    with TILE_LOCK:
        data = memoryview(tile(encoding, tensor.role, tensor.mean, tensor.deviation))
    # The end token's row, the last, is zero. Its logit of 0 is then never the largest, nor within a top_p of 0.9.
    zero_bytes = encoding.size_bytes(tensor.shape[1]) if tensor.role == "output" else 0
    left_bytes = encoding.size_bytes(tensor.weights) - zero_bytes
    start = random.Random(tensor.name).randrange(TILE_BLOCKS) * encoding.block_bytes
    while left_bytes:
        left_bytes -= file.write(data[start : start + left_bytes])
        start = 0
    file.write(bytes(zero_bytes))
