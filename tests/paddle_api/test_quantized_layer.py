import copy
import pickle

import numpy as np
import paddle
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.layers import (
    EVERY_OPTION,
    LATER_OPTIONS,
    array,
    assert_layer_is_right,
    make_layer,
    parameters_of,
    tensor,
    tokens,
)

from fastdeploy_moe import reference
from fastdeploy_moe.config import MATRICES, SHARED, expert_weights
from fastdeploy_moe.formats import FORMATS
from fastdeploy_moe.reference.experts import Projection

# The relative error that each format's rounding gives to evenly spread values, with a margin.
ROUNDING = {
    "weight_only_int8": 0.008,
    "weight_only_int4": 0.09,
    "mxfp4": 0.15,
    "nvfp4": 0.11,
    "weight_only_fp8": 0.04,
    "block_wise_fp8": 0.04,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("record", FORMATS[1:], ids=str)
def test_quantize(record, dtype):
    layer = make_layer(256, 128, dtype=dtype, **EVERY_OPTION)
    before = parameters_of(layer)
    quantized = layer.quantize(**record.keywords)
    stored, method = parameters_of(quantized), record.quant_method
    for name in MATRICES:
        prefix = SHARED if name.startswith(SHARED) else ""
        experts = expert_weights(prefix, stored, method, "swiglu")
        projection = Projection(experts, name.removeprefix(prefix).removesuffix("_weight"))
        for expert, matrix in enumerate(before[name]):
            assert_rows_close(projection.matrix(expert, len(matrix)), matrix, ROUNDING[method])
    assert_layer_is_right(quantized, tokens(7, 256, dtype=dtype))

    quantized.gate_weight.set_value(np.zeros((256, 8), np.float32))
    assert layer.quant_method == "none"
    assert_same_bits(tuple(parameters_of(layer).values()), tuple(before.values()))


@pytest.mark.parametrize("method", ROUNDING)
def test_later_options(method):
    layer = make_layer(**EVERY_OPTION | LATER_OPTIONS).quantize(method)
    assert_layer_is_right(layer, tokens(7, 128))


@pytest.mark.parametrize("full_graph", [False, True])
def test_quantising_a_compiled_layer(full_graph):
    layer, x = paddle.jit.to_static(make_layer(), full_graph=full_graph), tokens(3, 128)
    layer(x)
    assert_layer_is_right(layer.quantize("weight_only_int4"), x)


def test_int4_has_groups_unless_told_otherwise():
    layer = make_layer()
    assert layer.quantize("weight_only_int4").down_proj_weight_scale.shape == [8, 4, 128]
    assert layer.quantize("weight_only_int4", group_size=-1).down_proj_weight_scale.shape == [
        8,
        128,
    ]


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (96, {"quant_method": "weight_only_int4"}),
        (32, {"quant_method": "weight_only_int4", "zero_points": True}),
        (160, {"quant_method": "mxfp4"}),
        (48, {"quant_method": "nvfp4"}),
    ],
    ids=str,
)
def test_sizes_that_only_the_group_divides(width, options, activation):
    plain = make_layer(96, width, shared_intermediate_size=width, activation=activation)
    layer, x = plain.quantize(**options), tokens(5, 96)
    assert_layer_is_right(layer, x)
    wrapped = type(layer).from_tensors(
        **layer.state_dict(), top_k=2, activation=activation, quant_method=layer.quant_method
    )
    assert (wrapped.config, wrapped.zero_points) == (layer.config, layer.zero_points)
    assert_same_bits(array(wrapped(x)), array(layer(x)))


def test_tiny_float16_weights():
    layer, x = make_layer(dtype="float16"), tokens(5, 128, dtype="float16") * 30
    layer.down_proj_weight.set_value(array(layer.down_proj_weight) * np.float16(3e-5))
    assert_rows_close(array(layer.quantize("weight_only_int8")(x)), array(layer(x)), 0.02)


def test_fp8_takes_any_size():
    layer = make_layer(130, 70)
    stored = parameters_of(quantized := layer.quantize("block_wise_fp8"))
    restored = reference.dequantize(
        stored["up_gate_proj_weight"], stored["up_gate_proj_weight_scale"], "block_wise_fp8"
    )
    assert_rows_close(restored, array(layer.up_gate_proj_weight), ROUNDING["block_wise_fp8"])
    assert_layer_is_right(quantized, tokens(3, 130))


@pytest.mark.parametrize("method", ROUNDING)
def test_zero_weights_stay_zero(method):
    layer = make_layer()
    layer.down_proj_weight.set_value(tensor(np.zeros((8, 128, 128), "bfloat16")))
    assert not array(layer.quantize(method)(tokens(3, 128))).any()


@pytest.mark.parametrize("method", ["none", *ROUNDING])
def test_saving_copying_and_casting(method, tmp_path):
    def build(layer):
        return layer if method == "none" else layer.quantize(method)

    layer, x = build(make_layer(**EVERY_OPTION)), tokens(3, 128)
    expected, file = array(layer(x)), str(tmp_path / "layer.pdparams")
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    paddle.save(paddle.nn.Sequential(layer).state_dict(), file)
    paddle.save({"model": paddle.nn.Sequential(layer).state_dict()}, f"{file}.nested")
    nested = paddle.load(f"{file}.nested")["model"]
    for state in (paddle.load(file), paddle.load(file, return_numpy=True), nested):
        copies.append(paddle.nn.Sequential(build(type(layer)(**vars(layer.config)))))
        assert copies[-1].set_state_dict(state) == ([], [])
    for other in copies:
        assert_same_bits(array(other(x)), expected)
    assert_layer_is_right(layer.to(dtype="float32"), tokens(3, 128, dtype="float32"))


@pytest.mark.parametrize(
    ("options", "method", "group_size", "words"),
    [
        ({}, "none", -1, "cannot be quantised to quant_method='none'$"),
        ({}, "w4a8", -1, "quant_method.*w4a8"),
        ({}, "weight_only_int8", 32, "group_size.*32"),
        ({}, "block_wise_fp8", 64, "group_size.*64"),
        ({"hidden": 96}, "weight_only_int8", -1, "hidden_size.*64.*96"),
        ({"width": 192}, "weight_only_int4", 128, "moe_intermediate_size.*128.*192"),
        ({"shared_intermediate_size": 8}, "weight_only_int8", -1, "shared_intermediate_size"),
    ],
)
def test_refusals(options, method, group_size, words):
    with pytest.raises(ValueError, match=words):
        make_layer(**options).quantize(method, group_size=group_size)


def test_a_quantized_or_broken_layer_is_refused():
    layer = make_layer()
    with pytest.raises(ValueError, match="already quantised"):
        layer.quantize("weight_only_int8").quantize("weight_only_int4")
    weights = array(layer.down_proj_weight)
    weights[5, 1, 2] = np.nan
    layer.down_proj_weight.set_value(tensor(weights))
    with pytest.raises(ValueError, match=r"down_proj_weight.*expert 5"):
        layer.quantize("weight_only_int8")
