"""Every MoE type of transformers loads and agrees with its own block there, or is refused."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.checkpoints import ModelBlock, edit_config, edit_tensors
from support.checks import assert_rows_close
from support.tiny_models import HIDDEN, MODEL_TYPES, tiny_config, tiny_model

from fastdeploy_moe import FusedMoE, checkpoints
from fastdeploy_moe.checkpoints import FAMILIES, REFUSED, Family, Key, Mlp, register_family

LOADED = [name for name in MODEL_TYPES if name not in REFUSED]
BORROWERS = ["param2moe", "sarvam_mla", "sarvam_moe"]  # which run on another type's code
TOLERANCE = 1e-4
# Large enough for limits of 7 and 10 to bite.
X = np.random.default_rng(0).normal(size=(1, 24, HIDDEN)).astype("float32")
X[:, ::4] *= 6

# Entries without which others have no effect.
STARTS = {
    "bailing_hybrid": {"swiglu_limits": [0, 1.5], "swiglu_limits_shared": [3, 0]},
    "cohere2_moe": {"num_shared_experts": 2, "expert_selection_fn": "sigmoid"},
    "step3p7": {"swiglu_limits": [0, 1.5], "swiglu_limits_shared": [0, 0.5]},
}
GROUPS = {"n_group": 4, "topk_group": 2}
# Each flag is also flipped, and each float changed.
OTHER_VALUES = {
    "expert_selection_fn": ["softmax"],
    "ffn_act_fn": [{"name": "gelu"}],
    "hidden_act": ["gelu", "gelu_pytorch_tanh", "relu"],
    "activation_function": ["gelu_new"],
    "mlp_hidden_act": ["silu"],
    "moe_k": [2],
    "moe_normalize_expert_weights": [None, 2.0],
    "moe_top_k": [2],
    "moe_topk": [2, [1, 4]],
    "n_group": [2],
    "num_experts_per_tok": [2],
    "scoring_func": ["sigmoid", "sqrtsoftplus", "tanh"],
    "shared_expert_combination_strategy": ["sum"],
    "swiglu_limits": [None],
    "swiglu_limits_shared": [None],
    "expert_swiglu_limit_list": [[0, 0]],
    "share_expert_swiglu_limit_list": [[0, 0.5]],
    "topk_group": [1],
    "topk_method": ["greedy"],
}
# All else that changes transformers' output must change ours alike.
NOT_REPRODUCED = {
    "hidden_act": ["relu"],
    "mlp_hidden_act": ["silu"],
    "moe_norm_min": [0.9],
    "moe_normalize_expert_weights": [2.0, 1.9],
    "moe_router_logit_softcapping": [0.9],
    "scoring_func": ["tanh"],
}
TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k")
ONLY_SILU = ("bailing_hybrid", "deepseek_v4", "glm5_next")


def assert_loads_like(block, folder, layer=1):
    output = FusedMoE.from_pretrained(folder, layer, dtype="float32")(paddle.to_tensor(X))
    assert_rows_close(output.numpy(), block(X), TOLERANCE)


def varied_model(model_type):
    defaults = tiny_config(model_type).get_text_config()
    changes = STARTS.get(model_type, {}) | (GROUPS if hasattr(defaults, "topk_group") else {})
    if hasattr(defaults, "topk_method"):
        changes["topk_method"] = "group_limited_greedy"
    model = tiny_model(model_type, **changes)
    if model_type == "axk2":  # See test_losing_groups_that_could_win_are_refused.
        model.model.layers[1].mlp.gate.e_score_correction_bias.abs_()
    return model


def entries_that_matter(block):
    """Each change of one entry that changes the block's output and keeps its tensors."""
    output = block(X)
    for field in dataclasses.fields(block.config):
        value = getattr(block.config, field.name, None)
        others = [not value] if isinstance(value, bool) else []
        others += [round(value + 0.9, 3)] if isinstance(value, float) else []
        for other in others + OTHER_VALUES.get(field.name, []):
            try:
                changed = block.but(**{field.name: other})
                matters = not np.array_equal(changed(X), output)
            except Exception:  # transformers does not take this value with these tensors
                continue
            if matters:
                yield field.name, other, changed


def assert_each_entry_is_used_or_refused(model_type, block, folder):
    saved, tried = (folder / "config.json").read_text(), set()
    defaults = type(block.config)()
    for name, value, changed in entries_that_matter(block):
        name = defaults.attribute_map.get(name, name)
        if (model_type, name) == ("step3p7", "hidden_act"):  # which its config overwrites
            continue
        edit_config(folder, **{name: value})
        refused = value in NOT_REPRODUCED.get(name, ())
        if refused or (name == "hidden_act" and model_type in ONLY_SILU):
            with pytest.raises(ValueError, match=name):
                FusedMoE.from_pretrained(folder, 1)
        else:
            assert_loads_like(changed, folder)
        # An absent entry means its default.
        if name not in tried | {*TOP_K, "n_group", "num_expert_group", "topk_group"}:
            edit_config(folder, **{name: ...})
            assert_loads_like(block.but(**{name: getattr(defaults, name)}), folder)
        tried.add(name)
        (folder / "config.json").write_text(saved)
    assert tried


@pytest.mark.parametrize("model_type", LOADED + BORROWERS)
def test_each_family_matches_transformers(model_type, tmp_path):
    model = varied_model(model_type)
    block = ModelBlock(model)
    for original in (True, False):
        model.save_pretrained(tmp_path, save_original_format=original)
        assert_loads_like(block, tmp_path)
    assert_each_entry_is_used_or_refused(model_type, block, tmp_path)


@pytest.mark.parametrize("model_type", LOADED + BORROWERS)
def test_absent_groups_are_transformers_defaults(model_type):
    defaults = type(tiny_config(model_type).get_text_config())
    options = FAMILIES[model_type].options
    for name in GROUPS:
        value = options.get(name, lambda _: 1)(checkpoints.ModelConfig({}, 1))
        assert value == (getattr(defaults, name, None) or 1)


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name in REFUSED])
def test_the_others_are_refused_by_name(model_type, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    tiny_config(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=re.escape(f"{model_type}'s block: {REFUSED[model_type]}")):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_the_manual_lists_these_types():
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    loaded, refused = re.search(r"## Families(.*)### Refused(.*?)\n#", manual, re.S).groups()

    def first_columns(text):
        rows = re.findall(r"^\| (`.*?) \| (.*?) \|$", text, re.M)
        return {name: rest for names, rest in rows for name in re.findall("`(.*?)`", names)}

    assert sorted(first_columns(loaded).keys() - {"model_type"}) == sorted(LOADED + BORROWERS)
    assert first_columns(refused) == REFUSED | {"model_type": "why"}
    assert f"{len(LOADED)} of the {len(MODEL_TYPES)}" in loaded
    assert FAMILIES.keys() - LOADED == {*BORROWERS, "kimi_k2", "step3p5"}


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("qwen3_moe", "model"),
        ("mixtral", "model"),
        ("dbrx", "transformer"),
        ("nemotron_h", "model"),
        ("qwen3_vl_moe", "model"),
        ("kimi_k25", "model"),
        ("qwen3_5_moe", "model.language_model"),
        ("step3p7", "model.language_model"),
        ("qwen3_omni_moe", "thinker"),
    ],
)
def test_a_model_without_its_head(model_type, part, tmp_path):
    model = tiny_model(model_type)
    model.get_submodule(part).save_pretrained(tmp_path)
    assert_loads_like(ModelBlock(model), tmp_path)


@pytest.mark.parametrize("text_type", ["kimi_k2", "deepseek_v3"])
def test_a_model_that_wraps_another(text_type, tmp_path):
    model = tiny_model("kimi_k25")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type=text_type)
    assert_loads_like(ModelBlock(model), tmp_path)


@pytest.mark.parametrize("width", [32, 64], ids=["square up_gate", "square down"])
def test_stacks_in_the_other_order(width, tmp_path):
    def transpose(tensors):
        tensors |= {n: t.swapaxes(1, 2) for n, t in tensors.items() if ".experts." in n}

    model = tiny_model("qwen3_vl_moe", moe_intermediate_size=width)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, transpose)
    assert_loads_like(ModelBlock(model), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes", "layer", "words"),
    [
        ("deepseek_v4", {}, 0, "tid2eid: a hash layer routes by token id"),
        ("nemotron_h", {"moe_latent_size": 32}, 1, "moe_latent_size"),
        ("nemotron_h", {}, 0, r"is dense.*\[1\]"),
        ("step3p7", {}, 0, r"is dense.*\[1\]"),
        ("granitemoehybrid", {"num_local_experts": 0}, 1, "has no MoE layer"),
        ("ernie4_5_moe", {"use_bias": True}, 1, r"shared_experts.down_proj.bias.*no place"),
        ("deepseek_v2", {"norm_topk_prob": True}, 1, "norm_topk_prob"),
    ],
)
def test_blocks_that_the_layer_cannot_be(model_type, changes, layer, words, tmp_path):
    tiny_model(model_type, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path, layer)


def test_losing_groups_that_could_win_are_refused(tmp_path):
    model = tiny_model("axk2", **GROUPS)
    model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(-0.9)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="e_score_correction_bias is so negative"):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_a_family_of_ones_own(tmp_path, monkeypatch):
    def rename(tensors):
        for name in list(tensors):
            new_name = name.replace("mlp.", "moe.").replace("experts.", "ffn_")
            tensors[new_name.replace("gate.", "switch.")] = tensors.pop(name)

    model = tiny_model("qwen3_moe", norm_topk_prob=True)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, rename)
    edit_config(tmp_path, model_type="mine", num_experts_per_tok=..., k=3)
    with pytest.raises(ValueError, match=r"register_family.*'mine'"):
        FusedMoE.from_pretrained(tmp_path, 1)

    gate, up, down = (f"ffn_{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down"))
    sizes = {name: Key(name) for name in ("hidden_size", "moe_intermediate_size")}
    family = Family(
        sizes | {"num_experts": 16, "top_k": Key("k")},
        block=("moe.",),
        router=("switch.weight",),
        experts=(Mlp((gate, up), down),),
    )
    monkeypatch.setattr(checkpoints.families, "FAMILIES", dict(FAMILIES))
    register_family("mine", family)
    assert_loads_like(ModelBlock(model), tmp_path)
    with pytest.raises(ValueError, match="topk"):
        family.but(topk=2)
    with pytest.raises(ValueError, match="up_gate must be a tuple"):
        Mlp(gate, down)
    register_family("mine", family.but(activation="relu2"))
    with pytest.raises(ValueError, match="relu2 has no gate"):
        FusedMoE.from_pretrained(tmp_path, 1)
