"""Sending a signal to a thread. It is stored before its run is woken."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from counterfoil.core import faults, limits
from counterfoil.core.errors import Conflict, NotFound
from counterfoil.core.principal import SERVICE, Principal
from counterfoil.core.values import as_json, checked_id, checked_name
from counterfoil.engine.worker import Worker
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import runs
from counterfoil.store.waiting import signals

log = logging.getLogger("counterfoil")


@dataclass(frozen=True)
class Signal:
    thread: str
    name: str
    value: Any
    request_id: str | None
    by: Principal

    @classmethod
    def checked(cls, thread: object, name: object, value: Any, request_id: object, by: Principal) -> Self:
        return cls(
            checked_id(thread, "A thread's name"),
            checked_name(name, "A signal's name"),
            as_json(value, "The signal's value", limits.SIGNAL_BYTES),
            None if request_id is None else checked_id(request_id, "request_id"),
            by,
        )


async def send(worker: Worker[Any], signal: Signal, *, wait: bool) -> None:
    """Record a signal and, with `wait`, drive the run that it wakes."""

    def record(tx: Tx) -> str | None:
        thread = _thread_of(tx, signal)
        if signals.receive(tx, thread, signal.name, signal.value, signal.request_id, signal.by):
            return next(iter(tx.queued_runs), None)
        # Whoever sent it first may have died before driving the run.
        run = runs.live_run(tx, thread)
        return run.id if run is not None and runs.is_claimable(run, thread, worker.owner, tx.now) else None

    woken = await off_loop(worker.db.write, record)
    faults.reach("signal.received")
    try:
        if woken is not None:
            await worker.outcome(woken, wait=wait)
    except Conflict as refusal:
        # Its graph has changed, so it stays queued. An error would say that the signal is lost.
        log.warning("%s", refusal)


def _thread_of(tx: Tx, signal: Signal) -> Thread:
    found = runs.find_thread(tx, signal.by.tenant, signal.thread, lock=True)
    if found is None:
        raise NotFound(f"There is no thread {signal.thread!r}. Check the name, the tenant and the database.")
    if SERVICE not in signal.by.roles:
        runs.require_access(signal.by, found)
    return tx.lock(found.id)
