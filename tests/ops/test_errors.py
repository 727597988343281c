"""Bad arguments are refused by name, with what was expected and what came."""

import re

import numpy as np
import pytest
from support.checks import verify
from support.problems import BF16, FP16, FP32, MATRIX_OPS, OPS, Problem

# T = 5, H = 128, I = 192, E = 6, k = 2: no two sizes can be confused.
PLAIN = Problem(5, 128, 192, experts=6, biases=True)
INT8 = PLAIN.but(quant_method="weight_only_int8")
INT4_GROUPS = PLAIN.but(quant_method="weight_only_int4", group_size=64)
BLOCK_FP8 = PLAIN.but(quant_method="block_wise_fp8")


def bad(op, name, value, *words, problem=PLAIN, error=ValueError, **others):
    """`value` replaces the argument `name`, or is a function of it. `words` are in the message."""
    return pytest.param(op, problem, name, value, others, error, words, id=f"{op}-{name}-{words}")


def zeros(*shape, dtype=FP32):
    return np.zeros(shape, dtype)


def transposed(weight):
    return weight.swapaxes(1, 2)


def weight_mistakes(op):
    up_gate, down = "up_gate_proj_weight", "down_proj_weight"
    return [
        bad(op, up_gate, transposed, "transposed", "384, 128]"),
        bad(op, down, transposed, "transposed", "128, 192]"),
        bad(op, up_gate, lambda weight: weight[0], "[E, H, 2I]", "[128, 384]"),
        bad(op, up_gate, lambda weight: weight[..., 1:], "383"),
        bad(op, down, lambda weight: weight[:, 1:], "191", "192"),
        bad(op, down, lambda weight: weight.repeat(2, axis=0), "192, 128]"),
        bad(op, down, lambda weight: weight.astype(FP16), "bfloat16", error=TypeError),
        bad(op, "quant_method", "int3", "int3", "weight_only_int8"),
        bad(op, "quant_method", "w4a8", "w4a8", "not supported"),
        bad(op, "quant_method", "w4afp8", "w4afp8", "not supported"),
        bad(op, "up_gate_proj_scale", zeros(6, 384, dtype=BF16), "None"),
        bad(op, "down_proj_scale", None, "weight_only_int8", problem=INT8),
        bad(op, "up_gate_proj_scale", lambda scale: scale[:, 1:], "383", problem=INT8),
        bad(op, "down_proj_scale", lambda s: s.repeat(3, axis=1), "64 or 128", problem=INT4_GROUPS),
        bad(op, "up_gate_proj_scale", transposed, "ceil(N/128)", problem=BLOCK_FP8),
        bad(op, "quant_method", "weight_only_int8", "64", "96", problem=INT8.but(width=96)),
    ]


MISTAKES = [
    bad("moe_route", "top_k", 0, "6", "0"),
    bad("moe_route", "top_k", 7, "6", "7"),
    bad("moe_route", "top_k", 65, "64", "65", problem=Problem(experts=100)),
    bad("moe_route", "top_k", 2**32 + 1, "4294967297"),
    bad("moe_route", "top_k", 4, "3", "4", n_group=2, topk_group=1),
    bad("moe_route", "gating_output", zeros(5, 4097), "4096", "4097"),
    bad("moe_route", "gating_output", zeros(5, 0), "[5, 0]"),
    bad("moe_route", "gating_output", zeros(6), "[T, E]", "[6]"),
    bad("moe_route", "gating_output", zeros(1, 1, 5, 6), "[1, 1, 5, 6]"),
    bad("moe_route", "correction_bias", zeros(5), "[6]", "[5]"),
    bad("moe_route", "correction_bias", zeros(6, 1), "[6, 1]"),
    bad("moe_route", "scoring", "Softmax", "Softmax", "sigmoid"),
    bad("moe_route", "group_score", "sum", "sum", "top2", "max"),
    bad("moe_route", "n_group", 4, "6", "4"),
    bad("moe_route", "n_group", 0, "0"),
    bad("moe_route", "topk_group", 3, "2", "3", n_group=2),
    bad("moe_route", "topk_group", 0, "0", n_group=2),
    bad("moe_route", "routed_scaling_factor", float("nan"), "finite"),
    bad("moe_route", "top_k", 4, "group_moe", "6", group_moe=True, correction_bias=None),
    bad("moe_route", "scoring", "sigmoid", "group_moe", "sigmoid", group_moe=True),
    bad("moe_route", "n_group", 3, "group_moe", "3", group_moe=True),
    bad("moe_topk_select", "moe_topk", 7, "6", "7"),
    bad("moe_topk_select", "bias", zeros(7), "[6]", "[7]"),
    bad("noaux_tc", "topk", -1, "-1"),
    bad("noaux_tc", "n_group", 5, "6", "5"),
    bad("noaux_tc", "scores_with_bias", zeros(5, 7), "[5, 6]", "[5, 7]"),
    bad("moe_expert_dispatch", "gating_output", zeros(3, 6), "[5, 6]", "[3, 6]"),
    bad("moe_expert_dispatch", "gating_output", zeros(7, 6), "[5, 6]", "[7, 6]"),
    bad("moe_expert_dispatch", "gating_correction_bias", zeros(5), "[6]", "[5]"),
    bad("moe_expert_dispatch", "moe_topk", 0, "0"),
    bad("moe_expert_dispatch", "moe_topk", 7, "6", "7"),
    bad("moe_expert_dispatch", "moe_topk", 4, "group_moe", "6", group_moe=True),
    bad("moe_expert_dispatch", "gating_correction_bias", zeros(6), "group_moe", group_moe=True),
    bad("moe_expert_dispatch", "input", zeros(5, 0, dtype=BF16), "[5, 0]"),
    bad("moe_expert_dispatch", "moe_quant_type", "w4afp8", "w4a8_in_scale"),
    bad("moe_expert_dispatch", "moe_quant_type", "w8a8", "w8a8"),
    bad("moe_expert_dispatch", "moe_quant_type", "w16a16", "w4a8", w4a8_in_scale=zeros(6)),
    bad("moe_expert_dispatch", "w4a8_in_scale", zeros(5), "[6]", "[5]", moe_quant_type="w4a8"),
    bad("moe_expert_ffn", "tokens_expert_prefix_sum", lambda sums: sums[1:], "[6]", "[5]"),
    bad("moe_expert_ffn", "up_gate_proj_bias", lambda bias: bias[:, :192], "384", "192"),
    bad("moe_expert_ffn", "activation", "gelu", "gelu", "swiglu"),
    bad("moe_expert_ffn", "permute_input", lambda x: x, "[E, M, H]", used_in_ep_low_latency=True),
    bad(
        "moe_expert_ffn",
        "permute_input",
        zeros(5, 2, 128, dtype=BF16),
        "[6, 2, 128]",
        used_in_ep_low_latency=True,
    ),
    bad("moe_expert_reduce", "permute_indices_per_token", np.transpose, "[2, 5]", "[5, 2]"),
    bad("moe_expert_reduce", "top_k_indices", lambda ids: ids[1:], "[5, 2]", "[4, 2]"),
    bad("moe_expert_reduce", "top_k_weight", zeros(5, 65), "64", "65"),
    bad("moe_expert_reduce", "down_proj_bias", lambda bias: bias[:, 1:], "128", "127"),
    bad("moe_expert_reduce", "down_proj_bias", lambda bias: bias[0], "[E, H]", "[128]"),
    bad("moe_experts", "topk_idx", lambda ids: ids[1:], "[5, 2]", "[4, 2]"),
    bad("moe_experts", "topk_idx", zeros(5, 0, dtype=np.int32), "[5, 0]"),
    bad("moe_experts", "topk_weight", zeros(5, 3), "[5, 2]", "[5, 3]"),
    bad("moe_experts", "topk_weight", zeros(5, 2, dtype=FP16), "bfloat16", error=TypeError),
    bad("moe_experts", "down_proj_bias", lambda bias: bias[1:], "[6, 128]", "[5, 128]"),
    bad("moe_experts", "expert_map", zeros(2, 3, dtype=np.int32), "[2, 3]"),
    bad("moe_experts", "expert_map", zeros(4097, dtype=np.int32), "4096", "4097"),
    bad("moe_experts", "shared_output", zeros(4, 128, dtype=BF16), "[5, 128]", "[4, 128]"),
    bad("moe_experts", "activation", "", "swigluoai"),
    bad(
        "moe_shared_expert",
        "up_gate_proj_weight",
        zeros(2, 128, 384, dtype=BF16),
        "one expert",
        down_proj_weight=zeros(2, 192, 128, dtype=BF16),
    ),
    bad("fused_expert_moe", "gate_weight", np.transpose, "[H, E]", "[6, 128]"),
    bad("fused_expert_moe", "gate_weight", lambda gate: gate[:, 1:], "6", "5"),
    bad("fused_expert_moe", "moe_topk", 7, "6", "7"),
    bad("fused_expert_moe", "moe_topk", 4, "group_moe", "6", group_moe=True),
    bad("moe_align_block_size", "num_experts", 0, "4096", "0"),
    bad("moe_align_block_size", "num_experts", 4097, "4096", "4097"),
    bad("moe_align_block_size", "block_size", 0, "0"),
    bad("moe_align_block_size", "block_size", 2**30, "2^31"),
    *(mistake for op in MATRIX_OPS for mistake in weight_mistakes(op)),
]
each_mistake = pytest.mark.parametrize(
    ("op", "problem", "name", "value", "others", "error", "words"), MISTAKES
)


def mistaken_arguments(op, problem, name, value, others):
    arguments = problem.arguments(op, **others)
    return arguments | {name: value(arguments[name]) if callable(value) else value}


def refusal(error, name, *words):
    return pytest.raises(error, match="".join(f"(?=.*{re.escape(w)})" for w in (name, *words)))


@each_mistake
def test_mistakes(backend, op, problem, name, value, others, error, words):
    with refusal(error, name, *words):
        backend.call(op, mistaken_arguments(op, problem, name, value, others))


@pytest.mark.backends("paddle-cpu", "paddle-gpu")
@each_mistake
def test_mistakes_in_a_static_graph(backend, op, problem, name, value, others, error, words):
    arguments = mistaken_arguments(op, problem, name, value, others)
    if problem is BLOCK_FP8:
        backend.require_fp8_graph_inputs()
    with backend.static_graph(arguments) as placeholders, refusal(error, name, *words):
        backend.launch(op, placeholders)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_every_tensor_has_its_dtype_checked(backend, op, dtype):
    for problem in (PLAIN, INT8):
        arguments = problem.arguments(op)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                with refusal(TypeError, name, dtype):
                    backend.call(op, arguments | {name: np.zeros(value.shape, dtype)})
        verify(backend, op, arguments)


@pytest.mark.parametrize("name", ["gating_output", "correction_bias"])
def test_16_bit_routing_inputs_are_refused(backend, name):
    arguments = PLAIN.arguments("moe_route")
    with refusal(TypeError, name, "float32", "bfloat16"):
        backend.call("moe_route", arguments | {name: arguments[name].astype(BF16)})


@pytest.mark.parametrize("op", OPS)
def test_every_argument_has_its_type_checked(backend, op):
    arguments = PLAIN.arguments(op)
    tensors = backend.tensors(arguments)
    for name, value in list(arguments.items())[1:]:
        if name != "enable_softmax_top_k_fused":  # which nothing reads
            with refusal(TypeError, name):
                backend.launch(op, tensors | {name: value if np.ndim(value) else [value]})


@pytest.mark.parametrize("op", OPS)
def test_a_missing_first_tensor(backend, op):
    tensors = backend.tensors(PLAIN.arguments(op))
    with pytest.raises(TypeError, match=r"tensor.*None"):
        backend.launch(op, tensors | {next(iter(tensors)): None})


@pytest.mark.parametrize("name", ["topk_idx", "topk_weight", "down_proj_weight"])
def test_a_missing_tensor(backend, name):
    with refusal((TypeError, ValueError), name):
        backend.call("moe_experts", PLAIN.arguments("moe_experts", **{name: None}))


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@pytest.mark.parametrize("op", [op for op in OPS if op != "moe_align_block_size"])
def test_tensors_on_two_devices(backend, op):
    arguments = PLAIN.arguments(op)
    tensors = backend.tensors(arguments)
    for name, value in list(arguments.items())[1:]:
        if isinstance(value, np.ndarray):
            with refusal(ValueError, name):
                backend.launch(op, tensors | {name: tensors[name].cpu()})


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@pytest.mark.parametrize("op", MATRIX_OPS)
def test_a_gpu_multiplies_no_float32_matrices(backend, op):
    with refusal(TypeError, "float32", "bfloat16"):
        backend.call(op, Problem(dtype=FP32).arguments(op))
