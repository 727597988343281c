"""`gpu_ops`, called as FastDeploy's CUTLASS back end calls its own."""

import numpy as np
import pytest
from support.checks import assert_rows_close
from support.layers import array, each_mode, in_mode, tensor, tokens

from fastdeploy_moe import gpu_ops, reference


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@each_mode
@pytest.mark.parametrize("quant_method", ["w16a16", "weight_only_int8"])
def test_dispatch_ffn_and_reduce(mode, quant_method):
    x, logits, bias = tokens(9, 64), random(9, 4), random(4, 128).astype("bfloat16")
    matrices = [(random(4, 64, columns) / 8).astype("bfloat16") for columns in (128, 64)]
    (w1, s1), (w2, s2) = (
        (m, None) if quant_method == "w16a16" else reference.quantize(m, quant_method)
        for m in matrices
    )
    weights = [None if values is None else tensor(values) for values in (w1, w2, bias, s1, s2)]

    def block(x, logits, w1, w2, bias, s1, s2):
        rows, sums, places, scores, ids, owners, scale, longest = gpu_ops.moe_expert_dispatch(
            x, logits, None, None, 2, False, quant_method, topk_only_mode=False
        )
        tensors = (rows, sums, w1, w2, scale, bias, s1, s2, None, owners, longest)
        rows = gpu_ops.moe_expert_ffn(*tensors, quant_method, False, -1, 128, "swigluoai")
        output = gpu_ops.moe_expert_reduce(
            rows, scores, places, ids, None, norm_topk_prob=True, routed_scaling_factor=1.0
        )
        return output, scale, longest

    output, scale, longest = in_mode(mode, block)(x, tensor(logits), *weights)
    ids, scores = reference.moe_route(logits, 2, renormalize=True)
    fields = {"up_gate_proj_bias": bias, "up_gate_proj_scale": s1, "down_proj_scale": s2}
    wanted = reference.moe_experts(
        array(x), ids, scores, w1, w2, quant_method=quant_method, activation="swigluoai", **fields
    )
    assert_rows_close(array(output), wanted)
    assert (scale.tolist(), longest.tolist()) == ([1], [np.bincount(ids.ravel()).max()])


def test_the_low_latency_layout():
    rows, counts = tokens(2, 3, 64), np.array([3, 1])
    w1, w2 = ((random(2, 64, columns) / 8).astype("bfloat16") for columns in (128, 64))
    tensors = (rows, tensor(counts), tensor(w1), tensor(w2), *[None] * 7)
    output = gpu_ops.moe_expert_ffn(*tensors, "w16a16", True, 4, 128, "swiglu")
    wanted = reference.moe_expert_ffn(array(rows), counts, w1, w2, used_in_ep_low_latency=True)
    assert_rows_close(array(output).reshape(6, 64)[:4], wanted.reshape(6, 64)[:4])
