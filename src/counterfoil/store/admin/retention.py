"""Finding the threads that retention is due for, and removing their checkpoints. `graph.checkpoint.pruning` says which.

Each search walks an index that holds only what it may want, so threads that need nothing cost nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Double, bindparam, exists, false, func, or_, select, text

from counterfoil.core.effect import OPEN
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import parents
from counterfoil.store.schema import (
    RunRecord,
    blobs,
    checkpoints,
    crons,
    effects,
    legs,
    runs,
    status_in,
    threads,
    writes,
)
from counterfoil.store.schema.threads_and_runs import AGEING, MORTAL, UNPRUNED

_PAGE = 100

_IS_LIVE = exists().where(runs.c.thread_id == threads.c.id, status_in(runs, LIVE))
# Neither ends with a change to the thread's row, so such a thread stays due until it is over.
_IS_UNSETTLED = or_(
    threads.c.id.in_(select(effects.c.thread_id).where(status_in(effects, OPEN))),
    threads.c.id.in_(select(legs.c.thread_id).where(status_in(legs, [SdkRunStatus.HELD]))),
)
_IS_AWAITED = threads.c.is_temporary & exists().where(legs.c.thread_id == threads.c.id, parents.IS_AWAITED)
_HAS_CRON = exists().where(crons.c.thread_id == threads.c.id, crons.c.next_at.is_not(None))
_STANDING = select(
    *threads.c["id", "tenant", "starter", "last_run_id", "checkpoint_seq", "event_seq", "ttl", "updated_at"],
    _IS_LIVE.label("is_live"),
    _HAS_CRON.label("has_cron"),
).where(threads.c.deleted_at.is_(None), ~_IS_UNSETTLED, ~_IS_AWAITED)


def _due(*conditions: Any, order: ColumnElement[Any]) -> Prepared:
    return Prepared(_STANDING.where(*conditions).order_by(order).limit(_PAGE))


_BEFORE = bindparam("before", type_=Double)
_ONE = Prepared(_STANDING.where(threads.c.id == bindparam("id")))
_CHANGED = _due(text(UNPRUNED), threads.c.pruned_at <= _BEFORE, order=threads.c.pruned_at)
_TOO_LONG = _due(threads.c.kept > bindparam("keep"), order=threads.c.kept)
_TOO_OLD = _due(text(AGEING), threads.c.updated_at <= _BEFORE, ~_HAS_CRON, order=threads.c.updated_at)
_NEXT_TTL = Prepared(select(func.min(threads.c.ttl)).where(text(MORTAL), threads.c.ttl > bindparam("ttl")))
_EXPIRED = _due(
    text(MORTAL), threads.c.ttl == bindparam("ttl"), threads.c.updated_at <= _BEFORE, order=threads.c.updated_at
)
_ANY_EXPIRED = _due(
    text(MORTAL), threads.c.ttl > bindparam("ttl"), threads.c.updated_at + threads.c.ttl <= _BEFORE, order=threads.c.ttl
)
# A deployment has a few values of `ttl`, and each is one step in the index. Past this many, the rest is scanned.
_TTLS = 20


@dataclass(frozen=True)
class IdleThread:
    id: int
    tenant: str
    starter: str
    last_run_id: str | None
    checkpoint_seq: int
    event_seq: int
    ttl: float | None
    updated_at: float
    is_live: bool
    has_cron: bool


@dataclass(frozen=True)
class CheckpointOutline:
    """A checkpoint without its body."""

    ns: str
    id: str
    seq: int
    parent_id: str | None
    is_stub: bool | None


def idle_thread(tx: Tx, thread_id: int) -> IdleThread | None:
    """Return the thread, unless it is deleted, has a request that waits its turn, or has an open effect."""
    return tx.record(IdleThread, _ONE, id=thread_id)


def expired(tx: Tx) -> list[IdleThread]:
    """Return some of the threads that have outlived their own `ttl`. A live one comes once, to be noted."""
    found: list[IdleThread] = []
    ttl = 0.0
    for _ in range(_TTLS):
        if (ttl := tx.one(_NEXT_TTL, ttl=ttl)[0]) is None:
            return found
        found += tx.records(IdleThread, _EXPIRED, ttl=ttl, before=tx.now - ttl)
    return [*found, *tx.records(IdleThread, _ANY_EXPIRED, ttl=ttl, before=tx.now)]


def too_old(tx: Tx, seconds: float) -> Sequence[IdleThread]:
    return tx.records(IdleThread, _TOO_OLD, before=tx.now - seconds)


def maybe_too_long(tx: Tx, keep: int, rest: float) -> list[IdleThread]:
    """Return some threads that were pruned to more than `keep`, or changed since a pruning at least `rest` ago."""
    return [*tx.records(IdleThread, _CHANGED, before=tx.now - rest), *tx.records(IdleThread, _TOO_LONG, keep=keep)]


def page(tx: Tx, after: int, seconds: float | None, keep: int | None) -> Sequence[IdleThread]:
    """Return the next page, by id, of all the threads that may be due."""
    is_long = (
        false() if keep is None else (threads.c.checkpoint_seq > keep) & or_(text(UNPRUNED), threads.c.kept > keep)
    )
    is_old = false() if seconds is None else threads.c.updated_at <= tx.now - seconds
    is_due = or_(is_long, is_old, threads.c.updated_at + threads.c.ttl <= tx.now)
    return tx.records(IdleThread, _STANDING.where(threads.c.id > after, is_due).order_by(threads.c.id).limit(_PAGE))


def note_seen(tx: Tx, seen: IdleThread, kept: int) -> None:
    """Record that retention has seen a thread. One that has changed since stays due, so this needs no lock."""
    tx.change(threads, seen.id, pruned_at=seen.updated_at, kept=None if seen.is_live else kept)


def lock_if_untouched(tx: Tx, seen: IdleThread, batches: int = 0) -> bool:
    """Lock the thread. Return whether it is at rest, and changed since `seen` only by `batches` of our own."""
    tx.lock(seen.id)
    now = idle_thread(tx, seen.id)
    expected = seen.checkpoint_seq + batches, seen.event_seq, seen.updated_at, seen.has_cron, False
    return (
        now is not None and (now.checkpoint_seq, now.event_seq, now.updated_at, now.has_cron, now.is_live) == expected
    )


def begin_batch(tx: Tx, seen: IdleThread, batches: int) -> bool:
    if not lock_if_untouched(tx, seen, batches):
        return False
    # An edit or a fork that was worked out before now may build on what this removes, and will find the thread moved.
    tx.lock(seen.id).checkpoint_seq += 1
    return True


def outline(tx: Tx, thread_id: int) -> Sequence[CheckpointOutline]:
    """Return the thread's checkpoints without their bodies, newest first."""
    query = select(*checkpoints.c["ns", "id", "seq", "parent_id", "is_stub"]).where(
        checkpoints.c.thread_id == thread_id
    )
    return tx.records(CheckpointOutline, query.order_by(checkpoints.c.seq.desc()))


def failed_run(tx: Tx, thread: IdleThread) -> RunRecord | None:
    """Return the thread's last run if it failed, since `retry` could still carry it on."""
    run = tx.get(runs, thread.last_run_id) if thread.last_run_id else None
    return run if run is not None and run.status == RunStatus.FAILED else None


def blob_keys(tx: Tx, thread_id: int) -> list[tuple[int, int]]:
    return [
        (row.chain, row.id) for row in tx.all(select(*blobs.c["chain", "id"]).where(blobs.c.thread_id == thread_id))
    ]


def _where(table: Any, **names: str) -> list[ColumnElement[bool]]:
    return [table.c[column] == bindparam(name) for column, name in {"thread_id": "thread", **names}.items()]


_DROP = Prepared(checkpoints.delete().where(*_where(checkpoints, ns="in_ns", id="checkpoint")))
_STUB = Prepared(checkpoints.update().where(*_where(checkpoints, ns="in_ns", id="checkpoint")))
_DROP_WRITES = Prepared(writes.delete().where(*_where(writes, ns="in_ns", checkpoint_id="checkpoint")))
_DROP_OTHER_WRITES = _DROP_WRITES.statement.where(writes.c.channel.not_in(bindparam("channels", expanding=True)))
_DROP_BLOB = Prepared(blobs.delete().where(*_where(blobs, chain="chain", id="id")))


def drop(tx: Tx, thread_id: int, rows: Sequence[CheckpointOutline]) -> None:
    if keys := [{"thread": thread_id, "in_ns": row.ns, "checkpoint": row.id} for row in rows]:
        _DROP_WRITES.execute(tx.connection, keys)
        _DROP.execute(tx.connection, keys)


def reduce_to_stub(tx: Tx, thread_id: int, row: CheckpointOutline, body: bytes, channels: Collection[str]) -> None:
    key = {"thread": thread_id, "in_ns": row.ns, "checkpoint": row.id}
    tx.execute(_DROP_OTHER_WRITES, **key, channels=list(channels))
    tx.execute(_STUB, **key, body=body, is_stub=True)


def drop_blobs(tx: Tx, thread_id: int, keys: Sequence[tuple[int, int]]) -> None:
    _DROP_BLOB.execute(tx.connection, [{"thread": thread_id, "chain": chain, "id": id} for chain, id in keys])
