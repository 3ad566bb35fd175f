"""Faults that a test can inject: a crash, a late result, an event that comes twice, an old checkpoint."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.core.run import Run
from counterfoil.runtime.sync_app import App, worker_of
from counterfoil.store.runs import runs
from counterfoil.testing import points

T = TypeVar("T")


def _forked(work: Callable[[], object], hook: Callable[[str], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    try:
        faults.hooks.append(hook)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _wait(pid: int) -> int:
    """Wait for the child to stop or exit. Kill it if the wait is interrupted, as by a test's timeout."""
    try:
        return os.waitpid(pid, os.WUNTRACED)[1]
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise


def _not_reached(status: int, point: str, nth: int) -> AssertionError:
    how = "returned" if status == 0 else "raised or died, as its output shows,"
    return AssertionError(f"The call {how} before it had reached {point} {nth} time(s).")


def crash(work: Callable[[], object], *, at: str, nth: int = 1) -> None:
    """Do `work` in a copy of this process, and SIGKILL that at the point. `app.recover()` then carries the run on.

    What the copy did to its own memory is lost with it, so count sends in a file, a service or the ledger.
    """
    status = _wait(_forked(work, points.at(at, points.die, nth)))
    if not (os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL):
        raise _not_reached(status, at, nth)


@contextmanager
def stalled(work: Callable[[], object], *, at: str = "effect.sent", nth: int = 1) -> Iterator[None]:
    """Do `work` in a copy of this process, which stays frozen at the point for as long as the block lasts.

    Move the clock past the lease and call `app.recover()` in the block. The copy's result then arrives late.
    """
    pid = _forked(work, points.at(at, points.freeze, nth))
    if not os.WIFSTOPPED(status := _wait(pid)):
        raise _not_reached(status, at, nth)
    try:
        yield
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        _wait(pid)
        raise
    os.kill(pid, signal.SIGCONT)
    if _wait(pid):
        raise AssertionError("The call raised or died after it had been thawed, as its output shows.")


def twice(work: Callable[[], T]) -> list[T | CounterfoilError]:
    """Do `work` twice at the same moment. Gives each result or refusal, with results first."""
    together = threading.Barrier(2)

    def attempt(_: int) -> T | CounterfoilError:
        together.wait()
        try:
            return work()
        except CounterfoilError as refusal:
            return refusal

    with ThreadPoolExecutor(2) as pool:
        return sorted(pool.map(attempt, range(2)), key=lambda it: isinstance(it, CounterfoilError))


def replay(app: App, run: Run, *, before: str, nth: int = 1) -> Run:
    """Run the thread again, as the same user, from the checkpoint at which that node was next for the nth time."""
    row = worker_of(app).db.read(lambda tx: runs.get(tx, run.id))
    by, found, oldest = runs.requester(row), [], None
    while page := app.history(run.thread, by=by, before=oldest):
        found += [it for it in page if before in it.next]
        oldest = page[-1].id
    if not 0 < nth <= len(found):
        raise InvalidInput(f"The node {before!r} was next at {len(found)} of the thread's checkpoints.")
    return app.fork(run.thread, found[-nth], by=by)
