"""Small random models of the real PaddleFormers."""

import importlib
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import numpy as np
import paddle

_GROUPED = {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
_YARN = {
    "type": "yarn",
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "beta_fast": 32,
    "beta_slow": 1,
    "original_max_position_embeddings": 64,
}
_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "vocab_size": 32,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "fuse_rms_norm": False,  # a GPU kernel
    "tie_word_embeddings": False,
}
MODELS = {
    "ernie4_5_moe": (
        "Ernie4_5_MoeForCausalLM",
        {
            "moe_num_experts": 8,
            "moe_k": 3,
            "moe_group": "dummy",
            "moe_layer_interval": 1,
            "moe_num_shared_experts": 2,
        },
    ),
    "qwen2_moe": (
        "Qwen2MoeForCausalLMDeprecated",
        {"num_experts": 8, "shared_expert_intermediate_size": 40},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLMDeprecated", {"num_experts": 8, "norm_topk_prob": True}),
    "glm4_moe": ("Glm4MoeForCausalLMDeprecated", _GROUPED),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _GROUPED
        | {
            "qk_rope_head_dim": 16,
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "num_nextn_predict_layers": 0,
            "rope_scaling": _YARN,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": 8, "intermediate_size": 24}),
}


def _stand_in(name, **members):
    def anything(member):
        if member.startswith("__"):
            raise AttributeError(member)
        return MagicMock()

    module = sys.modules[name] = types.ModuleType(name)
    spec = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(members, __spec__=spec, __path__=[], __getattr__=anything)


def model_module(model_type):
    # The models' modules import PaddleFleet, which needs a GPU. These classes never call it.
    if "paddlefleet_ops" not in sys.modules:
        _stand_in("paddlefleet_ops")
        _stand_in("paddlefleet_ops.deep_ep")
        provider = type("GPTModelProvider", (), {"transform_rules": {}})
        _stand_in("paddleformers.transformers.gpt_provider", GPTModelProvider=provider)
    return importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")


def random_state(model, seed):
    """Arrays that bfloat16 holds exactly."""
    random = np.random.default_rng(seed)
    state = {}
    for name, tensor in model.state_dict().items():
        if paddle.is_floating_point(tensor):
            values = random.normal(size=tensor.shape) * (0.03 if "correction" in name else 0.12)
            state[name] = (values + ("norm" in name)).astype("bfloat16").astype(np.float32)
    return state


def build(model_type, seed=0, **options):
    kind = getattr(model_module(model_type), MODELS[model_type][0])
    model = kind(kind.config_class(**(_COMMON | MODELS[model_type][1] | options)))
    if seed is not None:
        model.set_state_dict(random_state(model, seed))
    model.eval()
    return model
