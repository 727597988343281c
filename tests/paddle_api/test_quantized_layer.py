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
from support.problems import QUANTIZED_FORMATS

from fastdeploy_moe import reference
from fastdeploy_moe.config import MATRICES

# The relative error that each format's rounding gives to evenly spread values, with a margin.
ROUNDING = {"weight_only_int8": 0.008, "weight_only_int4": 0.09, "block_wise_fp8": 0.04}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("method", "group_size"), QUANTIZED_FORMATS)
def test_quantize(method, group_size, dtype):
    layer = make_layer(256, 128, dtype=dtype, **EVERY_OPTION)
    before = parameters_of(layer)
    quantized = layer.quantize(method, group_size=group_size)
    stored = parameters_of(quantized)
    for name in MATRICES:
        restored = reference.dequantize(stored[name], stored[f"{name}_scale"], method)
        assert_rows_close(restored, before[name], ROUNDING[method])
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
    assert layer.quantize("weight_only_int4").down_proj_weight_scale.shape == [8, 2, 128]
    assert layer.quantize("weight_only_int4", group_size=-1).down_proj_weight_scale.shape == [
        8,
        128,
    ]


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
        ({}, "weight_only_int4", 32, "group_size.*32"),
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
