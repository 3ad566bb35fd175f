"""Event loops on threads of their own, on which graphs run."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def new(threads: int) -> asyncio.AbstractEventLoop:
    """Create a loop with `threads` for sync code outside a leg, such as factories. asyncio's default is too few."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(threads, "counterfoil-node"))
    return loop


def start(loop: asyncio.AbstractEventLoop) -> threading.Thread:
    """Run the loop on a new thread, for as long as the process lasts."""

    def run() -> None:
        asyncio.set_event_loop(loop)
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # A node's `sys.exit()` fails its run, and no more.
                loop.run_forever()

    thread = threading.Thread(target=run, name="counterfoil-loop", daemon=True)
    thread.start()
    return thread


def submit(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Call `work` on a loop that another thread runs, and await it there."""

    async def call() -> T:
        return await work()

    return asyncio.run_coroutine_threadsafe(call(), loop)
