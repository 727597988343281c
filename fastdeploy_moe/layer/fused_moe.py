"""`FusedMoE`: a router and its experts as one Paddle layer."""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from .._arrays import Array
from .._bindings import Tensor
from .._bindings.paddle import graph_op, match_dtype
from .._bindings.paddle_private import amp_is_on, call_untraced, in_sot
from ..activations import Activation
from ..config import (
    EXPERT_FIELDS,
    MATRICES,
    PARAMETERS,
    SHARED,
    LayerConfig,
    LayerFormats,
    dtype_name,
)
from ..experts import ExpertWeights
from ..formats import weight_format
from ..ops import moe_block, moe_experts, moe_route, router_logits
from . import fitting, saved
from .holder import ParameterHolder
from .sources import open_source
from .weights import as_array, new_weight, to_array, to_tensor, view_as_tensor

# `shard()` and `shard=` are shorthands for this class, which is built on FusedMoE.
_SHARDED = "fastdeploy_moe.distributed:ShardedMoE"


class FusedMoE(ParameterHolder):
    """A Mixture-of-Experts block for inference, from [T,H] or [B,S,H] to the same shape.

    The arguments become attributes. A parameter that the options do not call for is None.
    """

    # The fused op has its own router, so a `route` that replaces ours is called apart.
    _has_own_route = False

    def __init__(
        self,
        hidden_size: int,
        moe_intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        use_correction_bias: bool = False,
        n_group: int = 1,
        topk_group: int = 1,
        group_score: str = "top2",
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        activation: Activation | str = "swiglu",
        with_bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_activation: Activation | str | None = None,
        shared_expert_gate: bool = False,
        batch_invariant: bool = False,
        dtype: Any = "bfloat16",
        quant_method: str = "none",
        group_size: int | None = None,
        zero_points: bool = False,
        shared_quant_method: str | None = None,
    ) -> None:
        config = LayerConfig(
            hidden_size,
            moe_intermediate_size,
            num_experts,
            top_k,
            scoring=scoring,
            use_correction_bias=use_correction_bias,
            n_group=n_group,
            topk_group=topk_group,
            group_score=group_score,
            renormalize=renormalize,
            routed_scaling_factor=routed_scaling_factor,
            activation=activation,
            with_bias=with_bias,
            shared_intermediate_size=shared_intermediate_size,
            shared_activation=shared_activation,
            shared_expert_gate=shared_expert_gate,
            batch_invariant=batch_invariant,
        )
        routed = weight_format(quant_method, group_size, zero_points)
        same = shared_quant_method in (None, *routed.names) or not shared_intermediate_size
        formats = LayerFormats(routed, routed if same else weight_format(str(shared_quant_method)))
        self._start(config, formats, dtype_name(dtype))
        specs = config.parameter_specs(formats)
        weights = {
            name: new_weight(
                name,
                spec,
                self._last_dtype,
                name.startswith(MATRICES) and formats.of(name).is_quantized,
            )
            for name, spec in specs.items()
        }
        for name in filter(weights.__contains__, PARAMETERS):
            self._set_parameter(name, weights[name], specs)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._has_own_route = cls.route is not FusedMoE.route

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "route":
            self._has_own_route = True

    @classmethod
    def from_tensors(
        cls,
        gate_weight: Tensor,
        up_gate_proj_weight: Tensor,
        down_proj_weight: Tensor,
        *,
        top_k: int,
        quant_method: str = "none",
        shared_quant_method: str | None = None,
        dtype: Any = None,
        **more: Any,
    ) -> FusedMoE:
        """A layer whose parameters are these tensors' memory, and whose sizes are theirs.

        `more` are further parameters, by their names, and options of the constructor.
        """
        tensors = {name: more.pop(name) for name in PARAMETERS if name in more}
        tensors = {name: value for name, value in tensors.items() if value is not None} | {
            "gate_weight": gate_weight,
            "up_gate_proj_weight": up_gate_proj_weight,
            "down_proj_weight": down_proj_weight,
        }
        for name, value in tensors.items():
            if not isinstance(value, paddle.Tensor):
                raise TypeError(f"{name} must be a Paddle tensor, but is {type(value).__name__}")
        config, formats, dtype = fitting.describe(
            fitting.specs_of(tensors), quant_method, shared_quant_method, dtype, top_k=top_k, **more
        )
        return cls._assemble(config, formats, dtype, tensors)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int | None = None,
        *,
        dtype: Any = None,
        quant_method: str | None = None,
        group_size: int | None = None,
        zero_points: bool = False,
        revision: str | None = None,
        shard: str | None = None,
        group: Any = None,
        placement: Sequence[int | Sequence[int]] | None = None,
        max_tokens_per_rank: int | None = None,
    ) -> Any:
        """Loads the MoE block of a model's decoder layer `layer`, or else a saved layer.

        `source` is a folder or a Hugging Face model id. With `quant_method`, each expert is
        quantised as it is read. With `shard`, a mode of `shard()`, only this rank's part is read.
        """
        on_cpu = paddle.get_device() == "cpu"
        find = functools.partial(
            open_source,
            source,
            layer,
            revision,
            dtype,
            quant_method,
            group_size,
            zero_points,
            on_cpu,
        )
        sharding = group, shard, placement, max_tokens_per_rank
        if shard is not None:
            return pkgutil.resolve_name(_SHARDED).load(cls, find, *sharding)
        if any(value is not None for value in sharding):
            raise ValueError(
                "max_tokens_per_rank, group and placement need shard to name a mode, but it is None"
            )
        found = find()
        tensors = {name: view_as_tensor(array) for name, array in found.read(None).items()}
        loaded = cls._assemble(found.config, found.formats, found.dtype, tensors)
        if views := [weight for weight in loaded._tensors().values() if not weight.is_contiguous()]:
            loaded._transposed = tuple(views)
        return loaded

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """For `from_pretrained(folder)`. A layer that is there stays whole until the end."""
        self._check_parts()
        tensors = self._tensors()
        if others := self.state_dict().keys() - tensors.keys():
            raise ValueError(f"a saved layer has no place for {min(others)}: save the state dict")
        arrays = {name: as_array(weight) for name, weight in tensors.items()}
        saved.save(folder, self.config, self._formats, self._dtype_name, arrays)

    def quantize(
        self, quant_method: str, *, group_size: int | None = None, zero_points: bool = False
    ) -> FusedMoE:
        """A copy whose experts are quantised, the shared one too. The router stays as it is."""
        if self._formats.routed.is_quantized:
            raise ValueError(f"this layer is already quantised, with {self._formats.routed}")
        record = weight_format(quant_method, group_size, zero_points)
        if record.rounding is None:
            raise ValueError(f"weights cannot be quantised to {record}")
        shared = self._formats.shared
        formats = LayerFormats(record, shared if shared.is_quantized else record)
        self.config.check_sizes(formats)
        self._check_parts()
        tensors: dict[str, Tensor] = {}
        for name, weight in self._tensors().items():
            if name in MATRICES and not self._formats.of(name).is_quantized:
                tensors |= to_tensors(record.quantize_stack(name, as_array(weight)), weight.place)
        return self._copy_with(self.config, formats, tensors)

    def shard(
        self,
        group: Any = None,
        *,
        mode: str = "expert",
        placement: Sequence[int | Sequence[int]] | None = None,
        max_tokens_per_rank: int | None = None,
    ) -> Any:
        """A `ShardedMoE` with a copy of this rank's part. Every rank of the group must call it.

        `mode` is "expert", "tensor" or "all_to_all", and `placement` gives each expert's rank, or
        a list of ranks. `max_tokens_per_rank` fixes the size of all-to-all mode's exchanges.
        """
        return pkgutil.resolve_name(_SHARDED)(
            self, group, mode=mode, placement=placement, max_tokens_per_rank=max_tokens_per_rank
        )

    def expert_load(self, topk_idx: Tensor) -> Tensor:
        """int64 [E]: how many of the slots in `topk_idx` go to each expert."""
        ids, experts = to_array(topk_idx), self.num_experts
        if ids.dtype not in (np.int32, np.int64):
            raise TypeError(f"topk_idx must be int32 or int64, but is {ids.dtype}")
        if ids.max(initial=0) >= experts:
            raise ValueError(f"topk_idx must be below the {experts} experts, but holds {ids.max()}")
        return to_tensor(np.bincount(ids[ids >= 0], minlength=experts), topk_idx.place)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights: int32 and float32, both [T,k]."""
        logits = router_logits(x, self.gate_weight, self.gate_bias)
        return moe_route(logits, **self._routing())

    def forward(
        self, x: Tensor, topk_idx: Tensor | None = None, topk_weight: Tensor | None = None
    ) -> Tensor:
        """With topk_idx and topk_weight, replays that routing instead of asking the router."""
        cast = self._as_input(x)
        if topk_idx is None and topk_weight is None:
            if cast.dtype == x.dtype and not self._has_own_route:
                return moe_block(
                    x,
                    self.gate_weight,
                    self._routed_experts(),
                    gate_bias=self.gate_bias,
                    shared=self._shared_expert() if self.shared_intermediate_size else None,
                    shared_gate_weight=self.shared_gate_weight,
                    expert_map=self.expert_map,
                    batch_invariant=self.batch_invariant,
                    **self._routing(),
                )
            topk_idx, topk_weight = self.route(x)  # under AMP, before x is rounded
        return self._routed_output(
            cast, topk_idx, topk_weight, self.expert_map, self._shared_output(cast)
        )

    def extra_repr(self) -> str:
        return fitting.summary(self.config, self._formats)

    @classmethod
    def _assemble(
        cls,
        config: LayerConfig,
        formats: LayerFormats,
        dtype: str,
        tensors: Mapping[str, Tensor],
        experts: int | None = None,
    ) -> FusedMoE:
        """A layer that holds these tensors themselves, with no random ones made first."""
        layer = cls.__new__(cls)
        layer._start(config, formats, dtype, experts)
        layer._hold(tensors)
        return layer

    def _start(
        self, config: LayerConfig, formats: LayerFormats, dtype: str, experts: int | None = None
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("create FusedMoE in dynamic mode, then export it with paddle.jit")
        super().__init__()
        self._configure(config, formats, dtype, experts)
        # Refuses bad routing options before any weight is allocated.
        moe_route(paddle.empty([0, config.num_experts], "float32"), **self._routing())

    def _routing(self) -> dict[str, Any]:
        return {
            "top_k": self.top_k,
            "scoring": self.scoring,
            "correction_bias": self.gate_correction_bias,
            "n_group": self.n_group,
            "topk_group": self.topk_group,
            "group_score": self.group_score,
            "renormalize": self.renormalize,
            "routed_scaling_factor": self.routed_scaling_factor,
        }

    def _routed_experts(self) -> ExpertWeights:
        return self._experts("", self._quant_method, self.activation)

    def _shared_expert(self) -> ExpertWeights:
        own = self.shared_activation
        return self._experts(
            SHARED, self._shared_quant_method, self.activation if own is None else own
        )

    def _experts(self, prefix: str, quant_method: str, activation: Any) -> ExpertWeights:
        tensors = {field: getattr(self, name) for field, name in EXPERT_FIELDS[prefix]}
        return ExpertWeights(**tensors, quant_method=quant_method, activation=activation)

    def _as_input(self, x: Tensor) -> Tensor:
        self._refuse_half_replaced_matrices()
        if self._transposed and (in_sot() or not paddle.in_dynamic_mode()):
            call_untraced(self.make_contiguous)  # or the graph would copy them on each run
        if self._dtype_witness is None:  # FP8 weights and their scales serve any dtype
            return _cast_under_amp(x, self._last_dtype)
        return match_dtype(x, getattr(self, self._dtype_witness))

    def _shared_output(self, x: Tensor) -> Tensor | None:
        if not self.shared_intermediate_size:
            return None
        # Routing among one expert gives its id, and as its weight the gate's sigmoid, or else 1.
        if self.shared_expert_gate:
            ids, weights = moe_route(
                router_logits(x, self.shared_gate_weight), 1, scoring="sigmoid"
            )
        else:
            ids, weights = _whole_weight_on_one_expert(x)
        shared = self._shared_expert()
        return moe_experts(x, ids, weights, shared, batch_invariant=self.batch_invariant)

    def _routed_output(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weight: Tensor,
        expert_map: Tensor | None,
        shared_output: Tensor | None = None,
    ) -> Tensor:
        return moe_experts(
            x,
            topk_idx,
            topk_weight,
            self._routed_experts(),
            expert_map=expert_map,
            shared_output=shared_output,
            batch_invariant=self.batch_invariant,
        )


def to_tensors(arrays: Mapping[str, Array], place: Any = None) -> dict[str, Tensor]:
    return {name: to_tensor(array, place) for name, array in arrays.items()}


@graph_op
def _cast_under_amp(x: Tensor, dtype: str) -> Tensor:
    match_dtype(x, x)  # refuses what is no tensor
    return x.astype(dtype) if amp_is_on() else x


@graph_op
def _whole_weight_on_one_expert(x: Tensor) -> tuple[Tensor, Tensor]:
    sizes = x.shape
    if -1 in sizes:  # Paddle 3.0 cannot take the shape of bfloat16
        sizes = paddle.shape(x[..., :1].astype("float32")).unbind()
    shape = [*sizes[:-1], 1]
    return paddle.zeros(shape, "int32"), paddle.ones(shape, "float32")
