"""Working out what a resume is for when it names no interrupt.

A stale tab sends the same request as a fresh one. So a bare resume decides an approval only if exactly one pause in
the thread's whole history fits what it carries (a checkpoint, an echoed action, or nothing), and that one is pending.

A pause still counts after it was voided, forked away from, rolled back or pruned. A copy of a thread starts with none.
A thread that was imported, restored, or made again under a deleted one's name may have had pauses that are not on
record, so it needs the id, or a checkpoint that a later run wrote.
"""

from collections.abc import Sequence
from typing import Any

from counterfoil.core.errors import Conflict
from counterfoil.core.run import RunStatus
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.runtime.state import sdk_interrupts
from counterfoil.server.sdk import resume_values
from counterfoil.server.sdk.resume_values import Given
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import pauses, queries
from counterfoil.store.runs.pauses import History
from counterfoil.store.runs.queries import ApprovalDetails
from counterfoil.store.schema import RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints

SEVERAL_PAUSES = "This thread has paused for something else too, and a stale page would send the same request."
NOT_ON_RECORD = "The thread was imported, restored, pruned or made again, so its earlier pauses are not on record."


def meant(tx: Tx, thread: ThreadRecord, run: RunRecord, at: str | None, value: Any) -> dict[str, Any]:
    """Return the resume by id that a bare one stands for. Raise `Conflict` if it could stand for another."""
    if run.status != RunStatus.WAITING:
        raise Conflict(f"Thread {thread.name!r} is running, and waits for no answer.", code="not_paused")
    is_elsewhere = at is not None and at != checkpoints.head_id(tx, thread.id)
    approvals = sdk_interrupts.in_order(queries.pending_approvals(tx, run.id))
    if approvals or resume_values.is_decision(value):
        decisions = _for_approvals(tx, run, approvals, pauses.history(tx, thread, run, at), value)
        if decisions is not None and not (is_elsewhere and any(row.id in decisions for row in approvals)):
            return decisions
    if is_elsewhere:
        raise Conflict(f"Checkpoint {at} is not where the thread is paused.", code="stale_checkpoint")
    pending = queries.pending_questions(tx, run.id)
    asking = [question for question in pending if question.task_id is not None]
    if len(asking) > 1 or not pending:
        raise Conflict("This resume does not say which interrupt it answers.", code="bare_resume")
    return {question.id: value for question in asking}


def _for_approvals(
    tx: Tx, run: RunRecord, pending: Sequence[ApprovalDetails], history: History, value: Any
) -> dict[str, Any] | None:
    """Return the decisions by id, or None if the value cannot be about any approval, past or pending."""
    given = resume_values.decisions_in(value)
    fitting = [row for row in history.approvals if not given or any(it.fits(row) for it in given)]
    if history.lacks_approvals:
        raise undecided(NOT_ON_RECORD)
    if not (pending or fitting):
        return None
    if not fitting:
        if len(pending) == len(given) == 1 and given[0].edited is not None:
            resume_values.decision_on(pending[0], value)  # It says what cannot be changed.
        raise undecided("No approval of this thread has the checkpoint or the action that it carries.")
    if not history.is_whole:
        raise undecided(NOT_ON_RECORD)
    is_echoed = bool(given) and all(it.action is not None for it in given)
    if _has_other_pause(tx, run, history, given if is_echoed else ()):
        raise undecided(SEVERAL_PAUSES)
    if len(fitting) == 1 and len(given) <= 1:  # If that one is no longer pending, the caller is told why.
        return {fitting[0].id: value}
    ids = {row.id for row in fitting}
    chosen = [row for row in pending if row.id in ids]
    if len(chosen) != len(fitting):
        raise undecided(SEVERAL_PAUSES)
    if not given:
        raise resume_values.malformed(chosen[0])
    if len(given) != len(chosen):
        raise undecided(f"It has {len(given)} decision(s), and the pause has {len(chosen)} approval(s).")
    return _paired(chosen, value)


def _has_other_pause(tx: Tx, run: RunRecord, history: History, echoes: Sequence[Given]) -> bool:
    """Return whether the client could have been looking at something that is not an approval."""
    if echoes:  # A question can show an action in any shape, so any mention of its name counts.
        asked = (repr(CODEC.unpack(question.value)) for question in history.questions)
        return any(str(it.action.get("action")) in text for text in asked for it in echoes if it.action)
    streamed = history.streamed - {row.id for row in history.approvals}
    return bool(history.questions or streamed or sdk_interrupts.in_doubt(tx, run.id))


def _paired(approvals: Sequence[ApprovalDetails], value: Any) -> dict[str, Any]:
    items = value["decisions"] if isinstance(value, dict) else value
    return {approval.id: [item] for approval, item in zip(approvals, items, strict=True)}


def undecided(why: str) -> Conflict:
    return Conflict(f"This resume does not say which action it decides, so it decides none. {why}", code="bare_resume")
