"""Asking for, deciding and expiring approvals. Each is for an effect, or for a higher limit on a spent budget.

A request for a higher limit is an approval so that roles, several approvers, expiry, webhooks and every client apply to
it with no API of its own.
"""

from dataclasses import asdict, astuple
from functools import partial
from typing import Any, Protocol

from counterfoil.core import budget
from counterfoil.core.action import Action
from counterfoil.core.approval import Answer, ApprovalStatus, Deciders, DecisionKind, Doubt
from counterfoil.core.budget import RAISE_BUDGET, Spent
from counterfoil.core.effect import HOLDS_KEY, Ending
from counterfoil.core.errors import Conflict, Forbidden, InvalidInput, Problem
from counterfoil.core.notice import Notice, NoticeKind
from counterfoil.core.principal import OPERATOR, Principal, confining_roles, may_decide
from counterfoil.core.run import RunStatus, WaitKind
from counterfoil.core.values import digest
from counterfoil.core.vouching import VOUCH_REQUESTERS, counts_as_requester, is_same_person, via_of
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import after_restore, budgets, decisions, ledger
from counterfoil.store.runs import queries, runs, stops, waits
from counterfoil.store.schema import ApprovalRecord, EffectRecord, RunRecord, approvals, filled
from counterfoil.store.streams import outbox


class Terms(Protocol):
    """The fields of an approval that say who decides it."""

    @property
    def roles(self) -> list[str]: ...
    @property
    def requester(self) -> str: ...
    @property
    def self_approval(self) -> bool: ...
    @property
    def approved_by(self) -> list[str]: ...
    @property
    def doubt(self) -> Doubt | None: ...


def fingerprint(run: RunRecord, action: Action, node: str) -> str:
    """Return a digest of everything that an approver's yes depends on."""
    who = [run.tenant, run.thread_id, run.requester, None if action.edit else astuple(action.deciders)]
    what = [node, action.name, action.arguments_digest]
    return digest(who, what, [action.version, run.version, run.policy_hash])


def fits(approval: ApprovalRecord, run: RunRecord, action: Action, node: str) -> bool:
    """Return whether a yes to the approval is a yes to the action. After an edit its terms may be stricter."""
    needed = action.deciders
    is_strict = {*needed.roles} <= {*approval.roles} and needed.approvers <= approval.approvers
    is_strict &= needed.self_approval or not approval.self_approval
    return is_strict and approval.fingerprint == fingerprint(run, action, node)


def ask(
    tx: Tx,
    run: RunRecord,
    effect: EffectRecord,
    action: Action,
    why: str,
    *,
    replaces: str | None = None,
    doubt: Doubt | None = None,
    already_sent: list[dict[str, Any]] | None = None,
    signer: Principal | None = None,
) -> ApprovalRecord:
    """Ask for an effect's approval. `signer` is about to sign it, so nobody is called if that will do."""
    is_editable = bool(action.editable) and doubt is None
    return _ask(
        tx,
        run,
        effect.name,
        action.deciders,
        action.expires,
        why=why,
        effect_id=effect.id,
        fingerprint=fingerprint(run, action, effect.node),
        doubt=doubt,
        already_sent=already_sent or [],
        replaces=replaces,
        editable=list(action.editable) if is_editable else None,
        tools=list(action.tools) if is_editable else None,
        signer=signer,
    )


def ask_for_more(tx: Tx, run: RunRecord, spent: Spent, deciders: Deciders, expires: float) -> None:
    """Ask for a higher limit on a spent budget, unless that is pending or has just been granted.

    Either can be so, since another decision can wake the run meanwhile.
    """
    same = digest(spent.name, spent.day)
    is_asked = any(pending.fingerprint == same for pending in queries.pending_approvals(tx, run.id))
    if not is_asked and not budgets.was_raised(tx, run, spent):
        subject: dict[str, Any] = {"budget": spent.request(), "fingerprint": same, "already_sent": []}
        _ask(tx, run, RAISE_BUDGET, deciders, expires, why=str(spent), **subject)


def _ask(
    tx: Tx,
    run: RunRecord,
    name: str,
    deciders: Deciders,
    expires: float,
    signer: Principal | None = None,
    **subject: Any,
) -> ApprovalRecord:
    approval = tx.insert(
        approvals,
        id=runs.new_id(),
        thread_id=run.thread_id,
        run_id=run.id,
        tenant=run.tenant,
        status=ApprovalStatus.PENDING,
        role=next(iter(deciders.roles), None),
        **asdict(deciders),
        approved_by=[],
        requester=run.requester,
        created_at=tx.now,
        expires_at=tx.now + expires,
        **subject,
    )
    waits.add(tx, WaitKind.APPROVAL, approval, approval.expires_at)
    data: dict[str, Any] = {"approval": approval.id, "effect": approval.effect_id, "name": name}
    data |= {"role": approval.role, "why": approval.why} | ({"doubtful": True} if approval.doubt else {})
    tx.emit(run.thread_id, run.id, "approval.requested", **data)
    if signer is None or approval.approvers > 1 or not may_sign(signer, approval):
        kind = NoticeKind.DOUBTFUL if approval.doubt else NoticeKind.APPROVAL
        notice = Notice(kind, approval.id, run.tenant, approval.role, approval.expires_at)
        outbox.announce(tx, "approval.needed", run.thread_id, run.id, notice, **data)
    return approval


def is_decider(by: Principal, approval: Terms) -> bool:
    """Return whether this person may give any answer to the approval."""
    if confining_roles(by):
        return False
    if approval.doubt is None:
        return may_decide(by, approval.roles, approval.requester if counts_as_requester(by) else "")
    return OPERATOR in by.roles or _has_roles(by, approval)


def may_sign(by: Principal, approval: Terms) -> bool:
    return is_decider(by, approval) and (approval.self_approval or not is_same_person(by.id, approval.requester))


def awaits(by: Principal, approval: Terms) -> bool:
    """Return whether this person can still give a pending approval an answer other than a rejection."""
    return (is_decider if approval.doubt else may_sign)(by, approval) and not _has_signed(by, approval)


def _has_signed(by: Principal, approval: Terms) -> bool:
    return any(is_same_person(by.id, signer) for signer in approval.approved_by)


def _has_roles(by: Principal, approval: Terms) -> bool:
    return bool(approval.roles) and all(role in by.roles for role in approval.roles)


def require_decider(by: Principal, approval: ApprovalRecord) -> None:
    if is_decider(by, approval):
        return
    roles = _roles_of(approval)
    if approval.doubt is not None:
        raise Forbidden(
            f"Approval {approval.id} is for a call that may already have been sent, so it needs "
            f"{f'{roles}, or ' * bool(roles)}the role {OPERATOR!r}. Ask someone who may decide it."
        )
    if not roles and not counts_as_requester(by):
        raise Forbidden(
            f"Approval {approval.id} names no role. To decide it for its requester, {via_of(by)} needs the role "
            f"{VOUCH_REQUESTERS!r}.",
            code="cannot_vouch",
        )
    needed = roles or f"{'its requester or ' * approval.self_approval}the role {OPERATOR!r}"
    raise Forbidden(f"Approval {approval.id} needs {needed}. Ask someone who may decide it.")


def _roles_of(approval: ApprovalRecord) -> str:
    return " and ".join(f"the role {role!r}" for role in approval.roles)


def _require_role_to_send(by: Principal, approval: ApprovalRecord) -> None:
    """Raise unless the user has the roles that the effect itself needs. An operator may only settle the doubt."""
    if approval.doubt == Doubt.ALSO and approval.roles and not _has_roles(by, approval):
        raise Forbidden(
            f"Sending the call of approval {approval.id} needs {_roles_of(approval)}. As an operator you can reject "
            "it, or say that it is the same as one that was sent."
        )


def _require_doubtful(approval: ApprovalRecord) -> None:
    if approval.doubt is None:
        raise InvalidInput(
            f"Approval {approval.id} is not for a doubtful call, so it can only be approved or rejected, by itself.",
            code="not_doubtful",
        )


def require_not_requester(by: Principal, approval: ApprovalRecord) -> None:
    if not approval.self_approval and is_same_person(by.id, approval.requester):
        raise Forbidden(
            f"The policy does not let {by.id} approve their own request. Ask someone else to decide {approval.id}.",
            code="own_request",
        )


def _require_another_person(by: Principal, approval: ApprovalRecord) -> None:
    require_not_requester(by, approval)
    if _has_signed(by, approval):
        raise Conflict(
            f"{by.id} has already approved {approval.id}, which needs {approval.approvers} different people. "
            "Ask someone else.",
            code="already_approved",
        )


def require_undecided(approval: ApprovalRecord) -> None:
    if approval.status == ApprovalStatus.VOID:
        raise Conflict(
            f"Approval {approval.id} is void: its action changed or its run ended. List the pending approvals again.",
            code="approval_void",
        )
    if approval.status not in (ApprovalStatus.PENDING, ApprovalStatus.EXPIRED):
        verb = {ApprovalStatus.REJECTED: "rejected", ApprovalStatus.SAME: "answered"}.get(approval.status, "approved")
        raise Conflict(
            f"Approval {approval.id} was already {verb} by {approval.decided_by}. List the pending approvals again.",
            code="already_decided",
        )


def decide_if_pending(
    tx: Tx,
    seen: ApprovalRecord,
    by: Principal,
    answer: Answer,
    reason: str | None = None,
    rest_of_node: bool = False,
    same_as: str | None = None,
) -> ApprovalRecord:
    """Record a decision, and act on it if it is the last needed. An overdue approval is returned as expired."""
    require_decider(by, seen)
    if rest_of_node or answer == Answer.SAME:
        _require_doubtful(seen)
    approval = expire_if_due(tx, seen)
    require_undecided(approval)
    if approval.status == ApprovalStatus.EXPIRED:
        return approval
    about = {"approval": seen.id, "effect": seen.effect_id, "by": by.id, "role": seen.role, "reason": reason}
    emit = partial(tx.emit, seen.thread_id, seen.run_id, **about, via=via_of(by), rest_of_node=rest_of_node or None)
    note = partial(decisions.add, tx, approval, by, reason=reason)
    decided = {"decided_by": by.id, "decided_at": tx.now, "reason": reason}
    close = partial(tx.update, approvals, seen.id, **decided, rest_of_node=answer if rest_of_node else None)
    if rest_of_node:  # It may cover the calls of tasks that wait for other approvals.
        waits.mark_woken(tx, seen.run_id)
    if answer == Answer.SAME:
        original = _original(tx, approval, same_as)
        note(DecisionKind.SAME)
        emit("approval.same", same_as=original.id)
        return _take_as_same(tx, close(status=ApprovalStatus.SAME), original, by)
    if answer == Answer.REJECT:
        note(DecisionKind.REJECTED)
        approval, because = close(status=ApprovalStatus.REJECTED), f" Reason: {reason}" if reason else ""
        emit("approval.rejected")
        if approval.budget is None:
            _abandon(tx, approval, Ending.REJECTED, f"A person rejected this action, so it was not done.{because}")
        else:
            _fail_run(tx, approval, f"{by.id} would not grant more.{because}")
        return approval
    _require_role_to_send(by, approval)
    _require_another_person(by, approval)
    note(DecisionKind.APPROVED)
    approved_by = [*approval.approved_by, by.id]
    if len(approved_by) < approval.approvers:
        emit("approval.signed")
        return tx.update(approvals, seen.id, approved_by=approved_by)
    emit("approval.approved")
    if approval.budget is not None:
        budgets.grant(tx, runs.get(tx, seen.run_id), approval.budget)
    waits.wake(tx, seen)
    return close(
        status=ApprovalStatus.APPROVED if approval.budget is None else ApprovalStatus.USED, approved_by=approved_by
    )


def _original(tx: Tx, approval: ApprovalRecord, effect_id: str | None) -> EffectRecord:
    """Return the effect that a person named among those already sent. The only one needs no naming."""
    ids: list[str] = [sent["id"] for sent in approval.already_sent]
    if not (effect_id in ids or (effect_id is None and len(ids) == 1)):
        raise InvalidInput(
            f"Say which of the effects in `already_sent` the call of approval {approval.id} is the same as: "
            f"{', '.join(ids)}.",
            code="which_effect",
        )
    original = ledger.get(tx, effect_id or ids[0])
    if original.status not in HOLDS_KEY and original.id != approval.effect_id:
        fate = "has been undone" if original.undone_by else "has turned out not to have happened"
        raise Conflict(
            f"Effect {original.id} {fate}, so nothing can be the same as it. Approve or reject the call.",
            code="did_not_happen",
        )
    return original


def _take_as_same(tx: Tx, approval: ApprovalRecord, original: EffectRecord, by: Principal) -> ApprovalRecord:
    """Give a doubtful call the outcome of an effect that was already sent."""
    if original.id == approval.effect_id:  # It was sent without the ledger's knowledge: see `gaps`.
        after_restore.presume_on_word(tx, original, by.id)
        waits.wake(tx, approval)
    else:
        message = f"A person said that it is the same as effect {original.id}, so it was not sent again."
        _abandon(tx, approval, Ending.DUPLICATE, message, same_as=original.id)
    return approval


def _abandon(tx: Tx, approval: ApprovalRecord, ending: Ending, message: str, **changes: Any) -> None:
    ledger.abandon(tx, ledger.get(tx, filled(approval.effect_id)), ending, message, **changes)
    waits.wake(tx, approval)


def _fail_run(tx: Tx, approval: ApprovalRecord, message: str) -> None:
    problem = Problem(budget.code(filled(approval.budget)["budget"]), f"{approval.why} {message}")
    waits.remove(tx, approval.id)
    stops.end(tx, runs.get(tx, approval.run_id), RunStatus.FAILED, problem)


def expire(tx: Tx, approval: ApprovalRecord) -> ApprovalRecord:
    expired = tx.update(approvals, approval.id, status=ApprovalStatus.EXPIRED)
    tx.emit(approval.thread_id, approval.run_id, "approval.expired", approval=approval.id)
    if approval.budget is None:
        _abandon(tx, approval, Ending.EXPIRED, ledger.LAPSE)
    else:
        _fail_run(tx, approval, "Nobody granted more in time. Retry the run to ask again.")
    return expired


def expire_if_due(tx: Tx, seen: ApprovalRecord) -> ApprovalRecord:
    tx.lock(seen.thread_id)
    approval = tx.get(approvals, seen.id)
    due = approval.status == ApprovalStatus.PENDING and approval.expires_at <= tx.now
    return expire(tx, approval) if due else approval


def overdue(tx: Tx) -> list[ApprovalRecord]:
    return [tx.get(approvals, wait.subject_id) for wait in waits.due(tx, WaitKind.APPROVAL)]
