"""The graph that a crash test or an eval is given: by its name in the project, or as `MODULE:NAME`."""

import math
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph

from counterfoil.cli.backends.workspace import Workspace
from counterfoil.core.errors import InvalidInput
from counterfoil.graph.memory_index import own_index
from counterfoil.runtime.project import loader
from counterfoil.runtime.project.registry import Graphs, Recipe


def load(space: Workspace, given: str | None) -> Graphs:
    if given is None or ":" not in given:
        project = space.required_project()
        name = project.graph_name(given)
        graph = project.graph(name)
    else:
        name, what, root = given.rpartition(":")[2], f"The graph {given}", Path.cwd()
        folders = [space.project.root, *space.project.local_dependencies] if space.project else []
        found = loader.built(loader.load(given, what, root, folders), what, root)
        graph = Recipe(found) if callable(found) else found
    index = space.project.memory_index() if space.project else None
    return Graphs({name: _without_saver(graph)}, None, {}, None, index or own_index(graph, name))


def require_numbers(**options: float | None) -> None:
    """Refuse `nan`, which an option's range lets through."""
    for name, value in options.items():
        if value is not None and math.isnan(value):
            raise InvalidInput(f"--{name.replace('_', '-')} must be a number.")


def _without_saver(graph: Any) -> Any:
    """Return the graph without its own checkpointer and store, which a scratch database replaces."""
    if isinstance(graph, StateGraph):
        return graph.compile()
    return graph.copy({"checkpointer": None, "store": None}) if hasattr(graph, "checkpointer") else graph
