"""Telling whether a graph has to be run with `stream`, because its middleware has no async form.

Such middleware raises `NotImplementedError` under `astream`. Waiting for that is not enough: retry
middleware around it turns the error into a message for the model, and the run succeeds having done nothing.
"""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langgraph.pregel import Pregel

_MISSING_HOOKS = (AgentMiddleware.awrap_model_call, AgentMiddleware.awrap_tool_call)


def lacks_async_hook(graph: Pregel[Any, Any, Any, Any]) -> bool:
    """Cannot see an agent that a node or a tool invokes. `is_missing_hook` tells of those."""
    entries = [getattr(node, name, None) for node in _nodes(graph) for name in ("afunc", "_awrap_tool_call")]
    return any(_reaches_missing_hook(entry, set()) for entry in entries)


def is_missing_hook(error: NotImplementedError) -> bool:
    return str(error).startswith("Asynchronous implementation of awrap_")


def can_block(graph: Pregel[Any, Any, Any, Any]) -> bool:
    return all(getattr(node, "func", True) is not None for node in _nodes(graph))


def _nodes(graph: Pregel[Any, Any, Any, Any]) -> Iterator[object]:
    for node in graph.nodes.values():
        yield from _nodes(node.bound) if isinstance(node.bound, Pregel) else [node.bound]


def _reaches_missing_hook(value: object, seen: set[int]) -> bool:
    """`create_agent` keeps its middleware only in closures, each hook behind a tracing wrapper."""
    value = getattr(value, "__wrapped__", value) if isinstance(value, FunctionType) else value
    if isinstance(value, MethodType):
        return value.__func__ in _MISSING_HOOKS
    if not isinstance(value, FunctionType) or value.__module__ != "langchain.agents.factory" or id(value) in seen:
        return False
    seen.add(id(value))
    return any(_reaches_missing_hook(cell.cell_contents, seen) for cell in value.__closure__ or ())
