"""A Llama checkpoint of random weights in bf16, written with the standard library alone."""

import json
import math
import os
import random
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

CHUNK_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class Size:
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int


BILLION = Size(vocabulary=49152, hidden=2048, mlp=8192, layers=16, heads=32, kv_heads=8)
SMALL = Size(vocabulary=1024, hidden=128, mlp=384, layers=2, heads=4, kv_heads=2)


def write(folder: Path, size: Size) -> int:
    """Returns the bytes of the weights, all of which a step reads."""
    folder.mkdir()
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": size.vocabulary,
        "hidden_size": size.hidden,
        "intermediate_size": size.mlp,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": size.vocabulary - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(size.vocabulary)))

    header, end = {}, 0
    for name, shape in shapes(size).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    source = random.Random(0)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes(size).items():
            count = math.prod(shape)
            # A matrix keeps the size of its input. The norms' weights are from 0.5 to 2, with either sign.
            largest = 2.0 if len(shape) == 1 else 2 / math.sqrt(shape[1])
            for start in range(0, count, CHUNK_WEIGHTS):
                file.write(numbers(source, min(CHUNK_WEIGHTS, count - start), largest))
            if "embed_tokens" in name:
                # With a logit of 0, the end token is never the likeliest.
                file.seek(-2 * size.hidden, os.SEEK_CUR)
                file.write(bytes(2 * size.hidden))
    return end


def shapes(size: Size) -> dict[str, list[int]]:
    hidden, kv = size.hidden, size.hidden // size.heads * size.kv_heads
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [size.mlp, hidden],
        "mlp.up_proj": [size.mlp, hidden],
        "mlp.down_proj": [hidden, size.mlp],
    }
    modules = {"embed_tokens": [size.vocabulary, hidden], "norm": [hidden]}
    modules |= {f"layers.{index}.{name}": shape for index in range(size.layers) for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in modules.items()}


def numbers(source: random.Random, count: int, largest: float) -> bytearray:
    """Random bits, but for the upper seven of each exponent. So magnitudes span a factor of 4, up to about `largest`."""
    exponent = round((math.log2(largest) + 125) / 2)
    data = bytearray(source.randbytes(2 * count))
    data[1::2] = data[1::2].translate(bytes(byte & 0x80 | exponent for byte in range(256)))
    return data


def tokenizer(vocabulary: int) -> dict[str, object]:
    """Byte-level BPE, whose tokens are the bytes and then pairs of them."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = [chr(code) for code in printable + list(range(256, 512 - len(printable)))]
    merges = list(islice(product(alphabet, repeat=2), vocabulary - len(alphabet)))
    tokens = alphabet + ["".join(pair) for pair in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
