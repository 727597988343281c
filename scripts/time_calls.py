"""Times every public function and the layer through each way of calling it, on the CPU.

On the tiny problem nearly all of the time is the cost of the call. Figures are microseconds: the
best of several short bursts.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from bench.functions import every_function

import fastdeploy_moe as moe

THREADS = len(os.sched_getaffinity(0))


def microseconds(function: Callable[..., Any], *arguments: Any) -> str:
    call = partial(function, *arguments)
    number = max(1, int(0.003 / min(timeit.repeat(call, number=1, repeat=3))))
    return f"{min(timeit.repeat(call, number=number, repeat=9)) / number * 1e6:.1f}"


class Graph(paddle.nn.Layer):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Any]) -> Any:
        return self.function(*inputs)


def time_exported(function: Callable[..., Any], inputs: list[Any]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "graph"))
        specs = [paddle.static.InputSpec(tensor.shape, tensor.dtype) for tensor in inputs]
        paddle.jit.save(Graph(function), path, input_spec=[specs])
        parameters = Path(f"{path}.pdiparams")
        config = paddle.inference.Config(f"{path}.json", str(parameters) * parameters.exists())
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(THREADS)
        predictor = paddle.inference.create_predictor(config)
        loaded = paddle.jit.load(path)
        paddle.base.core.set_num_threads(THREADS)  # which each predictor leaves at 1
        return [microseconds(loaded, *inputs), microseconds(predictor.run, inputs)]


def time_dlpack(function: Callable[..., Any], inputs: list[Any]) -> str:
    built = importlib.util.find_spec("fastdeploy_moe._dlpack_ops")
    if not built or isinstance(function, paddle.nn.Layer):
        return ""
    import torch

    time.sleep(0.3)  # Paddle's idle threads spin for 0.2 s, and PyTorch's would queue behind them
    return microseconds(function, *map(torch.from_dlpack, inputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=int, nargs=5, default=(1, 16, 16, 4, 2), metavar=("T", "H", "I", "E", "K")
    )
    tokens, hidden, *sizes = parser.parse_args().sizes
    paddle.set_device("cpu")
    layer, x = moe.FusedMoE(hidden, *sizes), paddle.randn([tokens, hidden]).astype("bfloat16")
    table = [["function", "eager", "jit.load", "predictor", "DLPack"]]
    table.append(["---"] * len(table[0]))
    gate, w1, w2 = (weight.detach() for weight in layer.parameters())
    calls = every_function(x, gate, w1, w2, layer.top_k) | {
        "FusedMoE": (layer, [x]),
        "FusedMoE, 24 times": (paddle.nn.Sequential(*[layer] * 24), [x]),
    }
    with paddle.no_grad():
        for name, (function, inputs) in calls.items():
            eager, exported = microseconds(function, *inputs), time_exported(function, inputs)
            table.append([name, eager, *exported, time_dlpack(function, inputs)])
    table.append(["FusedMoE, outside no_grad", microseconds(layer, x), "", "", ""])
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
