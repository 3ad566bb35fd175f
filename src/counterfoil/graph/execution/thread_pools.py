"""The threads in which a run's sync nodes, tools and tasks run.

LangGraph sends them all to the event loop's default executor. There a sync `@entrypoint` holds one thread while it
waits for a `@task` that needs another, so enough overlapping runs fill any one pool and never end. So each leg has a
pool for each depth of nesting: work waits only for deeper work, which it cannot crowd out. A leg that needed only a
few threads leaves its pools to the next, since starting a thread costs as much as a step.

`AsyncApp` runs on its caller's loop, whose default executor is not ours to replace. The loop's `run_in_executor` is
wrapped instead, and passes on whatever does not come from a run.
"""

import asyncio
import os
from collections import deque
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
_KEPT_POOLS, _KEPT_THREADS = 4, 3


class _Pool(ThreadPoolExecutor):
    def __init__(self) -> None:
        self.begun: list[None] = []
        """It has an item for each thread."""
        super().__init__(_THREADS, "counterfoil-node", self.begun.append, (None,))


_spare = deque[_Pool](maxlen=_KEPT_POOLS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)  # Their threads stay behind.


class _Pools:
    def __init__(self) -> None:
        self.by_depth: dict[int, _Pool] = {}
        self.is_open = True

    def for_caller(self) -> _Pool:
        depth = running_namespace().count("|") + waiting_threads.get()
        if depth not in self.by_depth:
            try:
                self.by_depth[depth] = _spare.pop()
            except IndexError:
                self.by_depth[depth] = _Pool()
        return self.by_depth[depth]

    def close(self) -> None:
        self.is_open = False
        for pool in list(self.by_depth.values()):
            if len(pool.begun) <= _KEPT_THREADS:
                _spare.append(pool)
            else:
                pool.shutdown(wait=False)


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
        pools.close()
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
