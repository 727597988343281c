"""Loads a library built with CUDA into this environment's Paddle. Needs no GPU."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

library = str(Path(sys.argv[1]).resolve())
# Paddle 2 registers the ops but cannot run them: its allocation function has another signature.
can_run = paddle.version.major != "2"
if can_run:
    ctypes.CDLL(library)  # which resolves every symbol at once
if paddle.is_compiled_with_cuda():
    # The one symbol that the CPU build lacks, so it is linked weakly.
    assert ctypes.CDLL(paddle.base.libpaddle.__file__)._ZNK3phi10GPUContext6streamEv
assert "fastdeploy_moe_moe_experts" in load_op_meta_info_and_register_op(library)

if can_run:
    logits = paddle.to_tensor([[0.0, 1.0, 2.0, -1.0]], place=paddle.CPUPlace())
    options = (2, "softmax", 1, 1, True, 1.0, False)
    ids, weights = paddle._C_ops._run_custom_op("fastdeploy_moe_moe_route", logits, None, *options)
    np.testing.assert_array_equal(ids.numpy(), [[2, 1]])
    np.testing.assert_allclose(weights.numpy(), [[0.7311, 0.2689]], atol=1e-4)
print(f"The GPU build loads into Paddle {paddle.__version__}, CUDA {paddle.version.cuda()}.")
