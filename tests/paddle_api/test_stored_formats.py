"""Users' saved files hold these names and layouts. A failure here means that they stop loading."""

import paddle
from support.layers import EVERY_OPTION, make_layer, parameters_of

from fastdeploy_moe._bindings.paddle import _OPS

GRAPH_OPS = """
moe_router_logits x gate_weight gate_bias? -> logits
moe_route gating_output correction_bias? top_k:int scoring:str n_group:int topk_group:int
    renormalize:bool routed_scaling_factor:float group_moe:bool -> topk_idx topk_weight
moe_topk_select gating_logits bias? moe_topk:int apply_norm_weight:bool -> topk_ids topk_weights
noaux_tc scores scores_with_bias n_group:int topk_group:int topk:int renormalize:bool
    routed_scaling_factor:float -> dense_values topk_values topk_indices
moe_expert_dispatch input gating_output gating_correction_bias? w4a8_in_scale? moe_topk:int
    group_moe:bool moe_quant_type:str topk_only_mode:bool -> permute_input tokens_expert_prefix_sum
    permute_indices_per_token topk_weight topk_idx expert_idx_per_token
moe_expert_ffn permute_input tokens_expert_prefix_sum up_gate_proj_weight down_proj_weight
    up_gate_proj_bias? up_gate_proj_scale? down_proj_scale? quant_method:str activation:str
    used_in_ep_low_latency:bool -> ffn_out
moe_shared_expert x up_gate_proj_weight down_proj_weight up_gate_proj_scale? down_proj_scale?
    quant_method:str activation:str -> output
moe_expert_reduce ffn_out top_k_weight permute_indices_per_token top_k_indices down_proj_bias?
    norm_topk_prob:bool routed_scaling_factor:float -> output
moe_experts x topk_idx topk_weight up_gate_proj_weight down_proj_weight up_gate_proj_bias?
    down_proj_bias? up_gate_proj_scale? down_proj_scale? expert_map? shared_output?
    quant_method:str activation:str -> output
moe_align_block_size topk_ids num_experts:int block_size:int -> sorted_ids expert_ids
    num_tokens_post_pad
moe_route_v2 gating_output correction_bias? {routing} -> topk_idx topk_weight
moe_expert_ffn_v2 permute_input tokens_expert_prefix_sum {weights} {settings}
    used_in_ep_low_latency:bool estimate_total_token_nums:int -> ffn_out
moe_shared_expert_v2 x {weights} {settings} -> output
moe_experts_v2 x topk_idx topk_weight expert_map? shared_output? {weights} {settings}
    batch_invariant:bool -> output
moe_block x gate_weight gate_bias? correction_bias? expert_map? shared_gate_weight? {weights}
    shared_up_gate_proj_weight? shared_down_proj_weight? shared_up_gate_proj_bias?
    shared_down_proj_bias? shared_up_gate_proj_scale? shared_down_proj_scale?
    shared_up_gate_proj_zero_point? shared_down_proj_zero_point? shared_up_gate_proj_global_scale?
    shared_down_proj_global_scale? {routing} {settings} shared_quant_method:str
    shared_activation:str shared_options:str batch_invariant:bool -> output
fused_expert_moe input gate_weight up_gate_proj_weight down_proj_weight up_gate_proj_bias?
    up_gate_proj_scale? down_proj_bias? down_proj_scale? quant_method:str moe_topk:int
    norm_topk_prob:bool group_moe:bool -> output
incubate_fused_moe x gate_weight ffn1_weight ffn2_weight ffn1_bias? ffn1_scale? ffn2_bias?
    ffn2_scale? quant_method:str moe_topk:int norm_topk_prob:bool group_moe:bool -> topk_idx
    topk_weight output
incubate_moe_dispatch x gating_output moe_topk:int group_moe:bool topk_only_mode:bool ->
    permute_input tokens_expert_prefix_sum permute_indices_per_token topk_weight topk_idx
    expert_idx_per_token
incubate_moe_ffn permute_input token_nums_per_expert ffn1_weight ffn2_weight ffn1_bias? ffn1_scale?
    ffn2_scale? quant_method:str -> ffn_out
incubate_moe_reduce ffn_out expert_scales_float permute_indices_per_token top_k_indices ffn2_bias?
    norm_topk_prob:bool routed_scaling_factor:float -> output
""".format(
    routing="top_k:int scoring:str n_group:int topk_group:int renormalize:bool "
    "routed_scaling_factor:float group_moe:bool routing_options:str",
    weights="up_gate_proj_weight down_proj_weight up_gate_proj_bias? down_proj_bias? "
    "up_gate_proj_scale? down_proj_scale? up_gate_proj_zero_point? down_proj_zero_point? "
    "up_gate_proj_global_scale? down_proj_global_scale?",
    settings="quant_method:str activation:str options:str",
)

# H = 256, I = 64, E = 8, and a shared width of 128.
STATE = {
    "gate_weight": "float32 256 8",
    "gate_bias": "float32 8",
    "gate_correction_bias": "float32 8",
    "up_gate_proj_weight": "bfloat16 8 256 128",
    "down_proj_weight": "bfloat16 8 64 256",
    "shared_up_gate_proj_weight": "bfloat16 1 256 256",
    "shared_down_proj_weight": "bfloat16 1 128 256",
    "up_gate_proj_bias": "bfloat16 8 128",
    "down_proj_bias": "bfloat16 8 256",
}
INT4_STATE = STATE | {
    "up_gate_proj_weight": "int8 8 64 256",
    "down_proj_weight": "int8 8 128 64",
    "shared_up_gate_proj_weight": "int8 1 128 256",
    "shared_down_proj_weight": "int8 1 128 128",
    "up_gate_proj_weight_scale": "bfloat16 8 4 128",
    "down_proj_weight_scale": "bfloat16 8 1 256",
    "shared_up_gate_proj_weight_scale": "bfloat16 1 4 256",
    "shared_down_proj_weight_scale": "bfloat16 1 2 256",
}


def test_the_ops_in_exported_graphs():
    schema = paddle.base.proto.framework_pb2
    types = {
        schema.LONG: "int",
        schema.STRING: "str",
        schema.BOOLEAN: "bool",
        schema.FLOAT: "float",
    }
    lines = GRAPH_OPS.strip().replace("\n    ", " ").splitlines()
    # No graph holds `link`, which only eager calls use.
    assert {line.split()[0] for line in lines} == _OPS.keys() - {"link"}
    for line in lines:
        name, *expected = line.split()
        op = paddle.base.framework.OpProtoHolder.instance().get_op_proto(f"fastdeploy_moe_{name}")
        options = [a for a in op.attrs if not a.name.startswith(("op_", "with_quant"))]
        assert expected == [
            *(tensor.name.replace("@OPTIONAL", "?") for tensor in op.inputs),
            *(f"{option.name}:{types[option.type]}" for option in options),
            "->",
            *(tensor.name for tensor in op.outputs),
        ]


def test_state_dicts():
    def described(layer):
        state = parameters_of(layer)
        return {name: " ".join(map(str, (a.dtype, *a.shape))) for name, a in state.items()}

    layer = make_layer(256, 64, **EVERY_OPTION)
    assert described(layer) == STATE
    assert described(layer.quantize("weight_only_int4", group_size=64)) == INT4_STATE
