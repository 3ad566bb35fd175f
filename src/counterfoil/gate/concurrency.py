"""Helps the gate, which is synchronous, run a user's sync or async function in the right context."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

# How long sync code that was called on an event loop waits for another sender, which may need that very loop.
# Most sends are over by then.
LONGEST_BLOCK = 2.0

waiting_threads: ContextVar[int] = ContextVar("counterfoil_waiting_threads", default=0)
"""How many threads are blocked until this coroutine ends. It must not queue behind them for a thread of its own."""


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value for the length of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Run a function in a new daemon thread. It may never return, and must then hold up neither a pool nor an exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="counterfoil-effect", daemon=True).start()
    return future


def await_thread(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    return asyncio.wrap_future(in_thread(lambda: function(*args)))


def outcome_of(value: Any, loop: asyncio.AbstractEventLoop | None, timeout: float | None = None) -> Any:
    """Return the value, awaiting it if need be. A coroutine runs on `loop`, to which its clients may be bound."""
    if not inspect.isawaitable(value):
        return value
    bounded = _bounded(value, timeout)
    if loop is None or not loop.is_running() or is_current(loop):
        result, timed_out = in_thread(lambda: asyncio.run(bounded)).result()
    else:
        result, timed_out = asyncio.run_coroutine_threadsafe(bounded, loop).result()
    if timed_out is not None:
        raise timed_out
    return result


async def _bounded(awaitable: Awaitable[T], timeout: float | None) -> tuple[T | None, TimeoutError | None]:
    waiting_threads.set(waiting_threads.get() + 1)
    try:
        async with asyncio.timeout(timeout):
            return await awaitable, None
    except TimeoutError as error:  # asyncio would hand another thread a copy, without the errors that led to it.
        return None, error


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_current(loop: asyncio.AbstractEventLoop) -> bool:
    return running_loop() is loop
