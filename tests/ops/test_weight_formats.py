"""4-bit floats, int4's small groups and zero points, and FP8 with 16-bit activations."""

import dataclasses

import numpy as np
import pytest
from support.checks import assert_same_bits, is_nan, verify
from support.problems import ACTIVATIONS, FP8, FP16, FP32, Problem, low_latency_layout

from fastdeploy_moe import ExpertWeights, reference
from fastdeploy_moe.testing.weights import fields_of

INT4 = {"quant_method": "weight_only_int4"}
WEIGHT_ONLY_FP8 = {"quant_method": "weight_only_fp8"}
# One for each way of decoding.
FAMILIES = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "nvfp4"},
    "int4-32": INT4 | {"group_size": 32},
    "int4-32-zero_points": INT4 | {"group_size": 32, "zero_points": True},
    "fp8-column": WEIGHT_ONLY_FP8,
}
FORMATS = FAMILIES | {
    "nvfp4-half": {"quant_method": "nvfp4", "column_scales": "half"},
    "nvfp4-matrix": {"quant_method": "nvfp4", "column_scales": "matrix"},
    **{
        f"int4-{g}-zero_points": INT4 | {"group_size": g, "zero_points": True}
        for g in (64, 128, -1)
    },
    "fp8-block": WEIGHT_ONLY_FP8 | {"group_size": 128},
    "fp8-half": WEIGHT_ONLY_FP8 | {"column_scales": "half"},
    "fp8-matrix": WEIGHT_ONLY_FP8 | {"column_scales": "matrix"},
}


def each(formats):
    return pytest.mark.parametrize("options", formats.values(), ids=formats)


def arguments_of(problem, op="moe_experts"):
    """The op's other arguments, and the experts as one record."""
    arguments = problem.arguments(op)
    fields = {field.name for field in dataclasses.fields(ExpertWeights)}
    given = {name: arguments.pop(name) for name in fields & arguments.keys()}
    return arguments, given["up_gate_proj_weight"] if len(given) == 1 else ExpertWeights(**given)


def with_experts(arguments, experts, **changes):
    return arguments | {"up_gate_proj_weight": dataclasses.replace(experts, **changes)}


def verify_experts(backend, problem):
    verify(backend, "moe_experts", problem.arguments("moe_experts"))


@each(FORMATS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 512, 256, experts=8, top_k=4),
        Problem(8, 256, 384, dtype=FP16, biases=True),
        Problem(hidden=384, width=128, counts=(0, 7, 20, 60, 130, 260), biases=True),
        Problem(3, 96, 160, biases=True),
        Problem(hidden=288, width=224, counts=(150, 30), dtype=FP16, activation="swigluoai"),
    ],
    ids=str,
)
def test_moe_experts(matrix_backend, problem, options):
    verify_experts(matrix_backend, problem.but(**options))


@each(FAMILIES)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 8352, 64, experts=2),
        Problem(2, 64, 8352, experts=2),
        Problem(40, 2880, 96, experts=2, activation="swigluoai", biases=True),
        Problem(5, 32, 32),
        Problem(40, 128, 128, experts=70, top_k=8),
    ],
    ids=str,
)
def test_extreme_sizes(matrix_backend, problem, options):
    verify_experts(matrix_backend, problem.but(**options))


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize(
    ("quant_method", "hidden", "width"),
    [
        *(("nvfp4", *sizes) for sizes in [(80, 48), (144, 208), (528, 112)]),
        *(("weight_only_fp8", *sizes) for sizes in [(7, 5), (144, 80), (257, 131)]),
    ],
)
def test_sizes_that_are_no_multiples_of_32(matrix_backend, tokens, quant_method, hidden, width):
    problem = Problem(tokens, hidden, width, biases=True, quant_method=quant_method)
    verify_experts(matrix_backend, problem)
    verify_experts(matrix_backend, problem.but(column_scales="half", dtype=FP16))


@each(FAMILIES)
@pytest.mark.parametrize("tokens", [3, 100])
def test_every_activation_and_gate_layout(matrix_backend, tokens, options):
    for activation in ACTIVATIONS:
        problem = Problem(tokens, 128, 96, 2, activation=activation, biases=True)
        verify_experts(matrix_backend, problem.but(**options))


@each(FAMILIES)
@pytest.mark.parametrize("tokens", [3, 100])
def test_the_other_ops(matrix_backend, tokens, options):
    problem = Problem(tokens, 160, 96, shared_width=224, **options)
    for op in ("moe_expert_ffn", "moe_shared_expert", "moe_block"):
        verify(matrix_backend, op, problem.arguments(op))
    padded = low_latency_layout(problem.arguments("moe_expert_ffn"), tokens)
    verify(matrix_backend, "moe_expert_ffn", padded)


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize(
    ("options", "groups"),
    [
        (INT4, (32, 128)),
        (INT4, (-1, 32)),
        (INT4 | {"zero_points": True}, (128, 32)),
        (INT4 | {"zero_points": True}, (64, -1)),
        (WEIGHT_ONLY_FP8, (128, -1)),
        (WEIGHT_ONLY_FP8 | {"column_scales": "half"}, (-1, 128)),
    ],
    ids=str,
)
def test_the_two_matrices_may_have_different_groups(matrix_backend, tokens, options, groups):
    problem = Problem(tokens, 256, 384, group_size=groups[0], down_group_size=groups[1], **options)
    verify_experts(matrix_backend, problem)


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@each(FAMILIES)
@pytest.mark.parametrize("tokens", [2, 70])
def test_float32_activations(matrix_backend, tokens, options):
    verify_experts(matrix_backend, Problem(tokens, 160, 96, dtype=FP32, **options))


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("name", [name for name in FAMILIES if "fp8" not in name])
def test_the_codes_that_fill_up_k_have_no_effect(matrix_backend, tokens, name):
    arguments, experts = arguments_of(Problem(tokens, 96, 160, **FAMILIES[name]))
    refilled = {}
    for matrix, inputs in [("up_gate_proj_weight", 96), ("down_proj_weight", 160)]:
        values = reference.unpack(getattr(experts, matrix), experts.quant_method)
        values[:, inputs:] = 6
        refilled[matrix] = reference.pack(values, experts.quant_method)
    assert_same_bits(
        matrix_backend.call("moe_experts", with_experts(arguments, experts, **refilled)),
        matrix_backend.call("moe_experts", with_experts(arguments, experts)),
    )


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("quant_method", "scales"),
    [("nvfp4", np.arange(127, dtype=np.uint8).view(FP8)), ("mxfp4", np.arange(20, 230))],
    ids=["nvfp4", "mxfp4"],
)
def test_every_scale_is_read_right(matrix_backend, rows, quant_method, scales):
    """Each expert's second matrix has one scale throughout."""
    problem = Problem(counts=(rows,) * len(scales), quant_method=quant_method)
    arguments, experts = arguments_of(problem)
    experts.down_proj_scale[...] = scales[:, None, None]
    verify(matrix_backend, "moe_experts", with_experts(arguments, experts))


@each(FAMILIES)
@pytest.mark.parametrize("tokens", [4, 100])
def test_a_nan_spoils_only_its_token(matrix_backend, tokens, options):
    arguments = Problem(tokens, 96, 96, **options).arguments("moe_experts")
    arguments["x"][2, 0] = np.nan
    spoilt = is_nan(matrix_backend.call("moe_experts", arguments))
    assert spoilt[2].all() and not np.delete(spoilt, 2, axis=0).any()


@each(FAMILIES)
def test_batch_invariance(backend, options):
    arguments = Problem(150, 288, 160, **options).arguments("moe_experts", batch_invariant=True)
    first = {name: arguments[name][:1] for name in ("x", "topk_idx", "topk_weight")}
    alone = backend.call("moe_experts", arguments | first)
    assert_same_bits(alone, backend.call("moe_experts", arguments)[:1])


def _absent(tensor):
    return None


def _one_group_less(tensor):
    return tensor[:, 1:]


def _three_columns(tensor):
    return tensor[:, :3]


def _two_columns(tensor):
    return tensor[:, :2]


def _as_float32(tensor):
    return tensor.astype(FP32)


def _as_float16(tensor):
    return tensor.astype(FP16)


def _unfilled(tensor):
    return tensor[:, :, :160]


@pytest.mark.parametrize(
    ("name", "field", "spoil"),
    [
        ("mxfp4", "down_proj_scale", _absent),
        ("mxfp4", "down_proj_scale", _one_group_less),
        ("mxfp4", "up_gate_proj_scale", _as_float32),
        ("mxfp4", "down_proj_weight", _unfilled),
        ("nvfp4", "up_gate_proj_scale", _one_group_less),
        ("nvfp4", "down_proj_global_scale", _absent),
        ("nvfp4", "down_proj_global_scale", _two_columns),
        ("nvfp4", "up_gate_proj_global_scale", _three_columns),
        ("nvfp4", "up_gate_proj_global_scale", _as_float16),
        ("int4-32", "down_proj_scale", _one_group_less),
        ("int4-32-zero_points", "down_proj_zero_point", _absent),
        ("int4-32-zero_points", "down_proj_zero_point", _one_group_less),
        ("int4-32-zero_points", "up_gate_proj_zero_point", _as_float16),
        ("fp8-column", "down_proj_scale", _two_columns),
        ("fp8-column", "up_gate_proj_scale", _three_columns),
    ],
)
def test_a_bad_tensor_is_refused_by_name(backend, name, field, spoil):
    arguments, experts = arguments_of(Problem(2, 96, 160, **FAMILIES[name]))
    spoilt = with_experts(arguments, experts, **{field: spoil(fields_of(experts)[field])})
    with pytest.raises(
        TypeError if spoil in (_as_float16, _as_float32) else ValueError, match=field
    ):
        backend.call("moe_experts", spoilt)


@pytest.mark.parametrize("part", ["zero_point", "global_scale"])
def test_a_tensor_that_the_format_lacks_is_refused(backend, part):
    arguments, experts = arguments_of(Problem(quant_method="mxfp4"))
    extra = {f"down_proj_{part}": np.ones(4, np.int8 if part == "zero_point" else FP32)}
    with pytest.raises(ValueError, match=f"down_proj_{part} must be None"):
        backend.call("moe_experts", with_experts(arguments, experts, **extra))


@pytest.mark.parametrize(("name", "width"), [("mxfp4", 48), ("int4-32", 48), ("nvfp4", 40)])
def test_a_size_that_the_group_does_not_divide_is_refused(backend, name, width):
    with pytest.raises(ValueError, match="multiples of"):
        backend.call(
            "moe_experts", Problem(2, 64, width, **FAMILIES[name]).arguments("moe_experts")
        )


def test_a_scale_for_each_half_needs_halves(backend):
    arguments, experts = arguments_of(Problem(**FORMATS["fp8-half"]))
    with pytest.raises(ValueError, match="up_gate_proj_scale"):
        backend.call("moe_experts", with_experts(arguments, experts, activation="swigluoai"))
