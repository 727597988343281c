"""Releases like those that exist: what is served is right, and FastDeploy's code no longer runs."""

import copy
import threading

import numpy as np
import paddle
import pytest
from support.checks import assert_rows_close
from support.fastdeploy import (
    EXPERTS,
    FP8_METHODS,
    HIDDEN,
    NOAUX_TC,
    Gate,
    calls,
    expected,
    groups,
    one_expert,
    real,
    route,
)
from support.layers import array, tensor, tokens

CUTLASS = ("w16a16", "weight_only_int8", "weight_only_int4")


def assert_served(layer, x, gate, *others, ranks=1):
    layer(paddle.zeros_like(x), gate, *others)  # like a server's warm-up
    calls.clear()
    output = layer(x, gate, *others)
    assert calls == ({"all-reduce": 1} if ranks > 1 else {})
    assert output.dtype == x.dtype
    assert_rows_close(array(output), ranks * expected(layer, x, gate))


@pytest.mark.parametrize("name", ["2.2", "current"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, "bfloat16") for kind in CUTLASS + FP8_METHODS] + [(k, "float16") for k in CUTLASS[:2]],
)
def test_every_format_under_tensor_parallelism(release, name, kind, dtype):
    layer = release(name)(kind, dtype=dtype, tp_size=2)
    assert_served(layer, tokens(5, HIDDEN, dtype=dtype), Gate(), ranks=2)
    assert groups[-1] == "group"


@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": False, "routed_scaling_factor": 3.0},  # which softmax routing ignores
        {"with_bias": True, "activation": "swigluoai"},
        {"topk_method": "noaux_tc", "topk_reduce_func": sum},
        NOAUX_TC,
        NOAUX_TC | {"renormalize": False},
        {"tp_size": 2, "reduce_results": False},
    ],
)
def test_layer_options(release, options):
    bias = tensor(np.linspace(-0.2, 0.2, EXPERTS, dtype=np.float32)[None])
    layer = release("2.2")(gate_correction_bias=bias, **options)
    assert_served(layer, tokens(70, HIDDEN), Gate("bfloat16"))


@pytest.mark.parametrize(("name", "dtype"), [("2.2", "float32"), ("current", "bfloat16")])
def test_the_gate_gets_the_dtype_that_the_release_gives_it(release, name, dtype):
    gate = Gate()
    release(name)()(tokens(3, HIDDEN), gate)
    assert gate.input_dtypes == {getattr(paddle, dtype)}


@pytest.mark.parametrize(("kind", "dtype"), [("w16a16", "int32"), (FP8_METHODS[1], "int64")])
def test_the_hook_hears_of_real_tokens_only(release, kind, dtype):
    layer, x, gate, heard = release()(kind), tokens(5, HIDDEN), Gate(), []
    layer(x, gate)
    assert_served(layer, x, gate, lambda topk_ids: heard.append(array(topk_ids)))
    assert [ids.dtype for ids in heard] == [dtype, dtype]
    np.testing.assert_array_equal(np.sort(heard[1]), np.sort(route(layer, gate(x))[0]))


def test_the_first_proof_covers_all_shorter_batches(release):
    layer, gate = release()(), Gate()
    layer(tokens(100, HIDDEN), gate)
    calls.clear()
    for count in (1, 37, 100):
        x = tokens(count, HIDDEN)
        assert_rows_close(array(layer(x, gate)), expected(layer, x, gate))
    assert not calls


def test_no_tokens(release):
    assert release("2.2")(tp_size=2)(tokens(0, HIDDEN), Gate()).shape == [0, HIDDEN]
    assert calls["all-reduce"] == 1


def test_new_weights_are_used_at_once(release):
    layer, x, gate = release()("weight_only_int8"), tokens(5, HIDDEN), Gate()
    layer(x, gate)
    layer.load(seed=1)
    assert_rows_close(array(layer(x, gate)), expected(layer, x, gate))


def test_weights_written_in_place_need_no_new_proof(release):
    layer, x, gate = release()(), tokens(5, HIDDEN), Gate()
    before = real(layer(x, gate))
    layer.down_proj_weight.scale_(-1.0)
    calls.clear()
    assert_rows_close(array(layer(x, gate)), -before)
    assert not calls


def test_a_copy_of_a_served_layer(release):
    layer, x, gate = release("2.2")(tp_size=2), tokens(5, HIDDEN), Gate()
    layer(x, gate)
    assert_served(copy.deepcopy(layer), x, gate, ranks=2)


def test_probes_leave_paddles_generator_alone(release):
    layer, x, gate = release()(), tokens(5, HIDDEN), Gate()
    paddle.seed(7)
    first = paddle.rand([4]).tolist()
    paddle.seed(7)
    layer(x, gate)
    assert paddle.rand([4]).tolist() == first


def test_another_threads_all_reduce_is_real_during_a_probe(release):
    layer, other = release("2.2")(tp_size=2), release("2.2")(tp_size=2)
    x, plain_gate, outputs = tokens(5, HIDDEN), Gate(), []
    other(x, plain_gate)

    def gate(rows):
        if not outputs:
            thread = threading.Thread(target=lambda: outputs.append(other(x, plain_gate)))
            thread.start()
            thread.join()
        return plain_gate(rows)

    layer(x, gate)
    assert_rows_close(array(outputs[0]), 2 * expected(other, x, plain_gate))


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in CUTLASS), ("w16a16", {"with_bias": True})]
)
def test_the_ffn_of_expert_parallel_prefill(release, kind, options):
    layer, counts = release()(kind, ep_size=2, **options), np.array([3, 0, 1, 9, 0, 0, 2, 5])
    rows, owners = tokens(20, HIDDEN), np.repeat(np.arange(EXPERTS), counts)
    unused = (tensor(np.float32([np.nan])), tensor(np.int64([-1])))
    arguments = (tensor(counts.cumsum()), tensor(owners) if options else None, False, -1, *unused)
    layer.quant_method.compute_ffn(layer, paddle.zeros_like(rows), *arguments)
    calls.clear()
    output = layer.quant_method.compute_ffn(layer, rows, *arguments)
    assert not calls
    wanted = [one_expert(layer, row, e) for row, e in zip(real(rows), owners, strict=True)]
    assert_rows_close(array(output), np.array(wanted))


@pytest.mark.parametrize("kind", CUTLASS)
@pytest.mark.parametrize("estimate", [0, 12])
def test_the_low_latency_ffn(release, kind, estimate):
    layer, counts = release()(kind, ep_size=2), np.array([3, 0, 1, 6, 0, 0, 2, 5])
    rows, compute_ffn = tokens(EXPERTS, 6, HIDDEN), layer.quant_method.compute_ffn
    compute_ffn(layer, rows, tensor(counts * 0), None, True, estimate)  # a rank that got no rows
    calls.clear()
    output = array(compute_ffn(layer, rows, tensor(counts), None, True, estimate))
    assert not calls
    for e, count in enumerate(counts):
        assert_rows_close(output[e, :count], one_expert(layer, real(rows)[e, :count], e))


def test_the_estimate_reaches_the_kernels(release, monkeypatch):
    from fastdeploy_moe.integrations.fastdeploy import ffn

    layer, seen, run = release()(ep_size=2), [], ffn.moe_expert_ffn
    monkeypatch.setattr(ffn, "moe_expert_ffn", lambda *a, **k: seen.append(k) or run(*a, **k))
    counts = tensor(np.ones(EXPERTS, np.int64))
    layer.quant_method.compute_ffn(layer, tokens(EXPERTS, 2, HIDDEN), counts, None, True, 11)
    assert seen[-1] == {"used_in_ep_low_latency": True, "estimate_total_token_nums": 11}
