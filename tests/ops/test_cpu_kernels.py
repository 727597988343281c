"""What is particular to the CPU: int16 activations, and buffers that are used again."""

import resource

import numpy as np
import pytest
from support.checks import verify
from support.problems import Problem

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


def test_a_large_output_takes_the_pages_of_a_released_one(backend):
    arguments = Problem(2100, 4096, 8, experts=2, top_k=2).arguments("moe_expert_dispatch")
    tensors = {
        name: backend.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        backend.launch("moe_expert_dispatch", tensors)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert min(page_faults() for _ in range(4)) < 8  # its 33 MiB are 17 pages, even if huge
    verify(backend, "moe_expert_dispatch", arguments)
