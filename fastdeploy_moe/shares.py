"""Which part of a layer each rank holds. Needs no Paddle: it slices arrays of any framework."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import Array
from .config import FP8, FP8_BLOCK, INTEGER_TILE, ROUTER_PARAMETERS, LayerConfig

MODES = ("expert", "tensor", "all_to_all")
# The kernels are fastest on round widths, which is worth leaving the busiest rank this much more.
_ROUND_WIDTHS = (128, 64, 8)
_TOLERATED_EXCESS = 1.125


def _split(size: int, ranks: int, step: int = 1) -> list[range]:
    """Consecutive parts, as even as cuts at multiples of `step` allow. The last may be empty."""
    each, extra = divmod(math.ceil(size / step), ranks)
    cuts = [min((rank * each + min(rank, extra)) * step, size) for rank in range(ranks + 1)]
    return [range(cuts[rank], cuts[rank + 1]) for rank in range(ranks)]


def _split_width(width: int, ranks: int, step: int) -> list[range]:
    finest = _split(width, ranks, step)
    for round_step in _ROUND_WIDTHS:
        parts = _split(width, ranks, math.lcm(step, round_step))
        if parts[-1] and len(parts[0]) <= _TOLERATED_EXCESS * len(finest[0]):
            return parts
    return finest


def _group_size(scale: Any, width: int) -> int:
    """How many of the down matrix's inputs share one integer scale."""
    if scale.ndim == 2 or scale.shape[1] == 1:
        return width
    return 64 if scale.shape[1] * 64 == width else 128


def group_size_of(config: LayerConfig, tensors: Mapping[str, Any]) -> int:
    """The `group_size` of a layer's integer weights, as far as it limits where I can be cut."""
    return max(
        _group_size(scale, width) % width or -1
        for prefix, width in _widths(config).items()
        if (scale := tensors.get(f"{prefix}down_proj_weight_scale")) is not None
    )


def _widths(config: LayerConfig) -> dict[str, int]:
    return {"": config.moe_intermediate_size, "shared_": config.shared_intermediate_size}


def _check_placement(placement: Sequence[int], experts: int, ranks: int) -> tuple[int, ...]:
    owners = tuple(placement)
    if not all(isinstance(owner, numbers.Integral) for owner in owners):
        raise TypeError(f"placement must be a sequence of ints, but is {placement!r}")
    if len(owners) != experts or set(owners) != set(range(ranks)):
        raise ValueError(
            f"placement must give each of the {experts} experts a rank, and use every rank from 0 "
            f"to {ranks - 1}, but has {len(owners)} entries with the ranks {sorted(set(owners))}"
        )
    return tuple(map(int, owners))


def split_experts(experts: int, ranks: int) -> list[range]:
    if not 1 <= ranks <= experts:
        raise ValueError(f"{experts} experts can be spread over 1 to {experts} ranks, not {ranks}")
    return _split(experts, ranks)


@dataclass(frozen=True)
class Share:
    """The part of a layer that one rank holds."""

    config: LayerConfig  # of the whole layer
    mode: str
    rank: int
    owners: tuple[int, ...] | None  # each expert's rank, unless every rank has a slice of each
    width: range  # of the routed experts' I
    shared_width: range

    @classmethod
    def of(
        cls,
        config: LayerConfig,
        rank: int,
        ranks: int,
        mode: str = "expert",
        placement: Sequence[int] | None = None,
        quant_method: str = "none",
        group_size: int = -1,
    ) -> Share:
        """`placement` gives each expert's rank. The format limits where I can be cut."""
        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, but is {mode!r}")
        if not 0 <= rank < ranks:
            raise ValueError(f"rank must be 0 to {ranks - 1}, but is {rank}")

        step = {"none": 1, FP8: FP8_BLOCK}.get(quant_method, max(group_size, INTEGER_TILE))

        def can_cut(width: int) -> bool:
            # With swiglu the up half starts at I, and an FP8 block must not straddle that seam.
            return quant_method != FP8 or config.activation != "swiglu" or width % step == 0

        full, shared = _widths(config).values()
        if mode == "all_to_all":  # each rank needs the whole shared expert for its own tokens
            shared_width = range(shared)
        else:
            shared_width = _split_width(shared, ranks, step if can_cut(shared) else shared)[rank]

        if mode != "tensor":
            parts = split_experts(config.num_experts, ranks)
            if placement is None:
                placement = [owner for owner, part in enumerate(parts) for _ in part]
            owners = _check_placement(placement, config.num_experts, ranks)
            return cls(config, mode, rank, owners, range(full), shared_width)

        if placement is not None:
            raise ValueError("placement must be None with mode 'tensor', which splits every expert")
        parts = _split_width(full, ranks, step)
        if ranks > 1 and not can_cut(full):
            raise ValueError(
                f"mode 'tensor' needs moe_intermediate_size to be a multiple of {step} for {FP8}, "
                f"but at {full} one block holds the last gate and the first up columns"
            )
        if not parts[-1]:
            raise ValueError(
                f"mode 'tensor' can cut {quant_method!r} weights only at multiples of {step}, so "
                f"moe_intermediate_size = {full} serves at most {math.ceil(full / step)} ranks, "
                f"not {ranks}"
            )
        return cls(config, mode, rank, None, parts[rank], shared_width)

    @property
    def experts(self) -> list[int]:
        every = range(self.config.num_experts)
        return [e for e in every if self.owners is None or self.owners[e] == self.rank]

    @property
    def expert_map(self) -> Array:
        """For `moe_experts`: each expert's index in this share, or -1."""
        indices = np.full(self.config.num_experts, -1, np.int32)
        indices[self.experts] = range(len(self.experts))
        return indices

    def holds(self, name: str) -> bool:
        if name.startswith("shared_"):
            return bool(self.shared_width)
        # Slices of I are summed, and the down bias must count once.
        return name != "down_proj_bias" or self.mode != "tensor" or self.rank == 0

    def take(self, name: str, tensor: Any, quant_method: str) -> Any:
        """This share of the layer's parameter `name`. It may be a view."""
        if name in ROUTER_PARAMETERS:
            return tensor
        prefix = "shared_" if name.startswith("shared_") else ""
        if not prefix and self.owners is not None:
            return tensor[self.experts]
        part, full = self.shared_width if prefix else self.width, _widths(self.config)[prefix]
        if len(part) == full or name == "down_proj_bias":
            return tensor
        if "up_gate" in name:
            halves = 2 if self.config.activation == "swiglu" else 1
            return _take_up_gate(name, tensor, quant_method, part, full, halves)
        return _take_down(name, tensor, quant_method, part, full)


def _cut(tensor: Any, axis: int, part: range, step: float, halves: int = 1) -> Any:
    """Keeps `part` of I in each half of an axis whose elements each stand for `step` of I."""
    before, after = list(tensor.shape[:axis]), list(tensor.shape[axis + 1 :])
    kept = slice(int(part.start / step), math.ceil(part.stop / step))
    pieces = tensor.reshape([math.prod(before), halves, -1, math.prod(after)])[:, :, kept]
    return pieces.reshape([*before, -1, *after])


def _take_up_gate(
    name: str, tensor: Any, quant_method: str, part: range, full: int, halves: int
) -> Any:
    axis, columns = tensor.ndim - 1, 1
    if name.endswith("weight") and quant_method != "none":
        # weight_quantize interleaves only runs of 2 or 4 columns, so its rows can be sliced.
        axis, columns = 1, 2 if quant_method == "weight_only_int4" else 1
    elif name.endswith("scale") and quant_method == FP8:
        axis, columns = 1, FP8_BLOCK
    return _cut(tensor, axis, part, columns * halves / 2, halves)


def _take_down(name: str, tensor: Any, quant_method: str, part: range, full: int) -> Any:
    is_scale = name.endswith("scale")
    if quant_method == "none":
        return _cut(tensor, 1, part, 1)
    if quant_method == FP8:
        return _cut(tensor, 2, part, FP8_BLOCK if is_scale else 1)
    if is_scale:
        return tensor if tensor.ndim == 2 else _cut(tensor, 1, part, _group_size(tensor, full))
    # Each pair of stored rows is one run of tiles, 128 bytes for every 64 inputs.
    experts, rows, _ = tensor.shape
    pairs = _cut(tensor.reshape([experts, rows // 2, 2 * full]), 2, part, 1 / 2)
    return pairs.reshape([experts, rows, len(part)])
