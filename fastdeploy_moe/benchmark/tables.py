"""Prints Markdown tables a row at a time, as the timings come in."""

import statistics
from collections.abc import Iterable, Sequence


def shown(*times: float | None) -> list[str]:
    return ["" if t is None else f"{t:.1f}" if t < 1000 else f"{t:.0f}" for t in times]


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def print_table(names: Sequence[str], rows: Iterable[tuple[list[object], list[float]]]) -> None:
    """Each row is its labels and its ratios. The ratios' geometric means follow."""
    print_header("shape", "T", *names)
    all_ratios = []
    for labels, ratios in rows:
        print_row(*labels, *ratios)
        all_ratios.append(ratios)
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    print_row("geometric mean", *[""] * (len(labels) - 1), *means)
