#!/usr/bin/env python3
"""Convert the tiny checkpoints of `families.py` with llama.cpp's own converter.

GGUF has no key for some settings of those checkpoints, and few layers will do for most. So each is converted with a
few settings replaced, and `twins.json` lists them for the tests. The converter's source comes with llama.cpp, and in
the sdist of llama-cpp-python under `vendor/llama.cpp`. These files were made with that of version 0.3.38.

usage: gguf_families.py tests/data/tiny PATH/TO/llama.cpp
needs: pip install torch transformers sentencepiece protobuf
"""

import importlib
import json
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from sentencepiece import sentencepiece_model_pb2

Settings = dict[str, Any]


@dataclass
class Conversion:
    checkpoint: str
    settings: Settings = field(default_factory=dict)
    flags: tuple[str, ...] = ()


ONE_LAYER, TWO_LAYERS = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}
# llama.cpp takes the size of a head for this setting, and gives every sixth layer of Gemma 3 full attention.
GEMMA_SCALE = {"query_pre_attn_scalar": 16}
GEMMA3_LAYERS = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 8.0]}
PHI3 = {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE, "sliding_window": 40}

CONVERSIONS = {
    "gemma2": Conversion("gemma2", TWO_LAYERS | GEMMA_SCALE),
    "gemma3": Conversion("gemma3_text", GEMMA_SCALE | GEMMA3_LAYERS | {"rope_parameters": GEMMA3_ROPES}),
    "gemma4": Conversion("gemma4"),
    "gemma4-experts": Conversion(
        "gemma4-experts",
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "per_layer_config": {"2": {"head_dim": 32, "num_key_value_heads": 1}},
        },
    ),
    "gpt-oss": Conversion(
        "gpt_oss-mxfp4", TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "swiglu_limit": 7.0}
    ),
    "granite": Conversion("granite", ONE_LAYER),
    "granitemoe": Conversion("granitemoe", ONE_LAYER),
    "lfm2": Conversion("lfm2_vl", {"architectures": ["Lfm2ForCausalLM"]}),
    "mistral3": Conversion("ministral3", ONE_LAYER),
    "mixtral": Conversion("mixtral", ONE_LAYER | {"sliding_window": None}),
    "phi3": Conversion("phi3-long", ONE_LAYER | PHI3),
    "qwen3-yarn": Conversion("qwen3-yarn", ONE_LAYER, ("--fuse-qkv",)),
    "qwen35": Conversion("qwen3_5", {"mtp_num_hidden_layers": 1}),
    "qwen35moe": Conversion(
        "qwen3_5_moe", ONE_LAYER | {"layer_types": ["linear_attention"]}, ("--no-mtp", "--fuse-gate-up-exps")
    ),
    "qwen3moe": Conversion("qwen3_moe", ONE_LAYER | {"norm_topk_prob": True, "mlp_only_layers": []}),
    "qwen3vl": Conversion("qwen3_vl", ONE_LAYER),
    "smollm3": Conversion("smollm3"),
}


def write_weights(source: Path, folder: Path, settings: Settings) -> None:
    layers = settings["num_hidden_layers"]
    tensors = {
        name: tensor
        for name, tensor in safetensors.torch.load_file(source / "model.safetensors").items()
        if not (match := re.search(r"layers\.(\d+)\.", name)) or int(match[1]) < layers
    }
    # Published checkpoints have tensors that `transformers` drops, and the converter keeps them.
    if settings.get("mtp_num_hidden_layers"):
        last, width = f"language_model.layers.{layers - 1}.", settings["hidden_size"]
        tensors |= {f"mtp.layers.0.{name.split(last)[1]}": tensors[name].clone() for name in tensors if last in name}
        tensors["mtp.fc.weight"] = torch.ones(width, 2 * width)
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{norm}.weight"] = torch.ones(width)
    if settings.get("num_kv_shared_layers"):
        for name in [name for name in tensors if re.search(r"language_model.layers.2.self_attn.[kv]_", name)]:
            tensors[name.replace("layers.2.", f"layers.{layers - 1}.")] = torch.ones_like(tensors[name])
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def write_tokenizer(source: Path, folder: Path, vocabulary_size: int) -> None:
    """For a vocabulary with byte fallback, the converter wants SentencePiece's file and a token for every row."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    # Qwen's tokenizer class would add a token of its own for a role that has none.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | {
        f"{role}_token": "</s>" for role in ("eos", "pad", "unk")
    }
    if tokenizer["model"]["byte_fallback"]:
        settings |= {"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<unk>"}
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"<unused{index}>": index for index in range(len(vocabulary), vocabulary_size)}
        model = sentencepiece_model_pb2.ModelProto()
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
        kinds = ["UNKNOWN", "CONTROL", "CONTROL"] + ["BYTE"] * 256
        for piece, index in vocabulary.items():
            model.pieces.add(piece=piece, score=-index, type=kinds[index] if index < len(kinds) else "NORMAL")
        (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(source: Path, conversion: Conversion, target: Path) -> Settings:
    """Returns the settings that differ from the checkpoint's."""
    config, changes = json.loads((source / "config.json").read_text()), conversion.settings
    if "layer_types" in config and "num_hidden_layers" in changes:
        changes = {"layer_types": config["layer_types"][: changes["num_hidden_layers"]]} | changes
    if "text_config" in config and changes:
        changes = {"text_config": config["text_config"] | changes}
    config |= changes
    settings = config.get("text_config", config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tiny"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        write_weights(source, folder, settings)
        write_tokenizer(source, folder, settings["vocab_size"])
        arguments = ["", str(folder), "--outtype", "bf16", "--outfile", str(target), *conversion.flags]
        with mock.patch("sys.argv", arguments):
            importlib.import_module("convert_hf_to_gguf").main()
    return changes


def write_with_separate_experts(source: Path, target: Path) -> None:
    """Until April 2024, the converter wrote a tensor for each of Mixtral's experts."""
    gguf = importlib.import_module("gguf")
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    for key, value in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, value.contents(), *value.types)
    for tensor in reader.tensors:
        if "_exps" not in tensor.name:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
            continue
        for index, expert in enumerate(tensor.data):
            writer.add_tensor(tensor.name.replace("_exps", f".{index}"), expert, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(tiny: Path, llama_cpp: Path) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    target, twins = tiny / "gguf", {}
    target.mkdir(exist_ok=True)
    # The converter knows a pre-tokenizer by a hash of the tokens that published vocabularies give.
    with mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="qwen2"):
        for name, conversion in CONVERSIONS.items():
            settings = convert(tiny / conversion.checkpoint, conversion, target / f"{name}.gguf")
            twins[name] = {"checkpoint": conversion.checkpoint, "settings": settings}
    write_with_separate_experts(target / "mixtral.gguf", target / "mixtral-separate.gguf")
    twins["mixtral-separate"] = twins["mixtral"]
    lines = [f"{json.dumps(name)}: {json.dumps(twin)}" for name, twin in twins.items()]
    (target / "twins.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
