"""Beginning and ending one call of `sleep` or `wait_for`.

A signal or a deadline only wakes the run. The outcome is decided here, by the run's own leg and under its thread's
lock, from the times on record. So it does not depend on which of the two was noticed first.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select

from counterfoil.core import limits
from counterfoil.core.action import Site
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import WaitKind
from counterfoil.core.values import moment
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, waits
from counterfoil.store.schema import RunRecord, SignalRecord, WaitCallRecord, WaitCallStatus, filled, gaps, wait_calls
from counterfoil.store.streams import outbox
from counterfoil.store.waiting import redone, signals


@dataclass(frozen=True)
class Request:
    """What a call asks for. With neither a duration nor a time, it waits for as long as it takes."""

    kind: WaitKind
    name: str | None = None
    seconds: float | None = None
    until: float | None = None


@dataclass(frozen=True)
class Progress:
    call: WaitCallRecord
    signal: SignalRecord | None = None
    """The one that the call received or, while it is pending, the one that it is offered."""


def in_scope(tx: Tx, thread_id: int, scope: str, request: Request) -> list[Progress]:
    """Return the calls of this kind and name that earlier attempts of a task made, in their order."""
    query = select(wait_calls).filter_by(thread_id=thread_id, scope=scope, kind=request.kind, name=request.name)
    found = tx.records(WaitCallRecord, query.order_by(wait_calls.c.position, wait_calls.c.created_at))
    return [_as_stored(tx, call) for call in found]


def _as_stored(tx: Tx, call: WaitCallRecord) -> Progress:
    return Progress(call, tx.get(schema.signals, call.signal_id) if call.signal_id else None)


def take_over(
    tx: Tx, run: RunRecord, request: Request, site: Site, fits: Callable[[WaitCallRecord], bool]
) -> Progress | None:
    """Move here the wait that a failed attempt made. A retry runs its tasks and subgraphs anew, under other ids."""
    if site.redoes is None:
        return None
    query = select(wait_calls).filter_by(thread_id=run.thread_id, node=site.node, kind=request.kind, name=request.name)
    for call in tx.records(WaitCallRecord, query.order_by(wait_calls.c.created_at, wait_calls.c.position)):
        if site.redoes(call.path) and fits(call):
            tx.change(wait_calls, call.id, scope=site.scope, position=site.ordinal, path=site.path)
            return advance(tx, run, call.id)
    return None


def begin(tx: Tx, run: RunRecord, request: Request, site: Site, callers: list[Any], asked: str) -> Progress:
    deadline = request.until if request.seconds is None else tx.now + request.seconds
    if deadline is not None and deadline > tx.now + limits.TIMER_DAYS * 86400:
        raise InvalidInput(
            f"A wait can end at most {limits.TIMER_DAYS} days from now, and this one is longer. Check its units.",
            code="too_far",
        )
    call = tx.insert(
        wait_calls,
        id=runs.new_id(),
        thread_id=run.thread_id,
        run_id=run.id,
        tenant=run.tenant,
        kind=request.kind,
        status=WaitCallStatus.PENDING,
        name=request.name,
        scope=site.scope,
        position=site.ordinal,
        callers=callers,
        asked=asked,
        path=site.path,
        node=site.node,
        checkpoint_seq=tx.lock(run.thread_id).checkpoint_seq,
        deadline=None if deadline is None else max(deadline, tx.now),
        created_at=tx.now,
    )
    until = None if call.deadline is None else moment(call.deadline).isoformat()
    _emit(tx, call, "timer.started" if call.kind == WaitKind.TIMER else "signal.awaited", until=until)
    return advance(tx, run, call.id)


def advance(tx: Tx, run: RunRecord, call_id: str, unfit: Set[str] = frozenset()) -> Progress:
    """Offer the call a signal, end it if its time has come, or else have its run wait for it."""
    call = tx.get(wait_calls, call_id)
    if call.status != WaitCallStatus.PENDING:
        return _as_stored(tx, call)
    if call.run_id != run.id:  # This run has taken over the tasks of one that ended.
        call = tx.update(wait_calls, call.id, run_id=run.id)
    deadline = call.deadline
    if call.kind == WaitKind.SIGNAL:
        deadline = _timeout_of(tx, run, call)
        if signal := redone.signal_for(tx, run, call, unfit) or signals.oldest_unused(
            tx, run, filled(call.name), deadline
        ):
            return Progress(call, signal)
    if deadline is not None and deadline <= tx.now:
        _emit(tx, call, "timer.fired" if call.kind == WaitKind.TIMER else "signal.timed_out")
        return Progress(_end(tx, call, WaitCallStatus.ELAPSED))
    if deadline is None and call.deadline is not None and not waits.for_subject(tx, call.id):
        _emit(tx, call, "signal.timeout_held")
        outbox.announce(tx, "signal.timeout_held", call.thread_id, call.run_id, signal=call.name)
    waits.add(tx, call.kind, call, deadline)
    return Progress(call)


def _timeout_of(tx: Tx, run: RunRecord, call: WaitCallRecord) -> float | None:
    """Return when a wait for a signal times out. In a restored run that is not before the gap is reconciled.

    The signal may have come in the time that the database forgot, and the run may have gone on to pay.
    """
    if run.forgot_until is None or call.deadline is None or call.deadline > tx.now:
        return call.deadline
    # The lock makes `gaps.reconcile` come either before this, or after the wait is on record for it to release.
    reconciled = [row.reconciled_at for row in tx.all(select(gaps.c.reconciled_at).with_for_update(read=True))]
    return None if None in reconciled else max([call.deadline, *reconciled])


def use(tx: Tx, run: RunRecord, offer: Progress, unfit: Set[str]) -> Progress:
    """Give a call the signal that it was offered, unless a sibling has taken that meanwhile."""
    signal, latest = filled(offer.signal), advance(tx, run, offer.call.id, unfit)
    if latest.call.status != WaitCallStatus.PENDING or latest.signal is None or latest.signal.id != signal.id:
        return latest
    tx.change(schema.signals, signal.id, spent_at=signal.spent_at or tx.now)
    _emit(tx, latest.call, "signal.used", signal_id=signal.id, again=signal.spent_at is not None or None)
    return Progress(_end(tx, latest.call, WaitCallStatus.RECEIVED, signal.id), signal)


def refuse(tx: Tx, run: RunRecord, offer: Progress, unfit: Set[str], why: str) -> Progress:
    """Put aside a signal whose value does not fit, and go on waiting."""
    signal = filled(offer.signal)
    tx.change(schema.signals, signal.id, spent_at=signal.spent_at or tx.now)
    _emit(tx, offer.call, "signal.refused", signal_id=signal.id, why=why)
    outbox.announce(tx, "signal.refused", run.thread_id, run.id, signal=signal.name)
    return advance(tx, run, offer.call.id, unfit)


def _end(tx: Tx, call: WaitCallRecord, status: WaitCallStatus, signal_id: str | None = None) -> WaitCallRecord:
    waits.remove(tx, call.id)
    return tx.update(wait_calls, call.id, status=status, signal_id=signal_id)


def _emit(tx: Tx, call: WaitCallRecord, kind: str, **data: Any) -> None:
    tx.emit(call.thread_id, call.run_id, kind, wait=call.id, signal=call.name, node=call.node, **data)
