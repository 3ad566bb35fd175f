"""Removing a thread's oldest runs and events, and at last a deleted thread's own row. `old_runs` says which may go.

Each batch is one transaction, and leaves behind what a late arrival has to find: stubs in the ledger, the digests of
requests and of threads that have paused, signals' request ids, and an event in the place of those that went.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Table, exists, or_, select

from counterfoil.core.erasure import ERASED
from counterfoil.core.run import EVENTS_REMOVED, MCP_RUN
from counterfoil.core.sdk_run import UNFINISHED
from counterfoil.core.values import digest, moment
from counterfoil.store import schema
from counterfoil.store.admin import old_runs
from counterfoil.store.admin.old_runs import Batch, OldRun
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import stubs
from counterfoil.store.runs import mcp_runs, pauses, removed, sdk_runs
from counterfoil.store.runs import runs as run_store
from counterfoil.store.runs import threads as thread_store
from counterfoil.store.schema import NO_RUN, ThreadRecord, approvals, calls, events, legs, runs, signals, threads
from counterfoil.store.undoing import reliance

_DAY = 86400
_ONE_AT_A_TIME = digest("retention")
_BY_RUN: Sequence[Table] = (schema.approvals, schema.questions, schema.wait_calls)
_BY_THREAD_AND_RUN: Sequence[Table] = (schema.undo_lists, schema.children, schema.spans)


def remove_batch(tx: Tx, thread_id: int, seconds: float) -> Batch | None:
    """Remove the thread's next batch of what is older than `seconds`. Return None if the thread itself has gone."""
    tx.lock_digest(_ONE_AT_A_TIME)  # Two threads' effects may have one key, and so one stub.
    if (thread := old_runs.find_thread(tx, thread_id, lock=True)) is None:
        return None
    before = tx.now - seconds
    batch = old_runs.next_batch(tx, thread, before)
    if batch.runs:
        _remove_runs(tx, thread, batch)
        _remove_daily_totals(tx, thread.tenant, before)
    if batch.events:
        _remove_sdk_runs(tx, thread, legs.c.run_id.is_(None) & (legs.c.updated_at <= batch.events[-1].at))
        _remove_events(tx, thread, batch)
    if batch.next_at is None and _can_go(tx, thread):
        _remove_thread(tx, thread)
    elif not batch.has_more:
        look_again(tx, thread.id, seconds, batch.next_at or 0)
    return batch


def look_again(tx: Tx, thread_id: int, seconds: float, oldest_at: float = 0) -> None:
    """Leave a thread until its next record is old. Nothing says when one stops being needed, so that is polled."""
    tx.change(threads, thread_id, oldest_at=max(oldest_at, tx.now - seconds + min(max(seconds / 10, 10), _DAY)))


def _remove_runs(tx: Tx, thread: ThreadRecord, batch: Batch) -> None:
    ids = [run.id for run in batch.runs]
    stubs.make_home(tx)
    requests = (_request_digest(tx, thread, run) for run in batch.runs if run.request_digest is not None)
    removed.note_keys(tx, requests, batch.runs[-1].updated_at)
    if any(run.shape == MCP_RUN and run.request_id for run in batch.runs):
        removed.note_keys(tx, [mcp_runs.key_digest(tx, thread)], batch.runs[-1].updated_at)
    removed.note_until(tx, thread.tenant, max(run.updated_at for run in batch.runs))
    called = _remove_calls(tx, thread, ids)
    _remove_sdk_runs(tx, thread, legs.c.run_id.in_(ids))
    decided = select(approvals.c.id).where(approvals.c.run_id.in_(ids))
    tx.execute(schema.deciders.delete().where(schema.deciders.c.approval_id.in_(decided)))
    for table in _BY_RUN:
        tx.execute(table.delete().where(table.c.run_id.in_(ids)))
    for table in _BY_THREAD_AND_RUN:
        tx.execute(table.delete().where(table.c.thread_id == thread.id, table.c.run_id.in_(ids)))
    _remove_signals(tx, thread, batch.runs)
    tx.execute(schema.spending.delete().filter_by(tenant=thread.tenant).where(schema.spending.c.account.in_(ids)))
    stubs.reduce(tx, batch.effects)
    stubs.tidy(tx, thread.tenant, thread.id, called | {effect.id for effect in batch.effects})
    tx.execute(runs.delete().where(runs.c.id.in_(ids)))
    for imported in (run.begun_elsewhere for run in batch.runs if run.begun_elsewhere):
        # A `goto` may still reach what the other program sent, so the next run tells of the import.
        heir = select(runs.c.id).filter_by(thread_id=thread.id).order_by(runs.c.created_at).limit(1)
        for (id,) in tx.all(heir):
            tx.change(runs, id, begun_elsewhere={**imported, "paused": [], "midway": []})


def _is_in(table: Table, thread: ThreadRecord) -> ColumnElement[bool]:
    """Match a thread's rows without its index, by which SQLite would walk all of a long thread for each batch."""
    return table.c.thread_id + 0 == thread.id


def _request_digest(tx: Tx, thread: ThreadRecord, run: OldRun) -> str:
    id = schema.filled(run.request_id)
    return id if run.request_digest == ERASED else run_store.erased_request(tx, thread.tenant, id)


def _remove_calls(tx: Tx, thread: ThreadRecord, run_ids: Collection[str]) -> set[str]:
    """Delete these runs' calls, and return the ids of their effects.

    A call stays, under no run, for as long as the model of this thread or of a copy is told that its effect was undone.
    """
    is_concerned = or_(threads.c.id == thread.id, old_runs.is_copy_of(thread))
    listeners = select(threads).where(is_concerned, threads.c.undone_at.is_not(None), threads.c.deleted_at.is_(None))
    readers = tx.records(ThreadRecord, listeners) if thread.undone_at is not None else ()
    told = {it.id for reader in readers for it in reliance.untold_in(tx, reader)}
    ours = _is_in(calls, thread) & calls.c.run_id.in_([*run_ids, NO_RUN])
    called = {row.effect_id for row in tx.all(select(calls.c.effect_id).where(ours))}
    if told:
        tx.execute(calls.update().where(ours, calls.c.effect_id.in_(told)).values(run_id=NO_RUN, tool_call_id=None))
    tx.execute(calls.delete().where(ours, calls.c.effect_id.not_in(told)))
    return called


def _remove_sdk_runs(tx: Tx, thread: ThreadRecord, which: ColumnElement[bool]) -> None:
    ours = _is_in(legs, thread) & legs.c.status.not_in(UNFINISHED) & which
    if not (rows := tx.all(select(*legs.c["id", "options", "updated_at"]).where(ours))):
        return
    keys = (sdk_runs.request_id(row.id) for row in rows if row.options.get("chosen_id") == row.id)
    digests = (run_store.erased_request(tx, thread.tenant, key) for key in keys)
    removed.note_keys(tx, digests, max(row.updated_at for row in rows))
    ids, stream = [row.id for row in rows], schema.stream
    tx.execute(stream.delete().where(stream.c.thread_id == thread.id, stream.c.leg_id.in_(ids)))
    tx.execute(legs.delete().where(legs.c.id.in_(ids)))


def _remove_signals(tx: Tx, thread: ThreadRecord, old: Sequence[OldRun]) -> None:
    """Delete the signals that were for these runs, or that came before them. One with a `request_id` keeps that."""
    came_first = signals.c.run_id.is_(None) & (signals.c.received_at <= old[-1].created_at)
    for ours in (signals.c.run_id.in_([run.id for run in old]), came_first & _is_in(signals, thread)):
        tx.execute(signals.delete().where(ours, signals.c.request_id.is_(None)))
        tx.execute(signals.update().where(ours).values(run_id=NO_RUN, value=None, spent_at=tx.now))


def _remove_daily_totals(tx: Tx, tenant: str, before: float) -> None:
    day, account = moment(min(before, tx.now - _DAY)).date().isoformat(), schema.spending.c.account
    is_old = account.between("2000-01-01", day) & account.like("____-__-__") & (account != day)
    tx.execute(schema.spending.delete().where(schema.spending.c.tenant == tenant, is_old))


def _remove_events(tx: Tx, thread: ThreadRecord, batch: Batch) -> None:
    """Put one event in the place of the last that goes, so that any cursor before it is told what it has missed."""
    last = batch.events[-1]
    pauses.note_removed(tx, thread, {event.kind: event.at for event in batch.events})
    removed.note_until(tx, thread.tenant, last.at)
    tx.execute(events.delete().where(events.c.thread_id == thread.id, events.c.seq <= last.seq))
    data = {"message": f"Retention has removed this thread's events up to number {last.seq}."}
    tx.append(events, [vars(schema.EventRecord(thread.id, last.seq, None, EVENTS_REMOVED, data, last.at))])


def _can_go(tx: Tx, thread: ThreadRecord) -> bool:
    """Return whether a thread is deleted, and is not the way by which an erasure would find something."""
    if thread.deleted_at is None:
        return False
    erasures = schema.erasures
    reasons = (
        exists().where(old_runs.is_copy_of(thread)),
        exists().where(schema.memories.c.written_in == thread.id),
        exists().where(schema.outbox.c.thread_id == thread.id),
        exists().where(runs.c.thread_id == thread.id),
        exists().where(
            erasures.c.tenant == thread.tenant, erasures.c.finished_at.is_(None), erasures.c.started_at > tx.now - _DAY
        ),
        # SQLite would give the highest id out again, and a follower of this thread would then read the new one.
        ~exists().where(threads.c.id > thread.id),
    )
    return not tx.all(select(or_(*reasons)))[0][0]


def _remove_thread(tx: Tx, thread: ThreadRecord) -> None:
    stubs.tidy(tx, thread.tenant, thread.id, _remove_calls(tx, thread, ()))
    for table in (*thread_store.DISPOSABLE, schema.children, schema.labels, events):
        tx.execute(table.delete().where(table.c.thread_id == thread.id))
    stubs.leave(tx, thread.id)
    tx.execute(threads.delete().where(threads.c.id == thread.id))
