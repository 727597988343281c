"""`convert`: has all of a model's experts run on these kernels, or changes nothing."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar, cast

Model = TypeVar("Model")


class Library(Protocol):
    """What the module for one library of models provides."""

    NO_BLOCKS: str  # why a model may have nothing to convert

    def blocks(self, model: Any) -> Iterable[tuple[str, Any]]:
        """The parts to convert, with their paths in the model."""

    def prepare(self, model: Any, block: Any) -> Callable[[], None]:
        """Changes nothing, and returns the change, which cannot fail. ValueError says why not."""


# By the package that a model's base class comes from. Each is imported only when it is needed.
_LIBRARIES = {"paddle": "paddleformers", "torch": "transformers"}


def _library_of(model: Any) -> Library:
    for ancestor in type(model).__mro__:
        if name := _LIBRARIES.get(ancestor.__module__.partition(".")[0]):
            return cast(Library, importlib.import_module(f"{__package__}.{name}"))
    raise TypeError(
        f"model must be a model of {' or '.join(_LIBRARIES.values())}, "
        f"but is {type(model).__name__}"
    )


def convert(model: Model) -> Model:
    """Makes the model's experts run on these kernels, on the weights where they lie. Returns it.

    Raises ValueError, and changes nothing, if it has no experts or some cannot be reproduced.
    """
    library = _library_of(model)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    name = type(model).__name__ + (f" (model type {model_type!r})" if model_type else "")
    changes = []
    for path, block in library.blocks(model):
        try:
            changes.append(library.prepare(model, block))
        except ValueError as error:
            where = f"{path} ({type(block).__name__})" if path else "it"
            raise ValueError(f"{name} cannot be converted because of {where}: {error}") from error
    if not changes:
        raise ValueError(f"{name} cannot be converted: {library.NO_BLOCKS}")
    for change in changes:
        change()
    return model
