"""The processes that drive runs, and what is waiting for them. No lease depends on this: a run has its own."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Table, func, select

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import OPEN, EffectStatus
from counterfoil.core.leg import LegStatus
from counterfoil.core.run import MOVING, RunStatus
from counterfoil.store.runs import Owner
from counterfoil.store.schema import approvals, effects, legs, runs, status_in, threads, workers
from counterfoil.store.transaction import Row, Tx


def report(tx: Tx, owner: Owner, graphs: Sequence[str], concurrency: int) -> None:
    """Say that this one is alive, and forget those that have stopped saying so."""
    row = {"id": owner.id, "host": socket.gethostname(), "pid": os.getpid(), "graphs": graphs}
    times = {"started_at": tx.now, "alive_until": tx.now + owner.lease}
    tx.upsert(workers, [{**row, "concurrency": concurrency, **times}], keep=("started_at",))
    gone = select(workers.c.id).where(workers.c.alive_until <= tx.now).with_for_update(skip_locked=True)
    tx.execute(workers.delete().where(workers.c.id.in_(gone)))


def alive(tx: Tx) -> dict[str, Row]:
    rows = tx.all(select(workers).where(workers.c.alive_until > tx.now).order_by(workers.c.started_at))
    return {row.id: row for row in rows}


def loads(tx: Tx) -> dict[str, int]:
    """By process, how many runs it holds."""
    held = select(threads.c.holder, func.count()).join_from(runs, threads).where(status_in(runs, MOVING))
    return {row[0]: row[1] for row in tx.all(held.group_by(threads.c.holder))}


def leave(tx: Tx, owner: Owner) -> None:
    tx.execute(workers.delete().where(workers.c.id == owner.id))


def status(tx: Tx) -> dict[str, Any]:
    """Of every tenant. Ages are in seconds."""

    def backlog(table: Table, since: str, *where: ColumnElement[bool]) -> dict[str, Any]:
        count, oldest = tx.all(select(func.count(), func.min(table.c[since])).where(*where))[0]
        return {"count": count, "oldest": oldest and round(max(tx.now - oldest, 0), 1)}

    def described(row: Row) -> dict[str, Any]:
        fields = {name: getattr(row, name) for name in ("id", "host", "pid", "graphs", "concurrency")}
        return {**fields, "running": running.get(row.id, 0), "age": round(tx.now - row.started_at, 1)}

    moving, is_queued = status_in(runs, MOVING), runs.c.status == RunStatus.QUEUED
    running = loads(tx)
    graphs = sorted(row.graph for row in tx.all(select(runs.c.graph).where(moving, is_queued).distinct()))
    return {
        "workers": [described(row) for row in alive(tx).values()],
        "queued": {it: backlog(runs, "updated_at", moving, is_queued, runs.c.graph == it) for it in graphs},
        "running": backlog(runs, "updated_at", moving, ~is_queued),
        "held": backlog(legs, "created_at", status_in(legs, [LegStatus.HELD])),
        "approvals": backlog(approvals, "created_at", status_in(approvals, [ApprovalStatus.PENDING])),
        "unknown_effects": backlog(
            effects, "sent_at", status_in(effects, OPEN), effects.c.status == EffectStatus.UNKNOWN
        ),
    }
