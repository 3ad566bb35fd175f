"""The tools through which an effect is being called. A policy's rule may name one of them in place of the effect."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass

from counterfoil.gate import pydantic_ai_internals
from counterfoil.gate.concurrency import setting


@dataclass
class Running:
    name: str
    is_over: bool = False
    """A framework may tell of a tool's end in another context than its start, where no variable can be reset."""


_running: ContextVar[tuple[Running, ...]] = ContextVar("counterfoil_calling_tools", default=())


def enter(name: str) -> Running:
    """Note that the present context runs this tool, until the result is marked as over."""
    running = Running(name)
    _running.set((*(it for it in _running.get() if not it.is_over), running))
    return running


def only(tools: Iterable[str]) -> AbstractContextManager[None]:
    """Count the block as running in these tools and no others."""
    return setting(_running, tuple(map(Running, tools)))


def names() -> tuple[str, ...]:
    """Return the names of the tools that this code runs in, outermost first."""
    found = [it.name for it in _running.get() if not it.is_over]
    found.append(getattr(pydantic_ai_internals.run_context(), "tool_name", ""))
    return tuple(dict.fromkeys(filter(None, found)))
