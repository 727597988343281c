"""On the CPU, from_pretrained keeps bfloat16 matrices as [E,N,K], and nothing stored shows it."""

import copy
import functools
import pickle

import paddle
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.layers import array, tokens
from support.models import save_model

from fastdeploy_moe import FusedMoE, last_kernel_choice
from fastdeploy_moe.checkpoints import Block
from fastdeploy_moe.config import MATRICES


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, "qwen2_moe")
    return folder


@pytest.fixture
def layer(model_folder):
    device = paddle.get_device()
    paddle.set_device("cpu")
    yield FusedMoE.from_pretrained(model_folder, 1)
    paddle.set_device(device)


def layouts(layer):
    return {"kn" if getattr(layer, name).is_contiguous() else "nk" for name in MATRICES}


def test_the_values_are_those_of_the_other_layout(layer, model_folder):
    x = tokens(5, layer.hidden_size)
    first = array(layer(x))
    assert layouts(layer) == {"nk"} and "[K,N]" not in last_kernel_choice()
    for _ in range(2):
        for name, expected in Block(model_folder, 1).read("bfloat16").items():
            assert_same_bits(array(getattr(layer, name)), expected)
        layer.make_contiguous()
    assert layouts(layer) == {"kn"}
    assert_rows_close(array(layer(x)), first, 0.01)
    assert layouts(FusedMoE.from_pretrained(model_folder, 1, dtype="float16")) == {"kn"}


def through_a_state_dict(layer, _):
    state = paddle.nn.Sequential(layer).state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values())  # as safetensors requires
    other = paddle.nn.Sequential(FusedMoE(**vars(layer.config)))
    other.set_state_dict(state)
    return other


def through_a_folder(layer, folder):
    layer.save_pretrained(folder)
    return FusedMoE.from_pretrained(folder)


def through_an_export(layer, folder):
    spec = paddle.static.InputSpec([-1, layer.hidden_size], "bfloat16")
    paddle.jit.save(layer, str(folder / "graph"), [spec])
    return paddle.jit.load(str(folder / "graph"))


def through_a_trace(layer, _, full_graph):
    def forward(x):
        return layer(x)

    return paddle.jit.to_static(forward, full_graph=full_graph)


STORES = {
    "state": through_a_state_dict,
    "folder": through_a_folder,
    "export": through_an_export,
    "pickle": lambda layer, _: pickle.loads(pickle.dumps(layer)),
    "deepcopy": lambda layer, _: copy.deepcopy(layer),
    "ast": functools.partial(through_a_trace, full_graph=True),
    "sot": functools.partial(through_a_trace, full_graph=False),
}


@pytest.mark.parametrize("store", STORES)
def test_what_is_stored_or_traced_is_contiguous(layer, store, tmp_path):
    x = tokens(5, layer.hidden_size)
    with paddle.no_grad():
        first = array(layer(x))
        output = array(STORES[store](layer, tmp_path)(x))
        assert layouts(layer) == {"kn"}
        assert_same_bits(output, array(layer(x)))
    assert_rows_close(output, first, 0.01)


def test_a_state_dict_loads_into_the_views(layer):
    other = FusedMoE(**vars(layer.config))
    layer.set_state_dict(other.state_dict())
    x = tokens(5, layer.hidden_size)
    assert_rows_close(array(layer(x)), array(other(x)), 0.01)


def test_quantising_leaves_the_layout(layer):
    quantized = layer.quantize("weight_only_fp8")
    assert layouts(layer) == {"nk"}
    layer.state_dict()
    assert layouts(layer) == {"kn"}
    x = tokens(5, layer.hidden_size)
    assert_same_bits(array(quantized(x)), array(layer.quantize("weight_only_fp8")(x)))


def test_a_view_that_the_user_assigned_stays_the_user_s_memory(layer):
    experts, width, hidden = layer.down_proj_weight.shape
    own = paddle.ones([experts, hidden, width], "bfloat16")
    layer.down_proj_weight = own.transpose([0, 2, 1])
    layer.make_contiguous()
    assert layer.down_proj_weight.data_ptr() == own.data_ptr()
