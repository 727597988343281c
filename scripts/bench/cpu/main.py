"""Checks and times the CPU back end through Paddle. A ratio is the other's time over ours."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence

from ..command import Tables, make_parser, run_table
from . import layers, model, ops

FOUR_SHAPES = ["granite", "qwen3_30b", "ernie_21b", "ernie_300b_tp8"]
TABLES: Tables = {
    "peers": (layers.peers, FOUR_SHAPES, [1, 8, 64, 512, 2048]),
    "ggml": (layers.ggml, FOUR_SHAPES[:1], [1, 8, 64, 512, 2048]),
    "types": (layers.types, FOUR_SHAPES[:1], [1, 8, 64, 512, 2048]),
    "quantised": (layers.quantised, FOUR_SHAPES[:2], [1, 8]),
    "invariance": (layers.invariance, FOUR_SHAPES[:1], [1, 8]),
    "model": (model.model, [], [512]),
    "model-tokens": (model.model_tokens, [], []),
    "overhead": (ops.overhead, [], []),
    "small-ops": (ops.small_ops, FOUR_SHAPES[:2], [1, 64, 2048, 20480]),
    "faults": (ops.faults, FOUR_SHAPES[:2], [1, 8, 64, 512, 2048]),
    "growth": (ops.growth, FOUR_SHAPES[:2], [2048, 20480]),
}


def main(argv: Sequence[str]) -> None:
    parser = make_parser("cpu", __doc__, TABLES)
    for peer, package in (("zentorch", "zentorch"), ("vllm", "vllm"), ("loop", "torch")):
        parser.add_argument(
            f"--{peer}",
            metavar="PYTHON",
            default=importlib.util.find_spec(package) and sys.executable,
            help=f"an interpreter that has {package}, by its full path; '' leaves this peer out",
        )
    parser.add_argument(
        "--ggml-prefix",
        metavar="FOLDER",
        type=os.path.abspath,
        help="where ggml's include/ and lib/ are",
    )
    options = parser.parse_args(argv)
    run_table(TABLES, options)
