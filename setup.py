"""Has pip build the ops with setup_ops.py. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
import setup_ops


class BuildOps(build_ext):
    def run(self) -> None:
        # Python started in the checkout imports it, not the installed copy. So both get them.
        files = setup_ops.build_paddle_ops(
            setup_ops.paddle_has_cuda(), setup_ops.PACKAGE, setup_ops.BUILD_FOLDER
        )
        destination = Path(self.build_lib, "fastdeploy_moe")
        self.mkpath(str(destination))
        for file in files:
            self.copy_file(str(file), str(destination))


def build_requirements() -> list[str]:
    if not setup_ops.find_package("paddle"):
        return ["paddlepaddle>=3.0,<4"]
    return ["nvidia-cutlass==4.2.0.0"] if setup_ops.paddle_has_cuda() else []


setup(
    ext_modules=[Extension("fastdeploy_moe._paddle_ops", [])],  # makes it a platform wheel
    cmdclass={"build_ext": BuildOps},
    setup_requires=build_requirements(),
)
