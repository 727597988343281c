"""Writes a MoE block as each quantiser does, and gives the float64 weights that it stands for.

A writer takes a matrix [N,K]. It returns its module's tensors by name, and their values [N,K].
"""

import functools
import json
import re
from typing import NamedTuple

import numpy as np
import pytest

from support.checkpoints import save_tensors
from support.problems import BF16, FP8, FP16, FP32

EXPERTS, PREFIX = 4, "model.layers.0.mlp."


class Quantizer(NamedTuple):
    config: dict  # the quantization_config
    write: object


def to_torch(array):
    torch = pytest.importorskip("torch")
    data = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def to_numpy(tensor):
    torch = pytest.importorskip("torch")
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def compressed_tensors(preset, stored_as, **changes):
    """compressed-tensors itself finds the scales, writes the tensors and decodes them."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme, utils

    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(stored_as)

    def write(matrix):
        weight, (outputs, inputs) = to_torch(matrix.astype(BF16)), matrix.shape
        state = {"weight": weight}
        if arguments.strategy == "tensor":
            groups = weight.reshape(1, -1)
        elif arguments.strategy == "block":
            groups = weight.reshape(outputs // 128, 128, -1, 128).transpose(1, 2).flatten(2)
        else:
            groups = weight.reshape(outputs, -1, arguments.group_size or inputs)
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        state["weight_scale"], state["weight_zero_point"] = utils.calculate_qparams(
            groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        scale = stored["weight_scale"]
        exact = {"weight_scale": scale.float()} if scale.element_size() == 2 else {}
        values = compressor.decompress(stored | exact, scheme)["weight"]
        return {name: to_numpy(tensor) for name, tensor in stored.items()}, to_numpy(values)

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored_as, quantization_status="compressed"
    )
    return Quantizer(json.loads(config.model_dump_json()), write)


def integer_grid(matrix, bits, group_size, is_symmetric):
    """Codes [K,N], and zero points and float16 scales [K/g,N]. No zero point is 0, as in GPTQ."""
    groups = matrix.T.reshape(-1, matrix.shape[1] if group_size == -1 else group_size, len(matrix))
    scale = (np.ptp(groups, axis=1) / (2**bits - 1)).astype(FP16)
    zeros = np.rint(-groups.min(axis=1) / scale).clip(1, 2**bits - 1)
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if is_symmetric else zeros
    codes = np.rint(groups / scale[:, None] + zeros[:, None]).clip(0, 2**bits - 1)
    values = (codes - zeros[:, None]) * scale[:, None].astype(np.float64)
    return codes.reshape(matrix.T.shape), zeros, scale, values.reshape(matrix.T.shape).T


def words_of(codes, bits, order=None):
    """Along the last axis, from the lowest bits up."""
    fields = codes.astype(np.uint32).reshape(len(codes), -1, 32 // bits)[..., order or slice(None)]
    return (fields << np.arange(0, 32, bits)).sum(axis=-1).astype(np.uint32).view(np.int32)


def gptq(bits=4, group_size=128, sym=False, checkpoint_format="gptq"):
    def write(matrix):
        codes, zeros, scale, values = integer_grid(matrix, bits, group_size, sym)
        return {
            "qweight": words_of(codes.T, bits).T,
            "qzeros": words_of(zeros - (checkpoint_format == "gptq"), bits),
            "scales": scale,
            "g_idx": np.arange(len(scale), dtype=np.int32).repeat(len(codes) // len(scale)),
        }, values

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": False}
    return Quantizer(
        {"quant_method": "gptq", "checkpoint_format": checkpoint_format, **options}, write
    )


def awq(group_size=128):
    def write(matrix):
        codes, zeros, scale, values = integer_grid(matrix, 4, group_size, False)
        pack = functools.partial(words_of, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scale}, values

    options = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Quantizer({"quant_method": "awq", **options}, write)


def e2m1(matrix, scale):
    """The bytes [N,K/2] and the values, for float scales [N,K/g]."""
    scale = scale.astype(np.float64).repeat(matrix.shape[1] // scale.shape[1], axis=1)
    numbers = (matrix / scale).clip(-6, 6).astype("float4_e2m1fn")
    codes = numbers.view(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, numbers.astype(np.float64) * scale


def peaks_of(matrix, group_size):
    return np.abs(matrix).reshape(len(matrix), -1, group_size).max(axis=-1)


def modelopt_nvfp4():
    def write(matrix):
        outer = np.array(np.abs(matrix).max() / (6 * 448), FP32)
        scale = (peaks_of(matrix, 16) / 6 / outer).astype(FP8)
        codes, values = e2m1(matrix, scale.astype(FP32) * outer)
        scales = {"weight_scale": scale, "weight_scale_2": outer, "input_scale": np.ones((), FP32)}
        return {"weight": codes, **scales}, values

    return Quantizer({"quant_method": "modelopt", "quant_algo": "NVFP4"}, write)


def per_tensor_fp8(scale_name="weight_scale", **config):
    def write(matrix):
        scale = np.array(np.abs(matrix).max() / 448, FP32)
        weight = (matrix / scale).astype(FP8)
        tensors = {"weight": weight, scale_name: scale, "input_scale": np.ones((), FP32)}
        return tensors, weight.astype(np.float64) * scale

    return Quantizer({"quant_method": "fp8", "activation_scheme": "static", **config}, write)


def mxfp4_bytes(matrix):
    exponents = np.ceil(np.log2(peaks_of(matrix, 32) / 6))
    return e2m1(matrix, 2**exponents)[0], (exponents + 127).astype(np.uint8)


def deepseek_v4(is_fp4=True):
    """transformers decodes these."""
    pytest.importorskip("transformers")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def write(matrix):
        if is_fp4:
            codes, scale = mxfp4_bytes(matrix)
            weight = codes.view(np.int8)
        else:
            weight = (matrix * 256).astype(FP8)
            scale = np.full((len(matrix) // 128, matrix.shape[1] // 128), 119, np.uint8)
        scale = scale.view("float8_e8m0fnu")
        values = Fp8Dequantize(None)._dequantize_one(to_torch(weight), to_torch(scale))
        return {"weight": weight, "scale": scale}, to_numpy(values)

    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    return Quantizer(config, write)


def dense(matrix):
    return {"weight": matrix.astype(BF16)}, matrix.astype(BF16)


def random_matrix(rng, outputs, inputs):
    """Its columns, its groups and the whole differ in size from others."""
    sizes = rng.uniform(0.5, 1.5, (outputs, inputs // 16)).repeat(16, axis=1) * rng.uniform(
        0.5, 1.5
    )
    return (rng.standard_normal((outputs, inputs)) * sizes * inputs**-0.5).astype(FP32)


def save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_tensors(folder, {PREFIX + name: value for name, value in tensors.items()})


def save_block(folder, quantizer, hidden=256, width=384, model_type="deepseek_v3", others=None):
    """Returns the parameters of the equal unquantised layer. `others` maps patterns to writers."""
    rng = np.random.default_rng(0)
    router, bias = rng.standard_normal((EXPERTS, hidden), FP32) / 16, np.zeros(EXPERTS, FP32)
    is_v4 = model_type == "deepseek_v4"
    tensors = {
        "gate.weight": router,
        "gate.bias" if is_v4 else "gate.e_score_correction_bias": bias,
    }

    def add(module, outputs, inputs):
        writers = (write for key, write in (others or {}).items() if re.search(key, module))
        stored, values = next(writers, quantizer.write)(random_matrix(rng, outputs, inputs))
        tensors.update({f"{module}.{name}": value for name, value in stored.items()})
        return values.astype(np.float64).T

    parameters = {"gate_weight": router.T, "gate_correction_bias": bias}
    gate, up, down = ("w1", "w3", "w2") if is_v4 else ("gate_proj", "up_proj", "down_proj")
    routed = [f"experts.{expert}" for expert in range(EXPERTS)]
    for prefix, mlps in [("", routed), ("shared_", ["shared_experts"])]:
        parameters[f"{prefix}up_gate_proj_weight"] = np.stack(
            [
                np.hstack([add(f"{mlp}.{half}", width, hidden) for half in (gate, up)])
                for mlp in mlps
            ]
        )
        parameters[f"{prefix}down_proj_weight"] = np.stack(
            [add(f"{mlp}.{down}", hidden, width) for mlp in mlps]
        )
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "n_routed_experts": EXPERTS}
    routing = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
    config = {"model_type": model_type, "quantization_config": quantizer.config}
    save(folder, config | sizes | routing, tensors)
    return parameters


def save_gpt_oss(folder, hidden=160, width=224):
    """Likewise. transformers decodes the matrices."""
    pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    router, bias = rng.standard_normal((EXPERTS, hidden), FP32) / 16, rng.random(EXPERTS, FP32)
    tensors = {"router.weight": router, "router.bias": bias}
    parameters = {"gate_weight": router.T, "gate_bias": bias}
    for stored, name, shape in [
        ("experts.gate_up_proj", "up_gate_proj", (2 * width, hidden)),
        ("experts.down_proj", "down_proj", (hidden, width)),
    ]:
        parts = [mxfp4_bytes(random_matrix(rng, *shape)) for _ in range(EXPERTS)]
        codes, scales = map(np.stack, zip(*parts, strict=True))
        blocks = codes.reshape(*scales.shape, 16)
        bias = rng.standard_normal((EXPERTS, shape[0])).astype(BF16)
        tensors |= {f"{stored}_blocks": blocks, f"{stored}_scales": scales, f"{stored}_bias": bias}
        values = convert_moe_packed_tensors(to_torch(blocks), to_torch(scales))
        parameters |= {f"{name}_weight": to_numpy(values), f"{name}_bias": bias}
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_local_experts": EXPERTS}
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    save(folder, config | sizes | {"num_experts_per_tok": 2}, tensors)
    return parameters
