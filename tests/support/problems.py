"""Seeded random arguments for every op."""

import dataclasses
import math

import ml_dtypes
import numpy as np

BF16, FP16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)

MATRIX_OPS = ("moe_experts", "moe_expert_ffn", "moe_shared_expert", "fused_expert_moe")
OPS = (
    "moe_route",
    "moe_topk_select",
    "noaux_tc",
    "moe_expert_dispatch",
    "moe_expert_reduce",
    "moe_align_block_size",
    *MATRIX_OPS,
)
# (quant_method, group_size)
QUANTIZED_FORMATS = (
    *((f"weight_only_int{bits}", group) for bits in (8, 4) for group in (-1, 64, 128)),
    ("block_wise_fp8", -1),
)
# One for each family of GPU kernels.
KERNEL_FORMATS = (
    ("none", -1),
    ("weight_only_int8", -1),
    ("weight_only_int4", 64),
    ("block_wise_fp8", -1),
)
# Long arrays repeat their values to save time. With a prime period no two tiles are alike.
PERIOD = 262_147


def floats(values):
    return np.array(values, FP32)


def ints(values):
    return np.array(values, np.int32)


@dataclasses.dataclass
class Problem:
    tokens: int = 5
    hidden: int = 64
    width: int = 64
    experts: int = 4
    top_k: int = 2
    dtype: np.dtype = BF16
    activation: str = "swiglu"
    biases: bool = False
    quant_method: str = "none"
    group_size: int = -1
    skew: float = 0.0  # the spread of the experts' mean logits
    counts: tuple[int, ...] | None = None  # rows for each expert; replaces tokens, experts, top_k
    seed: int = 0

    def __post_init__(self):
        if self.counts is not None:
            self.tokens, self.experts, self.top_k = sum(self.counts), len(self.counts), 1
        self.rng = np.random.default_rng(self.seed)

    def __str__(self):
        shown = [f"T{self.tokens}-H{self.hidden}-I{self.width}-E{self.experts}-k{self.top_k}"]
        for field in dataclasses.fields(self)[5:]:
            value = getattr(self, field.name)
            if value != field.default:
                shown.append(field.name if field.name in ("biases", "counts") else str(value))
        return "-".join(shown)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, op, **overrides):
        """Keyword arguments for the op, the same ones each time."""
        return getattr(self.but(), f"_{op}")() | overrides

    @property
    def _positive(self):
        """A sum of a few terms can cancel to nothing, and then no rounding is within 1% of it."""
        return self.hidden < 32 or self.width < (32 if "fp8" in self.quant_method else 8)

    def _values(self, shape, scale=1.0, dtype=None):
        values = self.rng.standard_normal(min(math.prod(shape), PERIOD), FP32)
        if self._positive:
            values = np.abs(values) + 0.25
        return np.resize((values * scale).astype(dtype or self.dtype), shape)

    def _rows(self, count):
        # Large enough for swigluoai's limits to matter.
        return self._values((count, self.hidden), 4.0 if self.activation == "swigluoai" else 1.0)

    def _logits(self):
        logits = self.rng.standard_normal((self.tokens, self.experts), FP32)
        return logits + self.skew * self.rng.standard_normal(self.experts, FP32)

    def _routing_bias(self):
        return self.rng.standard_normal(self.experts, FP32) / self.experts if self.biases else None

    def _ids(self):
        if self.counts is not None:
            return ints(self.rng.permutation(np.repeat(range(self.experts), self.counts))[:, None])
        return ints(np.argpartition(-self._logits(), self.top_k - 1)[:, : self.top_k])

    def _slot_weights(self):
        return floats(self.rng.uniform(0.1, 1, (self.tokens, self.top_k)))

    def _projection(self, name, experts, inputs, outputs):
        size = 1 / inputs if self._positive else inputs**-0.5
        if self.quant_method == "none":
            return {f"{name}_weight": self._values((experts, inputs, outputs), size)}
        if self.quant_method == "block_wise_fp8":
            weight, typical = self._values((experts, outputs, inputs), 64.0, FP8), 64
            scales, dtype = (experts, -(-outputs // 128), -(-inputs // 128)), FP32
        else:
            nibbles = self.quant_method == "weight_only_int4"
            shape = (experts, outputs // 2 if nibbles else outputs, inputs)
            weight, typical = self.rng.integers(-128, 128, shape, np.int8), 5 if nibbles else 74
            groups = () if self.group_size == -1 else (-(-inputs // self.group_size),)
            scales, dtype = (experts, *groups, outputs), self.dtype
        scale = self.rng.uniform(0.5, 1.5, scales) * size / typical
        return {f"{name}_weight": weight, f"{name}_scale": scale.astype(dtype)}

    def _weights(self, experts):
        return {
            **self._projection("up_gate_proj", experts, self.hidden, 2 * self.width),
            **self._projection("down_proj", experts, self.width, self.hidden),
            "quant_method": self.quant_method,
            "activation": self.activation,
        }

    def _bias(self, outputs):
        return self._values((self.experts, outputs), 0.5) if self.biases else None

    def _moe_route(self):
        return {
            "gating_output": self._logits(),
            "top_k": self.top_k,
            "correction_bias": self._routing_bias(),
        }

    def _moe_topk_select(self):
        return {
            "gating_logits": self._logits(),
            "bias": self._routing_bias(),
            "moe_topk": self.top_k,
            "apply_norm_weight": True,
            "enable_softmax_top_k_fused": False,
        }

    def _noaux_tc(self):
        scores = 1 / (1 + np.exp(-self._logits()))
        return {
            "scores": scores,
            "scores_with_bias": scores + self.rng.standard_normal(self.experts, FP32) / 8,
            "n_group": 1,
            "topk_group": 1,
            "topk": self.top_k,
            "renormalize": True,
            "routed_scaling_factor": 2.5,
        }

    def _moe_expert_dispatch(self):
        return {
            "input": self._rows(self.tokens),
            "gating_output": self._logits(),
            "gating_correction_bias": self._routing_bias(),
            "w4a8_in_scale": None,
            "moe_topk": self.top_k,
        }

    def _moe_expert_reduce(self):
        rows = self.tokens * self.top_k
        return {
            "ffn_out": self._rows(rows),
            "top_k_weight": self._slot_weights(),
            "permute_indices_per_token": ints(self.rng.permutation(rows)).reshape(self.top_k, -1),
            "top_k_indices": self._ids(),
            "down_proj_bias": self._bias(self.hidden),
        }

    def _moe_align_block_size(self):
        return {"topk_ids": self._ids(), "num_experts": self.experts, "block_size": 4}

    def _moe_experts(self):
        return {
            "x": self._rows(self.tokens),
            "topk_idx": self._ids(),
            "topk_weight": self._slot_weights(),
            **self._weights(self.experts),
            "up_gate_proj_bias": self._bias(2 * self.width),
            "down_proj_bias": self._bias(self.hidden),
        }

    def _moe_expert_ffn(self):
        counts = np.bincount(self._ids().ravel(), minlength=self.experts)
        return {
            "permute_input": self._rows(self.tokens * self.top_k),
            "tokens_expert_prefix_sum": counts.cumsum(),
            **self._weights(self.experts),
            "up_gate_proj_bias": self._bias(2 * self.width),
        }

    def _moe_shared_expert(self):
        return {"x": self._rows(self.tokens), **self._weights(1)}

    def _fused_expert_moe(self):
        arguments = self._moe_experts()
        for name in ("topk_idx", "topk_weight", "activation"):
            del arguments[name]
        # On these grids the logits are exact in float32, so no near tie can go either way.
        x = np.round(arguments.pop("x").astype(FP32) * 16) / 16
        gate = self.rng.integers(-8, 9, (self.hidden, self.experts)) / 32
        return {
            "input": x.astype(self.dtype),
            "gate_weight": floats(gate),
            "up_gate_proj_scale": None,
            "down_proj_scale": None,
            "moe_topk": self.top_k,
            "norm_topk_prob": True,
            "group_moe": False,
        } | arguments


def low_latency_layout(arguments, slots):
    """moe_expert_ffn's arguments with `slots` rows an expert, the unused ones NaN."""
    rows = arguments["permute_input"]
    counts = np.diff(arguments["tokens_expert_prefix_sum"], prepend=0)
    padded = np.full((len(counts), slots, rows.shape[1]), np.nan, rows.dtype)
    padded[np.arange(slots) < counts[:, None]] = rows
    return arguments | {
        "permute_input": padded,
        "tokens_expert_prefix_sum": counts,
        "used_in_ep_low_latency": True,
    }
