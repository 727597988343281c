"""Checks the ops on Granite's weights and on its activations for a real text.

    check_granite.py                     every layer, through Paddle, against transformers
    check_granite.py --write-slice FILE  saves one layer's input and a quarter of its I
    check_granite.py --check-slice FILE  runs that on CUDA against the reference

The last needs only PyTorch, NumPy, ml_dtypes, safetensors and the DLPack module.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed
import fastdeploy_moe as moe
from fastdeploy_moe import reference
from fastdeploy_moe.checkpoints import Block
from fastdeploy_moe.distributed import Shard

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[1] / "examples/text.txt"
TRANSFORMERS_LIMIT, REFERENCE_LIMIT = 0.02, 0.01


def blocks_and_inputs(model_id: str) -> Iterator[tuple[Any, Any]]:
    """Each float32 MoE block, with what the text brings to it rounded to bfloat16."""
    import transformers

    model = transformers.AutoModel.from_pretrained(model_id, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    blocks, inputs = [layer.block_sparse_moe for layer in model.layers], []
    hooks = [block.register_forward_pre_hook(lambda _, x: inputs.append(x[0])) for block in blocks]
    model(**tokenizer(TEXT.read_text("utf-8"), return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    return zip(blocks, (x.bfloat16().float() for x in inputs), strict=True)


def report(label: str, errors: Any, limit: float) -> bool:
    passed = bool(errors.max() <= limit)
    print(
        f"{label}: worst of {len(errors)} tokens {errors.max():.3%}, "
        f"median {np.median(errors):.3%}{'' if passed else ' FAILED'}"
    )
    return passed


def check_layers(model_id: str) -> list[bool]:
    import paddle

    results = []
    for index, (block, x) in enumerate(blocks_and_inputs(model_id)):
        layer = moe.FusedMoE.from_pretrained(model_id, index)
        output = layer(paddle.to_tensor(x.numpy()).astype("bfloat16")).astype("float32")
        errors = reference.row_errors(output.numpy(), block(x).numpy())
        results.append(report(f"layer {index:2}", errors, TRANSFORMERS_LIMIT))
    return results


def write_slice(model_id: str, index: int, file: Path) -> None:
    block = Block(model_id, index)
    arrays = block.read("bfloat16", Shard.of(block.config, rank=0, ranks=4, mode="tensor"))
    x = list(blocks_and_inputs(model_id))[index][1][0].numpy()
    arrays["x"] = x.astype("bfloat16")
    arrays["logits"] = x @ arrays.pop("gate_weight")
    arrays["top_k"] = np.array([block.config.top_k])
    safetensors.numpy.save_file(arrays, file)
    print(f"wrote {file}: {len(x)} tokens, {file.stat().st_size / 1e6:.1f} MB")


def check_slice(file: Path, device: str) -> list[bool]:
    arrays = safetensors.numpy.load_file(file)
    top_k, results = int(arrays["top_k"][0]), []
    matrices = arrays["up_gate_proj_weight"], arrays["down_proj_weight"]

    def tensor(array: Any) -> Any:
        dtype = getattr(torch, array.dtype.name)
        return torch.from_numpy(array.astype(np.float32)).to(device, dtype)

    up_gate, down = map(tensor, matrices)
    for tokens in (1, 8, 64, len(arrays["x"])):  # short and long batches take different kernels
        rows, scores = arrays["x"][-tokens:], arrays["logits"][-tokens:]
        routing = reference.moe_route(scores, top_k, renormalize=True)
        expected = reference.moe_experts(rows, *routing, *matrices)

        x, logits = tensor(rows), tensor(scores)
        fused = moe.moe_experts(x, *moe.moe_route(logits, top_k, renormalize=True), up_gate, down)
        copies, sums, places, weights, ids, _ = moe.moe_expert_dispatch(
            x, logits, None, None, top_k
        )
        ffn_out = moe.moe_expert_ffn(copies, sums, up_gate, down)
        separate = moe.moe_expert_reduce(ffn_out, weights, places, ids, norm_topk_prob=True)
        for label, output in (("fused path", fused), ("three ops ", separate)):
            errors = reference.row_errors(output.float().cpu().numpy(), expected)
            results.append(report(f"{label} on {device}", errors, REFERENCE_LIMIT))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--write-slice", type=Path, metavar="FILE")
    action.add_argument("--check-slice", type=Path, metavar="FILE")
    parser.add_argument("--layer", type=int, default=12, help="for --write-slice")
    parser.add_argument("--device", default="cuda", help="for --check-slice")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.write_slice:
        write_slice(options.model, options.layer, options.write_slice)
        return 0
    if options.check_slice:
        return int(not all(check_slice(options.check_slice, options.device)))
    return int(not all(check_layers(options.model)))


if __name__ == "__main__":
    sys.exit(main())
