"""The command line that both devices' benchmarks share."""

import argparse
from collections.abc import Callable, Mapping, Sequence

from .shapes import FORMATS

# By name: the function that prints a table, and its default shapes and token counts.
Tables = Mapping[str, tuple[Callable[[argparse.Namespace], None], Sequence[str], Sequence[int]]]


def make_parser(device: str, description: str | None, tables: Tables) -> argparse.ArgumentParser:
    """The first table is the default."""
    parser = argparse.ArgumentParser(
        prog=f"benchmark.py {device}",
        description=description,
        epilog="\n".join(f"{name:10} {table.__doc__}" for name, (table, _, _) in tables.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("table", nargs="?", default=next(iter(tables)), choices=tables)
    parser.add_argument("--shapes", nargs="+", help="names from bench/shapes.py, or H,I,E,k")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--skew", type=float, default=0.0, help="deviation of experts' mean logits")
    parser.add_argument(
        "--layout", choices=["kn", "nk"], default="kn", help="of our unquantised weights"
    )
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, help="for the tables that time quantised weights"
    )
    return parser


def run_table(tables: Tables, options: argparse.Namespace) -> None:
    table, shapes, tokens = tables[options.table]
    options.shapes, options.tokens = options.shapes or shapes, options.tokens or tokens
    table(options)
