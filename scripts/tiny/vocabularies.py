"""Tiny tokenizers of the three kinds that checkpoints come with."""

import json
import math
from collections import Counter
from itertools import pairwise

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

END = "</s>"
TEXT = (
    "The ferry leaves the north pier at 7 and again at noon. In winter there's one boat, and when the wind is in "
    "the east there is none. Then the post waits, the café stays open late, and the pilot mends his nets."
)
QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"


def train() -> dict[str, Tokenizer]:
    return {"bytes": byte_level(), "pieces": byte_fallback(), "unigram": unigram()}


def byte_level() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    tokenizer.add_special_tokens([END])
    return tokenizer


def byte_fallback() -> Tokenizer:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=70))
    learned = json.loads(learner.to_str())["model"]
    controls = ["<unk>", "<s>", END]
    pieces = controls + [f"<0x{byte:02X}>" for byte in range(256)] + list(learned["vocab"])
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(controls)
    return tokenizer


def unigram() -> Tokenizer:
    text, controls = "▁" + TEXT.replace(" ", "▁"), ["<pad>", END, "<unk>"]
    counts = Counter(text) + Counter(a + b for a, b in pairwise(text) if b != "▁")
    scored = [(piece, math.log(count / len(text))) for piece, count in counts.most_common()]
    tokenizer = Tokenizer(models.Unigram([(control, 0.0) for control in controls] + scored, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {END}", special_tokens=[(END, 1)])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(controls)
    return tokenizer
