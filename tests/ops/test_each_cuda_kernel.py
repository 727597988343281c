"""Small calls that between them launch every CUDA kernel: few enough for compute-sanitizer."""

import os
import re
import subprocess
from itertools import product

import pytest
from support.checks import verify
from support.problems import BF16, FP16, FP32, Problem, floats, low_latency_layout

import fastdeploy_moe

pytestmark = pytest.mark.backends("dlpack-cuda", "paddle-gpu")

INT4, BLOCK_FP8 = {"quant_method": "weight_only_int4"}, {"quant_method": "block_wise_fp8"}
DECODERS = {
    "dense": {},
    "int8": {"quant_method": "weight_only_int8"},
    "int4": INT4 | {"group_size": 128},
    "finely grouped int4": INT4 | {"group_size": 32},
    "asymmetric int4": INT4 | {"group_size": 64, "zero_points": True},
    "MXFP4": {"quant_method": "mxfp4"},
    "NVFP4": {"quant_method": "nvfp4"},
    "FP8": BLOCK_FP8,
}
GEMV, GROUPED, PORTABLE = "hopper GEMV", "hopper grouped GEMM", "portable grouped GEMM"
DEEP, ROUNDING = f"{GROUPED} with deep stages", f"{GROUPED} with fp8 activations"


def layers(dtype):
    """Each with the kernel that it gets on the Hopper path, and the decoder."""
    base = Problem(hidden=320, width=192, dtype=dtype, biases=True)
    for decoder, options in DECODERS.items():
        yield base.but(tokens=1, **options), GEMV, decoder
        yield base.but(tokens=300, **options), GROUPED, decoder
        if options:
            yield base.but(tokens=80, **options), DEEP, decoder
    yield base.but(tokens=200, hidden=1152, width=576, experts=3, **BLOCK_FP8), ROUNDING, "FP8"
    odd = base.but(tokens=300, hidden=133, width=67)
    yield odd.but(activation="swigluoai", layout="kn+nk"), GROUPED, "unaligned dense"
    yield odd.but(**BLOCK_FP8), PORTABLE, "unaligned FP8"


def portable_tiles(dtype):
    """Those that LAYERS leaves out, each with the estimate of its rows that selects them."""
    base = Problem(hidden=128, width=128, counts=(150, 20), dtype=dtype, biases=True)
    small, medium, large = 2, 100, 50000
    for options in DECODERS.values():
        yield base.but(**options), large
    for rows in (small, medium, large):
        yield base.but(layout="nk"), rows
    for options in ({}, BLOCK_FP8):
        yield base.but(hidden=133, width=67, **options), small


LAYERS = [
    *layers(BF16),
    *layers(FP16),
    (Problem(1, 2048, 128, layout="nk"), GEMV, "dense"),  # in clusters
    (Problem(1, 320, 1536, experts=6, top_k=6, quant_method="weight_only_int8"), GEMV, "int8"),
    (Problem(1100, 64, 64, experts=16, top_k=8, layout="nk"), GROUPED, "dense"),
]
PORTABLE_TILES = [*portable_tiles(BF16), *portable_tiles(FP16)]
FFNS = [Problem(1), Problem(200), Problem(200, 133, 67)]
SORTING_OPS = ["moe_expert_dispatch", "moe_align_block_size"]
BATCHES = [
    Problem(3, 64, experts=8),
    Problem(70, 7, experts=60, top_k=9, biases=True),
    Problem(1100, 16, experts=128, top_k=8),
    Problem(9, 16, experts=2000, top_k=40),
    *(Problem(3, 8, experts=experts) for experts in (256, 512, 1024)),
]
REDUCTIONS = [
    Problem(3, hidden, experts=16, top_k=top_k, dtype=dtype)
    for dtype, (hidden, top_k) in product(
        [BF16, FP16, FP32], [(8, 2), (8, 4), (8, 8), (8, 9), (7, 2)]
    )
]
COPIES = [
    (Problem(tokens, hidden, dtype=dtype), copy_as)
    for tokens, hidden, dtype, copy_as in product(
        [3, 300], [7, 16], [BF16, FP16, FP32], ["w16a16", "w4a8", "w4afp8"]
    )
]
BLOCKS = [
    *(Problem(2, 576, 8, experts=experts) for experts in (32, 64, 128, 256, 512, 1024, 1100)),
    *(Problem(tokens, 320, shared_width=128, biases=True) for tokens in (1, 300)),
    Problem(70, 133, experts=5),
]
ROUTERS = [
    Problem(tokens, hidden, 8, experts=experts, dtype=dtype)
    for dtype, (tokens, hidden, experts) in product(
        [BF16, FP16, FP32],
        [(3, 576, 8), (20, 576, 8), (20, 577, 8), (20, 8200, 8), (6000, 136, 136)],
    )
]


@pytest.mark.parametrize(
    ("problem", "kernel", "decoder"), LAYERS, ids=[str(case[0]) for case in LAYERS]
)
def test_the_experts(matrix_backend, problem, kernel, decoder):
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))
    if os.environ[matrix_backend.path_variable] == "portable":
        kernel = PORTABLE
    assert fastdeploy_moe.last_kernel_choice().startswith(f"{kernel} on {decoder} weights: ")


@pytest.mark.parametrize(("problem", "estimate"), PORTABLE_TILES, ids=str)
def test_the_portable_tiles(backend, monkeypatch, problem, estimate):
    arguments = problem.arguments("moe_expert_ffn", estimate_total_token_nums=estimate)
    slots = max(*problem.counts, estimate // len(problem.counts))
    with monkeypatch.context() as patch:
        patch.setenv(backend.path_variable, "portable")
        verify(backend, "moe_expert_ffn", low_latency_layout(arguments, slots))


@pytest.mark.parametrize("problem", FFNS, ids=str)
def test_the_ffn(matrix_backend, problem):
    verify(matrix_backend, "moe_expert_ffn", problem.arguments("moe_expert_ffn"))


@pytest.mark.parametrize("problem", BLOCKS, ids=str)
def test_the_block(matrix_backend, problem):
    verify(matrix_backend, "moe_block", problem.arguments("moe_block"))


@pytest.mark.parametrize("problem", ROUTERS, ids=str)
def test_the_router(backend, problem):
    arguments = problem.arguments("moe_block")
    x, gate = arguments["x"], arguments["gate_weight"]
    logits = fastdeploy_moe.ops.router_logits(backend.tensor(x), backend.tensor(gate))
    assert (backend.to_numpy(logits) == x.astype(float) @ gate).all()  # they are exact


@pytest.mark.parametrize("op", SORTING_OPS)
@pytest.mark.parametrize("problem", BATCHES, ids=str)
def test_routing_and_sorting(backend, op, problem):
    verify(backend, op, problem.arguments(op))


@pytest.mark.parametrize("problem", REDUCTIONS, ids=str)
def test_the_combine(backend, problem):
    verify(backend, "moe_expert_reduce", problem.arguments("moe_expert_reduce"))


@pytest.mark.parametrize(("problem", "copy_as"), COPIES, ids=str)
def test_each_way_to_copy_rows(backend, problem, copy_as):
    scale = None if copy_as == "w16a16" else floats([0.5] * problem.experts)
    arguments = problem.arguments(
        "moe_expert_dispatch", moe_quant_type=copy_as, w4a8_in_scale=scale
    )
    verify(backend, "moe_expert_dispatch", arguments)


def compiled_kernels():
    """The library registers each kernel by its mangled name."""
    library = fastdeploy_moe._dlpack_ops.__file__
    strings = subprocess.check_output(["readelf", "-p", ".rodata", library])
    symbols = b"\n".join(re.findall(rb"_ZN3moe4cuda\w+", strings))
    return subprocess.check_output("c++filt", input=symbols).decode().splitlines()


@pytest.mark.backends("dlpack-cuda")
def test_no_kernel_is_left_out(backend, monkeypatch):
    profiler = pytest.importorskip("torch").profiler
    if "hopper" not in backend.available_paths:
        pytest.skip("only a Hopper GPU can launch them all")
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for path in backend.paths:
            monkeypatch.setenv(backend.path_variable, path)
            for problem, _, _ in LAYERS:
                backend.call("moe_experts", problem.arguments("moe_experts"))
        monkeypatch.delenv(backend.path_variable)
        for test, cases in [
            (test_the_portable_tiles, [(monkeypatch, *case) for case in PORTABLE_TILES]),
            (test_the_ffn, [(problem,) for problem in FFNS]),
            (test_the_block, [(problem,) for problem in BLOCKS]),
            (test_the_router, [(problem,) for problem in ROUTERS]),
            (test_routing_and_sorting, product(SORTING_OPS, BATCHES)),
            (test_the_combine, [(problem,) for problem in REDUCTIONS]),
            (test_each_way_to_copy_rows, COPIES),
        ]:
            for case in cases:
                test(backend, *case)
    launched = {event.name.replace(" ", "") for event in profile.events()}
    compiled = compiled_kernels()
    assert compiled
    assert [name for name in compiled if name.replace(" ", "") not in launched] == []
