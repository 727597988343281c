"""What is particular to the CPU: int16 activations, orders of summing, and reused buffers."""

import resource

import numpy as np
import pytest
from support.checks import assert_same_bits, verify
from support.problems import BF16, FP16, FP32, Problem

from fastdeploy_moe import reference

pytestmark = pytest.mark.backends("paddle-cpu", "dlpack-cpu")


@pytest.mark.parametrize("quant_method", ["weight_only_int8", "weight_only_int4"])
@pytest.mark.parametrize("tokens", [1, 5, 45])
def test_an_outlier_that_the_weights_ignore_costs_no_accuracy(matrix_backend, tokens, quant_method):
    """Scaled to int16 beside it, the rest of its group would keep few bits, or none."""
    problem = Problem(tokens, 128, 64, experts=2, top_k=2)
    arguments = problem.arguments("moe_experts", quant_method=quant_method)
    arguments["up_gate_proj_weight"][:, 7] = 0
    for name in ("up_gate_proj", "down_proj"):
        stored = reference.quantize(arguments[f"{name}_weight"], quant_method, 64)
        arguments[f"{name}_weight"], arguments[f"{name}_scale"] = stored
    outliers = arguments["x"][::2, 7]
    outliers[:] = 2.0 ** (26 - np.arange(len(outliers)))
    verify(matrix_backend, "moe_experts", arguments)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(("hidden", "width"), [(11003, 20), (45, 1100)])
def test_dense_nk_kernels_give_the_same_bits(matrix_backend, hidden, width, dtype):
    """From one streamed row to packed rows in several K blocks, with ragged slices and panels."""
    problem = Problem(70, hidden, width, experts=1, top_k=1, dtype=dtype, layout="nk")
    arguments = problem.arguments("moe_experts")
    verify(matrix_backend, "moe_experts", arguments)
    whole = matrix_backend.call("moe_experts", arguments)
    for tokens in (1, 2, 3, 5, 7, 13, 24, 25):
        few = {name: arguments[name][:tokens] for name in ("x", "topk_idx", "topk_weight")}
        assert_same_bits(matrix_backend.call("moe_experts", arguments | few), whole[:tokens])


@pytest.mark.parametrize("tokens", [50, 2100])
def test_a_large_output_takes_the_pages_of_a_released_one(backend, tokens):
    arguments = Problem(tokens, 4096, 8, experts=2, top_k=2).arguments("moe_expert_dispatch")
    tensors = {
        name: backend.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        backend.launch("moe_expert_dispatch", tensors)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert min(page_faults() for _ in range(4)) < 8  # 33 MiB are 17 pages, even if huge
    verify(backend, "moe_expert_dispatch", arguments)
