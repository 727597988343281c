"""Folders in the layouts that PaddleFormers 1.2 writes, and in that of ERNIE's Paddle releases."""

import shutil

import numpy as np
import paddle
import pytest
from support.checkpoints import ModelBlock, edit_config, edit_tensors, load_tensors, save_tensors
from support.checks import assert_rows_close
from support.models import save_model
from support.tiny_models import HIDDEN

from fastdeploy_moe import FusedMoE, reference

X = np.random.default_rng(0).normal(size=(1, 24, HIDDEN)).astype("float32")
BLOCK = "model.layers.1.mlp."
VERSION = {"paddleformers_version": "1.2.0"}


def output(folder):
    return FusedMoE.from_pretrained(folder, 1, dtype="float32")(paddle.to_tensor(X)).numpy()


def as_paddleformers_holds(tensors, model_type):
    """Returns the tensors, and the names of those that save_to_hf=True transposes back."""
    held, transposed = {}, set()
    for name, value in tensors.items():
        keeps_order = model_type == "glm4_moe" and name.endswith(".gate.weight")
        if name.endswith(("gate_proj.weight", "up_proj.weight")) and model_type != "deepseek_v3":
            if name.endswith("gate_proj.weight"):
                up = tensors[name.replace("gate_proj", "up_proj")]
                held[name.replace("gate_proj", "up_gate_proj")] = np.concatenate([value, up]).T
        elif value.ndim == 3:  # fd_fallback's stacks
            held[name] = value.swapaxes(1, 2)
        elif name.endswith("weight") and not keeps_order:
            held[name] = value.T
            transposed.add(name)
        else:
            held[name] = value
    return held, transposed


# Square matrices leave only the file's marks to tell the order by.
@pytest.mark.parametrize(("width", "experts"), [(32, 16), (64, 64)])
@pytest.mark.parametrize(
    ("model_type", "fd_fallback"),
    [
        ("ernie4_5_moe", False),
        ("qwen2_moe", False),
        ("qwen3_moe", True),
        ("glm4_moe", False),
        ("glm4_moe", True),
        ("deepseek_v3", False),
    ],
)
def test_with_and_without_save_to_hf(model_type, fd_fallback, width, experts, tmp_path):
    count = {"ernie4_5_moe": "moe_num_experts", "glm4_moe": "n_routed_experts"}
    count = count.get(model_type, "num_local_experts" if "deep" in model_type else "num_experts")
    model = save_model(tmp_path, model_type, moe_intermediate_size=width, **{count: experts})
    model.save_pretrained(tmp_path, save_original_format=not fd_fallback)
    held, transposed = as_paddleformers_holds(load_tensors(tmp_path), model_type)
    # "source" stays in the config of a model that was once saved in Paddle's order.
    edit_config(tmp_path, **VERSION, source="paddle")
    if model_type == "deepseek_v3":
        edit_config(tmp_path, topk_method="gready", scoring_func="softmax")
    expected = ModelBlock(model)(X)

    save_tensors(tmp_path, held, "np")
    assert_rows_close(output(tmp_path), expected, 1e-5)
    save_tensors(tmp_path, held | {name: held[name].T for name in transposed}, "pt")
    assert_rows_close(output(tmp_path), expected, 1e-5)


@pytest.mark.parametrize("root", ["ernie.", "model."])
def test_ernies_releases_with_bfloat16_labelled_as_integers(root, tmp_path):
    model = save_model(tmp_path, "ernie4_5_moe", "bfloat16", moe_intermediate_size=32)
    held, _ = as_paddleformers_holds(load_tensors(tmp_path), "ernie4_5_moe")
    labelled = {
        name.replace("model.", root): value.view(np.uint16) if value.itemsize == 2 else value
        for name, value in held.items()
    }
    save_tensors(tmp_path, labelled)
    assert_rows_close(output(tmp_path), ModelBlock(model)(X), 1e-5)


def test_paddleformers_prefers_an_index_whose_files_are_there(tmp_path):
    old = save_model(tmp_path / "old", "qwen3_moe", "float16")
    new = save_model(tmp_path, "qwen3_moe", max_shard_size="40KB")
    shutil.copy(tmp_path / "old/model.safetensors", tmp_path)
    edit_config(tmp_path, **VERSION)
    assert_rows_close(output(tmp_path), ModelBlock(new)(X), 1e-5)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert_rows_close(output(tmp_path), ModelBlock(old)(X), 1e-5)


@pytest.mark.parametrize(
    ("changes", "routing"),
    [
        ({"scoring_func": "sigmoid"}, {"scoring": "sigmoid"}),
        ({"moe_norm_gate_logits": False, "moe_norm_min": 0.9}, {"renormalize": False}),
        ({"moe_use_aux_free": False}, {"correction_bias": None}),
        ({"moe_capacity": [1, 16, 16]}, {"correction_bias": None}),
    ],
)
def test_ernies_routing_entries(changes, routing, tmp_path):
    save_model(tmp_path, "ernie4_5_moe")
    edit_config(tmp_path, **changes)
    tensors, bias = load_tensors(tmp_path), BLOCK + "moe_statics.e_score_correction_bias"
    if "correction_bias" in routing:  # PaddleFormers does not save moe_use_aux_free
        edit_tensors(tmp_path, lambda saved: saved.pop(bias))
    routing = {"renormalize": True, "correction_bias": tensors[bias][0]} | routing
    ids, weights = reference.moe_route(X[0] @ tensors[BLOCK + "gate.weight"].T, 3, **routing)

    chosen = FusedMoE.from_pretrained(tmp_path, 1).route(paddle.to_tensor(X))
    np.testing.assert_array_equal(chosen[0].numpy(), ids)
    np.testing.assert_allclose(chosen[1].numpy(), weights, 1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"moe_group_experts": True}, "moe_group_experts"),
        ({"moe_norm_min": 0.9}, "moe_norm_min"),
        ({"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ({"moe_capacity": [16, 2, 16]}, "moe_capacity"),
        ({"moe_use_aux_free": False}, "e_score_correction_bias.*no place"),
    ],
)
def test_ernies_routing_entries_that_are_refused(changes, words, tmp_path):
    save_model(tmp_path, "ernie4_5_moe")
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path, 1)
