"""Compares examples/granite.py with transformers on the CPU: tokens, speed and perplexity."""

from __future__ import annotations

import argparse
import runpy
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "A mixture of experts is a model that")
NEW_TOKENS = 32
FORMATS = (
    ("weight_only_int8", -1),
    ("weight_only_int8", 128),
    ("block_wise_fp8", -1),
    ("weight_only_int4", -1),
    ("weight_only_int4", 128),
    ("weight_only_int4", 64),
)

Generator = Callable[[list[int]], list[int]]


def load_example(dtype: str) -> Any:
    return runpy.run_path(str(EXAMPLES / "granite.py"))["Granite"](dtype=dtype)


def generators(dtype: str) -> tuple[Generator, Generator, list[list[int]]]:
    """Ours, transformers', and the prompts."""
    import torch  # before Paddle, which sets OMP_NUM_THREADS to 1 for whatever loads later
    import transformers

    ours = load_example(dtype)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        ours.checkpoint.source, dtype=getattr(torch, dtype)
    )
    theirs.generation_config.eos_token_id = None
    generate = partial(theirs.generate, max_new_tokens=NEW_TOKENS, do_sample=False)
    print(f"PyTorch uses {torch.get_num_threads()} threads")
    return (
        lambda prompt: list(ours.generate(prompt, NEW_TOKENS)),
        lambda prompt: generate(torch.tensor([prompt]))[0, len(prompt) :].tolist(),
        [ours.tokenizer().encode(prompt).ids for prompt in PROMPTS],
    )


def compare_tokens() -> bool:
    ours, theirs, prompts = generators("float32")
    equal = [ours(prompt) == theirs(prompt) for prompt in prompts]
    print(f"float32: all {NEW_TOKENS} tokens are equal for {sum(equal)} of {len(equal)} prompts")
    return all(equal)


def compare_speed() -> None:
    ours, theirs, prompts = generators("bfloat16")
    for prompt in prompts:
        rates = [
            NEW_TOKENS / min(timeit.repeat(partial(generate, prompt), number=1, repeat=2))
            for generate in (ours, theirs)
        ]
        ratio = rates[0] / rates[1]
        print(f"tokens a second: ours {rates[0]:.1f}, transformers {rates[1]:.1f} ({ratio:.2f}x)")


def compare_perplexity() -> None:
    model = load_example("bfloat16")
    tokens = model.tokenizer().encode((EXAMPLES / "text.txt").read_text("utf-8")).ids
    plain, base = [layer.moe for layer in model.layers], model.perplexity(tokens)
    print(f"bfloat16: {base:.3f} over {len(tokens)} tokens")
    for method, group_size in FORMATS:
        for layer, moe in zip(model.layers, plain, strict=True):
            layer.moe = moe
        model.quantize(method, group_size)
        value = model.perplexity(tokens)
        print(f"{method}, group_size {group_size}: {value:.3f} ({value / base - 1:+.2%})")


if __name__ == "__main__":
    checks = {"tokens": compare_tokens, "speed": compare_speed, "perplexity": compare_perplexity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=checks)
    sys.exit(checks[parser.parse_args().what]() is False)
