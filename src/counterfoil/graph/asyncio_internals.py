"""The private names of asyncio, by which `TaskGroup` and `wait` learn that a pause is neither an error nor an outcome.

`tests/graph/test_asyncio_internals.py` pins each one. The patches change nothing for code that has not paused in a run.
"""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any

from langgraph.errors import GraphInterrupt

from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.leg import Leg, active_leg
from counterfoil.gate.waiting.call import NO_RACE, fail
from counterfoil.graph.replay.callers import is_users

_POLL = 0.002


def install() -> None:
    _hook_task_groups()
    _hook_races()


def pause_in(error: BaseException | None) -> GraphInterrupt | None:
    """Return the error if it is a pause, or else the first pause in its group."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(pause_in, error.exceptions)), None)
    return error if isinstance(error, GraphInterrupt) else None


def _pausing_leg(error: BaseException | None) -> Leg | None:
    return active_leg() if isinstance(error, GraphInterrupt) and not is_inside_effect() else None


def _error_of(future: asyncio.Future[Any]) -> BaseException | None:
    return None if future.cancelled() else future.exception()


def _hook_task_groups() -> None:
    """Have a pause leave a group as it leaves `gather`: bare, and with the other tasks left to reach their own stops.

    Were they cancelled, a sibling's approval might not be asked for, or its timer begun, until this wait was over.
    """
    on_task_done, leave = vars(asyncio.TaskGroup)["_on_task_done"], asyncio.TaskGroup.__aexit__

    def release(group: Any) -> None:
        for task in [] if group._aborting else [it for it in group._tasks if not it.done()]:
            group._tasks.discard(task)
            task.remove_done_callback(group._on_task_done)
            task.add_done_callback(_error_of)  # Or asyncio would log its pause as an error that nobody saw.

    def on_task_done_or_paused(self: Any, task: asyncio.Task[Any]) -> None:
        if leg := _pausing_leg(_error_of(task)):
            release(self)
            if leg.calls_in_flight and not self._exiting:  # The block is about to be cancelled, and may be in a call.
                task.get_loop().call_later(_POLL, on_task_done_or_paused, self, task)
                return
        on_task_done(self, task)

    async def leave_or_pause(self: Any, kind: Any, error: Any, traceback: Any) -> None:
        if _pausing_leg(error):
            release(self)
        try:
            await leave(self, kind, error, traceback)
        except ExceptionGroup as group:
            if (pause := pause_in(group)) and _pausing_leg(pause):
                raise pause from None
            raise

    asyncio.TaskGroup._on_task_done = on_task_done_or_paused  # type: ignore[method-assign]
    asyncio.TaskGroup.__aexit__ = leave_or_pause  # type: ignore[method-assign,assignment]


def _hook_races() -> None:
    """Fail a run that races a timer or a signal. The pause would win, and the run wait on though its rival had come."""
    wait = vars(asyncio.tasks)["_wait"]

    async def refereed(leg: Leg, race: Coroutine[Any, Any, Any]) -> Any:
        done, pending = await race
        paused = {it.id for error in map(_error_of, done) if (pause := pause_in(error)) for it in pause.args[0]}
        if call := next((it for it in list(leg.paused_calls.values()) if it.wait_id in paused), None):
            for rival in pending:
                rival.add_done_callback(_error_of)
            raise fail(leg, "cannot_wait", f"The node {call.site.node!r} gave {call.name} to asyncio.wait. {NO_RACE}")
        return done, pending

    def wait_or_referee(futures: Any, timeout: float | None, return_when: str, loop: Any) -> Any:
        waiting = wait(futures, timeout, return_when, loop)
        is_race = return_when == asyncio.FIRST_COMPLETED and len(futures) > 1
        leg = active_leg() if is_race else None
        return refereed(leg, waiting) if leg and is_users(sys._getframe(2)) else waiting

    vars(asyncio.tasks)["_wait"] = wait_or_referee
