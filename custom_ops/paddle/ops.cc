// Registers the ops with Paddle. Exported graphs store these names, so they must not change.
#include "adapter.h"
#include "no_gradient.h"

using namespace moe::ops;
using namespace moe::paddle_binding;

#define MOE_REGISTER(name, Op)           \
  PD_BUILD_STATIC_OP(name)               \
      .Inputs(input_names<Op>())         \
      .Attrs(option_declarations<Op>())  \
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
      .SetKernelFn(refuse_gradient)

// Eager calls bypass Paddle's entry, and reach refuse_gradient through this op, which does nothing.
PD_BUILD_STATIC_OP(link)
    .Inputs({"source"})
    .Outputs({"link"})
    .SetKernelFn([](paddle::CustomOpKernelContext* context) {
      const auto link = empty(context_for(paddle::CPUPlace()), {1}, paddle::DataType::FLOAT32);
      paddle::AssignTensorImpl(link, context->MutableOutputAt(0));
    });
PD_BUILD_STATIC_GRAD_OP(link)
    .Inputs({paddle::Grad("link")})
    .Outputs({paddle::Grad("source")})
    .SetKernelFn(refuse_gradient);

MOE_REGISTER(moe_route, Route).Outputs({"topk_idx", "topk_weight"});
MOE_REFUSE_GRADIENT(moe_route, Route);

MOE_REGISTER(moe_topk_select, TopkSelect).Outputs({"topk_ids", "topk_weights"});
MOE_REFUSE_GRADIENT(moe_topk_select, TopkSelect);

MOE_REGISTER(noaux_tc, NoauxTc).Outputs({"dense_values", "topk_values", "topk_indices"});
MOE_REFUSE_GRADIENT(noaux_tc, NoauxTc);

static std::vector<std::string> dispatch_outputs() {
  return {"permute_input", "tokens_expert_prefix_sum", "permute_indices_per_token", "topk_weight",
          "topk_idx",      "expert_idx_per_token"};
}

MOE_REGISTER(moe_expert_dispatch, Dispatch).Outputs(dispatch_outputs());
MOE_REFUSE_GRADIENT(moe_expert_dispatch, Dispatch);

MOE_REGISTER(moe_expert_ffn, Ffn).Outputs({"ffn_out"});
MOE_REFUSE_GRADIENT(moe_expert_ffn, Ffn);

MOE_REGISTER(moe_shared_expert, SharedExpert).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_shared_expert, SharedExpert);

MOE_REGISTER(moe_expert_reduce, Reduce).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_expert_reduce, Reduce);

MOE_REGISTER(moe_experts, Experts).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_experts, Experts);

MOE_REGISTER(moe_align_block_size, AlignBlockSize)
    .Outputs({"sorted_ids", "expert_ids", "num_tokens_post_pad"});

MOE_REGISTER(moe_router_logits, RouterLogits).Outputs({"logits"});
MOE_REFUSE_GRADIENT(moe_router_logits, RouterLogits);

MOE_REGISTER(moe_route_v2, RouteV2).Outputs({"topk_idx", "topk_weight"});
MOE_REFUSE_GRADIENT(moe_route_v2, RouteV2);

MOE_REGISTER(moe_block, Block).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_block, Block);

MOE_REGISTER(moe_expert_ffn_v2, FfnV2).Outputs({"ffn_out"});
MOE_REFUSE_GRADIENT(moe_expert_ffn_v2, FfnV2);

MOE_REGISTER(moe_shared_expert_v2, SharedExpertV2).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_shared_expert_v2, SharedExpertV2);

MOE_REGISTER(moe_experts_v2, ExpertsV2).Outputs({"output"});
MOE_REFUSE_GRADIENT(moe_experts_v2, ExpertsV2);

MOE_REGISTER(fused_expert_moe, FusedExpertMoe).Outputs({"output"});
MOE_REFUSE_GRADIENT(fused_expert_moe, FusedExpertMoe);

MOE_REGISTER(incubate_fused_moe, IncubateFusedMoe).Outputs({"topk_idx", "topk_weight", "output"});
MOE_REFUSE_GRADIENT(incubate_fused_moe, IncubateFusedMoe);

MOE_REGISTER(incubate_moe_dispatch, IncubateDispatch).Outputs(dispatch_outputs());
MOE_REFUSE_GRADIENT(incubate_moe_dispatch, IncubateDispatch);

MOE_REGISTER(incubate_moe_ffn, IncubateFfn).Outputs({"ffn_out"});
MOE_REFUSE_GRADIENT(incubate_moe_ffn, IncubateFfn);

MOE_REGISTER(incubate_moe_reduce, IncubateReduce).Outputs({"output"});
MOE_REFUSE_GRADIENT(incubate_moe_reduce, IncubateReduce);
