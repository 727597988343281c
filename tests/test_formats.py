"""Each record of a weight format, against the reference. Needs no Paddle."""

import pickle

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.problems import BF16, FP8, FP16, FP32

from fastdeploy_moe import reference
from fastdeploy_moe.formats import FORMATS, weight_format
from fastdeploy_moe.reference.formats import CODECS
from fastdeploy_moe.rounding import to_e4m3

each_quantized = pytest.mark.parametrize("record", [f for f in FORMATS if f.rounding], ids=str)


def matrix_of(dtype, inputs=384, outputs=384, size=1.0):
    rng = np.random.default_rng(0)
    sizes = size * rng.uniform(0.5, 2, (inputs, 1)) * rng.uniform(0.5, 2, outputs)
    return (rng.standard_normal((inputs, outputs)) * sizes).astype(dtype)


def stack_of(record, matrix):
    return [part[None] for part in record.quantize("w", matrix).values()]


def restored(record, parts):
    return reference.dequantize(*parts, record.quant_method)[0]


@each_quantized
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_quantising_gives_the_declared_tensors_and_the_references_values(record, dtype):
    matrix = matrix_of(dtype)
    matrix[:, 3] = 0
    parts = stack_of(record, matrix)
    declared = [(s.shape, s.dtype or dtype.name) for s in record.specs("w", 1, 384, 384).values()]
    assert [(part.shape, part.dtype.name) for part in parts] == declared

    expected = reference.quantize(matrix[None], record.quant_method, record.group_size)
    assert_same_bits(parts[1], expected[1])
    # The reference divides in float64, so a tie may go the other way: just as far.
    errors = [np.abs(restored(record, p) - matrix.astype(np.float64)) for p in (parts, expected)]
    np.testing.assert_allclose(*errors, atol=1e-5)


@pytest.mark.parametrize("group_size", [-1, 64])
@pytest.mark.parametrize(("bits", "largest"), [(8, 127), (4, 7)])
@pytest.mark.parametrize("size", [1e-7, 3e-6, 1e-5])
def test_scales_of_tiny_float16_weights_do_not_underflow(size, bits, largest, group_size):
    record, matrix = weight_format(f"weight_only_int{bits}", group_size), matrix_of(FP16, size=size)
    exact = matrix.astype(np.float64)
    errors = np.abs(restored(record, stack_of(record, matrix)) - exact)
    # Half a step, whose size is rounded up to a whole number of float16's least steps.
    assert (errors <= (np.abs(exact).max(axis=0) / largest + 2.0**-24) / 2).all()


@each_quantized
def test_a_cut_of_the_tensors_is_a_cut_of_the_matrix(record):
    parts = stack_of(record, matrix_of(BF16, 384, 768))
    whole, kept = restored(record, parts), range(record.cut_step, 256)
    pairs = list(zip(record.tensors.values(), parts, strict=True))
    inputs = [stored.take_inputs(part, kept) for stored, part in pairs]
    assert_rows_close(restored(record, inputs), whole[kept], 1e-12)
    outputs = [stored.take_outputs(part, kept, sections=2) for stored, part in pairs]
    assert_rows_close(restored(record, outputs), whole[:, [*kept, *np.add(kept, 384)]], 1e-12)


def test_e4m3_rounding_on_and_beside_every_tie():
    grid = np.arange(127, dtype=np.uint8).view(FP8).astype(FP32)
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    values = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, 500)])
    values = np.concatenate([values, -values])
    assert_same_bits(to_e4m3(values), values.astype(FP8))


def test_the_reference_knows_the_same_formats():
    assert {record.quant_method for record in FORMATS if record.is_quantized} == CODECS.keys()


def test_finding_a_record():
    assert weight_format("weight_only_int4").group_size == 64
    assert weight_format("weight_only_int8").group_size == -1
    for record in FORMATS:
        assert pickle.loads(pickle.dumps(record)) is record
    with pytest.raises(ValueError, match=r"quant_method must be one of.*'int3'"):
        weight_format("int3")
    with pytest.raises(ValueError, match=r"group_size must be one of.*100"):
        weight_format("weight_only_int8", 100)
