"""What users stored with an earlier release opens whole, and computes what it did then."""

import copy
import pickle
import re

import numpy as np
import paddle
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.layers import parameters_of
from support.stored import StoredItem, unpack

LAYERS = [
    *("bfloat16", "float16", "float32", "int8_float16", "fp8", "fp8_plain"),
    *(f"int{bits}_{group}" for bits in (8, 4) for group in ("channel", 64, 128)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture(params=LAYERS)
def item(request, folder):
    return StoredItem(folder / request.param)


@pytest.mark.parametrize("return_numpy", [False, True])
def test_a_state_dict(item, return_numpy):
    model = paddle.nn.Sequential(item.random_layer())
    state = item.state_dict(return_numpy=return_numpy)
    assert model.set_state_dict({f"0.{name}": value for name, value in state.items()}) == ([], [])
    item.assert_same_output(model)


def test_a_pickle(item):
    layer, restored = item.unpickled(), item.random_layer()
    assert restored.set_state_dict(item.state_dict()) == ([], [])
    assert (layer.config, layer.quant_method) == (restored.config, restored.quant_method)
    expected = parameters_of(restored)
    for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        held = parameters_of(other)
        assert held.keys() == expected.keys()
        assert_same_bits(tuple(held[name] for name in expected), tuple(expected.values()))
        item.assert_same_output(other)
    assert layer.to(dtype="float16").gate_weight.dtype == paddle.float32


def test_an_exported_layer(item):
    item.assert_same_output(item.graph())


def test_an_exported_graph_of_the_other_ops(folder):
    item = StoredItem(folder / "other_ops")
    outputs = item.graph()(*map(paddle.to_tensor, item.case["inputs"]))
    for output, expected in zip(outputs, item.case["outputs"], strict=True):
        check = assert_rows_close if expected.dtype == np.float32 else assert_same_bits
        check(output.numpy(), expected)


def test_the_graphs_use_all_ten_ops(folder):
    graphs = "".join(file.read_text() for file in folder.glob("*.graph.json"))
    assert len(set(re.findall(r"\.fastdeploy_moe_(moe_\w+|noaux_tc)\b", graphs))) == 10
