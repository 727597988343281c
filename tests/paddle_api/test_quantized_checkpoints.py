"""Checkpoints in each quantised format, against float64 on their dequantised weights."""

import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
from support import quantized_checkpoints as writers
from support.checkpoints import edit_config, edit_tensors
from support.checks import assert_rows_close, assert_same_bits
from support.layers import array, parameters_of, tokens
from support.quantized_checkpoints import PREFIX, compressed_tensors, save_block

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.checkpoints import Block
from fastdeploy_moe.config import SHARED, expert_weights
from fastdeploy_moe.distributed.shards import Shard
from fastdeploy_moe.formats import weight_format
from fastdeploy_moe.reference.experts import Projection
from fastdeploy_moe.reference.layer import layer_output

INT4, INT8, FP8 = "weight_only_int4", "weight_only_int8", "weight_only_fp8"
packed = partial(compressed_tensors, stored_as="pack-quantized")
floats = partial(compressed_tensors, stored_as="float-quantized")
CHANNEL = {"strategy": "channel", "group_size": None}
# Each quantiser, and the format in which the layer must hold its weights.
QUANTIZERS = {
    "ct-int4-32": (partial(packed, "W4A16", group_size=32), (INT4, 32)),
    "ct-int4-128": (partial(packed, "W4A16"), (INT4, 128)),
    "ct-int4-channel": (partial(packed, "W4A16", **CHANNEL), (INT4, -1)),
    "ct-int4-asymmetric": (partial(packed, "W4A16_ASYM", group_size=64), (INT4, 64, True)),
    "ct-int4-asymmetric-channel": (partial(packed, "W4A16_ASYM", **CHANNEL), (INT4, -1, True)),
    "ct-int8-128": (partial(packed, "W8A16", strategy="group", group_size=128), (INT8, 128)),
    "ct-w8a8": (partial(compressed_tensors, "W8A8", "int-quantized"), (INT8, -1)),
    "ct-mxfp4": (partial(compressed_tensors, "MXFP4A16", "mxfp4-pack-quantized"), ("mxfp4",)),
    "ct-nvfp4": (partial(compressed_tensors, "NVFP4", "nvfp4-pack-quantized"), ("nvfp4",)),
    "ct-fp8-channel": (partial(floats, "FP8_DYNAMIC"), (FP8, -1)),
    "ct-fp8-tensor": (partial(floats, "FP8"), (FP8, -1)),
    "ct-fp8-block": (partial(floats, "FP8_BLOCK"), ("block_wise_fp8",)),
    "gptq": (writers.gptq, (INT4, 128, True)),
    "gptq-v2": (partial(writers.gptq, 4, 32, False, "gptq_v2"), (INT4, 32, True)),
    "gptq-symmetric": (partial(writers.gptq, 4, -1, True), (INT4, -1)),
    "gptq-int8": (partial(writers.gptq, 8, 128, True), (INT8, 128)),
    "awq": (writers.awq, (INT4, 128, True)),
    "modelopt-nvfp4": (writers.modelopt_nvfp4, ("nvfp4",)),
    "modelopt-fp8": (
        partial(writers.per_tensor_fp8, quant_method="modelopt", quant_algo="FP8"),
        (FP8, -1),
    ),
    "fp8-tensor": (writers.per_tensor_fp8, (FP8, -1)),
    "fp8-tensor-inv": (
        partial(writers.per_tensor_fp8, "weight_scale_inv", weight_block_size=None),
        (FP8, -1),
    ),
}
EXPERT = f"{PREFIX}experts.3.down_proj."


def quantizer(name):
    return QUANTIZERS[name][0]()


def assert_computes(folder, expected, *formats):
    layer = FusedMoE.from_pretrained(folder, 0)
    assert Block(folder, 0).formats[: len(formats)] == tuple(weight_format(*f) for f in formats)
    x = tokens(24, layer.hidden_size)
    assert_rows_close(array(layer(x)), layer_output(layer.config, expected, array(x)), 0.01)
    return layer


def assert_holds(folder, expected, tolerance=1e-6):
    """In float32, every scale is the checkpoint's own."""
    block = Block(folder, 0)
    held = block.read("float32")
    for prefix in ("", SHARED)[: 1 + bool(block.config.shared_intermediate_size)]:
        experts = expert_weights(prefix, held, block.formats.of(prefix).quant_method, "swiglu")
        for name in ("up_gate_proj", "down_proj"):
            for index, matrix in enumerate(expected[f"{prefix}{name}_weight"]):
                actual = Projection(experts, name).matrix(index, len(matrix))
                np.testing.assert_allclose(actual, matrix.astype(np.float64), rtol=tolerance)


def assert_shards_are_cuts_of_the_whole(folder):
    block = Block(folder, 0)
    whole = block.read("bfloat16")
    for mode in ("expert", "tensor"):
        for rank in range(2):
            shard = Shard.of(block.config, rank, 2, mode, formats=block.formats)
            part = block.read("bfloat16", shard)
            for name in filter(shard.holds, whole):
                assert_same_bits(part[name], shard.take(name, whole[name], block.formats))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_each_format(name, tmp_path):
    expected, record = save_block(tmp_path, quantizer(name)), QUANTIZERS[name][1]
    layer = assert_computes(tmp_path, expected, record, record)
    # compressed-tensors decodes NVFP4 only to bfloat16.
    assert_holds(tmp_path, expected, 2**-7 if name == "ct-nvfp4" else 1e-6)
    assert_shards_are_cuts_of_the_whole(tmp_path)

    layer.save_pretrained(tmp_path / "saved")
    reloaded = FusedMoE.from_pretrained(tmp_path / "saved")
    assert_same_bits(tuple(parameters_of(reloaded).values()), tuple(parameters_of(layer).values()))


def test_gpt_oss(tmp_path):
    expected = writers.save_gpt_oss(tmp_path)
    assert_computes(tmp_path, expected, ("mxfp4",))
    assert_holds(tmp_path, expected)
    assert_shards_are_cuts_of_the_whole(tmp_path)


def test_deepseek_v4_with_its_fp8_shared_expert(tmp_path):
    shared = {"shared": writers.deepseek_v4(is_fp4=False).write}
    expected = save_block(tmp_path, writers.deepseek_v4(), model_type="deepseek_v4", others=shared)
    assert_computes(tmp_path, expected, ("mxfp4",), ("block_wise_fp8",))
    assert_holds(tmp_path, expected)
    assert_shards_are_cuts_of_the_whole(tmp_path)


@pytest.mark.parametrize(("name", "sizes"), [("gptq-v2", (96, 160)), ("modelopt-nvfp4", (80, 112))])
def test_sizes_that_only_the_group_divides(name, sizes, tmp_path):
    expected = save_block(tmp_path, quantizer(name), *sizes)
    assert_computes(tmp_path, expected, QUANTIZERS[name][1])
    assert_shards_are_cuts_of_the_whole(tmp_path)


@pytest.mark.parametrize(
    ("routed", "shared"),
    [
        ("ct-int4-128", "ct-int8-128"),
        ("ct-int4-32", "ct-int4-asymmetric"),
        ("ct-mxfp4", "ct-nvfp4"),
        ("ct-fp8-channel", "ct-w8a8"),
    ],
)
def test_the_shared_expert_may_have_another_scheme(routed, shared, tmp_path):
    first, second = quantizer(routed), quantizer(shared)
    first.config["config_groups"]["group_1"] = second.config["config_groups"]["group_0"]
    expected = save_block(tmp_path, first, others={"shared": second.write})
    assert_computes(tmp_path, expected, QUANTIZERS[routed][1], QUANTIZERS[shared][1])


@pytest.mark.parametrize("name", ["awq", "modelopt-nvfp4", "fp8-tensor"])
def test_any_matrices_may_be_left_unquantised(name, tmp_path):
    expected = save_block(tmp_path, quantizer(name), others={"shared": writers.dense})
    assert_computes(tmp_path, expected, QUANTIZERS[name][1], ("none",))
    expected = save_block(tmp_path, quantizer(name), others={r"\.2\.up": writers.dense})
    assert_computes(tmp_path, expected, ("none",), QUANTIZERS[name][1])


def test_modelopts_own_config_file(tmp_path):
    expected = save_block(tmp_path, quantizer("modelopt-nvfp4"))
    edit_config(tmp_path, quantization_config=...)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert_computes(tmp_path, expected, ("nvfp4",))


def test_gptq_with_zero_biases_and_static_groups(tmp_path):
    gptq = quantizer("gptq")
    gptq.config.update(desc_act=True, static_groups=True)
    expected = save_block(tmp_path, gptq)
    edit_tensors(tmp_path, lambda tensors: tensors.update({EXPERT + "bias": np.zeros(256, "f2")}))
    assert_computes(tmp_path, expected, (INT4, 128, True))


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    save_block(tmp_path, quantizer("awq"))
    assert FusedMoE.from_pretrained(tmp_path, 0, quant_method=INT4, group_size=128).zero_points
    with pytest.raises(ValueError, match="already quantised"):
        FusedMoE.from_pretrained(tmp_path, 0, quant_method="mxfp4")


@pytest.mark.parametrize("name", ["awq", "gptq", "modelopt-nvfp4"])
def test_loading_holds_little_more_than_the_packed_layer(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    save_block(tmp_path, quantizer(name), 768, 768)
    block = Block(tmp_path, 0)
    block.read("bfloat16")  # which imports some modules
    tracemalloc.start()
    size = sum(part.nbytes for part in block.read("bfloat16").values())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < peak < 1.15 * size


ROTATION = {"config_groups": {"R4": {"apply": [{"targets": ["down_proj"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"desc_act": True}, "desc_act.*activation order"),
        ("gptq", {"bits": 3}, "bits must be 4 or 8"),
        ("gptq", {"group_size": 256}, "group_size.*256"),
        ("gptq", {"group_size": 64}, "scales must have shape"),
        ("gptq", {"sym": True}, "qzeros.*sym"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        ("gptq-int8", {"sym": False}, "sym must be True"),
        ("awq", {"version": "GEMV"}, "version.*gemv"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo.*nvfp4_awq"),
        ("ct-int4-128", {"actorder": "group"}, "actorder.*activation order"),
        ("ct-int4-128", {"num_bits": 2}, "num_bits"),
        ("ct-int4-128", {"transform_config": ROTATION}, "transform_config"),
        ("ct-int4-asymmetric", {"symmetric": True}, "weight_zero_point.*no place"),
        ("ct-w8a8", {"symmetric": False}, "symmetric"),
    ],
)
def test_bad_configs(name, changes, words, tmp_path):
    writer = quantizer(name)
    weights = writer.config.get("config_groups", {}).get("group_0", {}).get("weights", {})
    (writer.config if "transform_config" in changes else weights or writer.config).update(changes)
    save_block(tmp_path, writer, 128, 128)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq-v2", "g_idx", lambda groups: groups[::-1], "activation order"),
        ("gptq", "bias", lambda _: np.ones(128, "f2"), "is not zero"),
        ("gptq", "scales", lambda scales: scales * np.inf, "infinity"),
        ("awq", "qweight", lambda words: words.view("f4"), "must be int32"),
        ("awq", "qzeros", None, ""),
        ("ct-int4-32", "weight_g_idx", lambda _: np.arange(128) % 4, "activation order"),
        ("ct-int4-32", "weight_shape", lambda shape: shape - 1, r"must be \[128, 128\]"),
        ("ct-int4-32", "weight_scale", lambda scales: scales / 2**20, "too small for float16"),
        ("ct-mxfp4", "weight_scale", lambda scales: scales | 255, "NaN"),
        ("ct-nvfp4", "weight_global_scale", np.zeros_like, "infinity"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: np.full_like(scales, np.nan), "NaN"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: np.ones(2, "f4"), "must have shape"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: np.ones(128, "f4"), "no place"),
    ],
)
def test_bad_tensors(name, part, change, words, tmp_path):
    def edit(tensors):
        value = tensors.pop(EXPERT + part, None)
        tensors |= {EXPERT + part: change(value)} if change else {}

    save_block(tmp_path, quantizer(name), 128, 128)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=f"{EXPERT}{part}.*{words}"):
        FusedMoE.from_pretrained(tmp_path, 0, dtype="float16")
