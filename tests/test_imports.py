"""Imports follow the package order, and are is_relative within a top-level package."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each package may import those before it, except that only READS_DATA may import nnmod.data.
ORDER = [
    "optim.runtime",
    "optim",
    "nnmod.trees",
    "nnmod.data",
    "nnmod.kernels",
    "nnmod.execution",
    "nnmod.core",
    "nnmod.autodiff",
    "nnmod.layers",
    "nnmod.criterions",
    "nnmod.tools",
    "nnmod.formats",
    "nnmod.train",
    "nnmod.caffe",
    "nnmod.cli",
    "nnmod",
]
READS_DATA = ORDER[ORDER.index("nnmod.formats") :]


def find_package(name):
    return max((part for part in ORDER if f"{name}.".startswith(f"{part}.")), key=len, default=None)


def iter_imports(path):
    """Each name that a file imports, even inside a function, and whether it is relative."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{source}.{alias.name}", node.level > 0) for alias in node.names)


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def list_source_files(part):
    paths = (ROOT / part.partition(".")[0]).rglob("*.py")
    return [path for path in paths if find_package(get_module_name(path)) == part]


def test_order_lists_every_package():
    assert {f"nnmod.{path.parent.name}" for path in ROOT.glob("nnmod/*/__init__.py")} <= {*ORDER}


@pytest.mark.parametrize("part", ORDER)
def test_imports_follow_package_order(part):
    allowed = {None, *ORDER[: ORDER.index(part) + 1]}
    if part not in READS_DATA:
        allowed -= {"nnmod.data"} - {part}
    assert list_source_files(part)
    for path in list_source_files(part):
        for name, is_relative in iter_imports(path):
            assert find_package(name) in allowed, f"{path} imports {name}"
            is_same_root = name.partition(".")[0] == part.partition(".")[0]
            assert is_relative == is_same_root, f"{path} should import {name} by a is_relative path"
