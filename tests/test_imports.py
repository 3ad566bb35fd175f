"""What the package imports: no cycles, nothing heavy too early, and a library's private names in one module."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import counterfoil

ROOT = Path(counterfoil.__file__).parent
FRAMEWORKS = {"langgraph", "langgraph_sdk", "langchain", "langchain_core", "fastmcp", "mcp", "pydantic_ai"}
# Python documents these, underscore and all.
STANDARD = {"_asdict", "_replace", "_make", "_fields", "_exit", "_current_frames"}


def test_no_modules_import_each_other():
    """Imports inside a function or under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("counterfoil", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}

    graphlib.TopologicalSorter(imports).prepare()


DECLARE = "from counterfoil import effect\neffect(key='{order}', name='pay')(lambda order: None)"


@pytest.mark.parametrize(
    ("code", "unwanted"), [("from counterfoil import effect", {*FRAMEWORKS, "sqlalchemy"}), (DECLARE, FRAMEWORKS)]
)
def test_an_effect_loads_no_framework(code, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)

    assert unwanted.intersection(loaded.split()) == set()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(node):
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return name
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            return name


def foreign_names(node, ours):
    match node:
        case ast.Attribute(attr=name) if name not in ours:
            return filter(is_private, [name])
        case ast.Import(names):
            return (part for alias in names for part in alias.name.split(".") if is_private(part))
        case ast.ImportFrom(str(module), names) if not module.startswith("counterfoil"):
            return filter(is_private, [*module.split("."), *(alias.name for alias in names)])
        case ast.Constant(str(text)) if text.startswith("__pregel"):
            return [text]
    return []


def test_a_librarys_private_names_are_used_only_in_its_own_module():
    files = (file for file in ROOT.rglob("*.py") if not file.stem.endswith(("_internals", "client_taps")))
    nodes = [(file, node) for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    ours = {defined_in(node) for _, node in nodes} | STANDARD | {"_is_metered"}  # Our own mark on a client.

    found = [f"{file.name}:{node.lineno} {name}" for file, node in nodes for name in foreign_names(node, ours)]

    assert found == []
