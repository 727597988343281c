"""Real Granite in transformers, converted, beside transformers' own experts."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import fastdeploy_moe

from ..converted import Comparison

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "A mixture of experts is a model that")
NEW_TOKENS = 32


def load(dtype: str) -> tuple[Any, list[Any]]:
    """The model, and for each prompt a call that generates its greedy tokens."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)
    model.requires_grad_(False).generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    generate = partial(model.generate, max_new_tokens=NEW_TOKENS, do_sample=False)
    return model, [partial(generate, **tokenizer(p, return_tensors="pt")) for p in PROMPTS]


def model_tokens(options: argparse.Namespace) -> None:
    """Whether Granite in transformers generates the same tokens in float32 once converted."""
    model, calls = load("float32")
    before = [call() for call in calls]
    fastdeploy_moe.convert(model)
    equal = sum(call().equal(tokens) for call, tokens in zip(calls, before, strict=True))
    print(f"All {NEW_TOKENS} tokens are equal for {equal} of {len(calls)} prompts.")
    if equal < len(calls):
        raise SystemExit(1)


def model(options: argparse.Namespace) -> None:
    """Granite in transformers, in bfloat16: generation, and a prefill of each --tokens."""
    import torch

    granite, calls = load("bfloat16")
    print(f"PyTorch uses {torch.get_num_threads()} threads.")
    # batched_mm, which copies an expert for each choice of each token, is far slower on a CPU.
    table = Comparison(fastdeploy_moe.convert(granite), ["grouped_mm", "eager"], 3)
    table.row(f"generate {NEW_TOKENS} tokens", calls[0])
    for tokens in options.tokens:
        prompt = torch.randint(granite.config.vocab_size, (1, tokens))
        prefill = partial(granite, prompt, logits_to_keep=1)
        table.row(f"prefill {tokens} tokens", prefill)
