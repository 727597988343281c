"""Graphs, streams and workspace on a GPU."""

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.problems import FP16, OPS, QUANTIZED_FORMATS, Problem

import fastdeploy_moe
from fastdeploy_moe import reference

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.backends("dlpack-cuda")


def capture(function):
    """Capture fails if the function waits for the GPU or leaves the current stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()
    return graph, outputs


def assert_replays_on_new_inputs(backend, op, problem):
    tensors = backend.tensors(problem.arguments(op))
    backend.launch(op, tensors)
    graph, outputs = capture(lambda: backend.launch(op, tensors))
    # A buffer that the op kept between calls would move now.
    backend.launch(op, backend.tensors(problem.but(tokens=4096).arguments(op)))
    for seed in (1, 2):
        arguments = problem.but(seed=seed).arguments(op)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                backend.overwrite(tensors[name], value)
        graph.replay()
        assert_same_bits(backend.arrays(outputs), backend.call(op, arguments))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("tokens", [2, 700])
def test_a_graph_replays_on_new_inputs(backend, op, tokens):
    assert_replays_on_new_inputs(backend, op, Problem(tokens, 128, experts=16, top_k=4))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(40, 45, 19, biases=True),
        Problem(2, 128, quant_method="weight_only_int4"),
        Problem(700, 128, 128, quant_method="block_wise_fp8"),
    ],
    ids=str,
)
def test_a_graph_replays_on_every_path(matrix_backend, problem):
    assert_replays_on_new_inputs(matrix_backend, "moe_experts", problem)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 512, 128, experts=8, top_k=4),
        # These two convert their input while the sort runs.
        Problem(900, 515, 128, experts=8, top_k=4),
        Problem(900, 1024, 512, experts=8, top_k=4, quant_method="block_wise_fp8"),
    ],
    ids=str,
)
def test_48_layers_replay_from_one_graph(matrix_backend, problem):
    layers = [
        matrix_backend.tensors(problem.but(seed=seed).arguments("moe_experts")) for seed in range(3)
    ]
    logits = torch.randn(48, problem.tokens, 8, device="cuda")
    start = layers[0]["x"]

    def stack(after_each_op=lambda: None):
        # No other kernel runs between the ops, so each must itself wait for the one before.
        x = start
        for index in range(48):
            layer = layers[index % 3]
            ids, weights = fastdeploy_moe.moe_route(logits[index], 4, routed_scaling_factor=0.05)
            after_each_op()
            given = {"x": x, "topk_idx": ids, "topk_weight": weights, "shared_output": x}
            x = fastdeploy_moe.moe_experts(**layer | given)
            after_each_op()
        return (x,)

    expected = matrix_backend.arrays(stack(torch.cuda.synchronize))
    assert np.isfinite(expected[0].astype(np.float32)).all()
    assert_same_bits(matrix_backend.arrays(stack()), expected)
    graph, outputs = capture(stack)
    for _ in range(5):
        outputs[0].zero_()
        graph.replay()
        assert_same_bits(matrix_backend.arrays(outputs), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("quant_method", ["none", "weight_only_int4"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_48_blocks_replay_from_one_graph(matrix_backend, tokens, quant_method, batch_invariant):
    problem = Problem(tokens, 512, 128, 16, 4, quant_method=quant_method, shared_width=192)
    blocks = [
        matrix_backend.tensors(problem.but(seed=seed).arguments("moe_block")) for seed in range(3)
    ]
    start = blocks[0]["x"]

    def stack(after_each_op=lambda: None):
        # A block squares the size of its input, so every third starts afresh from a small part.
        x, outputs = start, []
        for index in range(48):
            x = start + x.clamp(-1, 1) / 8 if index % 3 == 0 else x
            given = {"x": x, "batch_invariant": batch_invariant}
            x = fastdeploy_moe.moe_block(**blocks[index % 3] | given)
            outputs.append(x)
            after_each_op()
        return (torch.stack(outputs),)

    expected = matrix_backend.arrays(stack(torch.cuda.synchronize))
    assert np.isfinite(expected[0].astype(np.float32)).all() and expected[0].any(axis=-1).all()
    graph, outputs = capture(stack)
    for _ in range(3):
        outputs[0].zero_()
        graph.replay()
        assert_same_bits(matrix_backend.arrays(outputs), expected)


def test_two_streams_give_the_bits_of_serial_calls(matrix_backend):
    backend = matrix_backend
    problems = [Problem(tokens, 512, 256, experts=16, top_k=4) for tokens in (1, 8, 3000)]
    calls = [
        (op, backend.tensors(problem.arguments(op))) for op in OPS[:-1] for problem in problems
    ]
    serial = [backend.arrays(backend.launch(*call)) for call in calls]
    results = []
    for seed in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            # Holds the stream back until both are full, so that their kernels overlap.
            torch.cuda._sleep(60_000_000)
            for index in np.random.default_rng(seed).permutation(3 * len(calls)) % len(calls):
                results.append((index, backend.launch(*calls[index])))
    torch.cuda.synchronize()
    for index, outputs in results:
        assert_same_bits(backend.arrays(outputs), serial[index])


def test_weights_written_just_before_the_call_are_seen(matrix_backend):
    """A kernel that starts early to prefetch weights must not read them before they are final."""
    arguments = Problem(1, 1024, 512, experts=4, top_k=4).arguments("moe_experts")
    expected = matrix_backend.call("moe_experts", arguments)
    final, tensors = matrix_backend.tensors(arguments), matrix_backend.tensors(arguments)
    for name in ("up_gate_proj_weight", "down_proj_weight", "x"):
        tensors[name].zero_()
        torch.cuda._sleep(2_000_000)
        torch.mul(final[name], 1, out=tensors[name])
        outputs = matrix_backend.launch("moe_experts", tensors)
        assert_same_bits(matrix_backend.arrays(outputs), expected)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 2048, 768, experts=8, top_k=8),
        Problem(64, 1024, 512, experts=32, top_k=8),
        Problem(20480, 512, 256, experts=16, top_k=8),
        Problem(20480, 515, 129, experts=16, top_k=4),
        Problem(2000, 8, 8, experts=4096, top_k=64),
        *(
            Problem(20480, 512, 256, experts=16, top_k=4, quant_method=method, group_size=group)
            for method, group in QUANTIZED_FORMATS[::3]
        ),
        *(
            Problem(tokens, 1024, width, experts=16, top_k=top_k, quant_method="block_wise_fp8")
            for tokens, width, top_k in [(40960, 448, 8), (80000, 256, 16), (40960, 512, 1)]
        ),
    ],
    ids=str,
)
def test_workspace_is_bounded_and_given_back(matrix_backend, problem):
    tensors = matrix_backend.tensors(problem.arguments("moe_experts"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outputs = matrix_backend.launch("moe_experts", tensors)
    workspace = torch.cuda.max_memory_allocated() - before - outputs[0].nbytes
    rows = problem.tokens * problem.top_k
    assert workspace <= 2 * rows * (problem.hidden + problem.width) + 2**24
    del outputs
    assert torch.cuda.memory_allocated() <= before


def test_cupy_arrays(backend):
    cupy = pytest.importorskip("cupy")
    arguments = Problem(dtype=FP16, biases=True).arguments("fused_expert_moe")
    with cupy.cuda.Stream(non_blocking=True):
        arrays = {
            name: cupy.asarray(value) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
        }
        output = fastdeploy_moe.fused_expert_moe(**arrays)
        assert isinstance(output, cupy.ndarray)
        assert_rows_close(output.get(), reference.fused_expert_moe(**arguments))
