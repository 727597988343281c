"""The activation of a model is found from its behaviour alone."""

import numpy as np
import pytest

from fastdeploy_moe import Activation
from fastdeploy_moe.activations import FORMULAS, HALVES, INTERLEAVED, UNGATED
from fastdeploy_moe.integrations.probe import find_activation
from fastdeploy_moe.reference.activations import activate

WIDTH = 24


@pytest.mark.parametrize("scale", [1, 0.25])
@pytest.mark.parametrize("name", FORMULAS)
def test_every_formula_is_found_with_its_parameters(name, scale):
    formula = FORMULAS[name]
    parameters = {key: round(value * scale, 4) for key, value in formula.parameters.items()}
    for layout in [UNGATED] if formula.layout == UNGATED else [HALVES, INTERLEAVED]:
        given = Activation(name, layout=layout, **parameters)
        found = find_activation(
            lambda hidden, given=given: activate(hidden, given).astype(np.float32),
            WIDTH * given.columns_per_feature,
            WIDTH,
        )
        assert found == given


def test_a_limit_that_few_inputs_reach():
    given = Activation("swiglu_limit", limit=5e4)
    assert find_activation(lambda hidden: activate(hidden, given), 2 * WIDTH, WIDTH) == given


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


LOOKALIKES = {
    "up first": lambda gate, up: silu(up) * gate,
    "scaled": lambda gate, up: silu(gate) * up * 1.001,
    "only the gate clamped": lambda gate, up: silu(np.minimum(gate, 1000)) * up,
    "only up clamped": lambda gate, up: silu(gate) * up.clip(-30, 30),
    "two limits": lambda gate, up: silu(np.minimum(gate, 7)) * up.clip(-7.1, 7.1),
    "product clamped": lambda gate, up: (silu(gate) * up).clip(-6e4, 6e4),
    "one feature differs": lambda gate, up: silu(gate) * up * (np.arange(WIDTH) != 17),
    "ReLU gate": lambda gate, up: np.maximum(gate, 0) * up,
    "NaN": lambda gate, up: gate * np.nan,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_refused(name):
    with pytest.raises(ValueError, match="behaves like none of swiglu"):
        find_activation(lambda x: LOOKALIKES[name](*np.split(x, 2, axis=1)), 2 * WIDTH, WIDTH)
