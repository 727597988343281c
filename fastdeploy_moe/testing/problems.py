"""Seeded random arguments for every op."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import Array
from ..activations import Activation
from ..experts import ExpertWeights
from ..formats import NO_GROUPS, weight_format
from .weights import fields_of, is_transposed, map_arrays, normal, random_experts

Arguments = dict[str, Any]

MATRIX_OPS = ("moe_experts", "moe_expert_ffn", "moe_shared_expert", "fused_expert_moe")
OPS = (
    "moe_route",
    "moe_topk_select",
    "noaux_tc",
    "moe_expert_dispatch",
    "moe_expert_reduce",
    "moe_align_block_size",
    *MATRIX_OPS,
)


def floats(values: ArrayLike) -> Array:
    return np.array(values, np.float32)


def ints(values: ArrayLike) -> Array:
    return np.array(values, np.int32)


@dataclasses.dataclass
class Problem:
    """The sizes and options of a call. `arguments` draws the rest."""

    tokens: int = 5
    hidden: int = 64
    width: int = 64
    experts: int = 4
    top_k: int = 2
    dtype: Any = "bfloat16"
    activation: Activation | str = "swiglu"
    biases: bool = False
    quant_method: str = "none"
    group_size: int = NO_GROUPS
    skew: float = 0.0  # the spread of the experts' mean logits
    counts: tuple[int, ...] | None = None  # rows for each expert; replaces tokens, experts, top_k
    seed: int = 0
    layout: str = "kn"  # one of LAYOUTS
    shared_width: int = 0  # of moe_block's shared expert
    zero_points: bool = False
    column_scales: str = "column"  # or "half" or "matrix"
    down_group_size: int | None = None  # if the second matrix has another

    def __post_init__(self) -> None:
        if self.counts is not None:
            self.tokens, self.experts, self.top_k = sum(self.counts), len(self.counts), 1
        self.dtype = np.dtype(self.dtype)
        self.rng = np.random.default_rng(self.seed)

    def __str__(self) -> str:
        shown = [f"T{self.tokens}-H{self.hidden}-I{self.width}-E{self.experts}-k{self.top_k}"]
        for field in dataclasses.fields(self)[5:]:
            value = getattr(self, field.name)
            if value != field.default:
                shown.append(field.name if value is True or field.name == "counts" else str(value))
        return "-".join(shown)

    def but(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    def arguments(self, op: str, **overrides: Any) -> Arguments:
        """Keyword arguments for the op, the same ones each time. The arrays are the caller's."""
        return dict(map_arrays(_own_copy, self.views(op)) | overrides)

    def views(self, op: str) -> Arguments:
        """`arguments` as read-only views, which are quick to make at any size."""
        return dict(getattr(self.but(), f"_{op}")())

    @property
    def _positive(self) -> bool:
        """A sum of a few terms can cancel to nothing, and then no rounding is within 1% of it."""
        ungated = Activation.of(self.activation).columns_per_feature == 1
        return self.hidden < 32 or self.width < (32 if ungated or "fp8" in self.quant_method else 8)

    @property
    def _row_size(self) -> float:
        """Large enough for an activation's limits and caps to matter."""
        return 4.0 if Activation.of(self.activation).parameters else 1.0

    def _values(self, shape: tuple[int, ...], size: float) -> Array:
        return normal(self.rng, shape, self.dtype, size, self._positive)

    def _rows(self, count: int) -> Array:
        return self._values((count, self.hidden), self._row_size)

    def _logits(self) -> Array:
        logits = self.rng.standard_normal((self.tokens, self.experts), np.float32)
        return logits + self.skew * self.rng.standard_normal(self.experts, np.float32)

    def _routing_bias(self) -> Array | None:
        return (
            self.rng.standard_normal(self.experts, np.float32) / self.experts
            if self.biases
            else None
        )

    def _ids(self) -> Array:
        if self.counts is not None:
            return ints(self.rng.permutation(np.repeat(range(self.experts), self.counts))[:, None])
        return ints(np.argpartition(-self._logits(), self.top_k - 1)[:, : self.top_k])

    def _slot_weights(self) -> Array:
        return floats(self.rng.uniform(0.1, 1, (self.tokens, self.top_k)))

    def _bias(self, outputs: int) -> Array | None:
        return self._values((self.experts, outputs), 0.5) if self.biases else None

    def _experts(self, count: int, biased: int = 0) -> ExpertWeights:
        """The first `biased` projections have a bias, if the problem has any."""
        experts = random_experts(
            self.rng,
            count,
            self.hidden,
            self.width,
            self.dtype,
            weight_format(self.quant_method, self.group_size, self.zero_points),
            self.activation,
            self.layout,
            self._positive,
            self.column_scales,
            weight_format(
                self.quant_method, self.down_group_size or self.group_size, self.zero_points
            ),
        )
        columns = Activation.of(self.activation).columns_per_feature * self.width
        return dataclasses.replace(
            experts,
            up_gate_proj_bias=self._bias(columns) if biased > 0 else None,
            down_proj_bias=self._bias(self.hidden) if biased > 1 else None,
        )

    def _weights(self, count: int, biased: int = 0) -> Arguments:
        """One by one, unless they have something that only the record can state."""
        experts = self._experts(count, biased)
        extras = (experts.layout, experts.down_proj_zero_point, experts.down_proj_global_scale)
        if any(extra is not None for extra in extras):
            return {"up_gate_proj_weight": experts}
        return {name: value for name, value in fields_of(experts).items() if value is not None}

    def _exact_router(self, x: Array, step: float) -> tuple[Array, Array]:
        """x and a gate on grids where float32 logits are exact, so no near tie goes either way."""
        gate = self.rng.integers(-8, 9, (self.hidden, self.experts)) * step
        return (np.round(x.astype(np.float32) * 16) / 16).astype(self.dtype), floats(gate)

    def _moe_route(self) -> Arguments:
        return {
            "gating_output": self._logits(),
            "top_k": self.top_k,
            "correction_bias": self._routing_bias(),
        }

    def _moe_topk_select(self) -> Arguments:
        return {
            "gating_logits": self._logits(),
            "bias": self._routing_bias(),
            "moe_topk": self.top_k,
            "apply_norm_weight": True,
            "enable_softmax_top_k_fused": False,
        }

    def _noaux_tc(self) -> Arguments:
        scores = 1 / (1 + np.exp(-self._logits()))
        return {
            "scores": scores,
            "scores_with_bias": scores + self.rng.standard_normal(self.experts, np.float32) / 8,
            "n_group": 1,
            "topk_group": 1,
            "topk": self.top_k,
            "renormalize": True,
            "routed_scaling_factor": 2.5,
        }

    def _moe_expert_dispatch(self) -> Arguments:
        return {
            "input": self._rows(self.tokens),
            "gating_output": self._logits(),
            "gating_correction_bias": self._routing_bias(),
            "w4a8_in_scale": None,
            "moe_topk": self.top_k,
        }

    def _moe_expert_reduce(self) -> Arguments:
        rows = self.tokens * self.top_k
        return {
            "ffn_out": self._rows(rows),
            "top_k_weight": self._slot_weights(),
            "permute_indices_per_token": ints(self.rng.permutation(rows)).reshape(self.top_k, -1),
            "top_k_indices": self._ids(),
            "down_proj_bias": self._bias(self.hidden),
        }

    def _moe_align_block_size(self) -> Arguments:
        return {"topk_ids": self._ids(), "num_experts": self.experts, "block_size": 4}

    def _moe_experts(self) -> Arguments:
        return {
            "x": self._rows(self.tokens),
            "topk_idx": self._ids(),
            "topk_weight": self._slot_weights(),
            **self._weights(self.experts, biased=2),
        }

    def _moe_expert_ffn(self) -> Arguments:
        counts = np.bincount(self._ids().ravel(), minlength=self.experts)
        return {
            "permute_input": self._rows(self.tokens * self.top_k),
            "tokens_expert_prefix_sum": counts.cumsum(),
            **self._weights(self.experts, biased=1),
        }

    def _moe_shared_expert(self) -> Arguments:
        return {"x": self._rows(self.tokens), **self._weights(1)}

    def _fused_expert_moe(self) -> Arguments:
        arguments = self._moe_experts()
        for name in ("topk_idx", "topk_weight", "activation"):
            del arguments[name]
        x, gate = self._exact_router(arguments.pop("x"), 1 / 32)
        return {
            "input": x,
            "gate_weight": gate,
            "up_gate_proj_bias": None,
            "down_proj_bias": None,
            "up_gate_proj_scale": None,
            "down_proj_scale": None,
            "moe_topk": self.top_k,
            "norm_topk_prob": True,
            "group_moe": False,
        } | arguments

    def _moe_block(self) -> Arguments:
        # Logits of about 1, which no scoring saturates.
        step = 2.0 ** -round(math.log2(5 * self._row_size * self.hidden**0.5))
        x, gate = self._exact_router(self._rows(self.tokens), step)
        shared = self.but(width=self.shared_width, seed=self.seed + 1)
        return {
            "x": x,
            "gate_weight": gate,
            "experts": self._experts(self.experts, biased=2),
            "top_k": self.top_k,
            "gate_bias": floats(self.rng.integers(-8, 9, self.experts) / 8)
            if self.biases
            else None,
            "shared": shared._experts(1) if self.shared_width else None,
        }


def _own_copy(array: Array) -> Array:
    return array.swapaxes(1, 2).copy().swapaxes(1, 2) if is_transposed(array) else array.copy()
