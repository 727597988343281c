"""Tensors that border on unmapped memory. compute-sanitizer does not see what TMA touches."""

import contextlib
import math

import pytest
from support.backends import allocating_with
from support.checks import verify
from support.problems import KERNEL_FORMATS, Problem

pytestmark = pytest.mark.backends("dlpack-cuda")

ISLAND_BYTES = 40 << 20  # large enough for PyTorch to map each on its own
ISLANDS = 20
# Layers this small need a thousand rows to reach the tiled kernels.
BATCHES = [(1, 64, 64, 4), (701, 64, 192, 40), (701, 192, 64, 40), (701, 64, 64, 4)]
LAYERS = [
    *(
        Problem(*batch, quant_method=method, group_size=group)
        for method, group in KERNEL_FORMATS
        for batch in BATCHES
    ),
    *(Problem(*batch, layout="nk") for batch in BATCHES),
    *(Problem(tokens, 133, 67, layout=layout) for tokens in (1, 701) for layout in ("kn", "nk")),
    Problem(3001, 8, 8),
    Problem(41, 133, 67, quant_method="block_wise_fp8"),
    Problem(200, 1104, 576, experts=3, top_k=2, quant_method="block_wise_fp8"),
]
BLOCKS = [
    Problem(tokens, hidden, 8, experts, shared_width=8)
    for tokens, hidden, experts in [(1, 8, 2), (21, 328, 6), (701, 328, 20), (701, 133, 5)]
]


@contextlib.contextmanager
def on_islands(torch, at_end):
    """Puts each new tensor at one end of an allocation whose neighbours have been unmapped."""
    torch.cuda.empty_cache()
    blocks = [
        torch.empty(ISLAND_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2 * ISLANDS + 1)
    ]
    islands = sorted(blocks, key=torch.Tensor.data_ptr)[1::2]
    del blocks
    torch.cuda.empty_cache()
    unused = iter(islands)

    def empty(shape, *, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        start = (ISLAND_BYTES - size) // 256 * 256 if at_end else 0
        return next(unused)[start : start + size].view(dtype).view(shape)

    with allocating_with(torch, empty):
        yield


@pytest.mark.parametrize("at_end", [False, True], ids=["start", "end"])
@pytest.mark.parametrize("op", ["moe_expert_ffn", "moe_experts"])
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_nothing_outside_a_tensor_is_touched(matrix_backend, problem, op, at_end, monkeypatch):
    torch = matrix_backend.framework
    monkeypatch.setattr(matrix_backend, "dirty_memory", lambda: on_islands(torch, at_end))
    verify(matrix_backend, op, problem.arguments(op))


@pytest.mark.parametrize("at_end", [False, True], ids=["start", "end"])
@pytest.mark.parametrize("problem", BLOCKS, ids=str)
def test_the_router_stays_inside_its_tensors(backend, problem, at_end, monkeypatch):
    monkeypatch.setattr(backend, "dirty_memory", lambda: on_islands(backend.framework, at_end))
    verify(backend, "moe_block", problem.arguments("moe_block"))
