"""The time that a restored database has forgotten, and the calls that may repeat what the ledger never saw.

A restore opens a gap, which stays open until an operator declares it reconciled. Meanwhile any business key that the
ledger lacks may have been paid, and so may a request whose `request_id` it lacks. A thread that was imported from
another saver has a past of the same kind, for as long as work that it had begun there can run again.

The service settles the doubt where it can, by a lookup or by deduplicating: see `after_restore`. Otherwise the call is
doubtful. There is no earlier effect to show for it, so its approval lists its own effect as the one already sent.
"""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, func, select

from counterfoil.core.values import moment
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects.calls import RecordedCall
from counterfoil.store.schema import ApprovalRecord, RunRecord, filled, gaps, runs
from counterfoil.store.waiting import timers

RESTORED = "The database was restored from a backup, and this may have been sent after that backup was taken."
IMPORTED = "This thread was imported, and the program that had it before may have sent this already."

_IS_OPEN = gaps.c.reconciled_at.is_(None)
_OPEN = Prepared(select(func.min(gaps.c.since), func.max(gaps.c.until)).where(_IS_OPEN))
_BEGUN_ELSEWHERE = select(runs.c.begun_elsewhere).where(
    runs.c.thread_id.in_(bindparam("family", expanding=True)), runs.c.begun_elsewhere.is_not(None)
)


@dataclass(frozen=True)
class Gap:
    """A stretch of time whose sends are not on record."""

    since: float
    until: float

    def document(self) -> dict[str, datetime]:
        return {"since": moment(self.since), "until": moment(self.until)}


@dataclass(frozen=True)
class Suspicion:
    """Why a call may have been sent without the ledger's knowledge, and who can settle that."""

    why: str
    gap: Gap | None = None
    """Set where the effect is to be presumed sent in that time. Otherwise a person has to be asked."""
    waits_for_approval: bool = False
    """Whether the effect's approval must come first, since the service settles the doubt only by getting the call."""


def open_gap(tx: Tx, gap: Gap) -> None:
    tx.append(gaps, [vars(gap)])


def current(tx: Tx) -> Gap | None:
    """Return the time that spans all open gaps. A second restore adds to the first, if that was still open."""
    since, until = tx.one(_OPEN)
    return None if since is None else Gap(since, until)


def expect_current(tx: Tx) -> None:
    tx.expect(_OPEN)


def reconcile(tx: Tx) -> Gap | None:
    """Close the open gap, and return it. The timeouts that it held back are due."""
    gap = current(tx)
    tx.execute(gaps.update().where(_IS_OPEN).values(reconciled_at=tx.now))
    timers.release_timeouts(tx)
    return gap


def of_run(run: RunRecord) -> Gap | None:
    """Return the time in which a run that was unfinished in the backup may have gone on, reconciled or not."""
    return None if run.forgot_until is None else Gap(filled(run.forgot_from), run.forgot_until)


def suspicion_of(call: RecordedCall) -> Suspicion | None:
    """Return why a call that no effect answers may have been sent all the same, or None."""
    tx, run, action = call.tx, call.run, call.action
    if _was_begun_elsewhere(call):  # That program did not use our idempotency keys, so the service cannot tell.
        return Suspicion(IMPORTED)
    if gap := of_run(run):
        return Suspicion(RESTORED, gap)
    if (action.key is None and run.request_id is None) or (gap := current(tx)) is None:
        return None
    if action.key is None:  # The same request had other task ids then, and so another idempotency key.
        return Suspicion(RESTORED)
    if action.has_lookup:
        return Suspicion(RESTORED, gap)
    is_in_window = action.resend_window is not None and tx.now < gap.since + action.resend_window
    if is_in_window and action.literal_key is None:  # One send cannot go under both spellings of its key.
        return Suspicion(RESTORED, gap, waits_for_approval=True)
    return Suspicion(RESTORED)


def is_about_itself(approval: ApprovalRecord) -> bool:
    """Return whether the approval asks if its own call was sent without the ledger's knowledge."""
    return any(sent["id"] == approval.effect_id for sent in approval.already_sent)


def _was_begun_elsewhere(call: RecordedCall) -> bool:
    """Return whether the call's task had begun before its thread was imported, or redoes a step from that time."""
    run = call.run
    if run.begun_elsewhere is not None:
        tasks = [part.rpartition(":")[2] for part in call.site.path.split("|") if ":" in part]
        if {*tasks[-1:]} & {*run.begun_elsewhere["paused"]} or {*tasks} & {*run.begun_elsewhere["midway"]}:
            return True
    if run.redo_from is None:
        return False
    imported = call.tx.first(_BEGUN_ELSEWHERE, family=call.thread.family)
    return imported is not None and run.redo_from <= imported.begun_elsewhere["checkpoint_seq"]
