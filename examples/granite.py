"""Granite MoE in plain Paddle, with FusedMoE as its MoE blocks.

    python examples/granite.py "The capital of France is"
    python examples/granite.py --perplexity examples/text.txt --quantize weight_only_int8
    python examples/granite.py --quantize weight_only_int8 --save int8   # for --model int8
    python examples/granite.py --model int8 --export graph               # for serve_granite.py

Only the experts use --dtype. The rest is float32, since Paddle's CPU build has no 16-bit matmul.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
import safetensors.numpy
from paddle import nn
from paddle.static import InputSpec
from tokenizers import Tokenizer

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.checkpoints import Checkpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Tensor = Any
Config = dict[str, Any]


class Linear(nn.Layer):
    """Its weight lies as in the checkpoint."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([outputs, inputs], nn.initializer.Constant())

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


class RMSNorm(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = self.create_parameter([config["hidden_size"]])
        self.epsilon = config["rms_norm_eps"]

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.multiplier = config["hidden_size"], config["attention_multiplier"]
        self.heads, self.groups = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = hidden // self.heads
        self.q_proj, self.o_proj = (Linear(hidden, hidden) for _ in "qo")
        self.k_proj, self.v_proj = (Linear(hidden, self.groups * self.size) for _ in "kv")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Tensor) -> Any:
        size, tokens = self.size, x.shape[0]
        qk = paddle.concat([self.q_proj(x), self.k_proj(x)], 1)
        qk = qk.reshape([-1, self.heads + self.groups, size]).transpose([1, 0, 2])
        q, k = (qk * cos + qk.roll(size // 2, -1) * sin).split([self.heads, self.groups])
        v = self.v_proj(x).reshape([-1, self.groups, size]).transpose([1, 0, 2])
        cache = paddle.concat([cache, paddle.stack([k, v])], 2)
        k, v = cache.unbind()
        # The query heads that share a key head become more rows of one product.
        scores = paddle.matmul(q.reshape([self.groups, -1, size]), k, transpose_y=True)
        scores = scores.reshape([self.heads, tokens, -1]) * self.multiplier + mask
        mixed = paddle.matmul(F.softmax(scores).reshape([self.groups, -1, k.shape[1]]), v)
        mixed = mixed.reshape([self.heads, -1, size]).transpose([1, 0, 2])
        return self.o_proj(mixed.flatten(1)), cache


class DecoderLayer(nn.Layer):
    def __init__(self, config: Config, moe: FusedMoE, moe_dtype: str) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.moe = RMSNorm(config), moe
        self.moe_dtype, self.multiplier = moe_dtype, config["residual_multiplier"]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: Tensor) -> Any:
        attended, cache = self.self_attn(self.input_layernorm(x), cos, sin, mask, cache)
        x = x + attended * self.multiplier
        mixed = self.moe(self.post_attention_layernorm(x).astype(self.moe_dtype))
        return x + mixed.astype("float32") * self.multiplier, cache


class Granite(nn.Layer):
    """The language model, for one sequence at a time. `source` may be a folder from `save`."""

    def __init__(self, source: str = MODEL, dtype: str = "bfloat16") -> None:
        super().__init__()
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

        self.embed_tokens = Linear(config["hidden_size"], config["vocab_size"])
        self.layers, self.norm = nn.LayerList(), RMSNorm(config)
        for index in range(config["num_hidden_layers"]):
            saved = Path(source, f"moe.{index}")
            where = (saved, None) if saved.is_dir() else (source, index)
            moe = FusedMoE.from_pretrained(*where, dtype=dtype)
            self.layers.append(DecoderLayer(config, moe, dtype))
        for name, weight in self.dense_weights().items():
            weight.set_value(np.array(checkpoint.tensor(name), np.float32))

        size = self.layers[0].self_attn.size
        frequencies = (rope.get("rope_theta") or config["rope_theta"]) ** (-np.r_[:size:2] / size)
        signed = paddle.to_tensor(np.r_[-frequencies, frequencies], "float32")
        self.register_buffer("frequencies", signed, persistable=False)
        self.cache_shape = [len(self.layers), 2, config["num_key_value_heads"], 0, size]

    def forward(self, tokens: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The logits after each token, and the keys and values of all tokens so far."""
        past = cache.shape[3]
        positions = paddle.arange(past + tokens.shape[0]).astype("float32")
        new = positions[past:].unsqueeze(1)
        # Given both cos and sin of one tensor, a predictor with oneDNN gets them wrong.
        angles = new * self.frequencies
        cos, sin = paddle.cos(paddle.stack([angles, angles - math.pi / 2])).unbind()
        mask = (positions > new).astype("float32") * -1e30
        x = F.embedding(tokens, self.embed_tokens.weight) * self.config["embedding_multiplier"]
        caches = cache.unbind()
        for index, layer in enumerate(self.layers):
            x, caches[index] = layer(x, cos, sin, mask, caches[index])
        return self.embed_tokens(self.norm(x)) / self.config["logits_scaling"], paddle.stack(caches)

    def dense_weights(self) -> dict[str, Tensor]:
        """All but the MoE blocks', under the checkpoint's names."""
        return {name: w for name, w in self.named_parameters("model") if ".moe." not in name}

    def tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self.checkpoint.path("tokenizer.json")))

    def quantize(self, quant_method: str, group_size: int | None = None) -> None:
        for layer in self.layers:
            layer.moe = layer.moe.quantize(quant_method, group_size=group_size)

    def save(self, folder: Path) -> None:
        self._start_folder(folder)
        arrays = {name: weight.numpy() for name, weight in self.dense_weights().items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors")
        for index, layer in enumerate(self.layers):
            layer.moe.save_pretrained(folder / f"moe.{index}")

    def export(self, folder: Path) -> None:
        """One graph of `forward`, for any number of new and of past tokens."""
        self._start_folder(folder)
        cache = InputSpec([size or None for size in self.cache_shape], "float32", "cache")
        paddle.jit.save(
            self, str(folder / "granite"), [InputSpec([None], "int64", "tokens"), cache]
        )

    def _start_folder(self, folder: Path) -> None:
        if folder.exists() and any(folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty")
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("config.json", "tokenizer.json"):
            shutil.copyfile(self.checkpoint.path(name), folder / name)

    @paddle.no_grad()
    def generate(self, tokens: list[int], count: int) -> Iterator[int]:
        """The `count` likeliest tokens, one after the other."""
        cache = paddle.zeros(self.cache_shape)
        for _ in range(count):
            logits, cache = self(paddle.to_tensor(tokens), cache)
            tokens = [int(logits[-1].argmax())]
            yield tokens[0]

    @paddle.no_grad()
    def perplexity(self, tokens: list[int]) -> float:
        logits, _ = self(paddle.to_tensor(tokens[:-1]), paddle.zeros(self.cache_shape))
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
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the model there too")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="write its graph there too")
    options = parser.parse_args()

    text = options.perplexity.read_text("utf-8") if options.perplexity else options.prompt
    model = Granite(options.model, options.dtype)
    tokenizer = model.tokenizer()
    tokens = tokenizer.encode(text).ids
    if len(tokens) < (2 if options.perplexity else 1):
        parser.error(f"the text is too short: it has {len(tokens)} tokens")
    if options.quantize:
        model.quantize(options.quantize, options.group_size)
    if options.save:
        model.save(options.save)
    if options.export:
        model.export(options.export)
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
