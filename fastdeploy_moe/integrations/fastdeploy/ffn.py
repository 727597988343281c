"""`compute_ffn`: the experts alone, on rows that FastDeploy has sorted or exchanged."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from ..._bindings import Tensor
from ...ops import moe_expert_ffn, moe_expert_reduce
from . import isolation, probes
from .call import Call, Replacement, Trial
from .verdicts import Refused

_LOW_LATENCY, _ESTIMATE = "used_in_ep_low_latency", "estimate_total_token_nums"
_SCALE, _LONGEST = "dequant_scale", "max_tokens_per_expert"
_PROBED_ROWS_PER_EXPERT = 8


class FfnCall(Call):
    """Packed rows are [R,H] with prefix sums. Low-latency ones are [E,M,H] with counts."""

    LEADING = ("rows", "counts", "expert_of_row")
    # FastDeploy passes the last two in every format, but only w4afp8 reads them.
    OPTIONAL = (_LOW_LATENCY, _ESTIMATE, _SCALE, _LONGEST)

    @property
    def is_low_latency(self) -> bool:
        return bool(self.arguments.get(_LOW_LATENCY))

    @property
    def kind(self) -> tuple[Any, ...]:
        return super().kind, self.is_low_latency, _estimate(self.arguments) >= 0

    @property
    def size(self) -> int:
        # A rank that has no tokens of its own still gets rows from the others.
        return max(_estimate(self.arguments), 1) if self.is_low_latency else super().size

    def traits(self) -> list[str]:
        return ["low-latency" if self.is_low_latency else "packed"]

    def check(self) -> None:
        super().check()
        # Counts of the wrong meaning would send FastDeploy's kernels out of bounds in a probe.
        counts = self.arguments["counts"].numpy()
        if self.is_low_latency:
            fits = len(self.shape) == 3 and counts.shape == self.shape[:1]
        else:
            fits = len(self.shape) == 2 and counts.ndim == 1 and (np.diff(counts) >= 0).all()
        if not fits or counts.min() < 0 or counts.max() > self.shape[-2]:
            raise Refused("its rows are in a layout that the plug-in does not know")

    def replacement(self, plan: Any) -> Replacement:
        experts, is_low_latency = self.experts(), self.is_low_latency
        bias, experts = experts.down_proj_bias, dataclasses.replace(experts, down_proj_bias=None)

        def run_ffn(arguments: dict[str, Any]) -> Tensor:
            output = moe_expert_ffn(
                arguments["rows"],
                arguments["counts"],
                experts,
                used_in_ep_low_latency=is_low_latency,
                estimate_total_token_nums=_estimate(arguments),
            )
            return output if bias is None else _add_bias(output, bias, arguments["expert_of_row"])

        return run_ffn

    def covering_size(self) -> int:
        return _PROBED_ROWS_PER_EXPERT * int(self.arguments["counts"].shape[0])

    def probe(self, size: int, turn: int) -> Trial:
        counts = self._made_up_counts(size, turn)
        arguments = self._made_up_arguments(counts, size, turn)
        ours = self._used_rows(self.replacement(())(arguments), counts)
        with isolation.alone():
            theirs = self.run_theirs(self.original, arguments)
        return Trial(ours, self._used_rows(theirs, counts), plan=())

    def _made_up_counts(self, size: int, turn: int) -> NDArray[np.int64]:
        experts = self.arguments["counts"].shape[0]
        counts = np.random.default_rng([size, turn]).multinomial(size, [1 / experts] * experts)
        if self.is_low_latency:
            # The estimate is only a guess, so one expert gets all the rows that it has room for.
            counts[size % experts] = self.shape[1]
            counts = np.minimum(counts, self.shape[1])
        return counts

    def _made_up_arguments(self, counts: NDArray[np.int64], size: int, turn: int) -> dict[str, Any]:
        if self.is_low_latency:
            rows = probes.rows_like(self.rows, len(counts) * self.shape[1], turn).reshape(
                self.shape
            )
            expert_of_row = np.indices(self.shape[:2])[0]
        else:
            rows = probes.rows_like(self.rows, size, turn)
            expert_of_row = np.repeat(np.arange(len(counts)), counts)
        arguments = self.arguments | {"rows": rows}
        if _estimate(self.arguments) >= 0:
            arguments[_ESTIMATE] = size
        values: dict[str, NDArray[Any]] = {
            "counts": counts if self.is_low_latency else counts.cumsum(),
            "expert_of_row": expert_of_row,
            _SCALE: np.full(expert_of_row.size, 3.0),  # not 1, so that any use of it shows
            _LONGEST: counts.max(keepdims=True),
        }
        for name, value in values.items():
            if (given := arguments.get(name)) is not None:
                arguments[name] = probes.on_device_of(given, value, given.dtype)
        return arguments

    def _used_rows(self, output: Tensor, counts: NDArray[np.int64]) -> Tensor:
        if not self.is_low_latency:
            return output
        if tuple(output.shape) != self.shape:
            raise Refused("its result has another shape or dtype")
        return paddle.concat(
            [output[e, :count] for e, count in enumerate(counts.tolist()) if count]
        )


def _estimate(arguments: dict[str, Any]) -> int:
    estimate = arguments.get(_ESTIMATE)
    return estimate if isinstance(estimate, int) else -1


def _add_bias(rows: Tensor, bias: Tensor, expert_of_row: Tensor) -> Tensor:
    """A reduce with one slot a row does it in one pass."""
    count = rows.shape[0]
    weights, places = paddle.ones([count, 1], "float32"), paddle.arange(count, dtype="int32")
    return moe_expert_reduce(rows, weights, places.unsqueeze(0), expert_of_row.unsqueeze(1), bias)
