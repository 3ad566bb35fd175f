"""Noticing that a task's code has caught a pause, whether its own or that of a `@task` or a subgraph below it.

Such code may believe that the wait is over, so neither it nor any task that it goes on to begin may send anything. A
pause that merely lies in a future must hold nothing up. Its traceback tells the two apart: it begins at the frame that
the exception has reached.
"""

import asyncio
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt

from counterfoil.gate.leg import BUDGET_PAUSE
from counterfoil.graph.replay.callers import is_users


class Pauses:
    """The pauses that may reach one execution of a node, or one tool call in it."""

    def __init__(self, caller: "Pauses | None") -> None:
        self._caught: GraphInterrupt | None = caller.caught() if caller else None
        self._raised: list[GraphInterrupt] = []

    def note(self, pause: GraphInterrupt) -> None:
        if all(interrupt.id != BUDGET_PAUSE for interrupt in pause.args[0]):  # A veto has rules of its own.
            self._raised.append(pause)

    def call_task(self, call: Callable[[], Any]) -> Any:
        """Begin a `@task` and return its future, unless this code has caught a pause."""
        if pause := self.caught():
            raise pause
        future = call()
        if isinstance(future, asyncio.Future):
            future.exception = partial(self._exception_of, weakref.ref(future))  # type: ignore[method-assign]
        return future

    def _exception_of(self, future: Callable[[], Any]) -> BaseException | None:
        """Note a pause that is taken without being raised, as by `gather(..., return_exceptions=True)`."""
        error = asyncio.Future.exception(future())
        if isinstance(error, GraphInterrupt) and error in self._raised:
            self._caught = self._caught or error
        return error

    def caught(self) -> GraphInterrupt | None:
        reached = (it for it in self._raised if (trace := it.__traceback__) and is_users(trace.tb_frame))
        return self._caught or next(reached, None)
