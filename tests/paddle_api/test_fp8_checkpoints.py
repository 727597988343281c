"""Block FP8 checkpoints, against transformers on their dequantised weights."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from support.checkpoints import ModelBlock, edit_config, edit_tensors
from support.checks import assert_rows_close
from support.layers import array, tokens
from support.tiny_models import tiny_model

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.checkpoints import Block

FP8, HIDDEN = "float8_e4m3fn", 192
EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"


def spread(scales, shape):
    return scales.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def save_fp8_model(folder, quantized="experts", width=256, original=True):
    """Quantises the matrices whose names match. Returns the block with their new values."""
    model = tiny_model(
        "glm4_moe", hidden_size=HIDDEN, moe_intermediate_size=width, n_routed_experts=4
    )
    rng = np.random.default_rng(0)
    model.save_pretrained(folder, save_original_format=original)
    stored = {}

    def dequantize(tensors):
        for name in [name for name in tensors if re.search(quantized, name)]:
            shape = tensors[name].shape
            blocks = (*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
            values = (tensors[name] * 256).astype(FP8)
            scales = np.exp2(rng.integers(-12, -8, blocks)).astype(np.float32)
            stored.update({name: values, f"{name}_scale_inv": scales})
            tensors[name] = values.astype(np.float32) * spread(scales, shape)

    edit_tensors(folder, dequantize)
    block = ModelBlock(type(model).from_pretrained(folder))
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    return block


def assert_loads_like(block, folder, quant_method):
    layer, x = FusedMoE.from_pretrained(folder, 1), tokens(2, 20, HIDDEN)
    assert layer.quant_method == quant_method
    assert_rows_close(array(layer(x)), block(array(x)), 0.01)


@pytest.mark.parametrize(
    ("quantized", "quant_method"),
    [
        ("experts", "block_wise_fp8"),
        (r"\.experts", "block_wise_fp8"),
        (r"\.experts|shared_experts.up", "block_wise_fp8"),
        ("shared_experts", "none"),
        (r"experts.*(gate|up)_proj", "none"),
        (r"experts\.[^0]", "none"),
        (r"experts\.[^2]", "none"),
        ("self_attn", "none"),
    ],
)
def test_any_matrices_may_be_left_unquantised(quantized, quant_method, tmp_path):
    assert_loads_like(save_fp8_model(tmp_path, quantized), tmp_path, quant_method)


def test_a_shard_of_decoded_experts_may_cut_through_blocks(tmp_path):
    save_fp8_model(tmp_path, r"\.experts\.[^0]")
    block = Block(tmp_path, 1)
    shard = SimpleNamespace(experts=[0, 3], width=range(100, 200), shared_width=range(0))
    whole, part = block.read("float32"), block.read("float32", shard)
    up_gate = whole["up_gate_proj_weight"][[0, 3]][..., np.r_[100:200, 356:456]]
    assert np.array_equal(part["up_gate_proj_weight"], up_gate)
    assert np.array_equal(part["down_proj_weight"], whole["down_proj_weight"][[0, 3], 100:200])


@pytest.mark.parametrize("width", [256, 192])
def test_stacked_experts(width, tmp_path):
    block = save_fp8_model(tmp_path, r"\.experts", width, original=False)
    assert_loads_like(block, tmp_path, "block_wise_fp8")


def widened(name, value):
    return name, value.astype("bfloat16") if value.dtype == FP8 else value


def as_deepseek_v4_has_them(name, value):
    if not name.endswith("_scale_inv"):
        return name, value
    return name.replace("weight_scale_inv", "scale"), (np.log2(value) + 127).astype(np.uint8)


@pytest.mark.parametrize("respell", [widened, as_deepseek_v4_has_them])
def test_other_spellings(respell, tmp_path):
    def edit(tensors):
        tensors |= dict(respell(name, tensors.pop(name)) for name in list(tensors))

    block = save_fp8_model(tmp_path)
    edit_tensors(tmp_path, edit)
    assert_loads_like(block, tmp_path, "block_wise_fp8")


@pytest.mark.parametrize("quantized", ["experts", r"experts\.[^0]"], ids=["all", "some"])
@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("", lambda values: np.full_like(values, -500), "has NaN"),
        ("", lambda values: values.astype("bfloat16") * 1.1, "not FP8 numbers"),
        ("_scale_inv", lambda scales: scales * [1, np.nan], "has NaN"),
        ("_scale_inv", lambda scales: scales * [[np.inf], [1]], "infinity"),
        ("_scale_inv", lambda scales: scales[:1], "must have shape"),
        ("_scale_inv", None, "has no scales"),
    ],
)
def test_bad_values_and_scales(quantized, suffix, change, words, tmp_path):
    def edit(tensors):
        value = tensors.pop(EXPERT + suffix)
        tensors |= {EXPERT + suffix: change(value)} if change else {}

    save_fp8_model(tmp_path, quantized)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=f"{EXPERT}.*{words}"):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_blocks_that_straddle_gate_and_up_are_refused(tmp_path):
    save_fp8_model(tmp_path, width=192)
    with pytest.raises(ValueError, match=r"multiple of 128.*192"):
        FusedMoE.from_pretrained(tmp_path, 1)
