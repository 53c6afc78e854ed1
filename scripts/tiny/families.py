#!/usr/bin/env python3
"""Write tiny random checkpoints of the families with experts, recurrent layers or several kinds of attention.

Each has at least four layers. The long prompt crosses several windows and pages.

usage: families.py tests/data/tiny
needs: pip install torch transformers gguf accelerate
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import make
import safetensors.torch
import torch
import transformers
import vocabularies
from tokenizers import Tokenizer

Settings = dict[str, Any]


@dataclass
class Checkpoint:
    model_type: str
    vocabulary: str
    settings: Settings
    # The settings of the encoders, in a multimodal checkpoint. `settings` are then those of its text model.
    encoders: Settings | None = None
    # Whether `config.json` spells the settings as they are given here, which is how the family was published.
    has_published_settings: bool = False
    # Whether one tensor holds all of a layer's experts, where `save_pretrained` would split it.
    has_stacked_experts: bool = False


BASE = make.GROUPED | {"num_hidden_layers": 4}
NARROW = BASE | {"intermediate_size": 32}
HEADS = {"head_dim": 16}
TWO_OF_FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.5, "logits_scaling": 0.8}
GPT_OSS = NARROW | HEADS | TWO_OF_FOUR | {"sliding_window": 21, "swiglu_limit": 1.5}
GPT_OSS_ROPE = {"rope_theta": 500.0, "rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0}}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 3.0, 4.0], "long_factor": [2.0, 4.0, 8.0, 16.0]}
MINISTRAL_ROPE = YARN | {"factor": 25.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
MINISTRAL_SCALES = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
QWEN3_5 = (
    BASE
    | HEADS
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 24}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 0]}}
)
LFM2 = BASE | {"block_multiple_of": 32}
# Low enough to bite on such small scores.
SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
GEMMA = BASE | HEADS | {"sliding_window": 37}
TWO_TO_ONE = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
GEMMA4 = GEMMA | TWO_TO_ONE | {"intermediate_size": 32, "global_head_dim": 32, "final_logit_softcapping": 4.0}
ONE_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP = {"vision_config": ENCODER | {"image_size": 4, "patch_size": 2}}
QWEN_ENCODER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
QWEN_VISION = QWEN_ENCODER | {"patch_size": 2, "num_position_embeddings": 4}

CHECKPOINTS = {
    "qwen3-yarn": Checkpoint("qwen3", "bytes", BASE | HEADS | {"rope_scaling": YARN}, has_published_settings=True),
    # The short prompt's reply passes the trained context, and the long prompt starts beyond it.
    "phi3-long": Checkpoint(
        "phi3",
        "pieces",
        BASE | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 16},
        has_published_settings=True,
    ),
    "smollm3": Checkpoint("smollm3", "bytes", BASE),
    "granite": Checkpoint("granite", "bytes", BASE | GRANITE | {"rms_norm_eps": 0.01}),
    "granitemoehybrid": Checkpoint(
        "granitemoehybrid",
        "bytes",
        BASE
        | GRANITE
        | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope", "shared_intermediate_size": 48}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4},
        has_published_settings=True,
    ),
    "ministral": Checkpoint("ministral", "pieces", GEMMA | TWO_TO_ONE | {"intermediate_size": 32}),
    "ministral3": Checkpoint(
        "mistral3",
        "bytes",
        BASE | HEADS | {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE | MINISTRAL_SCALES},
        {"vision_config": ENCODER | {"head_dim": 8, "patch_size": 2}, "tie_word_embeddings": False},
    ),
    "gemma2": Checkpoint(
        "gemma2", "pieces", GEMMA | SOFT_CAPS | {"query_pre_attn_scalar": 12}, has_published_settings=True
    ),
    "gemma3_text": Checkpoint("gemma3_text", "pieces", GEMMA | TWO_TO_ONE | {"query_pre_attn_scalar": 12}),
    "gemma3": Checkpoint(
        "gemma3",
        "pieces",
        GEMMA
        | {"query_pre_attn_scalar": 16, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        SIGLIP | {"mm_tokens_per_image": 4},
        has_published_settings=True,
    ),
    "gemma4": Checkpoint(
        "gemma4",
        "pieces",
        GEMMA4
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        {"vision_config": ENCODER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}},
        has_published_settings=True,
    ),
    "gemma4-experts": Checkpoint(
        "gemma4_text",
        "pieces",
        GEMMA4
        | ONE_PROJECTION
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "gemma4_unified": Checkpoint("gemma4_unified", "pieces", GEMMA4 | ONE_PROJECTION, {}),
    "mixtral": Checkpoint("mixtral", "pieces", NARROW | TWO_OF_FOUR | {"sliding_window": 45}),
    "qwen3_moe": Checkpoint("qwen3_moe", "bytes", BASE | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "granitemoe": Checkpoint("granitemoe", "bytes", NARROW | TWO_OF_FOUR | GRANITE | make.TIED),
    "gpt_oss": Checkpoint("gpt_oss", "bytes", GPT_OSS | GPT_OSS_ROPE, has_published_settings=True),
    "gpt_oss-mxfp4": Checkpoint("gpt_oss", "bytes", GPT_OSS | GPT_OSS_ROPE),
    "qwen3_vl": Checkpoint(
        "qwen3_vl",
        "bytes",
        BASE | HEADS | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}},
    ),
    "qwen3_5": Checkpoint("qwen3_5", "bytes", QWEN3_5, {"vision_config": QWEN_VISION} | make.TIED),
    "qwen3_5_moe": Checkpoint(
        "qwen3_5_moe",
        "bytes",
        QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
        {"vision_config": QWEN_VISION},
        has_stacked_experts=True,
    ),
    "lfm2": Checkpoint(
        "lfm2",
        "bytes",
        LFM2 | {"block_ff_dim": 80, "full_attn_idxs": [2], "conv_bias": True},
        has_published_settings=True,
    ),
    "lfm2_vl": Checkpoint(
        "lfm2_vl",
        "bytes",
        LFM2 | {"layer_types": ["conv", "full_attention"] * 2},
        {"vision_config": ENCODER | {"patch_size": 2, "num_patches": 4}, "projector_hidden_size": 8},
    ),
}


def text_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Settings:
    tokens = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": tokenizer.token_to_id(vocabularies.END)}
    return {"max_position_embeddings": 400, "vocab_size": 384} | tokens | copy.deepcopy(checkpoint.settings)


def auto_class(checkpoint: Checkpoint) -> Any:
    is_text_only = checkpoint.encoders is None
    return transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText


def random_model(checkpoint: Checkpoint, tokenizer: Tokenizer, gain: float) -> Any:
    """Every weight matters to the result, is exact in bf16 and f16, and the output layer has padding."""
    settings = text_settings(checkpoint, tokenizer)
    if checkpoint.encoders is not None:
        settings = copy.deepcopy(checkpoint.encoders) | {"text_config": settings}
    config = transformers.AutoConfig.for_model(checkpoint.model_type, **settings)
    model = auto_class(checkpoint).from_config(config, attn_implementation="eager").eval()
    for name, weight in model.state_dict().items():
        if weight.ndim <= 1 or name.endswith("bias"):
            # A norm's weight starts as ones, or as zeros in a family that adds 1 to it.
            mean = float(weight.eq(1).all() and not name.endswith("bias"))
            # Gemma 4 does not scale its scores, and relies on small weights in the heads' norms instead.
            is_unscaled = checkpoint.model_type.startswith("gemma4") and name.endswith("q_norm.weight")
            weight.normal_(mean, 0.3).mul_(0.25 if is_unscaled else 1.0)
            # Without mixed signs here, a model with tied embeddings would only repeat its last token.
            if name.endswith(("model.norm.weight", "embedding_norm.weight")):
                weight.normal_(mean - 1.0, 1.0)
        elif len(weight) == 384:
            weight.normal_(0.0, 1.5 * weight.shape[1] ** -0.5)
            weight[tokenizer.get_vocab_size() :] *= 3
        else:
            weight.normal_(0.0, gain * weight.shape[1 if checkpoint.model_type == "gpt_oss" else -1] ** -0.5)
        weight.copy_((weight * 4096).round().bfloat16() / 4096)
    return model


def write_folder(folder: Path, checkpoint: Checkpoint, model: Any, tokenizer: Tokenizer) -> None:
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not checkpoint.has_stacked_experts)
    (folder / "generation_config.json").unlink()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    config = json.loads((folder / "config.json").read_text())
    if checkpoint.has_published_settings and checkpoint.encoders is None:
        config = {key: config[key] for key in ("architectures", "model_type")} | text_settings(checkpoint, tokenizer)
    elif checkpoint.has_published_settings:
        config["text_config"] = text_settings(checkpoint, tokenizer)
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def rewrite_as_mxfp4(folder: Path) -> None:
    """Gives the experts random codes and exponents, in the tensors that gpt-oss was published with."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 123, (experts, rows, columns // 32), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def load(folder: Path, checkpoint: Checkpoint) -> Any:
    """The reference reads the same files as Bulkhead, so a name that only this script knows would be caught."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if folder.name.endswith("mxfp4"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, report = auto_class(checkpoint).from_pretrained(folder, **options)
    if any(report.values()):
        sys.exit(f"{folder}: {report}")
    model.config.eos_token_id = model.config.get_text_config().eos_token_id
    return model.float()


def main(target: Path) -> None:
    tokenizers = vocabularies.train()
    with (target / "families.jsonl").open("w") as lines, torch.no_grad():
        for name, checkpoint in CHECKPOINTS.items():
            torch.manual_seed(sum(name.encode()))
            tokenizer, folder = tokenizers[checkpoint.vocabulary], target / name
            write_folder(folder, checkpoint, random_model(checkpoint, tokenizer, gain=1.0), tokenizer)
            if name.endswith("mxfp4"):
                rewrite_as_mxfp4(folder)
            model = load(folder, checkpoint)
            for prompt in make.PROMPTS:
                print(json.dumps({"model": name} | make.generate(model, tokenizer, prompt)), file=lines)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
