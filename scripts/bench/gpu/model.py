"""A model of Qwen3's design in transformers, converted, and what an eager call costs the host."""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from typing import Any

import torch

import fastdeploy_moe as moe
from fastdeploy_moe.benchmark.tables import print_header, print_row, shown
from fastdeploy_moe.benchmark.timing import Call, mean_seconds
from fastdeploy_moe.reference import row_errors

from ..converted import OURS, Comparison
from ..functions import every_function
from ..shapes import parse_shape

LAYERS, CONTEXT, DECODED_BATCHES = 4, 128, (1, 32)
HOST_SHAPE = "1160,392,24,5"
HOST_CALLS = 50  # few enough that no launch waits for room in the queue


def random_model(shape: str) -> Any:
    import transformers

    problem = parse_shape(shape)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=LAYERS,
        hidden_size=problem.hidden,
        moe_intermediate_size=problem.width,
        num_experts=problem.experts,
        num_experts_per_tok=problem.top_k,
        norm_topk_prob=True,
        head_dim=128,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings, attention makes all tokens alike, and they choose the same experts.
    model.eval().requires_grad_(False).get_input_embeddings().weight.normal_()
    return model


def check_agreement(model: Any) -> None:
    """On one block, since a whole model's logits also follow near-ties in its routers."""
    block, outputs = model.model.layers[0].mlp, []
    x = torch.randn(1, 300, model.config.hidden_size, dtype=model.dtype, device=model.device)
    for name in (OURS, "grouped_mm"):
        model.set_experts_implementation(name)
        outputs.append(block(x).float().cpu().numpy())
    if (error := row_errors(*outputs).max()) > 0.02:
        raise SystemExit(f"The converted block is {error:.1%} off grouped_mm's.")


def time_model(model: Any, prefills: list[int]) -> None:
    """Calls the model itself, since generate() may swap grouped_mm for batched_mm."""
    table = Comparison(model, ["grouped_mm", "batched_mm"], 5, torch.cuda.synchronize)
    random_tokens = partial(torch.randint, model.config.vocab_size, device=model.device)
    for tokens in prefills:
        prefill = partial(model, random_tokens((1, tokens)), logits_to_keep=1)
        # batched_mm would copy an expert for each choice of each token.
        table.row(f"prefill {tokens} tokens", prefill, 3, without="batched_mm")

    def step(tokens: Any, cache: Any) -> None:
        model(tokens, past_key_values=cache)
        cache.crop(-1)  # attention may plan anew for each length

    for batch in DECODED_BATCHES:
        model.set_experts_implementation(OURS)
        cache = model(random_tokens((batch, CONTEXT)), logits_to_keep=1).past_key_values
        table.row(f"decode, batch {batch}", partial(step, random_tokens((batch, 1)), cache), 10)


def host_microseconds(call: Call) -> float:
    """Until the call returns, which is before the GPU has done the work."""
    times = []
    for _ in range(41):
        torch.cuda.synchronize()
        times.append(mean_seconds(call, HOST_CALLS))
    return statistics.median(times) * 1e6


def host(options: argparse.Namespace) -> None:
    """The host's time for an eager call from PyTorch on one token."""
    p = parse_shape(HOST_SHAPE)
    shapes: list[tuple[int, ...]] = [(1, p.hidden), (p.hidden, p.experts)]
    shapes += [(p.experts, p.hidden, 2 * p.width), (p.experts, p.width, p.hidden)]
    x, gate, up_gate, down = (torch.randn(s, device="cuda").bfloat16() / 32 for s in shapes)
    functions = every_function(x, gate.float(), up_gate, down, p.top_k)
    experts = moe.ExpertWeights(up_gate, down)
    functions["moe_block"] = partial(moe.moe_block, top_k=p.top_k), [x, gate, experts]
    functions["torch.add"] = torch.add, [x, x]
    print_header(f"{HOST_SHAPE}, T = 1", "host time")
    for label, (function, inputs) in functions.items():
        print_row(f"`{label}`", *shown(host_microseconds(partial(function, *inputs))))


def model(options: argparse.Namespace) -> None:
    """The host table, then a converted model of transformers: prefills and decoding."""
    host(options)
    for shape in options.shapes:
        torch.manual_seed(0)
        with torch.device("cuda"):
            converted = moe.convert(random_model(shape))
        check_agreement(converted)
        time_model(converted, options.tokens)
