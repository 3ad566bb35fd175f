"""Noting in which of a run's parallel branches a verdict was given, so that a repair can be told from a neighbour."""

import asyncio
import threading
from contextvars import ContextVar
from uuid import UUID

from counterfoil.core.values import digest

Level = tuple[int | str | None, str]

_entered: ContextVar[tuple[tuple[Level, ...], UUID] | None] = ContextVar("counterfoil_branch", default=None)


def enter(depth: int, step: int | None, task_id: str, execution: UUID) -> None:
    """Note that the rest of this context is one execution of a task, which is inside `depth` others.

    `step` is None for a task that its caller begins when it likes, and not as part of a step.
    """
    outer = entered[0][:depth] if (entered := _entered.get()) else ()
    _entered.set(((*outer, (step, task_id[-8:])), execution))


def present() -> list[Level] | None:
    """Return the step and id of each enclosing task, then the execution and its thread or asyncio task."""
    if (entered := _entered.get()) is None:
        return None
    try:
        thread = id(asyncio.current_task())
    except RuntimeError:
        thread = threading.get_ident()
    tasks, execution = entered
    return [*tasks, (execution.hex[-8:], digest(str(thread))[:8])]
