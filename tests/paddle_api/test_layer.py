import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize
from support.checks import assert_rows_close, assert_same_bits
from support.layers import (
    EVERY_OPTION,
    array,
    assert_layer_is_right,
    each_mode,
    in_mode,
    make_layer,
    parameters_of,
    tensor,
    tokens,
)

from fastdeploy_moe import FusedMoE, reference
from fastdeploy_moe.reference.layer import layer_route

OPTIONS = {
    "plain": {},
    "unnormalised": {"renormalize": False},
    "biased": {"use_correction_bias": True, "with_bias": True, "activation": "swigluoai"},
    "everything": EVERY_OPTION,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_output(options, dtype):
    layer = make_layer(46, 24, dtype=dtype, **options)
    for shape in [(1, 46), (33, 46), (2, 5, 46), (0, 46), (2, 0, 46)]:
        assert_layer_is_right(layer, tokens(*shape, dtype=dtype))


def test_more_tokens_than_a_grid_axis_holds():
    assert_layer_is_right(make_layer(8, 8, dtype="float16"), tokens(65536, 8, dtype="float16"))


def test_route():
    layer, x = make_layer(**EVERY_OPTION), tokens(2, 9, 128)
    ids, weights = map(array, layer.route(x))
    expected_ids, expected_weights = layer_route(layer.config, parameters_of(layer), array(x))
    assert_same_bits(ids, expected_ids)
    assert_rows_close(weights, expected_weights)


def test_a_given_routing_is_replayed():
    layer, x = make_layer(), tokens(2, 128)
    ids, weights = np.array([[7, -1, 0], [3, 3, 1]]), np.float32([[1, 2, 3], [4, 5, 6]])
    matrices = array(layer.up_gate_proj_weight), array(layer.down_proj_weight)
    output = layer(x, topk_idx=tensor(ids), topk_weight=tensor(weights))
    assert_rows_close(array(output), reference.moe_experts(array(x), ids, weights, *matrices))


def test_a_nan_stays_in_its_token():
    layer, x = make_layer(**EVERY_OPTION), array(tokens(5, 128))
    clean = array(layer(tensor(x)))
    x[4] = np.nan
    assert_same_bits(array(layer(tensor(x)))[:4], clean[:4])


CASTS = {
    "to": lambda layer: layer.to(dtype="bfloat16"),
    "astype": lambda layer: layer.astype("bfloat16"),
    "parent.to": lambda layer: paddle.nn.Sequential(layer).to(dtype="bfloat16"),
    # In some Paddle releases this astype() casts nothing.
    "parent.astype": lambda layer: (
        paddle.nn.Sequential(layer).astype("bfloat16").to(dtype="bfloat16")
    ),
    # What amp.decorate() does on a GPU. On a CPU it does nothing.
    "amp": lambda layer: amp_initialize([layer], "bfloat16", None),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_casts_leave_the_router_in_float32(cast):
    layer = FusedMoE(64, 32, 2, 1, use_correction_bias=True, with_bias=True, dtype="float32")
    layer.gate_weight.set_value(np.zeros((64, 2), np.float32))
    layer.gate_correction_bias.set_value(np.float32([7.0, 7.01]))  # equal in bfloat16
    layer = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
    cast(layer)
    for name, weight in layer.named_parameters():
        assert weight.dtype == (paddle.float32 if name.startswith("gate") else paddle.bfloat16)
    x = tokens(3, 64)
    assert array(layer.route(x)[0]).tolist() == [[1]] * 3
    assert_layer_is_right(layer, x)


def test_the_router_can_still_be_converted_for_a_look():
    layer = make_layer()
    assert layer.gate_weight.to("float64").dtype == paddle.float64
    assert layer.gate_weight.dtype == paddle.float32


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_auto_cast_narrows_x_but_not_the_routing(level):
    layer, x = make_layer(), tokens(9, 128, dtype="float32")
    ids, weights = layer.route(x)
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        # On a CPU, the context leaves AMP off.
        paddle.base.core._get_amp_attrs()._amp_level = getattr(paddle.base.core.AmpLevel, level)
        routing, output = layer.route(x), layer(x)
    assert_same_bits(tuple(map(array, routing)), (array(ids), array(weights)))
    assert_same_bits(array(output), array(layer(x.astype("bfloat16"), ids, weights)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_changed_weight_shows_and_copies_are_independent(clone):
    layer, x = make_layer(), tokens(4, 128)
    early = clone(layer)
    before = array(layer(x))
    late = clone(layer)
    layer.down_proj_weight.set_value(tensor(array(layer.down_proj_weight) * 2).astype("bfloat16"))
    assert_rows_close(array(layer(x)), before.astype(np.float64) * 2)
    assert_same_bits((array(early(x)), array(late(x))), (before, before))


def test_a_parameter_can_be_assigned():
    layer = make_layer()
    layer.gate_correction_bias = paddle.create_parameter([8], "float32")
    layer.gate_correction_bias.set_value(np.float32([0, 0, 0, 9, 0, 0, 5, 0]))
    assert array(layer.route(tokens(1, 128))[0]).tolist() == [[3, 6]]


@each_mode
@pytest.mark.parametrize("trained", ["x", "gate_bias", "down_proj_bias", "shared_down_proj_weight"])
def test_backward_raises(trained, mode):
    layer, x = make_layer(**EVERY_OPTION, dtype="float32"), tokens(3, 128, dtype="float32")
    for name, value in [("x", x), *layer.named_parameters()]:
        value.stop_gradient = name != trained
    loss = in_mode(mode, layer)(x).sum()
    with pytest.raises(NotImplementedError, match="inference only"):
        loss.backward()


def test_backward_raises_by_default_and_no_grad_records_nothing():
    layer, x = make_layer(), tokens(3, 256)[:, ::2]
    with pytest.raises(NotImplementedError, match="inference only"):
        layer(x).astype("float32").sum().backward()
    with paddle.no_grad():
        assert layer(x).stop_gradient


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1"),
        ({"moe_intermediate_size": 2.0}, TypeError, "moe_intermediate_size must be an int"),
        ({"num_experts": 10**9}, ValueError, "num_experts.*4096"),
        ({"top_k": 9}, ValueError, "top_k.*8.*9"),
        ({"top_k": "2"}, TypeError, "top_k must be an int"),
        ({"scoring": "tanh"}, ValueError, "scoring.*tanh"),
        ({"n_group": 3}, ValueError, "n_group"),
        ({"activation": "gelu"}, ValueError, "activation.*gelu"),
        ({"shared_intermediate_size": -1}, ValueError, "shared_intermediate_size"),
        ({"dtype": "int8"}, ValueError, "dtype.*int8"),
    ],
)
def test_bad_options(changes, error, words):
    sizes = {"hidden_size": 8, "moe_intermediate_size": 8, "num_experts": 8, "top_k": 2}
    with pytest.raises(error, match=words):
        FusedMoE(**sizes | changes)


@each_mode
@pytest.mark.parametrize(
    ("shape", "dtype", "error", "words"),
    [
        ((3, 64), "bfloat16", ValueError, r"x must have shape.*128.*\[3, 64\]"),
        ((128,), "bfloat16", ValueError, "x must have shape"),
        ((1, 1, 1, 128), "bfloat16", ValueError, "x must have shape"),
        ((3, 128), "float32", TypeError, "(?i)x must be .*bfloat16 like the layer.*float32"),
    ],
)
def test_bad_input(shape, dtype, error, words, mode):
    layer = in_mode(mode, make_layer())
    with pytest.raises(error, match=words):
        layer(tokens(*shape, dtype=dtype))


def test_arguments_that_are_not_tensors():
    layer, x = make_layer(), tokens(3, 128)
    with pytest.raises(TypeError, match=r"x.*ndarray"):
        layer(array(x))
    with pytest.raises(TypeError, match="topk_weight"):
        layer(x, topk_idx=layer.route(x)[0])
