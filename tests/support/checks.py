"""Runs an op on a back end and compares every output with the reference."""

import numpy as np
import pytest

from fastdeploy_moe import reference
from fastdeploy_moe.reference.sorting import permute
from fastdeploy_moe.testing import (
    assert_as_close_as_fp8,
    assert_rows_close,
    fp8_activations,
    used_fp8,
)
from support.backends import POISON, as_tuple, raw_bytes
from support.problems import FP32
from support.routing_checks import assert_routing


def assert_same_bits(actual, expected):
    for index, (left, right) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        assert (left.dtype, left.shape) == (right.dtype, right.shape), f"output {index}"
        wrong = np.flatnonzero(raw_bytes(left) != raw_bytes(right)) // left.itemsize
        assert not wrong.size, (
            f"output {index} of shape {left.shape} differs in {wrong.size} bytes: flat elements "
            f"{wrong[:8]} are {left.ravel()[wrong[:8]]}, not {right.ravel()[wrong[:8]]}"
        )


def is_nan(array):
    return np.isnan(array.astype(FP32))


def is_unwritten(array):
    return (raw_bytes(array) == POISON).reshape(*array.shape, array.itemsize).all(axis=-1)


def assert_matches_reference(backend, op, arguments, actual, rows=slice(None)):
    """`actual` is these rows of what the back end's last call gave."""
    expected = getattr(reference, op)(**arguments)[rows]
    if not used_fp8():
        return assert_rows_close(actual, expected)
    given = [getattr(value, "quant_method", value) for value in arguments.values()]
    assert backend.on_gpu and "block_wise_fp8" in filter(np.isscalar, given), "needless rounding"
    with fp8_activations():
        rounded = getattr(reference, op)(**arguments)[rows]
    return assert_as_close_as_fp8(actual, expected, rounded)


def _check_route(outputs, **arguments):
    assert outputs[0].dtype == np.int32
    assert_routing(*outputs, **arguments)


def _check_topk_select(outputs, gating_logits, bias, moe_topk, apply_norm_weight, **_):
    assert outputs[0].dtype == np.int64
    assert_routing(
        *outputs, gating_logits, moe_topk, correction_bias=bias, renormalize=apply_norm_weight
    )


def _check_noaux_tc(outputs, scores, scores_with_bias, topk, **options):
    dense, values, ids = outputs
    assert ids.dtype == np.int64
    assert_routing(
        ids, values, scores, topk, scoring="none", choice_scores=scores_with_bias, **options
    )
    scattered = np.zeros((len(ids), scores.shape[-1]), FP32)
    np.put_along_axis(scattered, ids, values, axis=1)
    assert_same_bits(dense, scattered)


def _check_dispatch(
    outputs,
    input,
    gating_output,
    gating_correction_bias,
    w4a8_in_scale,
    moe_topk,
    group_moe=False,
    moe_quant_type="w16a16",
    topk_only_mode=False,
):
    rows, prefix_sums, row_of_slot, weights, ids, expert_of_row = outputs
    _check_route(
        (ids, weights),
        gating_output=gating_output,
        top_k=moe_topk,
        scoring="none" if topk_only_mode else "softmax",
        correction_bias=gating_correction_bias,
        group_moe=group_moe and not topk_only_mode,
    )
    copies, *order = permute(input, ids, gating_output.shape[-1], w4a8_in_scale, moe_quant_type)
    assert_same_bits((prefix_sums, row_of_slot, expert_of_row), tuple(order))
    assert_same_bits(rows, copies)


def _check_align(outputs, **arguments):
    assert_same_bits(outputs, reference.moe_align_block_size(**arguments))


_INDEX_OPS = {
    "moe_route": _check_route,
    "moe_topk_select": _check_topk_select,
    "noaux_tc": _check_noaux_tc,
    "moe_expert_dispatch": _check_dispatch,
    "moe_align_block_size": _check_align,
}


def verify(backend, op, arguments):
    """Returns the op's outputs, having checked them all."""
    outputs = backend.call(op, arguments)
    if op in _INDEX_OPS:
        _INDEX_OPS[op](outputs, **arguments)
        return outputs

    activations = next(iter(arguments.values()))
    assert (outputs.dtype, outputs.shape[-1]) == (activations.dtype, activations.shape[-1])
    used = slice(None)
    if arguments.get("used_in_ep_low_latency"):
        used = np.arange(outputs.shape[1]) < arguments["tokens_expert_prefix_sum"][:, None]
    assert_matches_reference(backend, op, arguments, outputs[used], used)
    return outputs


def verify_bad_indices(backend, op, arguments, corrupted, bad_tokens):
    """`corrupted` replaces arguments so that `bad_tokens` get an index that is too large."""
    if not backend.on_gpu:
        with pytest.raises(ValueError, match="|".join(corrupted)):
            backend.call(op, arguments | corrupted)
        return
    output = backend.call(op, arguments | corrupted)
    assert is_nan(output[bad_tokens]).all() and not is_unwritten(output).any()
    good = np.delete(np.arange(len(output)), bad_tokens)
    assert_matches_reference(backend, op, arguments, output[good], good)
