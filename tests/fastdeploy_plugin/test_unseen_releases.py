"""Releases that do something else: their results stay theirs, whatever the first calls were."""

import cProfile
import sys

import numpy as np
import paddle
import pytest
from support import fastdeploy
from support.checks import assert_rows_close, assert_same_bits
from support.fastdeploy import (
    EXPERTS,
    FP8_METHODS,
    HIDDEN,
    Gate,
    block,
    calls,
    current_apply_tp,
    expected,
    like,
    real,
    tensor_model_parallel_all_reduce,
)
from support.layers import array, tensor, tokens


def noise(y):
    directions = np.random.default_rng(5).choice([-1, 1], y.shape)
    return 0.2 * directions * np.sqrt((y * y).mean(axis=-1, keepdims=True))


def only_where(condition, y):
    return np.where(condition, 1.2 * y, y)


CHANGES = {
    "doubled": lambda y: 2 * y,
    "20% more": lambda y: 1.2 * y,
    "20% less": lambda y: 0.8 * y,
    "3% more": lambda y: 1.03 * y,
    "noise": lambda y: y + noise(y),
    "a constant": lambda y: y + 0.2,
    "half of the columns": lambda y: y * np.repeat([1, 1.3], HIDDEN // 2),
    "the last row": lambda y: only_where(np.arange(len(y))[:, None] == len(y) - 1, y),
    "a single token": lambda y: only_where(len(y) == 1, y),
    "middling batches": lambda y: only_where(8 < len(y) <= 24, y),
    "odd batches": lambda y: only_where(len(y) % 2, y),
    "long batches": lambda y: only_where(len(y) > 80, y),
    "large values": lambda y: np.clip(y, -50, 50),
    "NaN": lambda y: np.where(np.arange(len(y))[:, None] == 2, np.nan, y),
}
WARM_UPS = (0.0, 1e-30, np.nan)


def changing(function, change):
    def method(self, layer, x, *others):
        output = function(self, layer, x, *others)
        return like(change(real(output)), output)

    return method


def assert_left_alone(layer, x, gate, *others, **keywords):
    for _ in range(2):
        calls.clear()
        output = layer(x.clone(), gate, *others, **keywords)
    assert calls["block"] == 1
    return output


@pytest.mark.parametrize("kind", ["w16a16", FP8_METHODS[0]])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_result_is_never_taken_over(release, kind, change):
    layer, gate = release(apply_tp=changing(current_apply_tp, change))(kind), Gate()
    layer(tokens(0, HIDDEN), gate)
    for value in WARM_UPS:
        layer(paddle.full([4, HIDDEN], value).astype("bfloat16"), gate)
    for count in (81, 1, 11):
        x = tokens(count, HIDDEN)
        calls.clear()
        output = real(layer(x, gate))
        assert calls["block"]
        wanted = change(expected(layer, x, gate))
        tolerance = 0.01 if kind == "w16a16" else 0.08
        assert_rows_close(np.nan_to_num(output), np.nan_to_num(wanted), tolerance)


@pytest.mark.parametrize("low_latency", [False, True])
@pytest.mark.parametrize("name", ["doubled", "20% less", "noise", "large values"])
def test_a_changed_ffn_is_never_taken_over(release, low_latency, name):
    def compute_ffn(self, layer, rows, counts, owners, used_in_ep_low_latency=False):
        output = fastdeploy.ffn(layer, rows, counts, used_in_ep_low_latency)
        return like(CHANGES[name](real(output)), output)

    layer = release(compute_ffn=compute_ffn)()
    rows, counts = tokens(EXPERTS, 2, HIDDEN), np.full(EXPERTS, 2)
    if not low_latency:
        rows, counts = rows.reshape([-1, HIDDEN]), counts.cumsum()
    arguments = (layer, rows, tensor(counts), None, low_latency)
    layer.quant_method.compute_ffn(layer, paddle.zeros_like(rows), *arguments[2:])
    output = layer.quant_method.compute_ffn(*arguments)
    assert_same_bits(array(output), array(compute_ffn(None, *arguments)))


def scaled(x, factor):
    return like(real(x) * factor, x)


def scales_its_input_in_place(self, layer, x, gate):
    return block(self, layer, x.scale_(1.2), gate(x))


def scales_the_gates_input(self, layer, x, gate):
    return block(self, layer, x, gate(scaled(x, 1.2)))


def scales_the_logits(self, layer, x, gate):
    return block(self, layer, x, gate(x) * 1.2)


def favours_half_of_the_experts(self, layer, x, gate):
    return block(self, layer, x, gate(x) + tensor(np.resize(np.float32([0.2, 0]), EXPERTS)))


def reads_the_gates_weight(self, layer, x, gate):
    return block(self, layer, x, x.astype("float32") @ gate.weight)


def returns_float32(self, layer, x, gate):
    return block(self, layer, x, gate(x)).astype("float32")


def adds_after_the_sum(self, layer, x, gate):
    output = tensor_model_parallel_all_reduce(block(self, layer, x, gate(x)))
    return like(real(output) + 0.001, x)


def sums_in_float32(self, layer, x, gate):
    output = block(self, layer, x, gate(x)).astype("float32")
    return tensor_model_parallel_all_reduce(output).astype(x.dtype)


def sums_twice(self, layer, x, gate):
    output = tensor_model_parallel_all_reduce(block(self, layer, x, gate(x)))
    return tensor_model_parallel_all_reduce(output)


def sums_short_batches(self, layer, x, gate):
    output = block(self, layer, x, gate(x))
    return tensor_model_parallel_all_reduce(output) if x.shape[0] < 3 else output


def sums_by_another_name(self, layer, x, gate, total=tensor_model_parallel_all_reduce):
    return total(block(self, layer, x, gate(x)))


def ignores_a_failed_sum(self, layer, x, gate):
    output = block(self, layer, x, gate(x))
    try:
        return fastdeploy.tensor_model_parallel_all_reduce(output)
    except BaseException:
        return output


@pytest.mark.parametrize(
    "apply_tp",
    [
        scales_its_input_in_place,
        scales_the_gates_input,
        scales_the_logits,
        favours_half_of_the_experts,
        reads_the_gates_weight,
        returns_float32,
        adds_after_the_sum,
        sums_in_float32,
        sums_twice,
        sums_short_batches,
        sums_by_another_name,
        ignores_a_failed_sum,
    ],
)
def test_other_steps_stay_and_no_probe_makes_a_collective(release, apply_tp):
    layer, x, gate = release(apply_tp=apply_tp)(FP8_METHODS[0]), tokens(2, HIDDEN), Gate()
    wanted = apply_tp(layer.quant_method, layer, x.clone(), gate)
    collectives = calls.pop("all-reduce", 0)
    layer(x.clone(), gate)
    assert calls["all-reduce"] == collectives
    assert_same_bits(array(assert_left_alone(layer, x, gate)), array(wanted))


@pytest.mark.parametrize(
    "use",
    [
        lambda hook, ids: hook(topk_ids=ids + 1),
        lambda hook, ids: hook(topk_ids=ids, layer_idx=0),
        lambda hook, ids: [hook(topk_ids=ids), hook(topk_ids=ids)],
        lambda hook, ids: (replayed := hook(topk_ids=ids)) is None or replayed.shape,
    ],
)
def test_another_use_of_the_hook(release, use):
    def apply_tp(self, layer, x, gate, topk_ids_hookfunc):
        return block(self, layer, x, gate(x), lambda topk_ids: use(topk_ids_hookfunc, topk_ids))

    assert_left_alone(release(apply_tp=apply_tp)(), tokens(5, HIDDEN), Gate(), lambda **_: None)


def test_a_path_that_only_a_hook_takes(release):
    def apply_tp(self, layer, x, gate, topk_ids_hookfunc=None):
        output = block(self, layer, x, gate(x), topk_ids_hookfunc)
        return output if topk_ids_hookfunc is None else scaled(output, 1.2)

    layer, x, gate = release(apply_tp=apply_tp)(), tokens(5, HIDDEN), Gate()
    layer(x, gate)
    output = assert_left_alone(layer, x, gate, lambda topk_ids: None)
    assert_rows_close(array(output), 1.2 * expected(layer, x, gate))


@pytest.mark.parametrize("by_name", [False, True])
def test_an_unknown_argument_leaves_only_the_ffn_to_us(release, by_name):
    layer, x, gate = release()(), tokens(5, HIDDEN), Gate()
    layer(x, gate)
    others, keywords = (
        ((), {"fc2_latent_proj": paddle.neg}) if by_name else ((None, paddle.neg), {})
    )
    output = assert_left_alone(layer, x, gate, *others, **keywords)
    assert calls["ffn"] == 0
    assert_rows_close(array(output), -expected(layer, x, gate))


def with_a_factor(self, layer, x, gate):
    return scaled(block(self, layer, x, gate(x)), getattr(layer, "factor", 1))


def test_each_layer_is_proved_and_again_when_it_changes(release):
    build, x, gate = release(apply_tp=with_a_factor), tokens(5, HIDDEN), Gate()
    first, second = build(), build(factor=1.2)
    first(x, gate)
    assert_rows_close(array(second(x, gate)), 1.2 * expected(second, x, gate))
    first.factor = 1.2
    assert_rows_close(array(first(x, gate)), 1.2 * expected(first, x, gate))


def test_a_layer_that_changes_at_every_step_is_not_proved_for_ever(release):
    layer, x, gate = release()(FP8_METHODS[0]), tokens(5, HIDDEN), Gate()
    for step in range(10):
        layer.step = step
        layer(x, gate)
    layer.step = -1
    calls.clear()
    layer(x, gate)
    assert calls["block"] == 1


@pytest.mark.parametrize("size", [0, np.nan])
@pytest.mark.parametrize("factor", [1, 2])
def test_weights_that_arrive_later(release, size, factor):
    layer, x, gate = release(apply_tp=with_a_factor)(factor=factor), tokens(5, HIDDEN), Gate()
    layer.load(size=size)
    for _ in range(20):
        layer(x, gate)
    assert 20 < calls["block"] < 30  # The tries get rarer.
    layer.load()
    for _ in range(20):
        calls.clear()
        output = layer(x, gate)
    assert calls["block"] == (factor != 1)
    assert_rows_close(array(output), factor * expected(layer, x, gate))


def test_counts_of_another_meaning_are_never_probed(release):
    def compute_ffn(self, layer, rows, counts, owners):
        return fastdeploy.ffn(layer, rows, counts.cumsum())

    layer, counts = release(compute_ffn=compute_ffn)(), np.array([3, 0, 1, 9, 0, 0, 2, 5])
    layer.quant_method.compute_ffn(layer, tokens(20, HIDDEN), tensor(counts), None)
    assert calls["ffn"] == 1


def test_a_profiler_survives_the_probes(release):
    layer, x, gate = release()(), tokens(5, HIDDEN), Gate()
    with cProfile.Profile():
        before = sys.getprofile()
        layer(x, gate)
        assert sys.getprofile() is before
    assert sys.getprofile() is None
