"""Converts PaddleFormers' MoE blocks. It has no experts interface, so their forward is replaced."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle

from ..._bindings.paddle_private import hide_from_sot, hook_tables
from .families import family_of
from .recipe import Recipe, is_converted
from .trial import try_out

NO_BLOCKS = "none of its layers has a sublayer called experts"

# SOT would trace a graph for each parameter whose address a Stack asks for.
hide_from_sot(str(Path(__file__).parent))


def blocks(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, but is {type(model).__name__}")
    for path, layer in model.named_sublayers(include_self=True):
        if isinstance(getattr(layer, "experts", None), paddle.nn.Layer):
            yield path, layer


def prepare(model: Any, block: Any) -> Callable[[], None]:
    family = family_of(block)
    if getattr(block, "sequence_parallel", False):
        raise ValueError("it uses sequence parallelism")
    if "forward" in vars(block) and not is_converted(block):
        raise ValueError("its forward has been replaced")
    for path, layer in block.named_sublayers():
        if any(hook_tables(layer)) or "forward" in vars(layer):
            raise ValueError(f"{path} has a hook or its own forward, which would not be called")
    family.check(block)
    recipe = Recipe(block, family)
    try_out(block, recipe)
    config = pkgutil.resolve_name("paddleformers.transformers.configuration_utils:PretrainedConfig")

    def change() -> None:
        recipe.install(block)
        paddle.jit.not_to_static(config.get)  # translating it recurses, which stops any export

    return change
