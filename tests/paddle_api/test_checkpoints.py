import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from support.checks import assert_rows_close, assert_same_bits
from support.layers import array, parameters_of, run_python, tokens
from support.models import FAMILIES, block_output, save_model

from fastdeploy_moe import FusedMoE, reference
from fastdeploy_moe.checkpoints import Block

ROUTED = "model.layers.1.mlp.experts"


def assert_loads_like(model, folder, dtype="bfloat16", tolerance=0.02):
    x = tokens(2, 20, model.config.hidden_size, dtype=dtype)
    output = FusedMoE.from_pretrained(folder, 1, dtype=dtype)(x)
    assert_rows_close(array(output), block_output(model, 1, array(x)), tolerance)


def edit_config(folder, **changes):
    """A change to `...` removes the entry."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def save_tensors(folder, tensors):
    contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    safetensors.numpy.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    save_tensors(folder, tensors)


@pytest.fixture(scope="module")
def deepseek_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, save_model(folder, "deepseek_v3")


@pytest.fixture
def deepseek(deepseek_model, tmp_path):
    return shutil.copytree(deepseek_model[0], tmp_path / "a model")


@pytest.mark.parametrize(
    ("stored", "shard_size"), [("float32", "1GB"), ("bfloat16", "40KB"), ("float16", "1GB")]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, stored, shard_size, tmp_path):
    model = save_model(tmp_path, family, stored, shard_size)
    assert_loads_like(model, tmp_path)
    assert_loads_like(model, tmp_path, "float16", 0.003)
    assert_loads_like(model, str(tmp_path), "float32", 1e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
        ("deepseek_v3", {"norm_topk_prob": None}),
    ],
)
def test_options_in_the_config(family, changes, tmp_path):
    assert_loads_like(save_model(tmp_path, family, **changes), tmp_path, "float32", 1e-5)


def test_ernies_paddle_format(tmp_path):
    def to_paddle_format(tensors):
        original = dict(tensors)
        tensors.clear()
        for name, value in original.items():
            if name.endswith("gate_proj.weight"):
                value = np.concatenate([value, original[name.replace("gate_proj", "up_proj")]])
            if not name.endswith("up_proj.weight"):
                name = name.replace("model.", "ernie.").replace("gate_proj", "up_gate_proj")
                tensors[name] = value.T if name.endswith("weight") else value

    model = save_model(tmp_path, "ernie4_5_moe", moe_intermediate_size=32)  # 2I = H hides no slip
    edit_tensors(tmp_path, to_paddle_format)
    assert_loads_like(model, tmp_path, "float32", 1e-5)


def save_fp8_model(folder, width=128, quantized="experts.", overflowed=None):
    """Returns the tensors of the same model, dequantised."""
    matrices = {}

    def quantize(tensors):
        for name in [name for name in tensors if quantized in name]:
            rows, columns = tensors[name].shape  # Unequal blocks show a scale in the wrong place.
            uneven = (
                tensors[name] * np.linspace(0.2, 1, rows)[:, None] * np.linspace(0.2, 1, columns)
            )
            weight, scale = reference.quantize(uneven.T[None], "block_wise_fp8")
            tensors[name], tensors[f"{name}_scale_inv"] = weight[0], scale[0]
            matrices[name] = reference.dequantize(weight, scale, "block_wise_fp8")[0]
        if overflowed:
            tensors[overflowed][5, 7] = -500

    save_model(
        folder, "deepseek_v3", hidden_size=192, moe_intermediate_size=width, n_routed_experts=8
    )
    plain = safetensors.numpy.load_file(folder / "model.safetensors")
    edit_tensors(folder, quantize)
    edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    return plain | {name: matrix.T.astype(np.float32) for name, matrix in matrices.items()}


@pytest.mark.parametrize("quantized", ["experts.", "mlp.experts."], ids=["all", "routed"])
def test_fp8_checkpoints(quantized, tmp_path):
    dequantized = save_fp8_model(tmp_path / "fp8", 256, quantized)
    shutil.copytree(tmp_path / "fp8", tmp_path / "plain")
    save_tensors(tmp_path / "plain", dequantized)
    edit_config(tmp_path / "plain", quantization_config=...)
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")

    assert FusedMoE.from_pretrained(tmp_path / "fp8", 1).quant_method == "block_wise_fp8"
    assert_loads_like(model.requires_grad_(False), tmp_path / "fp8", tolerance=0.01)


def test_fp8_weights_that_overflowed_to_nan_are_refused(tmp_path):
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    save_fp8_model(tmp_path, overflowed=name)
    with pytest.raises(ValueError, match=f"{name} has NaN"):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_fp8_blocks_that_straddle_gate_and_up_are_refused(tmp_path):
    save_fp8_model(tmp_path, width=192)
    with pytest.raises(ValueError, match=r"multiple of 128.*192"):
        FusedMoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_shares_of_the_width_add_up(family, tmp_path):
    save_model(tmp_path, family)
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


def test_only_the_layers_shards_are_downloaded(tmp_path, monkeypatch):
    model, fetched = save_model(tmp_path, "mixtral", max_shard_size="40KB"), set()

    def download(model_id, file, revision):
        assert (model_id, revision) == ("someone/model", "v2")
        fetched.add(file)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    layer, x = FusedMoE.from_pretrained("someone/model", 1, revision="v2"), tokens(1, 5, 64)
    assert_rows_close(array(layer(x)), block_output(model, 1, array(x)), 0.02)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if "layers.1.block_sparse_moe" in name}
    assert needed < set(files.values())
    assert fetched == {"config.json", "model.safetensors.index.json", *needed}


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
        ({"n_routed_experts": 8}, r"experts\.\d+.*no place"),
        ({"n_shared_experts": 0}, "shared_experts.*no place"),
        ({"num_experts_per_tok": 17}, "top_k"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4.*not supported"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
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
        ("7.up_proj.weight", np.zeros((40, 64), np.int8), "I8"),
        ("7.up_proj.weight", np.zeros((40, 64), "float8_e4m3fn"), "cannot be loaded as float16"),
        ("7.up_proj.weight", np.full((40, 64), 1e6, "bfloat16"), "too large for float16"),
        ("7.up_proj.bias", np.zeros(40, np.float32), "no place"),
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
            tensors[name] = np.ones([n if n == 8 else 24 * n for n in value.shape], np.float32)

    save_model(tmp_path, family, num_hidden_layers=1)
    edit_tensors(tmp_path, enlarge)
    edit_config(tmp_path, hidden_size=24 * 64, intermediate_size=24 * 48)
    process = run_python("-c", PEAK_MEMORY, tmp_path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert 1 <= float(process.stdout) < 1.5
