"""Times loading, quantising, saving and reloading all the MoE layers of a model."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_moe import FusedMoE


def timed(label: str, step: Callable[[Any], Any], items: Sequence[Any], runs: int = 1) -> list[Any]:
    """Prints the best of the runs."""
    seconds = []
    results: list[Any] = []
    for _ in range(runs):
        results.clear()
        start = time.perf_counter()
        results.extend(map(step, items))
        seconds.append(time.perf_counter() - start)
    print(f"{label:<30}{min(seconds):6.2f} s", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quant_method")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layers", type=int, default=24)
    options = parser.parse_args()
    model, method, indices = options.model, options.quant_method, range(options.layers)

    FusedMoE.from_pretrained(model, 0)  # the first call also resolves the model
    layers = timed("load", lambda i: FusedMoE.from_pretrained(model, i), indices)
    layers = timed("quantise", lambda layer: layer.quantize(method), layers, runs=2)
    timed(
        "load with quant_method",
        lambda i: FusedMoE.from_pretrained(model, i, quant_method=method),
        indices,
    )
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(index)) for index in indices]
        timed("save", lambda i: layers[i].save_pretrained(folders[i]), indices)
        files = [file for folder in folders for file in folder.iterdir()]
        timed("read the saved files", Path.read_bytes, files, runs=3)
        timed("load the saved layers", FusedMoE.from_pretrained, folders, runs=3)


if __name__ == "__main__":
    main()
