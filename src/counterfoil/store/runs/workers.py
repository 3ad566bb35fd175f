"""The register of processes that drive runs. No lease depends on it, since each run has its own."""

import os
import socket
from collections.abc import Sequence

from sqlalchemy import func, select

from counterfoil.core.run import MOVING
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import WorkerRecord, runs, status_in, threads, workers


def report(tx: Tx, owner: Owner, graphs: Sequence[str], concurrency: int) -> None:
    """Record that this worker is alive, and delete the workers that have stopped reporting."""
    row = {"id": owner.id, "host": socket.gethostname(), "pid": os.getpid(), "graphs": graphs}
    times = {"started_at": tx.now, "alive_until": tx.now + owner.lease}
    tx.upsert(workers, [{**row, "concurrency": concurrency, **times}], keep=("started_at",))
    gone = select(workers.c.id).where(workers.c.alive_until <= tx.now).with_for_update(skip_locked=True)
    tx.execute(workers.delete().where(workers.c.id.in_(gone)))


def alive(tx: Tx) -> dict[str, WorkerRecord]:
    rows = tx.records(
        WorkerRecord, select(workers).where(workers.c.alive_until > tx.now).order_by(workers.c.started_at)
    )
    return {row.id: row for row in rows}


def loads(tx: Tx) -> dict[str, int]:
    """Return how many runs each process holds, by its id."""
    held = select(threads.c.holder, func.count()).join_from(runs, threads).where(status_in(runs, MOVING))
    return {row[0]: row[1] for row in tx.all(held.group_by(threads.c.holder))}


def leave(tx: Tx, owner: Owner) -> None:
    tx.execute(workers.delete().where(workers.c.id == owner.id))
