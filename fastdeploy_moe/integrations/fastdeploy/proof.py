"""Proves that we compute what FastDeploy's method does, for one layer and one kind of call."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from .agreement import (
    FP8_ACTIVATIONS,
    SIXTEEN_BIT,
    require_agreement,
    require_same_weights,
    row_products,
)
from .call import FP8, Call
from .probes import MAGNITUDES
from .verdicts import Refused, Unproved

# Two sizes an octave, an even and an odd one: 1, 2, 3, 4, 7, 8, 13, 16, 25, 32...
_LADDER = sorted({1, 2, *(size for n in range(30) for size in (4 << n, (3 << n) + bool(n)))})
_FEWEST_COVERING_ROWS = 64


@dataclass(frozen=True)
class Proof:
    """Calls up to the size `reach` can be served by `plan`."""

    reach: int = 0
    plan: Any = None
    worst_error: float = 0.0


def extend(proof: Proof, call: Call) -> Proof:
    """A proof that reaches the call's size. Raises `Refused` if there is none.

    No long probe is longer than the call, so the device has the memory for it.
    """
    try:
        call.check()
        with paddle.no_grad():
            return _climb(proof, call)
    except Refused:
        raise
    except MemoryError as error:
        raise Unproved("the device has no memory for a probe") from error
    except Exception as error:  # Nothing that a made-up input causes may stop the server.
        raise Refused(f"a probe raised {type(error).__name__}", str(error).strip()) from error


def _climb(proof: Proof, call: Call) -> Proof:
    covering = max(call.covering_size(), _FEWEST_COVERING_ROWS)
    reach = max(call.size, covering)
    sizes = [covering, *(size for size in _LADDER if size < reach), call.size]
    for size in dict.fromkeys(size for size in sizes if size > proof.reach):
        proof = _probe(proof, call, size, is_covering=size == covering)
    return replace(proof, reach=reach)


def _probe(proof: Proof, call: Call, size: int, is_covering: bool) -> Proof:
    """Short batches take several turns, so that each size meets every magnitude."""
    trials = [call.probe(size, turn) for turn in range(math.ceil(len(MAGNITUDES) / size))]
    plan = trials[0].plan if proof.plan is None else proof.plan
    if any(trial.plan != plan for trial in trials):
        raise Refused("what it does besides computing depends on the size of its input")
    is_fp8 = call.quant_method == FP8
    products = np.hstack([row_products(trial.ours, trial.theirs) for trial in trials])
    tolerance = FP8_ACTIVATIONS if is_fp8 else SIXTEEN_BIT
    error = require_agreement(products, call.dtype, tolerance, f"at size {size}")
    if is_fp8 and is_covering:
        require_same_weights(trials[0].ours, trials[0].theirs, trials[0].terms)
    return replace(proof, plan=plan, worst_error=max(proof.worst_error, error))
