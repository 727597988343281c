// Registers the ops with Paddle. Exported graphs store these names, so they must not change.
#include "adapter.h"
#include "no_gradient.h"
#include "router_logits.h"

using namespace moe::ops;
using namespace moe::paddle_binding;

#define MOE_REGISTER(name, Op)           \
  PD_BUILD_STATIC_OP(name)               \
      .Inputs(input_names<Op>())         \
      .SetKernelFn(kernel<Op>)           \
      .SetInferShapeFn(infer_shapes<Op>) \
      .SetInferDtypeFn(infer_dtypes<Op>)

// A static graph can leave out the gradient of an absent input only with the default shape and
// dtype functions, and only in an op with an in-place output. Nothing is ever written there.
#define MOE_REFUSE_GRADIENT(name, Op)                                  \
  PD_BUILD_STATIC_GRAD_OP(name)                                        \
      .Inputs(input_names<Op>())                                       \
      .Outputs(gradient_names<Op>())                                   \
      .SetInplaceMap({{Op::kInputs[0], paddle::Grad(Op::kInputs[0])}}) \
      .SetKernelFn(refuse_gradient<Op>)

MOE_REGISTER(moe_route, Route)
    .Attrs({"top_k: int64_t", "scoring: std::string", "n_group: int64_t", "topk_group: int64_t",
            "renormalize: bool", "routed_scaling_factor: float", "group_moe: bool"})
    .Outputs({"topk_idx", "topk_weight"});
MOE_REFUSE_GRADIENT(moe_route, Route);

MOE_REGISTER(moe_topk_select, TopkSelect)
    .Attrs({"moe_topk: int64_t", "apply_norm_weight: bool"})
    .Outputs({"topk_ids", "topk_weights"});
MOE_REFUSE_GRADIENT(moe_topk_select, TopkSelect);

MOE_REGISTER(noaux_tc, NoauxTc)
    .Attrs({"n_group: int64_t", "topk_group: int64_t", "topk: int64_t", "renormalize: bool",
            "routed_scaling_factor: float"})
    .Outputs({"dense_values", "topk_values", "topk_indices"});
MOE_REFUSE_GRADIENT(noaux_tc, NoauxTc);

MOE_REGISTER(moe_expert_dispatch, Dispatch)
    .Attrs({"moe_topk: int64_t", "group_moe: bool", "moe_quant_type: std::string",
            "topk_only_mode: bool"})
    .Outputs({"permute_input", "tokens_expert_prefix_sum", "permute_indices_per_token",
              "topk_weight", "topk_idx", "expert_idx_per_token"});
MOE_REFUSE_GRADIENT(moe_expert_dispatch, Dispatch);

MOE_REGISTER(moe_expert_ffn, Ffn)
    .Attrs({"quant_method: std::string", "activation: std::string", "used_in_ep_low_latency: bool"})
    .Outputs({"ffn_out"});
MOE_REFUSE_GRADIENT(moe_expert_ffn, Ffn);

MOE_REGISTER(moe_shared_expert, SharedExpert)
    .Attrs({"quant_method: std::string", "activation: std::string"})
    .Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_shared_expert, SharedExpert);

MOE_REGISTER(moe_expert_reduce, Reduce)
    .Attrs({"norm_topk_prob: bool", "routed_scaling_factor: float"})
    .Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_expert_reduce, Reduce);

MOE_REGISTER(moe_experts, Experts)
    .Attrs({"quant_method: std::string", "activation: std::string"})
    .Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_experts, Experts);

MOE_REGISTER(moe_align_block_size, AlignBlockSize)
    .Attrs({"num_experts: int64_t", "block_size: int64_t"})
    .Outputs({"sorted_ids", "expert_ids", "num_tokens_post_pad"});

PD_BUILD_STATIC_OP(moe_router_logits)
    .Inputs(input_names<RouterLogits>())
    .Outputs({"logits"})
    .SetKernelFn(RouterLogits::kernel)
    .SetInferShapeFn(RouterLogits::shapes)
    .SetInferDtypeFn(RouterLogits::dtypes);
MOE_REFUSE_GRADIENT(moe_router_logits, RouterLogits);
