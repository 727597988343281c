"""Proves a recipe against the block's own code before anything is changed."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import paddle

from ..._bindings.paddle_private import hook_tables
from ...reference import row_errors
from .recipe import Recipe

_WIDTH, _TOKENS = 4, 16
_TOLERANCE = 1e-3


def _miniature(block: Any, shared: str, hidden: int, random: np.random.Generator) -> Any:
    """The same block with narrow experts of random float32 weights.

    So it runs on a CPU, where Paddle has no 16-bit matmul, costs little memory, and hides nothing
    behind a bias of zero or a tie.
    """
    stand_ins: dict[int, Any] = {id(table): type(table)() for table in hook_tables(block)}
    for layer in block.sublayers(include_self=True):  # these may hold process groups
        for name in ("config", "group"):
            if (value := vars(layer).get(name)) is not None:
                stand_ins[id(value)] = value
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        shape, is_bias = list(tensor.shape), name.endswith("bias")
        if name.partition(".")[0] in ("experts", shared):
            if "down_proj" not in name:
                shape[-1] = _WIDTH * (2 if "up_gate" in name or "gate_up" in name else 1)
            elif not is_bias:
                shape[-2] = _WIDTH
            scale = 16  # so that some values pass gpt-oss's limit
        else:
            scale = 4
        values = random.random(shape, np.float32)
        if "correction" in name:
            values *= 0.1
        else:
            values = (values - 0.5) * (1 if is_bias else scale / hidden**0.5)
        stand_ins[id(tensor)] = paddle.to_tensor(values)
    miniature = copy.deepcopy(block, stand_ins)
    vars(miniature).pop("forward", None)
    miniature.eval()
    return miniature


@paddle.no_grad()
def try_out(block: Any, recipe: Recipe) -> None:
    family, random = recipe.family, np.random.default_rng(0)
    routed, shared = recipe.weights(block, blank=True)
    down, hidden = routed.down_proj_weight, family.router(block)[0].shape[0]
    try:  # With no tokens, the ops only check the dtypes, the sizes and the options.
        with paddle.device_guard(down.place):
            recipe.run(block, paddle.empty([0, hidden], down.dtype), routed, shared)
    except TypeError as error:
        raise ValueError(str(error)) from error

    with paddle.device_guard(paddle.CPUPlace()), paddle.amp.auto_cast(False):
        miniature = _miniature(block, family.shared, hidden, random)
        x = paddle.to_tensor(random.standard_normal((1, _TOKENS, hidden), np.float32))
        try:
            theirs = family.own_output(miniature, x)
        except Exception as error:
            raise ValueError(f"its own forward fails on a trial: {error!r}") from error
        copy.deepcopy(recipe).install(miniature)
        ours = miniature.forward(x)
    ours = ours[0] if isinstance(ours, tuple) else ours
    worst = row_errors(ours.numpy()[0], theirs.numpy().reshape(_TOKENS, hidden)).max()
    if worst > _TOLERANCE:
        raise ValueError(f"its own forward and the ops differ by {worst:.1%} on a trial")
