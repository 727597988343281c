"""Granite MoE in plain Paddle, with FusedMoE as its MoE blocks.

    python examples/granite.py "The capital of France is"
    python examples/granite.py --perplexity examples/text.txt --quantize weight_only_int8

Only the experts use --dtype. The rest is float32, since Paddle's CPU build has no 16-bit matmul.
"""

from __future__ import annotations

import argparse
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from tokenizers import Tokenizer

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.checkpoints import Checkpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Tensor = Any
Cache = list[Tensor]  # one layer's keys and values so far, or nothing


def read(checkpoint: Checkpoint, *names: str) -> Tensor:
    """The named weights in float32, one below the other."""
    parts = [checkpoint.tensor(f"model.{name}.weight").astype(np.float32) for name in names]
    return paddle.to_tensor(np.concatenate(parts))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


class DecoderLayer:
    def __init__(self, checkpoint: Checkpoint, index: int, moe: FusedMoE, dtype: str) -> None:
        self.config = checkpoint.config
        self.moe, self.moe_dtype = moe, dtype
        name = f"layers.{index}"
        self.attention_norm = read(checkpoint, f"{name}.input_layernorm")
        self.moe_norm = read(checkpoint, f"{name}.post_attention_layernorm")
        self.qkv = read(checkpoint, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.out = read(checkpoint, f"{name}.self_attn.o_proj")

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        heads, groups = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        tokens, size = cos.shape
        qkv = paddle.matmul(x, self.qkv, transpose_y=True).reshape([tokens, -1, size])
        qk, v = qkv.transpose([1, 0, 2]).split([heads + groups, groups])
        q, k = (qk * cos + qk.roll(size // 2, -1) * sin).split([heads, groups])
        if cache:
            k, v = paddle.concat([cache[0], k], 1), paddle.concat([cache[1], v], 1)
        cache[:] = k, v
        # The query heads that share a key head become more rows of one product.
        scores = paddle.matmul(q.reshape([groups, -1, size]), k, transpose_y=True)
        scores = scores.reshape([heads, tokens, -1]) * self.config["attention_multiplier"] + mask
        mixed = paddle.matmul(F.softmax(scores).reshape([groups, -1, k.shape[1]]), v)
        mixed = mixed.reshape([heads, tokens, size]).transpose([1, 0, 2]).reshape([tokens, -1])
        return paddle.matmul(mixed, self.out, transpose_y=True)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Cache) -> Tensor:
        epsilon, residual = self.config["rms_norm_eps"], self.config["residual_multiplier"]
        normed = rms_norm(x, self.attention_norm, epsilon)
        x = x + self.attend(normed, cos, sin, mask, cache) * residual
        normed = rms_norm(x, self.moe_norm, epsilon)
        return x + self.moe(normed.astype(self.moe_dtype)).astype("float32") * residual


class Granite:
    """The language model, for one sequence at a time."""

    def __init__(self, source: str = MODEL, dtype: str = "bfloat16") -> None:
        # Paddle gives its own matmul one thread unless told otherwise.
        paddle.base.core.set_num_threads(len(os.sched_getaffinity(0)))
        self.checkpoint = checkpoint = Checkpoint(source)
        self.config = config = checkpoint.config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (
            config["model_type"] != "granitemoe"
            or not config["tie_word_embeddings"]
            or config["attention_bias"]
            or rope.get("rope_type", rope.get("type", "default")) != "default"
        ):
            raise ValueError(f"{source} is not built like {MODEL}, which this example assumes")
        size = config["hidden_size"] // config["num_attention_heads"]
        theta = rope.get("rope_theta") or config["rope_theta"]
        self.frequencies = theta ** -(np.arange(0, size, 2) / size)
        self.embedding = read(checkpoint, "embed_tokens")
        self.norm = read(checkpoint, "norm")
        self.layers = [
            DecoderLayer(checkpoint, i, FusedMoE.from_pretrained(source, i, dtype=dtype), dtype)
            for i in range(config["num_hidden_layers"])
        ]

    def tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self.checkpoint.path("tokenizer.json")))

    def quantize(self, quant_method: str, group_size: int | None = None) -> None:
        for layer in self.layers:
            layer.moe = layer.moe.quantize(quant_method, group_size=group_size)

    @paddle.no_grad()
    def hidden_states(self, tokens: list[int], caches: list[Cache]) -> Tensor:
        start = caches[0][0].shape[1] if caches[0] else 0
        positions = np.arange(start, start + len(tokens))[:, None]
        angles = positions * self.frequencies
        cos, sin, mask = (
            paddle.to_tensor(array, "float32")
            for array in (
                np.hstack([np.cos(angles), np.cos(angles)]),
                np.hstack([-np.sin(angles), np.sin(angles)]),
                np.where(np.arange(start + len(tokens)) > positions, -np.inf, 0),
            )
        )
        x = F.embedding(paddle.to_tensor(tokens), self.embedding)
        x = x * self.config["embedding_multiplier"]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cos, sin, mask, cache)
        return rms_norm(x, self.norm, self.config["rms_norm_eps"])

    def logits(self, hidden: Tensor) -> Tensor:
        products = paddle.matmul(hidden, self.embedding, transpose_y=True)
        return products / self.config["logits_scaling"]

    def generate(self, tokens: list[int], count: int) -> Iterator[int]:
        """The `count` likeliest tokens, one after the other."""
        caches: list[Cache] = [[] for _ in self.layers]
        for _ in range(count):
            tokens = [int(self.logits(self.hidden_states(tokens, caches)[-1:]).argmax())]
            yield tokens[0]

    def perplexity(self, tokens: list[int]) -> float:
        logits = self.logits(self.hidden_states(tokens[:-1], [[] for _ in self.layers]))
        return math.exp(float(F.cross_entropy(logits, paddle.to_tensor(tokens[1:]))))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face id")
    parser.add_argument("--dtype", default="bfloat16", help="of the experts")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate at most")
    parser.add_argument("--quantize", metavar="METHOD", help="as in FusedMoE.quantize")
    parser.add_argument("--group-size", type=int, help="as in FusedMoE.quantize")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="score this text instead")
    options = parser.parse_args()

    text = options.perplexity.read_text("utf-8") if options.perplexity else options.prompt
    model = Granite(options.model, options.dtype)
    tokenizer = model.tokenizer()
    tokens = tokenizer.encode(text).ids
    if len(tokens) < (2 if options.perplexity else 1):
        parser.error(f"the text is too short: it has {len(tokens)} tokens")
    if options.quantize:
        model.quantize(options.quantize, options.group_size)
    if options.perplexity:
        print(f"perplexity {model.perplexity(tokens):.3f} over {len(tokens)} tokens")
        return

    start, generated = time.perf_counter(), []
    for token in model.generate(tokens, options.tokens):
        generated.append(token)
        if token == model.config["eos_token_id"]:
            break
    seconds = time.perf_counter() - start
    print(text + tokenizer.decode(generated))
    print(f"({len(generated)} tokens, {len(generated) / seconds:.1f} a second)")


if __name__ == "__main__":
    main()
