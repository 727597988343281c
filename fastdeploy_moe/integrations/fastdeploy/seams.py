"""Which of FastDeploy's methods are wrapped, and which layers reach none of them."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from . import log
from .block import BlockCall, Fp8BlockCall
from .call import Call
from .ffn import FfnCall
from .takeover import taking_over

_PACKAGE = "fastdeploy.model_executor.layers.moe"
_MARK = "fastdeploy_moe_wrapper"

# Module, class and method. Where FastDeploy's apply_tp stays, it still calls compute_ffn.
_SEAMS: list[tuple[str, str, str, type[Call]]] = [
    ("fused_moe_cutlass_backend", "CutlassMoEMethod", "apply_tp", BlockCall),
    ("fused_moe_cutlass_backend", "CutlassMoEMethod", "compute_ffn", FfnCall),
    ("fused_moe_deepgemm_backend", "DeepGemmFusedMoeMethod", "apply_tp", Fp8BlockCall),
    ("fused_moe_triton_backend", "BlockWiseFP8MoEMethod", "apply", Fp8BlockCall),
]


def install() -> None:
    """Wraps FastDeploy's methods. A second call changes nothing."""
    log.make_visible()
    # The other back ends are not imported: they load DeepGEMM, DeepEP and Triton into the process.
    for module in ("moe", "fused_moe_cutlass_backend"):
        try:
            importlib.import_module(f"{_PACKAGE}.{module}")
        except ImportError as error:
            log.logger.warning("fastdeploy_moe cannot import FastDeploy's %s.py: %s", module, error)
    _wrap("moe", "FusedMoE", "__init__", _watching)
    _wrap_loaded_back_ends()


def _wrap(module: str, owner_name: str, name: str, wrapper_of: Callable[[Any], Any]) -> None:
    owner = getattr(sys.modules.get(f"{_PACKAGE}.{module}"), owner_name, None)
    if owner is not None and hasattr(owner, name) and not _is_wrapped(owner, name):
        wrapper = wrapper_of(getattr(owner, name))
        setattr(wrapper, _MARK, True)
        setattr(owner, name, wrapper)


def _is_wrapped(owner: type, name: str) -> bool:
    return hasattr(getattr(owner, name, None), _MARK)


def _wrap_loaded_back_ends() -> None:
    for module, owner, name, call_type in _SEAMS:
        _wrap(module, owner, name, functools.partial(taking_over, call_type=call_type))


def _watching(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def __init__(layer: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(layer, *arguments, **keywords)
        _wrap_loaded_back_ends()  # among which this layer's now is
        _report_what_is_out_of_reach(layer)

    return __init__


def _report_what_is_out_of_reach(layer: Any) -> None:
    method = type(getattr(layer, "quant_method", None))
    wrapped = {name for _, _, name, _ in _SEAMS if _is_wrapped(method, name)}
    is_expert_parallel = getattr(layer, "ep_size", 1) > 1
    if not wrapped:
        log.left(layer, method.__name__, "the plug-in does not replace this method")
    elif is_expert_parallel and "compute_ffn" not in wrapped:
        log.left(layer, method.__name__, "under expert parallelism it has no separate FFN")
    elif is_expert_parallel and _prefill_has_its_own_gemms(layer.quant_method):
        log.left(layer, f"{method.__name__} in prefill", "FD_USE_PHI_MOE_PERMUTE is set")
    graph_options = getattr(getattr(layer, "fd_config", None), "graph_opt_config", None)
    if wrapped and getattr(graph_options, "graph_opt_level", 0) > 0:
        log.left(layer, f"{method.__name__} in static graphs", "only eager calls are served")


def _prefill_has_its_own_gemms(method: Any) -> bool:
    is_set = getattr(sys.modules.get("fastdeploy.envs"), "FD_USE_PHI_MOE_PERMUTE", False)
    return bool(is_set) and getattr(method, "moe_quant_type", None) == "w16a16"
