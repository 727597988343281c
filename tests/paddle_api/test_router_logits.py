import numpy as np
import pytest
from support.checks import assert_same_bits
from support.problems import BF16, FP16, FP32

from fastdeploy_moe._binding import router_logits

pytestmark = pytest.mark.backends("paddle-cpu", "paddle-gpu")


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts"),
    [(0, 8, 3), (1, 1, 1), (3, 257, 64), (49, 130, 513), (500, 333, 24), (7, 40, 4096)],
)
def test_logits_are_float32_products(matrix_backend, tokens, hidden, experts, dtype):
    backend, rng = matrix_backend, np.random.default_rng(0)
    x = rng.standard_normal((tokens, hidden)).astype(dtype)
    weight = rng.standard_normal((hidden, experts), np.float32)
    bias = rng.standard_normal(experts, np.float32)

    def logits_of(rows):
        with backend.dirty_memory():
            return backend.to_numpy(router_logits(*map(backend.tensor, (rows, weight, bias))))

    logits = logits_of(x)
    np.testing.assert_allclose(logits, x.astype(np.float64) @ weight + bias, rtol=0, atol=1e-4)
    if not backend.on_gpu:
        assert_same_bits(logits_of(x[-1:]), logits[-1:])
