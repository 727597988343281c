"""Seeded random problems for the tests, the benchmarks and the commands, and how to judge results.

Problems are NumPy arrays, which `fastdeploy_moe.reference` takes as they are and a `Device` turns
into tensors. No framework is imported until a device is used.
"""

from .accuracy import assert_as_close_as_fp8, assert_rows_close, fp8_activations, used_fp8
from .devices import Device, PaddleDevice, TorchDevice
from .problems import MATRIX_OPS, OPS, Problem
from .weights import LAYOUTS, random_experts

__all__ = [
    "LAYOUTS",
    "MATRIX_OPS",
    "OPS",
    "Device",
    "PaddleDevice",
    "Problem",
    "TorchDevice",
    "assert_as_close_as_fp8",
    "assert_rows_close",
    "fp8_activations",
    "random_experts",
    "used_fp8",
]
