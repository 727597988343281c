"""A small random model of each MoE type in transformers. Decoder layer 1 always has experts."""

import copy
import dataclasses

import pytest

MODEL_TYPES = """
    afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 diffusion_gemma doge dots1 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe
    exaone_moe flex_olmo flint gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl
    inkling2 inkling2_loop inkling_mm_model jamba jetmoe kimi_linear kolibri1 kolibri1_1 laguna
    lara_mini lfm2_moe llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
    minimax_m3_vl mistral4 mistral_large4 mixtral muse_spark nemotron_h nllb-moe olmoe
    openai_privacy_filter phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
    qwen3_vl_moe qwen4_exp qwen4_moe solar_open step3p7 switch_transformers unlimited_ocr
    vitpose_backbone zaya
""".split()  # noqa: SIM905

HIDDEN, VOCABULARY = 64, 128

# By value, the entries that take it, in a config and in those nested in it.
_SIZES = {
    HIDDEN: """hidden_size d_model out_hidden_size text_hidden_size thinker_hidden_size output_dim
        adapter_out_dim adapter_in_dim adapter_input_size vision_output_dim projector_input_dim
        projector_output_dim projector_hidden_size ple_embed_dim embed_dim merged_hidden_size""",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input codebook_size",
    48: """intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size projection_intermediate_size d_ff
        encoder_ffn_dim decoder_ffn_dim projection_hidden_dim""",
    40: "moe_intermediate_size expert_ffn_hidden_size",
    24: """shared_expert_intermediate_size shared_intermediate_size share_expert_dim
        shared_experts_intermediate_size moe_shared_expert_intermediate_size""",
    32: "moe_hidden_size output_channels downsample_hidden_size decoder_dim",
    16: """num_experts num_local_experts n_routed_experts moe_num_experts head_dim v_head_dim d_kv
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim swa_head_dim global_head_dim kv_channels
        mamba_d_state ssm_state_size mamba_head_dim mamba_chunk_size chunk_size hc_lowrank
        hidden_size_per_layer_input router_hidden_size loop_gate_rank ngram_vocab_size_base""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads zero_expert_num",
    4: """num_attention_heads num_key_value_heads n_heads kv_n_heads num_heads index_n_heads
        index_num_heads linear_num_heads linear_num_key_heads linear_num_value_heads
        encoder_attention_heads decoder_attention_heads num_sliding_attention_heads
        swa_num_attention_heads swa_num_key_value_heads o_groups""",
    3: "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts",
    2: """num_hidden_layers n_layers num_layers depth encoder_layers decoder_layers
        num_decoder_layers num_code_groups num_quantizers""",
    1: "first_k_dense_replace num_dense_layers",
    0: "num_nextn_predict_layers num_mtp_layers",
}
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
_SMALL["mlp_layer_types"] = ["dense", "sparse"]
_SMALL["downsample_channels"] = [32, HIDDEN]
_SMALL["mlp_only_layers"] = [0]

_ROPE_3D = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# What a type needs besides, in its text config.
_OWN = {
    "bailing_hybrid": _HYBRID,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [40, 24], "rope_parameters": _ROPE_3D},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"rope_parameters": _ROPE_3D | {"mrope_section": [2, 1, 1]}},
    "glm5_next": {"qk_rope_head_dim": 0, "layer_types": ["linear_attention", "indexed_attention"]},
    "granitemoehybrid": _HYBRID,
    "hy_v4_vl": {"rope_parameters": _ROPE_3D | {"mrope_section": [2, 1, 1]}},
    "inkling2_loop": {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_layers": [1],
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen3_5_moe": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen4_exp": _HYBRID | _INDEXER,
    "qwen4_moe": _HYBRID,
    "step3p7": {"sliding_window": 16},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "vitpose_backbone": {"part_features": 16},
    "zaya": {"num_experts_per_tok": 1},
}
# By config class: what the other parts of a model need.
_OTHER_PARTS = {
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "Qwen3OmniMoeTalkerTextConfig": {"shared_expert_intermediate_size": 24},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "MuseSparkAudioConfig": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4},
}


def _small_entries(config_class, changes):
    """`changes` go to the text config, at any depth."""
    entries = {}
    for field in dataclasses.fields(config_class):
        if field.name in _SMALL:
            entries[field.name] = copy.copy(_SMALL[field.name])
        elif field.name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            entries[field.name] = 0
    nested = {}
    if config_class.sub_configs:
        default = config_class()
        nested = {name: getattr(default, name) for name in config_class.sub_configs}
    text = next((n for n in ("thinker_config", "text_config", "ffn_config") if n in nested), None)
    for name, config in nested.items():
        if config is not None:
            entries[name] = _small_entries(type(config), changes if name == text else {})
    entries |= _OTHER_PARTS.get(config_class.__name__, {})
    return entries if text else entries | changes


def tiny_config(model_type, **changes):
    config_class = pytest.importorskip("transformers").CONFIG_MAPPING[model_type]
    changes = copy.deepcopy(_OWN.get(model_type, {}) | changes)  # some configs edit their entries
    return config_class(**_small_entries(config_class, changes))


def _model_class(config):
    """The class that the type's published checkpoints are saved from."""
    transformers = pytest.importorskip("transformers")
    auto = transformers.models.auto.modeling_auto
    for names in (
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
        auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
        auto.MODEL_MAPPING_NAMES,
    ):
        if config.model_type in names:
            return getattr(transformers, names[config.model_type])
    raise LookupError(f"transformers has no model of the type {config.model_type}")


def tiny_model(model_type, **changes):
    """In float32, for inference. `changes` are entries of the text config."""
    torch = pytest.importorskip("torch")
    from transformers.initialization import no_init_weights

    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    with no_init_weights():
        model = _model_class(config)(config).eval().requires_grad_(False)
    model.tie_weights()
    # Routers and biases start at 0 and norms at 1, which would hide a mistake in them.
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), 16).topk(weight.shape[1]).indices)
        elif weight.is_floating_point():
            is_scale = weight.ndim <= 1 and "bias" not in name
            weight.normal_(1 if is_scale else 0, 0.15 if weight.ndim > 1 or is_scale else 0.05)
    return model
