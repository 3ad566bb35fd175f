"""LangChain's private names and undocumented behaviour. `tests/graph/test_langchain_internals.py` pins each one."""

from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools.base import get_all_basemodel_annotations

MODEL_TYPE = "_type"  # The invocation parameter in which a callback is told a model's `_llm_type`.
_MISSING_HOOKS = ("AgentMiddleware.awrap_model_call", "AgentMiddleware.awrap_tool_call")


def bodies_of(tool: BaseTool) -> dict[str, Callable[..., Any]]:
    """Return the functions that a tool calls after validating its input, by the attributes that hold them."""
    if isinstance(tool, StructuredTool | Tool):
        return {slot: body for slot in ("func", "coroutine") if (body := getattr(tool, slot))}
    return {"_run": tool._run} if type(tool)._arun is BaseTool._arun else {"_run": tool._run, "_arun": tool._arun}


def fields_of(tool: BaseTool) -> dict[str, Any]:
    """Return the annotations of a tool's schema, which may mark a field as injected where its function does not."""
    return get_all_basemodel_annotations(tool.args_schema) if isinstance(tool.args_schema, type) else {}


def lacks_async_hook(functions: Iterable[object]) -> bool:
    """Return whether any of these node functions calls middleware that has no async form.

    Such middleware raises `NotImplementedError` under `astream`. Waiting for that is not enough: retry middleware
    around it turns the error into a message for the model, and the run succeeds having done nothing. An agent that a
    node or a tool invokes is not seen here, and shows only in `is_missing_hook`.
    """
    return any(_reaches_missing_hook(function, set()) for function in functions)


def is_missing_hook(error: NotImplementedError) -> bool:
    return str(error).startswith("Asynchronous implementation of awrap_")


def _reaches_missing_hook(value: object, seen: set[int]) -> bool:
    """Search a function's closures, where `create_agent` keeps each hook behind a tracing wrapper."""
    value = getattr(value, "__wrapped__", value) if isinstance(value, FunctionType) else value
    if isinstance(value, MethodType):
        return getattr(value, "__qualname__", "") in _MISSING_HOOKS and value.__module__.startswith("langchain.")
    if not isinstance(value, FunctionType) or value.__module__ != "langchain.agents.factory" or id(value) in seen:
        return False
    seen.add(id(value))
    return any(_reaches_missing_hook(cell.cell_contents, seen) for cell in value.__closure__ or ())
