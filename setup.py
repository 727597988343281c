"""Has pip build the ops with setup_ops.py. Everything else is in pyproject.toml."""

import os
import re
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
import setup_ops

CUTLASS = "nvidia-cutlass==4.2.0.0"


def requested_extras() -> set[str]:
    """Installers do not tell a build its extras, so they come from the command line."""
    words = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").split("\0")
    this_project = re.compile(r"(?i)(?:\.+|[^@]*/[^@]*|fastdeploy.moe ?)\[(.*?)\]")
    lists = [match[1] for word in words if (match := this_project.match(word))]
    return set(re.findall(r"[\w-]+", ",".join(lists)))


def choose_bindings() -> tuple[bool, bool]:
    """Whether to build for Paddle, and for PyTorch."""
    extras = requested_extras()
    for_paddle = bool(extras & {"cpu", "gpu"})
    if "torch" in extras:
        # An earlier install may have served the Paddle that is there.
        return for_paddle or setup_ops.find_package("paddle") is not None, True
    return True, not for_paddle and setup_ops.has_supported_torch()


FOR_PADDLE, FOR_TORCH = choose_bindings()


class BuildOps(build_ext):
    def run(self) -> None:
        # Python started in the checkout imports it, not the installed copy. So both get them.
        folders, files = (setup_ops.PACKAGE, setup_ops.BUILD_FOLDER), []
        if FOR_PADDLE:
            files += setup_ops.build_paddle_ops(setup_ops.paddle_has_cuda(), *folders)
        if FOR_TORCH:
            cuda = setup_ops.torch_has_cuda() and setup_ops.has_nvcc()
            files += setup_ops.build(setup_ops.dlpack_binding(), cuda, *folders)
        destination = Path(self.build_lib, "fastdeploy_moe")
        self.mkpath(str(destination))
        for stale in destination.glob("*.so"):  # from an install with other extras
            stale.unlink()
        for file in files:
            self.copy_file(str(file), str(destination))


def build_requirements() -> list[str]:
    needed = set()
    if FOR_PADDLE and not setup_ops.find_package("paddle"):
        needed.add("paddlepaddle>=3.0,<4")
    elif FOR_PADDLE and setup_ops.paddle_has_cuda():
        needed.add(CUTLASS)
    if FOR_TORCH and not setup_ops.has_supported_torch():
        needed |= {"torch>=2.11", CUTLASS}
    elif FOR_TORCH and setup_ops.torch_has_cuda():
        needed.add(CUTLASS)
    return sorted(needed)


setup(
    ext_modules=[Extension("fastdeploy_moe._paddle_ops", [])],  # makes it a platform wheel
    cmdclass={"build_ext": BuildOps},
    setup_requires=build_requirements(),
)
