"""Every model family, by `model_type`. A new one is one entry here, or one `register_family`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from . import options as o
from .family import EXPERTS, ROOTS, Family, InOut, Mlp, OutIn, linear_mlps, stacked_mlps
from .model_config import Key, text_sections

_WIDTH = Key("intermediate_size")
_MOE_WIDTH = Key("moe_intermediate_size")  # where intermediate_size is the dense layers'
_SHARED_WIDTH = o.shared_width("shared_expert_intermediate_size")
_SILU = {"hidden_act": o.SILU}
_SIGMOID = {"scoring_func": ("sigmoid",)}
_SPARSE_MOE = ("block_sparse_moe.", "mlp.")


def _bias(*names: str) -> dict[str, tuple[str, ...]]:
    """The correction bias, under these names or the usual one."""
    return {"gate_correction_bias": (*names, "gate.e_score_correction_bias")}


def _groups(n_group: int, topk_group: int, *aliases: str) -> dict[str, Key]:
    return {
        "n_group": Key("n_group", *aliases, default=n_group),
        "topk_group": Key("topk_group", default=topk_group),
    }


# Softmax over all experts.

_SOFTMAX = Family(
    {
        "hidden_size": Key("hidden_size"),
        "moe_intermediate_size": _WIDTH,
        "num_experts": Key("num_local_experts", "num_experts"),
        "top_k": Key("num_experts_per_tok"),
        "activation": o.gated(),
    }
)
_MIXTRAL = replace(_SOFTMAX, block=_SPARSE_MOE)
_OLMOE = _SOFTMAX.but(renormalize=o.renormalize(False))
_GRANITE = replace(
    _MIXTRAL,
    router=("router.layer.weight", "router.weight"),
    experts=(Mlp(("input_linear.weight",), "output_linear.weight"), *EXPERTS),
)
_GRANITE_SHARED = replace(
    _GRANITE.but(shared_intermediate_size=o.shared_width("shared_intermediate_size")),
    beside=("shared_mlp.",),
    shared=(Mlp(("shared_mlp.input_linear.weight",), "shared_mlp.output_linear.weight"),),
)
_GPT_OSS = replace(
    _SOFTMAX.but(
        top_k=Key("num_experts_per_tok", "experts_per_token"),
        activation=o.SWIGLUOAI,
        with_bias=True,
    ),
    router=(OutIn("router.weight"),),
    experts=stacked_mlps("experts.gate_up_proj", "experts.down_proj", interleaved=True),
    vectors={
        "gate_bias": ("router.bias",),
        "up_gate_proj_bias": ("experts.gate_up_proj_bias",),
        "down_proj_bias": ("experts.down_proj_bias",),
    },
)


def _qwen3(renormalize: o.Option | bool) -> Family:
    return _SOFTMAX.but(moe_intermediate_size=_MOE_WIDTH, renormalize=renormalize)


def _qwen2(renormalize: o.Option | bool, gated: bool = True) -> Family:
    return replace(
        _qwen3(renormalize).but(shared_intermediate_size=_SHARED_WIDTH, shared_expert_gate=gated),
        shared=linear_mlps("shared_expert"),
        vectors={"shared_gate_weight": ("shared_expert_gate.weight",)},
    )


def _ernie(width: o.Option) -> Family:
    return replace(
        _SOFTMAX.but(
            moe_intermediate_size=width,
            num_experts=o.ernie_experts,
            top_k=Key("moe_k", "num_experts_per_tok"),
            scoring=o.scoring("softmax"),
            renormalize=o.ernie_renormalize,
            use_correction_bias=Key("moe_use_aux_free", kind=bool, default=None),
            shared_intermediate_size=o.shared_count(width, "moe_num_shared_experts"),
        ),
        assumes={"moe_gate_act": ("softmax", None), "moe_group_experts": (False, None)},
        roots=(*ROOTS, "ernie.layers."),
        paddle_roots=("ernie.layers.",),
        left_out=("moe_statics.expert_usage",),  # a count kept in training
        vectors=_bias(
            "moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"
        ),
    )


_ROUTED = _SOFTMAX.but(
    moe_intermediate_size=_MOE_WIDTH,
    num_experts=Key("n_routed_experts", "num_local_experts", "num_experts"),
    shared_intermediate_size=o.shared_count(_MOE_WIDTH, "n_shared_experts", "num_shared_experts"),
    routed_scaling_factor=o.factor(1.0),
)
_DEEPSEEK_V2 = replace(
    _ROUTED.but(
        renormalize=False,
        n_group=o.deepseek_v2_groups("n_group"),
        topk_group=o.deepseek_v2_groups("topk_group"),
        group_score="max",
    ),
    # transformers ignores these, and DeepSeek's own code does not.
    assumes={"norm_topk_prob": (False, None), "scoring_func": ("softmax",)},
)

# Sigmoid scores, with a bias that only chooses.

_BIASED = _ROUTED.but(scoring="sigmoid", use_correction_bias=True)


def _deepseek(factor: float, n_group: int = 1, topk_group: int = 1, norm: bool = True) -> Family:
    return _BIASED.but(
        scoring=o.deepseek_v3_scoring,
        renormalize=o.renormalize(norm, "moe_renormalize"),
        routed_scaling_factor=o.factor(factor),
        **_groups(n_group, topk_group, "num_expert_group"),
    )


def _kimi(family: Family) -> Family:
    return family.but(top_k=Key("num_experts_per_tok", "num_experts_per_token"))


_DEEPSEEK_V3 = _deepseek(2.5, 8, 4)
_GLM4 = replace(_deepseek(1.0), router=(OutIn("gate.weight"),))
_SARVAM = replace(_deepseek(2.5), vectors=_bias("gate.expert_bias"))
_MINIMAX_M2 = replace(
    _MIXTRAL.but(scoring="sigmoid", use_correction_bias=True),
    assumes=_SIGMOID,
    vectors=_bias("e_score_correction_bias"),
)
_HY_V4 = replace(
    _deepseek(2.827).but(activation=o.SWIGLU_LIMIT, shared_activation=o.gated()),
    shared=(
        *linear_mlps("shared_experts"),
        Mlp(
            ("shared_experts.linear_gate.weight", "shared_experts.up_proj.weight"),
            "shared_experts.down_proj.weight",
        ),
    ),
)
_INKLING2 = replace(
    _BIASED.but(
        moe_intermediate_size=Key("moe_intermediate_size", "intermediate_size"),
        scoring=o.scoring("sigmoid"),
        routed_scaling_factor=o.factor(8.0, "route_scale", "routed_scaling_factor"),
        activation=o.SOFT_CAP,
        shared_intermediate_size=0,
    ),
    roots=(*ROOTS, "model.llm.layers.", "llm.layers."),
    experts=(Mlp(("experts.w13_weight",), "experts.w2_weight", interleaved=True), *EXPERTS),
    vectors=_bias("gate.bias"),
)
_STEP3 = replace(
    _BIASED.but(
        num_experts=Key("n_routed_experts", "moe_num_experts", "num_local_experts"),
        top_k=Key("num_experts_per_tok", "moe_top_k"),
        routed_scaling_factor=o.factor(1.0, "moe_router_scaling_factor"),
        shared_intermediate_size=o.shared_width("share_expert_dim", "share_expert_dims"),
        activation=o.output_limit("swiglu_limits"),
        shared_activation=o.output_limit("swiglu_limits_shared"),
    ),
    assumes={"moe_router_activation": ("sigmoid",), "norm_expert_weight": (True,)},
    beside=("moe.", "share_expert."),
    router=("moe.gate.weight", "gate.weight"),
    experts=(Mlp(("moe.gate_proj.weight", "moe.up_proj.weight"), "moe.down_proj.weight"), *EXPERTS),
    shared=(*linear_mlps("share_expert"), *linear_mlps("shared_experts")),
    vectors=_bias("moe.router_bias"),
)

FAMILIES: dict[str, Family] = {
    "afmoe": replace(
        _BIASED.but(routed_scaling_factor=o.factor(1.0, "route_scale")),
        assumes={"score_func": ("sigmoid",), "route_norm": (True,)},
        router=("router.gate.weight",),
        vectors=_bias("expert_bias"),
    ),
    "aria": replace(
        _SOFTMAX.but(
            num_experts=Key("moe_num_experts"),
            top_k=Key("moe_topk"),
            activation="swiglu",
            shared_activation=o.gated(),
            shared_intermediate_size=o.shared_count(_WIDTH, "moe_num_shared_experts"),
        ),
        router=("router.weight",),
        experts=(*stacked_mlps("experts.fc1.weight", "experts.fc2.weight"), *EXPERTS),
    ),
    "axk2": replace(
        _deepseek(2.5).but(
            n_group=Key("n_group", default=1, null=1),
            topk_group=Key("topk_group", default=1, null=1),
        ),
        check=o.check_zero_mask,
    ),
    "bailing_hybrid": replace(
        _kimi(_DEEPSEEK_V3).but(
            activation=o.output_limit("expert_swiglu_limit_list", "swiglu_limits"),
            shared_activation=o.output_limit(
                "share_expert_swiglu_limit_list", "swiglu_limits_shared"
            ),
        ),
        assumes={**_SILU, "score_function": ("sigmoid",)},
        vectors=_bias("gate.expert_bias"),
    ),
    "beam": _DEEPSEEK_V3.but(shared_intermediate_size=0),
    # The mean of the two parts: the shared expert's gate has no tensor, and sigmoid(0) is a half.
    "cohere2_moe": _SOFTMAX.but(
        scoring=o.scoring("softmax", "expert_selection_fn"),
        renormalize=o.cohere_renormalize,
        shared_intermediate_size=o.shared_count(_WIDTH, "num_shared_experts"),
        shared_expert_gate=o.cohere_averages,
        routed_scaling_factor=lambda config: 0.5 if o.cohere_averages(config) else 1.0,
    ),
    "dbrx": Family(
        {
            "hidden_size": Key("d_model", "hidden_size"),
            "moe_intermediate_size": Key("ffn_config.ffn_hidden_size"),
            "num_experts": Key("ffn_config.moe_num_experts"),
            "top_k": Key("ffn_config.moe_top_k"),
            "activation": o.gated("ffn_config.ffn_act_fn.name"),
            "renormalize": Key(  # The entry is the p of a p-norm.
                "ffn_config.moe_normalize_expert_weights",
                kind=float,
                default=1,
                null=None,
                choices={1: True, None: False},
            ),
        },
        roots=("transformer.blocks.", "blocks."),
        block=("ffn.",),
        router=("router.layer.weight",),
        experts=(Mlp(("experts.mlp.w1", "experts.mlp.v1"), InOut("experts.mlp.w2")),),
    ),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": replace(
        _BIASED.but(
            scoring=o.scoring("sqrtsoftplus"),
            routed_scaling_factor=o.factor(1.5),
            activation=o.SWIGLU_LIMIT,
        ),
        assumes={**_SILU, "norm_topk_prob": (True,)},
        block=("ffn.", "mlp."),
        refused={"gate.tid2eid": "a hash layer routes by token id, which the layer is not given"},
        vectors=_bias("gate.bias"),
    ),
    "dots1": _deepseek(1.0, norm=False),
    "dots3_note": _deepseek(1.0).but(
        shared_intermediate_size=o.shared_count(
            Key(
                "shared_experts_intermediate_size",
                "moe_shared_expert_intermediate_size",
                default=1536,
            ),
            "n_shared_experts",
        )
    ),
    "ernie4_5_moe": _ernie(_MOE_WIDTH),
    "ernie4_5_vl_moe": replace(
        _ernie(o.ernie_text_width),
        modalities=2,
        left_out=("gate.weight_1", "vision_moe."),
        router=(InOut("gate.weight"), "text_moe.gate.weight"),
        experts=(
            *EXPERTS,
            *stacked_mlps("text_moe.experts.gate_up_proj", "text_moe.experts.down_proj"),
        ),
        vectors=_bias(
            "moe_statics.e_score_correction_bias",
            "text_moe.gate.moe_statics.e_score_correction_bias",
        ),
    ),
    "exaone_moe": replace(_deepseek(2.5), vectors=_bias("e_score_correction_bias")),
    "flex_olmo": _OLMOE,
    "flint": _qwen2(o.renormalize(True), gated=False).but(scoring="sigmoid"),
    "glm4_moe": _GLM4,
    "glm4_moe_lite": _deepseek(1.8),
    "glm4v_moe": _GLM4,
    "glm5_next": replace(_deepseek(2.5).but(activation=o.SWIGLU_LIMIT), assumes=_SILU),
    "glm_moe_dsa": _deepseek(2.5),
    "gpt_oss": _GPT_OSS,
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_SHARED,
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": replace(
        _SOFTMAX.but(
            num_experts=Key("num_experts", "num_local_experts", by_layer=True),
            top_k=Key("moe_topk", "num_experts_per_tok", by_layer=True),
            shared_intermediate_size=_WIDTH,
        ),
        router=("gate.wg.weight",),
        shared=linear_mlps("shared_mlp"),
    ),
    "hy_v3": replace(
        _BIASED.but(routed_scaling_factor=o.factor(2.826, "router_scaling_factor")),
        router=("router.gate.weight", "gate.weight"),
        shared=(*linear_mlps("shared_mlp"), *linear_mlps("shared_experts")),
        vectors=_bias("expert_bias", "e_score_correction_bias"),
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4,
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2,
    "jamba": replace(
        _SOFTMAX.but(renormalize=False), block=("feed_forward.",), router=("router.weight",)
    ),
    # A token's weights sum to 1, so the block's bias can be each expert's.
    "jetmoe": replace(
        _GRANITE.but(activation=o.gated("activation_function"), with_bias=True),
        vectors={"down_proj_bias": ("bias",)},
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": replace(
        _kimi(_deepseek(2.446)),
        assumes={"moe_router_activation_func": ("sigmoid",)},
        block=_SPARSE_MOE,
    ),
    "laguna": replace(
        _BIASED.but(
            routed_scaling_factor=o.factor(1.0, "moe_routed_scaling_factor"),
            shared_intermediate_size=_SHARED_WIDTH,
        ),
        assumes={
            "moe_router_logit_softcapping": (0, None),
            "moe_apply_router_weight_on_input": (False,),
        },
        shared=(*linear_mlps("shared_expert"), *linear_mlps("shared_experts")),
        vectors=_bias("experts.e_score_correction_bias"),
    ),
    "lara_mini": _qwen2(o.renormalize(True), gated=False),
    "lfm2_moe": replace(
        _BIASED.but(
            use_correction_bias=Key("use_expert_bias", kind=bool, default=True),
            renormalize=o.renormalize(True),
            activation="swiglu",
            shared_intermediate_size=0,
        ),
        block=("feed_forward.",),
        vectors=_bias("expert_bias"),
    ),
    "mellum": _qwen3(o.renormalize(True)),
    "mimo_v2_flash": _deepseek(1.0).but(
        routed_scaling_factor=Key("routed_scaling_factor", kind=float, default=1.0, null=1.0),
        shared_intermediate_size=0,
    ),
    "minicpm5_moe": _deepseek(3.66),
    "minimax": _MIXTRAL,
    "minimax_m2": _MINIMAX_M2,
    "minimax_m3_vl": _MINIMAX_M2.but(
        activation=o.SWIGLUOAI,
        routed_scaling_factor=o.factor(2.0),
        shared_intermediate_size=o.shared_width("shared_intermediate_size"),
    ),
    "mistral4": _ROUTED.but(renormalize=o.renormalize(True), **_groups(1, 1)),
    "mistral_large4": replace(
        _ROUTED.but(**_groups(1, 1)), beside=("gate.", "experts.", "shared_experts.")
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": replace(
        _deepseek(1.0).but(
            activation=Key("mlp_hidden_act", kind=str, default="relu2", choices={"relu2": "relu2"}),
            shared_intermediate_size=o.shared_width("moe_shared_expert_intermediate_size"),
        ),
        assumes={"moe_latent_size": (None,)},
        roots=("backbone.layers.", *ROOTS),
        block=("mixer.",),
        experts=tuple(
            Mlp((f"experts.{up}",), f"experts.{down}")
            for up, down in [
                ("{expert}.up_proj.weight", "{expert}.down_proj.weight"),
                ("up_proj", "down_proj"),
            ]
        ),
        shared=(Mlp(("shared_experts.up_proj.weight",), "shared_experts.down_proj.weight"),),
    ),
    "olmoe": _OLMOE,
    "openai_privacy_filter": replace(_GPT_OSS, experts=EXPERTS),
    "param2moe": _SARVAM,
    "qwen2_moe": _qwen2(o.renormalize(False)),
    "qwen3_5_moe": _qwen2(True),
    "qwen3_moe": _qwen3(o.renormalize(False)),
    "qwen3_next": _qwen2(o.renormalize(True)),
    "qwen3_omni_moe": replace(  # its thinker
        _qwen3(o.renormalize(True)),
        roots=tuple(f"{part}{r}" for part in ("thinker.", "") for r in ROOTS),
    ),
    "qwen3_vl_moe": _qwen3(True),
    "qwen4_exp": _qwen2(o.renormalize(True)),
    "qwen4_moe": _qwen2(o.renormalize(True)),
    "sarvam_mla": _SARVAM,
    "sarvam_moe": _SARVAM,
    "solar_open": _deepseek(1.0),
    "step3p5": _STEP3,
    "step3p7": _STEP3,
    "unlimited_ocr": _DEEPSEEK_V2,
}

_OWN_INPUT = "its router and its experts take different inputs"
_LOGIT_BIAS = "it chooses experts by logit + bias, not by score + bias"
_EXPERT_NORM = "it normalises each expert's output"
_CAPACITY = "it drops the tokens beyond an expert's capacity"
REFUSED = {
    "axk1": "it normalises the block's output",
    "diffusion_gemma": _OWN_INPUT,
    "doge": "its experts are single neurons, found by product keys",
    "ergo": _EXPERT_NORM,
    "gemma4": _OWN_INPUT,
    "inkling_mm_model": "its router also weighs the shared experts",
    "kolibri1": _LOGIT_BIAS,
    "kolibri1_1": _LOGIT_BIAS,
    "llama4": "it weighs an expert's input, not its output",
    "longcat_flash": "its router also chooses identity experts",
    "muse_spark": _EXPERT_NORM,
    "nllb-moe": _CAPACITY,
    "phimoe": "it routes with SparseMixer",
    "switch_transformers": _CAPACITY,
    "vitpose_backbone": "it chooses an expert by data set, with no router",
    "zaya": "its router is an MLP that takes the previous layer's state",
}


def register_family(model_type: str, family: Family) -> None:
    """From now on, checkpoints of this `model_type` load as `family` describes them."""
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise TypeError(f"register_family takes a str and a Family, not {model_type!r}, {family!r}")
    FAMILIES[model_type] = family


def family_of(config: Mapping[str, Any]) -> Family:
    """That of the model, or else of the text model that it wraps."""
    model_types = [section.get("model_type") for section in text_sections(config)]
    for model_type in map(str, model_types):
        # A text model that is saved alone has its own type.
        for name in (model_type, model_type.removesuffix("_text")):
            if name in FAMILIES:
                return FAMILIES[name]
            if name in REFUSED:
                raise ValueError(f"FusedMoE cannot reproduce {name}'s block: {REFUSED[name]}")
    raise ValueError(
        f"config.json's model_type must be one of {', '.join(FAMILIES)}, or be given to "
        f"register_family(), but is {model_types[0]!r}"
    )
