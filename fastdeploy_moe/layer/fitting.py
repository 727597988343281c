"""Whether tensors belong together, judged by their names, shapes and dtypes. Needs no Paddle."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import Array, underflows
from ..activations import Activation
from ..config import (
    DTYPES,
    EXPERT_BIASES,
    MATRICES,
    ROUTED_MATRICES,
    SCALES,
    SHARED,
    LayerConfig,
    LayerFormats,
    dtype_name,
)
from ..formats import (
    SCALE,
    SUFFIXES,
    VALUES,
    ZERO_POINT,
    TensorSpec,
    WeightFormat,
    formats_named,
    weight_format,
)

Specs = Mapping[str, TensorSpec]

# What `.numpy()` and `paddle.save` make of the dtypes that NumPy lacks.
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8"}
# A layer uses these whenever it holds them, whatever its options say.
BIASES = ("gate_bias", "gate_correction_bias", *EXPERT_BIASES)
_WHOLE_LAYER = {"gate_weight", *ROUTED_MATRICES}
_ADVICE = (
    "make the layer with the sizes, options, dtype, quant_method, group_size and zero_points "
    "that were saved"
)


def spec_of(value: Any) -> TensorSpec:
    """Of a Paddle tensor or a NumPy array."""
    return TensorSpec(tuple(value.shape), str(value.dtype).removeprefix("paddle."))


def specs_of(tensors: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {name: spec_of(value) for name, value in tensors.items()}


def possible_specs(
    config: LayerConfig, formats: LayerFormats, experts: int | None = None
) -> dict[str, TensorSpec]:
    """Of the parameters that a layer must hold, and of the BIASES that it may."""
    config = dataclasses.replace(config, use_correction_bias=True, with_bias=True)
    return config.parameter_specs(formats, experts)


def check_state(held: Specs, saved: Specs) -> None:
    """Refuses a load that would leave new tensors beside old ones that they do not go with.

    Part of a layer may be loaded, such as its router, but a matrix comes with its scales.
    """
    common = held.keys() & saved.keys()
    for name in filter(common.__contains__, held):
        shape, dtype = held[name]
        if tuple(saved[name].shape) != shape or saved[name].dtype not in (
            dtype,
            CARRIERS.get(str(dtype)),
        ):
            raise ValueError(
                f"the saved {name} is {saved[name]}, but this layer's is {held[name]}: {_ADVICE}"
            )
    groups = [{name + suffix for suffix in SUFFIXES} for name in MATRICES]
    if common >= _WHOLE_LAYER:
        groups = [held.keys() | saved.keys()]
    for group in filter(common.intersection, groups):
        if missing := sorted(group & held.keys() - common):
            raise ValueError(f"this layer has {missing[0]}, but the saved state has not: {_ADVICE}")
        if extra := sorted(group & saved.keys() - common):
            raise ValueError(f"the saved state has {extra[0]}, but this layer has not: {_ADVICE}")


def _fits(given: TensorSpec, wanted: TensorSpec) -> bool:
    dtypes = DTYPES if wanted.dtype is None else (wanted.dtype,)
    return given.shape == wanted.shape and given.dtype in dtypes


def check_tensor(name: str, given: TensorSpec, wanted: Specs, formats: LayerFormats) -> None:
    if name not in wanted:
        raise ValueError(f"this layer's options and {formats.of(name)} have no place for {name}")
    # The ops also take a router in the activations' dtype.
    spec = wanted[name]._replace(dtype=None) if name.endswith("gate_weight") else wanted[name]
    if not _fits(given, spec):
        reason = f" for {formats.of(name)}" if name.startswith(MATRICES) else ""
        raise ValueError(f"{name} must be {wanted[name]}{reason}, but is {given}")


def check_tensors(given: Specs, wanted: Specs, formats: LayerFormats, dtype: str) -> None:
    for name, spec in given.items():
        check_tensor(name, spec, wanted, formats)
    if missing := [name for name in wanted if name not in given and name not in BIASES]:
        raise ValueError(f"this layer needs {missing[0]}, for {formats.of(missing[0])}")
    for name, spec in given.items():
        if spec.dtype not in (wanted[name].dtype, dtype):
            raise ValueError(f"the layer's dtype is {dtype}, but {name} is {spec.dtype}")


def check_finite(name: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinity")


def cast(name: str, array: Array, dtype: str) -> Array:
    """A parameter in another dtype. Only float16 has a narrower range than the others."""
    if dtype != "float16" or array.dtype == np.float16:
        return array.astype(dtype, copy=False)
    exact = array.astype(np.float32)
    with np.errstate(over="ignore"):
        result = exact.astype(np.float16)
    lost = bool(np.isinf(result).any())
    if name in SCALES:  # which are up to 127 times smaller than the weights, and underflow first
        lost = underflows(exact, result)
    if lost:
        raise ValueError(f"{name} has values that float16 cannot hold: use bfloat16")
    return result


def _stored_width(prefix: str, given: Specs, quant_method: str, activation: Any) -> int:
    """The I of the routed experts, or with the prefix SHARED of the shared one, if there is one."""
    if (name := f"{prefix}down_proj_weight") not in given:
        return 0
    shape, stored = given[name].shape, weight_format(quant_method).tensors[VALUES]
    if len(shape) != 3:
        raise ValueError(
            f"{name} must have three axes, the first for the experts, but is {given[name]}"
        )
    inputs = shape[1 + stored.axes.index("k")] * stored.inputs_per_element
    first = given.get(f"{prefix}up_gate_proj_weight")
    if first and len(first.shape) == 3:  # which shows whether those inputs were filled up
        outputs = first.shape[1 + stored.axes.index("n")] * stored.outputs_per_element
        width = outputs // Activation.of(activation).columns_per_feature
        if 0 < inputs - width < stored.input_tile:
            return width
    return inputs


def stored_formats(config: LayerConfig, given: Specs, *quant_methods: Any) -> LayerFormats:
    """Finds the routed and the shared experts' group sizes, from the shapes of their scales."""
    shapes = config.parameter_shapes()

    def closest(prefix: str, quant_method: str) -> WeightFormat:
        def misfits(record: WeightFormat) -> int:
            return sum(
                name not in given or given[name].shape[1:] != spec.shape[1:]
                for matrix in (prefix + name for name in ROUTED_MATRICES)
                if matrix in shapes
                for name, spec in record.specs(matrix, *shapes[matrix]).items()
            )

        records = formats_named(quant_method)
        zero_points = any(prefix + name + ZERO_POINT in given for name in ROUTED_MATRICES)
        return min(records, key=lambda record: (record.zero_points != zero_points, misfits(record)))

    routed, shared = map(closest, ("", SHARED), quant_methods)
    return LayerFormats(routed, shared if config.shared_intermediate_size else routed)


def stored_dtype(config: LayerConfig, formats: LayerFormats, given: Specs) -> str | None:
    """The activations' dtype, if any of the tensors has it."""
    wanted = possible_specs(config, formats)
    return next((given[n].dtype for n in wanted if n in given and wanted[n].dtype is None), None)


def describe(
    given: Specs,
    quant_method: str,
    shared_quant_method: str | None,
    dtype: Any,
    group_size: int | None = None,
    zero_points: bool = False,
    **options: Any,
) -> tuple[LayerConfig, LayerFormats, str]:
    """The layer that has these parameters. What the arguments also say must agree with them."""
    if len(router := given["gate_weight"].shape) != 2:
        raise ValueError(f"gate_weight must have shape [H,E], but has {list(router)}")
    if shared_quant_method is None:
        has_scales = SHARED + "down_proj_weight" + SCALE in given
        shared_quant_method = quant_method if has_scales else "none"
    activation = options.get("activation", LayerConfig.activation)
    shared_activation = options.get("shared_activation") or activation
    evident: dict[str, Any] = {
        "hidden_size": router[0],
        "num_experts": router[1],
        "moe_intermediate_size": _stored_width("", given, quant_method, activation),
        "shared_intermediate_size": _stored_width(
            SHARED, given, shared_quant_method, shared_activation
        ),
        "use_correction_bias": "gate_correction_bias" in given,
        "with_bias": any(name in given for name in ("gate_bias", *EXPERT_BIASES)),
        "shared_expert_gate": "shared_gate_weight" in given,
    }
    config = LayerConfig(**options | evident)
    formats = stored_formats(config, given, quant_method, shared_quant_method)
    if group_size is not None or zero_points:
        routed = formats.routed
        stated = group_size or routed.group_size, zero_points or routed.zero_points
        formats = formats._replace(routed=weight_format(quant_method, *stated))
    if dtype is not None:
        options["dtype"] = dtype_name(dtype)
    evident["dtype"] = stored_dtype(config, formats, given) or options.get("dtype", DTYPES[0])
    for name, value in evident.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name} is {options[name]!r}, but the tensors make it {value!r}")
    return config, formats, evident["dtype"]


def summary(config: LayerConfig, formats: LayerFormats) -> str:
    """The options that differ from their defaults, and the format."""
    options = [
        f"{field.name}={getattr(config, field.name)!r}"
        for field in dataclasses.fields(config)
        if getattr(config, field.name) != field.default
    ]
    if formats.shared is not formats.routed:
        options.append(f"shared_quant_method={formats.shared.quant_method!r}")
    return ", ".join([*options, str(formats.routed)])
