"""Recording each transition of an effect. `core.effect_state` lists them, and `admission` finds a call's effect.

An outcome is recorded without the thread's lease, since a receipt is true whoever brings it. Sending is
the opposite: `start` and `resend_if_safe` run only inside a fenced transaction.

An attempt has a lease of its own, apart from its thread's, so that "no attempt is still running" can be known through
timeouts, cancels and takeovers.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from counterfoil.core import limits
from counterfoil.core.approval import STANDING, ApprovalStatus
from counterfoil.core.approval_outcome import OutcomeStatus
from counterfoil.core.effect import OPEN, EffectStatus, Ending, lookup_delay
from counterfoil.core.effect_state import TRANSITIONS, Change, State
from counterfoil.core.notice import Notice, NoticeKind
from counterfoil.core.run import LIVE, WaitKind
from counterfoil.core.values import digest, moment
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import waits
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import (
    ApprovalRecord,
    EffectRecord,
    RunRecord,
    approvals,
    calls,
    effects,
    filled,
    runs,
    status_in,
)
from counterfoil.store.streams import events, outbox
from counterfoil.store.undoing import stuck_undos

DENIAL = "You are not allowed to do this, or to see whether it was done."
LAPSE = "The approval expired before the action was carried out, so it was not done."
_NO_ATTEMPT: dict[str, Any] = {"sender": None, "sender_until": None}
_EVENTS = {
    Change.START: "effect.started",
    Change.ACCEPT: "effect.accepted",
    Change.ABANDON: "effect.abandoned",
    Change.FIND_NOT_APPLIED: "effect.not_applied",
    Change.COMMIT: "effect.committed",
    Change.UNDO: "effect.undone",
    Change.FAIL: "effect.failed",
    **dict.fromkeys((Change.LOSE_REPLY, Change.PRESUME_SENT, Change.PRESUME_SENT_UNAPPROVED), "effect.unknown"),
}


@dataclass(frozen=True)
class Receipt:
    """A result, ready to be stored."""

    json: Any
    packed: bytes | None = None
    flaw: str | None = None
    """Why the result does not meet the effect's contract."""


_APPROVAL = Prepared(
    select(approvals).where(
        approvals.c.effect_id == bindparam("id"), status_in(approvals, (*STANDING, ApprovalStatus.USED))
    )
)


def get(tx: Tx, effect_id: str) -> EffectRecord:
    return tx.get(effects, effect_id)


def get_with_time(tx: Tx, effect_id: str) -> tuple[EffectRecord, float]:
    return get(tx, effect_id), tx.now


def locked(tx: Tx, effect: EffectRecord) -> EffectRecord:
    tx.lock(effect.thread_id)
    if effect.undoes is not None:  # In the order of its admission. Its outcome changes the original too.
        locked(tx, get(tx, effect.undoes))
    return tx.get(effects, effect.id, lock=True)


def _locked_for_outcome(tx: Tx, effect: EffectRecord) -> EffectRecord:
    """Lock an effect and its thread, and read who waits for it, in one round trip. An undo has more to lock between."""
    if effect.undoes is None and effect.thread_id not in tx.locked_threads:
        tx.expect_record(effects, effect.id, lock=True)
        waits.expect_for_subject(tx, effect.id)
    return locked(tx, effect)


def approval_of(tx: Tx, effect_id: str) -> ApprovalRecord | None:
    """Return the effect's approval that is pending, given or used."""
    return tx.record(ApprovalRecord, _APPROVAL, id=effect_id)


def is_sending(effect: EffectRecord, owner: Owner, now: float) -> bool:
    return not owner.outlived(effect.sender, effect.sender_until, now)


def _move(tx: Tx, effect: EffectRecord, change: Change, data: dict[str, Any], **columns: Any) -> EffectRecord:
    """Make a transition and write its event. Raise `KeyError` if `TRANSITIONS` does not allow it."""
    state = TRANSITIONS[change][effect.state]
    tx.emit(effect.thread_id, effect.run_id, _EVENTS[change], effect=effect.id, name=effect.name, **data)
    if "idempotency_key" in columns:
        columns |= _key_columns(tx, effect, columns["idempotency_key"])
    return tx.update(effects, effect.id, state=state, updated_at=tx.now, **columns)


def reference_digest(tx: Tx, tenant: str, reference: str) -> str:
    """Return what finds an effect by its service's reference or its idempotency key, which are both encrypted."""
    return tx.encryption.digest(digest(tenant, reference, "reference"))


def _key_columns(tx: Tx, effect: EffectRecord, key: str | None) -> dict[str, Any]:
    return {"idempotency_key": key, "key_digest": key and reference_digest(tx, effect.tenant, key)}


def void(tx: Tx, approval: ApprovalRecord, why: str, cause: OutcomeStatus | None = None) -> None:
    tx.update(approvals, approval.id, status=ApprovalStatus.VOID, void_reason=why, void_cause=cause)
    waits.remove(tx, approval.id)
    tx.emit(approval.thread_id, approval.run_id, "approval.void", approval=approval.id, why=why)


def abandon(tx: Tx, effect: EffectRecord, ending: Ending, message: str, **changes: Any) -> EffectRecord:
    """End a proposed effect, which was never sent, along with any approval that stands for it."""
    if approval := approval_of(tx, effect.id):
        void(tx, approval, message)
    error = {"code": ending, "message": message}
    effect = _move(tx, effect, Change.ABANDON, error, ending=ending, error=error, **changes)
    if effect.is_listed:  # The graph's own call of an undo may be refused for being wrong, which troubles nobody.
        _note_if_stuck(tx, effect)
    return effect


def _note_if_stuck(tx: Tx, ended: EffectRecord) -> None:
    if ended.undoes is not None and ended.ending not in (Ending.DROPPED, Ending.SUPERSEDED):
        stuck_undos.add(tx, ended.undoes, ended.run_id, ended.problem)


def next_attempt(effect: EffectRecord) -> int:
    """Return the number of an effect's next attempt. No number is used twice, since a resolution names its attempt."""
    return 2 if effect.state == State.REPROPOSED else effect.attempts + 1


def start(
    tx: Tx, effect: EffectRecord, owner: Owner, approval: ApprovalRecord | None = None, **changes: Any
) -> EffectRecord:
    """Put an attempt on record. The caller sends only after this has committed."""
    if approval is not None:
        tx.update(approvals, approval.id, status=ApprovalStatus.USED)
    if effect.status == EffectStatus.UNKNOWN:
        waits.remove(tx, effect.id, effect.run_id)
    return _move(
        tx,
        effect,
        Change.START,
        {"attempt": next_attempt(effect), "approval": approval and approval.id},
        attempts=next_attempt(effect),
        sent_at=tx.now,
        sender=owner.id,
        sender_until=tx.now + owner.lease,
        lookups=effect.attempts // limits.SENDS,  # The delay grows with each round of sends, not with each send.
        error=None,
        presumed_since=None,
        **changes,
    )


def may_resend(effect: EffectRecord, now: float) -> bool:
    is_in_window = effect.resend_until is not None and now < effect.resend_until
    return effect.known_not_applied or (is_in_window and effect.accepted_until is None)


def resend_if_safe(tx: Tx, seen: EffectRecord, owner: Owner, *, denial: str | None) -> EffectRecord | None:
    """Start another attempt under the same key, if the last one is over and the start's checks still pass."""
    effect = locked(tx, seen)
    unchanged = (effect.attempts, effect.known_not_applied) == (seen.attempts, seen.known_not_applied)
    if not (effect.status in OPEN and unchanged and may_resend(effect, tx.now)):
        return None
    if is_sending(effect, owner, tx.now):
        return None
    approval = approval_of(tx, effect.id)
    if denial is None and (approval is None or tx.now < approval.expires_at):
        return start(tx, effect, owner)
    if effect.known_not_applied:
        fail(tx, effect, *((Ending.EXPIRED, LAPSE) if denial is None else (Ending.DENIED, denial)))
    return None


def renew_attempt_leases(tx: Tx, effect_ids: Collection[str], owner: Owner) -> None:
    """Record that this process's attempts at these effects are still running."""
    ours = (effects.c.id.in_(effect_ids), effects.c.sender == owner.id)
    tx.execute(effects.update().where(*ours).values(sender_until=tx.now + owner.lease))


def commit(
    tx: Tx, effect: EffectRecord, receipt: Receipt, *, unverified: bool = False, **evidence: Any
) -> EffectRecord:
    """Record that the effect happened. The first receipt stands."""
    effect = _locked_for_outcome(tx, effect)
    if effect.status == EffectStatus.FAILED:  # Whoever said that it could no longer land was wrong.
        return note_contradiction(tx, effect, result=receipt.json)
    is_flawed = effect.status == EffectStatus.COMMITTED and effect.error
    if effect.status in OPEN or (is_flawed and "by" in evidence):  # A person may replace a flawed result.
        effect = _move(
            tx,
            effect,
            Change.COMMIT,
            {**evidence, "flaw": receipt.flaw},
            result=receipt.json,
            packed_result=receipt.packed,
            unverified=unverified or None,
            error=receipt.flaw and {"code": "contract", "message": receipt.flaw},
            **_NO_ATTEMPT,
        )
        mark_undone(tx, effect)
        waits.wake(tx, effect)
    return effect


def mark_undone(tx: Tx, undo: EffectRecord) -> None:
    """Record that a committed effect has reversed its original, if it has one. This frees the original's key."""
    if undo.undoes is not None and (original := get(tx, undo.undoes)).undone_by is None:
        _move(tx, original, Change.UNDO, {"undone_by": undo.id}, undone_by=undo.id)
        stuck_undos.remove(tx, original.id)


def note_contradiction(tx: Tx, effect: EffectRecord, **said: Any) -> EffectRecord:
    """Put on record what was said against an effect's outcome, which is final."""
    if not events.was_contradicted(tx, effect):  # A service that is refused tries again and again.
        outbox.announce(tx, "effect.contradicted", effect.thread_id, effect.run_id, effect=effect.id, name=effect.name)
    said = {} if effect.erased_at else said
    tx.emit(effect.thread_id, effect.run_id, "effect.contradicted", effect=effect.id, name=effect.name, **said)
    return tx.update(effects, effect.id, updated_at=tx.now)


def note_key(tx: Tx, effect: EffectRecord, idempotency_key: str, skipped: int) -> None:
    """Record that the service has an open effect under another key than the one that was presumed."""
    if locked(tx, effect).status in OPEN:
        tx.change(effects, effect.id, skipped_keys=skipped, **_key_columns(tx, effect, idempotency_key))


def note_flaw(tx: Tx, effect: EffectRecord, flaw: str) -> None:
    """Record that a stored result does not fit its type, so that a person may replace it."""
    if not locked(tx, effect).erased_at:
        tx.update(effects, effect.id, error={"code": "contract", "message": flaw})


def _current(tx: Tx, seen: EffectRecord) -> tuple[EffectRecord, bool]:
    """Lock and return the effect, and whether news about the attempt in `seen` still applies to it."""
    effect = _locked_for_outcome(tx, seen)
    return effect, effect.status in OPEN and effect.attempts == seen.attempts


def fail(
    tx: Tx, seen: EffectRecord, ending: Ending, message: str, code: str | None = None, **evidence: Any
) -> EffectRecord:
    """Record that the effect did not happen and will not be sent again. This frees its key."""
    effect, applies = _current(tx, seen)
    if not applies:
        return effect
    error = {"code": code or ending, "message": message}
    effect = _move(tx, effect, Change.FAIL, {**error, **evidence}, ending=ending, error=error, **_NO_ATTEMPT)
    budgets.release(tx, effect)
    _note_if_stuck(tx, effect)
    waits.wake(tx, effect)
    return effect


def mark_unknown(tx: Tx, seen: EffectRecord, message: str, *, still_running: bool = False) -> EffectRecord:
    """Record that an attempt gave no answer."""
    effect, applies = _current(tx, seen)
    if not applies:
        return effect
    changes = {} if still_running else _NO_ATTEMPT
    if effect.state == State.STARTED:
        return _to_unknown(tx, effect, Change.LOSE_REPLY, message, **changes)
    effect = tx.update(effects, effect.id, updated_at=tx.now, **changes)
    if effect.known_not_applied and not still_running:  # The resend was waiting for this attempt to end.
        waits.wake(tx, effect, is_over=False)
    return effect


def mark_accepted(tx: Tx, seen: EffectRecord, reference: str, within: float, evidence: str | None) -> EffectRecord:
    """Record that the service has an attempt. With `evidence` a lookup says so, which extends no deadline."""
    effect, applies = _current(tx, seen)
    until = (evidence and effect.accepted_until) or tx.now + within
    noted = {"reference": None if effect.erased_at else reference, "accepted_until": until}
    is_over = effect.sender is None or (applies and evidence is None)
    if effect.status in OPEN and is_over and until > tx.now and effect.state in TRANSITIONS[Change.ACCEPT]:
        data = {"attempt": seen.attempts, "reference": reference, "evidence": evidence}
        data["until"] = moment(until).isoformat()
        effect = _move(tx, effect, Change.ACCEPT, data, lookups=0, error=None, **noted, **_NO_ATTEMPT)
        _look_again(tx, effect, tx.now + lookup_delay(0))
        return effect
    return tx.update(effects, effect.id, **noted) if applies or effect.accepted_until is None else effect


def mark_badly_accepted(tx: Tx, seen: EffectRecord, message: str) -> EffectRecord:
    """Record that the service has an attempt for which no callback can be awaited."""
    effect = mark_unknown(tx, seen, message)
    return tx.update(effects, effect.id, accepted_until=effect.accepted_until or tx.now)


def presume_sent(
    tx: Tx, effect: EffectRecord, sent_by: float, why: str, change: Change = Change.PRESUME_SENT, **columns: Any
) -> EffectRecord:
    """Record that an attempt which is not on record may have been made, as late as `sent_by`."""
    return _to_unknown(tx, effect, change, why, sent_at=sent_by, lookups=0, **_NO_ATTEMPT, **columns)


def _to_unknown(tx: Tx, effect: EffectRecord, change: Change, why: str, **columns: Any) -> EffectRecord:
    attempt = columns.get("attempts", effect.attempts)
    which = {"effect": effect.id, "name": effect.name, "attempt": attempt}
    # Within its service's window it is sent again in rounds, perhaps for a day. People hear only of the first.
    is_later_round = effect.state == State.STARTED and effect.lookups > 0 and may_resend(effect, tx.now)
    notice = None if is_later_round else Notice(NoticeKind.UNKNOWN, effect.id, effect.tenant)
    outbox.announce(tx, outbox.UNKNOWN, effect.thread_id, effect.run_id, notice, **which)
    waits.add(tx, WaitKind.UNKNOWN_EFFECT, effect, tx.now)
    error = {"code": "unknown", "message": why}
    return _move(tx, effect, change, {"attempt": attempt, "message": why}, error=error, **columns)


def mark_unknown_if_deserted(tx: Tx, seen: EffectRecord, owner: Owner) -> EffectRecord:
    """Give up waiting for an attempt whose process has stopped, or for a service that has let its time pass."""
    effect = locked(tx, seen)
    if effect.state == State.ACCEPTED and filled(effect.accepted_until) <= tx.now:
        return _to_unknown(
            tx, effect, Change.LOSE_REPLY, "The service accepted it, but did not finish in time.", lookups=0
        )
    if effect.sender is None or is_sending(effect, owner, tx.now):
        return effect
    return mark_unknown(tx, effect, "The process that was sending it stopped before it recorded an outcome.")


def mark_not_applied(tx: Tx, seen: EffectRecord, *, ours: bool = False, **evidence: Any) -> EffectRecord:
    """Record that no attempt was applied. A live run may send again; for any other this is the end.

    `ours` says that the attempt itself reports this, and so is over.
    """
    effect, applies = _current(tx, seen)
    if not applies:
        return effect
    if has_lost_its_key(effect) and "by" not in evidence:
        return schedule(tx, effect, again=False)
    if effect.accepted_until is not None and not ours and "by" not in evidence:  # The service did once have it.
        return schedule(tx, effect, again=True)
    if tx.get(runs, effect.run_id).status not in LIVE:
        message = "It was never applied, and its run had ended, so it was not sent again."
        return fail(tx, effect, Ending.NEVER_APPLIED, message, **evidence)
    if effect.state == State.UNAPPROVED:
        return _propose_again(tx, effect, evidence)
    changes = _NO_ATTEMPT if ours else {}
    effect = _move(tx, effect, Change.FIND_NOT_APPLIED, evidence, **changes)
    if effect.status == EffectStatus.UNKNOWN:
        waits.add(tx, WaitKind.UNKNOWN_EFFECT, effect, due_at=None)
    waits.wake(tx, effect, is_over=False)
    return effect


def has_lost_its_key(effect: EffectRecord) -> bool:
    """Return whether the attempt that a restore may have forgotten had another idempotency key than this row.

    A person's word that it was sent counts as that too, so that no lookup overrules them.
    """
    if effect.same_as == effect.id:
        return True
    return effect.presumed_since is not None and effect.key is None and effect.created_at > effect.presumed_since


def _propose_again(tx: Tx, effect: EffectRecord, evidence: dict[str, Any]) -> EffectRecord:
    """Undo `after_restore.presume`. Other runs that were waiting on its key are free to ask for it themselves."""
    budgets.release(tx, effect)
    budgets.Account(tx, effect.tenant, tx.get(runs, effect.run_id).lineage).add(effects=-1)
    waits.wake(tx, effect)
    tx.execute(calls.delete().where(calls.c.effect_id == effect.id, calls.c.run_id != effect.run_id))
    unsent = dict.fromkeys(("idempotency_key", "charge", "sent_at", "error", "presumed_since", "same_as"))
    return _move(tx, effect, Change.FIND_NOT_APPLIED, evidence, attempts=0, **unsent)


def schedule(tx: Tx, seen: EffectRecord, *, again: bool, by: float | None = None) -> EffectRecord:
    """Set when an unknown or accepted effect is next looked at: after a growing delay, but not after `by`."""
    effect, applies = _current(tx, seen)
    if not applies or effect.state not in (State.UNKNOWN, State.UNAPPROVED, State.ACCEPTED):
        return effect
    due = tx.now + lookup_delay(effect.lookups)
    if by is not None and by > tx.now:
        due = min(due, by)
    _look_again(tx, effect, due if again else None)
    return tx.update(effects, effect.id, lookups=effect.lookups + 1)


def _look_again(tx: Tx, effect: EffectRecord, due_at: float | None) -> None:
    if effect.state == State.ACCEPTED:
        until = filled(effect.accepted_until)
        waits.add(tx, WaitKind.ACCEPTED_EFFECT, effect, min(due_at or until, until))
    else:
        waits.add(tx, WaitKind.UNKNOWN_EFFECT, effect, due_at)


def take_if_due(tx: Tx, seen: EffectRecord, owner: Owner) -> EffectRecord | None:
    """Return an effect whose lookup is due, and put the next one off, so that only one of several sweepers acts."""
    effect = mark_unknown_if_deserted(tx, seen, owner)
    if not any(wait.due_at is not None and wait.due_at <= tx.now for wait in waits.for_subject(tx, effect.id)):
        return None
    _look_again(tx, effect, tx.now + lookup_delay(effect.lookups))
    return effect


def share(tx: Tx, seen: EffectRecord, run: RunRecord) -> EffectRecord:
    """Have a run wait for another run's open effect. Return the effect, which may have ended meanwhile."""
    effect = tx.get(effects, seen.id, lock=True)
    if effect.status in OPEN:
        waits.add(tx, WaitKind.SHARED_EFFECT, effect, run=run)
    return effect


def all_block(tx: Tx, effect_ids: Collection[str], run: RunRecord, awaited: Collection[str], owner: Owner) -> bool:
    """Return whether the calls that paused for these effects would only pause again. `awaited` has the run's waits."""
    for id in effect_ids:
        tx.expect_record(effects, id)
        tx.expect(_APPROVAL, id=id)
    return all(_blocks(tx, id, run, awaited, owner) for id in effect_ids)


def _blocks(tx: Tx, effect_id: str, run: RunRecord, awaited: Collection[str], owner: Owner) -> bool:
    effect = tx.get(effects, effect_id)
    if effect.run_id != run.id:
        return effect.id in awaited
    if effect.status == EffectStatus.PROPOSED:
        return (approval := approval_of(tx, effect.id)) is not None and approval.id in awaited
    return effect.status in OPEN and (not effect.known_not_applied or is_sending(effect, owner, tx.now))


_OF_RUN = Prepared(
    select(effects)
    .where(effects.c.run_id == bindparam("id"), status_in(effects, (EffectStatus.PROPOSED, *OPEN)))
    .order_by(effects.c.created_at)
    .with_for_update(key_share=True)
)


def unsettled(tx: Tx, run_id: str) -> list[EffectRecord]:
    return tx.records(EffectRecord, _OF_RUN, id=run_id)


@dataclass(frozen=True)
class Place:
    """Where an effect was called."""

    id: str
    scope: str
    path: str


_PLACES = Prepared(_OF_RUN.statement.with_only_columns(*effects.c["id", "scope", "path"]))


def places_of_unsettled(tx: Tx, run_id: str) -> list[Place]:
    """Do as `unsettled` does, without reading the arguments of every branch that waits."""
    return tx.records(Place, _PLACES, id=run_id)
