"""A stand-in for FastDeploy's MoE layers, computed by the reference. Importing this needs Paddle.

Its releases differ where FastDeploy's do: "2.2" gives the gate float32, knows no biases or hook,
and ends its methods with the all-reduce. "current" has the all-reduce in the layer's `forward`.
"""

import collections
import sys
import types

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_moe import reference
from fastdeploy_moe.reference.activations import activate
from fastdeploy_moe.reference.sorting import permute
from support.layers import array, tensor

PACKAGE = "fastdeploy.model_executor.layers.moe"
EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 128, 128, 2
FP8_METHODS = ("DeepGemmFusedMoeMethod", "BlockWiseFP8MoEMethod")
NOAUX_TC = {"topk_method": "noaux_tc", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}

calls = collections.Counter()
groups = []


def real(values):
    return array(values).astype(np.float64)


def like(values, model):
    return tensor(values.astype(array(model).dtype))


def tensor_model_parallel_all_reduce(values, group=None):
    """In place. A single process acts as if one more rank held the same values."""
    calls["all-reduce"] += 1
    groups.append(group)
    total = values.astype("float32")
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.all_reduce(total)
    else:
        total = total * 2
    values.copy_(total.astype(values.dtype), True)
    return values


def rounded_to_fp8(rows):
    blocks = rows.reshape(len(rows), rows.shape[1] // 128, 128)
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / 448 + 1e-30
    return ((blocks / scale).astype(ml_dtypes.float8_e4m3fn) * scale).reshape(rows.shape)


def one_expert(layer, rows, expert):
    rounded = rounded_to_fp8 if layer.format == "block_wise_fp8" else np.asarray
    with_bias = getattr(layer, "with_bias", False)
    biases = (layer.up_gate_proj_bias, layer.down_proj_bias) if with_bias else ()
    first, second = (real(bias)[expert] for bias in biases) if biases else (0, 0)
    hidden = rounded(rows) @ layer.matrices[0][expert] + first
    activated = activate(hidden, getattr(layer, "activation", "swiglu"))
    return rounded(activated) @ layer.matrices[1][expert] + second


def ffn(layer, rows, counts, low_latency=False):
    """Rows that belong to no expert are NaN, where FastDeploy leaves them unwritten."""
    calls["ffn"] += 1
    inputs, output, counts = real(rows), np.full(rows.shape, np.nan), counts.tolist()
    for expert, (start, count) in enumerate(zip([0, *counts], counts, strict=False)):
        place = (expert, slice(count)) if low_latency else slice(start, count)
        output[place] = one_expert(layer, inputs[place], expert)
    return like(output, rows)


def route(layer, logits):
    options = {"renormalize": True}
    if layer.topk_method == "noaux_tc":
        options = {
            "scoring": "sigmoid",
            "n_group": max(layer.n_group, 1),
            "topk_group": max(layer.topk_group, 1),
            "renormalize": getattr(layer, "renormalize", True),
            "routed_scaling_factor": layer.routed_scaling_factor,
        }
    bias = layer.gate_correction_bias
    bias = None if bias is None else array(bias)
    ids, weights = reference.moe_route(real(logits), layer.top_k, correction_bias=bias, **options)
    return ids[:, ::-1], weights[:, ::-1]  # The order is not ours, as in some of its back ends.


def block(method, layer, x, logits, hook=None):
    calls["block"] += 1
    ids, weights = route(layer, logits)
    is_cutlass = hasattr(method, "compute_ffn")
    if hook is not None:
        hook(topk_ids=tensor(ids.astype(np.int32 if is_cutlass else np.int64)))
    rows, sums, places, expert_of_row = permute(array(x), ids, EXPERTS)
    if is_cutlass:
        expert_of_row = tensor(expert_of_row.astype(np.int64))
        expert_of_row = expert_of_row if getattr(layer, "with_bias", False) else None
        rows = method.compute_ffn(layer, tensor(rows), tensor(sums), expert_of_row)
    else:
        rows = ffn(layer, tensor(rows), tensor(sums))
    return like(reference.moe_expert_reduce(array(rows), weights, places, ids), x)


def apply_tp_of_2_2(self, layer, x, gate):
    output = block(self, layer, x, gate(x.astype("float32")))
    if layer.reduce_results and layer.tp_size > 1:
        tensor_model_parallel_all_reduce(output, layer.tp_group)
    return output


def current_apply_tp(self, layer, x, gate, topk_ids_hookfunc=None, fc2_latent_proj=None):
    output = block(self, layer, x, gate(x), topk_ids_hookfunc)
    return output if fc2_latent_proj is None else fc2_latent_proj(output)


def compute_ffn(
    self,
    layer,
    permute_input,
    token_nums_per_expert,
    expert_idx_per_token,
    used_in_ep_low_latency=False,
    estimate_total_token_nums=-1,
    dequant_scale=None,
    max_tokens_per_expert=None,
):
    return ffn(layer, permute_input, token_nums_per_expert, used_in_ep_low_latency)


class Gate(paddle.nn.Layer):
    def __init__(self, output_dtype="float32"):
        super().__init__()
        weight = np.random.default_rng(1).standard_normal((HIDDEN, EXPERTS), np.float32) / 8
        self.weight, self.output_dtype, self.input_dtypes = tensor(weight), output_dtype, set()

    def forward(self, x):
        self.input_dtypes.add(x.dtype)
        return (x.astype("float32") @ self.weight).astype(self.output_dtype)


class Layer(paddle.nn.Layer):
    def __init__(self, method, dtype="bfloat16", seed=0, **attributes):
        super().__init__()
        self.quant_method, self.top_k, self.layer_idx, self.topk_method = method, TOP_K, 0, ""
        self.n_group, self.topk_group, self.routed_scaling_factor = -1, -1, 1.0
        self.tp_size, self.ep_size, self.tp_group, self.reduce_results = 1, 1, "group", True
        self.gate_correction_bias = None
        self.format = getattr(method, "moe_quant_type", "block_wise_fp8")
        vars(self).update(attributes)
        self.matrices = [None, None]
        self.load(dtype, seed)

    def load(self, dtype="bfloat16", seed=0, size=1.0):
        random = np.random.default_rng(seed)
        shapes = {"up_gate_proj": (HIDDEN, 2 * WIDTH), "down_proj": (WIDTH, HIDDEN)}
        for index, (name, shape) in enumerate(shapes.items()):
            weight = random.standard_normal((EXPERTS, *shape)) * size / shape[0] ** 0.5
            weight, scale = weight.astype(dtype), None
            self.matrices[index] = weight.astype(np.float64)
            if self.format.startswith(("weight_only", "block_wise")):
                weight, scale = reference.quantize(weight, self.format)
                self.matrices[index] = reference.dequantize(weight, scale, self.format)
                setattr(self, self.quant_method.added_scale_attrs[index], tensor(scale))
            setattr(self, f"{name}_weight", tensor(weight))
            if getattr(self, "with_bias", False):
                bias = random.standard_normal((EXPERTS, shape[1])) / 4
                setattr(self, f"{name}_bias", tensor(bias.astype(dtype)))

    def forward(self, x, gate, *others, **keywords):
        output = self.quant_method.apply(self, x, gate, *others, **keywords)
        if self.sums_in_forward and self.reduce_results and self.tp_size > 1:
            output = tensor_model_parallel_all_reduce(output, self.tp_group)
        return output


def release(name="current", **replaced):
    """Puts new classes in `sys.modules`, and returns what builds layers of them.

    `replaced` can hold another `apply_tp` or `compute_ffn`, for a release that nobody has seen.
    """
    apply_tp = replaced.get("apply_tp", apply_tp_of_2_2 if name == "2.2" else current_apply_tp)

    def apply(self, *arguments, **keywords):
        return self.apply_tp(*arguments, **keywords)

    def define(module, class_name, base=object, **members):
        defined = type(class_name, (base,), members)
        key = f"{PACKAGE}.{module}"
        sys.modules[key] = types.ModuleType(key)
        setattr(sys.modules[key], class_name, defined)
        return defined

    scales = ["up_gate_proj_weight_scale", "down_proj_weight_scale"]
    fp8 = {"added_scale_attrs": [f"{scale}_inv" for scale in scales]}
    layer_class = define("moe", "FusedMoE", Layer, sums_in_forward=name != "2.2")
    cutlass = define(
        "fused_moe_cutlass_backend",
        "CutlassMoEMethod",
        moe_quant_type="w16a16",
        added_scale_attrs=scales,
        apply=apply,
        apply_tp=apply_tp,
        compute_ffn=replaced.get("compute_ffn", compute_ffn),
    )
    # Like FastDeploy, it loads these back ends only for a layer that needs one.
    lazy = {
        FP8_METHODS[0]: ("fused_moe_deepgemm_backend", {"apply": apply, "apply_tp": apply_tp}),
        FP8_METHODS[1]: ("fused_moe_triton_backend", {"apply": apply_tp}),
        "MarlinMethod": ("fused_moe_marlin_backend", {"apply": apply_tp}),
    }
    classes = {"w16a16": cutlass}

    def build(kind="w16a16", **options):
        if kind not in classes and kind in lazy:
            classes[kind] = define(lazy[kind][0], kind, **lazy[kind][1], **fp8)
        elif kind not in classes:
            classes[kind] = type("CutlassQuantizedMethod", (cutlass,), {"moe_quant_type": kind})
        return layer_class(classes[kind](), **options)

    return build


def expected(layer, x, gate):
    """One rank's block in float64, by way of neither the stand-in's methods nor our kernels."""
    return reference.moe_experts(
        real(x),
        *route(layer, gate(x)),
        *layer.matrices,
        up_gate_proj_bias=array(layer.up_gate_proj_bias) if hasattr(layer, "with_bias") else None,
        down_proj_bias=array(layer.down_proj_bias) if hasattr(layer, "with_bias") else None,
        activation=getattr(layer, "activation", "swiglu"),
    )
