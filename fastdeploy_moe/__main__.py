"""The command line: python -m fastdeploy_moe check | demo | bench."""

from __future__ import annotations

import argparse
import sys

from . import __version__
from .commands import bench, check
from .config import DTYPES


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is {text}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fastdeploy_moe")
    parser.add_argument("--version", action="version", version=__version__)
    summary = "build a layer, check it against the reference, export and reload it, and time it"
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--model", help="a folder or a Hugging Face id (default: random weights)")
    demo.add_argument("--layer", type=int, help="which decoder layer of --model (default: 0)")
    demo.add_argument("--tokens", type=_positive, default=64, help="default: %(default)s")
    demo.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    check.add_arguments(commands.add_parser("check", help=check.SUMMARY, description=check.SUMMARY))
    bench.add_arguments(commands.add_parser("bench", help=bench.SUMMARY, description=bench.SUMMARY))
    options = parser.parse_args()
    if getattr(options, "layer", None) is not None and options.model is None:
        commands.choices[options.command].error("--layer needs --model")
    try:
        if options.command == "check":
            return 0 if check.run_check(options) else 1
        if options.command == "bench":
            return 0 if bench.run_bench(options) else 1
        from .commands.demo import run_demo

        passed = run_demo(options.model, options.layer or 0, options.tokens, options.dtype)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
