"""`quantize_experts`: quantises an `ExpertWeights` of any framework's tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array
from .config import ROUTED_MATRICES, dtype_name
from .experts import ExpertWeights, Tensor
from .formats import UNQUANTIZED, weight_format


def quantize_experts(
    experts: ExpertWeights,
    quant_method: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
) -> ExpertWeights:
    """New experts with quantised matrices, on the same device. The biases are shared.

    The tensors may be PyTorch's, Paddle's or NumPy's. The options are those of `FusedMoE.quantize`.
    """
    if not isinstance(experts, ExpertWeights):
        raise TypeError(f"experts must be an ExpertWeights, but is {type(experts).__name__}")
    if experts.quant_method not in UNQUANTIZED.names:
        raise ValueError(f"the experts are already quantised, with {experts.quant_method!r}")
    record = weight_format(quant_method, group_size, zero_points)
    if record.rounding is None:
        raise ValueError(f"weights cannot be quantised to {record}")

    fields: dict[str, Any] = {"quant_method": record.quant_method, "layout": None}
    for name in ROUTED_MATRICES:
        matrices, to_tensor = _as_array(name, getattr(experts, name))
        if matrices.ndim != 3 or not matrices.size:
            raise ValueError(f"{name} must be a stack of matrices, but is {list(matrices.shape)}")
        if experts.layout == "nk":
            matrices = matrices.swapaxes(1, 2)
        record.check_size(f"the K of {name}", matrices.shape[1])
        parts = record.quantize_stack(name, matrices)
        for suffix in record.tensors:
            field = name.removesuffix("_weight") + suffix if suffix else name
            fields[field] = to_tensor(parts[name + suffix])
    return dataclasses.replace(experts, **fields)


def _as_array(name: str, tensor: Tensor) -> tuple[Array, Callable[[Array], Tensor]]:
    """For reading, with the function that makes tensors of the same kind."""
    packages = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
    if packages.isdisjoint({"numpy", "torch", "paddle"}):
        raise TypeError(f"{name} must be a tensor, but is {type(tensor).__name__}")
    dtype = dtype_name(tensor.dtype)
    if "paddle" in packages:
        from .layer.weights import as_array, to_tensor

        return as_array(tensor), functools.partial(to_tensor, place=tensor.place)
    if "torch" in packages:
        import torch

        def to_torch(array: Array) -> Tensor:
            data = torch.from_numpy(array.view(np.uint8))
            return data.view(getattr(torch, array.dtype.name)).to(tensor.device)

        bits = tensor.detach().cpu().view(torch.int32 if dtype == "float32" else torch.int16)
        return bits.numpy().view(dtype), to_torch
    return tensor, np.asarray
