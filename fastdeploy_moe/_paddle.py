"""Loads the custom ops into Paddle and calls them, eagerly or while a graph is traced."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

LIBRARY = Path(__file__).with_name("libfastdeploy_moe.so")
TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value)

load_op_meta_info_and_register_op(str(LIBRARY))


def run(name: str, *arguments: Any) -> Any:
    return paddle._C_ops._run_custom_op(f"fastdeploy_moe_{name}", *arguments)


def router_logits(x: Any, gate_weight: Any) -> Any:
    with paddle.amp.auto_cast(enable=False):
        return paddle.matmul(x.astype("float32"), gate_weight)
