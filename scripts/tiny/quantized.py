"""Writes a model in a quantized format, and leaves the model as its dequantized twin."""

import itertools
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

Kind = gguf.GGMLQuantizationType

# `gguf` cannot quantize to these, so their blocks are random: where each f16 factor lies, and its value.
RANDOM_BLOCKS = {Kind.Q4_K: {0: 1.2e-4, 2: 9e-4}, Kind.Q5_K: {0: 6e-5, 2: 9e-4}, Kind.Q6_K: {208: 3e-5}}
OTHER_KINDS = [Kind.Q8_0, Kind.Q4_0, Kind.Q5_0, Kind.Q4_1, Kind.Q5_1, Kind.F16, Kind.BF16]
GPTQ_GROUP = 32


def write_gguf(path: Path, model: Any, tokenizer: Tokenizer, in_f32: bool = False) -> None:
    """The matrices take each type in turn, unless they are all to stay in F32."""
    config = model.config
    out = gguf.GGUFWriter(path, config.model_type)
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(head_dim)
    out.add_value_length(head_dim)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    write_tokenizer(out, tokenizer, config)

    is_llama = config.model_type == "llama"
    if is_llama:
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        out.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    random, wide_kinds, kinds = np.random.default_rng(0), itertools.cycle(RANDOM_BLOCKS), itertools.cycle(OTHER_KINDS)
    for name, weight in model.named_parameters():
        kind = Kind.F32 if in_f32 or weight.ndim == 1 else next(kinds if weight.shape[1] % gguf.QK_K else wide_kinds)
        if kind in RANDOM_BLOCKS:
            data = random.integers(0, 256, gguf.quant_shape_to_byte_shape(weight.shape, kind), dtype=np.uint8)
            for offset, factor in RANDOM_BLOCKS[kind].items():
                data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)[:, offset // 2] = factor
        else:
            data = gguf.quantize(weight.numpy().copy(), kind)
        weight.copy_(torch.tensor(gguf.dequantize(data, kind)))
        if is_llama and name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, head_dim // 2, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name, f"GGUF has no name for {name}"
        out.add_tensor(gguf_name, data, raw_dtype=kind)
    for finish in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        finish()


def write_tokenizer(out: Any, tokenizer: Tokenizer, config: Any) -> None:
    model, controls = json.loads(tokenizer.to_str())["model"], tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(i) or f"[PAD{i}]" for i in range(config.vocab_size)]
    marks = {"[PAD": gguf.TokenType.UNUSED, "<0x": gguf.TokenType.BYTE, "<unk>": gguf.TokenType.UNKNOWN}
    plain = [gguf.TokenType.CONTROL if i in controls else gguf.TokenType.NORMAL for i in range(len(tokens))]
    out.add_token_list(tokens)
    out.add_token_types([next((marks[m] for m in marks if t.startswith(m)), plain[i]) for i, t in enumerate(tokens)])
    out.add_eos_token_id(config.eos_token_id)
    out.add_chat_template("{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    if model["byte_fallback"]:
        out.add_tokenizer_model("llama")
        out.add_token_scores([-float(i) for i in range(len(tokens))])
        out.add_bos_token_id(tokenizer.token_to_id("<s>"))
    else:
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("qwen2")
        out.add_token_merges([" ".join(pair) for pair in model["merges"]])


def rewrite_as_gptq(folder: Path, model: Any, act_order: bool) -> None:
    """Rounds to nearest, in AutoGPTQ's layout. With `act_order`, groups are not runs of columns."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if not name.endswith("_proj.weight"):
            continue
        columns = weight.shape[1]
        group = (torch.randperm(columns) if act_order else torch.arange(columns)) // GPTQ_GROUP
        members = torch.stack([weight.T[group == i] for i in range(columns // GPTQ_GROUP)])
        scales = ((members.amax(1) - members.amin(1)) / 15).half()
        zeros = (-members.amin(1) / scales).round().clamp(1, 15)
        codes = (weight.T / scales[group] + zeros[group]).round().clamp(0, 15)
        weight.copy_((scales[group] * (codes - zeros[group])).T)
        del tensors[name]
        stored = {"qweight": pack(codes.T).T, "qzeros": pack(zeros - 1), "scales": scales, "g_idx": group.int()}
        tensors |= {name.removesuffix("weight") + key: value.contiguous() for key, value in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP, "desc_act": act_order, "sym": False}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def pack(codes: torch.Tensor) -> torch.Tensor:
    """Eight neighbours in a row make a word, with the first in its lowest bits."""
    return (codes.long().reshape(len(codes), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
