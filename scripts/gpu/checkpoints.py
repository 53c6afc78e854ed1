"""Writes a random Llama as a folder of bf16 safetensors, or as a 4-bit GGUF file."""

import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import random_weights
from random_llama import CONTEXT_TOKENS, END_TOKEN, NORM_EPSILON, ROPE_THETA, Shape, Tensor, merges, vocabulary
from random_weights import BF16, F32, Q4_0, Q6_K, Encoding

# Linux lets one thread at a time write to a file, so only separate files are written in parallel.
SHARDS = 13
GGUF_ALIGNMENT = 32


def ensure(work_dir: Path, shape: Shape, is_gguf: bool) -> Path:
    """A checkpoint gets its name only when it is complete, so one that has the name can be reused."""
    path = work_dir / f"llama-{shape.layers}x{shape.hidden}{'.gguf' if is_gguf else ''}"
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        (write_gguf if is_gguf else write_folder)(partial, shape)
        partial.rename(path)
    return path


def link(folder: Path) -> Path:
    """The server tells checkpoints apart by their paths, so it takes a folder of links for another model."""
    other = folder.with_name(f"{folder.name}-links")
    shutil.rmtree(other, ignore_errors=True)
    shutil.copytree(folder, other, copy_function=lambda source, target: Path(target).symlink_to(source))
    return other


def write_folder(folder: Path, shape: Shape) -> None:
    folder.mkdir(exist_ok=True)
    tensors = shape.tensors()
    shards = {f"model-{index + 1:05}-of-{SHARDS:05}.safetensors": tensors[index::SHARDS] for index in range(SHARDS)}
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, [folder / name for name in shards], shards.values()))
    index = {
        "metadata": {"total_size": bf16_bytes(tensors)},
        "weight_map": {tensor.name: name for name, shard in shards.items() for tensor in shard},
    }
    files = {"config": config(shape), "tokenizer": tokenizer(shape.vocabulary), "model.safetensors.index": index}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def bf16_bytes(tensors: list[Tensor]) -> int:
    return sum(BF16.size_bytes(tensor.weights) for tensor in tensors)


def write_shard(path: Path, tensors: list[Tensor]) -> None:
    header, end = {}, 0
    for tensor in tensors:
        start, end = end, end + BF16.size_bytes(tensor.weights)
        header[tensor.name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            random_weights.write(file, tensor, BF16)


def config(shape: Shape) -> dict[str, object]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": CONTEXT_TOKENS,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": shape.vocabulary - 1,
    }


def tokenizer(size: int) -> dict[str, object]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ids = {token: index for index, token in enumerate(vocabulary(size))}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[END_TOKEN], "content": END_TOKEN, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges(size)},
    }


def gguf_encoding(tensor: Tensor) -> Encoding:
    """The types that `llama-quantize` chooses for Q4_0."""
    if len(tensor.shape) == 1:
        return F32
    return Q6_K if tensor.role == "output" else Q4_0


def gguf_bytes(tensors: list[Tensor]) -> int:
    return sum(gguf_encoding(tensor).size_bytes(tensor.weights) for tensor in tensors)


def write_gguf(path: Path, shape: Shape) -> None:
    normal_token, control_token = 1, 3
    settings = {
        "general.architecture": "llama",
        "llama.context_length": CONTEXT_TOKENS,
        "llama.embedding_length": shape.hidden,
        "llama.feed_forward_length": shape.mlp,
        "llama.block_count": shape.layers,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": NORM_EPSILON,
        "llama.rope.freq_base": ROPE_THETA,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": vocabulary(shape.vocabulary),
        "tokenizer.ggml.token_type": [normal_token] * (shape.vocabulary - 1) + [control_token],
        "tokenizer.ggml.merges": merges(shape.vocabulary),
        "tokenizer.ggml.eos_token_id": shape.vocabulary - 1,
    }
    tensors, offset_bytes = shape.tensors(), 0
    with open(path, "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)))
        file.writelines(gguf_value(key) + gguf_type(value) + gguf_value(value) for key, value in settings.items())
        for tensor in tensors:
            rank, ggml_type = len(tensor.shape), gguf_encoding(tensor).ggml_type
            file.write(gguf_value(tensor.gguf_name))
            file.write(struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), ggml_type, offset_bytes))
            offset_bytes += gguf_bytes([tensor])
            offset_bytes += -offset_bytes % GGUF_ALIGNMENT
        for tensor in tensors:
            file.write(bytes(-file.tell() % GGUF_ALIGNMENT))
            random_weights.write(file, tensor, gguf_encoding(tensor))


def gguf_type(value: object) -> bytes:
    return struct.pack("<I", {int: 4, float: 6, str: 8, list: 9}[type(value)])


def gguf_value(value: object) -> bytes:
    if isinstance(value, list):
        return gguf_type(value[0]) + struct.pack("<Q", len(value)) + b"".join(map(gguf_value, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack("<f" if isinstance(value, float) else "<I", value)
