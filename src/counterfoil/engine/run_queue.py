"""The interface of the queue that decides which run gets a free slot, and its form for a single process."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from counterfoil.engine.slots import Slots
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs
from counterfoil.store.runs.runs import QueuedRun


class Queue:
    """Chooses among the runs that the runs' table says are claimable, taking tenants in turn."""

    async def start(self) -> None:
        """Begin to take runs that other processes queue."""

    def stop(self) -> None:
        """Take no more of them."""

    def look_for_waiting(self, tx: Tx) -> Callable[[], bool]:
        """Ask whether other processes have queued runs that a new one must not pass. The result gives the answer."""
        return lambda: False

    async def hand_out(self) -> bool:
        """Give claimable runs to slots, and return whether any may be left waiting."""
        raise NotImplementedError

    async def tidy(self) -> None:
        """Repair what dead processes have left in the queue."""


class LocalQueue(Queue):
    def __init__(self, slots: Slots) -> None:
        self._slots, self._count = slots, itertools.count(1)
        self._last_turns: dict[str, int] = {}

    async def hand_out(self) -> bool:
        slots, worker, last = self._slots, self._slots.worker, self._last_turns
        if slots.room <= 0:
            return True
        found = await off_loop(worker.db.read, partial(runs.claimable, owner=worker.owner))
        waiting = [run for run in found if run.id not in slots.driving and worker.host.graph_name(run)]
        # A tenant whose turn was before that of all who wait would go first anyway, so it can be forgotten.
        oldest = min((last.get(run.tenant, 0) for run in waiting), default=next(self._count))
        self._last_turns = last = {tenant: turn for tenant, turn in last.items() if turn >= oldest}
        waiting.sort(key=lambda run: last.get(run.tenant, 0))
        for run in in_turns(waiting, (run.tenant for run in slots.driving.values())):
            if slots.room <= 0:
                break
            slots.begin(run)
            last[run.tenant] = next(self._count)
        return slots.room <= 0


def in_turns(waiting: Sequence[QueuedRun], busy: Iterable[str] = ()) -> list[QueuedRun]:
    """Order runs so that each next slot goes to the tenant with fewest. `busy` has the tenant of each slot in use."""
    held, turns = Counter(busy), {}
    for run in waiting:
        held[run.tenant] += 1
        turns[run.id] = held[run.tenant]
    return sorted(waiting, key=lambda run: turns[run.id])
