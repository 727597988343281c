"""Times every public function and the layer through each way of calling it, on the CPU.

On the tiny problem nearly all of the time is the cost of the call. Figures are microseconds: the
best of several short bursts.
"""

from __future__ import annotations

import argparse
import importlib.util
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddle

import fastdeploy_moe as moe
from fastdeploy_moe import incubate

# A function of tensors only, and those tensors.
Call = tuple[Callable[..., Any], list[Any]]


def calls(layer: Any, x: Any) -> dict[str, Call]:
    gate, w1, w2 = (weight.detach() for weight in layer.parameters())
    k, experts = layer.top_k, layer.num_experts
    logits = x.astype("float32") @ gate
    rows, sums, places, weights, ids, _ = moe.moe_expert_dispatch(x, logits, None, None, k)
    options: Any = (None, None, None, None, "none", k, True, False)
    return {
        "moe_route": (lambda a: moe.moe_route(a, k), [logits]),
        "moe_topk_select": (lambda a: moe.moe_topk_select(a, None, k, True, False), [logits]),
        "noaux_tc": (lambda a: moe.noaux_tc(a, a, 1, 1, k, True, 1.0), [logits]),
        "moe_align_block_size": (lambda a: moe.moe_align_block_size(a, experts, 16), [ids]),
        "moe_expert_dispatch": (
            lambda *a: moe.moe_expert_dispatch(a[0], a[1], None, None, k),
            [x, logits],
        ),
        "moe_expert_ffn": (moe.moe_expert_ffn, [rows, sums, w1, w2]),
        "moe_expert_reduce": (moe.moe_expert_reduce, [rows, weights, places, ids]),
        "moe_experts": (moe.moe_experts, [x, ids, weights, w1, w2]),
        "moe_shared_expert": (moe.moe_shared_expert, [x, w1[:1].clone(), w2[:1].clone()]),
        "fused_expert_moe": (lambda *a: moe.fused_expert_moe(*a, *options), [x, gate, w1, w2]),
        "incubate.fused_moe": (partial(incubate.fused_moe, moe_topk=k), [x, logits, w1, w2]),
        "incubate.moe_dispatch": (partial(incubate.moe_dispatch, moe_topk=k), [x, logits]),
        "incubate.moe_ffn": (incubate.moe_ffn, [rows, sums, w1, w2]),
        "incubate.moe_reduce": (incubate.moe_reduce, [rows, weights, places, ids]),
        "FusedMoE": (layer, [x]),
        "FusedMoE, 24 times": (paddle.nn.Sequential(*[layer] * 24), [x]),
    }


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
        predictor = paddle.inference.create_predictor(config)
        loaded = paddle.jit.load(path)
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
    with paddle.no_grad():
        for name, (function, inputs) in calls(layer, x).items():
            eager, exported = microseconds(function, *inputs), time_exported(function, inputs)
            table.append([name, eager, *exported, time_dlpack(function, inputs)])
    table.append(["FusedMoE, outside no_grad", microseconds(layer, x), "", "", ""])
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
