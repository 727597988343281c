"""Small layers, their inputs, and what the reference makes of them. Importing this needs Paddle."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastdeploy_moe
from fastdeploy_moe.reference.layer import layer_output
from support.backends import PaddleBackend
from support.checks import assert_rows_close

PADDLE = PaddleBackend(on_gpu=False)  # tests/paddle_api/conftest.py moves it to each device
tensor, array = PADDLE.from_numpy, PADDLE.to_numpy

EVERY_OPTION = {
    "scoring": "sigmoid",
    "use_correction_bias": True,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "shared_intermediate_size": 128,
    "with_bias": True,
}
LATER_OPTIONS = {
    "scoring": "sqrt_softplus",
    "group_score": "max",
    "activation": fastdeploy_moe.Activation("swiglu_limit", layout="interleaved", limit=1.5),
    "shared_activation": "relu2",
    "shared_expert_gate": True,
    "batch_invariant": True,
}
each_mode = pytest.mark.parametrize("mode", ["eager", "sot", "full_graph"])


def needs_paddle(minor, reason):
    """For a test that a fault of earlier Paddle 3 releases breaks, with or without this package."""
    is_earlier = int(PADDLE.framework.version.minor) < minor
    return pytest.mark.skipif(is_earlier, reason=f"before Paddle 3.{minor}, {reason}")


needs_rounded_float16 = needs_paddle(2, "a cast to float16 truncates on the CPU")


def in_mode(mode, function):
    if mode == "eager":
        return function
    return PADDLE.framework.jit.to_static(function, full_graph=mode == "full_graph")


def make_layer(hidden=128, width=128, **options):
    PADDLE.framework.seed(0)
    layer = fastdeploy_moe.FusedMoE(hidden, width, 8, 2, **options)
    if layer.gate_bias is not None:
        layer.gate_bias.set_value(np.linspace(-1, 1, 8, dtype=np.float32))
    return layer


def tokens(*shape, dtype="bfloat16"):
    return tensor(np.random.default_rng(0).standard_normal(shape).astype(dtype))


def parameters_of(layer):
    return {name: array(weight) for name, weight in layer.state_dict().items()}


def assert_layer_is_right(layer, x, output=None):
    output = layer(x) if output is None else output
    formats = layer.quant_method, layer.shared_quant_method
    expected = layer_output(layer.config, parameters_of(layer), array(x), *formats)
    assert output.dtype == x.dtype
    assert_rows_close(array(output), expected)


def run_python(*arguments, cwd, package=None, **variables):
    """Runs a new process that can import this same package, or the copy in `package`."""
    path = package or Path(fastdeploy_moe.__file__).parents[1]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(path), **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
