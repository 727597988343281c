"""Builds the native libraries with ninja, in parallel and incrementally.

python setup_ops.py                  the Paddle ops, with CUDA if the installed Paddle has it
python setup_ops.py --dlpack --cuda  the binding for PyTorch and CuPy, with CUDA
"""

from __future__ import annotations

import argparse
import importlib.machinery
import json
import os
import platform
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ninja import BIN_DIR, ninja_syntax

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "custom_ops"
PACKAGE = ROOT / "fastdeploy_moe"
BUILD_FOLDER = ROOT / "build/ops"

CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
CXX = shlex.split(os.environ.get("CXX", "g++"))
COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", f"-I{SOURCES}"]
CXX_FLAGS = [*COMMON_FLAGS, "-fPIC", "-fvisibility=hidden", "-fopenmp", "-Wall", "-Wextra"]
CXX_FLAGS += ["-Werror=switch"]  # a format that a switch forgets must not compile
# Rounding must not depend on which copy of an inlined loop the compiler chose to fuse.
CXX_FLAGS += ["-ffp-contract=off"]

# custom_ops/cpu/isa/<name>.cc is built with these flags, and called only where they can run.
ISA_FLAGS = {
    "x86_64": {
        "plain": [],
        "avx2": ["-mavx2", "-mfma", "-mf16c", "-mprfchw"],
        "avx512_bf16": [
            "-mprfchw",
            "-mavx512bw",
            "-mavx512dq",
            "-mavx512vl",
            "-mavx512bf16",
            "-mavx512vnni",
        ],
    },
    "aarch64": {"plain": [], "neon": [], "neon_bf16": ["-march=armv8.2-a+bf16"]},
}

NVCC_FLAGS = [
    *COMMON_FLAGS,
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Werror=switch",
    "-Xptxas=-warn-spills",
]
# For sm90 folders, and the rest. By PTX version, the GPUs that get machine code if nvcc knows them.
HOPPER_TARGETS = {"90a": ["90a"]}
PORTABLE_TARGETS = {"80": ["80", "89"], "90": ["90", "100", "120"]}
NEWEST_PTX = "90"  # which the driver compiles for any later GPU


@dataclass(frozen=True)
class Binding:
    """A thin layer over the kernels, and the library that it becomes."""

    folder: str
    library: str
    compile_flags: list[str]
    link_flags: list[str]
    companion: Binding | None = None  # a second library, which holds no kernels


def find_package(name: str) -> Path | None:
    """Finds an installed package without the cost of importing it.

    pip hides the user's packages from a build, but the ops must match the user's own Paddle.
    """
    folders = [*sys.path, *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    return Path(spec.origin).parent if spec and spec.origin else None


def package_folder(name: str) -> Path:
    if folder := find_package(name):
        return folder
    raise SystemExit(f"This build needs the Python package '{name}', which is not installed.")


def paddle_release() -> dict[str, str]:
    version = runpy.run_path(str(package_folder("paddle") / "version/__init__.py"))
    if version["major"] in ("1", "2"):
        raise SystemExit(f"This build needs Paddle 3, but {version['full_version']} is installed.")
    return {key: version[key] for key in ("full_version", "cuda_version", "commit")}


def paddle_has_cuda() -> bool:
    return paddle_release()["cuda_version"] != "False"


def torch_release() -> dict[str, str | None]:
    return runpy.run_path(str(package_folder("torch") / "version.py"))


def has_supported_torch() -> bool:
    version = find_package("torch") and torch_release()["__version__"]
    return bool(version and [*map(int, version.split(".")[:2])] >= [2, 11])


def torch_has_cuda() -> bool:
    return torch_release()["cuda"] is not None


def has_nvcc() -> bool:
    return (CUDA_HOME / "bin/nvcc").exists()


def cuda_home() -> Path:
    if not has_nvcc():
        raise SystemExit(f"No bin/nvcc in {CUDA_HOME}: set CUDA_HOME to a toolkit, 12.6 or later.")
    return CUDA_HOME


def system_includes(*folders: Path | str) -> list[str]:
    return [f"-isystem{folder}" for folder in folders]


def paddle_binding(cuda: bool) -> Binding:
    paddle = package_folder("paddle")
    headers = system_includes(paddle / "include", paddle / "include/third_party")
    flags = [*headers, "-DPADDLE_NO_PYTHON"]
    if cuda:
        toolkit = cuda_home() / "include"  # From CUDA 13, Thrust has a folder of its own.
        flags += ["-DPADDLE_WITH_CUDA", *system_includes(toolkit, toolkit / "cccl")]
    # Python and C++ predictors both load these two, so the one library serves either.
    link = [f"-L{paddle / 'libs'}", "-Wl,--no-as-needed", "-lphi", "-lcommon", "-Wl,--as-needed"]
    if (paddle / "libs/libiomp5.so").exists():
        link += ["-liomp5"]  # Paddle's own OpenMP runtime: a second would fight it for the cores
    python = Binding(
        "paddle/python",
        f"_paddle_ops{sysconfig.get_config_var('EXT_SUFFIX')}",
        headers + system_includes(sysconfig.get_path("include")),
        [*link, f"-L{paddle / 'base'}", "-l:libpaddle.so"],
    )
    return Binding("paddle", "libfastdeploy_moe.so", flags, link, python)


def dlpack_binding() -> Binding:
    torch = package_folder("torch")
    if not has_supported_torch():
        raise SystemExit(f"This build needs PyTorch 2.11 or later, but {torch} is older.")
    # PyTorch's headers include dlpack.h, and the pybind11 that PyTorch itself was built with.
    flags = system_includes(sysconfig.get_path("include"), torch / "include")
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    link = [f"-L{torch / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    companion = Binding("dlpack/torch", f"_torch_ops{suffix}", [*flags, "-std=c++20"], link)
    return Binding("dlpack", f"_dlpack_ops{suffix}", flags, [], companion)


def command_line(words: Sequence[str | Path]) -> str:
    return str(ninja_syntax.escape(shlex.join(map(str, words))))


@dataclass(frozen=True)
class Compilation:
    source: Path
    command: list[str]
    variant: str = ""  # tells apart the objects of one source


def gencode_flags(targets: dict[str, list[str]], wanted: Collection[str]) -> list[str]:
    flags = []
    for ptx, gpus in targets.items():
        codes = [f"sm_{gpu}" for gpu in gpus if gpu in wanted or targets is HOPPER_TARGETS]
        if codes := codes + [f"compute_{ptx}"] * (ptx == NEWEST_PTX):
            flags.append(f"-gencode=arch=compute_{ptx},code=[{','.join(codes)}]")
    return flags


def cuda_compilations() -> list[Compilation]:
    """FASTDEPLOY_MOE_CUDA_ARCHS, such as "80 90", builds for fewer GPUs and so sooner."""
    compiler = cuda_home() / "bin/nvcc"
    known = subprocess.check_output([compiler, "--list-gpu-code"], text=True)
    wanted = re.findall(r"\d+", os.environ.get("FASTDEPLOY_MOE_CUDA_ARCHS") or known)
    cutlass = package_folder("cutlass_library") / "source/include"
    nvcc = [str(compiler), *NVCC_FLAGS, f"-isystem={cutlass}"]
    switch = (SOURCES / "cuda/ffn/formats/decoders.cuh").read_text()
    decoders = re.findall(r"body\((\w+)<T>", switch)

    instances, others = [], []
    for source in sorted(SOURCES.glob("cuda/**/*.cu"), reverse=True):
        hopper_only = "sm90" in source.relative_to(SOURCES).parts
        command = nvcc + gencode_flags(HOPPER_TARGETS if hopper_only else PORTABLE_TARGETS, wanted)
        if source.name == "instances.cu":
            instances += [
                Compilation(source, [*command, f"-DMOE_DECODER={name}"], f".{name}")
                for name in decoders
            ]
        else:
            others.append(Compilation(source, command))
    return instances + others  # the longest first


def compilations(binding: Binding, cuda: bool) -> list[Compilation]:
    cxx = [*CXX, *CXX_FLAGS]
    binding_command = cxx + binding.compile_flags + (["-DMOE_WITH_CUDA"] if cuda else [])
    return [
        *(
            Compilation(SOURCES / f"cpu/isa/{name}.cc", cxx + flags)
            for name, flags in ISA_FLAGS[platform.machine()].items()
        ),
        *(cuda_compilations() if cuda else []),
        *folder_compilations(binding.folder, binding_command),
        *folder_compilations("core", cxx),
        *folder_compilations("cpu", cxx),
    ]


def folder_compilations(folder: str, command: list[str]) -> list[Compilation]:
    return [Compilation(source, command) for source in sorted(SOURCES.glob(f"{folder}/*.cc"))]


def write_library(
    ninja: ninja_syntax.Writer, name: str, steps: list[Compilation], link_flags: list[str]
) -> None:
    objects = []
    for step in steps:
        objects.append(f"{step.source.relative_to(SOURCES)}{step.variant}.o")
        variables = {"compiler": command_line(step.command)}
        ninja.build(objects[-1], "compile", str(step.source), variables=variables)
    ninja.build(name, "link", objects, variables={"libraries": command_line(link_flags)})


def build(binding: Binding, cuda: bool, destination: Path, build_folder: Path) -> list[Path]:
    """Builds the binding's libraries and puts them in `destination`."""
    link = [*CXX, "-shared", "-fopenmp"]
    libraries = list(binding.link_flags)
    if cuda:
        # A private, static runtime cannot clash with the version that the framework loaded.
        libraries += [f"-L{cuda_home() / folder}" for folder in ("lib64", "lib")]
        libraries += ["-lcudart_static", "-ldl", "-lrt"]

    build_folder.mkdir(parents=True, exist_ok=True)
    with open(build_folder / "build.ninja", "w") as file:
        ninja = ninja_syntax.Writer(file, width=10**6)
        compile_rule = "$compiler -MD -MF $out.d -c $in -o $out"
        ninja.rule("compile", compile_rule, "Compiling $out", depfile="$out.d", deps="gcc")
        ninja.rule("link", f"{command_line(link)} $in $libraries -o $out", "Linking $out")
        write_library(ninja, binding.library, compilations(binding, cuda), libraries)
        names = [binding.library]
        if companion := binding.companion:
            command = [*CXX, *CXX_FLAGS, *companion.compile_flags]
            steps = folder_compilations(companion.folder, command)
            write_library(ninja, companion.library, steps, companion.link_flags)
            names.append(companion.library)
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    subprocess.run([Path(BIN_DIR, "ninja"), "-C", build_folder, "-j", jobs], check=True)

    destination.mkdir(parents=True, exist_ok=True)
    for name in names:
        # Replace the file, never overwrite it: a running process may have it mapped.
        (destination / name).unlink(missing_ok=True)
        shutil.copy(build_folder / name, destination / name)
    return [destination / name for name in names]


def build_paddle_ops(cuda: bool, destination: Path, build_folder: Path) -> list[Path]:
    """Also records which Paddle the ops fit, since loading them into another could crash it."""
    release = json.dumps(paddle_release())
    libraries = build(paddle_binding(cuda), cuda, destination, build_folder)
    record = destination / "built_for.json"
    record.write_text(release)
    return [*libraries, record]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dlpack", action="store_true", help="build for PyTorch and CuPy instead")
    parser.add_argument("--cuda", action="store_true", help="include the CUDA kernels")
    parser.add_argument("--destination", type=Path, default=PACKAGE)
    parser.add_argument("--build-folder", type=Path, default=BUILD_FOLDER)
    options = parser.parse_args()
    folders = options.destination, options.build_folder
    if options.dlpack:
        files = build(dlpack_binding(), options.cuda, *folders)
    else:
        files = build_paddle_ops(options.cuda or paddle_has_cuda(), *folders)
    print("Built", *files)


if __name__ == "__main__":
    main()
