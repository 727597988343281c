"""The ways to reach the kernels, behind one interface of NumPy arrays."""

import contextlib
import ctypes
import importlib.util
import math
import os
import platform
from functools import cached_property
from unittest import mock

import numpy as np
import pytest

import fastdeploy_moe
from fastdeploy_moe.testing import Device, PaddleDevice, Problem, TorchDevice
from fastdeploy_moe.testing.weights import is_transposed, map_arrays

CPU_PATHS = ("neon_bf16", "neon") if platform.machine() == "aarch64" else ("avx512_bf16", "avx2")
# As floats these bytes are NaN. As integers they are -1, which some outputs rightly hold.
POISON, INTEGER_POISON = 0xFF, 0x7F
GUARD_BYTES = 512
LIBC, M_PERTURB = ctypes.CDLL(None), -6


class Shifted(np.ndarray):
    """`array.view(Shifted)` reaches the op starting one element into a buffer."""


def raw_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def allocating_with(torch, empty):
    """Has `empty(shape, dtype=, device=)` stand for torch.empty, in C++ as well."""

    class Allocating(torch.utils._python_dispatch.TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda _: False)  # which would import it

        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op is torch.ops.aten.empty.memory_format:
                return empty(arguments[0], dtype=options["dtype"], device=options["device"])
            return op(*arguments, **options or {})

    return Allocating()


class Backend(Device):
    def __init__(self, on_gpu):
        super().__init__(on_gpu)
        self.paths = ("hopper", "portable") if on_gpu else (*CPU_PATHS, "plain")
        self.path_variable = f"FASTDEPLOY_MOE_{'CUDA' if on_gpu else 'CPU'}_PATH"

    @cached_property
    def missing(self):
        """Why this back end cannot run here, or None."""
        for module in self.modules:
            if not importlib.util.find_spec(module):
                return f"{module} is not installed or not built"
        if self.on_gpu and not self.has_gpu():
            return f"{self.framework_name} sees no GPU"
        return None

    @cached_property
    def available_paths(self):
        return [path for path in self.paths if self._accepts(path)]

    def _accepts(self, path):
        with mock.patch.dict(os.environ, {self.path_variable: path}):
            try:
                self.call("moe_experts", Problem().arguments("moe_experts"))
            except ValueError as error:
                if self.path_variable not in str(error):
                    raise
                return False
        return True

    def tensor(self, array):
        if not isinstance(array, Shifted) or array.size == 0 or is_transposed(array):
            return super().tensor(array)
        padded = np.pad(raw_bytes(array), array.itemsize, constant_values=POISON)
        return self.from_numpy(padded.view(array.dtype))[1:-1].reshape(list(array.shape))

    def launch(self, op, tensors):
        """The op and nothing else: a tuple of device tensors."""
        return as_tuple(getattr(fastdeploy_moe, op)(**tensors))

    def arrays(self, tensors):
        return tuple(map(self.to_numpy, tensors))

    def call(self, op, arguments):
        """Runs an op on NumPy arrays. Every call gets dirty memory and must spare its inputs."""
        inputs = []

        def tensor(array):
            inputs.append((array, self.tensor(array)))
            return inputs[-1][1]

        with self.dirty_memory():
            outputs = self.arrays(self.launch(op, map_arrays(tensor, arguments)))
        for index, (array, given) in enumerate(inputs):
            unchanged = np.array_equal(raw_bytes(self.to_numpy(given)), raw_bytes(array))
            assert unchanged, f"input {index}, of shape {array.shape}, was modified"
        return outputs if len(outputs) > 1 else outputs[0]

    def take(self, tensor, indices):
        """Rows of a device tensor, gathered on the device as bytes, whatever their dtype."""
        return self.index_rows(tensor, self.tensor(np.asarray(indices, np.int64)))


class TorchBackend(Backend, TorchDevice):
    modules = ("torch", "fastdeploy_moe._torch_ops")

    def index_rows(self, tensor, indices):
        return tensor.view(self.framework.uint8).index_select(0, indices).view(tensor.dtype)

    def require_gradient(self, tensor):
        tensor.requires_grad_()

    def as_float32(self, tensor):
        return tensor.float()

    def overwrite(self, tensor, array):
        tensor.copy_(self.from_numpy(array))

    @contextlib.contextmanager
    def dirty_memory(self):
        """Poisons each new tensor, and puts it between guard bands that must stay as they are."""
        # Set for compute-sanitizer, from which the poison and the bands would hide these faults.
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
            yield
            return
        torch, guards = self.framework, []

        def guarded_empty(shape, *, dtype, device):
            size = math.prod(shape) * dtype.itemsize
            fill = INTEGER_POISON if dtype in (torch.int32, torch.int64) else POISON
            buffer = torch.full([size + 2 * GUARD_BYTES], fill, dtype=torch.uint8, device=device)
            bands = buffer.as_strided([2, GUARD_BYTES], [size + GUARD_BYTES, 1])
            guards.append((bands, fill, f"{dtype} {list(shape)}"))
            return buffer[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

        with allocating_with(torch, guarded_empty):
            yield
        found = torch.stack([bands for bands, _, _ in guards]).cpu().numpy()
        for bands, (_, fill, label) in zip(found, guards, strict=True):
            assert (bands == fill).all(), f"the op wrote outside a buffer of {label}"


class PaddleBackend(Backend, PaddleDevice):
    modules = ("paddle",)

    def skip_before(self, minor, limitation):
        if int(self.framework.version.minor) < minor:
            pytest.skip(f"Paddle before 3.{minor} {limitation}")

    def require_fp8_graph_inputs(self):
        self.skip_before(1, "takes FP8 as a parameter of a graph, but not as an input")

    def index_rows(self, tensor, indices):
        return self.framework.gather(tensor.view("uint8"), indices).view(tensor.dtype)

    def require_gradient(self, tensor):
        tensor.stop_gradient = False

    def as_float32(self, tensor):
        return tensor.astype("float32")

    def overwrite(self, tensor, array):
        tensor.copy_(self.from_numpy(array), True)

    @contextlib.contextmanager
    def static_graph(self, arguments):
        """Starts a program, and yields the arguments with placeholders for the arrays."""
        paddle = self.framework
        paddle.enable_static()
        try:
            with paddle.static.program_guard(paddle.static.Program()):
                yield {
                    name: paddle.static.data(name, value.shape, value.dtype.name)
                    if isinstance(value, np.ndarray)
                    else value
                    for name, value in arguments.items()
                }
        finally:
            paddle.disable_static()

    @contextlib.contextmanager
    def dirty_memory(self):
        # Paddle's flag fills GPU memory. CPU tensors come from malloc, which glibc can fill
        # with the complement of a setting's low byte.
        self.framework.set_flags({"FLAGS_alloc_fill_value": POISON})
        LIBC.mallopt(M_PERTURB, 0x100 | POISON ^ 0xFF)
        try:
            yield
        finally:
            LIBC.mallopt(M_PERTURB, 0)
            self.framework.set_flags({"FLAGS_alloc_fill_value": -1})


BACKENDS = {
    "paddle-cpu": PaddleBackend(on_gpu=False),
    "dlpack-cpu": TorchBackend(on_gpu=False),
    "dlpack-cuda": TorchBackend(on_gpu=True),
    "paddle-gpu": PaddleBackend(on_gpu=True),
}
