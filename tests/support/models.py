"""Small random models of every family, saved by transformers."""

import pytest

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {
    "n_routed_experts": 16,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
FAMILIES = {
    "granitemoe": {"num_local_experts": 8},
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 40},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_intermediate_size": 40},
    "deepseek_v3": {**_GROUPED, "q_lora_rank": 8, "kv_lora_rank": 8, "n_shared_experts": 2},
    "glm4_moe": {**_GROUPED, "norm_topk_prob": False},
    "gpt_oss": {"num_local_experts": 8},
}


def save_model(folder, family, dtype="float32", max_shard_size="1GB", **changes):
    """Returns the model in float32, with the values that the files hold."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(COMMON | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Routers and biases start at zero, which would hide a mistake in them.
    for name, weight in model.state_dict().items():
        if "norm" not in name:
            weight.normal_(0, 0.05 if "correction" in name else 0.15)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return model.float()


def block_output(model, index, x):
    """The float32 output of one MoE block for the array x [B,S,H]."""
    torch = pytest.importorskip("torch")
    layer = model.model.layers[index]
    block = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
    output = block(torch.from_numpy(x.astype("float32")))
    return (output[0] if isinstance(output, tuple) else output).numpy().reshape(x.shape)
