#!/usr/bin/env python3
"""Measure OpenVINO GenAI's prefill, on the same work as `bulkhead bench engine`.

usage: echo prefill_512 | openvino_bench.py MODEL_FOLDER THREADS
needs: pip install openvino-genai

worker.py describes the output.
"""

import sys
from functools import partial

import numpy as np
import openvino
import openvino_genai as genai
import worker

ROUNDS = 3


def prefill(pipeline: genai.LLMPipeline, tokens: int) -> None:
    ids = openvino.Tensor(np.random.default_rng().integers(100, 40_000, (1, tokens)))
    metrics = pipeline.generate(ids, max_new_tokens=1, do_sample=False, ignore_eos=True).perf_metrics
    counts = metrics.get_num_input_tokens(), metrics.get_num_generated_tokens()
    if counts != (tokens, 1):
        sys.exit(f"OpenVINO read and wrote {counts} tokens, and not {(tokens, 1)}")


def main(folder: str, threads: int) -> None:
    # As in LLMPipeline's own default, a prompt is not cut into chunks. That default also has a prefix cache.
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = sys.maxsize, False
    pipeline = genai.LLMPipeline(folder, "CPU", scheduler_config=scheduler, INFERENCE_NUM_THREADS=threads)
    warm_lengths: set[int] = set()

    def measure(work: str) -> float:
        tokens = int(work.removeprefix("prefill_"))
        if tokens not in warm_lengths:
            # OpenVINO compiles kernels for each new shape.
            prefill(pipeline, tokens)
            warm_lengths.add(tokens)
        return tokens / worker.median_seconds(partial(prefill, pipeline, tokens), ROUNDS)

    worker.serve({"version": genai.__version__.split("-")[0]}, measure)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]))
