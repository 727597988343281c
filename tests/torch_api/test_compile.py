"""The ops under torch.compile and the other tracers give the bits of an eager call."""

import subprocess
import sys

import pytest
import torch
from support.problems import OPS, Problem
from torch.fx.experimental.proxy_tensor import make_fx

import fastdeploy_moe as moe

pytestmark = pytest.mark.backends("dlpack-cpu", "dlpack-cuda")


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


class Counter:
    """A back end for torch.compile that runs each graph as it is."""

    graphs = 0

    def __call__(self, graph, _):
        self.graphs += 1
        return graph


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_one_graph_serves_every_batch_size(backend, op):
    def function(tensors):
        outputs = getattr(moe, op)(**tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # A graph that returns sizes works them out from its own idea of the shapes.
        return outputs, [output.new_zeros(output.shape) for output in outputs]

    counter = Counter()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (13, 29):
        tensors = backend.tensors(Problem(tokens, biases=True).arguments(op))
        assert_equal(compiled(tensors), function(tensors))
    assert counter.graphs == 1


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        shapes = {"gate": (8, 64), "up_gate": (8, 64, 64), "down": (8, 64, 32)}
        for name, shape in shapes.items():
            weight = torch.randn(shape, dtype=torch.bfloat16, device=device) / 8
            setattr(self, name, torch.nn.Parameter(weight))
        self.activation = moe.Activation("swiglu_limit", limit=1.0)

    def forward(self, x):
        experts = moe.ExpertWeights(self.up_gate.mT, self.down.mT, activation=self.activation)
        return moe.moe_block(x * 2, self.gate.T, experts, top_k=2) + x


def tokens(device, *shape):
    return torch.randn(*shape, 64, dtype=torch.bfloat16, device=device)


@torch.no_grad()
def test_inductor_passes_transposed_weights_as_they_lie(device):
    block, x = Block(device), tokens(device, 2, 5)
    experts = moe.ExpertWeights(block.up_gate.mT, block.down.mT)

    def function(x):
        return moe.moe_block(x, block.gate.T, experts, top_k=2)

    assert_equal(torch.compile(function, fullgraph=True)(x), function(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_only_backward_raises_where_weights_want_gradients(device, compiled):
    block, x = Block(device), tokens(device, 5)
    with torch.no_grad():
        expected = block(x)
    actual = (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(x)
    assert_equal(actual, expected)
    with pytest.raises(NotImplementedError, match="inference only"):
        actual.sum().backward()


@torch.no_grad()
def test_export_and_make_fx_record_the_op(device):
    block, x, other = Block(device), tokens(device, 2, 5), tokens(device, 3, 7)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(block, (x,), dynamic_shapes=[free]).module()
    for graph in (exported, make_fx(block)(x)):
        assert_equal(graph(other), block(other))


def test_a_mistake_is_named_when_the_graph_is_built(device):
    with pytest.raises(Exception, match="top_k must choose 1 to"):
        torch.compile(moe.moe_route, fullgraph=True)(torch.zeros(3, 4, device=device), 5)


def test_the_first_call_of_a_process_may_be_compiled(device):
    program = f"""
import torch, fastdeploy_moe as moe
torch._dynamo.config.error_on_recompile = True
route = torch.compile(lambda x: moe.moe_route(x, 2), fullgraph=True, backend="eager")
x = torch.arange(8.0, device="{device}")[None]
print(route(x)[0].tolist(), moe.moe_route(x, 2)[0].tolist(), route(x)[0].tolist())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == "[[7, 6]] [[7, 6]] [[7, 6]]\n", process.stderr
