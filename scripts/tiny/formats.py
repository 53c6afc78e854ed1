#!/usr/bin/env python3
"""Write a tiny checkpoint in each quantized format, with that format's own packer.

Beside them go `greedy.jsonl`, with what `transformers` generates from the dequantized weights, and
`rows.safetensors`, with the last row of each dequantized matrix.

usage: formats.py tests/data/tiny/formats
needs: pip install torch transformers gguf compressed-tensors; pip install --no-deps autoawq auto-round;
       llama.cpp's llama-quantize on the PATH
"""

import importlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import make
import quantized
import torch
import transformers
import vocabularies
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

Tensors = dict[str, torch.Tensor]

SHAPE = make.GROUPED | make.TIED | {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 32, "head_dim": 16}
# GGML's K types need rows of 256.
WIDE = SHAPE | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}

# fmt: off
GGML_TYPES = {
    "attn_q": "q2_k", "attn_k": "q3_k", "attn_v": "iq4_xs", "attn_output": "iq4_nl",
    "ffn_gate": "iq4_xs", "ffn_up": "q2_k", "ffn_down": "mxfp4",
}
# fmt: on

GROUPS = {"strategy": "group", "group_size": 32}
FP8 = {"type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4}
POWERS_OF_TWO = {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}

# The format and the weights' settings of each projection, in compressed-tensors.
INTEGER_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "q_proj": ("pack-quantized", GROUPS | {"num_bits": 4}),
    "k_proj": ("pack-quantized", GROUPS | {"num_bits": 4, "symmetric": False}),
    "v_proj": ("pack-quantized", GROUPS | {"num_bits": 8, "symmetric": False}),
    "o_proj": ("pack-quantized", {"strategy": "channel", "num_bits": 8}),
    "gate_proj": ("int-quantized", {"strategy": "channel", "num_bits": 8}),
    "up_proj": ("pack-quantized", {"strategy": "group", "group_size": 16, "num_bits": 4, "symmetric": False}),
    "down_proj": ("pack-quantized", {"strategy": "channel", "num_bits": 4}),
}
FLOAT_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "q_proj": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [16, 32]}),
    "k_proj": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "v_proj": ("float-quantized", FP8 | {"strategy": "channel"}),
    "o_proj": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
    "gate_proj": ("mxfp4-pack-quantized", FP4 | GROUPS | POWERS_OF_TWO),
    "up_proj": ("mxfp8-quantized", FP8 | GROUPS | POWERS_OF_TWO),
    "down_proj": ("float-quantized", FP8 | {"strategy": "channel"}),
}
IGNORED = ["lm_head", "model.layers.2.self_attn.k_proj"]
ACT_ORDER = "model.layers.1.self_attn.q_proj"


def projections(model: Any) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if name.endswith("_proj"))


def bare_import(name: str) -> Any:
    """Imports a module without its packages' `__init__`, which would need all that the library depends on."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        if package in sys.modules:
            continue
        spec = importlib.util.find_spec(package)
        assert spec, f"{package} is not installed"
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def round_to_nearest(linear: Any, bits: int, group_size: int, is_symmetric: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds the weights in place, and returns their scales and zero points."""
    groups, top = linear.weight.view(len(linear.weight), -1, group_size), 2**bits - 1
    if is_symmetric:
        scales = (groups.abs().amax(2, keepdim=True) / (top // 2)).half().float()
        zeros = torch.full_like(scales, top // 2 + 1)
    else:
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low) / top).half().float()
        zeros = (-low / scales).round().clamp(1, top)
    groups.copy_(((groups / scales + zeros).round().clamp(0, top) - zeros) * scales)
    return scales[..., 0], zeros[..., 0]


def awq(model: Any, tensors: Tensors) -> dict[str, Any]:
    packer = bare_import("awq.modules.linear.gemm").WQLinear_GEMM
    for name, linear in projections(model):
        scales, zeros = round_to_nearest(linear, 4, 32, is_symmetric=False)
        del tensors[f"{name}.weight"]
        tensors |= packer.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T).state_dict(prefix=f"{name}.")
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def gptq8(model: Any, tensors: Tensors) -> dict[str, Any]:
    """The third layer has zero points, and the fourth overrides the settings."""
    bare_import("auto_round.utils.bit_packing")
    vars(sys.modules["auto_round.utils"])["get_packing_device"] = lambda _: "cpu"
    packer = bare_import("auto_round_extension.torch.qlinear_torch_zp").QuantLinear
    for name, linear in projections(model):
        bits, group_size = (4, 16) if ".3." in name else (8, 32)
        scales, zeros = round_to_nearest(linear, bits, group_size, is_symmetric=".2." not in name)
        packed = packer(bits, group_size, linear.in_features, linear.out_features, bias=False, g_idx=True)
        packed.pack(linear, scales, zeros)
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    overrides = {r"+:.*\.2\..*": {"sym": False}, r"+:.*\.3\..*": {"bits": 4, "group_size": 16}}
    return {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": False, "sym": True, "dynamic": overrides}


def fp8(model: Any, tensors: Tensors, block: list[int] | None = None) -> dict[str, Any]:
    """Without blocks, attention is saved as Ministral 3 has it, and the rest with a `weight_scale` for each row."""
    for name, linear in projections(model):
        by_rows = not block and ".mlp." in name
        settings = transformers.FineGrainedFP8Config(weight_block_size=(1, linear.in_features) if by_rows else block)
        quantizer: Any = SimpleNamespace(quantization_config=settings)
        stored = Fp8Quantize(quantizer).convert({f"{name}.weight": linear.weight})
        codes, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale_inv"]
        if by_rows:
            stored[f"{name}.weight_scale"] = stored.pop(f"{name}.weight_scale_inv")
        elif not block:
            scales = scales.bfloat16().squeeze()
            stored |= {f"{name}.weight_scale_inv": scales, f"{name}.activation_scale": torch.tensor(0.02).bfloat16()}
        restored = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales.float()})
        linear.weight.copy_(restored["weight"])
        tensors |= stored
    return transformers.FineGrainedFP8Config("dynamic" if block else "static", weight_block_size=block).to_dict()


def compressed(model: Any, tensors: Tensors, schemes: dict[str, tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    groups = {
        f"group_{index}": {"targets": [f"re:.*{module}"], "format": form, "weights": weights}
        for index, (module, (form, weights)) in enumerate(schemes.items())
    }
    copy = type(model)(model.config)
    copy.load_state_dict(model.state_dict())
    apply_quantization_config(copy, QuantizationConfig.model_validate({"config_groups": groups, "ignore": IGNORED}))
    for name, linear in projections(copy):
        if name not in IGNORED:
            model.get_submodule(name).weight.copy_(calibrate(linear))
            del tensors[f"{name}.weight"]
    compressor = ModelCompressor.from_pretrained_model(copy)
    compressor.compress_model(copy)
    tensors |= {name: tensor for name, tensor in copy.state_dict().items() if "_proj." in name}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        return json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def calibrate(linear: Any) -> torch.Tensor:
    """Sets the scales from the range of each block, as llm-compressor would, and returns the rounded weights."""
    settings, weight = linear.quantization_scheme.weights, linear.weight
    rows, columns = torch.atleast_2d(linear.weight_scale).shape
    blocks = weight.view(rows, -1, columns, weight.shape[1] // columns)
    global_scale = getattr(linear, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale)
    linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
    linear.weight_zero_point.copy_(zero_point.view_as(linear.weight_zero_point))
    return fake_quantize(weight, linear.weight_scale, linear.weight_zero_point, settings, global_scale=global_scale)


def compressed_integers(model: Any, tensors: Tensors) -> dict[str, Any]:
    """Today's library no longer writes an activation order, so one matrix has its columns shuffled afterwards."""
    settings = compressed(model, tensors, INTEGER_SCHEMES)
    weight = model.get_submodule(ACT_ORDER).weight
    order = torch.randperm(weight.shape[1])
    weight.copy_(weight[:, order])
    codes = unpack_from_int32(tensors[f"{ACT_ORDER}.weight_packed"], 4, weight.shape)
    tensors[f"{ACT_ORDER}.weight_packed"] = pack_to_int32(codes[:, order], 4)
    tensors[f"{ACT_ORDER}.weight_g_idx"] = (order // 32).int()
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return settings


def round_to_four_bits(weight: torch.Tensor) -> None:
    """Rounds in place as Bulkhead does with Q2_K, so that the comparisons need no wider tolerance for that type."""
    groups = weight.view(-1, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales, offsets = ((high - low) / 15).half().float(), low.half().float()
    groups.copy_(((groups - offsets) / scales + 0.5).floor().clamp(0, 15) * scales + offsets)


def write_gguf(path: Path, model: Any, tokenizer: Tokenizer) -> Tensors:
    """Returns the dequantized matrices, by their names in the file."""
    with tempfile.NamedTemporaryFile() as source:
        quantized.write_gguf(Path(source.name), model, tokenizer, in_f32=True)
        types = [word for name, kind in GGML_TYPES.items() for word in ("--tensor-type", f"{name}={kind}")]
        command = ["llama-quantize", "--token-embedding-type", "q3_k", *types, source.name, str(path), "Q2_K", "1"]
        subprocess.run(command, check=True, capture_output=True)
    stored = gguf.GGUFReader(path).tensors
    assert {tensor.tensor_type.name.lower() for tensor in stored} == {"f32", *GGML_TYPES.values()}
    weights = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in stored}
    for tensor in stored:
        if tensor.tensor_type == gguf.GGMLQuantizationType.Q2_K:
            round_to_four_bits(weights[tensor.name])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight.copy_(weights[str(names.get_name(name, try_suffixes=(".weight",)))])
    return {name: weight for name, weight in weights.items() if weight.ndim == 2}


# Each function replaces weights in `tensors`, leaves the model as its dequantized twin, and returns the settings.
FOLDERS: dict[str, tuple[str, Callable[[Any, Tensors], dict[str, Any]]]] = {
    "awq": ("qwen2", awq),
    "gptq8": ("llama", gptq8),
    "fp8-blocks": ("qwen3", lambda model, tensors: fp8(model, tensors, [16, 32])),
    "fp8": ("llama", fp8),
    "compressed-integers": ("llama", compressed_integers),
    "compressed-floats": ("qwen3", lambda model, tensors: compressed(model, tensors, FLOAT_SCHEMES)),
}


def write_folder(folder: Path, model: Any, tokenizer: Tokenizer) -> Tensors:
    """Returns the dequantized matrices."""
    tensors = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    settings = FOLDERS[folder.name][1](model, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return {f"{name}.weight": linear.weight for name, linear in projections(model)}


def main(target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    tokenizer, rows, heights = vocabularies.byte_level(), {}, {}
    with (target / "greedy.jsonl").open("w") as lines, torch.no_grad():
        for name in [*FOLDERS, "low-bits.gguf"]:
            torch.manual_seed(sum(name.encode()))
            model_type, shape, write = (
                (FOLDERS[name][0], SHAPE, write_folder) if name in FOLDERS else ("qwen3", WIDE, write_gguf)
            )
            # Four narrow layers magnify any rounding to 8 bits, so the weights are smaller than in make.py.
            model = make.random_model(model_type, shape, tokenizer, gain=0.25)
            # With a tied output layer, so weak a model would otherwise only repeat its last token.
            model.model.norm.weight[::2] *= -1
            for tensor, weight in write(target / name, model, tokenizer).items():
                rows[f"{name}/{tensor}"], heights[f"{name}/{tensor}"] = weight[-1].clone(), str(len(weight))
            for prompt in make.PROMPTS:
                print(json.dumps({"model": name} | make.generate(model, tokenizer, prompt)), file=lines)
    save_file(rows, target / "rows.safetensors", metadata=heights)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
