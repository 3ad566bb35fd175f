"""The runs that a server or worker is driving, within its limit on them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from counterfoil.core.errors import Conflict, Unavailable
from counterfoil.engine.claims import Claimed
from counterfoil.engine.graph_loop import GraphLoop
from counterfoil.engine.notifier import POLL_SECONDS, Notifier
from counterfoil.engine.worker import Turn, Worker
from counterfoil.store.db.notify import WORK
from counterfoil.store.runs.runs import QueuedRun
from counterfoil.store.schema import RunRecord

log = logging.getLogger("counterfoil")

T = TypeVar("T")

# Runs that have died this often at one step go one at a time, so that the one to blame takes no other with it.
SUSPECT = 2
_AFTER_ERROR_SECONDS = 5.0
_OTHERS_FIRST_SECONDS = 0.05


async def guarded(work: Callable[[], Awaitable[T]], what: str) -> T | None:
    """Run one step of a background task. Whatever goes wrong is logged, and gives None after a rest."""
    try:
        return await work()
    except Unavailable as error:
        log.warning("Could not %s. %s", what, error)
        await asyncio.sleep(POLL_SECONDS)
    except (Exception, SystemExit):  # A project's lookup may call `sys.exit()`.
        log.exception("Could not %s", what)
        await asyncio.sleep(_AFTER_ERROR_SECONDS)
    return None


class Slots:
    def __init__(
        self, worker: Worker[Any], notifier: Notifier, loop: GraphLoop, concurrency: int, workers: int
    ) -> None:
        """`workers` is the number of those that share this one's port, itself included."""
        self.worker, self.notifier, self.loop, self.concurrency = worker, notifier, loop, concurrency
        self.driving: dict[str, RunRecord | QueuedRun] = {}
        self.in_turn: list[str] = []
        """The runs whose legs are going on, however they came by a slot. A late workflow may list one twice."""
        self.reserved = 0
        """The slots that are kept for runs which are being accepted, or which DBOS has handed over."""
        self.is_behind = True
        """Whether runs may be waiting for a slot, so that a new run must not pass them."""
        self._limit = asyncio.Semaphore(concurrency)  # DBOS hands over more than there is room for.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._turns = itertools.cycle(range(workers))
        self._left_until: dict[int, float] = {}

    @property
    def room(self) -> int:
        if self.loop.is_blocked:  # A run that was claimed now could not begin, nor go to another worker.
            return 0
        return self.concurrency - len(self.driving) - self.reserved

    @property
    def is_idle(self) -> bool:
        return not (self._tasks or self.reserved)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def share(self, thread_ids: Iterable[int]) -> None:
        """Leave the port's other workers their share of new runs, for a moment. One client may be sending all."""
        now = time.monotonic()
        left = {id: until for id, until in self._left_until.items() if until > now}
        self._left_until = left | {id: now + _OTHERS_FIRST_SECONDS for id in thread_ids if next(self._turns)}

    def begin(self, run: RunRecord | QueuedRun, claimed: Claimed | None = None) -> None:
        """Give a run a slot, unless it has one, is left to others, or is a suspect and another is being driven."""
        if not claimed and (seconds := self._left_until.get(run.thread_id, 0) - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(seconds, self.notifier.notify_here, WORK)
            return
        is_second_suspect = run.recoveries >= SUSPECT and any(it.recoveries >= SUSPECT for it in self.driving.values())
        if claimed or not (run.id in self.driving or is_second_suspect):
            self.driving[run.id] = run
            self.spawn(self._drive(run.id, claimed))

    def begin_in_lent_slot(self, run: QueuedRun) -> asyncio.Task[None]:
        """Drive a run past the limit, for another run that may be waiting for it."""
        self.driving[run.id] = run
        return self.spawn(self._drive(run.id, None, is_lent=True))

    async def _drive(self, run_id: str, claimed: Claimed | None, *, is_lent: bool = False) -> None:
        turn = None
        try:
            turn = await self.take_turn(run_id, claimed, is_lent=is_lent)
        finally:
            self.driving.pop(run_id, None)
            # One that came with its claim has held nothing back but its thread's requests, which its end announces.
            if self.is_behind or not (claimed and turn and turn.has_ended):
                self.notifier.notify_here(WORK)

    async def take_turn(self, run_id: str, claimed: Claimed | None = None, *, is_lent: bool = False) -> Turn | None:
        """Drive one leg, after which the run has to queue again. Return None if that went wrong."""
        async with nullcontext() if is_lent else self._limit:
            return await guarded(partial(self._take_turn, run_id, claimed), f"drive run {run_id}")

    async def _take_turn(self, run_id: str, claimed: Claimed | None) -> Turn | None:
        self.in_turn.append(run_id)
        try:
            return await self.loop.run(partial(self.worker.take_turn, run_id, claimed=claimed))
        except Conflict as refusal:  # Left queued, it would keep its client waiting. It can be retried.
            await self.worker.fail_unclaimed(run_id, refusal)
            return None
        finally:
            self.in_turn.remove(run_id)
