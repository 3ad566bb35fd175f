"""The threads in which a run's sync nodes, tools and tasks run.

LangGraph sends them all to the event loop's default executor. There a sync `@entrypoint` holds one thread while it
waits for a `@task` that needs another, so enough overlapping runs fill any one pool and never end. So each leg has a
pool for each depth of nesting: work waits only for deeper work, which it cannot crowd out.

`AsyncApp` runs on its caller's loop, whose default executor is not ours to replace. The loop's `run_in_executor` is
wrapped instead, and passes on whatever does not come from a run.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from counterfoil.gate.concurrency import waiting_threads
from counterfoil.graph.langgraph_internals import running_namespace
from counterfoil.graph.replay.callers import carrying_strand

# They are made only as they are needed. With no limit, a wide fan-out would use up the process's sockets.
_THREADS = 256


class _Pools:
    def __init__(self) -> None:
        self.by_depth: dict[int, ThreadPoolExecutor] = {}
        self.is_open = True

    def for_caller(self) -> ThreadPoolExecutor:
        depth = running_namespace().count("|") + waiting_threads.get()
        if depth not in self.by_depth:
            self.by_depth[depth] = ThreadPoolExecutor(_THREADS, "counterfoil-node")
        return self.by_depth[depth]


_pools: ContextVar[_Pools | None] = ContextVar("counterfoil_pools", default=None)
_settled: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


@contextmanager
def of_its_own() -> Iterator[None]:
    """Give the leg that is driven inside this block its own pools."""
    if (loop := asyncio.get_running_loop()) not in _settled:
        _settled.add(loop)
        _route(loop, has_pools=True)
    token = _pools.set(pools := _Pools())
    try:
        yield
    finally:
        pools.is_open = False
        for pool in list(pools.by_depth.values()):
            pool.shutdown(wait=False)
        with suppress(ValueError):  # The collector is closing the driver of a loop that has gone.
            _pools.reset(token)


def use_instead(executor: ThreadPoolExecutor) -> None:
    """Run this loop's sync work in an executor that has no limit. Call it before the loop's first run."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(executor)
    _route(loop, has_pools=False)
    _settled.add(loop)


def _route(loop: asyncio.AbstractEventLoop, *, has_pools: bool) -> None:
    original = loop.run_in_executor

    def run_in_executor(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        if executor is None and (pools := _pools.get()) is not None and pools.is_open:
            executor, func = pools.for_caller() if has_pools else None, carrying_strand(func)
        return original(executor, func, *args)

    with suppress(AttributeError):  # A loop that is all native code. asyncio's and uvloop's are not.
        loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]
