"""Times one converted model of transformers under each of its experts implementations."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from fastdeploy_moe.benchmark.tables import print_header, print_row
from fastdeploy_moe.benchmark.timing import Call, mean_seconds

OURS = "fastdeploy_moe"


class Comparison:
    """Prints a table. The implementations take turns on the same weights."""

    def __init__(
        self, model: Any, built_in: Sequence[str], turns: int, wait: Call = lambda: None
    ) -> None:
        self.model, self.built_in, self.turns, self.wait = model, built_in, turns, wait
        print_header("ms", "converted", *built_in, *(f"{name} ratio" for name in built_in))

    def row(self, label: str, call: Call, repeats: int = 1, without: str = "") -> None:
        times: dict[str, list[float]] = {n: [] for n in (OURS, *self.built_in) if n != without}
        for _ in range(self.turns):
            for name, seconds in times.items():
                self.model.set_experts_implementation(name)
                seconds.append(mean_seconds(call, repeats, self.wait))
        medians = {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}
        ratios = {name: median / medians[OURS] for name, median in medians.items()}
        cells = [table.get(name, "") for table in (medians, ratios) for name in self.built_in]
        print_row(label, medians[OURS], *cells)
