"""`App`, the blocking wrapper of `AsyncApp`.

Its runs share one event loop, on a thread of its own. So async clients stay usable from call to call, any
number of threads may call at once, and it blocks correctly inside a notebook's loop.
"""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

from langgraph.store.base import IndexConfig

from counterfoil.core.errors import CounterfoilError
from counterfoil.core.principal import LOCAL, Principal
from counterfoil.core.run import Event
from counterfoil.core.values import Duration
from counterfoil.engine import event_loop
from counterfoil.gate.concurrency import is_current
from counterfoil.policy.source import Given
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.runtime.graph_host import GraphWorker
from counterfoil.runtime.project.registry import Migrations

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 256
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Return this process's event loop, starting it if need be.

    Threads may make their first call at once. There is no lock, since a fork could copy it while it is held.
    """
    if pid not in _loops:
        if _loops.setdefault(pid, loop := event_loop.new(_THREADS)) is loop:
            event_loop.start(loop)
        else:
            loop.close()
    return _loops[pid]


def _wait(work: Callable[[], Awaitable[T]]) -> T:
    loop = _loop_of(os.getpid())
    if is_current(loop):
        raise CounterfoilError("App was called from an async node, which it would block for ever. Use AsyncApp.")
    future = event_loop.submit(loop, work)
    try:
        return future.result()
    finally:
        future.cancel()


def _each(items: AsyncIterator[T]) -> Iterator[T]:
    end: Any = object()
    while (item := _wait(lambda: anext(items, end))) is not end:
        yield item


def _blocking(method: Callable[Concatenate[AsyncApp, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate["App", P], T]:
    @functools.wraps(method)
    def call(self: "App", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(lambda: method(self._app, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncApp, P], AsyncIterator[T]],
) -> Callable[Concatenate["App", P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: "App", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return _each(method(self._app, *args, **kwargs))

    return call


class App:
    __doc__ = AsyncApp.__doc__

    def __init__(
        self,
        graph: Any,
        db: str | os.PathLike[str] | None = None,
        *,
        policy: Given = None,
        lease: Duration = 10,
        version: str | int | None = None,
        migrations: Migrations | None = None,
        index: IndexConfig | None = None,
    ) -> None:
        self._app = AsyncApp(graph, db, policy=policy, lease=lease, version=version, migrations=migrations, index=index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(wait=kind is None)

    close = _blocking(AsyncApp.close)
    start = _blocking(AsyncApp.start)
    stream = _iterating(AsyncApp.stream)
    approve = _blocking(AsyncApp.approve)
    reject = _blocking(AsyncApp.reject)
    same = _blocking(AsyncApp.same)
    answer = _blocking(AsyncApp.answer)
    signal = _blocking(AsyncApp.signal)
    resolve = _blocking(AsyncApp.resolve)
    complete = _blocking(AsyncApp.complete)
    cancel = _blocking(AsyncApp.cancel)
    undo_plan = _blocking(AsyncApp.undo_plan)
    undo = _blocking(AsyncApp.undo)
    dismiss = _blocking(AsyncApp.dismiss)
    retry = _blocking(AsyncApp.retry)
    recover = _blocking(AsyncApp.recover)
    history = _blocking(AsyncApp.history)
    fork = _blocking(AsyncApp.fork)
    erase = _blocking(AsyncApp.erase)
    run = _blocking(AsyncApp.run)
    runs = _blocking(AsyncApp.runs)
    approvals = _blocking(AsyncApp.approvals)
    effects = _blocking(AsyncApp.effects)
    waits = _blocking(AsyncApp.waits)
    policy = _blocking(AsyncApp.policy)

    @overload
    def events(
        self, thread: str, *, after: int = 0, follow: Literal[False] = False, by: Principal = LOCAL
    ) -> list[Event]: ...

    @overload
    def events(
        self, thread: str, *, after: int = 0, after_token: int = 0, follow: Literal[True], by: Principal = LOCAL
    ) -> Iterator[Event]: ...

    def events(
        self, thread: str, *, after: int = 0, after_token: int = 0, follow: bool = False, by: Principal = LOCAL
    ) -> list[Event] | Iterator[Event]:
        """See `AsyncApp.events`."""
        if follow:
            return _each(self._app.events(thread, after=after, after_token=after_token, follow=True, by=by))
        return _wait(lambda: self._app.events(thread, after=after, by=by))


def worker_of(app: App | AsyncApp) -> GraphWorker:
    """Return an app's worker, blocking to open it. The test kit, crash tests and evals read more than is public."""
    return (app._app if isinstance(app, App) else app)._open()
