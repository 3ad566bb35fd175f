"""Reads a project's Python files, without running them, for uses of LangGraph's server that differ here."""

import ast
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from counterfoil.cli.commands.doctor.report import Finding, some
from counterfoil.core import limits
from counterfoil.runtime.project.manifest import Project

_USES = {
    "langgraph_api": (
        "It imports langgraph_api, which is LangGraph's own server and is not running here",
        "Use `langgraph.config.get_store()`, `runtime` or `langgraph_sdk.get_client()` in its place.",
    ),
    "crons": (
        "It creates crons. Those of another server are not brought over, and here each runs as its creator",
        "Create them again, with a key that will not be revoked.",
    ),
    "webhook": (
        "It gives a run a webhook, which here goes only to a listed host",
        "List the host in $COUNTERFOIL_WEBHOOK_HOSTS or `webhooks.url.allowed_domains`.",
    ),
    "threads.stream": ("It calls `threads.stream()`, which is refused here", "Use `runs.stream()`."),
    "durability": (
        'It asks for durability="exit", which a server here treats as "async"',
        "Expect a checkpoint a step.",
    ),
}
_WORDS = tuple(it.encode() for it in ("langgraph_api", "crons", "webhook", "threads", "durability"))
_NOT_THE_PROJECTS = {"node_modules", "site-packages", "__pycache__", "build", "dist"}


def differences(project: Project) -> Iterator[Finding]:
    places = defaultdict(list)
    for file in _files(project.root):
        for use, number in _uses_in(file):
            places[use].append(f"{file.relative_to(project.root)}:{number}")
    for use, found in places.items():
        message, cure = _USES[use]
        yield Finding("difference", use, f"{message}: {some(found, 3)}.", cure)
    if os.path.isdir(project.root / ".langgraph_api"):
        message = "The threads, assistants, crons and memories that `langgraph dev` keeps in .langgraph_api stay there."
        yield Finding("difference", ".langgraph_api", message, "Copy any that you need with the SDK, while both run.")


def _files(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        wanted = (it for it in inner if not it.startswith(".") and it not in _NOT_THE_PROJECTS)
        inner[:] = [] if is_environment and Path(folder) != root else sorted(wanted)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _uses_in(file: Path) -> list[tuple[str, int]]:
    """Return each use and its line. A file that cannot be parsed is reported when it is loaded, if it ever is."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        source = file.read_bytes() if file.is_file() and file.stat().st_size < limits.MB else b""
        if any(word in source for word in _WORDS):
            nodes = (it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.stmt | ast.expr | ast.keyword))
            return sorted((use, node.lineno) for node in nodes if (use := _use(node)))
    return []


def _use(node: ast.AST) -> str | None:
    match node:
        case ast.ImportFrom(str(name), level=0) | ast.Import([ast.alias(name), *_]):
            return "langgraph_api" if name.partition(".")[0] == "langgraph_api" else None
        case ast.Attribute(ast.Attribute(ast.Attribute(attr="on"))):  # As in `@auth.on.crons.create`.
            return None
        case ast.Attribute(ast.Attribute(attr="crons"), "create" | "create_for_thread"):
            return "crons"
        case ast.Attribute(ast.Attribute(attr="threads"), "stream"):
            return "threads.stream"
        case ast.Call(ast.Attribute(ast.Attribute(attr="runs" | "crons")), keywords=keywords):
            return "webhook" if any(it.arg == "webhook" for it in keywords) else None
        case ast.keyword("durability", ast.Constant("exit")):
            return "durability"
    return None
