"""Which part of a layer each rank holds. Needs no Paddle: it slices arrays of any framework."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from .._arrays import Array
from ..activations import HALVES
from ..config import ROUTER_PARAMETERS, SHARED, LayerConfig, LayerFormats
from ..formats import BIAS
from .placement import Owners, Placement, owners_of, split

MODES = ("expert", "tensor", "all_to_all")
# The sizes in which a shard differs from the whole layer.
WIDTHS = ("moe_intermediate_size", "shared_intermediate_size", "shared_expert_gate")
# The kernels are fastest on round widths, which is worth leaving the busiest rank this much more.
_ROUND_WIDTHS = (128, 64, 8)
_TOLERATED_EXCESS = 1.125
_UNQUANTIZED = LayerFormats()


def _split_width(width: int, ranks: int, step: int) -> list[range]:
    finest = split(width, ranks, step)
    for round_step in _ROUND_WIDTHS:
        parts = split(width, ranks, math.lcm(step, round_step))
        if parts[-1] and len(parts[0]) <= _TOLERATED_EXCESS * len(finest[0]):
            return parts
    return finest


def _can_cut(config: LayerConfig, formats: LayerFormats, prefix: str) -> bool:
    """In halves, the up columns start at I, and no block of scales may straddle that seam."""
    in_halves = config.activation_of(prefix).layout == HALVES
    return not in_halves or config.width_of(prefix) % formats.of(prefix).output_block == 0


@dataclasses.dataclass(frozen=True)
class Shard:
    """The part of a layer that one rank holds."""

    config: LayerConfig  # of the whole layer
    mode: str
    rank: int
    owners: Owners | None  # each expert's rank or ranks, unless every rank has a slice of each
    width: range  # of the routed experts' I
    shared_width: range

    @classmethod
    def of(
        cls,
        config: LayerConfig,
        rank: int,
        ranks: int,
        mode: str = "expert",
        placement: Placement | None = None,
        formats: LayerFormats = _UNQUANTIZED,
    ) -> Shard:
        """`placement` gives each expert's ranks. The formats limit where I can be cut."""
        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, but is {mode!r}")
        if not 0 <= rank < ranks:
            raise ValueError(f"rank must be 0 to {ranks - 1}, but is {rank}")

        full, shared = config.moe_intermediate_size, config.shared_intermediate_size
        if mode == "all_to_all":  # each rank needs the whole shared expert for its own tokens
            shared_width = range(shared)
        else:
            step = formats.shared.cut_step if _can_cut(config, formats, SHARED) else shared
            shared_width = _split_width(shared, ranks, step)[rank]

        if mode != "tensor":
            owners = owners_of(placement, config.num_experts, ranks)
            return cls(config, mode, rank, owners, range(full), shared_width)

        if placement is not None:
            raise ValueError("placement must be None with mode 'tensor', which splits every expert")
        step = formats.routed.cut_step
        parts = _split_width(full, ranks, step)
        if ranks > 1 and not _can_cut(config, formats, ""):
            raise ValueError(
                f"mode 'tensor' needs moe_intermediate_size to be a multiple of {step} for "
                f"{formats.routed}, but at {full} one block holds the last gate and the first up "
                "columns"
            )
        if not parts[-1]:
            raise ValueError(
                f"mode 'tensor' can cut weights with {formats.routed} only at multiples of {step}, "
                f"so moe_intermediate_size = {full} serves at most {math.ceil(full / step)} ranks, "
                f"not {ranks}"
            )
        return cls(config, mode, rank, None, parts[rank], shared_width)

    @property
    def experts(self) -> list[int]:
        every = range(self.config.num_experts)
        return [e for e in every if self.rank in self.holders(e)]

    def holders(self, expert: int) -> tuple[int, ...]:
        """The ranks that hold the expert. A slice of I is on this rank alone."""
        entry = self.rank if self.owners is None else self.owners[expert]
        return entry if isinstance(entry, tuple) else (entry,)

    @property
    def replicas(self) -> dict[int, tuple[int, ...]]:
        """The experts that several ranks hold, with those ranks."""
        return {e: entry for e, entry in enumerate(self.owners or ()) if isinstance(entry, tuple)}

    @property
    def expert_map(self) -> Array:
        """For the ops: each expert's index in this shard, or -1."""
        indices = np.full(self.config.num_experts, -1, np.int32)
        indices[self.experts] = range(len(self.experts))
        return indices

    @property
    def local_config(self) -> LayerConfig:
        """That of a layer with only this shard's widths."""
        return dataclasses.replace(
            self.config,
            moe_intermediate_size=len(self.width),
            shared_intermediate_size=len(self.shared_width),
            shared_expert_gate=self.config.shared_expert_gate and bool(self.shared_width),
        )

    def holds(self, name: str) -> bool:
        if name.startswith(SHARED):
            return bool(self.shared_width)
        # Slices of I are summed, and the down bias must count once.
        return name != "down_proj_bias" or self.mode != "tensor" or self.rank == 0

    def take(self, name: str, tensor: Any, formats: LayerFormats = _UNQUANTIZED) -> Any:
        """This shard of the layer's parameter `name`. It may be a view."""
        if name in ROUTER_PARAMETERS:
            return tensor
        if not name.startswith(SHARED) and self.owners is not None:
            return tensor[self.experts]
        return self.take_width(name, tensor, formats)

    def take_width(self, name: str, tensor: Any, formats: LayerFormats = _UNQUANTIZED) -> Any:
        """This shard's slice of I, of any number of experts."""
        part = self.shared_width if name.startswith(SHARED) else self.width
        if len(part) == self.config.width_of(name):
            return tensor
        _, is_matrix, suffix = name.partition("_weight")
        stored = formats.of(name).tensors[suffix] if is_matrix else BIAS
        if "down_proj" in name:
            return stored.take_inputs(tensor, part)
        activation = self.config.activation_of(name)
        if activation.layout == HALVES:
            return stored.take_outputs(tensor, part, sections=2)
        columns = activation.columns_per_feature
        return stored.take_outputs(tensor, range(columns * part.start, columns * part.stop))
