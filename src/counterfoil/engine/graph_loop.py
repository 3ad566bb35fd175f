"""The one event loop on which a project's code runs. HTTP has a loop of its own, so nothing here can stop it.

A project's clients and pools are often bound to the first loop that used them, and fail in mid-request on another. So
its code never moves, even while an async node blocks the loop. Sync nodes run in threads and hold up nobody.
"""

import asyncio
import inspect
import logging
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar

from counterfoil.core import beat
from counterfoil.engine import event_loop

log = logging.getLogger("counterfoil")

T = TypeVar("T")

_TICK, _REST_SECONDS = 0.1, 0.25
# Above what a collection of garbage or a large state takes.
_BLOCKED_SECONDS = 1.0
# They are made only as they are needed.
_THREADS = 2048


class GraphLoop:
    """Passes work from the HTTP loop to the project's loop, and watches for code that blocks the latter."""

    def __init__(self) -> None:
        self.shared = event_loop.new(_THREADS)
        self.is_blocked = False
        self._thread = event_loop.start(self.shared)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Call `work` on the project's loop, and wait for its result."""
        return await on(self.shared, work)

    async def watch(self) -> None:
        """Warn whenever one task keeps the project's loop from answering. A loop that is only busy changes tasks."""
        while True:
            answer = on(self.shared, lambda: asyncio.sleep(0))
            suspect, since = None, time.monotonic()
            while not (await asyncio.wait([answer], timeout=_TICK))[0]:
                if (task := asyncio.current_task(self.shared)) is not suspect:
                    suspect, since = task, time.monotonic()
                elif task is not None and time.monotonic() - since >= _BLOCKED_SECONDS and not self.is_blocked:
                    self.is_blocked = True
                    self._warn()
            self.is_blocked = False
            await asyncio.sleep(beat.about(_REST_SECONDS))

    def _warn(self) -> None:
        stack = list(traceback.walk_stack(sys._current_frames()[self._thread.ident or 0]))
        # The innermost frame is a library's. The cure is in the coroutine that called it.
        frame, line = next((it for it in stack if it[0].f_code.co_flags & inspect.CO_COROUTINE), stack[0])
        log.warning(
            "Async code is blocking its event loop at %s, line %s, in %s, and every run of this process waits for "
            "it. Await that call, or make its function a plain `def`, which gets a thread.",
            *(frame.f_code.co_filename, line, frame.f_code.co_name),
        )


def on(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
    return asyncio.wrap_future(event_loop.submit(loop, work))
