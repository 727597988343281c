"""The wrapper around a FastDeploy method, which serves the calls that it has a proof for."""

from __future__ import annotations

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import paddle

from ..._bindings import Tensor
from ..._bindings.paddle_private import in_sot, is_capturing_cuda_graph
from . import isolation, log
from .call import Call, Replacement
from .proof import Proof, extend
from .verdicts import Refused, Unproved

_CASES = "_fastdeploy_moe_cases"
_CALLS_WORTH_A_PROOF = 1000
_MOST_QUICK_CHANGES = 8

_proving = threading.Lock()


def taking_over(original: Callable[..., Tensor], call_type: type[Call]) -> Callable[..., Tensor]:
    parameters = list(inspect.signature(original).parameters.values())[2:]
    their_names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    our_names = dict(zip(their_names, call_type.LEADING, strict=False))
    names = [*call_type.LEADING, *their_names[len(call_type.LEADING) :]]

    @functools.wraps(original)
    def wrapper(self: Any, layer: Any, *positional: Any, **keywords: Any) -> Tensor:
        # FastDeploy's static mode allows no break in its graph, so this test comes first.
        if in_sot() or not paddle.in_dynamic_mode() or isolation.thread.is_probing:
            return original(self, layer, *positional, **keywords)
        arguments = dict(zip(names, positional, strict=False))
        if keywords or len(positional) > len(names):
            arguments |= {our_names.get(name, name): value for name, value in keywords.items()}
            extra = enumerate(positional[len(names) :], start=len(names) + 2)
            arguments |= {f"in position {index}": value for index, value in extra}
        call = call_type(original, self, layer, arguments)
        if call.size and (replacement := _case_of(call).replacement_for(call)):
            return replacement(arguments)
        return original(self, layer, *positional, **keywords)

    return wrapper


def _attributes_of(layer: Any) -> list[Any]:
    """A Paddle layer keeps its tensors and sublayers apart from its other attributes."""
    attributes = vars(layer)
    values = [*attributes.values()]
    for name in ("_parameters", "_buffers", "_sub_layers"):
        if registered := attributes.get(name):
            values += registered.values()
    return values


class _Case:
    """Where one kind of call stands on one layer."""

    def __init__(self) -> None:
        self.proof = Proof()
        self.replacement: Replacement | None = None
        self.attributes: list[Any] = []  # the layer's, when it was proved
        self.served_calls = 0  # since then
        self.quick_changes = 0
        self.waits = 0
        self.is_refused = False
        self.logged: set[str | None] = set()

    def replacement_for(self, call: Call) -> Replacement | None:
        """None means that FastDeploy's method must run."""
        if self.is_refused:
            return None
        if call.size > self.proof.reach or self._has_changed(call.layer):
            with _proving:
                return self._try_to_prove(call)
        self.served_calls += 1
        return self.replacement

    def _has_changed(self, layer: Any) -> bool:
        now, then = _attributes_of(layer), self.attributes
        return len(now) != len(then) or not all(map(operator.is_, now, then))

    def _try_to_prove(self, call: Call) -> Replacement | None:
        if is_capturing_cuda_graph():
            self._log_left(call, Unproved("a graph was captured before any call to prove it on"))
            return None
        if self.waits & (self.waits - 1):  # After a proof that showed nothing, pauses double.
            self.waits += 1
            return None
        try:
            if self.proof.reach and self._has_changed(call.layer):
                self._forget_proof()
            self.proof = extend(self.proof, call)
        except Refused as refusal:
            self.waits += 1
            if not isinstance(refusal, Unproved):
                self.is_refused, self.replacement, self.attributes = True, None, []
            self._log_left(call, refusal)
            return None
        self.replacement = call.replacement(self.proof.plan)
        self.attributes, self.waits = _attributes_of(call.layer), 0
        if self._is_first_time(None):
            detail = f"the worst probed row differs by {self.proof.worst_error:.2%}"
            log.served(call.layer, call.subject, detail)
        return self.replacement

    def _forget_proof(self) -> None:
        is_quick = self.served_calls < _CALLS_WORTH_A_PROOF
        self.quick_changes = self.quick_changes + 1 if is_quick else 0
        self.proof, self.replacement, self.attributes, self.served_calls = Proof(), None, [], 0
        if self.quick_changes > _MOST_QUICK_CHANGES:
            raise Refused("the layer's attributes keep changing")

    def _log_left(self, call: Call, refusal: Refused) -> None:
        if self._is_first_time(refusal.reason):
            log.left(call.layer, call.subject, refusal.reason, refusal.detail)

    def _is_first_time(self, outcome: str | None) -> bool:
        is_new = outcome not in self.logged
        self.logged.add(outcome)
        return is_new


class _Cases(dict[Hashable, _Case]):
    """Kept on the layer, so that they go with it. A copy of the layer starts without any."""

    def __reduce__(self) -> Any:
        return dict, ()


def _case_of(call: Call) -> _Case:
    attributes = vars(call.layer)
    if not isinstance(attributes.get(_CASES), _Cases):
        attributes[_CASES] = _Cases()
    cases, kind = attributes[_CASES], call.kind
    case: _Case = cases.get(kind) or cases.setdefault(kind, _Case())
    return case
