"""Checks and times the ops and the layer, beside the hardware's floor and the installed peers.

python scripts/benchmark.py cpu --help
python scripts/benchmark.py gpu --help
"""

import importlib
import sys
from pathlib import Path


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in ("cpu", "gpu"):
        raise SystemExit(__doc__)
    # Last on the path, so that an installed package wins over an unbuilt checkout.
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    importlib.import_module(f"bench.{sys.argv[1]}.main").main(sys.argv[2:])


if __name__ == "__main__":
    main()
