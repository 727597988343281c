"""What is particular to PyTorch's tensors."""

import pytest
import torch
from support.problems import Problem

import fastdeploy_moe as moe
from fastdeploy_moe._bindings import dlpack

pytestmark = pytest.mark.backends("dlpack-cpu", "dlpack-cuda")


@pytest.fixture
def tensors(backend):
    return backend.tensors(Problem().arguments("moe_experts"))


def test_an_eager_call_bypasses_the_dispatcher(tensors):
    with torch.autograd.profiler.profile() as profile:
        moe.moe_experts(**tensors)
    assert [event.name for event in profile.function_events if "::" in event.name] == []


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


@pytest.mark.backends("dlpack-cpu")
def test_the_entry_that_cupy_uses_gives_the_same_bits(backend):
    """CuPy needs a GPU. This gives that entry the DLPack capsules of PyTorch's tensors."""
    x, gate, made = torch.randn(5, 16), torch.randn(8, 16).T, []

    def allocate(shape, dtype):
        made.append(torch.empty(shape, dtype=getattr(torch, dtype)))
        return made[-1].data_ptr()

    kernels = dlpack.module()
    entry = kernels.OPS["moe_router_logits"][0]
    assert kernels.run(entry, (x, gate, None), lambda t, _: torch.to_dlpack(t), allocate, 0) == 1
    assert torch.equal(made[0], moe.ops.router_logits(x, gate))
    torch.testing.assert_close(made[0], x @ gate)
