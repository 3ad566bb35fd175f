"""Reading from the stack which lines of a task's code led to a call."""

import asyncio
import inspect
import linecache
import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import content_digest, digest
from counterfoil.gate.host import CallLocation
from counterfoil.gate.waiting.matching import Line, Origin
from counterfoil.graph.langgraph_internals import calls_a_node

_HOSTS = ("langgraph", "langchain", "langchain_core", "pydantic_ai")
# What calls a coroutine or a thread that a task began.
_SCHEDULERS = ("asyncio", "uvloop", "anyio", "concurrent", "threading")
_LIBRARIES = frozenset((*_HOSTS, *_SCHEDULERS, "counterfoil", "contextlib"))


class _AwaitedBy(threading.local):
    """A context variable would not do, since `to_thread` has copied its context before an executor sees the work."""

    strands: tuple[FrameType | None, FrameType | None] = None, None
    """The strand that awaits this thread, for a call outside a model's tool call and for one inside."""


_awaited_by = _AwaitedBy()


def origin(place: CallLocation) -> Origin:
    """Return where the running code stands in its node or, in a tool call of the model's, in that tool."""
    frames, is_branch = _frames(is_in_tool=place.tool_call_id is not None)
    return Origin([_line_of(it) for it in frames], branch=_arguments_of(frames) if is_branch else None)


def strand(tool_call_id: str | None) -> FrameType | None:
    """Return the outermost frame of the running coroutine or thread, or None if this is its task's own."""
    frames, is_branch = _frames(is_in_tool=tool_call_id is not None)
    if not frames:  # As under `to_thread(book)`, which is part of the coroutine that awaits it.
        return _awaited_by.strands[tool_call_id is not None]
    return frames[0] if is_branch else None


def carrying_strand(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what to give an executor so that its work counts as that of the running coroutine."""
    if (outside := _own_strand(is_in_tool=False)) is None:
        return function
    inside = _own_strand(is_in_tool=True)

    def run(*args: Any) -> Any:
        _awaited_by.strands = outside, inside
        try:
            return function(*args)
        finally:
            del _awaited_by.strands

    return run


def _own_strand(is_in_tool: bool) -> FrameType | None:
    frames, is_branch = _frames(is_in_tool)
    return frames[0] if is_branch and frames else None


def _frames(is_in_tool: bool) -> tuple[list[FrameType], bool]:
    """Return the user's frames, outermost first, and whether they are in a coroutine or thread that the task began."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None:
        if (package := _package_of(frame)) in _SCHEDULERS and frame.f_code is not asyncio.to_thread.__code__:
            break
        if package not in _LIBRARIES:
            frames.insert(0, frame)
        elif package in _HOSTS and (is_in_tool or calls_a_node(frame)):
            return frames, False
        frame = frame.f_back
    return frames, True


def is_users(frame: FrameType) -> bool:
    return _package_of(frame) not in _LIBRARIES


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _line_of(frame: FrameType) -> Line:
    code, text = frame.f_code, linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return Line(code.co_name, _digest_of(code), frame.f_lineno - code.co_firstlineno, digest(text)[:12])


@lru_cache(maxsize=1024)
def _digest_of(code: CodeType) -> str:
    """Return a digest of what a function does on which line. It leaves out constants, such as a duration."""
    lines = [line and line - code.co_firstlineno for _, _, line in code.co_lines()]
    return digest(code.co_code.hex(), code.co_names, lines)[:12]


def _arguments_of(frames: list[FrameType]) -> str:
    """Return a digest of what the functions on the stack were given, which tells one branch from its siblings."""
    calls = map(inspect.getargvalues, frames)
    return digest(*(_digest_of_value(call.locals.get(name)) for call in calls for name in call.args))


def _digest_of_value(value: object) -> str:
    try:
        return content_digest(value, "An argument", limits.METADATA_BYTES, other=lambda it: type(it).__name__)
    except InvalidInput:  # It is large, or secret.
        return ""
