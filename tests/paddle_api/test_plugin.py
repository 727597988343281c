"""A stand-in for FastDeploy, with the attributes that the plug-in reads."""

import sys
from types import SimpleNamespace

import paddle
import pytest
from support.layers import assert_layer_is_right, make_layer, tokens

from fastdeploy_moe import plugin
from fastdeploy_moe.config import PARAMETERS

BACKEND = "fastdeploy.model_executor.layers.moe.fused_moe_cutlass_backend"
NOAUX_TC = {"scoring": "sigmoid", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@pytest.fixture
def method_class(monkeypatch):
    class CutlassMoEMethod:
        moe_quant_type = "w16a16"

        def apply_tp(self, layer, x, gate, *rest, **keywords):
            return "original", rest, keywords

    monkeypatch.setitem(sys.modules, BACKEND, SimpleNamespace(CutlassMoEMethod=CutlassMoEMethod))
    monkeypatch.setenv("FASTDEPLOY_MOE_PLUGIN", "1")
    return CutlassMoEMethod


def stand_in(ours, **changes):
    """The arguments of apply_tp for the layer of FastDeploy that computes what `ours` does."""
    gate = paddle.nn.Linear(128, 8, bias_attr=None if ours.with_bias else False)
    gate.weight.set_value(ours.gate_weight)
    if ours.with_bias:
        gate.bias.set_value(ours.gate_bias)
    attributes = {
        **vars(ours.config),
        **{name: getattr(ours, name) for name in PARAMETERS if getattr(ours, name) is not None},
        "gate_correction_bias": ours.gate_correction_bias,
        "topk_method": "noaux_tc" if ours.scoring == "sigmoid" else "",
    }
    return SimpleNamespace(**attributes | changes), tokens(5, 128), gate


@pytest.mark.parametrize("quant_method", ["w16a16", "weight_only_int8", "weight_only_int4"])
@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        ({}, {"renormalize": False, "routed_scaling_factor": 3.0, "n_group": 0, "topk_group": 0}),
        ({"use_correction_bias": True, "with_bias": True, "activation": "swigluoai"}, {}),
        ({**NOAUX_TC, "use_correction_bias": True}, {}),
        ({**NOAUX_TC, "renormalize": False}, {}),
    ],
)
def test_it_computes_what_fastdeploy_would(method_class, options, ignored, quant_method):
    class Inheriting(method_class):
        moe_quant_type = quant_method

    plugin.register()
    ours = make_layer(**options)
    ours = ours if quant_method == "w16a16" else ours.quantize(quant_method)
    layer, x, gate = stand_in(ours, **ignored)
    assert_layer_is_right(ours, x, Inheriting().apply_tp(layer, x, gate, topk_ids_hookfunc=None))


@pytest.mark.parametrize(
    ("quant_type", "attributes", "rest", "keywords"),
    [
        ("w4a8", {}, (), {}),
        ("w16a16", {}, (print,), {}),
        ("w16a16", {}, (), {"topk_ids_hookfunc": print}),
        ("w16a16", {}, (), {"from_a_later_release": None}),
        ("w16a16", {"activation": "gelu"}, (), {}),
        ("w16a16", {"topk_reduce_func": sum}, (), {}),
        ("weight_only_int8", {}, (), {}),
    ],
)
def test_the_rest_goes_to_the_original(method_class, quant_type, attributes, rest, keywords):
    plugin.register()
    method_class.moe_quant_type = quant_type
    arguments = stand_in(make_layer(), **attributes)
    assert method_class().apply_tp(*arguments, *rest, **keywords) == ("original", rest, keywords)


@pytest.mark.parametrize("value", [None, "0", ""])
def test_it_is_off_unless_asked_for(method_class, monkeypatch, value):
    monkeypatch.delenv("FASTDEPLOY_MOE_PLUGIN")
    if value is not None:
        monkeypatch.setenv("FASTDEPLOY_MOE_PLUGIN", value)
    original = method_class.apply_tp
    plugin.register()
    assert method_class.apply_tp is original


def test_registering_twice_replaces_once(method_class):
    original = method_class.apply_tp
    plugin.register()
    plugin.register()
    assert method_class.apply_tp.__wrapped__ is original
