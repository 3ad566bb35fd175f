"""`sleep` and `wait_for`, and their async forms. Each parks its run, which then holds no worker.

Waits under one `gather` or `asyncio.TaskGroup` run side by side, but their node goes on only when all are over, so work
that must go on meanwhile belongs in a `@task`. `asyncio.wait` with `FIRST_COMPLETED` fails the run, as does a pause
inside an AnyIO task group, which wraps it. On an event loop the sync forms are refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeVar, overload

from pydantic import PydanticUserError, TypeAdapter

from counterfoil.core.errors import CounterfoilError, InvalidInput, TimedOut
from counterfoil.core.run import WaitKind
from counterfoil.core.values import Duration, checked_name, seconds
from counterfoil.gate.concurrency import await_thread, running_loop
from counterfoil.gate.current import is_inside_effect, outside_run
from counterfoil.gate.leg import Ungated, active, active_leg
from counterfoil.gate.waiting.call import WaitCall, fail
from counterfoil.graph.execution.refusal import as_tool_error
from counterfoil.graph.replay import callers
from counterfoil.store.waiting.calls import Request

T = TypeVar("T")


def sleep(duration: Duration | None = None, *, until: datetime | None = None) -> None:
    """Park the run for a duration, or until a time. The first call fixes the deadline, by the database's clock.

    The code before it in its node or tool runs again when the run wakes, as it does after an approval.
    """
    _refuse_on_loop("sleep", "asleep")
    with _told_to_model():
        _begin(_timer(duration, until))()


async def asleep(duration: Duration | None = None, *, until: datetime | None = None) -> None:
    """Do what `sleep` does, in async code."""
    with _told_to_model():
        await await_thread(_begin(_timer(duration, until)))


@overload
def wait_for(name: str, *, type: type[T], timeout: Duration | None = None) -> T: ...
@overload
def wait_for(name: str, *, type: Any = None, timeout: Duration | None = None) -> Any: ...
def wait_for(name: str, *, type: Any = None, timeout: Duration | None = None) -> Any:
    """Return the value of the thread's oldest unused signal of this name, and park the run until there is one.

    A signal is judged by when it arrived, however late the run wakes. A fork gets the same signal again.

    Args:
        name: The name under which `app.signal` sends it.
        type: What Pydantic is to make of the value. A signal that does not fit is refused, and the wait goes on.
        timeout: How long to wait before raising `TimedOut`. By default there is no limit.
    """
    _refuse_on_loop("wait_for", "await_for")
    with _told_to_model():
        return _begin(_signal(name, timeout), _adapter(type))()


@overload
async def await_for(name: str, *, type: type[T], timeout: Duration | None = None) -> T: ...
@overload
async def await_for(name: str, *, type: Any = None, timeout: Duration | None = None) -> Any: ...
async def await_for(name: str, *, type: Any = None, timeout: Duration | None = None) -> Any:
    """Do what `wait_for` does, in async code."""
    with _told_to_model():
        return await await_thread(_begin(_signal(name, timeout), _adapter(type)))


def _begin(request: Request, type: TypeAdapter[Any] | None = None) -> Callable[[], Any]:
    """Begin a call in the active run or unit test, and return the function that sees it through."""
    leg, what = active.get(), "sleep()" if request.name is None else "wait_for()"
    if leg is None:
        raise outside_run(what)
    if leg.is_inside_effect() if isinstance(leg, Ungated) else is_inside_effect():
        raise CounterfoilError(
            f"{what} was called inside an effect, whose body cannot pause. Wait in the node or the plain tool that "
            "calls the effect. If its service answers later, raise Accepted.",
            code="cannot_wait",
        )
    if isinstance(leg, Ungated):
        return partial(leg.wait, request, type)
    return WaitCall(leg, request, callers.origin, type).run


def _refuse_on_loop(name: str, async_name: str) -> None:
    """Refuse a sync form in async code, where `await sleep(...)` would otherwise fail only once the wait was over."""
    if running_loop() is None:
        return
    message = f"{name}() was called on an event loop. In async code, write `await {async_name}(...)`."
    if (leg := active_leg()) is not None and not is_inside_effect():
        raise fail(leg, "cannot_wait", message)
    raise CounterfoilError(message, code="cannot_wait")


@contextmanager
def _told_to_model() -> Iterator[None]:
    """Let a timeout or a bad duration that no code catches reach the model as its tool's error."""
    try:
        yield
    except (TimedOut, InvalidInput) as error:
        raise as_tool_error(error) from None


def _timer(duration: Duration | None, until: datetime | None) -> Request:
    if duration is not None and until is None and not isinstance(duration, datetime):
        return Request(WaitKind.TIMER, seconds=_length(duration, "The time to sleep"))
    if duration is None and isinstance(until, datetime) and until.utcoffset() is not None:
        return Request(WaitKind.TIMER, until=until.timestamp())
    raise InvalidInput(
        'Give either a duration, as in sleep("3d"), or until= a datetime that has a time zone. '
        f"Got {duration!r:.80} and until={until!r:.80}."
    )


def _signal(name: str, timeout: Duration | None) -> Request:
    length = None if timeout is None else _length(timeout, "timeout")
    return Request(WaitKind.SIGNAL, checked_name(name, "A signal's name"), seconds=length)


def _length(duration: Duration, what: str) -> float:
    """Return a duration in seconds. One that is worked out from the time has run out when its wait is replayed."""
    number = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return 0.0 if isinstance(number, int | float) and number <= 0 else seconds(duration, what)


def _adapter(type: Any) -> TypeAdapter[Any] | None:
    try:
        return None if type is None else TypeAdapter(type)
    except PydanticUserError:
        raise InvalidInput(f"type must be one that Pydantic can check, such as a model. Got {type!r:.80}.") from None
