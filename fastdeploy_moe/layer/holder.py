"""What a layer holds, and the rules that keep its parts together however they are set."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import paddle

from .._bindings import Tensor
from .._bindings.paddle_private import Layer, has_values
from ..config import DTYPES, MATRICES, OPTIONS, PARAMETERS, LayerConfig, LayerFormats, dtype_name
from ..formats import SCALE, TensorSpec
from . import fitting
from .weights import PinnedWeight, Weight, as_array, spec_of

Self = TypeVar("Self", bound="ParameterHolder")

_SCALES = tuple(name + SCALE for name in MATRICES)
_BFLOAT16_ROUNDING = 2.0**-8


class ParameterHolder(Layer):
    """`FusedMoE`, but for computing. Each option and each parameter is an attribute."""

    def _configure(
        self, config: LayerConfig, formats: LayerFormats, dtype: str, experts: int | None = None
    ) -> None:
        """Leaves the parameters as they are. In a shard, `experts` is fewer than the config's."""
        config.check_sizes(formats)
        vars(self).update(
            {name: getattr(config, name) for name in OPTIONS},
            **{name: None for name in (*PARAMETERS, "expert_map") if not hasattr(self, name)},
            _formats=formats,
            _quant_method=formats.routed.quant_method,
            _shared_quant_method=formats.shared.quant_method,
            _experts_held=experts or config.num_experts,
            _last_dtype=dtype,
        )
        # The first parameter that has the layer's dtype. With FP8 there may be none.
        specs = config.parameter_specs(formats)
        self._dtype_witness = next(
            (n for n in specs if n.startswith(MATRICES) and not specs[n].dtype), None
        )

    @property
    def config(self) -> LayerConfig:
        return LayerConfig(*(getattr(self, name) for name in OPTIONS))

    @property
    def quant_method(self) -> str:
        return self._formats.routed.quant_method

    @property
    def group_size(self) -> int:
        return self._formats.routed.group_size

    @property
    def shared_quant_method(self) -> str:
        return self._formats.shared.quant_method

    @property
    def _dtype_name(self) -> str:
        """The name of the dtype that x has."""
        witness = self._dtype_witness
        return str(spec_of(getattr(self, witness)).dtype if witness else self._last_dtype)

    def _tensors(self) -> dict[str, Tensor]:
        """Those that the kernels read, without a subclass's."""
        return {name: value for name in PARAMETERS if (value := getattr(self, name)) is not None}

    def _specs(self) -> dict[str, TensorSpec]:
        """Of the parameters that the layer can hold."""
        config = dataclasses.replace(self.config, use_correction_bias=True, with_bias=True)
        return config.parameter_specs(self._formats, self._experts_held)

    def _check_parts(self) -> None:
        fitting.check_tensors(specs_of(self._tensors()), self._specs(), self._formats)

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes these tensors themselves as parameters."""
        specs = self._specs()
        for name in filter(tensors.__contains__, PARAMETERS):
            self._set_parameter(name, Weight.holding(tensors[name]), specs)
        self._check_parts()

    def _copy_with(
        self: Self,
        config: LayerConfig,
        formats: LayerFormats,
        tensors: Mapping[str, Tensor | None],
        experts: int | None = None,
    ) -> Self:
        """A deep copy, with all that a subclass has added, but with these tensors for its own."""
        replaced = {id(value): None for name, value in self._tensors().items() if name in tensors}
        layer = copy.deepcopy(self, replaced)
        layer._configure(config, formats, self._dtype_name, experts or self._experts_held)
        layer._hold({name: value for name, value in tensors.items() if value is not None})
        return layer

    def _set_parameter(self, name: str, value: Any, specs: fitting.Specs) -> None:
        given = spec_of(value)
        fitting.check_tensor(name, given, specs, self._formats)
        kind = PinnedWeight if given.dtype == specs[name].dtype else Weight
        is_parameter = hasattr(value, "trainable")
        super().__setattr__(name, kind.adopt(value) if is_parameter else kind.holding(value))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARAMETERS and isinstance(value, paddle.Tensor):
            self._set_parameter(name, value, self._specs())
        elif (
            name in PARAMETERS
            and value is None
            and name not in fitting.BIASES
            and name in self._specs()
        ):
            raise ValueError(f"this layer needs {name}, so it cannot be None")
        else:
            super().__setattr__(name, value)

    def add_parameter(self, name: str, parameter: Any) -> Any:
        if name not in PARAMETERS:
            return super().add_parameter(name, parameter)
        setattr(self, name, parameter)
        return parameter

    def before_load(self, state: Mapping[str, Any]) -> None:
        held = self.own_parameters()
        names = [name for name in (*PARAMETERS, *SHARD_PARAMETERS) if state.get(name) is not None]
        fitting.check_state(
            {
                name: spec_of(held[name])
                for name in (*PARAMETERS, *SHARD_PARAMETERS)
                if name in held
            },
            {name: spec_of(_as_saved(state[name])) for name in names},
        )

    def before_cast(self, dtype: Any) -> None:
        try:
            name = dtype_name(dtype)
        except ValueError:
            raise ValueError(f"a MoE layer can be cast to one of {DTYPES}, not {dtype}") from None
        if name == "float16" != self._dtype_name:
            for key, scale in self._tensors().items():
                if key in _SCALES and not scale.keeps_dtype and has_values(scale):
                    check_scale_fits_float16(key, as_array(scale))
        self._last_dtype = name

    def astype(self: Self, dtype: Any = None) -> Self:
        # In Paddle 3.3 the inherited method casts nothing.
        self.to(dtype=dtype_name(dtype))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_formats" in state:
            return
        # A pickle of 0.1.0 lacks the later options, the group size and the dtype.
        config = LayerConfig(**{name: state[name] for name in OPTIONS if name in state})
        specs = specs_of(self.own_parameters())
        methods = vars(self).pop("quant_method"), state["_shared_quant_method"]
        del vars(self)["_has_shared_expert"]
        formats = fitting.stored_formats(config, specs, *methods)
        dtype = fitting.stored_dtype(config, formats, specs) or DTYPES[0]
        self._configure(config, formats, dtype, specs["down_proj_weight"].shape[0])


# A shard has these too, which tell its weights from another's of the same shapes.
SHARD_PARAMETERS = ("expert_map", "share_rank")


def specs_of(tensors: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {name: spec_of(value) for name, value in tensors.items()}


def _as_saved(value: Any) -> Any:
    return value if isinstance(value, paddle.Tensor) else np.asarray(value)


def check_scale_fits_float16(name: str, scale: Any) -> None:
    """A scale is up to 127 times smaller than its weights, so it underflows long before them."""
    exact = scale.reshape(len(scale), -1).astype(np.float64)
    with np.errstate(over="ignore"):
        errors = np.linalg.norm(exact.astype(np.float16) - exact, axis=1)
    if (lost := errors > _BFLOAT16_ROUNDING * np.linalg.norm(exact, axis=1)).any():
        raise ValueError(
            f"float16 cannot hold {name} of expert {lost.argmax()}: "
            "cast the layer before quantising it, or keep it in bfloat16"
        )
