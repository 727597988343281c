"""What sets each of PaddleFormers' MoE blocks apart. Options are read anew for each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from ..._bindings import Tensor
from ...activations import Activation
from ..probe import find_activation


class Family:
    shared = ""  # the shared expert's name in the block

    def router(self, block: Any) -> tuple[Tensor, Tensor | None]:
        """Its weight [H,E] and its bias."""
        return block.gate.weight, None

    def routing(self, block: Any) -> dict[str, Any]:
        """The options of `moe_route`."""
        raise NotImplementedError

    def shared_gate(self, block: Any) -> Tensor | None:
        return None

    def activation(self, experts: Any) -> Activation:
        """Of one MLP, or of a `MoeExperts`."""
        if getattr(experts, "fuse_swiglu", False):  # which overrides act_fn
            return Activation("swiglu")

        def apply(hidden: Any) -> Any:
            gate, up = paddle.to_tensor(hidden, place=paddle.CPUPlace()).chunk(2, axis=-1)
            return (experts.act_fn(gate) * up).numpy()

        return find_activation(apply, 128, 64)

    def outputs(self, y: Tensor, logits: Callable[[], Tensor]) -> Any:
        """What the block returns. What its model throws away is left as None."""
        return y

    def check(self, block: Any) -> None:
        """Raises ValueError for what a trial on a few tokens would not bring out."""

    def own_output(self, block: Any, x: Tensor) -> Tensor:
        """PaddleFormers' result for x [1,T,H] on the CPU."""
        y = block.forward(x)
        return y[0] if isinstance(y, tuple) else y


class Qwen3(Family):
    def routing(self, block: Any) -> dict[str, Any]:
        return {"top_k": block.top_k, "renormalize": block.norm_topk_prob}

    def outputs(self, y: Tensor, logits: Callable[[], Tensor]) -> Any:
        return y, None


class Qwen2(Qwen3):
    shared = "shared_expert"

    def shared_gate(self, block: Any) -> Tensor | None:
        return block.shared_expert_gate.weight


class DeepseekV3(Family):
    shared = "shared_experts"

    def routing(self, block: Any) -> dict[str, Any]:
        gate = block.gate
        return {
            "top_k": gate.top_k,
            "scoring": "sigmoid",
            "correction_bias": gate.e_score_correction_bias,
            "n_group": gate.n_group,
            "topk_group": gate.topk_group,
            "renormalize": gate.norm_topk_prob,
            "routed_scaling_factor": gate.routed_scaling_factor,
        }


class Glm4(DeepseekV3):
    def router(self, block: Any) -> tuple[Tensor, Tensor | None]:
        return paddle.transpose(block.gate.weight, [1, 0]), None


class GptOss(Family):
    def router(self, block: Any) -> tuple[Tensor, Tensor | None]:
        return paddle.transpose(block.router.weight, [1, 0]), block.router.bias

    def routing(self, block: Any) -> dict[str, Any]:
        return {"top_k": block.router.top_k, "renormalize": True}

    def activation(self, experts: Any) -> Activation:
        # It is written out in the experts' forward, where only the trial reaches it.
        return Activation("swigluoai", alpha=experts.alpha, limit=experts.limit)

    def outputs(self, y: Tensor, logits: Callable[[], Tensor]) -> Any:
        return y, None

    def own_output(self, block: Any, x: Tensor) -> Tensor:
        # Given several tokens, PaddleFormers 1.2 mixes up their routing weights.
        return paddle.concat([block.forward(token)[0] for token in x.split(x.shape[1], 1)], 1)


class Ernie(Family):
    shared = "shared_experts"

    def routing(self, block: Any) -> dict[str, Any]:
        biased = block.use_correction_bias
        return {
            "top_k": block.k,
            "scoring": block.config.scoring_func,
            "correction_bias": block.moe_statics.e_score_correction_bias if biased else None,
            "renormalize": block.gate.norm_gate_logits,
        }

    def outputs(self, y: Tensor, logits: Callable[[], Tensor]) -> Any:
        return y, None, None, logits().flatten(0, -2)

    def check(self, block: Any) -> None:
        if type(block).forward.__qualname__ != "MOEAllGatherLayerV2.forward":
            raise ValueError("it overrides ERNIE's forward")
        if min(block.gate.cap[1:]) < len(block.experts):
            raise ValueError(
                f"with moe_capacity {block.gate.cap} it may drop tokens, which the ops never do: "
                f"raise that to the number of experts, {len(block.experts)}"
            )
        for key in ("moe_group_experts", "moe_use_token_type_bias", "moe_dropout_prob"):
            if block.config.get(key, False):
                raise ValueError(f"it uses {key}")

    def own_output(self, block: Any, x: Tensor) -> Tensor:
        # Its dispatch has GPU kernels only, so this joins its own router and experts.
        x = x[0]
        scores = block.gate.act(block.gate(x)[0])
        bias = block.moe_statics.e_score_correction_bias if block.use_correction_bias else 0
        ranks = scores + bias
        weights = scores * (ranks >= ranks.topk(block.k)[0][:, -1:]).astype(x.dtype)
        if block.gate.norm_gate_logits:
            weights /= weights.sum(-1, keepdim=True)
        y = sum(weights[:, e : e + 1] * expert(x) for e, expert in enumerate(block.experts))
        return y if block.shared_experts is None else y + block.shared_experts(x)


FAMILIES = {
    "DeepseekV3MoE": DeepseekV3(),
    "Ernie4_5_MoeSparseMoeBlock": Ernie(),
    "Glm4MoeMoE": Glm4(),
    "GptOssMLP": GptOss(),
    "Qwen2MoeSparseMoeBlock": Qwen2(),
    "Qwen3MoeSparseMoeBlock": Qwen3(),
}


def family_of(block: Any) -> Family:
    for ancestor in type(block).__mro__:
        if ancestor.__name__ in FAMILIES and ancestor.__module__.startswith("paddleformers."):
            return FAMILIES[ancestor.__name__]
    raise ValueError(
        f"it is none of PaddleFormers' {', '.join(FAMILIES)}. "
        "For Qwen and GLM, the classes named ...ForCausalLMDeprecated have those blocks"
    )
