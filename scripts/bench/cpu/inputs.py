"""Draws a problem's weights and batches, in the form that the runners take."""

from __future__ import annotations

from typing import Any

from fastdeploy_moe import ExpertWeights, reference
from fastdeploy_moe.testing import Problem
from fastdeploy_moe.testing.weights import fields_of, map_arrays, memory_under

from .runners import Batch, Bits, Weights


def _bits(array: Any) -> Bits:
    return Bits(memory_under(array).tobytes(), array.dtype.name, array.shape, array.strides)


def experts_of(problem: Problem) -> ExpertWeights:
    experts: ExpertWeights = problem.views("moe_block")["experts"]
    return experts


def weights_of(problem: Problem) -> Weights:
    return fields_of(map_arrays(_bits, experts_of(problem)))


def batch_of(problem: Problem, tokens: int, seed: int = 0) -> Batch:
    """Tokens with a renormalised softmax routing."""
    # The weights have seed 0, with which a token would be a copy of a row of theirs.
    drawn = problem.but(tokens=tokens, seed=1 + seed).views("moe_expert_dispatch")
    x, logits = drawn["input"], drawn["gating_output"]
    ids, weights = reference.moe_route(logits, problem.top_k, renormalize=True)
    return Batch(*map(_bits, (x, logits, ids.copy(), weights.astype("float32"))))
