"""The array conventions that the reference's modules share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def as_rows(array: Array) -> Array:
    """[T,X] for both [T,X] and [B,S,X]."""
    return array.reshape(-1, array.shape[-1])


def real_rows(array: Array) -> Array:
    return as_rows(array).astype(np.float64)
