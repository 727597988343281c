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
# On matrix_of(), a little above what each fit reaches.
FITTED_ERRORS = {
    weight_format("weight_only_int4", 32): 0.096,
    weight_format("weight_only_int4", 64): 0.109,
    weight_format("weight_only_int4", 128): 0.12,
    weight_format("weight_only_int4", 32, True): 0.088,
    weight_format("weight_only_int4", 64, True): 0.103,
    weight_format("weight_only_int4", 128, True): 0.115,
    weight_format("weight_only_int4", -1, True): 0.125,
    weight_format("mxfp4"): 0.12,
    weight_format("nvfp4"): 0.087,
}


def matrix_of(dtype, inputs=384, outputs=384, size=1.0):
    rng = np.random.default_rng(0)
    sizes = size * rng.uniform(0.5, 2, (inputs, 1)) * rng.uniform(0.5, 2, outputs)
    return (rng.standard_normal((inputs, outputs)) * sizes).astype(dtype)


def stack_of(record, matrix):
    return [part[None] for part in record.quantize("w", matrix).values()]


def restored(record, parts, inputs=None):
    names = [suffix[1:] for suffix in record.tensors][2:]
    others = dict(zip(names, parts[2:], strict=True))
    return reference.dequantize(*parts[:2], record.quant_method, inputs=inputs, **others)[0]


def relative_error(record, matrix):
    exact = matrix.astype(np.float64)
    errors = restored(record, stack_of(record, matrix), len(matrix)) - exact
    return np.linalg.norm(errors) / np.linalg.norm(exact)


@each_quantized
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_quantising_gives_the_declared_tensors_and_the_references_values(record, dtype):
    matrix = matrix_of(dtype)
    matrix[:, 3] = 0
    parts = stack_of(record, matrix)
    declared = [(s.shape, s.dtype or dtype.name) for s in record.specs("w", 1, 384, 384).values()]
    assert [(part.shape, part.dtype.name) for part in parts] == declared

    if record in FITTED_ERRORS:
        assert not restored(record, parts)[:, 3].any()
        assert relative_error(record, matrix) < FITTED_ERRORS[record]
        return
    expected = reference.quantize(matrix[None], record.quant_method, record.group_size)
    used = expected[1] != 0  # a column of zeros may have any scale
    assert_same_bits(parts[1][used], expected[1][used])
    # The reference divides in float64, so a tie may go the other way: just as far.
    errors = [np.abs(restored(record, p) - matrix.astype(np.float64)) for p in (parts, expected)]
    np.testing.assert_allclose(*errors, atol=1e-5)


@pytest.mark.parametrize("record", FITTED_ERRORS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 1e-30), (BF16, 1e30), (FP16, 2e-5), (FP16, 3000)], ids=str
)
def test_a_fit_holds_at_any_size(record, dtype, size):
    assert relative_error(record, matrix_of(dtype, 128, 64, size)) < FITTED_ERRORS[record] * 1.05


@pytest.mark.parametrize("record", FITTED_ERRORS, ids=str)
def test_a_fit_keeps_outliers_and_weights_of_one_sign(record):
    matrix = np.abs(matrix_of(FP32, 128, 64)) * np.resize([1, -1], 64).astype(FP32)
    assert relative_error(record, matrix) < FITTED_ERRORS[record]
    matrix[5] = 500
    np.testing.assert_allclose(restored(record, stack_of(record, matrix))[5], 500, rtol=0.05)


@pytest.mark.parametrize("record", [f for f in FITTED_ERRORS if f.size_multiple < 64], ids=str)
def test_sizes_that_fill_no_tile(record):
    matrix = matrix_of(BF16, 5 * record.size_multiple, 9 * record.size_multiple)
    assert relative_error(record, matrix) < FITTED_ERRORS[record] * 1.05


@pytest.mark.parametrize(
    ("bits", "largest", "group_size"), [(8, 127, -1), (8, 127, 64), (4, 7, -1)]
)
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
    assert weight_format("weight_only_int4").group_size == 32
    assert weight_format("weight_only_int8").group_size == -1
    for record in FORMATS:
        assert pickle.loads(pickle.dumps(record)) is record
    with pytest.raises(ValueError, match=r"quant_method must be one of.*'int3'"):
        weight_format("int3")
    with pytest.raises(ValueError, match=r"group_size must be one of.*100"):
        weight_format("weight_only_int8", 100)
    with pytest.raises(ValueError, match="'mxfp4' has no zero points"):
        weight_format("mxfp4", zero_points=True)
