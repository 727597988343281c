"""moe_experts and fused_expert_moe: what ids, maps and options mean."""

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits, verify, verify_bad_indices
from support.problems import BF16, FP16, FP32, Problem, floats, ints

from fastdeploy_moe import reference

OP = "moe_experts"
BATCHES = [1, 6, 400]


def only_down_biases(biases, weights):
    """One token through zero matrices, so that expert e gives biases[e]."""
    count = len(biases)
    arguments = Problem(1, experts=count, top_k=count).arguments(
        OP,
        topk_idx=ints([range(count)]),
        topk_weight=floats([weights]),
        down_proj_bias=np.array(biases, BF16)[:, None].repeat(64, axis=1),
    )
    arguments["down_proj_weight"][...] = 0
    return arguments


def test_the_down_bias_is_weighted(matrix_backend):
    assert (matrix_backend.call(OP, only_down_biases([1, 3], [0.75, 0.25])) == 1.5).all()


def test_the_sum_is_float32_and_includes_the_shared_output(matrix_backend):
    arguments = only_down_biases([256, 1], [1, 1]) | {"shared_output": np.ones((1, 64), BF16)}
    assert (matrix_backend.call(OP, arguments) == 258).all()


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("hidden", [64, 45])
def test_shared_output(matrix_backend, tokens, hidden):
    arguments = Problem(tokens, hidden).arguments(OP)
    arguments["topk_idx"][1::5] = -1
    verify(matrix_backend, OP, arguments | {"shared_output": arguments["x"][::-1]})


def test_a_token_with_no_local_expert_is_exactly_zero(matrix_backend):
    arguments = Problem(tokens=2, experts=2, biases=True).arguments(
        OP, topk_idx=ints([[2, -1], [0, 1]]), expert_map=ints([-1, -1, 0, 1])
    )
    output = verify(matrix_backend, OP, arguments)
    assert output[0].any() and not output[1].any()


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("expert_map", [None, ints([3, -1, 0, 0, -5, 2, 1])], ids=["all", "mapped"])
def test_skipped_and_repeated_ids(matrix_backend, tokens, dtype, expert_map):
    arguments = Problem(tokens, top_k=4, biases=True).arguments(OP, expert_map=expert_map)
    ids = np.random.default_rng(tokens).integers(-2, 4 if expert_map is None else 7, (tokens, 4))
    ids[ids == -2] = np.iinfo(dtype).min
    arguments["topk_weight"][ids < 0] = np.nan
    verify(matrix_backend, OP, arguments | {"topk_idx": ids.astype(dtype)})


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("expert", [-1, 5])
def test_every_slot_names_one_expert(matrix_backend, tokens, expert):
    problem = Problem(tokens, experts=8, top_k=8)
    verify(matrix_backend, OP, problem.arguments(OP, topk_idx=np.full((tokens, 8), expert)))


def test_weights_may_be_zero_or_negative(matrix_backend):
    weights = floats([[0, 0], [-1, 0], [2, -3], [1e-3, 1e3], [0, 1]])
    verify(matrix_backend, OP, Problem(biases=True).arguments(OP, topk_weight=weights))


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("op", "name"), [(OP, "topk_weight"), ("moe_expert_reduce", "top_k_weight")]
)
def test_weights_in_16_bits_give_the_bits_of_float32_ones(matrix_backend, op, name, tokens, dtype):
    arguments = Problem(tokens, top_k=3, dtype=dtype, biases=True).arguments(op)
    narrow = (arguments[name] * [1, -1, 2.0**-16]).astype(dtype)
    expected = matrix_backend.call(op, arguments | {name: narrow.astype(FP32)})
    assert_same_bits(verify(matrix_backend, op, arguments | {name: narrow}), expected)


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("too_large", [4, 2**31 - 1, 2**32 + 1])
def test_an_id_that_is_too_large(matrix_backend, tokens, too_large):
    arguments = Problem(tokens).arguments(OP)
    ids = arguments["topk_idx"].astype(np.int64)
    ids[tokens // 2, 1] = too_large
    verify_bad_indices(matrix_backend, OP, arguments, {"topk_idx": ids}, [tokens // 2])


@pytest.mark.parametrize("tokens", BATCHES[1:])
def test_a_map_entry_that_is_too_large(matrix_backend, tokens):
    arguments = Problem(tokens).arguments(OP, expert_map=ints([0, 1, 2, 3]))
    bad_tokens = np.flatnonzero((arguments["topk_idx"] == 2).any(axis=1))
    corrupted = {"expert_map": ints([0, 1, 4, 3])}
    verify_bad_indices(matrix_backend, OP, arguments, corrupted, bad_tokens)


def test_the_dtype_may_change_between_calls(backend):
    for dtype in (BF16, FP16, BF16) if backend.on_gpu else (BF16, FP32, FP16, BF16):
        verify(backend, OP, Problem(dtype=dtype).arguments(OP))


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_weight_changed_in_place_shows_in_the_next_call(matrix_backend, tokens):
    arguments = Problem(tokens).arguments(OP)
    tensors = matrix_backend.tensors(arguments)
    (before,) = matrix_backend.arrays(matrix_backend.launch(OP, tensors))
    matrix_backend.overwrite(
        tensors["down_proj_weight"], arguments["down_proj_weight"] * BF16.type(2)
    )
    (after,) = matrix_backend.arrays(matrix_backend.launch(OP, tensors))
    np.testing.assert_array_equal(after.astype(FP32), 2 * before.astype(FP32))


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("group_moe", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
def test_fused_expert_moe(backend, tokens, group_moe, renormalize):
    arguments = Problem(tokens, experts=12, top_k=3, biases=renormalize).arguments(
        "fused_expert_moe", group_moe=group_moe, norm_topk_prob=renormalize
    )
    verify(backend, "fused_expert_moe", arguments)


def test_fused_expert_moe_on_more_tokens_than_a_grid_axis_holds(backend):
    verify(backend, "fused_expert_moe", Problem(65536, 8, 8).arguments("fused_expert_moe"))


def test_fused_expert_moe_keeps_the_gate_in_float32(backend):
    gate = np.zeros((64, 2), FP32)
    gate[0] = [7, 7.0001]
    arguments = Problem(experts=2, top_k=1).arguments("fused_expert_moe", gate_weight=gate)
    arguments["input"][:, 0] = 1
    verify(backend, "fused_expert_moe", arguments)


@pytest.mark.parametrize("tokens", BATCHES)
def test_the_three_ops_make_the_layer(backend, tokens):
    problem = Problem(tokens, experts=8, top_k=3, biases=True)
    layer = problem.arguments(OP)
    rows, prefix_sums, row_of_slot, weights, ids, _ = backend.call(
        "moe_expert_dispatch", problem.arguments("moe_expert_dispatch", input=layer["x"])
    )
    ffn = {name: value for name, value in layer.items() if "proj" in name}
    bias = ffn.pop("down_proj_bias")
    ffn_out = backend.call(
        "moe_expert_ffn", {"permute_input": rows, "tokens_expert_prefix_sum": prefix_sums} | ffn
    )
    output = backend.call(
        "moe_expert_reduce",
        {
            "ffn_out": ffn_out,
            "top_k_weight": weights,
            "permute_indices_per_token": row_of_slot,
            "top_k_indices": ids,
            "down_proj_bias": bias,
        },
    )
    expected = reference.moe_experts(**layer | {"topk_idx": ids, "topk_weight": weights})
    assert_rows_close(output, expected)
