import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support.checkpoints import ModelBlock, edit_config, edit_tensors
from support.checks import assert_rows_close, assert_same_bits
from support.layers import array, parameters_of, run_python, tokens
from support.models import save_model
from support.tiny_models import tiny_model

from fastdeploy_moe import FusedMoE, reference
from fastdeploy_moe.checkpoints import Block

ROUTED = "model.layers.1.mlp.experts"


def assert_loads_like(model, folder, dtype="bfloat16", tolerance=0.02):
    x = tokens(2, 20, model.config.hidden_size, dtype=dtype)
    output = FusedMoE.from_pretrained(folder, 1, dtype=dtype)(x)
    assert_rows_close(array(output), ModelBlock(model)(array(x)), tolerance)


@pytest.fixture(scope="module")
def deepseek_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, save_model(folder, "deepseek_v3", n_group=4, topk_group=2)


@pytest.fixture
def deepseek(deepseek_model, tmp_path):
    return shutil.copytree(deepseek_model[0], tmp_path / "a model")


@pytest.mark.parametrize(
    ("stored", "shard_size"), [("float32", "1GB"), ("bfloat16", "40KB"), ("float16", "1GB")]
)
@pytest.mark.parametrize("family", ["granitemoe", "ernie4_5_moe", "gpt_oss"])
def test_each_dtype_loads_as_each_other(family, stored, shard_size, tmp_path):
    model = save_model(tmp_path, family, stored, shard_size)
    assert_loads_like(model, tmp_path)
    assert_loads_like(model, tmp_path, "float16", 0.003)
    assert_loads_like(model, str(tmp_path), "float32", 1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "absent"),
    [
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}, "moe_num_shared_experts"),  # ERNIE-300B
        ("ernie4_5_moe", {"moe_num_shared_experts": 1}, "moe_num_shared_experts"),
        ("qwen2_moe", {}, "shared_expert_intermediate_size"),
        ("deepseek_v3", {"norm_topk_prob": None}, "n_shared_experts"),
    ],
)
def test_without_its_entry_the_shared_expert_is_as_stored(family, changes, absent, tmp_path):
    model = save_model(tmp_path, family, **changes)
    edit_config(tmp_path, **{absent: ...})
    assert_loads_like(model, tmp_path, "float32", 1e-5)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("family", "entry"),
    [("glm4_moe", "n_shared_experts"), ("qwen2_moe", "shared_expert_intermediate_size")],
)
def test_a_shared_expert_of_width_zero(family, entry, tmp_path):
    assert_loads_like(save_model(tmp_path, family, **{entry: 0}), tmp_path, "float32", 1e-5)


@pytest.mark.parametrize("old_shards", ["kept", "deleted"])
def test_a_folder_that_was_saved_to_again(deepseek, deepseek_model, old_shards, tmp_path):
    old = tmp_path / "old"
    save_model(old, "deepseek_v3", "float16", "40KB")
    for file in old.glob("model*" if old_shards == "kept" else "*.index.json"):
        shutil.copy(file, deepseek)
    assert_loads_like(deepseek_model[1], deepseek, "float32", 1e-5)


def test_a_config_that_names_its_weights(deepseek, deepseek_model):
    (deepseek / "model.safetensors").rename(deepseek / "tuned.safetensors")
    (deepseek / "model.safetensors").write_bytes(b"old")
    edit_config(deepseek, transformers_weights="tuned.safetensors")
    assert_loads_like(deepseek_model[1], deepseek)


@pytest.mark.parametrize("weight_map", [None, {}, [], "model.safetensors", {"a": 1}])
def test_an_index_with_no_map(deepseek, weight_map):
    (deepseek / "model.safetensors").unlink()
    (deepseek / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"weight_map of .*index.json must name"):
        FusedMoE.from_pretrained(deepseek, 1)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("model_state.pdparams", "pickle.*safe_serialization=True"),
        ("pytorch_model-00001-of-00002.bin", "pickle"),
        ("model.tp00.safetensors", "one rank's part"),
    ],
)
def test_weights_in_other_files(deepseek, file, words):
    (deepseek / "model.safetensors").rename(deepseek / file)
    with pytest.raises(ValueError, match=f"{file} is.*{words}"):
        FusedMoE.from_pretrained(deepseek, 1)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "nemotron_h", "dbrx"])
def test_shards_of_the_width_add_up(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    block = Block(tmp_path, 1)
    x, ids, weights = array(tokens(3, 64)), np.array([[0], [1], [2]]), np.ones((3, 1))

    def output(arrays, ids):
        matrices = arrays["up_gate_proj_weight"], arrays["down_proj_weight"]
        options = {"up_gate_proj_bias": arrays.get("up_gate_proj_bias")}
        return reference.moe_experts(
            x, ids, weights, *matrices, activation=block.config.activation, **options
        )

    widths = range(13), range(13, block.config.moe_intermediate_size)
    shards = [SimpleNamespace(experts=range(2, 5), width=w, shared_width=range(0)) for w in widths]
    parts = [output(block.read("float32", shard), ids) for shard in shards]
    assert_rows_close(sum(parts), output(block.read("float32"), ids + 2), 1e-9)


def test_the_layer_does_not_depend_on_the_files(deepseek):
    layer = FusedMoE.from_pretrained(deepseek, 1, dtype="float32")
    before = parameters_of(layer)
    file = deepseek / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same_bits(tuple(parameters_of(layer).values()), tuple(before.values()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(deepseek, deepseek_model, encoding):
    file = deepseek / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_loads_like(deepseek_model[1], deepseek)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "llama"}, "model_type.*mixtral.*llama"),
        ({"hidden_size": ...}, "no value for hidden_size"),
        ({"n_group": None}, "no value for n_group"),
        ({"hidden_size": 32}, r"gate.weight must have shape \[16, 32\].*\[16, 64\]"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob must be bool"),
        ({"num_local_experts": 8}, "must agree"),
        ({"n_routed_experts": 8}, r"gate.weight must have shape \[8, 64\]"),
        ({"n_routed_experts": 10**7}, "num_experts must be at most"),
        ({"per_layer_config": {"01": {"n_group": 2}}}, "per_layer_config sets n_group"),
        ({"moe_router_force_load_balancing": True}, "moe_router_force_load_balancing"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_shared_experts": 0}, "shared_experts.*no place"),
        ({"num_experts_per_tok": 17}, "top_k"),
        ({"hidden_act": "relu"}, "hidden_act.*relu"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*not supported"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}},
            "block_size",
        ),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp6"}, "expert_dtype"),
    ],
)
def test_bad_configs(deepseek, changes, words):
    edit_config(deepseek, **changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(deepseek, 1)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("7.up_proj.weight", None, "has no tensor"),
        ("7.up_proj.weight", np.zeros((64, 40), np.float32), "must have shape"),
        ("7.up_proj.weight", np.zeros((40, 64), np.int8), "is int8"),
        ("7.up_proj.weight", np.zeros((40, 64), "float8_e4m3fn"), "cannot be loaded as float16"),
        ("7.up_proj.weight", np.full((40, 64), 1e6, "bfloat16"), "too large for float16"),
        ("7.up_proj.bias", np.zeros(40, np.float32), "no place"),
        ("7.up_proj.weight_scale_inv", np.ones((1, 1), np.float32), "no place"),
        ("7.up_proj.input_scale", np.ones(1, np.float32), "no place"),
        ("16.up_proj.weight", np.zeros((40, 64), np.float32), "no place"),
        ("down_proj", np.zeros((16, 64, 40), np.float32), "no place"),
    ],
)
def test_bad_tensors(deepseek, name, value, words):
    name = f"{ROUTED}.{name}"
    edit_tensors(
        deepseek, lambda saved: saved.pop(name) if value is None else saved.update({name: value})
    )
    with pytest.raises(ValueError, match=words) as refusal:
        FusedMoE.from_pretrained(deepseek, 1, dtype="float16")
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["gate.weight", "gate.e_score_correction_bias"])
def test_a_router_with_nan_is_refused(deepseek, name):
    edit_tensors(deepseek, lambda saved: saved[f"model.layers.1.mlp.{name}"].put(3, np.nan))
    with pytest.raises(ValueError, match=f"{name} has NaN"):
        FusedMoE.from_pretrained(deepseek, 1)


@pytest.mark.parametrize(
    ("layer", "error", "words"),
    [
        (0, ValueError, r"layer 0 .* is dense.*\[1\]"),
        (2, ValueError, r"layer 2 .* does not exist.*\[1\]"),
        (-1, ValueError, "does not exist"),
        ("1", TypeError, "layer must be an int"),
    ],
)
def test_bad_layers(deepseek, layer, error, words):
    with pytest.raises(error, match=words):
        FusedMoE.from_pretrained(deepseek, layer)


@pytest.mark.parametrize(
    ("file", "kept", "error", "words"),
    [
        ("model.safetensors", slice(-1), ValueError, "model.safetensors is cut off"),
        ("model.safetensors", slice(100), ValueError, "model.safetensors is cut off"),
        ("model.safetensors", slice(0), ValueError, "model.safetensors is cut off"),
        ("model.safetensors", None, FileNotFoundError, "has no model.safetensors"),
        ("config.json", slice(-9), ValueError, "config.json is not valid JSON"),
        ("config.json", None, FileNotFoundError, "has no config.json"),
    ],
)
def test_bad_files(deepseek, file, kept, error, words):
    content = (deepseek / file).read_bytes()
    (deepseek / file).unlink()
    if kept:
        (deepseek / file).write_bytes(content[kept])
    with pytest.raises(error, match=words):
        FusedMoE.from_pretrained(deepseek, 1)


def test_a_source_that_is_no_folder(deepseek):
    for source in (deepseek / "absent", str(deepseek / "absent"), deepseek / "config.json"):
        with pytest.raises(FileNotFoundError, match="folder"):
            FusedMoE.from_pretrained(source, 1)


PEAK_MEMORY = r"""
import re, sys, paddle, fastdeploy_moe
def kilobytes(name):
    return int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])
paddle.set_device("cpu")
open("/proc/self/clear_refs", "w").write("5")  # forgets the peak so far
before = kilobytes("VmRSS")
layer = fastdeploy_moe.FusedMoE.from_pretrained(sys.argv[1], 0)
size = sum(int(weight.size) * weight.element_size() for weight in layer.parameters())
print((kilobytes("VmHWM") - before) * 1024 / size)
"""


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"], ids=["stacked", "separate"])
def test_loading_needs_little_more_memory_than_the_layer(family, tmp_path):
    def enlarge(tensors):
        for name, value in tensors.items():
            if "moe" in name:
                tensors[name] = np.ones([n if n == 8 else 24 * n for n in value.shape], np.float32)

    save_model(tmp_path, family, num_hidden_layers=1, num_local_experts=8)
    edit_tensors(tmp_path, enlarge)
    edit_config(tmp_path, hidden_size=24 * 64, intermediate_size=24 * 48)
    process = run_python("-c", PEAK_MEMORY, tmp_path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert 1 <= float(process.stdout) < 1.5
