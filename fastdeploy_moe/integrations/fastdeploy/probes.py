"""Made-up inputs. A server's first calls are warm-ups, whose own inputs may prove nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from ..._bindings import Tensor
from .verdicts import Refused

# Rows take these in turn. The largest shows a clamp, and the smallest an added constant, and
# float16 holds the results of both.
MAGNITUDES = (1.0, 16.0, 0.25, 4.0)
_DISTINCT_ROWS = 256
_FP8_BLOCK = 128
_PEAK = 3.5  # 448 / 128: a block with this largest value has a power of two as its scale
_DISTINCT_LOGITS = 1024
_TIE_MARGIN = 0.01


def on_device_of(like: Tensor, values: NDArray[Any], dtype: Any = None) -> Tensor:
    tensor = paddle.to_tensor(values, place=like.place)
    return tensor if dtype is None else tensor.astype(dtype)


@functools.lru_cache(maxsize=2)
def _random_rows(width: int) -> NDArray[np.float32]:
    """Normal values that FP8 holds exactly, so that less rounding stands between two results."""
    # Paddle's generator is left alone, since the server samples from it.
    rows = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, width), np.float32)
    rows = np.clip(rows, -_PEAK, _PEAK).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    rows[:, ::_FP8_BLOCK] = np.copysign(_PEAK, rows[:, ::_FP8_BLOCK])
    return rows * np.resize(np.array(MAGNITUDES, np.float32), _DISTINCT_ROWS)[:, None]


def rows_like(like: Tensor, count: int, turn: int) -> Tensor:
    """A new [count, H] tensor, the same for the same arguments."""
    places = turn * count + np.arange(min(count, _DISTINCT_ROWS))
    rows = on_device_of(like, _random_rows(like.shape[-1])[places % _DISTINCT_ROWS], like.dtype)
    repeats, rest = divmod(count, len(places))
    return paddle.concat([rows] * repeats + ([rows[:rest]] if rest else []))


def logits_without_ties(like: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """Rows of logits, in float32 but exact in `like`'s dtype, whose experts no rounding changes.

    Two right top-k kernels may settle a tie differently.
    """
    random = np.random.default_rng(1)
    shape = (_DISTINCT_LOGITS, like.shape[-1])
    values = random.standard_normal(shape) * random.uniform(0.5, 3, (_DISTINCT_LOGITS, 1))
    logits = on_device_of(like, values.astype(np.float32), like.dtype).astype("float32")
    nudge = on_device_of(like, _TIE_MARGIN * random.standard_normal(shape, np.float32))
    plain, raised, lowered = (
        np.sort(choose(rows).numpy()) for rows in (logits, logits + nudge, logits - nudge)
    )
    clear = np.flatnonzero(((plain == raised) & (plain == lowered)).all(axis=1))
    if not clear.size:
        raise Refused("every probe of its routing ends in a tie")
    return paddle.index_select(logits, on_device_of(like, clear))
