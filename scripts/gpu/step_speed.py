"""Decoding and prefill through HTTP, against the ceilings that this GPU is measured to have."""

import statistics
import time

import checkpoints
from client import Timing, sampled
from fixture import Fixture, Model, together

BANDWIDTH_TARGET = 0.70
FOUR_BIT_TARGET = 2.0
PEAK_TARGET = 0.45


async def run(fixture: Fixture) -> None:
    sizes, report = fixture.sizes, fixture.report
    bf16, q4 = fixture.full("bf16"), fixture.full("q4")
    await fixture.wait_for_checkpoints()
    bandwidth = peak_flops = None
    async with fixture.attempt("ceiling: copies"):
        bandwidth = fixture.ceilings.memory_bytes_per_second if fixture.ceilings else None
    for model in (bf16, q4):
        await one_stream(fixture, model, bandwidth)
    for model, streams in [(bf16, sizes.streams), (bf16, sizes.few_streams), (q4, sizes.streams)]:
        async with fixture.attempt(check := f"speed: {streams} streams, {model.form}"):
            started, client_started = time.monotonic(), time.thread_time()
            rate = await greedy_rate(fixture, model, streams)
            busy = (time.thread_time() - client_started) / (time.monotonic() - started)
            report.figure(check, f"{describe(rate, streams)}, client {busy:.0%} busy")
    async with fixture.attempt(check := f"speed: {sizes.streams} sampled streams, bf16"):
        rate = await decode_rate(fixture, bf16, sizes.streams, sizes.short_prompt_tokens, is_sampled=True)
        report.figure(check, describe(rate, sizes.streams))
    async with fixture.attempt(check := f"speed: 1 stream after {sizes.long_prompt_tokens} tokens, bf16"):
        report.figure(check, describe(await decode_rate(fixture, bf16, 1, sizes.long_prompt_tokens), 1))
    # Prefill comes last, because its ceiling waits for torch to be imported.
    async with fixture.attempt("ceiling: bf16 product"):
        peak_flops = await measure_peak(fixture)
    for model in (bf16, q4):
        await prefill(fixture, model, peak_flops)


async def measure_peak(fixture: Fixture) -> float | None:
    answer = await fixture.peers["peak"].ask(size=fixture.sizes.product_size)
    if "skipped" in answer:
        fixture.report.skip("ceiling: bf16 product", answer["skipped"])
        return None
    fixture.report.figure("ceiling: bf16 product", f"{answer['flops'] / 1e12:.0f} TFLOP/s")
    return answer["flops"]


async def one_stream(fixture: Fixture, model: Model, bandwidth: float | None) -> None:
    async with fixture.attempt(check := f"speed: 1 stream, {model.form}"):
        rate = await greedy_rate(fixture, model, 1)
        share = rate * step_bytes(model) / bandwidth if bandwidth else None
        measured = describe(rate, 1) + ("" if share is None else f", {share:.0%} of bandwidth")
        bf16_rate = fixture.rates.get((fixture.full("bf16"), 1))
        if model.form == "bf16" and share is not None:
            fixture.report.speed(check, measured, f"{BANDWIDTH_TARGET:.0%}", share >= BANDWIDTH_TARGET)
        elif model.form == "q4" and bf16_rate:
            gain = rate / bf16_rate
            fixture.report.speed(check, f"{measured}, {gain:.2f}x", f"{FOUR_BIT_TARGET}x bf16", gain >= FOUR_BIT_TARGET)
        else:
            fixture.report.figure(check, measured)


def step_bytes(model: Model) -> int:
    return (checkpoints.gguf_bytes if model.form == "q4" else checkpoints.bf16_bytes)(model.shape.step_tensors())


async def prefill(fixture: Fixture, model: Model, peak_flops: float | None) -> None:
    tokens = fixture.sizes.prefill_tokens
    async with fixture.attempt(check := f"speed: prefill of {tokens}, {model.form}"):
        server = await fixture.serving(model)
        timings = [
            await server.timed_stream(model.name, fixture.prompt(tokens), 1) for _ in range(fixture.sizes.repeats + 1)
        ]
        seconds = statistics.median(timing.arrivals[0] - timing.sent for timing in timings[1:])
        flops = model.shape.prefill_flops(tokens) / seconds
        measured = f"{tokens / seconds:,.0f} tok/s, {seconds * 1e3:.1f} ms, {flops / 1e12:.0f} TFLOP/s"
        if peak_flops:
            share = flops / peak_flops
            fixture.report.speed(check, f"{measured}, {share:.0%} of peak", f"{PEAK_TARGET:.0%}", share >= PEAK_TARGET)
        else:
            fixture.report.figure(check, measured)


async def greedy_rate(fixture: Fixture, model: Model, streams: int) -> float:
    """After short prompts. It is measured once, however many steps ask for it."""
    if (model, streams) not in fixture.rates:
        fixture.rates[model, streams] = await decode_rate(fixture, model, streams, fixture.sizes.short_prompt_tokens)
    return fixture.rates[model, streams]


async def decode_rate(
    fixture: Fixture, model: Model, streams: int, prompt_tokens: int, is_sampled: bool = False
) -> float:
    """Tokens a second over all streams: the median of a few runs, after a shorter one that warms up."""
    sizes, server = fixture.sizes, await fixture.serving(model)

    async def measure(tokens: int) -> float:
        timings = await together(
            server.timed_stream(
                model.name, fixture.prompt(prompt_tokens), tokens, **(sampled(seed) if is_sampled else {})
            )
            for seed in range(streams)
        )
        return steady_rate(timings)

    await measure(sizes.timed_tokens // 4)
    return statistics.median([await measure(sizes.timed_tokens) for _ in range(sizes.repeats)])


def steady_rate(timings: list[Timing]) -> float:
    """Counts only the time in which every stream was decoding. If there was none, prefill counts too."""
    start, end = max(timing.arrivals[0] for timing in timings), min(timing.arrivals[-1] for timing in timings)
    if end <= start:
        start, end = min(timing.sent for timing in timings), max(timing.arrivals[-1] for timing in timings)
    return sum(start < arrival <= end for timing in timings for arrival in timing.arrivals) / (end - start)


def describe(rate: float, streams: int) -> str:
    return f"{rate:,.0f} tok/s, {streams / rate * 1e3:.2f} ms a step"
