"""The ops as functions. Each takes Paddle tensors, or PyTorch or CuPy ones, and returns the same.

T tokens, H hidden size, I expert width, E experts, k experts per token, R = T*k rows.
All checks are in the native core, so that every caller gets the same ones.
"""

from __future__ import annotations

from ._bindings import Tensor, run, untranslated
from .activations import Activation
from .experts import ExpertWeights, op_arguments, op_settings, op_tensors

_NO_EXPERT = ExpertWeights(None, None)


def router_logits(x: Tensor, gate_weight: Tensor, gate_bias: Tensor | None = None) -> Tensor:
    """x @ gate_weight + gate_bias in float32. As one op, it is out of reach of AMP."""
    return run("moe_router_logits", x, gate_weight, gate_bias)[0]


@untranslated
def moe_route(
    gating_output: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    correction_bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    group_score: str = "top2",
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    group_moe: bool = False,
) -> tuple[Tensor, Tensor]:
    """Chooses k experts a token. Returns int32 ids and float32 weights, both [T,k], best first."""
    ids, weights = run(
        "moe_route_v2",
        gating_output,
        correction_bias,
        top_k,
        scoring,
        n_group,
        topk_group,
        renormalize,
        routed_scaling_factor,
        group_moe,
        f"group_score={group_score}",
    )
    return ids, weights


@untranslated
def moe_block(
    x: Tensor,
    gate_weight: Tensor,
    experts: ExpertWeights,
    *,
    top_k: int,
    gate_bias: Tensor | None = None,
    scoring: str = "softmax",
    correction_bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    group_score: str = "top2",
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    group_moe: bool = False,
    shared: ExpertWeights | None = None,
    shared_gate_weight: Tensor | None = None,
    expert_map: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Router, routing, routed experts, shared expert and sum. The result is like x."""
    if shared is None:
        shared = _NO_EXPERT
    for name, given in (("experts", experts), ("shared", shared)):
        if not isinstance(given, ExpertWeights):
            raise TypeError(f"{name} must be an ExpertWeights, but is {type(given).__name__}")
    return run(
        "moe_block",
        x,
        gate_weight,
        gate_bias,
        correction_bias,
        expert_map,
        shared_gate_weight,
        *op_tensors(experts),
        *op_tensors(shared),
        top_k,
        scoring,
        n_group,
        topk_group,
        renormalize,
        routed_scaling_factor,
        group_moe,
        f"group_score={group_score}",
        *op_settings(experts.quant_method, experts.activation, experts.layout),
        *op_settings(shared.quant_method, shared.activation, shared.layout),
        batch_invariant,
    )[0]


@untranslated
def moe_experts(
    x: Tensor,
    topk_idx: Tensor,
    topk_weight: Tensor,
    up_gate_proj_weight: Tensor | ExpertWeights,
    down_proj_weight: Tensor | None = None,
    *,
    up_gate_proj_bias: Tensor | None = None,
    down_proj_bias: Tensor | None = None,
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    quant_method: str = "none",
    activation: Activation | str = "swiglu",
    expert_map: Tensor | None = None,
    shared_output: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Dispatch, FFN and reduce for a given routing, with no permuted copy of x."""
    experts = op_arguments(
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        down_proj_bias,
        up_gate_proj_scale,
        down_proj_scale,
        quant_method,
        activation,
    )
    tensors = (x, topk_idx, topk_weight, expert_map, shared_output)
    return run("moe_experts_v2", *tensors, *experts, batch_invariant)[0]


@untranslated
def moe_shared_expert(
    x: Tensor,
    up_gate_proj_weight: Tensor | ExpertWeights,
    down_proj_weight: Tensor | None = None,
    *,
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    quant_method: str = "none",
    activation: Activation | str = "swiglu",
) -> Tensor:
    """Applies one expert, whose weights have E = 1, to every token."""
    experts = op_arguments(
        up_gate_proj_weight,
        down_proj_weight,
        None,
        None,
        up_gate_proj_scale,
        down_proj_scale,
        quant_method,
        activation,
    )
    return run("moe_shared_expert_v2", x, *experts)[0]


def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool = False,
    moe_quant_type: str = "w16a16",
    topk_only_mode: bool = False,
) -> tuple[Tensor, ...]:
    """Routes the tokens and copies them into rows ordered by expert.

    Returns permute_input [R,H], tokens_expert_prefix_sum [E], permute_indices_per_token [k,T],
    topk_weight [T,k], topk_idx [T,k] and expert_idx_per_token [R].
    """
    return tuple(
        run(
            "moe_expert_dispatch",
            input,
            gating_output,
            gating_correction_bias,
            w4a8_in_scale,
            moe_topk,
            group_moe,
            moe_quant_type,
            topk_only_mode,
        )
    )


def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor | ExpertWeights,
    down_proj_weight: Tensor | None = None,
    up_gate_proj_bias: Tensor | None = None,
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    down_proj_in_scale: Tensor | None = None,
    expert_idx_per_token: Tensor | None = None,
    quant_method: str = "none",
    used_in_ep_low_latency: bool = False,
    estimate_total_token_nums: int = -1,
    hadamard_block_size: int = 128,
    activation: Activation | str = "swiglu",
) -> Tensor:
    """Applies to each row its expert's two matrices, with the activation between them.

    down_proj_in_scale, expert_idx_per_token and hadamard_block_size serve only w4a8 and w4afp8
    weights, which are refused. estimate_total_token_nums only tunes the low-latency layout.
    """
    experts = op_arguments(
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        None,
        up_gate_proj_scale,
        down_proj_scale,
        quant_method,
        activation,
    )
    return run(
        "moe_expert_ffn_v2",
        permute_input,
        tokens_expert_prefix_sum,
        *experts,
        used_in_ep_low_latency,
        estimate_total_token_nums,
    )[0]


def moe_expert_reduce(
    ffn_out: Tensor,
    top_k_weight: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None = None,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """Sums each token's k rows, weighted, into [T,H]."""
    return run(
        "moe_expert_reduce",
        ffn_out,
        top_k_weight,
        permute_indices_per_token,
        top_k_indices,
        down_proj_bias,
        norm_topk_prob,
        routed_scaling_factor,
    )[0]


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
) -> tuple[Tensor, Tensor]:
    """Softmax routing with int64 ids. The last flag changes nothing: the kernel is always fused."""
    ids, weights = run("moe_topk_select", gating_logits, bias, moe_topk, apply_norm_weight)
    return ids, weights


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Group-limited routing of given scores. Returns dense weights [T,E], weights and int64 ids."""
    dense, values, ids = run(
        "noaux_tc",
        scores,
        scores_with_bias,
        n_group,
        topk_group,
        topk,
        renormalize,
        routed_scaling_factor,
    )
    return dense, values, ids


def fused_expert_moe(
    input: Tensor,
    gate_weight: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_bias: Tensor | None,
    down_proj_scale: Tensor | None,
    quant_method: str,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool,
) -> Tensor:
    """The whole layer, with softmax routing by gate_weight [H,E]."""
    return run(
        "fused_expert_moe",
        input,
        gate_weight,
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        up_gate_proj_scale,
        down_proj_bias,
        down_proj_scale,
        quant_method,
        moe_topk,
        norm_topk_prob,
        group_moe,
    )[0]


def moe_align_block_size(
    topk_ids: Tensor, num_experts: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Orders the slots t*k + j by expert, padding each expert to a multiple of block_size.

    Returns sorted_ids, the expert of each block, and the padded total, all int32.
    """
    sorted_ids, expert_ids, total = run("moe_align_block_size", topk_ids, num_experts, block_size)
    return sorted_ids, expert_ids, total
