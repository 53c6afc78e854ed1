"""The shape, the tokenizer and the tensors of a Llama whose weights are random."""

import math
import random
import string
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, product

CONTEXT_TOKENS = 8192
ROPE_THETA = 500_000.0
NORM_EPSILON = 1e-5
END_TOKEN = "<|end_of_text|>"

BYTE_TOKENS = 256
SPACE = "\u0120"


@dataclass(frozen=True)
class Tensor:
    name: str
    gguf_name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def role(self) -> str:
        """Its name without the layer, such as `attn_q`."""
        return self.gguf_name.split(".")[-2]


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int

    def tensors(self) -> list[Tensor]:
        hidden, kv = self.hidden, self.hidden // self.heads * self.kv_heads

        def matrix(rows: int, columns: int, gain: float = 1.0) -> tuple[tuple[int, ...], float, float]:
            return (rows, columns), gain / math.sqrt(columns), 0.0

        norm = (hidden,), 0.1, 1.0
        # All layers together add about as much as the embedding holds. With more, a deep random model is chaotic,
        # and would magnify rounding beyond any tolerance.
        residual_gain = 1 / math.sqrt(self.layers)
        layer = {
            ("input_layernorm", "attn_norm"): norm,
            # Larger queries make attention pick out a few keys, so that a wrong key shows in the logits.
            ("self_attn.q_proj", "attn_q"): matrix(hidden, hidden, 2.0),
            ("self_attn.k_proj", "attn_k"): matrix(kv, hidden),
            ("self_attn.v_proj", "attn_v"): matrix(kv, hidden),
            ("self_attn.o_proj", "attn_output"): matrix(hidden, hidden, 2 * residual_gain),
            ("post_attention_layernorm", "ffn_norm"): norm,
            ("mlp.gate_proj", "ffn_gate"): matrix(self.mlp, hidden),
            ("mlp.up_proj", "ffn_up"): matrix(self.mlp, hidden),
            ("mlp.down_proj", "ffn_down"): matrix(hidden, self.mlp, residual_gain),
        }
        modules = {
            ("model.embed_tokens", "token_embd"): ((self.vocabulary, hidden), 1.0, 0.0),
            **{
                (f"model.layers.{index}.{name}", f"blk.{index}.{gguf_name}"): values
                for index in range(self.layers)
                for (name, gguf_name), values in layer.items()
            },
            ("model.norm", "output_norm"): norm,
            # Logits get a standard deviation of 2, near that of a trained model.
            ("lm_head", "output"): matrix(self.vocabulary, hidden, 2.0),
        }
        return [Tensor(f"{name}.weight", f"{gguf}.weight", *values) for (name, gguf), values in modules.items()]

    def step_tensors(self) -> list[Tensor]:
        """Those that a decode step reads in full, which leaves out the embedding table."""
        return [tensor for tensor in self.tensors() if tensor.role != "token_embd"]

    def prefill_flops(self, tokens: int) -> int:
        """Only the last token needs logits, and causal attention needs half of each of its two products."""
        matrices = [tensor for tensor in self.step_tensors() if len(tensor.shape) == 2]
        products = sum(2 * matrix.weights * (1 if matrix.role == "output" else tokens) for matrix in matrices)
        return products + 2 * tokens * tokens * self.hidden * self.layers

    def prompt_ids(self, source: random.Random, tokens: int) -> list[int]:
        return source.choices(range(BYTE_TOKENS, self.vocabulary - 1), k=tokens)

    def prompt_text(self, source: random.Random, tokens: int) -> str:
        spellings = vocabulary(self.vocabulary)
        return "".join(spellings[token] for token in self.prompt_ids(source, tokens)).replace(SPACE, " ")


LLAMA_3_8B = Shape(vocabulary=128256, hidden=4096, mlp=14336, layers=32, heads=32, kv_heads=8)
SMALL = Shape(vocabulary=512, hidden=256, mlp=256, layers=2, heads=2, kv_heads=1)


@cache
def vocabulary(size: int) -> list[str]:
    """Byte-level BPE: the bytes, then words that start with a space, and last the end token."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = [chr(code) for code in printable + list(range(256, 512 - len(printable)))]
    words = chain.from_iterable(product(string.ascii_lowercase, repeat=length) for length in range(1, 5))
    return [*alphabet, *(SPACE + "".join(word) for word in islice(words, size - BYTE_TOKENS - 1)), END_TOKEN]


def merges(size: int) -> list[str]:
    """Each word grows a letter at a time, so a text of N words has exactly N tokens."""
    return [f"{word[:-1]} {word[-1]}" for word in vocabulary(size)[BYTE_TOKENS:-1]]
