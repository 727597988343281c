"""Builds the native libraries with ninja, in parallel and incrementally.

    python setup_ops.py                  the Paddle ops, with CUDA if the installed Paddle has it
    python setup_ops.py --dlpack --cuda  the DLPack module, with CUDA
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ninja import BIN_DIR, ninja_syntax

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "custom_ops"

COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", f"-I{SOURCES}"]
CXX_FLAGS = [*COMMON_FLAGS, "-fPIC", "-fvisibility=hidden", "-fopenmp", "-Wall", "-Wextra"]

# custom_ops/cpu/isa/<name>.cc is built with these flags, and called only where they can run.
ISA_FLAGS = {
    "x86_64": {
        "plain": [],
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
        "avx512_bf16": ["-march=cooperlake", "-mtune=generic"],
    },
    "aarch64": {"plain": [], "neon": [], "neon_bf16": ["-march=armv8.2-a+bf16"]},
}

NVCC_FLAGS = [
    *COMMON_FLAGS,
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]
# The PTX lets the driver compile for GPUs newer than Hopper.
PORTABLE_TARGETS = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]


@dataclass(frozen=True)
class Binding:
    """A thin layer over the kernels, and the library that it becomes."""

    folder: str
    library: str
    compile_flags: list[str]
    link_flags: list[str]


def package_folder(name: str) -> Path:
    """Finds an installed package without the cost of importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise SystemExit(f"This build needs the Python package '{name}', which is not installed.")
    return Path(spec.submodule_search_locations[0])


def cuda_home() -> Path:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    if not (home / "bin/nvcc").exists():
        raise SystemExit(f"No bin/nvcc in {home}: set CUDA_HOME to a CUDA 12.3 or later toolkit.")
    return home


def system_includes(*folders: Path | str) -> list[str]:
    return [f"-isystem{folder}" for folder in folders]


def paddle_binding(cuda: bool) -> Binding:
    paddle = package_folder("paddle")
    flags = system_includes(paddle / "include", paddle / "include/third_party")
    flags += ["-DPADDLE_NO_PYTHON"]
    if cuda:
        flags += ["-DPADDLE_WITH_CUDA", *system_includes(cuda_home() / "include")]
    link = [f"-L{paddle / 'base'}", "-Wl,--no-as-needed", "-l:libpaddle.so", "-Wl,--as-needed"]
    return Binding("paddle", "libfastdeploy_moe.so", flags, link)


def dlpack_binding() -> Binding:
    flags = system_includes(
        sysconfig.get_path("include"),
        package_folder("pybind11") / "include",
        package_folder("torch") / "include/ATen",  # for its copy of dlpack.h
    )
    return Binding("dlpack", f"_dlpack_ops{sysconfig.get_config_var('EXT_SUFFIX')}", flags, [])


def command_line(words: Sequence[str | Path]) -> str:
    return str(ninja_syntax.escape(shlex.join(map(str, words))))


def compile_commands(binding: Binding, cuda: bool) -> dict[Path, list[str]]:
    cxx = [*shlex.split(os.environ.get("CXX", "g++")), *CXX_FLAGS]
    commands = {}
    if cuda:  # first, since these take longest
        cutlass = package_folder("cutlass_library") / "source/include"
        nvcc = [str(cuda_home() / "bin/nvcc"), *NVCC_FLAGS, f"-isystem={cutlass}"]
        for source in sorted(SOURCES.glob("cuda/**/*.cu")):
            hopper_only = source.is_relative_to(SOURCES / "cuda/hopper")
            commands[source] = nvcc + (HOPPER_TARGETS if hopper_only else PORTABLE_TARGETS)
    for name, flags in ISA_FLAGS[platform.machine()].items():
        commands[SOURCES / f"cpu/isa/{name}.cc"] = cxx + flags
    for source in sorted([*SOURCES.glob("core/*.cc"), *SOURCES.glob("cpu/*.cc")]):
        commands[source] = cxx
    for source in sorted(SOURCES.glob(f"{binding.folder}/*.cc")):
        commands[source] = cxx + binding.compile_flags + (["-DMOE_WITH_CUDA"] if cuda else [])
    return commands


def build(binding: Binding, cuda: bool, destination: Path, build_folder: Path) -> Path:
    """Builds one library and puts it in `destination`."""
    link = [*shlex.split(os.environ.get("CXX", "g++")), "-shared", "-fopenmp"]
    libraries = list(binding.link_flags)
    if cuda:
        # A private, static runtime cannot clash with the version that the framework loaded.
        libraries += [f"-L{cuda_home() / 'lib64'}", "-lcudart_static", "-ldl", "-lrt"]

    build_folder.mkdir(parents=True, exist_ok=True)
    with open(build_folder / "build.ninja", "w") as file:
        ninja = ninja_syntax.Writer(file, width=10**6)
        compile_rule = "$compiler -MD -MF $out.d -c $in -o $out"
        ninja.rule("compile", compile_rule, "Compiling $out", depfile="$out.d", deps="gcc")
        ninja.rule("link", f"{command_line(link)} $in {command_line(libraries)} -o $out", "Linking")
        objects = []
        for source, command in compile_commands(binding, cuda).items():
            objects.append(f"{source.relative_to(SOURCES)}.o")
            variables = {"compiler": command_line(command)}
            ninja.build(objects[-1], "compile", str(source), variables=variables)
        ninja.build(binding.library, "link", objects)
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    subprocess.run([Path(BIN_DIR, "ninja"), "-C", build_folder, "-j", jobs], check=True)

    # Replace the file, never overwrite it: a running process may have it mapped.
    library = destination / binding.library
    destination.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)
    shutil.copy(build_folder / binding.library, library)
    return library


def paddle_has_cuda() -> bool:
    import paddle

    return bool(paddle.is_compiled_with_cuda())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dlpack", action="store_true", help="build the DLPack module instead")
    parser.add_argument("--cuda", action="store_true", help="include the CUDA kernels")
    parser.add_argument("--destination", type=Path, default=ROOT / "fastdeploy_moe")
    parser.add_argument("--build-folder", type=Path, default=ROOT / "build/ops")
    options = parser.parse_args()
    cuda = options.cuda or (not options.dlpack and paddle_has_cuda())
    binding = dlpack_binding() if options.dlpack else paddle_binding(cuda)
    print("Built", build(binding, cuda, options.destination, options.build_folder))


if __name__ == "__main__":
    main()
