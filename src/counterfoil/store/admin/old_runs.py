"""Choosing the runs and events that retention may remove. `remove_runs` removes them.

A thread loses its record from the beginning, and never from the middle: a run that is still needed keeps all that came
after it. Every run that a checkpoint belongs to is needed. So wherever a fork, a retry or an edit can begin, all that
was sent since then is on record.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, Text, and_, exists, func, or_, select, text, type_coerce

from counterfoil.core.effect import OPEN
from counterfoil.core.run import EVENTS_REMOVED, LIVE, RunStatus
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import stubs
from counterfoil.store.runs import parents
from counterfoil.store.schema import (
    NO_THREAD,
    ThreadRecord,
    calls,
    checkpoints,
    effects,
    events,
    legs,
    outbox,
    runs,
    status_in,
    threads,
    waits,
)
from counterfoil.store.schema.threads_and_runs import IS_FORK
from counterfoil.store.streams import spans

# One transaction's share. A run goes whole, however many effects it has.
_EVENTS, _RUNS = 500, 25
_PAGE = 100
_IS_IN_HISTORY = (checkpoints.c.ns == "") & checkpoints.c.is_stub.is_(None)


@dataclass(frozen=True)
class EventOutline:
    seq: int
    run_id: str | None
    kind: str
    at: float


@dataclass(frozen=True)
class OldRun:
    id: str
    lineage: str
    shape: str
    request_id: str | None
    request_digest: str | None
    begun_elsewhere: dict[str, Any] | None
    created_at: float
    updated_at: float


@dataclass(frozen=True)
class Batch:
    events: Sequence[EventOutline]
    runs: Sequence[OldRun]
    effects: Sequence[stubs.Outline]
    next_at: float | None
    """The time of the thread's first event that stays, if any does."""
    has_more: bool


@dataclass
class Foreseen:
    """What a dry run takes as done, since deleting and pruning threads is what frees their runs."""

    deleted: set[int] = field(default_factory=set)
    authors: dict[int, set[str | None]] = field(default_factory=dict)
    """For each thread that would lose checkpoints, the runs that would still have some there."""


def due(tx: Tx, before: float) -> list[int]:
    """Return some of the threads that may have something from before this time."""
    query = select(threads.c.id).where(threads.c.oldest_at < before).order_by(threads.c.oldest_at)
    return [row.id for row in tx.all(query.limit(_PAGE))]


def page(tx: Tx, before: float, below: int) -> list[int]:
    """Return the next page of all the threads that were made before this time. Copies come before their originals."""
    query = select(threads.c.id).where(threads.c.id.between(NO_THREAD + 1, below - 1), threads.c.created_at < before)
    return [row.id for row in tx.all(query.order_by(threads.c.id.desc()).limit(_PAGE))]


def find_thread(tx: Tx, thread_id: int, *, lock: bool = False) -> ThreadRecord | None:
    query = select(threads).where(threads.c.id == thread_id)
    return tx.record(ThreadRecord, query.with_for_update(key_share=True) if lock else query)


def count(tx: Tx, before: float) -> int:
    """Return how many runs ended before this time."""
    ended = runs.c.thread_id != NO_THREAD, runs.c.status.not_in(LIVE), runs.c.updated_at < before
    return int(tx.all(select(func.count()).where(*ended))[0][0])


def is_copy_of(thread: ThreadRecord) -> ColumnElement[bool]:
    ancestors = type_coerce(threads.c.ancestors, Text)
    is_listed = or_(*(ancestors.like(f"%{start}{thread.id}{end}%") for start in "[," for end in ",]"))
    is_in_tenant = threads.c.tenant.concat("") == thread.tenant  # Or SQLite would walk all of the tenant's threads.
    return and_(is_in_tenant, threads.c.ancestors.is_not(None), is_listed)


def next_batch(tx: Tx, thread: ThreadRecord, before: float, after: int = 0, foreseen: Foreseen | None = None) -> Batch:
    """Return what can go first, past the event `after`. Unless this is a dry run, the thread must be locked."""
    # A webhook or a notice is made from its run's records when it is sent.
    unsent = tx.all(select(func.min(outbox.c.created_at)).where(outbox.c.thread_id == thread.id))[0][0]
    before = before if unsent is None else min(before, unsent)
    query = select(*events.c["seq", "run_id", "kind", "at"]).where(events.c.thread_id == thread.id)
    query = query.where(events.c.seq > after, events.c.kind != EVENTS_REMOVED)
    ahead = tx.records(EventOutline, query.order_by(events.c.seq).limit(_EVENTS + 1))
    old = list(takewhile(lambda event: event.at < before, ahead[:_EVENTS]))
    ids = list(dict.fromkeys(event.run_id for event in old if event.run_id))
    ids, later = ids[:_RUNS], set(ids[_RUNS:])
    columns = (runs.c[name] for name in OldRun.__annotations__)
    found = tx.records(OldRun, select(*columns).where(runs.c.id.in_(ids)).order_by(runs.c.created_at)) if ids else []
    sent = stubs.outlines(tx, effects.c.run_id.in_(ids), lock=foreseen is None) if found else []
    needed = _needed(tx, thread, found, sent, before, foreseen or Foreseen()) if found else set()
    going = list(takewhile(lambda event: event.run_id not in needed and event.run_id not in later, old))
    gone, stays = {event.run_id for event in going}, next(iter(ahead[len(going) :]), None)
    return Batch(
        going,
        [run for run in found if run.id in gone],
        [effect for effect in sent if effect.run_id in gone],
        None if stays is None else stays.at,
        has_more=stays is not None and (len(going) == _EVENTS or stays.run_id in later),
    )


def _needed(
    tx: Tx,
    thread: ThreadRecord,
    old: Sequence[OldRun],
    sent: Sequence[stubs.Outline],
    before: float,
    foreseen: Foreseen,
) -> set[str]:
    """Return the ids of those runs that must stay."""
    # One statement finds the copies and their rows, since a copy can be copied without this thread's lock.
    family = select(threads.c.id).where(is_copy_of(thread)).union_all(select(threads.c.id).filter_by(id=thread.id))
    looks_back = or_(runs.c.redo_from.is_not(None), runs.c.undoing.is_not(None))
    if tx.first(select(runs.c.id).where(runs.c.thread_id.in_(family), status_in(runs, LIVE), looks_back).limit(1)):
        return {run.id for run in old}
    forks = select(*runs.c["id", "lineage"]).where(text(IS_FORK), runs.c.lineage.in_({run.lineage for run in old}))
    lineages = {run.id: run.lineage for run in old} | {row.id: row.lineage for row in tx.all(forks)}
    needed = _in_use(tx, lineages, before, foreseen) | _being_undone(tx, thread, sent, before)
    authors = select(*checkpoints.c["thread_id", "run_id"]).where(checkpoints.c.thread_id.in_(family), _IS_IN_HISTORY)
    for thread_id, run_id in tx.all(authors.where(checkpoints.c.run_id.in_(lineages)).distinct()):
        if thread_id not in foreseen.deleted and run_id in foreseen.authors.get(thread_id, {run_id}):
            needed.add(run_id)
    # A copy finds here what its imported past may have sent.
    if (imported := {run.id for run in old if run.begun_elsewhere}) and len(tx.all(family)) > 1:
        needed |= imported if thread.deleted_at is not None or thread.id in foreseen.deleted else set()
    # A fork has its ancestors' budget, and may undo their effects.
    needed_lineages = {lineages[id] for id in needed}
    return {run.id for run in old if run.lineage in needed_lineages}


def authors_but_for(tx: Tx, thread_id: int, ids: Collection[str]) -> set[str | None]:
    """Return the runs that would have checkpoints in the thread's history without these."""
    query = select(*checkpoints.c["id", "run_id"]).where(checkpoints.c.thread_id == thread_id, _IS_IN_HISTORY)
    return {row.run_id for row in tx.all(query) if row.id not in ids}


def _in_use(tx: Tx, ids: Collection[str], before: float, foreseen: Foreseen) -> set[str]:
    """Return those of these runs that are unfinished or recent, or whose records something else is waiting to read."""
    caller = runs.alias()
    is_open = or_(status_in(effects, OPEN), effects.c.updated_at >= before)
    is_awaited = exists().where(waits.c.subject_id == effects.c.id)
    is_relied_on = exists().where(
        calls.c.effect_id == effects.c.id, caller.c.id == calls.c.run_id, _is_current(caller, before)
    )
    is_busy = or_(
        _is_current(runs, before),
        exists().where(waits.c.run_id == runs.c.id),
        exists().where(effects.c.run_id == runs.c.id, or_(is_open, is_awaited, is_relied_on)),
    )
    needed = {row.id for row in tx.all(select(runs.c.id).where(runs.c.id.in_(ids), is_busy))}

    # These reasons end with the thread's deletion.
    is_rejoinable = exists().where(legs.c.run_id == runs.c.id, or_(legs.c.parts_until > tx.now, parents.IS_AWAITED))
    is_shown = or_(threads.c.last_run_id == runs.c.id, is_rejoinable, spans.await_export(tx))
    shown = select(*runs.c["id", "thread_id"]).join_from(runs, threads).where(runs.c.id.in_(ids), is_shown)
    needed |= {row.id for row in tx.all(shown) if row.thread_id not in foreseen.deleted}
    may_retry = (
        select(effects.c.run_id, caller.c.thread_id)
        .join_from(effects, calls)
        .join(caller, caller.c.id == calls.c.run_id)
        .join(threads, (threads.c.id == caller.c.thread_id) & (threads.c.last_run_id == caller.c.id))
        .where(effects.c.run_id.in_(ids), caller.c.status == RunStatus.FAILED)
    )
    return needed | {row.run_id for row in tx.all(may_retry) if row.thread_id not in foreseen.deleted}


def _is_current(run: Any, before: float) -> ColumnElement[bool]:
    return or_(run.c.status.in_(LIVE), run.c.updated_at >= before)


def _being_undone(tx: Tx, thread: ThreadRecord, sent: Sequence[stubs.Outline], before: float) -> set[str]:
    """Return the runs of those effects whose undo is under way, or was tried lately."""
    senders = {effect.id: effect.run_id for effect in sent if effect.has_key}
    undos = select(effects.c.undoes).join_from(effects, runs)
    undos = undos.where(effects.c.identity.in_(stubs.undo_identities(tx, thread.tenant, senders)))
    is_current = or_(status_in(effects, OPEN), effects.c.updated_at >= before, _is_current(runs, before))
    return {senders[row.undoes] for row in tx.all(undos.where(is_current))} if senders else set()
