"""Whether two results differ by no more than their format's rounding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from ..._bindings import Tensor
from .verdicts import Refused, Unproved

_CHUNK_ROWS = 1024  # so that the float32 copies take little of the device's memory


class Tolerance(NamedTuple):
    """Relative L2 errors of the worst row and of the mean one."""

    worst: float
    mean: float


SIXTEEN_BIT = Tolerance(worst=0.02, mean=0.01)
# FastDeploy rounds the activations to FP8, which moves a probed row by about 2.6%, and so may we.
FP8_ACTIVATIONS = Tolerance(worst=0.1, mean=0.05)
_WEIGHT_TOLERANCE = 0.02


def row_products(ours: Tensor, theirs: Tensor) -> NDArray[np.float64]:
    """[4, rows]: the means of a·a, b·b, a·b and (a - b)², for rows a of ours and b of theirs."""
    if not isinstance(theirs, paddle.Tensor) or _form(theirs) != _form(ours):
        raise Refused("its result has another shape or dtype")
    chunks = []
    for start in range(0, ours.shape[0], _CHUNK_ROWS):
        a, b = (rows[start : start + _CHUNK_ROWS].astype("float32") for rows in (ours, theirs))
        pairs = ((a, a), (b, b), (a, b), (a - b, a - b))
        chunks.append(paddle.stack([(left * right).mean(axis=-1) for left, right in pairs]))
    return np.asarray(paddle.concat(chunks, axis=1).numpy(), np.float64)


def are_equal(ours: Tensor, theirs: Tensor) -> bool:
    """In value, whatever their dtypes. Rows of ours that are not finite do not count."""
    if not isinstance(theirs, paddle.Tensor) or theirs.shape != ours.shape:
        return False
    own, _, _, distance = row_products(ours, theirs.astype(ours.dtype))
    return not distance[np.isfinite(own)].any()


def require_agreement(
    products: NDArray[np.float64], dtype: paddle.dtype, tolerance: Tolerance, where: str
) -> float:
    """Returns the worst row's error. A row that both overflow, or both underflow, shows nothing."""
    ours, theirs, _, distance = products
    smallest = float(paddle.finfo(dtype).smallest_normal) ** 2
    overflows = ~np.isfinite(ours) & ~np.isfinite(theirs)
    telling = ~overflows & ~((ours <= smallest) & (theirs <= smallest))
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.sqrt(distance / ours)[telling], nan=np.inf, posinf=np.inf)
    if errors.size and (errors.max() > tolerance.worst or errors.mean() > tolerance.mean):
        detail = f"{where}, the mean row by {errors.mean():.1%} and the worst by {errors.max():.1%}"
        raise Refused("its result differs from ours", detail)
    if 2 * errors.size < len(ours):
        raise Unproved("its weights give only zeros or NaN so far")
    return float(errors.max())


def require_same_weights(ours: Tensor, theirs: Tensor, terms: Iterable[Tensor]) -> None:
    """Finds other routing weights behind FP8's noise.

    Rounding points in every direction, but a wrong weight moves a row along its expert's output.
    """
    shifts = np.zeros(ours.shape[0])
    with np.errstate(all="ignore"):
        for term in terms:
            (square, whole, with_ours, _), (_, _, with_theirs, _) = (
                row_products(term, rows) for rows in (ours, theirs)
            )
            shifts += np.nan_to_num((with_theirs - with_ours) ** 2 / (square * whole), posinf=0)
    if (shift := np.sqrt(shifts).mean()) > _WEIGHT_TOLERANCE:
        raise Refused("it weighs its experts differently", f"the mean row by {shift:.1%}")


def _form(tensor: Tensor) -> tuple[list[int], paddle.dtype]:
    return tensor.shape, tensor.dtype
