"""Lets a run that may be waiting for other runs lend them its slot.

Otherwise runs that each wait for another could fill every slot, and none would ever end. Nobody can tell whether a run
is waiting, since it may poll. So for as long as its leg lasts, its slot takes one more run at a time, from the threads
that it has asked about.
"""

import asyncio
from functools import partial

from counterfoil.engine.slots import SUSPECT, Slots, guarded
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.notify import WORK
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs
from counterfoil.store.runs.runs import QueuedRun


class SlotLoans:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._worker = slots, slots.worker
        self._threads: dict[str, set[str]] = {}
        """By the lending run's id, the names of the threads whose runs may borrow from it."""
        self._tasks: set[asyncio.Task[None]] = set()

    def lend(self, run_id: str, tenant: str, thread: str) -> None:
        """Lend a run's slot to the runs of a thread, if this process is driving that run."""
        if run_id not in self._slots.in_turn:
            return
        if run_id not in self._threads:
            self._threads[run_id] = set()
            self._tasks.add(task := asyncio.create_task(self._keep_lending(run_id, tenant)))
            task.add_done_callback(self._tasks.discard)
        if thread not in self._threads[run_id]:
            self._threads[run_id].add(thread)
            self._slots.notifier.notify_here(WORK)

    async def _keep_lending(self, run_id: str, tenant: str) -> None:
        try:
            with self._slots.notifier.listening(WORK) as pause:
                while run_id in self._slots.in_turn and not self._worker.is_closing:
                    await guarded(partial(self._lend_once, run_id, tenant), f"lend the slot of run {run_id}")
                    await pause()
        finally:
            del self._threads[run_id]

    async def _lend_once(self, run_id: str, tenant: str) -> None:
        slots, names = self._slots, list(self._threads[run_id])
        # With room the queue will do, unless it is holding a suspect back until another has finished.
        if slots.room > 0 and all(run.recoveries < SUSPECT for run in slots.driving.values()):
            return

        def waiting(tx: Tx) -> list[QueuedRun]:
            found = [run for run in runs.claimable(tx, self._worker.owner) if run.tenant == tenant]
            ids = {thread.id for name in (names if found else ()) if (thread := runs.find_thread(tx, tenant, name))}
            return [run for run in found if run.thread_id in ids and self._worker.host.graph_name(run)]

        for run in await off_loop(self._worker.db.read, waiting):
            if run.id not in slots.driving and run.id not in slots.in_turn:
                await slots.begin_in_lent_slot(run)
                return
