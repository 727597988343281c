"""`FusedMoE`: a router and its experts as one Paddle layer."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import paddle

from .. import checkpoints
from .._arrays import Array
from .._bindings import Tensor, errors_rename
from .._bindings.paddle import match_dtype
from .._weights import PinnedWeight, Weight, to_array, to_tensor
from ..balancing import count_load
from ..config import FP8, MATRICES, PARAMETERS, ROUTER_PARAMETERS, SCALES, LayerConfig, dtype_name
from ..ops import moe_experts, moe_route, moe_shared_expert, router_logits
from . import quantization

if TYPE_CHECKING:
    from ..distributed import ShardedMoE


class FusedMoE(paddle.nn.Layer):
    """A Mixture-of-Experts block for inference, from [T,H] or [B,S,H] to the same shape.

    The arguments become attributes. A parameter that the options do not call for is None.
    """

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
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        shared_intermediate_size: int = 0,
        activation: str = "swiglu",
        with_bias: bool = False,
        dtype: Any = "bfloat16",
    ) -> None:
        self._configure(
            LayerConfig(
                hidden_size,
                moe_intermediate_size,
                num_experts,
                top_k,
                scoring,
                use_correction_bias,
                n_group,
                topk_group,
                renormalize,
                routed_scaling_factor,
                shared_intermediate_size,
                activation,
                with_bias,
            )
        )
        dtype = dtype_name(dtype)
        shapes = self.config.parameter_shapes()
        self._hold({name: _random_weight(name, shape, dtype) for name, shape in shapes.items()})

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int,
        *,
        dtype: Any = "bfloat16",
        revision: str | None = None,
        shard: str | None = None,
        group: Any = None,
        placement: Sequence[int] | None = None,
    ) -> FusedMoE:
        """Loads the MoE block of decoder layer `layer` from a folder or a Hugging Face model id.

        With `shard`, one of the modes of `shard()`, it reads only this rank's share.
        """
        if shard is not None:
            return _sharded_class()._load(source, layer, revision, dtype, group, shard, placement)
        if group is not None or placement is not None:
            raise ValueError("group and placement need shard to name a mode, but it is None")
        block = checkpoints.Block(source, layer, revision)
        return cls._from_checkpoint(block.config, block.read(dtype_name(dtype)))

    def quantize(self, quant_method: str, *, group_size: int = -1) -> FusedMoE:
        """A new layer whose experts are quantised, the shared one too. The router stays float32."""
        if self.quant_method != "none":
            raise ValueError(f"this layer is already quantised, with {self.quant_method}")
        quantization.check_method(self.config, quant_method, group_size)
        tensors = {}
        for name, weight in self.named_parameters():
            if name in MATRICES:
                tensors[name], tensors[f"{name}_scale"] = quantization.quantize_matrices(
                    name, weight.detach(), quant_method, group_size
                )
            else:
                tensors[name] = copy.deepcopy(weight.detach())
        return self._assemble(self.config, tensors, quant_method)

    def shard(
        self, group: Any = None, *, mode: str = "expert", placement: Sequence[int] | None = None
    ) -> FusedMoE:
        """A new layer with this rank's share. Every rank of the group must make the call.

        `mode` is "expert", "tensor" or "all_to_all", and `placement` gives each expert's rank.
        """
        return _sharded_class()(self, group, mode=mode, placement=placement)

    def expert_load(self, topk_idx: Tensor) -> Tensor:
        """int64 [E]: how many of the slots in `topk_idx` go to each expert."""
        return to_tensor(count_load(to_array(topk_idx), self.num_experts), topk_idx.place)

    @property
    def config(self) -> LayerConfig:
        return LayerConfig(*(getattr(self, f.name) for f in dataclasses.fields(LayerConfig)))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights: int32 and float32, both [T,k]."""
        return self._choose(router_logits(x, self.gate_weight, self.gate_bias))

    def forward(
        self, x: Tensor, topk_idx: Tensor | None = None, topk_weight: Tensor | None = None
    ) -> Tensor:
        """With topk_idx and topk_weight, replays that routing instead of asking the router."""
        if topk_idx is None and topk_weight is None:
            topk_idx, topk_weight = self.route(x)
        x = self._as_input(x)
        return self._routed_experts(
            x, topk_idx, topk_weight, self._shared_expert(x), self.expert_map
        )

    def astype(self, dtype: Any = None) -> FusedMoE:
        # In Paddle 3.3 the inherited method casts nothing.
        self.to(dtype=dtype_name(dtype))
        return self

    def extra_repr(self) -> str:
        options = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(LayerConfig)
            if getattr(self, field.name) != field.default
        }
        options["quant_method"] = self.quant_method
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    @classmethod
    def _from_checkpoint(cls, config: LayerConfig, arrays: Mapping[str, Array]) -> FusedMoE:
        tensors = {name: to_tensor(array) for name, array in arrays.items()}
        return cls._assemble(config, tensors, FP8 if "down_proj_weight_scale" in arrays else "none")

    @classmethod
    def _assemble(
        cls, config: LayerConfig, tensors: Mapping[str, Tensor], quant_method: str
    ) -> FusedMoE:
        """A layer that holds these tensors themselves, with no random ones made first."""
        layer = cls.__new__(cls)
        layer._configure(config, quant_method)
        layer._hold(tensors)
        return layer

    @errors_rename(gating_output="the layer (num_experts)")
    def _configure(self, config: LayerConfig, quant_method: str = "none") -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("create FusedMoE in dynamic mode, then export it with paddle.jit")
        super().__init__()
        self.__dict__.update(dataclasses.asdict(config), **dict.fromkeys(PARAMETERS))
        self.quant_method = quant_method
        self.expert_map: Tensor | None = None  # only a rank's share has one
        # Refuses bad routing options before any weight is allocated.
        self._choose(paddle.empty([0, config.num_experts], "float32"))

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        pinned = {*ROUTER_PARAMETERS, *(SCALES if self.quant_method == FP8 else ())}
        for name in filter(tensors.__contains__, PARAMETERS):
            keeps_dtype = name in pinned or f"{name}_scale" in tensors
            setattr(self, name, (PinnedWeight if keeps_dtype else Weight).holding(tensors[name]))
        # Kept as plain values, because SOT breaks its graph to compare a tensor with None.
        self._has_shared_expert = "shared_down_proj_weight" in tensors
        # An FP8 checkpoint may leave its shared expert unquantised.
        quantized = "shared_down_proj_weight_scale" in tensors
        self._shared_quant_method = self.quant_method if quantized else "none"

    def _apply(self, func: Any, *arguments: Any, **keywords: Any) -> None:
        # to(), bfloat16() and amp.decorate() all cast through this, also on an enclosing layer.
        def convert(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Any:
            dtype = None if isinstance(tensor, PinnedWeight) else dtype
            return func(tensor, device, dtype, blocking)

        super()._apply(convert, *arguments, **keywords)

    def _as_input(self, x: Tensor) -> Tensor:
        if self.quant_method == FP8:  # whose weights and scales serve any dtype
            return x
        like = self.down_proj_weight if self.quant_method == "none" else self.down_proj_weight_scale
        return match_dtype(x, like)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe_route(
            logits,
            self.top_k,
            scoring=self.scoring,
            correction_bias=self.gate_correction_bias,
            n_group=self.n_group,
            topk_group=self.topk_group,
            renormalize=self.renormalize,
            routed_scaling_factor=self.routed_scaling_factor,
        )

    def _shared_expert(self, x: Tensor) -> Tensor | None:
        if not self._has_shared_expert:
            return None
        return moe_shared_expert(
            x,
            self.shared_up_gate_proj_weight,
            self.shared_down_proj_weight,
            up_gate_proj_scale=self.shared_up_gate_proj_weight_scale,
            down_proj_scale=self.shared_down_proj_weight_scale,
            quant_method=self._shared_quant_method,
            activation=self.activation,
        )

    def _routed_experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weight: Tensor,
        shared_output: Tensor | None,
        expert_map: Tensor | None,
    ) -> Tensor:
        return moe_experts(
            x,
            topk_idx,
            topk_weight,
            self.up_gate_proj_weight,
            self.down_proj_weight,
            up_gate_proj_bias=self.up_gate_proj_bias,
            down_proj_bias=self.down_proj_bias,
            up_gate_proj_scale=self.up_gate_proj_weight_scale,
            down_proj_scale=self.down_proj_weight_scale,
            quant_method=self.quant_method,
            activation=self.activation,
            expert_map=expert_map,
            shared_output=shared_output,
        )


def _sharded_class() -> type[ShardedMoE]:
    from ..distributed import ShardedMoE  # a subclass, so it cannot be imported first

    return ShardedMoE


def _random_weight(name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
    # A matrix keeps its input's variance. The router starts with no preference among experts.
    bound = (3 / shape[-2]) ** 0.5 if name.endswith("weight") else 0.01
    initializers = paddle.nn.initializer
    return paddle.create_parameter(
        list(shape),
        "float32" if name in ROUTER_PARAMETERS else dtype,
        default_initializer=(
            initializers.Constant() if name == "gate_bias" else initializers.Uniform(-bound, bound)
        ),
    ).detach()
