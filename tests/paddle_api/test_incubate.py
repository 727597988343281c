import numpy as np
import pytest
from support.checks import assert_rows_close
from support.layers import PADDLE, array, each_mode, in_mode
from support.problems import Problem

from fastdeploy_moe import fused_expert_moe, incubate, reference


def arguments_for(quant_method="none"):
    given = Problem(6, biases=True, quant_method=quant_method).arguments("moe_experts")
    return {
        "x": given["x"].reshape(2, 3, 64),
        "gate_weight": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32),
        "ffn1_weight": given["up_gate_proj_weight"],
        "ffn2_weight": given["down_proj_weight"],
        "ffn1_bias": given["up_gate_proj_bias"][:, None],
        "ffn1_scale": given.get("up_gate_proj_scale"),
        "ffn2_bias": given["down_proj_bias"][:, None],
        "ffn2_scale": given.get("down_proj_scale"),
        "quant_method": quant_method.replace("none", "None"),
    }, given


def in_three_steps(x, logits, ffn1, ffn2, bias1, scale1, bias2, scale2, quant_method):
    rows, sums, places, weights, ids = incubate.moe_dispatch(x, logits, 2)
    ffn_out = incubate.moe_ffn(rows, sums, ffn1, ffn2, bias1, scale1, scale2, quant_method)
    return incubate.moe_reduce(ffn_out, weights, places, ids, bias2, True).reshape(x.shape)


@each_mode
@pytest.mark.parametrize(
    "method", ["none", "weight_only_int8", "weight_only_int4", "block_wise_fp8"]
)
@pytest.mark.parametrize("function", [incubate.fused_moe, in_three_steps])
def test_results(function, method, mode):
    if method == "block_wise_fp8" and mode == "full_graph":
        PADDLE.require_fp8_graph_inputs()
    arguments, given = arguments_for(method)
    ids, weights = reference.moe_route(arguments["gate_weight"], 2, renormalize=True)
    expected = reference.moe_experts(**given | {"topk_idx": ids, "topk_weight": weights})
    output = in_mode(mode, function)(*PADDLE.tensors(arguments).values())
    assert_rows_close(array(output), expected.reshape(2, 3, 64))


def test_group_moe_without_renormalising():
    arguments, given = arguments_for()
    ids, weights = reference.moe_route(arguments["gate_weight"], 2, group_moe=True)
    expected = reference.moe_experts(**given | {"topk_idx": ids, "topk_weight": weights})
    output = incubate.fused_moe(**PADDLE.tensors(arguments), norm_topk_prob=False, group_moe=True)
    assert_rows_close(array(output), expected.reshape(2, 3, 64))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("gate_weight", np.zeros((2, 2, 4), np.float32), ValueError),
        ("gate_weight", np.zeros((2, 3, 3), np.float32), ValueError),
        ("gate_weight", np.zeros((2, 3, 4), np.float16), TypeError),
        ("ffn1_weight", np.zeros((4, 128, 64), "bfloat16"), ValueError),
        ("ffn2_weight", np.zeros((4, 64, 64), np.float32), TypeError),
        ("ffn1_bias", np.zeros((4, 5), "bfloat16"), ValueError),
        ("ffn2_scale", np.zeros((4, 64), "bfloat16"), ValueError),
        ("moe_topk", 5, ValueError),
        ("norm_topk_prob", "yes", TypeError),
    ],
)
def test_fused_moe_names_the_callers_argument(name, value, error):
    with pytest.raises(error, match=rf"\b{name}\b"):
        incubate.fused_moe(**PADDLE.tensors(arguments_for()[0] | {name: value}))


def test_the_steps_name_the_callers_argument():
    x, logits, ffn1, ffn2, *_ = PADDLE.tensors(arguments_for()[0]).values()
    rows, sums, places, weights, ids = incubate.moe_dispatch(x, logits, 2)
    with pytest.raises(TypeError, match=r"\bx must"):
        incubate.moe_dispatch(x.astype("int32"), logits, 2)
    with pytest.raises(ValueError, match="token_nums_per_expert must"):
        incubate.moe_ffn(rows, sums[:3], ffn1, ffn2)
    with pytest.raises(TypeError, match="expert_scales_float must"):
        incubate.moe_reduce(rows, weights.astype("float16"), places, ids)
    with pytest.raises(TypeError, match="unexpected keyword argument 'top_k_weight'"):
        incubate.moe_reduce(rows, weights, places, ids, top_k_weight=weights)


@pytest.mark.parametrize("value", ["x", "top_k", "down_proj_weight"])
def test_a_quoted_value_stays_as_given(value):
    with pytest.raises(ValueError, match=f"quant_method must .* but is '{value}'$"):
        incubate.fused_moe(**PADDLE.tensors(arguments_for()[0] | {"quant_method": value}))
    arguments = Problem().arguments("fused_expert_moe", quant_method=value)
    with pytest.raises(ValueError, match=f"quant_method must .* but is '{value}'$"):
        fused_expert_moe(**PADDLE.tensors(arguments))


def test_a_missing_scale_has_the_callers_name():
    arguments = arguments_for("weight_only_int8")[0] | {"ffn2_scale": None}
    with pytest.raises(ValueError, match=r"^ffn2_scale is needed"):
        incubate.fused_moe(**PADDLE.tensors(arguments))
