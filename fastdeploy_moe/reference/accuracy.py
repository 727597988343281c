"""How far a result is from the reference."""

import numpy as np

from .arrays import Array, real_rows


def row_errors(actual: Array, expected: Array) -> Array:
    """Each row's relative L2 error. One figure for a whole tensor would hide a bad row.

    A zero row must be matched exactly, and a NaN on either side is an infinite error.
    """
    actual, expected = real_rows(actual), real_rows(expected)
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(actual - expected, axis=1)
        errors = np.where(distance == 0, 0.0, distance / np.linalg.norm(expected, axis=1))
    return np.where(np.isnan(errors), np.inf, errors)
