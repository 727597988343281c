"""Simulated ranks replay their work between the collectives, which NumPy makes. Needs no Paddle.

On a GPU each step replays from a CUDA graph. On the CPU it runs again on the same buffers.
"""

import contextlib
import dataclasses

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.problems import BF16, FP16, FP32, Problem, ints

import fastdeploy_moe as moe
from fastdeploy_moe import reference
from fastdeploy_moe.config import SHARED, LayerConfig, expert_weights
from fastdeploy_moe.distributed import Shard
from fastdeploy_moe.distributed.itinerary import Destinations
from fastdeploy_moe.distributed.tensors import Tensors
from fastdeploy_moe.distributed.work import ExchangedWork, SummedWork
from fastdeploy_moe.ops import router_logits

RANKS, SIGNATURE = 4, 12345
PROBLEM = Problem(5, 256, 256, experts=8, top_k=3, shared_width=256)
REPLICAS = [[0, 1, 2, 3], 0, [1, 3], 1, 2, [0, 2, 3], 3, 2]


class LocalLayer:
    """What a sharded layer holds as `local`, on the tensors of any framework."""

    batch_invariant = False

    def __init__(self, backend, arguments, shard):
        if backend.on_gpu and arguments["x"].dtype == FP32:
            pytest.skip("the GPU's experts take no float32")
        parameters = {"gate_weight": arguments["gate_weight"]}
        for prefix, experts in (("", arguments["experts"]), (SHARED, arguments["shared"])):
            for name in ("up_gate_proj_weight", "down_proj_weight"):
                part = shard.take(prefix + name, getattr(experts, name))
                parameters[prefix + name] = np.ascontiguousarray(part)
        tensors = backend.tensors(parameters)
        self.gate_weight, self.top_k = tensors["gate_weight"], arguments["top_k"]
        self.experts = expert_weights("", tensors, "none", "swiglu")
        self.shared = expert_weights(SHARED, tensors, "none", "swiglu")
        self.expert_map = backend.tensor(shard.expert_map)

    def route(self, x):
        return moe.moe_route(router_logits(x, self.gate_weight), self.top_k)

    def forward(self, x, ids, weights):
        if ids is not None:
            return self._routed_output(x, ids, weights, self.expert_map, self._shared_output(x))
        options = {"top_k": self.top_k, "shared": self.shared, "expert_map": self.expert_map}
        return moe.moe_block(x, self.gate_weight, self.experts, **options)

    def _shared_output(self, x):
        return moe.moe_shared_expert(x, self.shared)

    def _routed_output(self, x, ids, weights, expert_map, shared):
        options = {"expert_map": expert_map, "shared_output": shared}
        return moe.moe_experts(x, ids, weights, self.experts, **options)


def make_ranks(backend, kind, problem, mode, placement=None):
    """Each rank's work, and the arguments of the whole block."""
    arguments = problem.arguments("moe_block")
    sizes = problem.hidden, problem.width, problem.experts, problem.top_k
    config = LayerConfig(*sizes, shared_intermediate_size=problem.shared_width)
    shards = [Shard.of(config, rank, RANKS, mode, placement) for rank in range(RANKS)]
    tensors = Tensors(backend.framework, backend.tensor)
    works = [kind(tensors, LocalLayer(backend, arguments, shard), shard, RANKS) for shard in shards]
    return works, arguments


def refusing_the_host(backend):
    """Under PyTorch on the CPU, raises where a capture would: at a read or an upload."""
    if backend.framework_name != "torch":
        return contextlib.nullcontext()
    torch = backend.framework

    class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda _: False)  # which would import it

        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
            assert not reads and op is not torch.ops.aten.lift_fresh.default, op
            return op(*arguments, **options or {})

    return Refusing()


class Step:
    """A function of tensors, captured once and then called with arrays."""

    def __init__(self, backend, function):
        self.backend, self.function, self.inputs, self.graph = backend, function, None, None

    def __call__(self, *arrays):
        backend = self.backend
        if self.inputs is None:
            # Other values than those of any replay, so that a graph which kept them would show.
            self.inputs = [backend.tensor(np.zeros_like(array)) for array in arrays]
            self.function(*self.inputs)
            if backend.on_gpu and backend.framework_name == "torch":
                self.graph = backend.framework.cuda.CUDAGraph()
                with backend.framework.cuda.graph(self.graph):
                    self.outputs = self.function(*self.inputs)
        for tensor, array in zip(self.inputs, arrays, strict=True):
            if array.size:
                backend.overwrite(tensor, array)
        if self.graph:
            self.graph.replay()
        else:
            with refusing_the_host(backend):
                self.outputs = self.function(*self.inputs)
        return backend.arrays(self.outputs)


def summing(backend, works):
    """A function from each rank's x to each rank's output."""

    def steps(work):
        def before(x):
            part = work.part(x)
            return work.message(part, work.stamp(x, SIGNATURE)), part

        return Step(backend, before), Step(backend, lambda *tensors: [work.output(*tensors)])

    befores, afters = zip(*map(steps, works), strict=True)

    def call(xs):
        messages, parts = zip(*(step(x) for step, x in zip(befores, xs, strict=True)), strict=True)
        total = np.sum(messages, axis=0)
        return [step(total, part)[0] for step, part in zip(afters, parts, strict=True)]

    return call


def exchanging(backend, works, problem, most, signatures=(SIGNATURE,) * RANKS):
    like = backend.tensor(np.zeros((1, problem.hidden), problem.dtype))

    def steps(work, signature):
        def before(x):
            ids, weights, home = work.start(x)
            return work.message(x, ids, weights, most, signature), home

        return (
            Step(backend, before),
            Step(backend, lambda messages: [work.answers(messages, like, problem.top_k)]),
            Step(backend, lambda *tensors: [work.output(*tensors)]),
        )

    befores, middles, afters = zip(*map(steps, works, signatures), strict=True)

    def call(xs):
        sent, homes = zip(*(step(x) for step, x in zip(befores, xs, strict=True)), strict=True)
        messages = np.concatenate(sent)
        answers = np.array([np.split(step(messages)[0], RANKS) for step in middles])
        return [
            step(messages, np.concatenate(answers[:, rank]), homes[rank])[0]
            for rank, step in enumerate(afters)
        ]

    return call


def new_tokens(problem, count, seed):
    """Their logits are exact, so that the reference chooses the same experts."""
    return problem.but(tokens=max(count, 1), seed=seed).arguments("moe_block")["x"][:count]


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (5, FP32), (300, FP16)], ids=str)
@pytest.mark.parametrize(
    ("mode", "placement"), [("expert", None), ("expert", REPLICAS), ("tensor", None)], ids=str
)
def test_a_sum_replays_on_new_inputs(backend, mode, placement, tokens, dtype):
    problem = PROBLEM.but(dtype=dtype)
    works, arguments = make_ranks(backend, SummedWork, problem, mode, placement)
    call = summing(backend, works)
    for seed in (1, 2):
        x = new_tokens(problem, tokens, seed)
        expected = reference.moe_block(**arguments | {"x": x})
        for output in call([x] * RANKS):
            assert_rows_close(output, expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # the output for no tokens
@pytest.mark.parametrize("placement", [None, REPLICAS], ids=["plain", "replicas"])
@pytest.mark.parametrize(
    ("problem", "counts"),
    [
        (PROBLEM, [1, 1, 1, 1]),
        (PROBLEM.but(dtype=FP32), [8, 3, 1, 5]),
        (PROBLEM.but(dtype=FP16, hidden=45), [1, 1, 1, 1]),
        (PROBLEM.but(hidden=45), [64, 7, 0, 33]),
    ],
    ids=str,
)
def test_an_exchange_replays_on_new_inputs(backend, problem, counts, placement):
    works, arguments = make_ranks(backend, ExchangedWork, problem, "all_to_all", placement)
    call = exchanging(backend, works, problem, max(counts))
    for seed in (10, 20):
        xs = [new_tokens(problem, count, seed + rank) for rank, count in enumerate(counts)]
        for x, output in zip(xs, call(xs), strict=True):
            assert_rows_close(output, reference.moe_block(**arguments | {"x": x}))


def test_a_replay_on_tokens_that_differ_gives_nan(backend):
    works, arguments = make_ranks(backend, SummedWork, PROBLEM, "expert")
    call, x = summing(backend, works), arguments["x"]
    one_bit = x.copy()
    one_bit.view(np.uint16)[2, 77] ^= 1
    for other in (one_bit, -x, x[::-1], x[:, ::-1]):
        assert np.isnan(call([x, x, other.copy(), x])).all()
    assert_rows_close(call([x] * RANKS)[2], reference.moe_block(**arguments))


def test_an_exchange_between_other_layers_gives_nan(backend):
    works, arguments = make_ranks(backend, ExchangedWork, PROBLEM, "all_to_all")
    call = exchanging(backend, works, PROBLEM, 8, signatures=[7, 7, 7, 8])
    assert np.isnan(call([arguments["x"]] * RANKS)).all()


def test_the_stamp_is_exact_on_every_device(backend):
    works, arguments = make_ranks(backend, SummedWork, PROBLEM.but(tokens=300), "expert")
    x, work = arguments["x"], works[1]
    mixed = x.view(np.int16) * backend.to_numpy(work.tensors.multipliers(PROBLEM.hidden))
    checksum = mixed.sum(1, dtype=np.int32).astype(np.int64) @ np.arange(300, 0, -1)
    message = work.message(backend.tensor(x), work.stamp(backend.tensor(x), SIGNATURE))
    stamp = (checksum + SIGNATURE) % (2**24 - 3)
    assert backend.to_numpy(message)[-RANKS:].tolist() == [0, stamp, 0, 0]


def assert_even_turns(ids, served, most_apart):
    """`served` says for each rank which slots it computes."""
    assert_same_bits(served.sum(0), (ids >= 0).astype(int))
    for expert, holders in enumerate(REPLICAS):
        loads = served[:, ids == expert].sum(1)
        assert loads[holders].sum() == loads.sum()
        assert np.ptp(loads[holders]) <= most_apart


def test_replicas_take_turns(backend):
    works, _ = make_ranks(backend, SummedWork, PROBLEM, "expert", REPLICAS)
    ids = ints(np.random.default_rng(0).integers(-1, 8, (200, 3)))
    served = []
    for work in works:
        own = backend.to_numpy(work.own_slots(backend.tensor(ids)))
        served.append((own >= 0) & (backend.to_numpy(work.local.expert_map)[own] >= 0))
    assert_even_turns(ids, np.array(served), 1)


def test_replicas_take_turns_on_the_host():
    first = Shard.of(LayerConfig(8, 8, 8, 3), 0, RANKS, "all_to_all", REPLICAS)
    sources = [Destinations(dataclasses.replace(first, rank=rank)) for rank in range(RANKS)]
    ids = ints(np.random.default_rng(0).integers(-1, 8, (200, 3)))
    assert_even_turns(ids, sources[1].of(ids, False) == np.arange(RANKS)[:, None, None], 1)
    assert [source.of(ints([[0]]), False).item() for source in sources] == [0, 1, 2, 3]
