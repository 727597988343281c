"""moe_expert_dispatch's int8 and FP8 copies, which must match the reference bit for bit."""

import numpy as np
import pytest
from support.checks import is_nan, verify
from support.problems import BF16, FP16, FP32, Problem, floats

OP = "moe_expert_dispatch"
TYPES = ["w4a8", "w4afp8"]


def one_expert(values, scale, quant_type):
    return Problem(tokens=1, experts=1, top_k=1).arguments(
        OP, input=values[None], w4a8_in_scale=floats([scale]), moe_quant_type=quant_type
    )


@pytest.mark.parametrize("quant_type", TYPES)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(("tokens", "hidden"), [(0, 8), (1, 7), (33, 72), (9, 4096), (700, 46)])
def test_each_expert_has_its_own_scale(backend, quant_type, dtype, tokens, hidden):
    arguments = Problem(tokens, hidden, experts=8, top_k=3, dtype=dtype).arguments(
        OP, w4a8_in_scale=floats(np.geomspace(0.01, 2, 8)), moe_quant_type=quant_type
    )
    verify(backend, OP, arguments)


def test_int8_rounds_half_away_from_zero_and_clips(backend):
    values = floats([0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 126.5, 200, -200, np.inf, -np.inf])
    rows = verify(backend, OP, one_expert(values, 1 / 127, "w4a8"))[0]
    assert rows.tolist() == [[1, -1, 2, 3, -3, 0, 127, 127, -127, 127, -127]]


@pytest.mark.parametrize("quant_type", TYPES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_16_bit_number(backend, quant_type, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    verify(backend, OP, one_expert(values[~is_nan(values)], 1 / 448, quant_type))


def test_fp8_keeps_a_nan(backend):
    rows = backend.call(OP, one_expert(floats([1, np.nan, -1]), 1, "w4afp8"))[0]
    np.testing.assert_array_equal(rows.astype(FP32), [[448, np.nan, -448]])
