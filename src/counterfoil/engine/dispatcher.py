"""A server's or worker's background tasks: handing queued runs to its slots, and sweeping."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from counterfoil.core import beat, faults
from counterfoil.core.errors import Unavailable
from counterfoil.core.run import MOVING, Run
from counterfoil.engine import claims, sweeper
from counterfoil.engine.claims import Claimed
from counterfoil.engine.intake import Intake
from counterfoil.engine.notifier import POLL_SECONDS
from counterfoil.engine.run_queue import Queue
from counterfoil.engine.slots import Slots, guarded
from counterfoil.engine.worker import H, Worker
from counterfoil.gate.concurrency import in_thread
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.notify import WORK
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import held_requests, runs, workers
from counterfoil.store.schema import EffectRecord
from counterfoil.store.streams import topics

T = TypeVar("T")

_LOOKUPS_AT_ONCE = 16
_TIMER_POLL_SECONDS = 0.25
# Nobody waits for expired rows to go, and looking for them is a third of a sweep.
_SWEEPS_A_PURGE = 4


class DispatchedWorker(Worker[H]):
    """A worker whose runs only the dispatcher drives, so that its limit holds. A caller who waits just watches."""

    tells_others = True

    def release(self) -> None:
        with suppress(Unavailable):
            self.db.write(partial(workers.leave, owner=self.owner))
        super().release()

    def _hand_over(self, run_id: str) -> Run:
        return self.read_run(run_id)  # The notifier has told the other processes.

    def _reader(self, tx: Tx, run_id: str, output: Any) -> Callable[[], Run]:
        return partial(self.read_run, run_id)

    async def see_through(self, run_id: str, feed: Any = None, claimed: Claimed | None = None) -> Run:
        read = partial(off_loop, self.db.read, partial(runs.get, run_id=run_id))
        with self.notifier.watching(topics.thread((await read()).thread_id)) as listener:
            while (run := await read()).status in MOVING and self.host.graph_name(run):
                await listener.wait()
        return await off_loop(self.read_run, run_id)


class Dispatcher:
    def __init__(self, slots: Slots, queue: Queue | None) -> None:
        """Set up the dispatcher. With no `queue`, the process accepts runs and sweeps, but drives none."""
        self._slots, self._queue, self._worker = slots, queue, slots.worker
        self._attending: set[str] = set()

    async def start(self) -> list[asyncio.Task[None]]:
        """Begin the background tasks, and return them."""
        if self._queue is None:
            return list(map(asyncio.create_task, (self._sweep(), self._wake_timers())))
        await self._report()  # Other workers would take back whatever one that is not on record has dequeued.
        await self._queue.start()
        tasks = self._sweep(), self._wake_timers(), self._dispatch(), self._keep_reporting()
        return list(map(asyncio.create_task, tasks))

    def drain(self) -> None:
        self._worker.drain()
        if self._queue is not None:
            self._queue.stop()

    async def submit(self, record: Callable[[Tx], T], *, eager: bool = False) -> T:
        """Record a request. With `eager`, and room, and nothing queued, claim its run in the same transaction."""

        def record_and_share(tx: Tx) -> T:
            recorded = record(tx)
            self._slots.share(tx.locked_threads)
            return recorded

        self._slots.is_behind |= self._slots.room <= 0
        if not eager or self._slots.is_behind or self._worker.is_closing:
            accepted: T = await off_loop(self._worker.db.write, record if eager else record_and_share)
        else:
            self._slots.reserved += 1
            accepted = await asyncio.shield(self._slots.spawn(self._accept_into_slot(record)))
        faults.reach("run.accepted")
        return accepted

    async def _accept_into_slot(self, record: Callable[[Tx], T]) -> T:
        def accept(tx: Tx) -> tuple[T, Claimed | None]:
            others_wait = self._queue.look_for_waiting(tx) if self._queue else None
            accepted, worker = record(tx), self._worker
            if not isinstance(accepted, Intake) or others_wait is None or others_wait():
                return accepted, None
            return accepted, claims.claim_accepted(tx, accepted, worker.owner, worker.host)

        accepted: T
        try:
            accepted, claimed = await off_loop(self._worker.db.write, accept)
        finally:
            self._slots.reserved -= 1
            if self._slots.is_behind:
                self._slots.notifier.notify_here(WORK)
        if claimed is not None:
            self._slots.begin(claimed[0].run, claimed)
        return accepted

    async def _report(self) -> None:
        worker, concurrency = self._worker, self._slots.concurrency
        await off_loop(
            worker.db.write, lambda tx: workers.report(tx, worker.owner, worker.host.graph_names, concurrency)
        )

    async def _keep_reporting(self) -> None:
        """Report this worker as alive until the process ends, since it holds runs while it drains."""
        while True:
            await asyncio.sleep(self._worker.owner.lease / 4)
            await guarded(self._report, "say that this worker is alive")

    async def _dispatch(self) -> None:
        with self._slots.notifier.listening(WORK) as pause:
            while not self._worker.is_closing:
                await guarded(self._find_work, "look for runs")
                await pause()

    async def _find_work(self) -> None:
        assert self._queue is not None
        self._slots.is_behind = await self._queue.hand_out()
        for thread_id in await self._worker.db.peek(held_requests.ready_threads):
            await off_loop(self._worker.db.write, partial(held_requests.promote, thread_id=thread_id))

    async def _wake_timers(self) -> None:
        """Look for due timers apart from the sweep, whose retention would make them late."""
        while not self._worker.is_closing:
            await guarded(partial(sweeper.wake_timers, self._worker), "wake the timers that are due")
            await asyncio.sleep(beat.about(_TIMER_POLL_SECONDS))

    async def _sweep(self) -> None:
        sweeps = itertools.count()
        while not self._worker.is_closing:
            await guarded(partial(self._sweep_once, purges=next(sweeps) % _SWEEPS_A_PURGE == 0), "do what is due")
            await asyncio.sleep(beat.about(POLL_SECONDS))

    async def _sweep_once(self, *, purges: bool) -> None:
        for effect in await off_loop(partial(sweeper.do_what_is_due, self._worker, purges=purges)):
            if effect.id not in self._attending and len(self._attending) < _LOOKUPS_AT_ONCE:
                self._attending.add(effect.id)
                self._slots.spawn(self._attend(effect))
        if self._queue is not None:
            await self._queue.tidy()

    async def _attend(self, effect: EffectRecord) -> None:
        attend = partial(sweeper.attend, self._worker, effect, self._slots.loop.shared)
        try:
            await guarded(lambda: asyncio.wrap_future(in_thread(attend)), f"look up effect {effect.id}")
        finally:
            self._attending.discard(effect.id)
