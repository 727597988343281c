"""Gathers a block's tensors, or one rank's shard of them, into the layer's parameters."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from .._arrays import Array, aligned_empty
from ..activations import Activation
from ..config import MATRICES, ROUTER_PARAMETERS, LayerConfig, LayerFormats
from .experts import Convert, StoredExperts
from .families import family_of
from .family import InOut, OutIn
from .files import Checkpoint
from .model_config import ModelConfig
from .quantization_config import readers_for
from .readers import Stored, copy_floats
from .tensors import BlockTensors, expect_shape


class Part(Protocol):
    """Some experts, a slice of their I, and a slice of the shared expert's I."""

    @property
    def experts(self) -> Sequence[int]: ...
    @property
    def width(self) -> range: ...
    @property
    def shared_width(self) -> range: ...


class Block:
    """The MoE block of one decoder layer: its `config` and `formats`, with no weight read yet."""

    def __init__(
        self, source: str | os.PathLike[str], layer: int, revision: str | None = None
    ) -> None:
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer):
            raise TypeError(f"layer must be an int, but is {layer!r}")
        checkpoint = Checkpoint(source, revision)
        self._family = family = family_of(checkpoint.config)
        readers = readers_for(checkpoint)
        self._tensors = tensors = BlockTensors(checkpoint, family, layer)
        for name, reason in family.refused.items():
            if name in tensors:
                raise ValueError(f"{checkpoint.source} has {tensors.full_name(name)}: {reason}")

        model_config = ModelConfig(checkpoint.config, layer)
        # PaddleFormers then routes at random, to time a balanced load.
        model_config.require("moe_router_force_load_balancing", (False, None))
        options = family.read_options(model_config)
        if options.get("use_correction_bias", False) is None:
            names = family.vectors["gate_correction_bias"]
            options["use_correction_bias"] = any(name in tensors for name in names)
        shared_width = options.get("shared_intermediate_size", 0)
        if shared_width and shared_width < 0:
            raise ValueError(f"config.json gives the shared expert the width {shared_width}")
        # This refuses impossible sizes before anything is done for each expert.
        unshared: dict[str, Any] = {"shared_intermediate_size": 0, "shared_expert_gate": False}
        sizes = LayerConfig(**options | unshared)
        hidden, count = sizes.hidden_size, sizes.num_experts
        self._find_order(hidden, count)

        activation = Activation.of(sizes.activation)
        shared_activation = Activation.of(sizes.shared_activation or activation)
        self._routed = routed = StoredExperts(
            tensors, readers, family.experts, activation, count, hidden, sizes.moe_intermediate_size
        )
        self._shared = shared = StoredExperts(
            tensors, readers, family.shared, shared_activation, None, hidden, shared_width
        )
        differs = shared.width and shared.activation != routed.activation
        options |= {
            "activation": routed.activation,
            "shared_activation": shared.activation if differs else None,
            "shared_intermediate_size": shared.width,
        }
        if options.get("shared_expert_gate") and not shared.width:
            options["shared_expert_gate"] = False
            tensors.claim(n for n in family.vectors.get("shared_gate_weight", ()) if n in tensors)
        self.config = LayerConfig(**options)
        self.formats = LayerFormats(routed.format, shared.format)

        self._vectors = {"gate_weight": tensors.router} | {
            name: tensors.choose(family.vectors[name])
            for name in self.config.parameter_shapes()
            if name in family.vectors
        }
        other_modalities = (
            name.format(expert=expert)
            for expert in range(count, count * family.modalities)
            for name in routed.mlp.names
            if "{expert}" in name
        )
        tensors.refuse_unclaimed((*family.left_out, *other_modalities))

    def read(
        self,
        dtype: str,
        shard: Part | None = None,
        convert: Convert | None = None,
        transposed: bool = False,
    ) -> dict[str, Array]:
        """The layer's parameters by name, or one shard's part of them. The router is whole.

        Quantised matrices stay so, and come with their scales. Each other expert's matrix goes
        through `convert(name, matrix)` as [K,N] in `dtype`, on several threads, and the parameters
        that this returns are stacked in its place. With `transposed`, matrices that stay
        unquantised are views of [E,N,K] arrays.
        """
        config = self.config
        experts = shard.experts if shard else range(config.num_experts)
        width = shard.width if shard else range(config.moe_intermediate_size)
        shared_width = shard.shared_width if shard else range(config.shared_intermediate_size)

        arrays = {
            name: self._read_vector(name, shape, dtype, experts, width)
            for name, shape in config.parameter_shapes().items()
            if name not in MATRICES
        }
        if self._family.check:
            self._family.check(config, arrays)
        arrays |= self._routed.read(MATRICES[:2], dtype, experts, width, convert, transposed)
        if shared_width:
            arrays |= self._shared.read(MATRICES[2:], dtype, [0], shared_width, convert, transposed)
        return arrays

    def _find_order(self, hidden: int, count: int) -> None:
        """Where no file says that Paddle wrote it, the router's shape still can."""
        tensors, router = self._tensors, self._tensors.router
        shape = tensors[router].shape
        if not isinstance(router, InOut | OutIn) and shape == (hidden, count) != (count, hidden):
            tensors.in_paddle_order = True
        self._stored_vector(router, "gate_weight", (hidden, count))

    def _stored_vector(self, name: str, parameter: str, shape: tuple[int, ...]) -> Array:
        """In the parameter's shape."""
        stored, full_name = np.asarray(self._tensors[name]), self._tensors.full_name(name)
        if parameter in ("gate_weight", "shared_gate_weight"):
            is_in_out = self._tensors.is_in_out(name)
            expect_shape(full_name, stored, shape if is_in_out else shape[::-1])
            return stored if is_in_out else stored.T
        if parameter == "down_proj_bias" and stored.shape == shape[1:]:  # one for all experts
            return np.broadcast_to(stored, shape)
        if stored.shape in ((1, *shape), (self._family.modalities, *shape)):
            stored = stored[0]
        expect_shape(full_name, stored, shape)
        return stored

    def _read_vector(
        self,
        parameter: str,
        shape: tuple[int, ...],
        dtype: str,
        experts: Sequence[int],
        width: range,
    ) -> Array:
        """The router, or a bias."""
        name = self._vectors.get(parameter)
        values = (
            self._stored_vector(name, parameter, shape) if name else np.zeros(shape, np.float32)
        )
        if parameter in ROUTER_PARAMETERS:
            dtype = "float32"
        else:
            values = values[list(experts)]
        if parameter == "up_gate_proj_bias":
            values = values[:, np.concatenate(self._routed.up_gate_outputs(width))]
        array, full_name = aligned_empty(values.shape, dtype), self._tensors.full_name(name or "")
        copy_floats(array, Stored(full_name, values))
        # The routing ops would take NaN as "never this expert", and nothing would show.
        if np.isnan(array).any():
            raise ValueError(f"{full_name} has NaN among its values")
        return array
