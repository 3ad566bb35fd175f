"""pyproject.toml declares what the package imports, and nothing else."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[1]
PYPROJECT = (CHECKOUT / "pyproject.toml").read_text()
PROJECT = tomllib.loads(PYPROJECT)["project"]
LINES = [*PROJECT["dependencies"], *(line for extra in PROJECT["optional-dependencies"].values() for line in extra)]
DECLARED = {canonicalize_name(Requirement(line).name) for line in LINES}
SOURCES = [file.read_text() for file in CHECKOUT.glob("src/counterfoil/**/*.py") if "templates" not in file.parts]

NOT_DECLARED = {
    "fastmcp-slim",  # It holds the code of `fastmcp`.
    "langgraph-checkpoint-postgres",  # Whoever imports from that saver has it, and is told if not.
}
NOT_IMPORTED = {"fastmcp", "websockets"}


def imported_names():
    for node in (node for source in SOURCES for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def owners():
    """Return the distribution of each installed module. Several share `langgraph` and `opentelemetry`."""
    found = {}
    for distribution in metadata.distributions():
        name = canonicalize_name(distribution.name)
        for path in re.findall(r"^([\w/]+)\.(?:py,|[\w.-]*(?:so|pyd),)", distribution.read_text("RECORD") or "", re.M):
            found[path.removesuffix("/__init__").replace("/", ".")] = name
    return found


def owner_of(name):
    while name not in owners() and "." in name:
        name = name.rpartition(".")[0]
    return owners().get(name, name)


def test_what_is_imported_is_declared_and_the_reverse():
    foreign = (it for it in imported_names() if it.partition(".")[0] not in {*sys.stdlib_module_names, "counterfoil"})

    assert set(map(owner_of, foreign)) - NOT_DECLARED == DECLARED - NOT_IMPORTED


def test_a_cap_has_a_comment_that_names_its_reason():
    capped = [line for line in LINES if any(it.operator not in (">=", "!=") for it in Requirement(line).specifier)]

    assert [it for it in capped if not re.search(rf'"{re.escape(it)}".*# .*_internals\.py', PYPROJECT)] == []


def test_a_range_in_a_message_is_the_declared_one():
    quoted = {found for source in SOURCES for found in re.findall(r"""['"]([\w\[\]-]+>=\d[\d.,<]*)['"]""", source)}

    assert quoted
    assert quoted <= set(LINES)
