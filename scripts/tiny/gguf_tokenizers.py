#!/usr/bin/env python3
"""Write tiny GGUF vocabularies as JSON, and the ids that llama.cpp gives with each pre-tokenizer.

usage: gguf_tokenizers.py tests/data/tokenizers/gguf.jsonl
needs: pip install gguf tokenizers, and llama.cpp's llama-tokenize on the PATH
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import vocabularies
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXT = "The ferryBoat's HTMLPier isn't 12345 m,  7 a/b!\n/c\n\n  I'LL<|end|> \n the café"
# Older releases of llama.cpp misplace combining marks for `tekken` and `gpt-4o`, so only Qwen gets this text.
MARKS = "नमस्ते की!"
# `pixtral` is left out, because older releases of llama.cpp split it as Llama 3 does and not as Tekken does.
PRE_TOKENIZERS = [
    *["gpt-2", "phi-2", "granite-docling", "smollm", "refact", "starcoder", "llama-bpe", "llama3", "llama-v3"],
    *["lfm2", "smaug-bpe", "dbrx", "qwen2", "deepseek-r1-qwen", "qwen35", "tekken", "gpt-4o"],
]
CONTROLS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"]


def vocabulary(tokenizer: Tokenizer, model: str) -> dict[str, Any]:
    learned = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(learned["vocab"], key=learned["vocab"].get)
    tokens += [control for control in CONTROLS if control not in tokens]
    types = [3 if token in CONTROLS else 6 if token.startswith("<0x") else 1 for token in tokens]
    merges = [" ".join(pair) for pair in learned["merges"]]
    ids = {"bos_token_id": tokens.index("<s>"), "eos_token_id": tokens.index("</s>")}
    return {"model": model, "tokens": tokens, "token_type": types, "merges": merges, **ids}


def byte_level(text: str) -> Tokenizer:
    """The merges are learnt from every pair of neighbouring characters, so the ids show each split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([text[at : at + 2] for at in range(len(text))], trainer)
    return tokenizer


def tokenize(architecture: str, settings: dict[str, Any], text: str) -> list[int]:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        writer = gguf.GGUFWriter(file.name, architecture)
        writer.add_name(architecture)
        for key, value in settings.items():
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        command = ["llama-tokenize", "--model", file.name, "--ids", "--log-disable", "--no-escape", "--stdin"]
        return list(json.loads(subprocess.check_output(command, input=text.encode())))


def main(target: Path) -> None:
    pieces = vocabulary(vocabularies.byte_fallback(), "llama")
    scores = [-float(index) for index in range(len(pieces["tokens"]))]
    groups: list[tuple[str, dict[str, Any], list[str], str]] = [
        ("llama", vocabulary(byte_level(TEXT), "gpt2"), PRE_TOKENIZERS, TEXT),
        ("llama", vocabulary(byte_level(MARKS), "gpt2"), ["qwen2", "qwen35"], MARKS),
        ("gemma4", pieces | {"model": "gemma4", "add_bos_token": False}, ["default"], TEXT),
        ("gemma3", pieces | {"scores": scores, "add_space_prefix": False}, ["default"], TEXT),
        ("phi3", pieces | {"scores": scores}, ["default"], TEXT),
    ]
    with target.open("w") as lines:
        for architecture, settings, names, text in groups:
            ids = {name: tokenize(architecture, settings | {"pre": name}, text) for name in names}
            line = {"architecture": architecture, "settings": settings, "text": text, "ids": ids}
            print(json.dumps(line, ensure_ascii=False), file=lines)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
