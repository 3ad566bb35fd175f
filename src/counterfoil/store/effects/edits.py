"""Recording an approver's change to a proposal, and holding the run's own check of it against the record.

The proposal keeps its row and its `arguments_digest`, so the replayed call finds it. Its arguments change only in a
transaction that voids its approval, so a signature is always for the arguments that its approval showed.
"""

from dataclasses import replace
from typing import Any

from counterfoil.core import edit
from counterfoil.core.action import Action
from counterfoil.core.approval import Answer, ApprovalStatus, Deciders, DecisionKind
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.vouching import via_of
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals, decisions, ledger
from counterfoil.store.runs import runs
from counterfoil.store.schema import ApprovalRecord, EffectRecord, RunRecord, effects, filled
from counterfoil.store.schema import approvals as approvals_table

AFTER_EDIT = "An approver changed an earlier request for this."


def require_editable(approval: ApprovalRecord, changes: dict[str, Any]) -> None:
    editable = approval.editable or []
    if not (fixed := [name for name in changes if name not in editable]):
        return
    if approval.doubt is not None:
        why = "Its call may already have been sent as it stands, so say first whether it was."
    elif editable:
        why = f"Only {', '.join(editable)} can be. Reject it and say what to change."
    else:
        why = "Nothing in it is `editable`. Reject it and say what to change."
    raise InvalidInput(
        f"{', '.join(fixed):.200} cannot be changed in approval {approval.id}. {why}", code="not_editable"
    )


def record_if_pending(
    tx: Tx, seen: ApprovalRecord, by: Principal, reason: str | None, changes: dict[str, Any], checked: Action | None
) -> ApprovalRecord:
    """Replace an approval with one for the changed arguments, which the editor signs if they may. Return that one.

    Without `checked`, it is asked on the old one's terms. An overdue approval is returned as expired.
    """
    approvals.require_decider(by, seen)
    approvals.require_not_requester(by, seen)
    require_editable(seen, changes)
    old = approvals.expire_if_due(tx, seen)
    approvals.require_undecided(old)
    if old.status == ApprovalStatus.EXPIRED:
        return old
    effect, run = tx.get(effects, filled(old.effect_id), lock=True), runs.get(tx, old.run_id)
    action = _unchecked(effect, old, changes) if checked is None else checked
    names = ", ".join(changes)
    effect = _change(tx, effect, old, action, f"An approver changed its {names}.", asked=effect.first_arguments)
    why = action.approval_reason or "The values that were first asked for needed approval."
    # Where the new values name no role, those who could decide it still can, and it stays in their inbox.
    terms = replace(action, deciders=replace(action.deciders, roles=action.deciders.roles or tuple(old.roles)))
    ask = approvals.ask(tx, run, effect, terms, why, replaces=old.id, signer=by)
    about = {"approval": ask.id, "replaces": old.id, "effect": effect.id, "name": effect.name, "changed": list(changes)}
    tx.emit(run.thread_id, run.id, "approval.edited", **about, by=by.id, via=via_of(by), reason=reason)
    decisions.add(tx, old, by, DecisionKind.EDITED, reason)
    new = tx.update(approvals_table, ask.id, shown_at=old.shown_at)
    if not approvals.may_sign(by, new):
        return new
    decisions.unlist(tx, old.id, by.id)  # The editor made one decision, which is listed under the new approval.
    return approvals.decide_if_pending(tx, new, by, Answer.NEW, reason)


def _unchecked(effect: EffectRecord, old: ApprovalRecord, changes: dict[str, Any]) -> Action:
    arguments = effect.arguments | changes
    return Action(
        effect.name,
        effect.key,
        arguments,
        effect.arguments_digest,
        version=effect.version,
        approval_reason=old.why,
        deciders=Deciders(tuple(old.roles), old.approvers, old.self_approval),
        expires=old.expires_at - old.created_at,
        editable=tuple(old.editable or ()),
        tools=tuple(old.tools or ()),
        edit=edit.Edit(effect.id, arguments),
    )


def needs_checking(effect: EffectRecord, action: Action) -> bool:
    """Return whether the action has yet to be evaluated for the arguments that its proposal has now."""
    if action.edit is None:
        return effect.asked is not None
    return effect.asked is None or (action.edit.effect_id, action.edit.checked) != (effect.id, effect.arguments)


def settle(tx: Tx, run: RunRecord, effect: EffectRecord, action: Action) -> EffectRecord:
    """Record what the run made of the new values, which the process that took the decision may not have known."""
    if refusal := filled(action.edit).refusal:
        return _take_back(tx, run, effect, replace(action, edit=None), refusal)
    values = _values_of(action)
    is_known = all(getattr(effect, name) == value for name, value in values.items())
    return effect if is_known else tx.update(effects, effect.id, **values)


def _take_back(tx: Tx, run: RunRecord, effect: EffectRecord, action: Action, why: str) -> EffectRecord:
    """Return a proposal to the arguments that were asked for, and ask again."""
    old = ledger.approval_of(tx, effect.id)
    effect = _change(tx, effect, old, action, why, asked=None)
    approvals.ask(tx, run, effect, action, why, replaces=old.id if old else None)
    return effect


def _change(
    tx: Tx, effect: EffectRecord, old: ApprovalRecord | None, to: Action, why: str, asked: dict[str, Any] | None
) -> EffectRecord:
    if old is not None:
        ledger.void(tx, old, why)
    ours = approvals_table.c.run_id == effect.run_id, approvals_table.c.effect_id == effect.id
    unnoted = approvals_table.update().where(*ours, approvals_table.c.former_arguments.is_(None))
    tx.execute(unnoted.values(former_arguments=effect.arguments, former_summary=effect.summary))
    return tx.update(effects, effect.id, **_values_of(to), asked=asked, updated_at=tx.now)


def _values_of(action: Action) -> dict[str, Any]:
    values = {name: getattr(action, name) for name in ("arguments", "facts", "amount", "summary")}
    return values | {"edited_digest": action.edit and action.edit.digest}
