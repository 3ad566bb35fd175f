"""Removing threads' oldest runs and events, and at last a deleted thread's own row. `old_runs` says which may go.

Each transaction leaves behind what a late arrival has to find: stubs in the ledger, the digests of
requests and of threads that have paused, signals' request ids, and an event in the place of those that went.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Table, bindparam, exists, or_, select

from counterfoil.core.erasure import ERASED
from counterfoil.core.run import EVENTS_REMOVED, MCP_RUN
from counterfoil.core.sdk_run import UNFINISHED
from counterfoil.core.values import digest, moment
from counterfoil.store import schema
from counterfoil.store.admin import old_runs
from counterfoil.store.admin.old_runs import Batch, OldRun
from counterfoil.store.db.prepared import Prepared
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
_DROP_EVENTS = Prepared(events.delete().where(events.c.thread_id == bindparam("id"), events.c.seq <= bindparam("last")))


def remove_next(tx: Tx, thread_ids: Collection[int], seconds: float) -> list[Batch]:
    """Remove one transaction's share of what these threads have that is older than `seconds`, and return it."""
    tx.lock_digest(_ONE_AT_A_TIME)  # Two threads' effects may have one key, and so one stub.
    batches = old_runs.next_batches(tx, dict.fromkeys(thread_ids, 0), tx.now - seconds)
    gone = set[int]()
    for tenant in sorted({it.thread.tenant for it in batches}):
        ours = [it for it in batches if it.thread.tenant == tenant]
        if with_runs := [it for it in ours if it.runs]:
            _remove_runs(tx, tenant, with_runs)
            _remove_daily_totals(tx, tenant, tx.now - seconds)
        if with_events := [it for it in ours if it.events]:
            _remove_events(tx, tenant, with_events)
        if empty := [it.thread for it in ours if it.next_at is None and it.thread.deleted_at is not None]:
            gone |= _remove_threads(tx, tenant, _unneeded(tx, empty))
    for it in batches:
        if not it.has_more and it.thread.id not in gone:
            look_again(tx, it.thread.id, seconds, it.next_at or 0)
    return batches


def look_again(tx: Tx, thread_id: int, seconds: float, oldest_at: float = 0) -> None:
    """Leave a thread until its next record is old. Nothing says when one stops being needed, so that is polled."""
    tx.change(threads, thread_id, oldest_at=max(oldest_at, tx.now - seconds + min(max(seconds / 10, 10), _DAY)))


def _remove_runs(tx: Tx, tenant: str, batches: Sequence[Batch]) -> None:
    old, sent = [run for it in batches for run in it.runs], [effect for it in batches for effect in it.effects]
    ids, theirs, until = [run.id for run in old], [it.thread for it in batches], max(run.updated_at for run in old)
    stubs.make_home(tx)
    keys = [_request_digest(tx, tenant, run) for run in old if run.request_digest is not None]
    for it in batches:
        # An erased run no longer says whether its client sent a key.
        if any(run.shape == MCP_RUN and (run.request_id or it.thread.erased_at) for run in it.runs):
            keys.append(mcp_runs.key_digest(tx, it.thread))
    removed.note_keys(tx, keys, until)
    removed.note_until(tx, tenant, until)
    reliance.note_shared(tx, ids)
    called = _remove_calls(tx, theirs, ids)
    _remove_sdk_runs(tx, tenant, legs.c.run_id.in_(ids))
    decided = select(approvals.c.id).where(approvals.c.run_id.in_(ids))
    tx.execute(schema.deciders.delete().where(schema.deciders.c.approval_id.in_(decided)))
    for table in _BY_RUN:
        tx.execute(table.delete().where(table.c.run_id.in_(ids)))
    for table in _BY_THREAD_AND_RUN:
        tx.execute(table.delete().where(table.c.thread_id.in_([it.id for it in theirs]), table.c.run_id.in_(ids)))
    _remove_signals(tx, theirs, ids)
    tx.execute(schema.spending.delete().filter_by(tenant=tenant).where(schema.spending.c.account.in_(ids)))
    stubs.reduce(tx, sent)
    stubs.tidy(tx, tenant, called | {effect.id for effect in sent})
    tx.execute(runs.delete().where(runs.c.id.in_(ids)))
    for run in (it for it in old if it.begun_elsewhere):
        # A `goto` may still reach what the other program sent, so the next run tells of the import.
        heir = select(runs.c.id).filter_by(thread_id=run.thread_id).order_by(runs.c.created_at).limit(1)
        for (id,) in tx.all(heir):
            tx.change(runs, id, begun_elsewhere={**schema.filled(run.begun_elsewhere), "paused": [], "midway": []})


def _is_in(table: Table, theirs: Sequence[ThreadRecord]) -> ColumnElement[bool]:
    """Match threads' rows without their index, by which SQLite would walk all of a long thread for each batch."""
    return (table.c.thread_id + 0).in_([thread.id for thread in theirs])


def _request_digest(tx: Tx, tenant: str, run: OldRun) -> str:
    id = schema.filled(run.request_id)
    return id if run.request_digest == ERASED else run_store.erased_request(tx, tenant, id)


def _remove_calls(tx: Tx, theirs: Sequence[ThreadRecord], run_ids: Collection[str]) -> set[str]:
    """Delete these runs' calls, and return the ids of their effects.

    A call stays, under no run, for as long as the model of its thread or of a copy is told that its effect was undone.
    """
    ours, kept = _is_in(calls, theirs) & calls.c.run_id.in_([*run_ids, NO_RUN]), []
    called = {row.effect_id for row in tx.all(select(calls.c.effect_id).where(ours))}
    for thread in (it for it in theirs if it.undone_at is not None):
        readers = [thread, *tx.records(ThreadRecord, select(threads).where(old_runs.is_copy_of(thread)))]
        told = {it.id for reader in readers if reader.deleted_at is None for it in reliance.untold_in(tx, reader)}
        kept.append(_is_in(calls, [thread]) & calls.c.effect_id.in_(told))
        tx.execute(calls.update().where(ours, kept[-1]).values(run_id=NO_RUN, tool_call_id=None))
    if called:
        tx.execute(calls.delete().where(ours, *(~it for it in kept)))
    return called


def _remove_sdk_runs(tx: Tx, tenant: str, which: ColumnElement[bool]) -> None:
    query = select(*legs.c["id", "thread_id", "options", "updated_at"]).where(which, legs.c.status.not_in(UNFINISHED))
    if not (rows := tx.all(query)):
        return
    keys = (sdk_runs.request_id(row.id) for row in rows if row.options.get("chosen_id") == row.id)
    digests = (run_store.erased_request(tx, tenant, key) for key in keys)
    removed.note_keys(tx, digests, max(row.updated_at for row in rows))
    ids, stream = [row.id for row in rows], schema.stream
    tx.execute(stream.delete().where(stream.c.thread_id.in_({row.thread_id for row in rows}), stream.c.leg_id.in_(ids)))
    tx.execute(legs.delete().where(legs.c.id.in_(ids)))


def _remove_signals(tx: Tx, theirs: Sequence[ThreadRecord], run_ids: Collection[str]) -> None:
    """Delete the signals that were for these runs, or that came before them. One with a `request_id` keeps that."""
    is_followed = exists().where(
        runs.c.id.in_(run_ids), runs.c.thread_id == signals.c.thread_id, runs.c.created_at >= signals.c.received_at
    )
    for ours in (signals.c.run_id.in_(run_ids), signals.c.run_id.is_(None) & _is_in(signals, theirs) & is_followed):
        tx.execute(signals.delete().where(ours, signals.c.request_id.is_(None)))
        tx.execute(signals.update().where(ours).values(run_id=NO_RUN, value=None, spent_at=tx.now))


def _remove_daily_totals(tx: Tx, tenant: str, before: float) -> None:
    day, account = moment(min(before, tx.now - _DAY)).date().isoformat(), schema.spending.c.account
    is_old = account.between("2000-01-01", day) & account.like("____-__-__") & (account != day)
    tx.execute(schema.spending.delete().where(schema.spending.c.tenant == tenant, is_old))


def _remove_events(tx: Tx, tenant: str, batches: Sequence[Batch]) -> None:
    """Put one event in the place of the last that goes, so that any cursor before it is told what it has missed."""
    removed.note_until(tx, tenant, max(it.events[-1].at for it in batches))
    for it in batches:
        id, last = it.thread.id, it.events[-1]
        pauses.note_removed(tx, it.thread, kinds := {event.kind: event.at for event in it.events})
        if "request.dropped" in kinds:  # It never became a run.
            _remove_sdk_runs(
                tx, tenant, legs.c.run_id.is_(None) & _is_in(legs, [it.thread]) & (legs.c.updated_at <= last.at)
            )
        tx.execute(_DROP_EVENTS, id=id, last=last.seq)
        data = {"message": f"Retention has removed this thread's events up to number {last.seq}."}
        tx.append(events, [vars(schema.EventRecord(id, last.seq, None, EVENTS_REMOVED, data, last.at))])


def _unneeded(tx: Tx, deleted: Sequence[ThreadRecord]) -> list[ThreadRecord]:
    """Return those deleted threads that are not the way by which an erasure would find something."""
    erasures, other = schema.erasures, threads.alias()
    is_being_erased = erasures.c.finished_at.is_(None), erasures.c.started_at > tx.now - _DAY
    is_needed = or_(
        exists().where(schema.memories.c.written_in == threads.c.id),
        exists().where(schema.outbox.c.thread_id == threads.c.id),
        exists().where(runs.c.thread_id == threads.c.id),
        exists().where(erasures.c.tenant == threads.c.tenant, *is_being_erased),
        # SQLite would give the highest id out again, and a follower of this thread would then read the new one.
        ~exists().where(other.c.id > threads.c.id),
    )
    query = select(threads.c.id).where(threads.c.id.in_([it.id for it in deleted]), ~is_needed)
    free = {row.id for row in tx.all(query)}
    return [it for it in deleted if it.id in free and not old_runs.has_copy(tx, it)]


def _remove_threads(tx: Tx, tenant: str, theirs: Sequence[ThreadRecord]) -> set[int]:
    if ids := {thread.id for thread in theirs}:
        stubs.tidy(tx, tenant, _remove_calls(tx, theirs, ()))
        for table in (*thread_store.DISPOSABLE, schema.children, schema.labels, events):
            tx.execute(table.delete().where(table.c.thread_id.in_(ids)))
        stubs.leave(tx, ids)
        tx.execute(threads.delete().where(threads.c.id.in_(ids)))
    return ids
