"""The FastDeploy plug-in: its CUTLASS MoE layers run on our fused path, where it fits them."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

from ._bindings import Tensor
from .ops import moe_experts, moe_route

_BACKEND = "fastdeploy.model_executor.layers.moe.fused_moe_cutlass_backend"
_QUANT_METHODS = ("w16a16", "weight_only_int8", "weight_only_int4")
# FastDeploy passes these as None when it does not use them.
_OPTIONAL_ARGUMENTS = ("topk_ids_hookfunc", "fc1_latent_proj", "fc2_latent_proj", "shared_experts")

_logger = logging.getLogger(__name__)


def register() -> None:
    """FastDeploy calls this entry point. It does nothing unless FASTDEPLOY_MOE_PLUGIN is 1."""
    if os.environ.get("FASTDEPLOY_MOE_PLUGIN") != "1":
        return
    method_class = importlib.import_module(_BACKEND).CutlassMoEMethod
    if not hasattr(method_class.apply_tp, "fastdeploy_moe_original"):
        method_class.apply_tp = _replacing(method_class.apply_tp)
        _logger.info("CutlassMoEMethod.apply_tp now runs on fastdeploy_moe")


def _replacing(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def apply_tp(self: Any, layer: Any, x: Tensor, gate: Any, *rest: Any, **keywords: Any) -> Any:
        quant_method = getattr(self, "moe_quant_type", "w16a16")
        reason = _unsupported(quant_method, layer, x, rest, keywords)
        if reason is None:
            try:
                return _fused(quant_method, layer, x, gate)
            except (AttributeError, TypeError, ValueError) as error:
                reason = str(error)  # The ops refuse before they run, and change no input.
        _report_once(reason)
        return original(self, layer, x, gate, *rest, **keywords)

    vars(apply_tp)["fastdeploy_moe_original"] = original
    return apply_tp


def _unsupported(
    quant_method: str, layer: Any, x: Tensor, rest: tuple[Any, ...], keywords: dict[str, Any]
) -> str | None:
    if quant_method not in _QUANT_METHODS:
        return f"its quantisation is {quant_method}"
    if any(value is not None for value in rest):
        return "it got a further positional argument"
    for name, value in keywords.items():
        if value is not None or name not in _OPTIONAL_ARGUMENTS:
            return f"it got the argument {name}"
    for name in ("topk_reduce_func", "up_gate_proj_in_scale", "down_proj_in_scale"):
        if getattr(layer, name, None) is not None:
            return f"it has {name}"
    return None if x.ndim == 2 else "its input is not [T, H]"


def _fused(quant_method: str, layer: Any, x: Tensor, gate: Any) -> Tensor:
    routing: dict[str, Any] = {"renormalize": True}
    if layer.topk_method == "noaux_tc":
        routing = {
            "scoring": "sigmoid",
            "n_group": layer.n_group,
            "topk_group": layer.topk_group,
            "renormalize": getattr(layer, "renormalize", True),
            "routed_scaling_factor": layer.routed_scaling_factor,
        }
    # Some releases cast x for the gate, and others leave that to the gate itself.
    gate_input = x.astype(gate.weight.dtype if hasattr(gate, "weight") else "float32")
    logits = gate(gate_input).astype("float32")
    ids, weights = moe_route(
        logits, layer.top_k, correction_bias=layer.gate_correction_bias, **routing
    )
    return moe_experts(
        x,
        ids,
        weights,
        layer.up_gate_proj_weight,
        layer.down_proj_weight,
        up_gate_proj_bias=getattr(layer, "up_gate_proj_bias", None),
        down_proj_bias=layer.down_proj_bias if layer.with_bias else None,
        up_gate_proj_scale=getattr(layer, "up_gate_proj_weight_scale", None),
        down_proj_scale=getattr(layer, "down_proj_weight_scale", None),
        quant_method=quant_method,
        activation=layer.activation,
    )


@functools.lru_cache(maxsize=64)
def _report_once(reason: str) -> None:
    _logger.warning("fastdeploy_moe leaves a MoE layer to FastDeploy: %s", reason)
