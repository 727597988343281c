"""A layer never computes with parts that do not belong together, however they were set."""

import itertools

import paddle
import paddle.distributed as dist
import pytest
from paddle.nn.initializer import Constant
from support.checks import assert_same_bits
from support.layers import (
    array,
    assert_layer_is_right,
    make_layer,
    needs_paddle,
    parameters_of,
    tensor,
    tokens,
)

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.formats import FORMATS

# With H = 2I, many tensors of different formats have the same shape.
SIZES = {"hidden": 256, "width": 128, "shared_intermediate_size": 128}
KINDS = [
    # weight_only_fp8 in blocks has block_wise_fp8's tensors, with the same meaning.
    *(
        (record, "bfloat16")
        for record in FORMATS
        if record.group_size != 128 or "fp8" not in str(record)
    ),
    (FORMATS[-1], "bfloat16"),
    (FORMATS[0], "float16"),
    (FORMATS[1], "float32"),
]
X = {dtype: tokens(3, 256, dtype=dtype) for _, dtype in KINDS}


def make(record, dtype="bfloat16", **options):
    layer = make_layer(dtype=dtype, **SIZES | options)
    return layer.quantize(**record.keywords) if record.is_quantized else layer


def blank(record, dtype="bfloat16"):
    return FusedMoE(256, 128, 8, 2, shared_intermediate_size=128, dtype=dtype, **record.keywords)


def bits_of(layer):
    return tuple(parameters_of(layer).values())


def parent_of(layer):
    return paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.Sequential(layer))


def direct(source, folder):
    return lambda layer: layer.set_state_dict(source.state_dict())


def through_a_parent_from_a_file(source, folder):
    paddle.save(parent_of(source).state_dict(), str(folder / "state"))
    state = paddle.load(str(folder / "state"), return_numpy=True)
    return lambda layer: parent_of(layer).set_dict(state)


def distributed(source, folder):
    dist.save_state_dict(parent_of(source).state_dict(), str(folder))
    return lambda layer: dist.load_state_dict(parent_of(layer).state_dict(), str(folder))


loads_on_a_cpu = needs_paddle(2, "paddle.distributed.load_state_dict needs a GPU")


@pytest.mark.parametrize(
    "way", [direct, through_a_parent_from_a_file, pytest.param(distributed, marks=loads_on_a_cpu)]
)
def test_all_pairs_of_formats(way, tmp_path_factory):
    layers = {kind: blank(*kind) for kind in KINDS}
    for saved_kind in KINDS:
        source, x = make(*saved_kind), X[saved_kind[1]]
        load = way(source, tmp_path_factory.mktemp("state"))
        for kind, layer in layers.items():
            if kind != saved_kind:
                before = bits_of(layer)
                with pytest.raises(ValueError, match=r"proj_weight.*make the layer with"):
                    load(layer)
                assert_same_bits(bits_of(layer), before)
        load(layer := blank(*saved_kind))
        assert_same_bits((*bits_of(layer), array(layer(x))), (*bits_of(source), array(source(x))))


@pytest.mark.skipif(not hasattr(FusedMoE, "sharded_state_dict"), reason="needs Paddle 3.2")
def test_a_sharded_state_dict(tmp_path):
    source, layer = make(FORMATS[-1]), blank(FORMATS[-1])
    dist.save_state_dict(source.sharded_state_dict(), str(tmp_path))
    with pytest.raises(ValueError, match="that were saved"):
        dist.load_state_dict(blank(FORMATS[1]).sharded_state_dict(), str(tmp_path))
    dist.load_state_dict(layer.sharded_state_dict(), str(tmp_path))
    assert_same_bits(bits_of(layer), bits_of(source))


def test_assigning_the_parameters_of_another_format():
    layers = {kind: make(*kind) for kind in KINDS}
    for saved_kind, kind in itertools.permutations(KINDS, 2):
        source, layer, x = layers[saved_kind], blank(*kind), X[saved_kind[1]]
        try:
            for name, weight in source.named_parameters():
                setattr(layer, name, weight)
            output = layer(x)
        except (TypeError, ValueError):
            continue
        assert saved_kind[0] is kind[0]  # a layer takes on the dtype of its parameters
        assert_same_bits(array(output), array(source(x)))


def test_a_refused_load_changes_no_sibling():
    model, other = parent_of(blank(FORMATS[1])), parent_of(blank(FORMATS[0]))
    before = bits_of(model)
    with pytest.raises(ValueError, match="quant_method"):
        model.set_state_dict(other.state_dict())
    assert_same_bits(bits_of(model), before)


@pytest.mark.parametrize(
    "option",
    [
        {"with_bias": True},
        {"use_correction_bias": True},
        {"shared_expert_gate": True},
        {"shared_intermediate_size": 0},
        {"shared_intermediate_size": 64},
        {"width": 64},
        {"activation": "relu2"},
    ],
    ids=str,
)
def test_the_state_of_a_layer_with_other_parts(option):
    for layer, other in itertools.permutations([make(FORMATS[0]), make(FORMATS[0], **option)]):
        with pytest.raises(ValueError, match="that were saved"):
            parent_of(layer).set_state_dict(parent_of(other).state_dict())


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_part_of_a_layer_can_be_loaded_but_not_a_matrix_without_its_scale():
    source, layer = make(FORMATS[1]), blank(FORMATS[1])
    state = source.state_dict()
    with pytest.raises(ValueError, match="this layer has down_proj_weight_scale"):
        layer.set_state_dict({"down_proj_weight": state["down_proj_weight"]})
    layer.set_state_dict({"gate_weight": state.pop("gate_weight")})
    assert layer.set_state_dict(state | {"other": X["float32"]}) == (["gate_weight"], ["other"])
    assert_same_bits(bits_of(layer), bits_of(source))


def test_a_load_by_the_parameters_own_names():
    layer, other = blank(FORMATS[1]), make(FORMATS[2])
    state = {weight.name: getattr(other, name) for name, weight in layer.named_parameters()}
    with pytest.raises(ValueError, match="weight_scale"):
        parent_of(layer).set_state_dict(state, use_structured_name=False)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "words"),
    [
        ("down_proj_weight_scale", [8, 128], "bfloat16", "no place for"),
        ("shared_down_proj_weight", [1, 128, 128], "bfloat16", "no place for"),
        ("shared_gate_weight", [128, 1], "float32", "no place for"),
        ("gate_weight", [128, 4], "float32", r"must be float32 \[128, 8\]"),
        ("gate_correction_bias", [8], "float16", "must be float32"),
    ],
)
def test_an_assigned_parameter_must_have_a_place(name, shape, dtype, words):
    layer = make_layer()
    for assign in (layer.__setattr__, layer.add_parameter):
        with pytest.raises(ValueError, match=words):
            assign(name, paddle.create_parameter(shape, dtype, default_initializer=Constant()))
    assert_layer_is_right(layer, tokens(3, 128))


def test_a_format_or_a_needed_parameter_cannot_be_taken_away():
    layer = make(FORMATS[1], shared_expert_gate=True)
    with pytest.raises(AttributeError):
        layer.quant_method = "weight_only_int4"
    for name in ("shared_gate_weight", "down_proj_weight_scale"):
        with pytest.raises(TypeError, match=f"{name} must be a Paddle tensor"):
            setattr(layer, name, None)


def test_an_option_cannot_be_changed_to_contradict_the_parameters():
    layer = make(FORMATS[0], shared_expert_gate=True)
    for name, value in [("shared_expert_gate", False), ("num_experts", 4), ("activation", "relu2")]:
        with pytest.raises(ValueError, match="weight"):
            setattr(layer, name, value)
    layer.top_k, layer.activation = 3, "geglu"
    assert_layer_is_right(layer, X["bfloat16"])


@pytest.mark.parametrize("suffixes", [("", "_scale"), ("_scale", "")])
def test_a_quantised_matrix_is_assigned_with_its_scales(suffixes, tmp_path):
    source, layer, x = make(FORMATS[1]), blank(FORMATS[1]), X["bfloat16"]
    first, second = (f"down_proj_weight{suffix}" for suffix in suffixes)
    setattr(layer, first, getattr(source, first))
    for use in (lambda: layer(x), layer.shard, lambda: layer.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=f"assign {second} too"):
            use()
    setattr(layer, second, getattr(source, second))
    assert_layer_is_right(layer, x)
    setattr(layer, first, getattr(blank(FORMATS[1]), first))
    layer.set_state_dict(source.state_dict())
    assert_same_bits(array(layer(x)), array(source(x)))


def test_scales_that_would_underflow_in_a_cast():
    layer = make_layer()
    layer.down_proj_weight.set_value(
        tensor((array(layer.down_proj_weight) * 3e-5).astype("bfloat16"))
    )
    quantized = layer.quantize("weight_only_int8")
    with pytest.raises(ValueError, match=r"down_proj_weight_scale.*float16"):
        paddle.nn.Sequential(quantized).to(dtype="float16")
    assert_layer_is_right(quantized, tokens(3, 128))
    ordinary = make_layer().quantize("weight_only_int8").to(dtype="float16")
    assert_layer_is_right(ordinary, tokens(3, 128, dtype="float16"))
