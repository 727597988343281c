"""The forward of a converted block."""

from __future__ import annotations

from types import MethodType
from typing import Any

import paddle

from ..._bindings import Tensor
from ...experts import ExpertWeights
from ...ops import moe_block, moe_experts, moe_route, moe_shared_expert, router_logits
from .families import Family
from .stacks import ListedExperts, StackedExperts, mlps_of


def _describe(experts: Any, family: Family) -> ListedExperts | StackedExperts:
    if isinstance(getattr(experts, "gate_up_proj", None), paddle.Tensor):
        return StackedExperts(family.activation(experts))
    mlps = mlps_of(experts)
    if any(mlp is None for mlp in mlps):
        raise ValueError("some of its experts are on other ranks")
    if not all(hasattr(mlp, "fuse_up_gate") for mlp in mlps):
        raise ValueError("its experts are neither PaddleFormers' MLP nor its MoeExperts")
    if len({(type(m), m.fuse_up_gate, m.fuse_swiglu, repr(m.act_fn)) for m in mlps}) > 1:
        raise ValueError("its experts differ in class or activation")
    return ListedExperts(mlps[0], family.activation(mlps[0]))


def _cast(tensor: Tensor | None, dtype: Any) -> Tensor:
    return tensor if tensor is None or tensor.dtype == dtype else paddle.cast(tensor, dtype)


def _float32(tensor: Tensor | None) -> Tensor:
    return _cast(tensor, paddle.float32)


def _for_router(weight: Tensor | None, x: Tensor) -> Tensor:
    return weight if weight is None or weight.dtype == x.dtype else _float32(weight)


class Recipe:
    """How one block runs."""

    def __init__(self, block: Any, family: Family) -> None:
        shared = getattr(block, family.shared, None)
        self.family = family
        self.routed = _describe(block.experts, family)
        self.shared = None if shared is None else _describe(shared, family)

    def install(self, block: Any) -> None:
        self.weights(block)  # gathers them now, not in the first call
        block.fastdeploy_moe = self
        block.forward = MethodType(forward, block)

    def weights(self, block: Any, blank: bool = False) -> tuple[ExpertWeights, Any]:
        shared = self.shared and self.shared.weights(getattr(block, self.family.shared), blank)
        return self.routed.weights(block.experts, blank), shared

    def run(
        self, block: Any, x: Tensor, routed: ExpertWeights, shared: ExpertWeights | None
    ) -> Any:
        gate, bias = self.family.router(block)
        gate, bias = _for_router(gate, x), _float32(bias)
        shared_gate = _for_router(self.family.shared_gate(block), x)
        routing = self.family.routing(block)
        routing["correction_bias"] = _float32(routing.get("correction_bias"))

        dtype, shared_dtype = (e.down_proj_weight.dtype for e in (routed, shared or routed))
        if x.dtype == dtype == shared_dtype:
            y = moe_block(
                x,
                gate,
                routed,
                gate_bias=bias,
                shared=shared,
                shared_gate_weight=shared_gate,
                **routing,
            )
        else:  # Under AMP, or if only the experts were cast. The router gets x unrounded.
            ids, weights = moe_route(router_logits(x, gate, bias), **routing)
            y = _float32(moe_experts(_cast(x, dtype), ids, weights, routed))
            if shared is not None:
                more = _float32(moe_shared_expert(_cast(x, shared_dtype), shared))
                if shared_gate is not None:
                    more = more * paddle.nn.functional.sigmoid(router_logits(x, shared_gate))
                y = y + more
            y = _cast(y, x.dtype)
        return self.family.outputs(y, lambda: router_logits(x, gate, bias))


@paddle.jit.not_to_static
def forward(block: Any, hidden_states: Tensor) -> Any:
    recipe = block.fastdeploy_moe
    return recipe.run(block, hidden_states, *recipe.weights(block))


def is_converted(block: Any) -> bool:
    return getattr(block.forward, "__func__", None) is forward
