"""Waking the runs whose timers and timeouts are due, a batch at a time.

Many can be due at once, at midnight or after an outage. A tenant's are left where they are while it has a backlog of
woken runs, so a new run never queues behind more than that, and nor do other tenants' timers.
"""

from collections.abc import Sequence

from sqlalchemy import bindparam, exists, func, select

from counterfoil.core.run import MOVING, RunStatus, WaitKind
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs as run_store
from counterfoil.store.runs import workers
from counterfoil.store.schema import WaitRecord, runs, status_in, wait_calls, waits

KINDS = (WaitKind.TIMER, WaitKind.SIGNAL)
BATCH = 50
BACKLOG = 100

_IS_DUE = waits.c.due_at <= bindparam("now")
_DUE = select(waits).where(waits.c.kind == bindparam("kind"), _IS_DUE).order_by(waits.c.due_at).limit(BATCH)
_FIRST_DUE = Prepared(_DUE)
_TAKE = Prepared(waits.delete().where(waits.c.subject_id == bindparam("id"), _IS_DUE))


def next_batch(tx: Tx) -> list[WaitRecord]:
    """Return the waits that have been due for longest, across all tenants that have room."""
    found = [wait for kind in KINDS for wait in tx.records(WaitRecord, _FIRST_DUE, kind=kind, now=tx.now)]
    if found and (behind := _tenants_behind(tx)):
        others = _DUE.where(waits.c.tenant.not_in(behind))
        found = [wait for kind in KINDS for wait in tx.records(WaitRecord, others, kind=kind, now=tx.now)]
    return sorted(found, key=lambda wait: wait.due_at or 0)[:BATCH]


def _tenants_behind(tx: Tx) -> list[str]:
    """Return the tenants with a backlog. Runs that no worker could take do not count, since they may never leave."""
    served = {graph for worker in workers.alive(tx).values() for graph in worker.graphs}
    tenant = runs.c.tenant.concat("")  # Or SQLite would choose an index of all runs.
    is_woken = (runs.c.status == RunStatus.QUEUED) & runs.c.input.is_(None)
    query = select(tenant).where(status_in(runs, MOVING), is_woken, runs.c.graph.in_(served))
    return [row[0] for row in tx.all(query.group_by(tenant).having(func.count() >= BACKLOG))] if served else []


def wake_if_due(tx: Tx, seen: Sequence[WaitRecord]) -> None:
    """Queue the runs of these waits. Whoever deletes a wait wakes its run, so processes that race wake it once."""
    for wait in sorted(seen, key=lambda wait: wait.thread_id):
        tx.lock(wait.thread_id)
        if tx.count_changed(_TAKE, id=wait.subject_id, now=tx.now):
            run_store.wake_if_waiting(tx, wait.thread_id, wait.run_id)


def release_timeouts(tx: Tx) -> None:
    """Make due the timeouts of restored runs, which have waited for the gap to be reconciled."""
    has_timeout = exists().where(wait_calls.c.id == waits.c.subject_id, wait_calls.c.deadline.is_not(None))
    held = waits.update().where(waits.c.kind == WaitKind.SIGNAL, waits.c.due_at.is_(None), has_timeout)
    tx.execute(held.values(due_at=tx.now))
