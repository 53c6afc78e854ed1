#!/usr/bin/env python3
"""Write the weights of some tiny checkpoints again, with `torch.save` and with `llama-gguf-split`.

usage: containers.py tests/data/tiny
needs: pip install torch transformers, and llama.cpp's llama-gguf-split on the PATH

Each copy holds the same numbers as its twin from make.py, and is tested with the twin's settings.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

WEIGHTS = "pytorch_model.bin"
StateDict = dict[str, torch.Tensor]

# The test puts these zeros back, as a hole in a sparse file.
HOLE_BYTES = 1 << 32


def transposed(matrix: torch.Tensor) -> torch.Tensor:
    """The same matrix, stored column by column, as the converters from TensorFlow and Flax leave it."""
    return matrix.T.contiguous().T


def write_t5(twin: Path, folder: Path) -> None:
    """A model's own state dict, with its `_metadata` and four names for the embedding."""
    state = transformers.AutoModelForSeq2SeqLM.from_pretrained(twin, dtype=torch.bfloat16).state_dict()
    for name in state:
        if "DenseReluDense" in name or "relative_attention_bias" in name:
            state[name] = transposed(state[name])
    torch.save(state, folder / WEIGHTS)


def write_gpt2(twin: Path, folder: Path) -> None:
    """The older layout, with parameters in place of tensors, and the buffers that `transformers` used to save."""
    state = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.bfloat16).state_dict(keep_vars=True)
    for name in state:
        if name.endswith(("c_attn.weight", "wpe.weight")):
            state[name] = torch.nn.Parameter(transposed(state[name].data))
    state["transformer.ln_f.weight"].is_shared_by_ranks = True
    state["transformer.ln_f.bias"] = state["transformer.ln_f.bias"].data
    state["transformer.ln_f.bias"].is_shared_by_ranks = True
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()
    state["transformer.h.1.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    state["transformer.position_ids"] = torch.arange(8).expand(3, -1)
    state["empty"] = torch.empty(0, 4)
    state["notes"] = {"step": 1 << 40, "loss": 0.5, "tags": ["a", None, b"\xff"], "size": torch.Size([1])}
    torch.save(state, folder / WEIGHTS, _use_new_zipfile_serialization=False)


def in_one_storage(tensors: StateDict) -> StateDict:
    """Views at offsets into one buffer for each type, as sharded training saves them."""
    views: StateDict = {}
    for dtype in sorted({tensor.dtype for tensor in tensors.values()}, key=str):
        group = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
        pieces = torch.cat([tensor.flatten() for tensor in group.values()]).split([t.numel() for t in group.values()])
        views |= {name: piece.view(group[name].shape) for name, piece in zip(group, pieces, strict=True)}
    return views


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """Every other column of a wider tensor, as a slice of a fused weight may be."""
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def write_gptq(twin: Path, folder: Path) -> None:
    """Three shards with int32 tensors, each shard written in another way."""
    tensors = load_file(twin / "model.safetensors")
    shards = [{name: t for name, t in tensors.items() if f".layers.{layer}." in name} for layer in range(2)]
    shards.append({name: tensor for name, tensor in tensors.items() if ".layers." not in name})
    files = [f"pytorch_model-{number:05}-of-00003.bin" for number in (1, 2, 3)]
    views = {name: transposed(t) if name.endswith("qweight") else with_gaps(t) for name, t in shards[1].items()}
    torch.save(in_one_storage(shards[0]), folder / files[0], _use_new_zipfile_serialization=False)
    torch.save(views, folder / files[1])
    unused = {"unused": torch.zeros(4, dtype=torch.float8_e4m3fn)}
    torch.save(shards[2] | unused, folder / files[2], pickle_protocol=4)
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": weight_map}) + "\n")


def write_zip64(twin: Path, folder: Path) -> None:
    """A file of over 4 GiB, whose first tensor is all zeros. Only what lies around those is kept."""
    path = folder / WEIGHTS
    padding = torch.zeros(HOLE_BYTES + 4096, dtype=torch.uint8)
    torch.save({"padding": padding} | in_one_storage(load_file(twin / "model.safetensors")), path)
    with path.open("rb") as file:
        start = file.read(1 << 16)
        head = start[: start.index(bytes(1024))]
        file.seek(len(head) + HOLE_BYTES)
        (folder / "head").write_bytes(head)
        (folder / "tail").write_bytes(file.read())
    path.unlink()


def write_module(_twin: Path, folder: Path) -> None:
    """A whole module and not its state dict, which only running its class could restore."""
    torch.save(torch.nn.Identity(), folder / WEIGHTS)


def write_split(twin: Path, folder: Path) -> None:
    """The first part has no tensors, so that even the rope's divisors are in another part than the settings."""
    flags = ["--split", "--no-tensor-first-split", "--split-max-tensors", "12"]
    subprocess.run(["llama-gguf-split", *flags, twin, folder / "llama"], check=True)


COPIES = {
    "torch/t5": ("t5", write_t5),
    "torch/gpt2": ("gpt2", write_gpt2),
    "torch/gptq": ("gptq", write_gptq),
    "torch/zip64": ("gptq", write_zip64),
    "torch/module": ("gpt2", write_module),
    "split": ("llama.gguf", write_split),
}


def main(target: Path) -> None:
    for name, (twin, write) in COPIES.items():
        shutil.rmtree(target / name, ignore_errors=True)
        (target / name).mkdir(parents=True)
        write(target / twin, target / name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
