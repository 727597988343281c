"""Turns a model's config.json into a layer's configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config import FP8_BLOCK, LayerConfig
from .families import FAMILIES, Family, Key


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"config.json's model_type must be one of {', '.join(FAMILIES)}, but is {model_type!r}"
        )
    return FAMILIES[model_type]


def _value(config: Mapping[str, Any], key: Any) -> Any:
    if not isinstance(key, Key):
        return key
    given = {name: config[name] for name in key.names if config.get(name) is not None}
    if not given:
        # transformers reads a null flag as false, and gives a null number no meaning.
        if key.kind is bool and key.names[0] in config:
            return False
        if key.default is None or key.names[0] in config:
            raise ValueError(f"config.json has no value for {' or '.join(key.names)}")
        return key.default
    for name, value in given.items():
        if type(value) is not key.kind and (type(value), key.kind) != (int, float):
            raise ValueError(f"config.json's {name} must be {key.kind.__name__}, but is {value!r}")
    if len(set(given.values())) > 1:
        raise ValueError(f"config.json's entries must agree, but are {given}")
    return key.kind(next(iter(given.values())))


def _check_quantization(quantization: Any) -> None:
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method != "fp8":
        raise ValueError(
            f"the checkpoint is quantised with {method or quantization!r}, which is not supported: "
            "use an unquantised or block FP8 one, and layer.quantize() for int8 or int4"
        )
    block = quantization.get("weight_block_size")
    if block != [FP8_BLOCK, FP8_BLOCK]:
        raise ValueError(
            f"config.json's weight_block_size must be {[FP8_BLOCK, FP8_BLOCK]}, but is {block}"
        )


def layer_config(config: Mapping[str, Any]) -> LayerConfig:
    family = family_of(config)
    if quantization := config.get("quantization_config"):
        _check_quantization(quantization)
    for name, allowed in family.assumes.items():
        if config.get(name, allowed[0]) not in allowed:
            raise ValueError(
                f"config.json's {name} must be {allowed[0]!r}, but is {config[name]!r}"
            )
    options = {name: _value(config, key) for name, key in family.options.items()}
    shared_width = _value(config, family.shared_experts) * options["moe_intermediate_size"]
    return LayerConfig(**options, shared_intermediate_size=shared_width)
