"""The reference's weight formats, which every quantised test relies on."""

import numpy as np
import pytest
from support.backends import BACKENDS
from support.checks import assert_rows_close, assert_same_bits
from support.problems import BF16, FP8, FP16, ROUNDED_FORMATS

from fastdeploy_moe import reference


def random_matrices(shape, dtype=BF16):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * rng.uniform(0.5, 2, shape[-1])).astype(dtype)


@pytest.mark.parametrize(
    ("quant_method", "group_size"),
    [(method, size) for method, size in ROUNDED_FORMATS if "int" in method and size != 32],
)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("inputs", [64, 192, 256])
def test_integer_formats_are_paddles(quant_method, group_size, dtype, inputs):
    paddle = pytest.importorskip("paddle")
    backend = BACKENDS["paddle-cpu"]
    if dtype == FP16:
        backend.skip_before(2, "rounds some float16 weights the other way, in the same layout")
    matrices = random_matrices((2, inputs, 96), dtype)
    weights, scales = reference.quantize(matrices, quant_method, group_size)
    for matrix, weight, scale in zip(matrices, weights, scales, strict=True):
        paddles = paddle.nn.quant.weight_quantize(
            backend.tensor(matrix), quant_method, arch=80, group_size=group_size
        )
        assert_same_bits((weight, scale), backend.arrays(paddles))


@pytest.mark.parametrize(("quant_method", "group_size"), ROUNDED_FORMATS)
def test_dequantising_gives_the_matrices_back(quant_method, group_size):
    matrices = random_matrices((2, 192, 320))
    stored = reference.quantize(matrices, quant_method, group_size)
    tolerance = {"weight_only_int8": 0.012, "weight_only_int4": 0.2}
    restored = reference.dequantize(*stored, quant_method)
    assert_rows_close(restored, matrices, tolerance.get(quant_method, 0.04))


def test_fp8_scales_multiply_blocks_of_the_transpose():
    weight, scale = np.ones((1, 130, 129), FP8), np.array([[[1, 2], [3, 4]]], np.float32)
    (matrix,) = reference.dequantize(weight, scale, "block_wise_fp8")
    assert matrix.shape == (129, 130)
    assert matrix[127:, 127:129].tolist() == [[1, 3], [2, 4]]


def test_a_size_that_cannot_be_packed():
    with pytest.raises(ValueError, match=r"multiple of 2.*7"):
        reference.quantize(random_matrices((1, 64, 7)), "weight_only_int8")
