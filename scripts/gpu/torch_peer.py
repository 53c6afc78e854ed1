"""What torch and transformers measure, in a process of its own: `torch_peer.py peak|transformers DEVICE`.

It imports them at once, and touches the GPU only when a JSON request has come on its input. So it can be started
early, and the slow imports cost no time. The answer is its last line of output.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch


def median_seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """One more run comes first, to warm up."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def peak(device: str, size: int) -> dict[str, Any]:
    left, right, result = (torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(3))
    products = 10
    seconds = median_seconds(lambda: [torch.mm(left, right, out=result) for _ in range(products)], device, 5)
    return {"flops": products * 2 * size**3 / seconds}


def generate(
    device: str, folder: str, prompts: list[list[int]], tokens: int, repeats: int, scored: list[int]
) -> dict[str, Any]:
    """Times decoding in bf16, and scores each token of `scored` but the first."""
    # cuDNN's attention is planned anew for each length of the keys, which would count against transformers.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Loading straight onto the device is faster, but needs accelerate.
    placement = {"device_map": device} if transformers.utils.is_accelerate_available() else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **placement).to(device)
    ids = torch.tensor(prompts, device=device)

    def run(count: int) -> None:
        settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": model.config.eos_token_id}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        assert output.shape[1] == ids.shape[1] + count, "the reply stopped early"

    whole_s = median_seconds(lambda: run(tokens), device, repeats)
    prefill_s = median_seconds(lambda: run(1), device, repeats)

    # In bf16, transformers rounds the residual and the logits, which alone would use up the tolerance.
    sequence = torch.tensor(scored, device=device)
    logprobs = model.float()(sequence[None, :-1]).logits[0].log_softmax(-1)
    chosen = logprobs.gather(1, sequence[1:, None])[:, 0]
    return {
        "version": transformers.__version__,
        "tokens_per_second": len(prompts) * (tokens - 1) / (whole_s - prefill_s),
        "logprobs": chosen.tolist(),
        "gaps": (logprobs.max(-1).values - chosen).tolist(),
    }


if __name__ == "__main__":
    task, device = sys.argv[1:]
    if task == "transformers":
        import transformers
        import transformers.models.llama.modeling_llama

    request = json.load(sys.stdin)
    if device != "cpu" and not torch.cuda.is_available():
        print(json.dumps({"skipped": "this torch cannot use the GPU"}))
    else:
        with torch.no_grad():
            print(json.dumps(peak(device, **request) if task == "peak" else generate(device, **request)))
