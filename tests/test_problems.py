"""The generator of random problems."""

import tracemalloc

import numpy as np
import pytest
from support.problems import LAYOUTS

from fastdeploy_moe import reference
from fastdeploy_moe.formats import FORMATS
from fastdeploy_moe.reference.experts import Projection
from fastdeploy_moe.testing import random_experts
from fastdeploy_moe.testing.weights import PERIOD, is_transposed, periodic


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (7,), (3, 4, 5), (9, 700, 500), (2, PERIOD)])
def test_no_two_rows_of_a_periodic_view_agree_anywhere(shape):
    view = periodic(np.arange, shape)
    assert view.shape == shape
    assert np.diff(np.sort(view, axis=0), axis=0).all()


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_experts_differ_and_keep_the_size_of_their_inputs(weight_format):
    experts = random_experts(np.random.default_rng(0), 3, 512, 512, weight_format=weight_format)
    first, *others = (Projection(experts, "down_proj").matrix(expert, 512) for expert in range(3))
    assert 0.8 < np.sqrt(512 * np.mean(first**2)) < 1.25
    assert all(reference.row_errors(other, first).min() > 0.5 for other in others)


def test_a_large_stack_costs_a_fraction_of_its_size():
    tracemalloc.start()
    experts = random_experts(np.random.default_rng(0), 256, 7168, 256)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < experts.up_gate_proj_weight.nbytes / 50


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_reaches_the_op_as_a_view(backend, layout):
    experts = random_experts(np.random.default_rng(0), 2, 8, 6, layout=layout)
    for name in ("up_gate_proj", "down_proj"):
        array = getattr(experts, f"{name}_weight")
        tensor = backend.tensor(array)
        assert is_transposed(array) == (name in LAYOUTS[layout][1]) == (not tensor.is_contiguous())
        np.testing.assert_array_equal(backend.to_numpy(tensor), array)
