"""A whole MoE block on one rank: FastDeploy's gate, then our routing and fused experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..._bindings import Tensor
from ...ops import moe_experts, moe_route
from . import isolation, probes
from .agreement import are_equal
from .call import FP8, Call, Replacement, Trial
from .verdicts import Refused

_HOOK = "topk_ids_hookfunc"
_PROBED_TOKENS_PER_EXPERT = 12
_MOST_COVERING_TOKENS = 512


class Plan(NamedTuple):
    """What releases do differently around the computation, as seen in the probes."""

    gate_dtype: paddle.dtype
    hook_dtype: paddle.dtype | None
    sum_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None  # the all-reduce's further ones


class BlockCall(Call):
    LEADING = ("x", "gate")
    OPTIONAL = (_HOOK,)

    _clear_logits: Tensor = None

    def traits(self) -> list[str]:
        return [name for name in list(self.arguments)[2:] if self.arguments[name] is not None]

    def check(self) -> None:
        super().check()
        if len(self.shape) != 2:
            raise Refused("its input is not [T, H]")
        if not callable(self.arguments.get("gate")):
            raise Refused("it is given logits in place of a gate")
        if getattr(self.layer, "ep_size", 1) > 1:
            raise Refused("under expert parallelism it has no separate FFN")

    @functools.cached_property
    def route(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        layer = self.layer
        options: dict[str, Any] = {"renormalize": True}
        if layer.topk_method == "noaux_tc":
            options = {
                "scoring": "sigmoid",
                "n_group": max(layer.n_group, 1),
                "topk_group": max(layer.topk_group, 1),
                "renormalize": getattr(layer, "renormalize", True),
                "routed_scaling_factor": layer.routed_scaling_factor,
            }
        bias = getattr(layer, "gate_correction_bias", None)
        return functools.partial(moe_route, top_k=layer.top_k, correction_bias=bias, **options)

    def replacement(self, plan: Plan) -> Replacement:
        route, experts, their_names = self.route, self.experts(), self.original.__globals__
        casts_x = plan.gate_dtype != self.dtype

        def run_block(arguments: dict[str, Any]) -> Tensor:
            x = arguments["x"]
            logits = arguments["gate"](x.astype(plan.gate_dtype) if casts_x else x)
            ids, weights = route(_cast(logits, paddle.float32))
            if plan.hook_dtype is not None:
                ids = _cast(ids, plan.hook_dtype)
                arguments[_HOOK](topk_ids=ids)
            output = moe_experts(x, ids, weights, experts)
            if plan.sum_arguments is None:
                return output
            positional, keywords = plan.sum_arguments
            total = their_names[isolation.ALL_REDUCE](output, *positional, **keywords)
            return output if total is None else total

        return run_block

    def covering_size(self) -> int:
        experts = self.experts().down_proj_weight.shape[0]
        wanted = _PROBED_TOKENS_PER_EXPERT * experts // self.layer.top_k
        return int(min(wanted, _MOST_COVERING_TOKENS))

    def probe(self, size: int, turn: int) -> Trial:
        x = probes.rows_like(self.rows, size, turn)
        witness = _Witness(self.arguments["gate"], lambda real: self._made_up_logits(real, turn))
        arguments = {"x": x.clone(), "gate": witness}  # a copy, in case the method writes to it
        if self.arguments.get(_HOOK) is not None:
            arguments[_HOOK] = witness.hook
        function = isolation.with_substitute(self.original, witness.sum_over_ranks)
        with isolation.alone():
            theirs = self.run_theirs(function, arguments)
        witness.check_steps(x)
        ids, weights = self.route(witness.logits)
        experts = self.experts()
        ours = moe_experts(x, ids, weights, experts)
        slots = (slice(slot, slot + 1) for slot in range(ids.shape[1]))
        terms = (moe_experts(x, ids[:, slot], weights[:, slot], experts) for slot in slots)
        return Trial(ours, witness.before_sum(theirs), witness.plan(ids), terms)

    def _made_up_logits(self, real: Tensor, turn: int) -> Tensor:
        if self._clear_logits is None:
            self._clear_logits = probes.logits_without_ties(real, lambda rows: self.route(rows)[0])
        places = (turn * real.shape[0] + np.arange(real.shape[0])) % self._clear_logits.shape[0]
        return paddle.index_select(self._clear_logits, probes.on_device_of(real, places))


class Fp8BlockCall(BlockCall):
    """The DeepGEMM and Triton methods, which do not name their format."""

    quant_method = FP8


class _Witness:
    """Stands in for the gate, the hook and the all-reduce, and checks how they are used."""

    def __init__(self, gate: Any, made_up_logits: Callable[[Tensor], Tensor]) -> None:
        self.gate, self.made_up_logits = gate, made_up_logits
        self.steps: list[str] = []
        self.gate_input: Tensor = None
        self.logits: Tensor = None
        self.hooked: Tensor = None
        self.sent: Tensor = None
        self.sum_arguments: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gate, name)

    def __call__(self, x: Tensor) -> Tensor:
        self.steps.append("gate")
        real = self.gate(x)
        self.gate_input, self.logits = x.clone(), self.made_up_logits(real)
        return self.logits.astype(real.dtype).clone()

    def hook(self, *, topk_ids: Tensor) -> object:
        self.steps.append("hook")
        self.hooked = topk_ids.clone()
        return object()  # A method that uses what the hook returns fails on this.

    def sum_over_ranks(self, tensor: Tensor, *positional: Any, **keywords: Any) -> Tensor:
        """Negates, which is exact, and shows whatever the method does to the sum afterwards."""
        self.steps.append("all-reduce")
        self.sent, self.sum_arguments = tensor.clone(), (positional, keywords)
        return tensor.scale_(-1.0)

    def before_sum(self, output: Tensor) -> Tensor:
        if self.sent is None:
            return output
        if output.dtype != self.sent.dtype or not are_equal(-self.sent, output):
            raise Refused("it goes on after its all-reduce")
        return self.sent

    def check_steps(self, x: Tensor) -> None:
        if self.steps != ["gate", *(step for step in ("hook", "all-reduce") if step in self.steps)]:
            raise Refused(f"it calls {', '.join(self.steps) or 'no gate'}")
        if not are_equal(x, self.gate_input):
            raise Refused("its gate is given something other than x")

    def plan(self, ids: Tensor) -> Plan:
        if self.hooked is None:
            return Plan(self.gate_input.dtype, None, self.sum_arguments)
        # FastDeploy's own back ends differ in the order of a token's experts.
        if not np.array_equal(np.sort(self.hooked.numpy()), np.sort(ids.numpy())):
            raise Refused("its hook is given other experts than ours")
        return Plan(self.gate_input.dtype, self.hooked.dtype, self.sum_arguments)


def _cast(tensor: Tensor, dtype: paddle.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)
