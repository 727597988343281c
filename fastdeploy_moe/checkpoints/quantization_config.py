"""From a checkpoint's quantization_config to the readers that its matrices may need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..formats import BLOCK_FP8, FP8_BLOCK, NO_GROUPS, weight_format
from . import packed_readers as packed
from .files import Checkpoint
from .model_config import text_sections
from .readers import DENSE, WHOLE, Reader, beside, block_fp8, column_fp8

Section = Mapping[str, Any]

_BLOCK = [FP8_BLOCK, FP8_BLOCK]
_GROUP_SIZES = {4: (NO_GROUPS, 32, 64, 128), 8: (NO_GROUPS, 64, 128)}
_WEIGHT_SCALE, _WEIGHT_PACKED = beside("weight_scale"), beside("weight_packed")


def _entry(section: Section, name: str, allowed: Sequence[Any], default: Any = None) -> Any:
    value = section.get(name)
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise ValueError(
            f"the quantization_config's {name} must be {' or '.join(map(repr, allowed))}, "
            f"but is {value!r}"
        )
    return allowed[allowed.index(value)]


def _sections(parent: Section, name: str) -> list[Section]:
    children = parent.get(name) or {}
    if not isinstance(children, dict) or not all(type(c) is dict for c in children.values()):
        raise ValueError(f"the quantization_config's {name} must map names to JSON objects")
    return list(children.values())


def _refuse_activation_order(name: str, value: Any) -> None:
    raise ValueError(
        f"the quantization_config's {name} is {value!r}, but activation order is not supported"
    )


def _scale_inv(name: str) -> str:
    return f"{name}_scale_inv"


def _fp8(config: Section) -> list[Reader]:
    has_blocks = _entry(config, "weight_block_size", (_BLOCK, None)) is not None
    scales = (_scale_inv, beside("scale"))  # DeepSeek-V3's and V4's
    readers = [block_fp8(scale) for scale in scales]
    if _entry(config, "expert_dtype", ("fp8", "fp4"), "fp8") == "fp4":
        readers += [packed.mxfp4(str, scale) for scale in scales]
    if not has_blocks:
        readers = [column_fp8(scale, WHOLE) for scale in (_WEIGHT_SCALE, _scale_inv)] + readers
    return readers


def _gpt_oss_mxfp4(config: Section) -> list[Reader]:
    return [packed.mxfp4(beside("blocks"), beside("scales"), bytes_a_block=16)]


def _compressed_tensors(config: Section) -> list[Reader]:
    for transform in _sections(config.get("transform_config") or {}, "config_groups"):
        for use in transform.get("apply") or ():
            if use.get("location") in ("input", "output"):
                raise ValueError(
                    "the quantization_config's transform_config rotates activations while the "
                    "model runs, which is not supported"
                )
    # A scheme may be for other layers. If it is for an expert, no reader takes all its tensors.
    readers, refusals = [], []
    for scheme in _sections(config, "config_groups"):
        try:
            readers += _scheme(scheme) if scheme.get("weights") else []
        except ValueError as error:
            refusals.append(error)
    if refusals and not readers:
        raise refusals[0]
    return readers


def _scheme(scheme: Section) -> list[Reader]:
    weights = scheme["weights"]
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse_activation_order("actorder", weights["actorder"])
    is_float = _entry(weights, "type", ("int", "float"), "int") == "float"
    bits = _entry(weights, "num_bits", (4, 8), 8)
    may_be_asymmetric = bits == 4 and not is_float
    is_symmetric = _entry(weights, "symmetric", (True, False)[: 1 + may_be_asymmetric], True)
    if is_float and bits == 4:
        if _entry(weights, "group_size", (16, 32)) == 32:
            return [packed.mxfp4(_WEIGHT_PACKED, _WEIGHT_SCALE)]
        return [packed.nvfp4(_WEIGHT_PACKED, "weight_global_scale", divides=True)]

    strategies = ("channel", "block" if is_float else "group", "tensor")[: 2 + (bits == 8)]
    implied = {None: "tensor", NO_GROUPS: "channel"}.get(weights.get("group_size"), "group")
    strategy = _entry(weights, "strategy", strategies, implied)
    outputs_a_scale = WHOLE if strategy == "tensor" else 1
    if strategy == "block":
        _entry(weights, "block_structure", (_BLOCK,))
        weight_only = weight_format("weight_only_fp8", FP8_BLOCK)
        record = BLOCK_FP8 if scheme.get("input_activations") else weight_only
        return [block_fp8(_WEIGHT_SCALE, record)]
    if is_float:
        return [column_fp8(_WEIGHT_SCALE, outputs_a_scale)]
    size = _entry(weights, "group_size", _GROUP_SIZES[bits]) if strategy == "group" else NO_GROUPS
    readers = [packed.packed_integers(bits, size, zero_points=not is_symmetric)]
    return readers + ([packed.signed_bytes(size, outputs_a_scale)] if bits == 8 else [])


def _modelopt(config: Section) -> list[Reader]:
    nvfp4 = packed.nvfp4(str, "weight_scale_2", divides=False)
    by_matrix, by_column = column_fp8(_WEIGHT_SCALE, WHOLE), column_fp8(_WEIGHT_SCALE, 1)
    algorithms = {
        "nvfp4": [nvfp4],
        "w4a16_nvfp4": [nvfp4],
        "fp8": [by_matrix],
        "fp8_per_channel_per_token": [by_column],
        "mixed_precision": [nvfp4, by_matrix, by_column],
    }
    return algorithms[_entry(config.get("quantization") or config, "quant_algo", [*algorithms])]


def _gptq(config: Section) -> list[Reader]:
    bits = _entry(config, "bits", (4, 8))
    group_size = _entry(config, "group_size", _GROUP_SIZES[bits], 128)
    # With static groups, or with only one, the order leaves no trace in the tensors.
    if config.get("desc_act") and not config.get("static_groups") and group_size != NO_GROUPS:
        _refuse_activation_order("desc_act", config["desc_act"])
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    version = _entry(config, key, ("gptq", "gptq_v2"), "gptq")
    is_symmetric = _entry(config, "sym", (True, False) if bits == 4 else (True,), bits == 8)
    return [packed.gptq(bits, group_size, is_symmetric, zero_offset=int(version == "gptq"))]


def _awq(config: Section) -> list[Reader]:
    _entry(config, "bits", (4,), 4)
    _entry(config, "zero_point", (True,), True)
    for name in ("version", "format"):
        _entry(config, name, ("gemm",), "gemm")
    return [packed.awq(_entry(config, "group_size", _GROUP_SIZES[4], 128))]


_QUANT_METHODS: dict[str, Callable[[Section], list[Reader]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss_mxfp4,
}


def readers_for(checkpoint: Checkpoint) -> tuple[Reader, ...]:
    """In the order in which to try them. Any checkpoint may leave some matrices dense."""
    sections = [*text_sections(checkpoint.config)]
    names = ("quantization_config", "compression_config")
    quantization = next(filter(None, (s.get(name) for s in sections for name in names)), None)
    if quantization is None and any(name.endswith("weight_scale") for name in checkpoint.files):
        # Earlier releases of modelopt wrote only a file of their own.
        own = checkpoint.optional_json("hf_quant_config.json")
        quantization = own and {**own, "quant_method": "modelopt"}
    if quantization is None:
        return (DENSE,)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if not isinstance(method, str) or method not in _QUANT_METHODS:
        raise ValueError(
            f"the checkpoint is quantised with {method or quantization!r}, which is not supported: "
            f"use one of {', '.join(_QUANT_METHODS)}, or an unquantised one with quant_method="
        )
    if quantization.get("expert_dtype") is None and "expert_dtype" in sections[-1]:
        quantization = {**quantization, "expert_dtype": sections[-1]["expert_dtype"]}
    readers = _QUANT_METHODS[method](quantization)
    # One reader's tensors may be a subset of another's.
    return (*sorted(readers, key=lambda reader: -len(reader.components)), DENSE)
