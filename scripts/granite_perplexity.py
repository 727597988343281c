"""The perplexity of examples/granite.py on some texts, with its experts in each format."""

from __future__ import annotations

import argparse
import operator
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from fastdeploy_moe import FusedMoE
from fastdeploy_moe._arrays import Array
from fastdeploy_moe.formats import BLOCK_FP8, FORMATS, FP8_BLOCK
from fastdeploy_moe.layer.weights import as_array, to_tensor
from fastdeploy_moe.reference.activations import activate
from fastdeploy_moe.testing.accuracy import round_to_fp8

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "granite.py"
TOKENS_A_TEXT = 768
FP8_NUMBERS = np.arange(256, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)


def with_fp8_activations(plain: FusedMoE) -> Callable[[Any], Any]:
    """In NumPy, what Hopper computes for long batches: each GEMM's inputs are rounded to FP8."""
    layer = plain.quantize(BLOCK_FP8.quant_method)

    def project(name: str, rows: Array, expert: int) -> Array:
        codes, scale = (as_array(getattr(layer, name + part))[expert] for part in BLOCK_FP8.tensors)
        blocks = FP8_NUMBERS.take(codes.view(np.uint8)).reshape(len(scale), FP8_BLOCK, -1)
        blocks *= scale.repeat(FP8_BLOCK, axis=1)[:, None]
        return np.asarray(rows.astype(np.float32) @ blocks.reshape(codes.shape).T)

    def forward(x: Any) -> Any:
        ids, weights = map(as_array, layer.route(x))
        rows, output = round_to_fp8(as_array(x)), np.zeros(x.shape, np.float32)
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            hidden = activate(project("up_gate_proj_weight", rows[tokens], expert), "swiglu")
            result = project("down_proj_weight", round_to_fp8(hidden), expert)
            output[tokens] += weights[tokens, slots, None] * result
        return to_tensor(output).astype(x.dtype)

    return forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="each is scored from its middle on")
    parser.add_argument("--only", nargs="+", default=[""], help="formats whose names end like this")
    options = parser.parse_args()

    paddle.set_device("cpu")
    model = runpy.run_path(str(EXAMPLE))["Granite"]()
    texts = [path.read_text("utf-8") for path in options.texts]
    passages = [model.tokenizer().encode(t[len(t) // 2 :]).ids[: TOKENS_A_TEXT + 1] for t in texts]
    counts = [len(passage) - 1 for passage in passages]
    plain = [layer.moe for layer in model.layers]

    def score(label: str, convert: Callable[[FusedMoE], Any], base: float | None = None) -> float:
        for layer, moe in zip(model.layers, plain, strict=True):
            layer.moe = convert(moe)
        each = [model.perplexity(passage) for passage in passages]
        value = float(np.exp(np.average(np.log(each), weights=counts)))
        change = f"{value / base - 1:+.2%}" if base else f"{sum(counts)} tokens"
        print(f"{label}: {value:.3f} ({change}); by text {np.round(each, 2)}", flush=True)
        return value

    variants: dict[str, Callable[[FusedMoE], Any]] = {
        str(record): operator.methodcaller("quantize", **record.keywords)
        for record in FORMATS
        if record.is_quantized
    }
    variants[f"{BLOCK_FP8}, FP8 activations"] = with_fp8_activations
    base = score("bfloat16", lambda moe: moe)
    for label, convert in variants.items():
        if label.endswith(tuple(options.only)):
            score(label, convert, base)


if __name__ == "__main__":
    main()
