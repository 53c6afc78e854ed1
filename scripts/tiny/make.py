#!/usr/bin/env python3
"""Write tiny random checkpoints of the plain families, and what `transformers` generates from them.

usage: make.py tests/data/tiny
needs: pip install torch transformers gguf
"""

import json
import sys
from pathlib import Path
from typing import Any

import quantized
import torch
import transformers
import vocabularies
from tokenizers import Tokenizer

NEW_TOKENS = 20
PROMPTS = ["The café", vocabularies.TEXT + " 寿司"]
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
WIDE = GROUPED | {"hidden_size": 256, "head_dim": 16}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 2, "decoder_start_token_id": 0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE = {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 8.0]}
TIED = {"tie_word_embeddings": True}

# The model type, the tokenizer and the settings of each checkpoint.
CHECKPOINTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama2": ("llama", "pieces", SHAPE | {"rope_scaling": {"type": "linear", "factor": 2.0}, "mlp_bias": True}),
    "llama3": ("llama", "bytes", GROUPED | LLAMA3_ROPE | TIED | {"attention_bias": True}),
    "mistral": ("mistral", "pieces", GROUPED | {"sliding_window": 19}),
    "qwen2": ("qwen2", "bytes", GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", "bytes", GROUPED | TIED | {"head_dim": 16}),
    "phi": ("phi", "bytes", SHAPE | {"partial_rotary_factor": 0.5}),
    "phi3": (
        "phi3",
        "pieces",
        GROUPED
        | {"rope_scaling": LONG_ROPE, "partial_rotary_factor": 0.75, "sliding_window": 40}
        | {"original_max_position_embeddings": 400, "max_position_embeddings": 4000},
    ),
    "gpt_neox": ("gpt_neox", "bytes", SHAPE | {"use_parallel_residual": False, "rotary_pct": 0.5}),
    "gpt2": ("gpt2", "bytes", {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "t5": ("t5", "unigram", T5 | {"num_decoder_layers": 1, "relative_attention_max_distance": 40}),
    "starcoder2": ("starcoder2", "bytes", GROUPED | {"sliding_window": 400}),
    "gptq": ("qwen2", "bytes", GROUPED | TIED),
    "gptq-act-order": ("llama", "pieces", GROUPED | TIED | {"hidden_size": 64}),
    "llama.gguf": ("llama", "pieces", WIDE | LLAMA3_ROPE | TIED),
    "qwen2.gguf": ("qwen2", "bytes", GROUPED),
    "qwen3.gguf": ("qwen3", "bytes", GROUPED | TIED | {"head_dim": 16}),
}

# These keep the settings as they are spelled above, which is how `transformers` 4 wrote them.
OLDER_CONFIGS = {"llama2", "llama3", "qwen2", "phi3"}


def random_model(model_type: str, settings: dict[str, Any], tokenizer: Tokenizer, gain: float) -> Any:
    """Every weight matters to the result, is exact in bf16 and f16, and the output layer has padding."""
    settings = {"max_position_embeddings": 400, **json.loads(json.dumps(settings))}
    tokens = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": tokenizer.token_to_id(vocabularies.END)}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=384, **tokens, **settings)
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(1.0 if name.endswith("weight") else 0.0, 0.3)
        elif len(weight) == config.vocab_size:
            weight.normal_(0.0, (8.0 if model_type == "t5" else 1.5) * weight.shape[1] ** -0.5)
            weight[tokenizer.get_vocab_size() :] *= 3
        else:
            weight.normal_(0.0, (0.6 if name.endswith(".q.weight") else gain) * weight.shape[1] ** -0.5)
        weight.copy_((weight * 4096).round().bfloat16() / 4096)
    return model


def generate(model: Any, tokenizer: Tokenizer, prompt: str) -> dict[str, Any]:
    """A line in the format of `greedy.jsonl`. Nothing is cached, so each step sees the whole sequence."""
    prompt_ids = tokenizer.encode(prompt).ids
    ids: list[int] = []
    logprobs, margins = [], []
    while len(ids) < NEW_TOKENS and ids[-1:] != [model.config.eos_token_id]:
        if model.config.is_encoder_decoder:
            output = model(torch.tensor([prompt_ids]), decoder_input_ids=torch.tensor([[0, *ids]]), use_cache=False)
        else:
            output = model(torch.tensor([prompt_ids + ids]), use_cache=False)
        best = output.logits[0, -1, : tokenizer.get_vocab_size()].log_softmax(-1).topk(2)
        ids.append(int(best.indices[0]))
        logprobs.append(round(float(best.values[0]), 4))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
    return {"prompt": prompt, "prompt_ids": prompt_ids, "ids": ids, "logprobs": logprobs, "margins": margins}


def write_folder(folder: Path, model: Any, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
    model.to(torch.float16 if folder.name in OLDER_CONFIGS else torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="40KB" if folder.name == "mistral" else "1GB")
    (folder / "generation_config.json").unlink()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = json.loads((folder / "config.json").read_text())
    if folder.name in OLDER_CONFIGS:
        newer = ("rope_parameters", "layer_types", "dtype", "head_dim")
        config = {key: value for key, value in config.items() if key not in newer} | settings
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def write_checkpoint(path: Path, tokenizers: dict[str, Tokenizer]) -> Any:
    """Writes the checkpoint that has the name of `path`, and gives a model in float32 with the same weights."""
    name = path.name
    model_type, kind, settings = CHECKPOINTS[name]
    torch.manual_seed(sum(name.encode()))
    # Sharp attention over so few dimensions would magnify the rounding of inputs to 8 bits.
    gain = 0.6 if name.startswith("gptq") or name.endswith(".gguf") else 1.3
    model = random_model(model_type, settings, tokenizers[kind], gain)
    if name.endswith(".gguf"):
        quantized.write_gguf(path, model, tokenizers[kind])
    else:
        write_folder(path, model, settings, tokenizers[kind])
        model = type(model).from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    if name.startswith("gptq"):
        quantized.rewrite_as_gptq(path, model, act_order=name != "gptq")
    return model


def main(target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    tokenizers = vocabularies.train()
    with (target / "greedy.jsonl").open("w") as lines, torch.no_grad():
        for name, (_, kind, _) in CHECKPOINTS.items():
            model, tokenizer = write_checkpoint(target / name, tokenizers), tokenizers[kind]
            for prompt in PROMPTS:
                print(json.dumps({"model": name} | generate(model, tokenizer, prompt)), file=lines)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
