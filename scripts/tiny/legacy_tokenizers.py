#!/usr/bin/env python3
"""Write tiny tokenizers that have no `tokenizer.json`, and the ids that `transformers` gives with them.

usage: legacy_tokenizers.py tests/data/tokenizers
needs: pip install transformers sentencepiece protobuf

Run it with `transformers` 5, and then with `transformers` 4.57. The second run writes only FastChat-T5's case,
because FastChat uses the slow `T5Tokenizer`, which version 5 no longer has.
"""

import io
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import transformers
import vocabularies
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "",
    "The ferry leaves at 7, and there's 1234 boats",
    " the  pilot   mends\n\nhis\tnets ",
    "ﬁne ｃafe\u0301 寿司",
    "<s>the boat</s> the wind</s>the post",
    "<|endoftext|> late<|turn|>the<tool> pier <sep>east",
    "a <b> {the}\n`café` <= 1^2\\",
]
# Each line is the code points that are replaced, a tab, and their replacement.
NORMALIZATION = "FB01\t66 69\nFF43\t63\n65 301\tE9\nA\t20\n9\t20\n"
FASTCHAT_TOKENS = ["[PAD]", "<", "{", "\n", "}", "`", " ", "\\", "^", "\t"]
PIECES, UNIGRAM_PIECES, BYTE_TOKENS, EXTRA_IDS = 340, 50, 340, 3
BYTE_LEVEL = {"vocab.json": "vocab.json", "merges.txt": "merges.txt"}


def train_sentencepiece(path: Path, **options: Any) -> None:
    model = io.BytesIO()
    sentences = iter(vocabularies.TEXT.split(". "))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, character_coverage=1.0, minloglevel=2, **options
    )
    # The model records its options, and the path of the rules would differ between runs.
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.ClearField("normalization_rule_tsv")
    path.write_bytes(proto.SerializeToString())


def train(target: Path) -> None:
    bpe = {"model_type": "bpe", "vocab_size": PIECES, "byte_fallback": True}
    verbatim = bpe | {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    train_sentencepiece(target / "llama.model", **verbatim)
    gemma = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "user_defined_symbols": ["<tool>", "\n\n"]}
    train_sentencepiece(target / "gemma.model", add_dummy_prefix=False, **verbatim, **gemma)
    with tempfile.NamedTemporaryFile("w") as rules:
        print(NORMALIZATION, end="", file=rules, flush=True)
        train_sentencepiece(target / "normalizing.model", normalization_rule_tsv=rules.name, **bpe)
        t5 = {"vocab_size": UNIGRAM_PIECES, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        train_sentencepiece(target / "t5.model", normalization_rule_tsv=rules.name, **t5)

    # Merges that are learnt across words make the ids depend on where a pre-tokenizer splits.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=BYTE_TOKENS, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"])
    tokenizer.train_from_iterator(TEXTS[1:4], trainer)
    tokenizer.model.save(str(target))


def case(files: dict[str, str], model_type: str, config: dict[str, Any], **more: Any) -> dict[str, Any]:
    """`copy` names the files that are copied into a folder, and `write` has the contents of the others."""
    write = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
    return {"copy": files, "write": write | {f"{name}.json": contents for name, contents in more.items()}}


def cases() -> dict[str, dict[str, Any]]:
    llama, t5 = {"tokenizer.model": "llama.model"}, {"spiece.model": "t5.model"}
    with_bos = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}

    def decoder(first: int) -> dict[str, Any]:
        turn = {"content": "<|turn|>", "special": True, "rstrip": True, "normalized": False}
        tool = {"content": "<tool>", "special": False, "normalized": False}
        return {"added_tokens_decoder": {str(first): turn, str(first + 1): tool}}

    return {
        "llama": case(llama, "llama", with_bos),
        "llama, legacy": case(llama, "llama", with_bos | {"legacy": True, "add_eos_token": True}),
        "llama, no prefix": case(llama, "llama", with_bos | {"add_bos_token": False, "add_prefix_space": False}),
        "llama, no class": case(llama, "llama", {"add_bos_token": False}),
        "llama, added_tokens.json": case(
            llama,
            "llama",
            with_bos | {"legacy": False},
            added_tokens={"<|turn|>": PIECES, "<tool>": PIECES + 1},
            special_tokens_map={"eos_token": {"content": "<|turn|>"}, "sep_token": "<sep>"},
        ),
        "mistral": case(llama, "mistral", with_bos),
        "phi3": case(llama, "phi3", with_bos | {"legacy": False} | decoder(PIECES)),
        "normalizing": case({"tokenizer.model": "normalizing.model"}, "mistral", with_bos),
        "gemma": case({"tokenizer.model": "gemma.model"}, "gemma2", {"add_bos_token": True}),
        "t5": case(t5, "t5", {"extra_ids": EXTRA_IDS}, added_tokens={"<tool>": UNIGRAM_PIECES + EXTRA_IDS}),
        "gpt2": case(BYTE_LEVEL, "gpt2", {}),
        "gpt2, prefix": case(BYTE_LEVEL, "gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        "gpt_neox": case(BYTE_LEVEL, "gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
        "qwen2": case(BYTE_LEVEL, "qwen2", {"tokenizer_class": "Qwen2Tokenizer"} | decoder(BYTE_TOKENS)),
    }


def fastchat() -> dict[str, Any]:
    """The tokens are those that FastChat's `train_flant5.py` adds, in its order."""
    ids = {token: UNIGRAM_PIECES + EXTRA_IDS + index for index, token in enumerate(FASTCHAT_TOKENS)}
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": EXTRA_IDS, "pad_token": "<pad>"}
    return case({"spiece.model": "t5.model"}, "t5", config, added_tokens=ids, special_tokens_map={"pad_token": "[PAD]"})


def assemble(source: Path, files: dict[str, Any], folder: Path) -> None:
    for name, original in files["copy"].items():
        shutil.copy(source / original, folder / name)
    for name, contents in files["write"].items():
        (folder / name).write_text(json.dumps(contents) + "\n")


def write_cases(path: Path, named: dict[str, dict[str, Any]], texts: list[str], **options: Any) -> None:
    with path.open("w") as lines:
        for name, files in named.items():
            with tempfile.TemporaryDirectory() as folder:
                assemble(path.parent, files, Path(folder))
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
            ids = {text: tokenizer(text).input_ids for text in texts}
            line = {"name": name, **files, "eos": tokenizer.eos_token_id, "ids": ids}
            if options:
                decoding = {"skip_special_tokens": True, "spaces_between_special_tokens": False}
                line["decoded"] = {text: tokenizer.decode(ids[text], **decoding) for text in texts}
            print(json.dumps(line, ensure_ascii=False), file=lines)


def main(target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    # A prompt that starts with a BOS gets no second one in Bulkhead, so no text starts with one.
    texts = [f"then{text}" if text.startswith("<") else text for text in TEXTS] + ["<extra_id_0>the<extra_id_2>"]
    if transformers.__version__.startswith("4."):
        write_cases(target / "fastchat.jsonl", {"fastchat": fastchat()}, texts, use_fast=False)
    else:
        train(target)
        write_cases(target / "legacy.jsonl", cases(), texts)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
