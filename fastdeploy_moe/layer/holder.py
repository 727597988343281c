"""What a layer holds, and the rules that keep its parts together however they are set."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import paddle

from .._bindings import Tensor
from .._bindings.paddle_private import Layer, call_untraced, has_values
from ..config import (
    DTYPES,
    MATRICES,
    OPTIONS,
    PARAMETERS,
    SCALES,
    LayerConfig,
    LayerFormats,
    dtype_name,
)
from ..formats import TensorSpec
from . import fitting
from .fitting import spec_of, specs_of
from .weights import PinnedWeight, Weight, as_array, make_contiguous

Self = TypeVar("Self", bound="ParameterHolder")

# A shard also has two that tell its weights from another's of the same shapes.
_STATE = (*PARAMETERS, "expert_map", "share_rank")


class ParameterHolder(Layer):
    """`FusedMoE`, but for computing. Each option and each parameter is an attribute."""

    _awaited: tuple[str, ...] = ()
    # The matrices that a load left as [E,N,K] for speed. Views that a user gave are not among them.
    _transposed: tuple[Tensor, ...] = ()

    def _configure(
        self, config: LayerConfig, formats: LayerFormats, dtype: str, experts: int | None = None
    ) -> None:
        """Leaves the parameters as they are. In a shard, `experts` is fewer than the config's."""
        config.check_sizes(formats)
        self.__dict__.update(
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
    def zero_points(self) -> bool:
        return self._formats.routed.zero_points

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
        return fitting.possible_specs(self.config, self._formats, self._experts_held)

    def _check_tensors(self, config: LayerConfig) -> None:
        wanted = fitting.possible_specs(config, self._formats, self._experts_held)
        fitting.check_tensors(specs_of(self._tensors()), wanted, self._formats, self._dtype_name)

    def _check_parts(self) -> None:
        self._refuse_half_replaced_matrices()
        self._check_tensors(self.config)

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
        # Or the copying would first move the matrices that it is about to leave out.
        transposed = self.__dict__.pop("_transposed", ())
        try:
            layer = copy.deepcopy(self, replaced)
        finally:
            if transposed:
                self._transposed = transposed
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
        if name in OPTIONS and "_formats" in vars(self):
            self._check_tensors(dataclasses.replace(self.config, **{name: value}))
        elif name in PARAMETERS and isinstance(value, paddle.Tensor):
            if value is not getattr(self, name):
                self._set_parameter(name, value, self._specs())
                self._await_companions(name)
                self._forget_replaced_matrices()
            return
        elif name in PARAMETERS and name not in fitting.BIASES and name in self._specs():
            raise TypeError(f"{name} must be a Paddle tensor, but is {type(value).__name__}")
        super().__setattr__(name, value)

    def _forget_replaced_matrices(self) -> None:
        if self._transposed:
            held = set(map(id, self._tensors().values()))
            self._transposed = tuple(weight for weight in self._transposed if id(weight) in held)

    def _await_companions(self, name: str) -> None:
        """A quantised matrix is replaced whole. Until it has been, the layer refuses to run."""
        if name in self._awaited:
            self._awaited = tuple(other for other in self._awaited if other != name)
        elif matrix := next(filter(name.startswith, MATRICES), None):
            parts = [matrix + suffix for suffix in self._formats.of(name).tensors]
            if not any(part in self._awaited for part in parts):
                self._awaited += tuple(part for part in parts if part != name)

    def _refuse_half_replaced_matrices(self) -> None:
        if self._awaited:
            raise ValueError(
                f"a quantised matrix and its scales go together, so assign {self._awaited[0]} too. "
                "To change one of them alone, use its set_value()"
            )

    def add_parameter(self, name: str, parameter: Any) -> Any:
        if name not in PARAMETERS:
            return super().add_parameter(name, parameter)
        setattr(self, name, parameter)
        return parameter

    def before_load(self, state: Mapping[str, Any]) -> None:
        held, saved = (
            {name: spec_of(tensors[name]) for name in _STATE if tensors.get(name) is not None}
            for tensors in (self.own_parameters(), state)
        )
        fitting.check_state(held, saved)
        self._awaited = tuple(name for name in self._awaited if name not in saved)

    def make_contiguous(self) -> None:
        """Moves the matrices that `from_pretrained` left as [E,N,K] to [E,K,N], for good."""
        for weight in self._transposed:
            make_contiguous(weight)
        self.__dict__.pop("_transposed", None)

    def before_store(self) -> None:
        if self._transposed:
            call_untraced(self.make_contiguous)  # an export makes its state dict in static mode

    def __getstate__(self) -> dict[str, Any]:
        self.make_contiguous()
        return self.__dict__

    def before_cast(self, dtype: Any) -> None:
        try:
            name = dtype_name(dtype)
        except ValueError:
            raise ValueError(f"a MoE layer can be cast to one of {DTYPES}, not {dtype}") from None
        if name == "float16" != self._dtype_name:
            for key, scale in self._tensors().items():
                if key in SCALES and not scale.keeps_dtype and has_values(scale):
                    fitting.cast(key, as_array(scale), name)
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
        methods = self.__dict__.pop("quant_method"), state["_shared_quant_method"]
        del self.__dict__["_has_shared_expert"]
        formats = fitting.stored_formats(config, specs, *methods)
        dtype = fitting.stored_dtype(config, formats, specs) or DTYPES[0]
        self._configure(config, formats, dtype, specs["down_proj_weight"].shape[0])
