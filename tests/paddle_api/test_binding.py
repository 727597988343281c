"""The Paddle binding's own part: strides, autograd, the profiler, devices and streams."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from support.backends import BACKENDS
from support.checks import assert_rows_close, assert_same_bits
from support.layers import PADDLE, array, assert_layer_is_right, make_layer, run_python, tokens
from support.problems import OPS, Problem

import fastdeploy_moe
from fastdeploy_moe import reference

WEIGHTS = ("up_gate_proj_weight", "down_proj_weight")


def profile(function, tmp_path):
    """The names of our ops in the profile of a call."""
    with paddle.profiler.Profiler(
        targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None
    ) as profiler:
        function()
    profiler.export(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    names = [event["name"].partition("[")[0] for event in events if "name" in event]
    return [name.partition("fastdeploy_moe_")[2] for name in names if "fastdeploy_moe_" in name]


def test_each_op_shows_in_the_profiler(tmp_path):
    ops = (*OPS, "moe_block")
    calls = {op: PADDLE.tensors(Problem().arguments(op)) for op in ops}
    names = profile(lambda: [PADDLE.launch(op, calls[op]) for op in ops], tmp_path)
    assert tuple(name.removesuffix("_v2") for name in names) == ops


def test_a_graphs_ops_show_in_the_profiler(tmp_path):
    static, x = paddle.jit.to_static(make_layer(), full_graph=True), tokens(3, 128)
    with paddle.no_grad():
        static(x)
        assert profile(lambda: static(x), tmp_path) == ["moe_block"]


@pytest.mark.parametrize("top_k", [9, np.int32(9)], ids=["exact", "converted"])
def test_an_op_that_fails_runs_once(top_k, tmp_path):
    def fail():
        with pytest.raises(ValueError, match=r"^top_k must"):
            fastdeploy_moe.moe_route(paddle.zeros([2, 4]), top_k)

    assert profile(fail, tmp_path) == ["moe_route_v2"]


@pytest.mark.parametrize("trained", [None, "x", *WEIGHTS])
def test_weights_are_never_copied(trained):
    """A copy would have been contiguous, and so accepted."""
    arguments = Problem(layout="transposed").arguments("moe_experts")
    tensors = PADDLE.tensors(arguments)
    if trained:
        tensors[trained].stop_gradient = False
    output = fastdeploy_moe.moe_experts(**tensors)
    assert_rows_close(array(output), reference.moe_experts(**arguments))
    assert output.stop_gradient == (trained is None)
    assert not any(tensors[name].is_contiguous() for name in WEIGHTS)
    every_other = PADDLE.tensor(arguments["down_proj_weight"].repeat(2, axis=2))[:, :, ::2]
    with pytest.raises(ValueError, match=r"^down_proj_weight must be contiguous"):
        fastdeploy_moe.moe_experts(**tensors | {"down_proj_weight": every_other})


def test_a_graph_that_would_copy_weights_says_so():
    arguments = Problem(layout="transposed").arguments("moe_shared_expert")
    x, *weights = list(PADDLE.tensors(arguments).values())[:3]

    def graph(x):
        return fastdeploy_moe.moe_shared_expert(x, *weights)

    with pytest.warns(UserWarning, match="will copy .*_proj_weight .* layout='nk'"):
        output = paddle.jit.to_static(graph, full_graph=True)(x)
    assert_rows_close(array(output), reference.moe_shared_expert(**arguments))


def test_backward_raises_each_time_and_through_several_layers():
    layer, x = make_layer(), tokens(3, 128)
    for model in (layer, layer, paddle.nn.Sequential(layer, layer)):
        with pytest.raises(NotImplementedError, match="inference only"):
            model(x).astype("float32").sum().backward()
    x.stop_gradient = False
    with pytest.raises(NotImplementedError, match="inference only"):
        paddle.grad(layer(x).astype("float32").sum() + x.astype("float32").sum(), x)


def test_an_uninitialised_parameter_is_named():
    with paddle.LazyGuard():
        gate = paddle.nn.Linear(8, 4).weight
    with pytest.raises(ValueError, match=r"^gating_output must hold data"):
        fastdeploy_moe.moe_route(gate, 2)


def test_the_last_kernel_choice_is_the_calling_threads(monkeypatch, paddle_device):
    layer, x = make_layer(), tokens(3, 128)
    backend = BACKENDS[f"paddle-{paddle_device}"]
    for path in backend.available_paths:
        monkeypatch.setenv(backend.path_variable, path)
        layer(x)
        assert path in fastdeploy_moe.last_kernel_choice()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fastdeploy_moe.last_kernel_choice).result() == ""


def test_predictors_in_threads_keep_their_own_streams(tmp_path):
    layer, path, start = make_layer(), str(tmp_path / "moe"), threading.Barrier(2)
    model = paddle.nn.Sequential(*[layer] * 4)
    paddle.jit.save(model, path, input_spec=[paddle.static.InputSpec([-1, 128], "bfloat16")])
    inputs = [tokens(count, 128) for count in (300, 7)]
    expected = [array(model(x)) for x in inputs]
    streams = [paddle.device.cuda.Stream() if PADDLE.on_gpu else None for _ in inputs]

    def predictor_on(stream):
        config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
        if stream is not None:
            config.enable_use_gpu(100, 0)
            config.set_exec_stream(stream)
        return paddle.inference.create_predictor(config)

    def serve(predictor, stream, x, right):
        start.wait()
        for _ in range(20):
            (output,) = predictor.run([x])
            if stream is not None:
                stream.synchronize()
            assert_same_bits(array(output), right)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serve, [*map(predictor_on, streams)], streams, inputs, expected))


def test_a_layer_on_a_gpu_that_is_not_current():
    if not PADDLE.on_gpu or paddle.device.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, x = make_layer().to("gpu:1"), tokens(3, 256).to("gpu:1")[:, ::2]
    with ThreadPoolExecutor(1) as pool:
        for output in (layer(x), pool.submit(layer, x).result()):
            assert output.place.gpu_device_id() == 1
            assert_layer_is_right(layer, x, output)


# Our import comes after the change, as it would with a release that had made it.
OTHER_RELEASE = """
import paddle
from paddle.jit.dy2static.pir_partial_program import RunnableProgram as Program
{change}
before = dict(vars(Program))
import fastdeploy_moe
assert vars(Program) == before
print(fastdeploy_moe.moe_route(paddle.to_tensor([[0.0, 2.0, 1.0]]), 2)[0].tolist())
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "change",
    [
        "del Program._get_program_all_values",
        "Program._get_program_all_values = staticmethod(lambda program: [])",
    ],
    ids=["renamed", "rewritten"],
)
def test_a_release_without_the_cycle_is_left_alone(change, tmp_path):
    program = OTHER_RELEASE.format(change=change)
    process = run_python("-W", "error:fastdeploy_moe", "-c", program, cwd=tmp_path)
    assert process.stdout.splitlines()[-1:] == ["[[1, 2]]"], process.stderr
