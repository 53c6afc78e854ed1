#!/usr/bin/env python3
"""Have `peft` write LoRA adapters for the tiny checkpoints, and record what it computes with them.

With a real model's name, record instead what `peft` generates with the adapters that `bench::write_adapter` makes
from the seeds 0 to 99. Those weights are not kept.

usage: adapters.py tests/data/adapters [HuggingFaceTB/SmolLM2-135M-Instruct]
needs: pip install torch transformers gguf peft
"""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import make
import numpy as np
import peft
import real
import torch
import transformers
import vocabularies

Settings = dict[str, Any]

TOKENS = [5 + index * 23 % 61 for index in range(20)]
# So many of the first numbers in each row of logits, or in a pooled vector, are recorded.
RECORDED = 6

REAL_ADAPTERS, REAL_RANK, REAL_PROMPT, REAL_NEW_TOKENS = 100, 16, "My favourite thing is", 4


@dataclass
class Case:
    base: str
    settings: Settings = field(default_factory=dict)
    auto_class: str = "AutoModelForCausalLM"
    dtype: torch.dtype = torch.bfloat16
    is_pickled: bool = False


def targets(*modules: str) -> Settings:
    return {"target_modules": list(modules)}


MULTIMODAL = "AutoModelForImageTextToText"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
PATTERNS = {
    "rank_pattern": {"k_proj": 1, r"layers\.1\..*_proj": 19, "^model.layers.0.mlp.up_proj": 5},
    # `proj` is only the end of a module's last name, so it matches nothing.
    "alpha_pattern": {"proj": 100, "(q|v)_proj": 2.5, "mlp.down_proj": 9},
}

CASES = {
    "llama3": Case("llama3", dtype=torch.float32),
    "llama3-patterns": Case("llama3", PATTERNS | {"use_rslora": True}),
    "llama3-layer": Case(
        "llama3", targets("q_proj", "v_proj") | {"layers_to_transform": [1], "layers_pattern": "layers"}
    ),
    "llama3-regex": Case(
        "llama3",
        {"target_modules": r"(?!.*\.0\.mlp).*_proj", "exclude_modules": ["o_proj"]},
        dtype=torch.float16,
        is_pickled=True,
    ),
    "llama3-embedding": Case("llama3", targets("embed_tokens", "lm_head", "up_proj")),
    "phi": Case("phi", targets("dense", "fc1", "lm_head")),
    "phi3": Case("phi3"),
    "gpt2": Case("gpt2", {"fan_in_fan_out": True}),
    "gpt_neox": Case("gpt_neox"),
    "granite": Case("granite", targets("embed_tokens", *ATTENTION, *MLP)),
    "gemma3": Case("gemma3", targets("embed_tokens", *ATTENTION, *MLP), MULTIMODAL),
    "gemma4": Case("gemma4", {"target_modules": r".*language_model.*(_proj|_projection|_gate)"}, MULTIMODAL),
    "lfm2": Case("lfm2"),
    "qwen3_5": Case("qwen3_5", auto_class=MULTIMODAL),
    "qwen3_moe": Case("qwen3_moe", targets(*ATTENTION)),
    "t5": Case("t5", auto_class="AutoModelForSeq2SeqLM"),
    "bert": Case("retrieval/bert", auto_class="AutoModel"),
    "gptq-act-order": Case("gptq-act-order"),
    "llama.gguf": Case("llama.gguf"),
    "qwen3.gguf": Case("qwen3.gguf", targets("embed_tokens", *ATTENTION, *MLP), dtype=torch.float32),
}


def load_base(tiny: Path, case: Case) -> Any:
    if case.base.startswith("gptq") or case.base.endswith(".gguf"):
        # Making the checkpoint again gives its dequantized twin.
        with tempfile.TemporaryDirectory() as folder:
            return make.write_checkpoint(Path(folder) / case.base, vocabularies.train())
    auto_class = getattr(transformers, case.auto_class)
    return auto_class.from_pretrained(tiny / case.base, dtype=torch.float32, attn_implementation="eager")


def write_adapter(folder: Path, base: Any, case: Case) -> None:
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 6, "target_modules": "all-linear"} | case.settings)
    model = peft.get_peft_model(base, config)
    torch.manual_seed(sum(folder.name.encode()))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.normal_(0.0, 0.1)
    model.peft_config["default"].base_model_name_or_path = f"tiny/{case.base}"
    # PEFT saves a copy of an embedding or an output layer that has an update.
    has_copies = any(name in config.target_modules for name in ("embed_tokens", "lm_head"))
    model.to(case.dtype).save_pretrained(
        folder, safe_serialization=not case.is_pickled, save_embedding_layers=has_copies
    )
    (folder / "README.md").unlink()


def outputs(model: Any, case: Case) -> list[list[float]]:
    """The logits after each token, or the mean of an encoder's hidden states."""
    tokens = torch.tensor([TOKENS])
    if case.auto_class == "AutoModel":
        rows = model(input_ids=tokens).last_hidden_state.mean(1)
    elif case.auto_class == "AutoModelForSeq2SeqLM":
        rows = model(input_ids=tokens, decoder_input_ids=tokens).logits[0]
    else:
        rows = model(input_ids=tokens, use_cache=False).logits[0]
    return [[round(number, 4) for number in row] for row in rows[:, :RECORDED].tolist()]


def write_tiny(target: Path) -> None:
    tiny = target.with_name("tiny")
    with (target / "outputs.jsonl").open("w") as lines, (target / "greedy.jsonl").open("w") as greedy:
        for name, case in CASES.items():
            write_adapter(target / name, load_base(tiny, case), case)
            model = peft.PeftModel.from_pretrained(load_base(tiny, case), target / name).eval()
            line = {"adapter": name, "base": case.base, "tokens": TOKENS, "outputs": outputs(model, case)}
            print(json.dumps(line), file=lines)
            if case.base == "llama3":
                tokenizer = make.Tokenizer.from_file(str(tiny / case.base / "tokenizer.json"))
                print(json.dumps({"model": name} | make.generate(model, tokenizer, make.PROMPTS[0])), file=greedy)


def seeded_weights(shapes: dict[str, torch.Size], seed: int) -> dict[str, torch.Tensor]:
    """The twin of `host/model/src/adapter/random.rs`: each byte that SplitMix64 gives makes one weight."""
    names = sorted(shapes)
    lengths = [shapes[name].numel() for name in names]
    assert all(length % 8 == 0 for length in lengths)
    words = np.arange(1, sum(lengths) // 8 + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    weights = torch.from_numpy((words ^ (words >> 31)).view(np.int8)) / 2048
    return {name: part.view(shapes[name]) for name, part in zip(names, weights.split(lengths), strict=True)}


def record_real(target: Path, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = peft.LoraConfig(r=REAL_RANK, lora_alpha=4 * REAL_RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config).eval()
    shapes = {
        key: weight.shape for key, weight in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }
    with (target / "seeded.jsonl").open("w") as lines:
        for seed in range(REAL_ADAPTERS):
            peft.set_peft_model_state_dict(model, seeded_weights(shapes, seed))
            line = real.generate(model, tokenizer, REAL_PROMPT, REAL_NEW_TOKENS)
            print(json.dumps({"model": f"seed-{seed}"} | line, ensure_ascii=False), file=lines)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with torch.no_grad():
        if len(sys.argv) == 2:
            write_tiny(Path(sys.argv[1]))
        else:
            record_real(Path(sys.argv[1]), sys.argv[2])
