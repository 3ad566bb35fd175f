"""Asking for, deciding and expiring approvals."""

from typing import Any

from sqlalchemy import select

from counterfoil.core.action import Action
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import Ending
from counterfoil.core.errors import Conflict, Forbidden
from counterfoil.core.principal import OPERATOR, Principal, may_decide
from counterfoil.core.values import digest
from counterfoil.store import ledger, outbox, runs
from counterfoil.store.schema import approvals, status_in
from counterfoil.store.transaction import Row, Tx


def fingerprint(run: Row, action: Action, node: str) -> str:
    """Everything that the approver's yes depends on."""
    who = [run.tenant, run.thread_id, run.requester, action.role]
    what = [node, action.name, action.arguments_digest]
    return digest(who, what, [action.version, run.version, run.policy_hash])


def ask(
    tx: Tx,
    run: Row,
    effect: Row,
    action: Action,
    why: str,
    *,
    replaces: str | None = None,
    already_sent: list[dict[str, Any]] | None = None,
) -> Row:
    approval = tx.insert(
        approvals,
        id=runs.new_id(),
        thread_id=run.thread_id,
        run_id=run.id,
        effect_id=effect.id,
        tenant=run.tenant,
        status=ApprovalStatus.PENDING,
        fingerprint=fingerprint(run, action, effect.node),
        role=action.role,
        roles=[action.role] if action.role else [],
        approvers=1,
        self_approval=True,
        approved_by=[],
        requester=run.requester,
        why=why,
        already_sent=already_sent or [],
        replaces=replaces,
        created_at=tx.now,
        expires_at=tx.now + action.expires,
    )
    data = {"approval": approval.id, "effect": effect.id, "name": effect.name, "role": action.role, "why": why}
    tx.emit(run.thread_id, run.id, "approval.requested", **data)
    outbox.announce(tx, "approval.needed", run.thread_id, run.id, **data)
    return approval


def require_decider(by: Principal, approval: Row) -> None:
    if not may_decide(by, approval.role, approval.requester):
        needed = f"the role {approval.role!r}" if approval.role else f"its requester or the role {OPERATOR!r}"
        raise Forbidden(f"Approval {approval.id} needs {needed}. Ask someone who may decide it.")


def require_undecided(approval: Row) -> None:
    if approval.status == ApprovalStatus.VOID:
        raise Conflict(
            f"Approval {approval.id} is void: its action changed or its run ended. List the pending approvals again.",
            code="approval_void",
        )
    if approval.status not in (ApprovalStatus.PENDING, ApprovalStatus.EXPIRED):
        verb = "rejected" if approval.status == ApprovalStatus.REJECTED else "approved"
        raise Conflict(
            f"Approval {approval.id} was already {verb} by {approval.decided_by}. List the pending approvals again.",
            code="already_decided",
        )


def decide_if_pending(tx: Tx, seen: Row, by: Principal, *, approve: bool, reason: str | None) -> Row:
    """Record a decision and wake the run. An approval that is past its time comes back expired instead."""
    require_decider(by, seen)
    approval = expire_if_due(tx, seen)
    require_undecided(approval)
    if approval.status == ApprovalStatus.EXPIRED:
        return approval
    status = ApprovalStatus.APPROVED if approve else ApprovalStatus.REJECTED
    approval = tx.update(approvals, seen.id, status=status, decided_by=by.id, decided_at=tx.now, reason=reason)
    data = {"approval": seen.id, "effect": seen.effect_id, "by": by.id, "role": seen.role, "reason": reason}
    tx.emit(seen.thread_id, seen.run_id, f"approval.{status}", **data)
    if not approve:
        message = "A person rejected this action, so it was not done." + (f" Reason: {reason}" if reason else "")
        ledger.abandon(tx, ledger.get(tx, seen.effect_id), Ending.REJECTED, message)
    runs.wake_if_waiting(tx, seen.thread_id, seen.run_id)
    return approval


def expire(tx: Tx, approval: Row) -> Row:
    expired = tx.update(approvals, approval.id, status=ApprovalStatus.EXPIRED)
    tx.emit(approval.thread_id, approval.run_id, "approval.expired", approval=approval.id)
    ledger.abandon(tx, ledger.get(tx, approval.effect_id), Ending.EXPIRED, ledger.LAPSE)
    runs.wake_if_waiting(tx, approval.thread_id, approval.run_id)
    return expired


def expire_if_due(tx: Tx, seen: Row) -> Row:
    tx.lock(seen.thread_id)
    approval = tx.get(approvals, seen.id)
    due = approval.status == ApprovalStatus.PENDING and approval.expires_at <= tx.now
    return expire(tx, approval) if due else approval


def overdue(tx: Tx) -> list[Row]:
    pending = status_in(approvals, [ApprovalStatus.PENDING])
    return list(tx.all(select(approvals).where(pending, approvals.c.expires_at <= tx.now)))
