"""Finds the tools that a graph can reach, by following what its nodes hold and name. Nothing is called.

No interface lists them: a subagent's are in the closure of the tool that runs it, and a hand-written node's in a
global. So this follows closures, containers and the attributes of agents' parts and, in the project's own code, names.
"""

import inspect
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.remote import RemoteGraph

from counterfoil.cli.commands.doctor.report import Finding, Tool
from counterfoil.gate.declare import catalog
from counterfoil.runtime import declared
from counterfoil.runtime.project.loader import is_users_file

# A node that names one of these gets tools which do not exist until it runs.
_MAKERS = {
    *("get_tools", "load_mcp_tools", "MultiServerMCPClient", "load_tools", "mcp_tools", "from_function"),
    *("create_agent", "create_react_agent", "create_deep_agent", "ToolNode", "tool"),
}
_MOST_ITEMS = 1000  # A longer list is data.

Route = tuple[str, ...]


def place_in(root: Path, filename: str, line: int | None) -> str | None:
    """Return a line of the project's own code as `file:line`, or None if it is a library's or the command's."""
    return f"{os.path.relpath(filename, root)}:{line}" if is_users_file(filename) and filename.endswith(".py") else None


class ToolSearch:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._used: dict[int, tuple[BaseTool, list[str]]] = {}
        self._running_graphs: set[int] = set()
        self._listed: dict[tuple[int, str], BaseTool] = {}
        """The tools of each `ToolNode`, by their id and its path."""
        self._before = {id(it): it for it in declared.live_tools()}
        """The tools that libraries had made before the project was loaded."""
        self.blind_spots: list[Finding] = []

    def add(self, name: str, graph: object) -> None:
        """Note the tools that a graph, or a factory of graphs, can reach."""
        seen: dict[int, object] = {}  # It keeps each thing alive, so that no id is used again.
        queue = deque[tuple[object, Route, BaseTool | None]]([(graph, (name,), None)])
        while queue:
            thing, path, tool = queue.popleft()
            kind = type(thing)  # `isinstance` would ask a lazy proxy for its class.
            if issubclass(kind, Pregel) and tool is not None:
                self._running_graphs.add(id(tool))
            if issubclass(kind, BaseTool):
                self._note(thing, path)
            if id(thing) not in seen:
                seen[id(thing)] = thing
                with suppress(Exception):  # Users' objects can raise anything.
                    queue.extend(self._next(thing, path, tool))

    def _note(self, tool: Any, path: Route) -> None:
        places = self._used.setdefault(id(tool), (tool, []))[1]
        if (place := "/".join(path)) not in places:
            places.append(place)

    def _next(self, thing: Any, path: Route, tool: BaseTool | None) -> Iterator[tuple[object, Route, BaseTool | None]]:
        """Yield what `thing` leads to, each with its path of graphs and the tool, if any, whose code reaches it."""
        kind = type(thing)
        if issubclass(kind, RemoteGraph):
            self._cannot_see(path, "calls a RemoteGraph, whose tools are on another server")
        elif issubclass(kind, Pregel):
            path = path if tool is None else (*path, (thing.config and thing.config.get("run_name")) or thing.name)
            for name, node in thing.nodes.items():
                yield node.bound, (*path, name) if isinstance(node.bound, Pregel) else path, None
        elif issubclass(kind, BaseTool):
            yield from ((it, path, thing) for it in _bodies(thing))
        else:
            if issubclass(kind, ToolNode):
                self._listed |= {(id(it), "/".join(path)): it for it in thing.tools_by_name.values()}
            if kind is FunctionType and is_users_file(thing.__code__.co_filename):
                self._note_makers(thing.__code__, path)
            yield from ((it, path, tool) for it in _held_by(thing))

    def _note_makers(self, code: CodeType, path: Route) -> None:
        if makers := sorted(_MAKERS.intersection(_names(code))):
            place = place_in(self._root, code.co_filename, code.co_firstlineno)
            self._cannot_see(path, f"may get tools as it runs: {code.co_name}, at {place}, uses {makers[0]}")

    def _cannot_see(self, path: Route, why: str) -> None:
        found = Finding("unseen", path[0], f"The graph {path[0]} {why}.", "Check those tools yourself.")
        if found not in self.blind_spots:
            self.blind_spots.append(found)

    def require_distinct_effects(self) -> None:
        catalog.Catalog(filter(None, map(catalog.definition_of, self._listed.values())))

    def tools(self) -> list[Tool]:
        """Return the tools that were reached, and the others of the process. Copies of one are listed once."""
        found: dict[tuple[str, str, str], Tool] = {}
        names = {tool.name for tool, _ in self._used.values()}
        made = (it for it in declared.live_tools() if id(it) not in self._before)
        others: list[tuple[Any, list[str]]] = [(it, []) for it in made if it.name not in names]
        for tool, places in (*self._used.values(), *others):
            new = self._described(tool)
            same = found.setdefault((new.name, new.defined, new.kind), new)
            same.used_in = list(dict.fromkeys([*same.used_in, *self._users_of(tool, places)]))
        return [found[key] for key in sorted(found)]

    def _users_of(self, tool: BaseTool, places: list[str]) -> list[str]:
        """Leave out a graph that only holds the tool for a subagent, in that subagent's description."""
        listing = [it for it in places if (id(tool), it) in self._listed]
        return [it for it in places if it in listing or not any(inner.startswith(f"{it}/") for inner in listing)]

    def _described(self, tool: Any) -> Tool:
        known = declared.described(tool)
        new = Tool(tool.name, "plain", self._defined(tool), sorted(known.effects), [])
        if catalog.definition_of(tool):
            new.kind = "effect"
        elif known.mcp_read:
            new.kind = "read"
        elif known.effects:
            new.kind = "calls_effects"
        elif id(tool) in self._running_graphs and ":" not in new.defined:  # One of the project's may also act itself.
            new.kind = "subagents"
        return new

    def _defined(self, tool: Any) -> str:
        body = inspect.unwrap(next(_bodies(tool), type(tool)))
        with suppress(TypeError, OSError):  # A function or a class, with its source.
            if is_users_file(file := inspect.getfile(body)):
                return f"{os.path.relpath(file, self._root)}:{inspect.getsourcelines(body)[1]}"
        return str(getattr(body, "__module__", None) or type(tool).__module__).partition(".")[0]


def _bodies(tool: Any) -> Iterator[Any]:
    return filter(None, (getattr(tool, slot, None) for slot in catalog.TOOL_BODIES))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(it) for it in code.co_consts if isinstance(it, CodeType)))


def _held_by(thing: Any) -> Iterator[object]:
    kind = type(thing)
    if issubclass(kind, dict | list | tuple | set | frozenset):
        if len(thing) <= _MOST_ITEMS:
            yield from list(thing.values() if issubclass(kind, dict) else thing)
    elif kind is FunctionType:
        yield from _reached_by(thing)
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind is partial:
        yield from (thing.func, thing.args, thing.keywords)
    elif issubclass(kind, type):
        if _is_own_class(thing):
            yield from list(vars(thing).values())
    elif issubclass(kind, Runnable | AgentMiddleware) or _is_own_class(kind):
        yield kind
        yield from list(vars(thing).values())
    elif not issubclass(kind, ModuleType):  # A function under a decorator such as `@task` or `@cache`.
        yield from (inspect.getattr_static(thing, name, None) for name in ("__wrapped__", "func") if callable(thing))


def _is_own_class(kind: type) -> bool:
    with suppress(TypeError, OSError):
        return is_users_file(inspect.getfile(kind))
    return False


def _reached_by(function: FunctionType) -> Iterator[object]:
    yield from (vars(function).get("__wrapped__"), function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Its variable has no value yet.
            yield cell.cell_contents
    if is_users_file(function.__code__.co_filename):
        names = sorted(_names(function.__code__))
        values = [function.__globals__.get(name) for name in names]
        yield from values
        yield from (
            vars(it).get(name) for it in values if type(it) is ModuleType for name in names if _is_own_module(it)
        )


def _is_own_module(module: ModuleType) -> bool:
    return is_users_file(vars(module).get("__file__") or "<")
