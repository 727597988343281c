"""Draws the layer's times as multiples of the floor, a panel for each shape."""

from collections.abc import Mapping
from pathlib import Path

Times = Mapping[tuple[str, int], Mapping[str, float]]

COLOURS = {"ours": "#c62828", "grouped_mm": "#1565c0", "DeepGEMM": "#2e7d32"}


def draw(times: Times, path: Path) -> None:
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(shape for shape, _ in times))
    columns = min(3, len(shapes))
    rows = -(-len(shapes) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
    for shape, panel in zip(shapes, panels, strict=False):
        cells = {tokens: cell for (name, tokens), cell in times.items() if name == shape}
        for name, colour in COLOURS.items():
            line = {t: cell[name] / cell["floor"] for t, cell in cells.items() if name in cell}
            panel.plot(list(line), list(line.values()), "o-", color=colour, label=name)
        panel.axhline(1, color="grey", linestyle="--", label="floor")
        panel.set(title=shape, xscale="log", xlabel="tokens")
        panel.set_xticks(list(cells), list(map(str, cells)), fontsize=8)
        panel.minorticks_off()
    figure.axes[-1].legend()
    figure.supylabel("time ÷ floor (lower is better)")
    figure.savefig(path, dpi=90)
