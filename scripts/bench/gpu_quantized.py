"""Random quantised layers, made directly in their stored formats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .gpu_problems import Weights
from .shapes import LayerShape

FORMATS = {
    "int8": ("weight_only_int8", -1),
    "int4": ("weight_only_int4", -1),
    "int4 g128": ("weight_only_int4", 128),
    "fp8": ("block_wise_fp8", 128),
}


def _random_matrices(
    method: str, group: int, experts: int, inputs: int, outputs: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if method == "block_wise_fp8":
        values = torch.randn(experts, outputs, inputs, dtype=torch.bfloat16, device="cuda")
        blocks = torch.rand(experts, -(-outputs // group), -(-inputs // group), device="cuda")
        return values.to(torch.float8_e4m3fn), (blocks + 0.5) * inputs**-0.5
    per_byte, spread = (2, 4.6) if method == "weight_only_int4" else (1, 74.0)
    stored = torch.randint(
        -128, 128, (experts, outputs // per_byte, inputs), dtype=torch.int8, device="cuda"
    )
    groups = [-(-inputs // group)] if group > 0 else []
    scales = torch.rand(experts, *groups, outputs, device="cuda") + 0.5
    return stored, (scales * inputs**-0.5 / spread).bfloat16()


def _expand(method: str, group: int, stored: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """One expert's matrix as float32 [K,N]. The NumPy reference would take seconds for each."""
    rows, inputs = stored.shape
    if method == "block_wise_fp8":
        scales = scales.repeat_interleave(group, 0).repeat_interleave(group, 1)
        return (stored.float() * scales[:rows, :inputs]).T
    data = stored.view(torch.uint8)
    if method == "weight_only_int8":
        values = data.view(rows // 2, -1, 2, 4, 8, 2).permute(1, 3, 5, 4, 0, 2).float() - 128
    else:
        nibbles = torch.stack([data & 15, data >> 4], -1).view(rows // 2, -1, 4, 2, 4, 2, 4)
        values = nibbles.permute(1, 3, 6, 4, 5, 0, 2).float() - 8
    if group > 0:
        scales = scales.repeat_interleave(group, 0)[:inputs]
    return values.reshape(inputs, -1) * scales


@dataclass(frozen=True)
class QuantizedWeights(Weights):
    up_gate_scale: torch.Tensor
    down_scale: torch.Tensor
    method: str
    group: int

    @staticmethod
    def random_of(name: str, shape: LayerShape) -> QuantizedWeights:
        method, group = FORMATS[name]
        up_gate, up_gate_scale = _random_matrices(
            method, group, shape.experts, shape.hidden, 2 * shape.width
        )
        down, down_scale = _random_matrices(method, group, shape.experts, shape.width, shape.hidden)
        return QuantizedWeights(up_gate, down, up_gate_scale, down_scale, method, group)

    def options(self) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "up_gate_proj_scale": self.up_gate_scale,
            "down_proj_scale": self.down_scale,
        }

    def of_expert(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        return (
            _expand(self.method, self.group, self.up_gate[expert], self.up_gate_scale[expert]),
            _expand(self.method, self.group, self.down[expert], self.down_scale[expert]),
        )
