#!/usr/bin/env python3
"""Compare the tokens and the perplexity of one GGUF file in llama.cpp and in a server that has it as its default.

usage: perplexity.py MODEL.gguf tests/data/prose.txt http://127.0.0.1:8080
needs: pip install llama-cpp-python
Fails if the tokens differ, or the perplexities by more than 2%.
"""

import json
import math
import sys
import urllib.request
from pathlib import Path

import llama_cpp


def main(model: str, text: str, url: str) -> None:
    peer = llama_cpp.Llama(model, n_ctx=1024, logits_all=True, verbose=False)
    ids = peer.tokenize(text.encode())
    peer.eval(ids)
    rows = peer.logits_to_logprobs(peer.scores[: len(ids) - 1])
    theirs = math.exp(-sum(float(row[id]) for row, id in zip(rows, ids[1:], strict=True)) / len(rows))

    body = {"inputs": text, "parameters": {"max_new_tokens": 1, "decoder_input_details": True}}
    with urllib.request.urlopen(f"{url}/generate", json.dumps(body).encode()) as reply:
        tokens = json.load(reply)["details"]["prefill"]
    if [token["id"] for token in tokens] != ids:
        sys.exit("the tokens differ")
    ours = math.exp(-sum(token["logprob"] for token in tokens[1:]) / len(rows))
    print(json.dumps({"tokens": len(ids), "llama.cpp": round(theirs, 3), "bulkhead": round(ours, 3)}))
    if abs(ours / theirs - 1) > 0.02:
        sys.exit("the perplexities differ by more than 2%")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).read_text(), sys.argv[3])
