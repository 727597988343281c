"""How evenly placements spread Granite's routing of a real text over simulated ranks.

A rank's load is the number of slots that its shard computes. Each figure is the busiest rank's load
over the mean, for the median layer and for the worst.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from fastdeploy_moe.config import LayerConfig
from fastdeploy_moe.distributed import Shard, balanced_placement
from fastdeploy_moe.distributed.tensors import Tensors
from fastdeploy_moe.distributed.work import Work

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.append(str(EXAMPLES))
from granite import MODEL, Granite  # noqa: E402

TENSORS = Tensors(paddle, paddle.to_tensor)
NO_WEIGHTS: Any = SimpleNamespace(batch_invariant=False)


def routing_of(model: Granite, text: str) -> list[Any]:
    """Each layer's topk_idx."""
    ids: list[Any] = []
    for layer in model.layers:
        layer.moe.register_forward_pre_hook(lambda moe, x: ids.append(moe.route(*x)[0].numpy()))
    with paddle.no_grad():
        model(paddle.to_tensor(model.tokenizer().encode(text).ids), paddle.zeros(model.cache_shape))
    return ids


def imbalance(config: LayerConfig, ranks: int, placement: Any, ids: Any) -> float:
    loads = []
    for rank in range(ranks):
        shard = Shard.of(config, rank, ranks, "expert", placement)
        own = Work(TENSORS, NO_WEIGHTS, shard, ranks).own_slots(paddle.to_tensor(ids))
        loads.append(np.isin(own.numpy(), shard.experts).sum())
    if sum(loads) != ids.size:
        raise AssertionError(f"the ranks compute {sum(loads)} of {ids.size} slots")
    return float(max(loads) / np.mean(loads))


def print_table(config: LayerConfig, routing: list[Any], ranks: int, spares: list[int]) -> None:
    def cell(spare_slots: int | None, counted: slice, served: slice) -> str:
        ratios = []
        for ids in routing:
            placement = None
            if spare_slots is not None:
                load = np.bincount(ids[counted].ravel(), minlength=config.num_experts).tolist()
                placement = balanced_placement(load, ranks, spare_slots)
            ratios.append(imbalance(config, ranks, placement, ids[served]))
        return f"{np.median(ratios):.3f}, {max(ratios):.3f}"

    half = len(routing[0]) // 2
    print(f"{len(routing)} layers, {len(routing[0])} tokens, {ranks} ranks")
    print("| placement | on the counted tokens | first half counted, second served |")
    print("|---|---|---|")
    for spare in (None, *spares):
        label = "default" if spare is None else f"{spare} spare slots"
        same, later = (
            cell(spare, slice(None), slice(None)),
            cell(spare, slice(half), slice(half, None)),
        )
        print(f"| {label} | {same} | {later} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=EXAMPLES / "text.txt")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--spare-slots", type=int, nargs="+", default=[0, 8, 16])
    options = parser.parse_args()
    model = Granite(options.model)
    routing = routing_of(model, options.text.read_text("utf-8"))
    print_table(model.layers[0].moe.config, routing, options.ranks, options.spare_slots)


if __name__ == "__main__":
    main()
