"""Undocumented behaviour of langchain-mcp-adapters and the MCP SDK 1 under it. `tests/mcp/adapters` pins each one.

Both are known by name, since neither can be installed beside the `mcp` extra.
"""

import inspect
import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from itertools import pairwise
from typing import Any

from counterfoil.core.effect import NotSent
from counterfoil.core.errors import CounterfoilError
from counterfoil.mcp.failures import TURNED_AWAY, NoOutcome, Refused, may_have_acted

_TOOLS, _SESSION = "langchain_mcp_adapters.tools", "mcp.client.session"
_NO_TEXT = "MCP tool returned an error with "  # Begins what the adapters say of an error that has no text.
_HANDSHAKE = ("initialize", "notifications/initialized")
_NOT_LET_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


def server_of(body: Callable[..., Any], depth: int = 3) -> tuple[Any, ...] | None:
    """Return the name and address of the server that a tool's body calls, or None if it is not the adapters'.

    Projects put wrappers of their own around the body, so the functions that it closes over are searched too.
    """
    if not inspect.isfunction(body) or not depth:
        return None
    held = {}
    for name, cell in zip(body.__code__.co_freevars, body.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            held[name] = cell.cell_contents
    if body.__globals__.get("__name__") == _TOOLS:
        connection = held.get("connection") or {}
        return held.get("server_name"), *(connection.get(part) for part in ("url", "command", "args"))
    return next(filter(None, (server_of(inner, depth - 1) for inner in held.values())), None)


def meaning_of(error: Exception) -> CounterfoilError | None:
    """Return what an error of a tool's body says about the call, or None if it says nothing."""
    path, causes = _path_of(error), list(_leaves(error))
    if path[-1][0] == _TOOLS and _is_a(error, "ToolException"):  # The server's result had `isError`.
        is_doubtful = may_have_acted(str(error)) or str(error).startswith(_NO_TEXT)
        return (NoOutcome if is_doubtful else Refused)(str(error)[:2000])
    is_connecting = ((_TOOLS, "execute_tool"), ("contextlib", "__aenter__")) in pairwise(path)
    if is_connecting or all(map(_stopped_before_the_tool, causes)):
        # An error's own text may quote the address, and a secret in it.
        why = ", ".join(f"HTTP {status}" if (status := _status_of(it)) else type(it).__name__ for it in causes)
        return NotSent(f"The MCP server could not be reached, or did not let the call in ({why}).")
    if all(_method_of(it) == "tools/call" and _status_of(it) == HTTPStatus.FORBIDDEN for it in causes):
        return Refused("The MCP server does not allow this call (HTTP 403).")
    # After a result the SDK lists the tools, for its schema. An error in that is no refusal.
    if _is_a(error, "McpError") and (_SESSION, "list_tools") not in path:
        code = error.error.code  # type: ignore[attr-defined]
        return Refused(str(error)[:2000]) if code in TURNED_AWAY and not may_have_acted(str(error)) else None
    return None


def _stopped_before_the_tool(error: BaseException) -> bool:
    method = _method_of(error)
    if method == "tools/call":
        return _is_a(error, "ConnectError") or _status_of(error) in _NOT_LET_IN
    return method in _HANDSHAKE or (_SESSION, "initialize") in _path_of(error)


def _path_of(error: BaseException) -> list[tuple[str, str]]:
    """Return the module and name of each function that an error has passed through, the outermost first."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _is_a(error: BaseException, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _method_of(error: Any) -> str | None:
    """Return the JSON-RPC method of the request that an error of httpx is about."""
    with suppress(AttributeError, RuntimeError, ValueError, LookupError, TypeError):
        return str(json.loads(error.request.content)["method"])
    return None


def _status_of(error: Any) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
