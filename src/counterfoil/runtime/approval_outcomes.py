"""Works out what has come of an approval, from its own row and its effect's."""

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.approval_outcome import ApprovalOutcome, OutcomeStatus
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.engine import approver_view
from counterfoil.graph.execution import repeated_results
from counterfoil.store.effects.aftermath import Aftermath
from counterfoil.store.schema import ApprovalRecord, EffectRecord

_BY_STATUS = {
    EffectStatus.PROPOSED: OutcomeStatus.APPROVED,
    EffectStatus.STARTED: OutcomeStatus.SENDING,
    EffectStatus.ACCEPTED: OutcomeStatus.ACCEPTED,
    EffectStatus.COMMITTED: OutcomeStatus.DONE,
    EffectStatus.UNDONE: OutcomeStatus.UNDONE,
    EffectStatus.UNKNOWN: OutcomeStatus.UNKNOWN,
    EffectStatus.FAILED: OutcomeStatus.FAILED,
    EffectStatus.ABANDONED: OutcomeStatus.WITHDRAWN,
}
_BY_ENDING: dict[Ending | None, OutcomeStatus] = {
    Ending.DECLINED: OutcomeStatus.REFUSED,
    Ending.DENIED: OutcomeStatus.BLOCKED,
    Ending.MISMATCH: OutcomeStatus.BLOCKED,
    Ending.EXPIRED: OutcomeStatus.EXPIRED,
}


def so_far(approval: ApprovalRecord) -> ApprovalOutcome | None:
    """Return the outcome of a pending approval, which takes no query."""
    return ApprovalOutcome(OutcomeStatus.SIGNED) if approval.approved_by else None


def of(after: Aftermath, approval: ApprovalRecord) -> ApprovalOutcome | None:
    match approval.status:
        case ApprovalStatus.PENDING:
            return so_far(approval)
        case ApprovalStatus.REJECTED | ApprovalStatus.SAME:
            return ApprovalOutcome(OutcomeStatus(approval.status), approval.reason)
        case ApprovalStatus.EXPIRED:
            return ApprovalOutcome(OutcomeStatus.EXPIRED)
        case ApprovalStatus.VOID:
            return _of_void(after, approval)
        case ApprovalStatus.APPROVED:
            is_held = approval.run_id in after.runs_awaiting_budget
            return ApprovalOutcome(OutcomeStatus.APPROVED, "Its run waits for a higher budget." if is_held else None)
    if approval.effect_id is None:  # The limit is raised in the transaction that approves it.
        return ApprovalOutcome(OutcomeStatus.DONE)
    return _of_effect(after, after.effects[approval.effect_id])


def _of_void(after: Aftermath, approval: ApprovalRecord) -> ApprovalOutcome:
    if successor := after.successors.get(approval.id):
        return ApprovalOutcome(OutcomeStatus.REPLACED, approval.void_reason, replaced_by=successor)
    # An effect that is no proposal any more tells the rest. After a restore it may even have been sent.
    if approval.void_cause is None and approval.effect_id is not None:
        effect = after.effects[approval.effect_id]
        if effect.status != EffectStatus.PROPOSED:
            return _of_effect(after, effect)
    return ApprovalOutcome(OutcomeStatus(approval.void_cause or OutcomeStatus.WITHDRAWN), approval.void_reason)


def _of_effect(after: Aftermath, effect: EffectRecord) -> ApprovalOutcome:
    if effect.status == EffectStatus.UNKNOWN and effect.known_not_applied:  # It is about to be sent again.
        return ApprovalOutcome(OutcomeStatus.SENDING)
    if effect.attempts and effect.id in after.contradicted:
        return ApprovalOutcome(OutcomeStatus.UNKNOWN, "The service has contradicted the outcome that is on record.")
    status = _BY_ENDING.get(effect.ending, _BY_STATUS[effect.status])
    reason = effect.problem.message if approver_view.may_know_why(effect) else None
    if status == OutcomeStatus.REFUSED and (operator := after.failed_by.get(effect.id)):
        return ApprovalOutcome(OutcomeStatus.FAILED, reason, settled_by=operator)
    return ApprovalOutcome(status, reason, repeated_results.for_an_approver(effect.result))
