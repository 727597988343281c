"""Measures what a device reads and multiplies: the higher of the framework's rate and ours."""

from __future__ import annotations

import numpy as np

from ..ops import moe_experts, moe_shared_expert
from ..testing import Device, Problem
from ..testing.weights import normal
from .timing import microseconds
from .workload import Rates, stored_bytes

# 768 MiB of weights, all of which one token reads.
_STREAM = Problem(tokens=1, hidden=4096, width=2048, experts=16, top_k=16)


def _read_rate(device: Device) -> float:
    arguments = _STREAM.but(layout="nk").views("moe_experts")
    size = stored_bytes(arguments["up_gate_proj_weight"])
    ours = microseconds(device, lambda each: moe_experts(**each), [device.tensors(arguments)] * 4)
    floats = device.tensor(normal(np.random.default_rng(0), (size // 4096, 1024), np.float32, 1))
    return size / min(ours, microseconds(device, lambda each: each.sum(), [floats] * 4))


def _multiply_rate(device: Device, problem: Problem) -> float:
    tokens, size = (16384, 4096) if device.on_gpu else (512, 1536)
    dense = problem.but(tokens=tokens, hidden=size, width=size, activation="swiglu")
    arguments = device.tensors(dense.views("moe_shared_expert"))
    ours = microseconds(device, lambda each: moe_shared_expert(**each), [arguments] * 2)
    # Frameworks multiply 16-bit floats slowly on many CPUs, or not at all.
    dtype, rng = problem.dtype if device.on_gpu else np.float32, np.random.default_rng(0)
    pair = [device.tensor(normal(rng, (rows, size), dtype, 1)) for rows in (3 * tokens, size)]
    theirs = microseconds(device, lambda each: each[0] @ each[1], [pair] * 2)
    return 6 * tokens * size * size / min(ours, theirs)


def measure_rates(device: Device, problem: Problem) -> Rates:
    """For arithmetic in the problem's dtype and format."""
    return Rates(_read_rate(device), _multiply_rate(device, problem))
