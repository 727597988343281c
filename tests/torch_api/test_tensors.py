"""What is particular to PyTorch's tensors."""

import pytest
import torch
from support.problems import Problem

import fastdeploy_moe as moe

pytestmark = pytest.mark.backends("dlpack-cpu", "dlpack-cuda")


@pytest.fixture
def tensors(backend):
    return backend.tensors(Problem().arguments("moe_experts"))


def test_an_eager_call_bypasses_the_dispatcher(tensors):
    with torch.autograd.profiler.profile() as profile:
        moe.moe_experts(**tensors)
    assert [event.name for event in profile.function_events] == []


def test_outputs_are_ordinary_tensors(tensors):
    output = moe.moe_experts(**tensors)
    assert output.untyped_storage().resizable() and not output.is_inference()
    with torch.inference_mode():
        again = moe.moe_experts(**tensors)
    assert again.is_inference() and torch.equal(again, output)


def test_a_lazily_negated_input_is_negated(tensors):
    lazy = torch._neg_view(-tensors["x"])
    assert torch.equal(moe.moe_experts(**tensors | {"x": lazy}), moe.moe_experts(**tensors))


def test_tensors_without_data(tensors):
    meta = {name: v.to("meta") if torch.is_tensor(v) else v for name, v in tensors.items()}
    output, x = moe.moe_experts(**meta), meta["x"]
    assert (output.shape, output.dtype, output.device) == (x.shape, x.dtype, x.device)
    with pytest.raises(ValueError, match="down_proj_weight must be on"):
        moe.moe_experts(**tensors | {"down_proj_weight": meta["down_proj_weight"]})
