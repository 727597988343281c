"""Times a PaddleFormers model of two layers on the CPU, plain and converted.

Paddle has no 16-bit matmul there. So the plain model runs in float32 only, and the converted one
has just its experts in bfloat16.
"""

from __future__ import annotations

import argparse
import os
import resource
import runpy
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import fastdeploy_moe
from fastdeploy_moe.benchmark.tables import print_header, print_row
from fastdeploy_moe.benchmark.timing import mean_seconds

BUILDER = Path(__file__).resolve().parents[1] / "tests/support/paddleformers.py"
# Qwen3-30B-A3B, with the part of its vocabulary that goes with two of its 48 layers.
QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936 // 24,
}
PREFILL, STEPS, TURNS = 256, 4, 3


def build_model(fd_fallback: bool) -> Any:
    """Its weights are windows on one run of random numbers: drawing them all takes a minute."""
    from paddleformers.transformers.model_utils import no_init_weights

    build = runpy.run_path(str(BUILDER))["build"]
    with paddle.LazyGuard(), no_init_weights():
        model = build("qwen3_moe", seed=None, fd_fallback=fd_fallback, **QWEN3_30B)
    numbers = 0.02 * np.random.default_rng(0).standard_normal(2**22 + 1, np.float32)
    for index, weight in enumerate(model.parameters()):
        is_norm = weight.ndim == 1
        weight.set_value(np.resize(1 + numbers if is_norm else numbers[index:], weight.shape))
    return model


def milliseconds(model: Any, prompt: Any) -> list[float]:
    """For the prefill and for a token after 16 others, then for their MoE blocks alone."""

    def decode() -> float:
        cache = model(prompt[:, :16], use_cache=True, return_dict=True).past_key_values
        tokens = iter(prompt[:, 16 : 16 + STEPS].split(STEPS, axis=1))
        return mean_seconds(
            lambda: model(next(tokens), past_key_values=cache, use_cache=True), STEPS
        )

    def blocks(tokens: int) -> float:
        x = paddle.randn([1, tokens, model.config.hidden_size])
        return mean_seconds(lambda: [layer.mlp(x) for layer in model.model.layers], 1)

    turns = [
        (mean_seconds(lambda: model(prompt), 1), decode(), blocks(PREFILL), blocks(1))
        for _ in range(TURNS)
    ]
    return [1e3 * statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@paddle.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fd-fallback", action="store_true")
    options = parser.parse_args()
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(len(os.sched_getaffinity(0)))
    model = build_model(options.fd_fallback)
    prompt = paddle.randint(1, model.config.vocab_size, [1, PREFILL])

    times = {"plain, float32": milliseconds(model, prompt)}
    expected, peak, start = model(prompt[:, :16])[0], peak_gigabytes(), time.perf_counter()
    fastdeploy_moe.convert(model)
    print(f"convert took {time.perf_counter() - start:.1f} s.")
    print(f"The peak of memory went from {peak:.2f} to {peak_gigabytes():.2f} GB.")
    difference = float((model(prompt[:, :16])[0] - expected).abs().max())
    print(f"The logits differ by {difference:.1e} at most.")
    times["converted, float32"] = milliseconds(model, prompt)
    for layer in model.model.layers:
        layer.mlp.experts.to(dtype="bfloat16")
    times["converted, bfloat16 experts"] = milliseconds(model, prompt)

    print_header("ms", f"prefill of {PREFILL}", "a token", "blocks: prefill", "blocks: a token")
    for label, row in times.items():
        pairs = zip(times["plain, float32"], row, strict=True)
        print_row(label, *(f"{ms:.1f} ({plain / ms:.1f})" for plain, ms in pairs))


if __name__ == "__main__":
    main()
