"""Leaks, running out of memory, and sizes past the limits."""

import contextlib
import ctypes
import gc
import resource
import sys
from pathlib import Path

import pytest
from support.backends import LIBC
from support.checks import verify
from support.problems import OPS, Problem

MIB = 2**20
without_paddle_gpu = pytest.mark.backends("paddle-cpu", "dlpack-cpu", "dlpack-cuda")


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2: ten counters, among them the bytes in use in mappings and in the heap."""

    _fields_ = [("counters", ctypes.c_size_t * 10)]
    MAPPED, HEAP = 4, 7


def bytes_in_use(backend):
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    counters = LIBC.mallinfo2().counters
    # Python keeps small objects, of 16 bytes or more, outside malloc's heap.
    host = counters[MallocInfo.MAPPED] + counters[MallocInfo.HEAP] + 16 * sys.getallocatedblocks()
    return host + (backend.framework.cuda.memory_allocated() if backend.on_gpu else 0)


@contextlib.contextmanager
def memory_cap(backend, headroom):
    """Lets the back end's device give out only about `headroom` bytes more."""
    if backend.on_gpu:
        cuda = backend.framework.cuda
        cuda.empty_cache()
        total = cuda.get_device_properties(0).total_memory
        cuda.set_per_process_memory_fraction((cuda.memory_reserved() + headroom) / total)
        try:
            yield
        finally:
            cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + headroom, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@without_paddle_gpu
@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33 to count bytes")
def test_100_000_calls_leak_nothing(backend):
    calls = [(op, backend.tensors(Problem(2, 8, 8, biases=True).arguments(op))) for op in OPS]
    refused = calls[0][1] | {"top_k": 0}

    def run(rounds):
        for _ in range(rounds):
            for call in calls:
                backend.launch(*call)
            with contextlib.suppress(ValueError):
                backend.launch(calls[0][0], refused)

    run(200)
    before = bytes_in_use(backend)
    run(100_000 // len(calls))
    # One op that lost the smallest block, 16 bytes, on each call would lose 160 kB.
    assert bytes_in_use(backend) - before < 100_000


@without_paddle_gpu
@pytest.mark.parametrize(
    ("op", "problem"),
    [
        pytest.param("moe_expert_dispatch", Problem(4096, 4096, experts=64, top_k=64), id="output"),
        pytest.param("moe_experts", Problem(512, 1, 2**22, experts=1, top_k=1), id="workspace"),
    ],
)
def test_running_out_of_memory_is_an_exception_and_the_next_call_works(backend, op, problem):
    tensors = backend.tensors(problem.arguments(op))
    verify(backend, op, Problem(300).arguments(op))
    with memory_cap(backend, 256 * MIB):
        with pytest.raises((MemoryError, RuntimeError), match=r"(?i)memory|alloc"):
            backend.launch(op, tensors)
        verify(backend, op, Problem(300).arguments(op))


@without_paddle_gpu
def test_padding_past_the_row_limit_is_refused_before_allocating(backend):
    arguments = Problem().arguments("moe_align_block_size", num_experts=4096, block_size=2**19 + 1)
    with memory_cap(backend, 64 * MIB), pytest.raises(ValueError, match=r"2\^31"):
        backend.call("moe_align_block_size", arguments)


@without_paddle_gpu
@pytest.mark.large
@pytest.mark.parametrize("op", ["moe_route", "moe_expert_dispatch", "moe_experts"])
def test_2_to_the_31_rows_are_refused_before_allocating(backend, op):
    small = Problem(3, 1, 1, experts=64, top_k=64).arguments(op)
    tensors = backend.tensors(small)
    for name, value in small.items():
        if getattr(value, "ndim", 0) == 2:  # never touched, so on a CPU never resident
            tensors[name] = backend.empty([2**25, value.shape[1]], value.dtype.name)
    with memory_cap(backend, 64 * MIB), pytest.raises(ValueError, match=r"2\^31"):
        backend.launch(op, tensors)
