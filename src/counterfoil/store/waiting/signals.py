"""Receiving a thread's signals, and finding the one that a wait gets next."""

from typing import Any

from sqlalchemy import ColumnElement, func, select

from counterfoil.core import limits
from counterfoil.core.errors import Conflict
from counterfoil.core.principal import Principal
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.store import schema
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import held_requests, runs, waits
from counterfoil.store.schema import RunRecord, SignalRecord, WaitCallRecord, signals, wait_calls

_NEXT = schema.runs.alias("next_run")
# The run that a signal is for. One that came before its run is for the first that began after it.
_ADDRESSEE = func.coalesce(
    signals.c.run_id,
    select(_NEXT.c.id)
    .where(_NEXT.c.thread_id == signals.c.thread_id, _NEXT.c.created_at >= signals.c.received_at)
    .order_by(_NEXT.c.created_at)
    .limit(1)
    .correlate(signals)
    .scalar_subquery(),
)


def _unused(thread_id: int, run: RunRecord | None) -> ColumnElement[bool]:
    """Match the signals that a run can still use: its own, and those of an unfinished run that it carries on."""
    unused = (signals.c.thread_id == thread_id) & signals.c.spent_at.is_(None)
    if run is None:
        return unused & _ADDRESSEE.is_(None)
    lineage = select(schema.runs.c.id).filter_by(thread_id=thread_id, lineage=run.lineage)
    return unused & _ADDRESSEE.in_(lineage.where(schema.runs.c.status != RunStatus.SUCCEEDED))


def receive(tx: Tx, thread: Thread, name: str, value: Any, request_id: str | None, by: Principal) -> bool:
    """Keep a signal, and wake one call that waits for its name. Return False for a repeat."""
    request = request_id and tx.encryption.digest(f"signal {request_id}")
    if request and _is_repeat(tx, thread, name, value, request):
        return False
    run = _addressee(tx, thread)
    id, run_id = runs.new_id(), run.id if run else None
    awaiting = _longest_waiting(tx, run.id, wait_calls.c.name == name) if run else None
    if not awaiting and tx.all(select(func.count()).where(_unused(thread.id, run)))[0][0] >= limits.UNUSED_SIGNALS:
        raise Conflict(
            f"Thread {thread.name!r} already has {limits.UNUSED_SIGNALS} signals that no wait has used, so this one "
            "was not kept. Check its name, or send it again once the run has used some.",
            code="too_many_signals",
        )
    tx.emit(thread.id, run_id, "signal.received", signal=name, signal_id=id, by=by.id)
    signal = SignalRecord(id, thread.id, thread.event_seq, run_id, name, request, value, tx.now, spent_at=None)
    tx.append(signals, [vars(signal)])
    if awaiting:
        waits.wake(tx, awaiting)
    return True


def pass_on(tx: Tx, run: RunRecord) -> bool:
    """End a parking run's wait for a signal that is there, and return whether it had one.

    A signal wakes only one call, which may time out or never come back for it.
    """
    names = select(signals.c.name).where(_unused(run.thread_id, run))
    if call := _longest_waiting(tx, run.id, wait_calls.c.name.in_(names)):
        waits.remove(tx, call.id)
    return call is not None


def _longest_waiting(tx: Tx, run_id: str, named: ColumnElement[bool]) -> WaitCallRecord | None:
    waiting = select(wait_calls).join(schema.waits, schema.waits.c.subject_id == wait_calls.c.id)
    query = waiting.where(schema.waits.c.run_id == run_id, named)
    return tx.record(WaitCallRecord, query.order_by(wait_calls.c.created_at, wait_calls.c.id).limit(1))


def _is_repeat(tx: Tx, thread: Thread, name: str, value: Any, request: str) -> bool:
    earlier = tx.record(SignalRecord, select(signals).filter_by(thread_id=thread.id, name=name, request_id=request))
    if earlier is not None and earlier.run_id != schema.NO_RUN and earlier.value != value:
        raise Conflict(
            f"This request_id was already used for the signal {name!r} with another value. Use a new request_id.",
            code="request_mismatch",
        )
    return earlier is not None


def _addressee(tx: Tx, thread: Thread) -> RunRecord | None:
    """Return the run that a signal arriving now is for, or None if that run has yet to begin.

    A late signal is not kept for whatever run comes next, which would take it for news of its own business.
    """
    last = runs.get(tx, thread.last_run_id) if thread.last_run_id else None
    if last is not None and last.status in LIVE:
        return last
    if last is None or held_requests.held(tx, thread.id):
        return None
    if last.status == RunStatus.FAILED:  # It may be retried.
        return last
    raise Conflict(
        f"The last run of thread {thread.name!r} has ended, so the signal was not kept. If it is for a new run, "
        "start that first.",
        code="ended",
    )


def oldest_unused(tx: Tx, run: RunRecord, name: str, arrived_by: float | None) -> SignalRecord | None:
    query = select(signals).where(_unused(run.thread_id, run), signals.c.name == name)
    if arrived_by is not None:
        query = query.where(signals.c.received_at <= arrived_by)
    return tx.record(SignalRecord, query.order_by(signals.c.seq).limit(1))


def used_by(tx: Tx, run_id: str) -> list[SignalRecord]:
    """Return the signals that a run's waits were given, oldest first."""
    used = select(wait_calls.c.signal_id).where(wait_calls.c.run_id == run_id)
    return tx.records(SignalRecord, select(signals).where(signals.c.id.in_(used)).order_by(signals.c.seq))
