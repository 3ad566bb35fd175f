"""Noticing that a task's code has caught a pause, whether its own or that of a `@task` or a subgraph below it.

Such code may believe that the wait is over, so neither it nor any task that it goes on to begin may send anything. A
pause that merely lies in a future must hold nothing up. Its traceback tells the two apart: it begins at the frame that
the exception has reached.
"""

from langgraph.errors import GraphInterrupt

from counterfoil.gate.leg import BUDGET_PAUSE
from counterfoil.graph.replay.callers import is_users


class Pauses:
    """The pauses that may reach one execution of a node, or one tool call in it."""

    def __init__(self, caller: "Pauses | None") -> None:
        self._caught = caller.caught() if caller else None
        self._raised: list[GraphInterrupt] = []

    def note(self, pause: GraphInterrupt) -> None:
        if all(interrupt.id != BUDGET_PAUSE for interrupt in pause.args[0]):  # A veto has rules of its own.
            self._raised.append(pause)

    def caught(self) -> GraphInterrupt | None:
        reached = (it for it in self._raised if (trace := it.__traceback__) and is_users(trace.tb_frame))
        return self._caught or next(reached, None)
