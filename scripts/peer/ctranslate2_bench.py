#!/usr/bin/env python3
"""Measure CTranslate2 in int8 on the work in t5_work.py.

usage: echo encode generate | ctranslate2_bench.py MODEL_FOLDER THREADS
needs: pip install ctranslate2

worker.py describes the output.
"""

import json
import sys
from functools import cache, partial
from pathlib import Path

import ctranslate2
import t5_work
import worker


def load(folder: Path, threads: int) -> t5_work.Generate:
    translator = ctranslate2.Translator(str(folder), "cpu", compute_type="int8", intra_threads=threads)
    vocabulary = json.loads((folder / "shared_vocabulary.json").read_text())
    # Greedy, and with no limit on the input's length.
    translate = partial(translator.translate_batch, beam_size=1, max_input_length=0)
    tokens_read: dict[int, int] = {}

    def generate(ids: list[int], new_tokens: int) -> tuple[int, int]:
        batch = [[vocabulary[id] for id in ids]]
        if len(ids) not in tokens_read:
            # Only the attention weights show how many tokens the encoder read. This is in the untimed request.
            tokens_read[len(ids)] = len(
                translate(batch, max_decoding_length=1, return_attention=True)[0].attention[0][0]
            )
        result = translate(batch, min_decoding_length=new_tokens, max_decoding_length=new_tokens)[0]
        return tokens_read[len(ids)], len(result.hypotheses[0])

    return generate


def main(folder: Path, threads: int) -> None:
    # Where waking a thread is slow, as in a virtual machine, one thread decodes faster than several.
    choices = [load(folder, count) for count in {1, threads}]

    @cache
    def fastest(work: str) -> t5_work.Generate:
        return max(choices, key=lambda generate: t5_work.measure(generate, work))

    worker.serve({"version": ctranslate2.__version__}, lambda work: t5_work.measure(fastest(work), work))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]))
