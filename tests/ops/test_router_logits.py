import numpy as np
import pytest
from support.backends import Shifted
from support.checks import assert_same_bits
from support.problems import BF16, FP16, FP32

from fastdeploy_moe.ops import router_logits


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts"),
    [
        *[(0, 8, 3), (1, 1, 1), (3, 257, 64), (49, 130, 513), (500, 333, 24), (7, 40, 4096)],
        *[(1, 7168, 256), (17, 2056, 60), (1500, 1024, 128), (3300, 72, 1024)],
    ],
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
    # As close as float32 comes. TF32 weights would be 50 times as far off.
    expected = x.astype(np.float64) @ weight + bias
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * hidden**0.5)
    if hidden < 1024:  # short sums are closer still
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
    if not backend.on_gpu:
        assert_same_bits(logits_of(x[-1:]), logits[-1:])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts"),
    [(1, 1, 1), (1, 512, 128), (3, 257, 65), (500, 333, 24), (700, 256, 256), (2100, 200, 60)],
)
def test_a_gate_in_16_bits_or_transposed(matrix_backend, tokens, hidden, experts, dtype):
    backend, rng = matrix_backend, np.random.default_rng(0)
    x = rng.standard_normal((tokens, hidden)).astype(dtype)
    gate = rng.standard_normal((hidden, experts)).astype(dtype)
    views = [backend.tensor(gate.T.astype(each, order="C")).T for each in (dtype, FP32)]
    for given in (backend.tensor(gate), *views):
        with backend.dirty_memory():
            logits = backend.to_numpy(router_logits(backend.tensor(x), given))
        np.testing.assert_allclose(logits, x.astype(float) @ gate.astype(float), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("tokens", [3, 40, 1200])
def test_experts_of_any_size_and_precision_side_by_side(backend, tokens, dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, 328)).astype(dtype)
    gate = rng.standard_normal((328, 72), np.float32)
    # Whether 16 bits hold the weights changes along both axes.
    gate[:200], gate[:, :24] = gate[:200].astype(BF16), gate[:, :24].astype(dtype)
    sizes = np.exp2(rng.integers(-60, 60, 72)).astype(np.float32)  # far outside float16's range
    logits = backend.to_numpy(router_logits(backend.tensor(x), backend.tensor(gate * sizes)))
    np.testing.assert_allclose(logits / sizes, x.astype(float) @ gate, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shifted", ["x", "gate_weight"])
def test_a_bad_token_spoils_only_its_own_logits(backend, shifted):
    rng = np.random.default_rng(0)
    arguments = {
        "x": rng.standard_normal((2, 20, 72)).astype(BF16),
        "gate_weight": rng.standard_normal((72, 12), np.float32),
    }
    expected = arguments["x"].astype(np.float64) @ arguments["gate_weight"]
    arguments["x"][0, 1, 0] = expected[0, 1] = np.nan
    arguments[shifted] = arguments[shifted].view(Shifted)
    logits = backend.to_numpy(router_logits(**backend.tensors(arguments)))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
