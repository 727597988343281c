import copy
import inspect
import pickle

import numpy as np
import paddle
import pytest
from paddle.jit.sot.utils import strict_mode_guard
from paddle.static import InputSpec
from support.backends import as_tuple
from support.checks import assert_same_bits
from support.layers import (
    EVERY_OPTION,
    PADDLE,
    array,
    assert_layer_is_right,
    make_layer,
    run_python,
    tensor,
    tokens,
)
from support.problems import FP32, OPS, Problem

import fastdeploy_moe

MODES = pytest.mark.parametrize("full_graph", [False, True], ids=["sot", "full_graph"])


@MODES
@pytest.mark.parametrize("method", ["none", "weight_only_int4", "nvfp4", "block_wise_fp8"])
def test_to_static(method, full_graph):
    layer = make_layer(**EVERY_OPTION)
    layer = layer if method == "none" else layer.quantize(method)
    static = paddle.jit.to_static(copy.deepcopy(layer), full_graph=full_graph)
    for shape in [(3, 128), (5, 128), (2, 4, 128)]:
        x = tokens(*shape)
        with strict_mode_guard(True):  # or SOT would silently run what it cannot trace
            assert_layer_is_right(layer, x, static(x))
    assert_layer_is_right(layer, x, static(x, *layer.route(x)))


@MODES
def test_an_option_that_changes_between_calls(full_graph):
    def weights(logits, top_k):
        return fastdeploy_moe.moe_route(logits, top_k)[1] * 2

    static, logits = paddle.jit.to_static(weights, full_graph=full_graph), paddle.randn([3, 8])
    for top_k in (2, 3, 4, 1):
        assert_same_bits(array(static(logits, top_k)), array(weights(logits, top_k)))
    with pytest.raises(ValueError, match="top_k"):
        static(logits, 9)


@MODES
@pytest.mark.parametrize("op", OPS)
def test_to_static_on_the_function_itself(op, full_graph):
    function, arguments = getattr(fastdeploy_moe, op), Problem().arguments(op)
    bound = inspect.signature(function).bind(**PADDLE.tensors(arguments))
    outputs = [
        PADDLE.arrays(paddle.utils.flatten(call(*bound.args, **bound.kwargs)))
        for call in (paddle.jit.to_static(function, full_graph=full_graph), function)
    ]
    assert_same_bits(*outputs)


@MODES
def test_records_made_inside_and_outside_a_trace(full_graph):
    given = PADDLE.tensors(Problem(activation="swiglu_limit").arguments("moe_block"))
    x, gate, outside = given["x"], given["gate_weight"], given["experts"]

    def both(x, limit):
        activation = fastdeploy_moe.Activation("swiglu_limit", limit=limit)
        matrices = outside.up_gate_proj_weight, outside.down_proj_weight
        inside = fastdeploy_moe.ExpertWeights(*matrices, activation=activation)
        return [fastdeploy_moe.moe_block(x, gate, e, top_k=2) for e in (inside, outside)]

    static = paddle.jit.to_static(both, full_graph=full_graph)
    for limit in (0.5, 2.0):
        # In Paddle 3.0, SOT cannot trace the making of an object from tensors, and runs eagerly.
        with strict_mode_guard(int(paddle.version.minor) > 0):
            assert_same_bits(PADDLE.arrays(static(x, limit)), PADDLE.arrays(both(x, limit)))


def split(arguments):
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in arguments.items() if name not in arrays}


@pytest.mark.parametrize("batched", [False, True], ids=["T", "B-S"])
@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_every_op_exports_with_unknown_sizes(op, biases, batched, tmp_path):
    per_token = [name for name, a in split(Problem(5).arguments(op))[0].items() if len(a) == 5]

    def arguments_for(batch, length):
        arguments = Problem(batch * length, biases=biases).arguments(op)
        for name in per_token if batched else ():
            arguments[name] = arguments[name].reshape(batch, length, arguments[name].shape[1])
        return arguments

    arrays, options = split(arguments_for(1, 5))
    longer, _ = split(arguments_for(7, 1))
    specs = [
        InputSpec(
            [
                size if size == other else -1
                for size, other in zip(a.shape, longer[name].shape, strict=True)
            ],
            a.dtype.name,
            name,
        )
        for name, a in arrays.items()
    ]
    inferred = []

    @paddle.jit.not_to_static
    def call(inputs):
        outputs = PADDLE.launch(op, dict(zip(arrays, inputs, strict=True)) | options)
        inferred[:] = [(output.shape, output.dtype) for output in outputs]
        return outputs

    def graph(inputs):
        return call(inputs)

    static = paddle.jit.to_static(graph, [specs], full_graph=True)
    paddle.jit.save(static, str(tmp_path / "op"))
    loaded, shapes = paddle.jit.load(str(tmp_path / "op")), []
    for batch, length in [(0, 2), (1, 1), (2, 3)]:
        arguments = PADDLE.tensors(arguments_for(batch, length))
        eager = PADDLE.launch(op, arguments)
        outputs = loaded(*(arguments[name] for name in arrays))
        outputs = tuple(outputs) if isinstance(outputs, list) else as_tuple(outputs)
        assert_same_bits(PADDLE.arrays(outputs), PADDLE.arrays(eager))
        shapes.append([output.shape for output in eager])
    for (shape, dtype), output, seen in zip(
        inferred, eager, zip(*shapes, strict=True), strict=True
    ):
        assert dtype == output.dtype
        assert list(shape) == [s[0] if len(set(s)) == 1 else -1 for s in zip(*seen, strict=True)]


@pytest.mark.parametrize("op", [op for op in OPS if op != "moe_align_block_size"])
def test_backward_through_a_graph_raises(op):
    inputs = PADDLE.tensors(Problem(dtype=FP32).arguments(op))
    next(iter(inputs.values())).stop_gradient = False

    def graph(inputs):
        return getattr(fastdeploy_moe, op)(**inputs)

    outputs = paddle.utils.flatten(paddle.jit.to_static(graph, full_graph=True)(inputs))
    loss = next(output for output in outputs if output.dtype == paddle.float32).sum()
    with pytest.raises(NotImplementedError, match="inference only"):
        loss.backward()


PREDICT = """
def predict(name, x, new_ir=False):
    config = paddle.inference.Config(f"{name}.json", f"{name}.pdiparams")
    if paddle.get_device() != "cpu":
        config.enable_use_gpu(100, 0)
    if new_ir:
        config.enable_new_ir()
    return paddle.inference.create_predictor(config).run([x])[0]
"""
DEPLOYMENT = f"""
import fastdeploy_moe  # before Paddle, which must still get the ops
import pickle, sys, numpy as np, paddle
paddle.set_device(sys.argv[1])
{PREDICT}
results = []
for name, inputs in pickle.load(open("jobs", "rb")).items():
    loaded, unpickled = paddle.jit.load(name), pickle.load(open(f"{{name}}.pickle", "rb"))
    for x in map(paddle.to_tensor, inputs):
        results.append([y.numpy() for y in (loaded(x), predict(name, x), unpickled(x))])
pickle.dump(results, open("results", "wb"))
"""


def test_deployment_in_a_new_process(tmp_path, paddle_device):
    full = make_layer(**EVERY_OPTION)
    layers = {
        "rows": (make_layer(), []),
        "full": (full, [2]),
        "int8": (full.quantize("weight_only_int8", group_size=64), [2]),
        "fp8": (full.quantize("block_wise_fp8"), []),
        "zero_points": (full.quantize("weight_only_int4", zero_points=True), []),
        **{name: (full.quantize(name), []) for name in ("mxfp4", "nvfp4", "weight_only_fp8")},
    }
    jobs, calls = {}, []
    for name, (layer, batch) in layers.items():
        spec = InputSpec([-1] * len(batch) + [-1, 128], "bfloat16")
        paddle.jit.save(layer, str(tmp_path / name), input_spec=[spec])
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(layer))
        inputs = [tokens(*batch, count, 128) for count in (0, 1, 6)]
        jobs[name] = [x.numpy() for x in inputs]
        calls += [(layer, x) for x in inputs]
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))

    process = run_python("-c", DEPLOYMENT, paddle_device, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    results = pickle.loads((tmp_path / "results").read_bytes())
    for (layer, x), outputs in zip(calls, results, strict=True):
        for output in outputs:
            assert_layer_is_right(layer, x, tensor(output))


def test_a_predictor_given_a_strided_input(tmp_path):
    layer, x, path = make_layer(), tokens(3, 256)[:, ::2], str(tmp_path / "moe")
    paddle.jit.save(layer, path, input_spec=[InputSpec([-1, 128], "bfloat16")])
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    if PADDLE.on_gpu:
        config.enable_use_gpu(100, 0)
    assert_layer_is_right(layer, x, paddle.inference.create_predictor(config).run([x])[0])


def test_a_predictor_needs_only_the_library(tmp_path, paddle_device):
    """As in a C++ program: the library is opened, and the Python package is never imported."""
    layer, x = make_layer(), tokens(3, 128)
    paddle.jit.save(layer, str(tmp_path / "moe"), input_spec=[InputSpec([-1, 128], "bfloat16")])
    np.save(tmp_path / "x.npy", x.numpy())
    program = f"""
import ctypes, sys, numpy as np, paddle
paddle.set_device("{paddle_device}")
ctypes.CDLL(sys.argv[1])
{PREDICT}
np.save("y.npy", predict("moe", paddle.to_tensor(np.load("x.npy")), new_ir=True).numpy())
"""
    process = run_python("-c", program, fastdeploy_moe.library_path(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert_layer_is_right(layer, x, tensor(np.load(tmp_path / "y.npy")))
