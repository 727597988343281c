"""Checks and times the CUDA back end through DLPack, on PyTorch tensors."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..command import Tables, make_parser, run_table
from ..shapes import SHAPES
from . import layers, model, ops

GRID = [1, 8, 64, 512, 4096, 16384]
BLOCK_SHAPES = ["qwen3_30b", "ernie_21b", "dsv3_tp8", "granite"]
BLOCK_GRID = [1, 4, 8, 64, 512, 4096]
OTHER_SHAPES = ["2880,2880,32,4", "4096,1408,128,8", "2048,512,512,10"]
OTHER_SHAPES += ["3160,808,48,6", "904,488,160,5", "1280,1688,60,1"]  # drawn at random
OFF_TILE = ["2048,768,64,8", "2040,760,64,8", "2000,744,64,8", "2047,767,64,8"]
TABLES: Tables = {
    "layer": (layers.layer, [*SHAPES], GRID),
    "block": (layers.block, BLOCK_SHAPES, BLOCK_GRID),
    "invariant": (layers.invariant, BLOCK_SHAPES, BLOCK_GRID),
    "routed": (layers.routed, [*SHAPES], GRID),
    "copies": (ops.copies, [*SHAPES], GRID),
    "sweep": (
        layers.sweep,
        [*SHAPES, *OTHER_SHAPES],
        [2, 3, 16, 33, 128, 200, 1000, 2048, 7000],
    ),
    "sizes": (layers.sizes, OFF_TILE, [1, 8, 512, 2048, 8192]),
    "quantised": (layers.quantised, [*SHAPES][1:], [1, 8, 64, 4096, 16384]),
    "fp8": (layers.fp8, [*SHAPES][1:], [4096, 16384]),
    "rounding": (layers.rounding, [*SHAPES], [65536]),
    "logits": (ops.logits, ["qwen3_30b", "dsv3_tp8", "mixtral"], [1, 64, 4096]),
    "routing": (ops.routing, ["qwen3_30b", "dsv3_tp8"], GRID),
    "calls": (ops.calls, ["1160,392,24,5"], [1, 3333]),
    "low-latency": (ops.low_latency, ["7168,2048,32,8"], [8, 128]),
    "host": (model.host, [], []),
    "model": (model.model, ["qwen3_30b"], [512, 4096]),
    "shard": (layers.shard, ["7168,2048,256,8"], [64, 4096]),
}


def main(argv: Sequence[str]) -> None:
    parser = make_parser("gpu", __doc__, TABLES)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--chart", type=Path, help="where the layer table is to draw its chart")
    options = parser.parse_args(argv)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    print("Times are in microseconds; a ratio is the other's time over ours.")
    run_table(TABLES, options)
