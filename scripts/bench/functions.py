"""A call of each public function, on Paddle or PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import fastdeploy_moe as moe
from fastdeploy_moe import incubate
from fastdeploy_moe.ops import router_logits

# A function of tensors only, and those tensors.
Call = tuple[Callable[..., Any], list[Any]]


def every_function(x: Any, gate: Any, w1: Any, w2: Any, k: int) -> dict[str, Call]:
    experts, logits = len(w1), router_logits(x, gate)
    rows, sums, places, weights, ids, _ = moe.moe_expert_dispatch(x, logits, None, None, k)
    options: Any = (None, None, None, None, "none", k, True, False)
    return {
        "router_logits": (router_logits, [x, gate]),
        "moe_route": (lambda a: moe.moe_route(a, k), [logits]),
        "moe_topk_select": (lambda a: moe.moe_topk_select(a, None, k, True, False), [logits]),
        "noaux_tc": (lambda a: moe.noaux_tc(a, a, 1, 1, k, True, 1.0), [logits]),
        "moe_align_block_size": (lambda a: moe.moe_align_block_size(a, experts, 16), [ids]),
        "moe_expert_dispatch": (
            lambda *a: moe.moe_expert_dispatch(a[0], a[1], None, None, k),
            [x, logits],
        ),
        "moe_expert_ffn": (moe.moe_expert_ffn, [rows, sums, w1, w2]),
        "moe_expert_reduce": (moe.moe_expert_reduce, [rows, weights, places, ids]),
        "moe_experts": (moe.moe_experts, [x, ids, weights, w1, w2]),
        "moe_shared_expert": (moe.moe_shared_expert, [x, w1[:1].clone(), w2[:1].clone()]),
        "moe_block": (
            lambda *a: moe.moe_block(a[0], a[1], moe.ExpertWeights(a[2], a[3]), top_k=k),
            [x, gate, w1, w2],
        ),
        "fused_expert_moe": (lambda *a: moe.fused_expert_moe(*a, *options), [x, gate, w1, w2]),
        "incubate.fused_moe": (partial(incubate.fused_moe, moe_topk=k), [x, logits, w1, w2]),
        "incubate.moe_dispatch": (partial(incubate.moe_dispatch, moe_topk=k), [x, logits]),
        "incubate.moe_ffn": (incubate.moe_ffn, [rows, sums, w1, w2]),
        "incubate.moe_reduce": (incubate.moe_reduce, [rows, weights, places, ids]),
    }
