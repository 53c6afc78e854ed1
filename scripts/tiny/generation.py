#!/usr/bin/env python3
"""Write two tiny checkpoints, and what `generate` gives with each setting of `generation_config.json`.

usage: generation.py tests/data/tokenizers tests/data/generation
needs: pip install torch transformers sentencepiece protobuf

The checkpoints have no `tokenizer.json`. Their tokenizers come from `legacy_tokenizers.py`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import legacy_tokenizers as legacy
import torch
import transformers

NEW_TOKENS = 8
# A smaller lead of the best token could be lost to rounding.
MIN_MARGIN = 0.03
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
# These spread the logits. T5 divides its output by the root of its width.
FINAL_NORMS = {"model.norm.weight": 3.0, "decoder.final_layer_norm.weight": 16.0}


def random_model(model_type: str, seed: int) -> Any:
    torch.manual_seed(seed)
    if model_type == "t5":
        size = legacy.UNIGRAM_PIECES + legacy.EXTRA_IDS + len(legacy.FASTCHAT_TOKENS)
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=size, **T5))
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=legacy.PIECES, **LLAMA))
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(0.0, 0.05 if ".q." in name else 0.25)
        elif name in FINAL_NORMS:
            weight.fill_(FINAL_NORMS[name])
        weight.copy_(weight.bfloat16())
    return model.eval()


def generate(model: Any, prompt: list[int], settings: dict[str, Any], tokenizer: Any) -> list[int] | None:
    """The new tokens, or None if one of them won too narrowly."""
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=NEW_TOKENS,
        tokenizer=tokenizer,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    best = torch.cat(output.scores).topk(2).values
    is_clear = (best[:, 0] - best[:, 1]).min() > MIN_MARGIN
    return output.sequences[0, -len(output.scores) :].tolist() if is_clear else None


def all_settings(plain: list[int], end: int, decoder_len: int) -> list[dict[str, Any]]:
    """These are aimed at the reply `plain`. With `early`, the reply would end at its third token."""
    early = {"eos_token_id": [end, plain[2]]}
    return [
        {"suppress_tokens": [plain[1], plain[3]]},
        {"begin_suppress_tokens": [plain[0]]},
        {"forced_eos_token_id": end},
        {"bad_words_ids": [[plain[1]]]},
        {"bad_words_ids": [plain[1:3], [plain[2], plain[0]]]},
        {"sequence_bias": [[[plain[0]], -30.0], [[20], 3.0], [[20, 21], 60.0]]},
        early,
        early | {"bad_words_ids": [[plain[2]]]},
        early | {"min_new_tokens": 2},
        early | {"min_new_tokens": 3},
        early | {"min_length": decoder_len + 2},
        early | {"min_length": decoder_len + 3},
        early | {"min_length": 99, "min_new_tokens": 1},
        early | {"min_length": 99, "forced_eos_token_id": end},
    ]


def references(model: Any, prompt: list[int], tokenizer: Any) -> list[dict[str, Any]] | None:
    """None if this model's replies would not show the effect of every setting."""
    end, is_t5 = model.config.eos_token_id, model.config.is_encoder_decoder
    plain = generate(model, prompt, {}, None)
    if plain is None or end in plain or len(set(plain[:3])) < 3:
        return None
    runs = [(prompt, settings) for settings in [{}, *all_settings(plain, end, 1 if is_t5 else len(prompt))]]
    # A BOS is forced only after a single token: T5's start token, or the shortest of prompts.
    second = generate(model, prompt if is_t5 else prompt[:1], {"forced_bos_token_id": 9}, None)
    if second is None:
        return None
    for start in [prompt] if is_t5 else [prompt, prompt[:1]]:
        runs.append((start, {"forced_bos_token_id": 9, "begin_suppress_tokens": [second[1]]}))
    if not is_t5:
        stop = tokenizer.convert_ids_to_tokens(plain[3]).replace("▁", " ")
        if stop.startswith("<"):
            return None
        runs.append((prompt, {"stop_strings": [stop]}))
    lines = []
    for start, settings in runs:
        ids = generate(model, start, settings, tokenizer)
        if ids is None:
            return None
        lines.append({"model": model.config.model_type, "prompt": start, "settings": settings, "ids": ids})
    return lines


def main(tokenizers: Path, target: Path) -> None:
    lines = []
    for name, files in [("llama", legacy.cases()["llama"]), ("t5", legacy.fastchat())]:
        folder = target / name
        folder.mkdir(parents=True, exist_ok=True)
        legacy.assemble(tokenizers, files, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer("ferry").input_ids
        for seed in range(1000):
            model = random_model(name, seed)
            if found := references(model, prompt, tokenizer):
                break
        else:
            sys.exit(f"no seed suits {name}")
        lines += found
        model.to(torch.bfloat16).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
    (target / "generate.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with torch.no_grad():
        main(Path(sys.argv[1]), Path(sys.argv[2]))
