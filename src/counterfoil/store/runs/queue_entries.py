"""The outbox between runs and the workers' queue.

A run that could be claimed and has no ticket is due to be queued, and gets its ticket in the transaction that queues
it. A claim takes the ticket away. So a new run, a woken one and one whose lease has lapsed are all found alike.
"""

from collections.abc import Callable, Collection, Sequence

from sqlalchemy import ARRAY, ColumnElement, Text, any_, bindparam, func, or_, select

from counterfoil.core.run import MOVING
from counterfoil.store.db import engines
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs.runs import QUEUED_RUNS, QueuedRun, new_id
from counterfoil.store.schema import runs, status_in, threads

_IS_DUE = (status_in(runs, MOVING), runs.c.ticket.is_(None))
_DUE = Prepared(
    QUEUED_RUNS.where(*_IS_DUE, or_(threads.c.holder.is_(None), threads.c.lease_until <= bindparam("now"))).order_by(
        runs.c.updated_at
    )
)
# Every worker relays. One that finds a run locked leaves it to whoever has it.
_LOCK = (
    select(runs.c.id, runs.c.updated_at)
    .where(runs.c.id.in_(bindparam("ids", expanding=True)), *_IS_DUE)
    .with_for_update(key_share=True, skip_locked=True)
)
_QUEUED = Prepared(
    select(runs.c.id)
    .where(status_in(runs, MOVING), runs.c.ticket.is_not(None))
    .where(runs.c.graph == any_(bindparam("graphs", type_=ARRAY(Text))))
    .limit(1)
)


def may_create_queue(tx: Tx) -> bool:
    """Return whether the connection may create the queue's tables: it is direct, and its role has the right."""
    has_right = tx.connection.scalar(select(func.has_database_privilege(func.current_database(), "CREATE")))
    return bool(has_right) and not engines.is_pooled(tx.connection.connection.dbapi_connection)


def due(tx: Tx) -> Sequence[QueuedRun]:
    """Return the runs that are due to be queued, oldest first."""
    return tx.records(QueuedRun, _DUE, now=tx.now)


def is_any_queued(tx: Tx, graphs: Sequence[str]) -> bool:
    return look_for_queued(tx, graphs)()


def look_for_queued(tx: Tx, graphs: Sequence[str]) -> Callable[[], bool]:
    """Start `is_any_queued`, and return a function that gives its answer."""
    rows = tx.start_read(_QUEUED, graphs=list(graphs))
    return lambda: bool(rows())


def issue(tx: Tx, seen: Sequence[QueuedRun]) -> dict[str, str]:
    """Give a ticket, which begins with the run's id, to each run that nobody has queued or claimed since."""
    then = {run.id: run.updated_at for run in seen}
    unchanged = (row for row in tx.all(_LOCK, ids=list(then)) if row.updated_at == then[row.id])
    issued = {row.id: f"{row.id}-{new_id()[:12]}" for row in unchanged}
    for run_id, ticket in issued.items():
        tx.change(runs, run_id, ticket=ticket)
    return issued


def _holds_one_of(tickets: Collection[str]) -> ColumnElement[bool]:
    return runs.c.id.in_([ticket.partition("-")[0] for ticket in tickets]) & runs.c.ticket.in_(tickets)


def unclaimed(tx: Tx, tickets: Collection[str]) -> Sequence[QueuedRun]:
    """Return the runs that still wait with one of these tickets, oldest first."""
    return tx.records(
        QueuedRun, QUEUED_RUNS.where(_holds_one_of(tickets), status_in(runs, MOVING)).order_by(runs.c.updated_at)
    )


def withdraw(tx: Tx, tickets: Collection[str]) -> None:
    """Take back the tickets of finished or lost workflows. A run that still held one is due to be queued again."""
    tx.execute(runs.update().where(_holds_one_of(tickets)).values(ticket=None))
