"""Compares examples/granite.py with transformers on the CPU: tokens and speed."""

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


if __name__ == "__main__":
    checks = {"tokens": compare_tokens, "speed": compare_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=checks)
    sys.exit(checks[parser.parse_args().what]() is False)
