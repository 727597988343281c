"""Importing the package needs no framework, and its modules import each other in one direction."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastdeploy_moe

PACKAGE = Path(fastdeploy_moe.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(name):
    """Also those inside functions, which would hide a cycle rather than break it."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            source = ".".join(filter(None, (base, node.module)))
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source


def test_no_import_cycle():
    graph = {name: MODULES.keys() & set(imports_of(name)) for name in MODULES}
    assert "fastdeploy_moe.experts" in graph["fastdeploy_moe.ops"]
    graphlib.TopologicalSorter(graph).prepare()


def test_paddles_private_modules_are_named_in_one_file():
    private = re.compile(r"\bpaddle\.(_[^_]|base\b|framework\b|jit\.(sot|dy2static)\b)")
    users = [path.name for path in MODULES.values() if private.search(path.read_text("utf-8"))]
    assert users == ["paddle_private.py"]


PROGRAM = """
import contextlib, sys
{before}
import fastdeploy_moe
{after}
try:
    fastdeploy_moe.FusedMoE
except ImportError as error:
    print(error)
"""
NO_FRAMEWORK = "assert not {'paddle', 'torch', 'transformers'} & sys.modules.keys()"
IMPORT_PADDLE = "with contextlib.suppress(OSError): import paddle"


@pytest.mark.parametrize(
    ("paddle_source", "before", "after", "cause"),
    [
        ("", "sys.modules['paddle'] = None", "", "needs PaddlePaddle"),
        ("raise OSError('libcudnn is missing')", "", NO_FRAMEWORK, "libcudnn is missing"),
        ("raise OSError('libcudnn is missing')", "", IMPORT_PADDLE, "libcudnn is missing"),
        ("__version__ = '1.8.5'", "", IMPORT_PADDLE, "Rebuild"),
        ("__version__ = '1.8.5'", IMPORT_PADDLE, "", "Rebuild"),
    ],
    ids=["absent", "broken", "broken-imported", "old-imported-later", "old-imported-first"],
)
def test_only_the_layer_needs_a_working_paddle(paddle_source, before, after, cause, tmp_path):
    (tmp_path / "paddle.py").write_text(paddle_source)
    program = f"import sys; sys.path.insert(1, {str(PACKAGE.parent)!r})"
    program += PROGRAM.format(before=before, after=after)
    assert cause in subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True
    )
