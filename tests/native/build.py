"""Builds the native check with the product's own flags: build.py MACHINE FOLDER [FLAG...]

CXX names the compiler, which may be a cross-compiler for MACHINE.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent.parent))

from setup_ops import CXX, CXX_FLAGS, ISA_FLAGS, SOURCES  # noqa: E402


def build(machine: str, folder: Path, extra_flags: list[str]) -> None:
    compiler = [*CXX, *CXX_FLAGS, "-Werror", *extra_flags]
    sources = {SOURCES / f"cpu/isa/{name}.cc": flags for name, flags in ISA_FLAGS[machine].items()}
    shared = [*HERE.glob("*.cc"), *SOURCES.glob("core/*.cc"), *SOURCES.glob("cpu/*.cc")]
    sources |= {source: [] for source in shared}

    def compile_one(source: Path) -> Path:
        target = folder / f"{source.parent.name}_{source.stem}.o"
        subprocess.run([*compiler, *sources[source], "-c", source, "-o", target], check=True)
        return target

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([*compiler, *objects, "-o", folder / "check"], check=True)


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
