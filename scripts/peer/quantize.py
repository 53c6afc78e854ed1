#!/usr/bin/env python3
"""Quantize a GGUF file with llama.cpp.

usage: quantize.py IN.gguf OUT.gguf Q4_K_M
needs: pip install llama-cpp-python
"""

import ctypes
import sys

import llama_cpp as lc


def main(source: str, target: str, kind: str) -> None:
    params = lc.llama_model_quantize_default_params()
    params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if lc.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)) != 0:
        sys.exit(f"cannot quantize {source}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
