"""moe_align_block_size."""

import numpy as np
import pytest
from support.checks import assert_same_bits, verify
from support.problems import Problem, ints

from fastdeploy_moe import reference

OP = "moe_align_block_size"


def test_a_known_layout(backend):
    arguments = {"topk_ids": ints([[2, 0], [2, -1], [2, 0]]), "num_experts": 3, "block_size": 2}
    sorted_ids, expert_ids, total = verify(backend, OP, arguments)
    assert sorted_ids.tolist() == [1, 5, 0, 2, 4, 6, 6, 6, 6]
    assert expert_ids.tolist() == [0, 2, 2, -1, -1]
    assert total.tolist() == [6]


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(tokens, experts=8) for tokens in (0, 1, 32, 65, 513)),
        *(Problem(257, experts=experts, top_k=8) for experts in (32, 64, 129, 256, 512, 4096)),
        Problem(33, experts=1, top_k=1),
        Problem(4096, experts=128, top_k=8),
        Problem(20000, experts=33, top_k=6, skew=2),
        Problem(65536, experts=4, top_k=1, skew=100),
    ],
    ids=str,
)
def test_sizes(backend, problem):
    arguments = problem.arguments(OP)
    for block_size in (1, 3, 128):
        verify(backend, OP, arguments | {"block_size": block_size})


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("tokens", [7, 3000])
def test_skipped_and_repeated_ids(backend, dtype, tokens):
    ids = np.random.default_rng(0).integers(-3, 6, (tokens, 4)).astype(dtype)
    verify(backend, OP, {"topk_ids": ids, "num_experts": 6, "block_size": 16})


@pytest.mark.parametrize("too_large", [4, 2**31 - 1, 2**32 + 1])
def test_an_id_that_is_too_large(backend, too_large):
    arguments = {"topk_ids": np.array([[1, too_large], [0, 1]]), "num_experts": 4, "block_size": 2}
    if backend.on_gpu:
        skipped = arguments | {"topk_ids": ints([[1, -1], [0, 1]])}
        assert_same_bits(backend.call(OP, arguments), reference.moe_align_block_size(**skipped))
    else:
        with pytest.raises(ValueError, match="topk_ids"):
            backend.call(OP, arguments)
