"""Every use of a name that Paddle does not document."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

# Guards each name that eager calls can do without.
_if_present = contextlib.suppress(AttributeError, ImportError)

with _if_present:
    from paddle.jit.sot.psdb import in_sot as in_sot

_FAILED_PROGRAMS: list[Any] = []


def run_custom_op(name: str, *arguments: Any) -> Any:
    return paddle._C_ops._run_custom_op(name, *arguments)


def amp_is_on() -> bool:
    core = paddle.base.core
    return bool(core._get_amp_attrs()._amp_level != core.AmpLevel.O0)


def in_to_static_mode() -> bool:
    return bool(paddle.base.dygraph.base.in_to_static_mode())


def is_capturing_cuda_graph() -> bool:
    return bool(paddle.base.core.is_cuda_graph_capturing())


def add_to_sot_api(function: Callable[..., Any]) -> None:
    with _if_present:
        from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

        paddle_api_list.append(function)


def hide_from_sot(path_prefix: str) -> None:
    with _if_present:
        paddle.base.core.eval_frame_skip_file_prefix((path_prefix,))


def watch_set_num_threads(notify: Callable[[int], None]) -> None:
    """Paddle has no way to read the count back, and every predictor resets it to 1."""
    with _if_present:
        set_num_threads = paddle.base.core.set_num_threads

        @functools.wraps(set_num_threads)
        def set_and_notify(threads: int) -> None:
            set_num_threads(threads)
            notify(int(threads))

        paddle.base.core.set_num_threads = paddle.base.libpaddle.set_num_threads = set_and_notify


def keep_failed_program() -> None:
    """For an error raised in a trace. Paddle files a trace's parameters under its program's id()
    and clears them only on success, so a new program at that address would inherit them."""
    _FAILED_PROGRAMS.append(paddle.static.default_main_program())


def guard_traces_against_garbage() -> None:
    """In Paddle 3.0 to 3.3, a recursive closure holds a trace's list of values in a reference
    cycle, so the list can outlive a backward program that it points into. pybind11 then hands out
    its entries for new values at the same addresses. A release with no such closure is left alone.
    """
    with _if_present:
        from paddle.jit.dy2static.pir_partial_program import RunnableProgram

        list_values = RunnableProgram._get_program_all_values

        def list_values_without_garbage(program: Any) -> list[Any]:
            in_cycle = list_values(program)
            values = list(in_cycle)
            in_cycle.clear()
            return values

        if {"all_values", "extend_values"} <= set(list_values.__code__.co_cellvars):
            RunnableProgram._get_program_all_values = staticmethod(list_values_without_garbage)


def tensor_sharing(array: Any, place: Any = None) -> Any:
    """On `place`, by default the current device. On the CPU it shares the NumPy array's memory."""
    tensor = paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)
    place = place or paddle.framework._current_expected_place()
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


def share_memory(source: Any, target: Any) -> None:
    """Unlike after `detach()`, a later cast of one of them in place leaves the other alone."""
    target.get_tensor()._share_data_with(source.get_tensor())


def has_values(tensor: Any) -> bool:
    """False for a parameter made under `LazyGuard`, until it is initialised or set."""
    return bool(tensor._is_initialized())


def eagerly() -> Any:
    """A context in which ops run at once, even while a graph is traced."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


@paddle.jit.not_to_static
def call_untraced(function: Callable[[], None]) -> None:
    """Runs `function` at once and as it is, even in a trace. SOT breaks its graph here."""
    callback = paddle.base.core.set_eval_frame(None)
    try:
        with eagerly():
            function()
    finally:
        paddle.base.core.set_eval_frame(callback)


def hook_tables(layer: Any) -> tuple[Any, ...]:
    return layer._forward_pre_hooks, layer._forward_post_hooks


def buffer_table(layer: Any) -> Any:
    return layer._buffers


def nested_parameters(layers: Any, sublayers: Any, name: str) -> list[Any]:
    """Each `layer.sublayer.name` or None. Faster than getattr, and no graph value in a trace."""
    return [layer._sub_layers[sub]._parameters.get(name) for layer in layers for sub in sublayers]


class Parameter(EagerParamBase):
    """A parameter that can stay out of a layer's casts, and can refuse a distributed checkpoint."""

    keeps_dtype = False

    @classmethod
    def adopt(cls, parameter: Any) -> Any:
        """Gives a plain parameter this class in place, so that it stays the caller's object."""
        if type(parameter) is EagerParamBase or isinstance(parameter, Parameter):
            parameter.__class__ = cls
        return parameter

    def _to(self, device: Any = None, dtype: Any = None, *rest: Any, **keywords: Any) -> Any:
        # An enclosing layer's astype() casts each parameter through this.
        return super()._to(device, None if self.keeps_dtype else dtype, *rest, **keywords)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        source: Any = self.detach() if self.keeps_dtype else super()
        return source.to(*arguments, **keywords)

    def distributed_target(self, key: str, targets: Mapping[str, Any], saved: Any) -> Any:
        """What `paddle.distributed.load_state_dict` is to write to, asked before it writes any.

        `saved` gives the shape and the dtype's name for each key of the checkpoint.
        """
        return self


class Layer(paddle.nn.Layer):
    """A layer that hears of loads, stores and casts, also of those by an enclosing layer."""

    def before_load(self, state: Mapping[str, Any]) -> None:
        """Gets what `set_state_dict` has for this layer, before it changes any layer."""

    def before_store(self) -> None:
        """Called before a state dict is made for anything but `set_state_dict`."""

    def before_cast(self, dtype: Any) -> None:
        """Called by `to()`, `bfloat16()`, `amp.decorate()` and the like."""

    def own_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in self._parameters.items() if value is not None}

    def share_members_with(self, other: Layer) -> None:
        """The other's parameters, buffers and sublayers become this layer's too."""
        members = "_parameters", "_buffers", "_non_persistable_buffer_names_set", "_sub_layers"
        self.__dict__.update({name: vars(other)[name] for name in members})

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        # An enclosing layer's set_state_dict calls nothing of ours but this, to list the
        # parameters, and then skips those that do not fit. Only its frame has the new state.
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name == "_state_dict_impl":
            frame = frame.f_back
        prefix = structured_name_prefix
        if frame and frame.f_code is _SET_STATE_DICT:
            state = frame.f_locals["state_dict"]
            if frame.f_locals["use_structured_name"]:
                ours = (key for key in map(str, state) if key.startswith(prefix))
                keys = {key.removeprefix(prefix): key for key in ours}
            else:
                keys = {name: value.name for name, value in self.own_parameters().items()}
            self.before_load({name: state[key] for name, key in keys.items() if key in state})
        else:
            self.before_store()
        return super()._state_dict_impl(destination, include_sublayers, prefix, *rest, **keywords)

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **keywords: Any) -> None:
        def convert(tensor: Any, device: Any, dtype: Any, blocking: Any) -> Any:
            keeps_dtype = isinstance(tensor, Parameter) and tensor.keeps_dtype
            return func(tensor, device, None if keeps_dtype else dtype, blocking)

        if dtype is not None:
            self.before_cast(dtype)
        super()._apply(convert, device, dtype, *rest, **keywords)


_SET_STATE_DICT = inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__


def _distributed_targets(targets: Mapping[Any, Any], metadata_list: Any) -> dict[Any, Any]:
    """`targets` holds tensors, or from `sharded_state_dict()` records that hold them."""
    names = {key: key if isinstance(key, str) else key[0] for key in targets}
    held = {names[key]: getattr(value, "local_tensor", value) for key, value in targets.items()}
    ours = {name: tensor for name, tensor in held.items() if isinstance(tensor, Parameter)}
    saved = {
        name: (getattr(chunk, "global_shape", None) or chunk.local_shape, chunk.dtype)
        for metadata in metadata_list
        for name, (chunk, *_) in metadata.state_dict_metadata.items()
    }
    result = dict(targets)
    for key, name in names.items():
        if name in ours and result[key] is ours[name]:
            result[key] = ours[name].distributed_target(name, ours, saved)
        elif name in ours:
            result[key] = copy.copy(result[key])
            result[key].local_tensor = ours[name].distributed_target(name, ours, saved)
    return result


def _consult_parameters_in_distributed_loads() -> None:
    """That load copies whatever overlaps, in whatever dtype, and calls nothing of a layer's."""
    module: Any = sys.modules[paddle.distributed.load_state_dict.__module__]
    manager: Any = getattr(module, "_metadata_manager", None)

    def consulting(load: Any) -> Any:
        @functools.wraps(load)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            call = inspect.signature(load).bind(*arguments, **keywords)
            first, targets = next(iter(call.arguments.items()))
            if not any(
                isinstance(getattr(t, "local_tensor", t), Parameter) for t in targets.values()
            ):
                return load(*arguments, **keywords)
            metadata = call.arguments.get("metadata_list") or manager.get_metadata_list()
            try:
                call.arguments[first] = _distributed_targets(targets, metadata)
            except ValueError:
                if manager is not None:  # or the next load would take this metadata for its own
                    manager.clear()
                raise
            return load(*call.args, **call.kwargs)

        return wrapper

    for name in ("_load_state_dict", "local_load_state_dict"):
        if hasattr(module, name):
            setattr(module, name, consulting(getattr(module, name)))


_consult_parameters_in_distributed_loads()
