"""Choosing the runs and events that retention may remove. `remove_runs` removes them.

A thread loses its record from the beginning, and never from the middle: a run that is still needed keeps all that came
after it. Every run that a checkpoint belongs to is needed. So wherever a fork, a retry or an edit can begin, all that
was sent since then is on record.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Table,
    Text,
    and_,
    bindparam,
    exists,
    false,
    func,
    or_,
    select,
    text,
    type_coerce,
    union_all,
)

from counterfoil.core.effect import OPEN
from counterfoil.core.run import EVENTS_REMOVED, LIVE, THREAD_CREATED, RunStatus
from counterfoil.store.db.prepared import Prepared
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
THREADS, _RUNS, _EVENTS = 25, 25, 500
_DUE = 500
_NEXT_EVENTS = Prepared(
    select(*events.c["seq", "run_id", "kind", "at"])
    .where(events.c.thread_id == bindparam("thread_id"), events.c.seq > bindparam("after"))
    .where(events.c.kind != EVENTS_REMOVED)
    .order_by(events.c.seq)
    .limit(bindparam("rows", type_=BigInteger))
)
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
    thread_id: int
    lineage: str
    shape: str
    request_id: str | None
    request_digest: str | None
    begun_elsewhere: dict[str, Any] | None
    created_at: float
    updated_at: float


@dataclass(frozen=True)
class Batch:
    """What one transaction takes of one thread."""

    thread: ThreadRecord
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
    return [row.id for row in tx.all(query.limit(_DUE))]


def page(tx: Tx, before: float, below: int) -> list[int]:
    """Return the next few of all the threads that were made before this time. Copies come before their originals."""
    query = select(threads.c.id).where(threads.c.id.between(NO_THREAD + 1, below - 1), threads.c.created_at < before)
    return [row.id for row in tx.all(query.order_by(threads.c.id.desc()).limit(THREADS))]


def find_threads(tx: Tx, ids: Collection[int], *, lock: bool) -> list[ThreadRecord]:
    query = select(threads).where(threads.c.id.in_(list(ids))).order_by(threads.c.id)
    return tx.records(ThreadRecord, query.with_for_update(key_share=True) if lock else query)


def count(tx: Tx, before: float) -> int:
    """Return how many runs ended before this time."""
    ended = runs.c.thread_id != NO_THREAD, runs.c.status.not_in(LIVE), runs.c.updated_at < before
    return int(tx.all(select(func.count()).where(*ended))[0][0])


def is_copy_of(thread: ThreadRecord) -> ColumnElement[bool]:
    if not thread.was_copied:
        return false()
    ancestors = type_coerce(threads.c.ancestors, Text)
    is_listed = or_(*(ancestors.like(f"%{start}{thread.id}{end}%") for start in "[," for end in ",]"))
    is_in_tenant = threads.c.tenant.concat("") == thread.tenant  # Or SQLite would walk all of the tenant's threads.
    return and_(is_in_tenant, threads.c.ancestors.is_not(None), is_listed)


def has_copy(tx: Tx, thread: ThreadRecord) -> bool:
    return bool(thread.was_copied and tx.first(select(threads.c.id).where(is_copy_of(thread)).limit(1)))


def next_batches(tx: Tx, cursors: Mapping[int, int], before: float, foreseen: Foreseen | None = None) -> list[Batch]:
    """Return what can go first of each thread, past its cursor. Unless this is a dry run, lock all of that.

    Most threads are short, so they are taken together, in the same few statements however many they are.
    """
    found = find_threads(tx, cursors, lock=foreseen is None)
    offered = _old_events(tx, found, cursors, before)
    ids = {event.run_id for it in offered for event in it.events}
    columns = (runs.c[name] for name in OldRun.__annotations__)
    old = tx.records(OldRun, select(*columns).where(runs.c.id.in_(ids)).order_by(runs.c.created_at))
    sent = stubs.outlines(tx, effects.c.run_id.in_(ids), lock=foreseen is None) if old else []
    needed = _needed(tx, found, old, sent, before, foreseen or Foreseen()) if old else set()

    def up_to_needed(offer: Batch) -> Batch:
        going = list(takewhile(lambda event: event.run_id not in needed, offer.events))
        if [event.kind for event in going] == [THREAD_CREATED]:  # Its stand-in would tell of a loss, and save nothing.
            going = []
        gone = {event.run_id for event in going}
        if len(going) < len(offer.events):
            offer = replace(offer, events=going, next_at=offer.events[len(going)].at, has_more=False)
        return replace(
            offer, runs=[it for it in old if it.id in gone], effects=[it for it in sent if it.run_id in gone]
        )

    return list(map(up_to_needed, offered))


def _old_events(tx: Tx, found: Sequence[ThreadRecord], cursors: Mapping[int, int], before: float) -> list[Batch]:
    """Return each thread's first events that are old enough, as far as one transaction has room for them."""
    # A request that never became a run goes with its events, and its webhook is made from it.
    waiting = select(outbox.c.thread_id, func.min(outbox.c.created_at)).where(outbox.c.thread_id.in_(list(cursors)))
    unsent = {row[0]: row[1] for row in tx.all(waiting.group_by(outbox.c.thread_id))}
    offered, run_ids, room = [], set[str](), _EVENTS
    for thread in found:
        taken: list[EventOutline] = []
        stays, until = None, min(before, unsent.get(thread.id, before))
        for event in tx.records(
            EventOutline, _NEXT_EVENTS, thread_id=thread.id, after=cursors[thread.id], rows=room + 1
        ):
            is_new_run = event.run_id is not None and event.run_id not in run_ids
            if event.at >= until or not room or (is_new_run and len(run_ids) == _RUNS):
                stays = event
                break
            taken.append(event)
            run_ids.update(filter(None, [event.run_id]))
            room -= 1
        next_at = None if stays is None else stays.at
        offered.append(Batch(thread, taken, (), (), next_at, has_more=next_at is not None and next_at < until))
    return offered


def _needed(
    tx: Tx,
    found: Sequence[ThreadRecord],
    old: Sequence[OldRun],
    sent: Sequence[stubs.Outline],
    before: float,
    foreseen: Foreseen,
) -> set[str]:
    """Return the ids of those runs that must stay."""
    forks = select(*runs.c["id", "lineage"]).where(text(IS_FORK), runs.c.lineage.in_({run.lineage for run in old}))
    lineages = {run.id: run.lineage for run in old} | {row.id: row.lineage for row in tx.all(forks)}
    needed = _in_use(tx, lineages, before, foreseen) | _being_undone(tx, found, sent, before)

    # One statement finds the copies and their rows, since a copy can be copied without its original's lock.
    ours = select(threads.c.id).where(threads.c.id.in_([thread.id for thread in found]))
    family = union_all(ours, *(select(threads.c.id).where(is_copy_of(it)) for it in found if it.was_copied))
    authors = select(*checkpoints.c["thread_id", "run_id"]).where(checkpoints.c.thread_id.in_(family), _IS_IN_HISTORY)
    for thread_id, run_id in tx.all(authors.where(checkpoints.c.run_id.in_(list(lineages))).distinct()):
        if thread_id not in foreseen.deleted and run_id in foreseen.authors.get(thread_id, {run_id}):
            needed.add(run_id)

    # A live run that undoes or redoes work may show a person anything that its thread has sent.
    looks_back = status_in(runs, LIVE), or_(runs.c.redo_from.is_not(None), runs.c.undoing.is_not(None))
    looking = select(*threads.c["id", "ancestors"]).join_from(runs, threads).where(runs.c.thread_id.in_(family))
    watched = {id for row in tx.all(looking.where(*looks_back)) for id in (row.id, *(row.ancestors or ()))}
    needed |= {run.id for run in old if run.thread_id in watched}

    # A copy learns from an imported run what another program may have sent, and in a deleted thread that has no heir.
    for thread in (it for it in found if it.was_copied and (it.deleted_at is not None or it.id in foreseen.deleted)):
        imported = {run.id for run in old if run.thread_id == thread.id and run.begun_elsewhere}
        if imported and has_copy(tx, thread):
            needed |= imported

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
    is_open = or_(status_in(effects, OPEN), effects.c.updated_at >= before, _is_unsent(effects))
    is_awaited = exists().where(waits.c.subject_id == effects.c.id)
    is_relied_on = exists().where(
        calls.c.effect_id == effects.c.id, caller.c.id == calls.c.run_id, _is_current(caller, before)
    )
    is_busy = or_(
        _is_current(runs, before),
        _is_unsent(runs),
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


def _is_unsent(table: Table) -> ColumnElement[bool]:
    """Match what a waiting webhook or notice may be about, since that is made from the records when it is sent."""
    return exists().where(outbox.c.thread_id == table.c.thread_id, outbox.c.created_at <= table.c.updated_at)


def _is_current(run: Any, before: float) -> ColumnElement[bool]:
    return or_(run.c.status.in_(LIVE), run.c.updated_at >= before)


def _being_undone(tx: Tx, found: Sequence[ThreadRecord], sent: Sequence[stubs.Outline], before: float) -> set[str]:
    """Return the runs of those effects whose undo is under way, or was tried lately."""
    senders = {effect.id: effect.run_id for effect in sent if effect.has_key}
    tenants = {thread.id: thread.tenant for thread in found}
    identities = [stubs.undo_identity(tx, tenants[it.thread_id], it.id) for it in sent if it.has_key]
    undos = select(effects.c.undoes).join_from(effects, runs).where(effects.c.identity.in_(identities))
    is_current = or_(status_in(effects, OPEN), effects.c.updated_at >= before, _is_current(runs, before))
    return {senders[row.undoes] for row in tx.all(undos.where(is_current))} if senders else set()
