"""A back end for transformers' experts interface. The model keeps its router and shared expert."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..activations import Activation
from ..experts import ExpertWeights
from ..ops import moe_experts
from ..reference import row_errors
from .probe import find_activation

IMPLEMENTATION = "fastdeploy_moe"
NO_BLOCKS = "none of its modules uses the experts interface of transformers"

_FLAGS = ("has_gate", "has_bias", "is_transposed", "config")  # set by use_experts_implementation
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Several times what bfloat16 costs transformers' own code. The probe has made the close comparison.
_TRIAL_TOLERANCE = 0.05


@dataclass(frozen=True)
class Recipe:
    """How one experts module runs. It holds no tensor, so the module may move or load others."""

    first: str  # the name of the first matrix
    activation: Activation
    layout: str
    has_bias: bool
    has_post_norm: bool
    is_sharded: bool  # then the id E stands for an expert of another rank

    def weights(self, module: Any) -> ExpertWeights:
        return ExpertWeights(
            getattr(module, self.first),
            module.down_proj,
            up_gate_proj_bias=getattr(module, f"{self.first}_bias") if self.has_bias else None,
            down_proj_bias=module.down_proj_bias if self.has_bias else None,
            activation=self.activation,
            layout=self.layout,
        )

    def run(self, module: Any, x: Any, ids: Any, weights: Any) -> Any:
        experts, expert_map = self.weights(module), None
        if x.dtype != (dtype := experts.down_proj_weight.dtype):  # as under autocast
            return self.run(module, x.to(dtype), ids, weights).to(x.dtype)
        if weights.dtype != dtype:
            weights = weights.float()
        if self.is_sharded:
            count = len(experts.down_proj_weight)
            # A rank may hold fewer experts than a token chooses.
            local = torch.arange(max(count + 1, ids.shape[-1]), dtype=torch.int32, device=x.device)
            expert_map = local.where(local < count, -1)
        if not self.has_post_norm:
            return moe_experts(x, ids, weights, experts, expert_map=expert_map)

        # The norm comes between the experts and the sum, so each choice goes in as a token.
        rows, slots = x.repeat_interleave(ids.shape[-1], dim=0), ids.reshape(-1, 1)
        ones = torch.ones_like(slots, dtype=torch.float32)
        rows = moe_experts(rows, slots, ones, experts, expert_map=expert_map)
        last = len(experts.down_proj_weight) - 1
        rows = module._apply_post_expert_norm(rows, slots[:, 0].clamp(max=last))
        return (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(dtype)


def _is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _find_recipe(module: Any) -> Recipe:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    for name in (first, "down_proj"):
        weight: Any = getattr(module, name, None)
        plain = type(weight) in (torch.Tensor, torch.nn.Parameter) or _is_distributed(weight)
        if not plain or weight.dtype not in _DTYPES or weight.ndim != 3:
            found = f"{type(weight).__name__} of {getattr(weight, 'dtype', None)}"
            raise ValueError(f"{name} must be unquantised, with 3 axes, but is a {found}")
    function = module._apply_gate if module.has_gate else module.act_fn
    if learned := [name for name, _ in module.named_parameters() if name.startswith("act_fn.")]:
        raise ValueError(f"its activation has learned parameters: {', '.join(learned)}")

    output_axis = 2 if module.is_transposed else 1
    activation = find_activation(
        lambda hidden: function(torch.tensor(hidden, device="cpu")).double().numpy(),
        getattr(module, first).shape[output_axis],
        module.down_proj.shape[3 - output_axis],
    )
    return Recipe(
        first,
        activation,
        "kn" if module.is_transposed else "nk",
        module.has_bias,
        getattr(module, "has_post_expert_norm", False),
        # Earlier releases of transformers do not say.
        getattr(module, "_is_expert_parallel", _is_distributed(module.down_proj)),
    )


@torch.no_grad()
def _try_out(module: Any, recipe: Recipe) -> None:
    """Compares a few tokens with the module as it runs now, which the flags may not describe."""
    down = module.down_proj
    if down.is_meta or _is_distributed(down):  # offloaded or sharded: not all here
        return
    hidden = down.shape[2 if module.is_transposed else 1]
    x = torch.randn(2, hidden, generator=torch.Generator().manual_seed(0), device="cpu").to(down)
    ids = torch.tensor([[0], [len(down) - 1]], device=down.device)
    weights = torch.tensor([[0.5], [1.5]]).to(down)
    try:
        ours = recipe.run(module, x, ids, weights)
    except TypeError as error:
        raise ValueError(str(error)) from error
    theirs = module.forward(x, ids, weights)
    finite = theirs.isfinite().all(1)  # weights that are still to be loaded may hold anything
    errors = row_errors(*(y[finite].double().cpu().numpy() for y in (ours, theirs)))
    if errors.max(initial=0) > _TRIAL_TOLERANCE:
        raise ValueError(f"its output is {errors.max():.0%} off that of the experts it declares")


def experts_forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    # A module is without one if it shares its config with a model that was converted.
    if not hasattr(module, "fastdeploy_moe"):
        module.fastdeploy_moe = _find_recipe(module)
    return module.fastdeploy_moe.run(module, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)


def blocks(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    for path, module in model.named_modules():
        if all(hasattr(module, flag) for flag in _FLAGS):
            yield path, module


def prepare(model: Any, block: Any) -> Callable[[], None]:
    recipe = _find_recipe(block)
    _try_out(block, recipe)

    def change() -> None:
        block.fastdeploy_moe = recipe
        # The model's too, since generate() may set the configs within it from that one.
        for config in (getattr(model, "config", None), block.config):
            if isinstance(config, PreTrainedConfig):
                config._experts_implementation = IMPLEMENTATION

    return change
