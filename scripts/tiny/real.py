#!/usr/bin/env python3
"""Record what `transformers` generates from a real model in float32, for the prompts that the others were given.

usage: real.py ibm-granite/granite-3.1-1b-a400m-instruct tests/data/greedy.jsonl
needs: pip install torch transformers
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS = 20


def generate(model: Any, tokenizer: Any, prompt: str, new_tokens: int = NEW_TOKENS) -> dict[str, Any]:
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=new_tokens, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    prompt_ids = inputs.input_ids[0].tolist()
    ids = output.sequences[0, len(prompt_ids) :].tolist()
    best = torch.cat(output.logits)[:, : len(tokenizer)].log_softmax(-1).topk(2).values.tolist()
    return {
        "prompt": prompt,
        "prompt_ids": prompt_ids,
        "ids": ids,
        "text": tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False),
        "logprobs": [round(first, 4) for first, _ in best],
        "margins": [round(first - second, 4) for first, second in best],
    }


def main(name: str, references: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # SmolLM3's settings switch the cache off, which only makes it slow.
    model.generation_config.use_cache = True
    others = [line for line in references.read_text().splitlines() if json.loads(line)["model"] != name]
    prompts = dict.fromkeys(json.loads(line)["prompt"] for line in others)
    lines = [json.dumps({"model": name} | generate(model, tokenizer, text), ensure_ascii=False) for text in prompts]
    references.write_text("\n".join(others + lines) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
