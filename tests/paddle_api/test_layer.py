import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize
from paddle.jit.sot.utils import strict_mode_guard
from paddle.static import InputSpec
from support.checks import assert_rows_close, assert_same_bits
from support.layers import (
    EVERY_OPTION,
    LATER_OPTIONS,
    array,
    assert_layer_is_right,
    each_mode,
    in_mode,
    make_layer,
    needs_paddle,
    needs_rounded_float16,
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
    "later": EVERY_OPTION | LATER_OPTIONS,
    "ungated": EVERY_OPTION | {"activation": "relu2", "shared_activation": "geglu"},
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_output(options, dtype):
    layer = make_layer(46, 24, dtype=dtype, **options)
    for shape in [(1, 46), (33, 46), (2, 5, 46), (0, 46), (2, 0, 46)]:
        assert_layer_is_right(layer, x := tokens(*shape, dtype=dtype))
        assert_layer_is_right(layer, x, layer(x, *layer.route(x)))


def test_a_batch_invariant_layer():
    layer, x = make_layer(**EVERY_OPTION | LATER_OPTIONS), tokens(70, 128)
    for call in (layer, lambda x: layer(x, *layer.route(x))):
        assert_same_bits(array(call(x[5:6])), array(call(x))[5:6])


@needs_rounded_float16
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
    "bfloat16": lambda layer: layer.bfloat16(),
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
def test_casts_leave_an_assigned_router_in_float32(cast):
    layer = make_layer(shared_intermediate_size=8, shared_expert_gate=True, dtype="float32")
    layer.gate_weight = router = paddle.create_parameter([128, 8], "float32")
    layer.gate_bias = paddle.ones([8])
    cast(layer)
    assert layer.gate_weight is router
    assert {router.dtype, layer.gate_bias.dtype, layer.shared_gate_weight.dtype} == {paddle.float32}
    assert_layer_is_right(layer, tokens(3, 128))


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
@pytest.mark.parametrize("method", ["none", "weight_only_int8", "block_wise_fp8"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.filterwarnings("ignore:amp_guard can only")
def test_auto_cast_narrows_x_but_not_the_routing(level, method, dtype):
    layer, x = make_layer(), tokens(9, 128, dtype="float32")
    layer = (layer if method == "none" else layer.quantize(method)).to(dtype=dtype)
    ids, weights = layer.route(x)
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        # On a CPU, the context leaves AMP off.
        paddle.base.core._get_amp_attrs()._amp_level = getattr(paddle.base.core.AmpLevel, level)
        routing, output = layer.route(x), layer(x)
    assert_same_bits(tuple(map(array, routing)), (array(ids), array(weights)))
    assert_same_bits(array(output), array(layer(x.astype(dtype), ids, weights)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_changed_weight_shows_and_copies_are_independent(clone):
    layer, x = make_layer(), tokens(4, 128)
    early = clone(layer)
    before = array(layer(x))
    late = clone(layer)
    layer.down_proj_weight.set_value(tensor(array(layer.down_proj_weight) * 2).astype("bfloat16"))
    assert_rows_close(array(layer(x)), before.astype(np.float64) * 2)
    assert_same_bits((array(early(x)), array(late(x))), (before, before))


@pytest.mark.parametrize("method", ["none", "weight_only_int4", "block_wise_fp8"])
@needs_paddle(1, "set_state_dict skips lazy parameters")
def test_lazy_guard(method):
    expected, x = make_layer(**EVERY_OPTION, quant_method=method), tokens(3, 128)
    with paddle.LazyGuard():
        layer = FusedMoE(128, 128, 8, 2, **EVERY_OPTION, quant_method=method)
    copied, filled = copy.deepcopy(layer), copy.deepcopy(layer)
    assert not any(weight._is_initialized() for weight in layer.parameters())
    with pytest.raises((RuntimeError, ValueError)):
        layer(x)
    for lazy in (layer, copied):
        for weight in lazy.parameters():
            weight.initialize()
        assert_layer_is_right(lazy, x)
        assert array(lazy(x)).any() and array(lazy.gate_weight).any()
    filled.set_state_dict(expected.state_dict())
    assert_same_bits(array(filled(x)), array(expected(x)))


class Subclass(FusedMoE):
    def __init__(self, label):
        super().__init__(128, 64, 4, 2)
        self.label, self.dtype = label, "its own"
        self.router = paddle.nn.Linear(128, 4)

    def route(self, x):
        weights, ids = self.router(x.astype("float32")).topk(2)
        return ids, weights


def test_a_subclass_keeps_what_is_its_own(tmp_path):
    layer, x = Subclass("first"), tokens(5, 128)
    layer.eval()
    quantized = layer.quantize("weight_only_int8")
    assert (type(quantized), quantized.label, quantized.training) == (Subclass, "first", False)
    assert quantized.router is not layer.router
    for other in (layer, quantized, layer.shard(), quantized.shard(mode="all_to_all")):
        assert other.label == "first" and "router.bias" in other.state_dict()
        assert_rows_close(array(other(x)), array(other(x, *layer.route(x))))
    with pytest.raises(ValueError, match=r"no place for router\.bias"):
        layer.save_pretrained(tmp_path)


def test_a_route_that_is_set_on_one_layer():
    layer, x = make_layer(), tokens(5, 128)
    routing = layer.route(-x)
    layer.route = lambda x: routing
    assert_same_bits(array(layer(x)), array(layer(x, *routing)))


def test_a_subclass_with_its_own_forward_is_not_sharded():
    class WithResidual(FusedMoE):
        def forward(self, x):
            return x + super().forward(x)

    with pytest.raises(TypeError, match="forward of its own"):
        WithResidual(8, 8, 2, 1).shard()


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
        ({"shared_expert_gate": True}, ValueError, "shared_expert_gate needs"),
        ({"shared_activation": "gelu"}, ValueError, "activation.*gelu"),
        ({"group_score": "mean"}, ValueError, "group_score.*mean"),
        ({"quant_method": "int3"}, ValueError, "quant_method.*int3"),
        ({"quant_method": "weight_only_int8"}, ValueError, "hidden_size.*multiple of 64"),
        ({"group_size": 64}, ValueError, "group_size.*64"),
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


@pytest.mark.parametrize("mode", ["sot", "full_graph"])
@pytest.mark.parametrize("gated", [False, True])
def test_later_options_in_a_graph(mode, gated, tmp_path):
    layer = make_layer(**EVERY_OPTION | LATER_OPTIONS | {"shared_expert_gate": gated})
    static, x = in_mode(mode, copy.deepcopy(layer)), tokens(2, 3, 128)
    with strict_mode_guard(True):  # or SOT would silently run what it cannot trace
        assert_layer_is_right(layer, x, static(x))
        assert_layer_is_right(layer, x, static(x, *layer.route(x)))
    specs = [InputSpec([-1, -1, 128], "bfloat16"), InputSpec([-1, 2], "int32"), InputSpec([-1, 2])]
    inputs = (x, *layer.route(x))[: 3 if mode == "sot" else 1]
    paddle.jit.save(copy.deepcopy(layer), str(tmp_path / "moe"), specs[: len(inputs)])
    assert_layer_is_right(layer, x, paddle.jit.load(str(tmp_path / "moe"))(*inputs))


def test_arguments_that_are_not_tensors():
    layer, x = make_layer(), tokens(3, 128)
    with pytest.raises(TypeError, match=r"x.*ndarray"):
        layer(array(x))
    with pytest.raises(TypeError, match="topk_weight"):
        layer(x, topk_idx=layer.route(x)[0])
