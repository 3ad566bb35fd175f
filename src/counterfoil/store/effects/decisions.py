"""Each person's decision on an approval. The approval's row holds them, and `cf_deciders` finds them by person."""

from typing import Any

from counterfoil.core.approval import DecisionKind
from counterfoil.core.principal import Principal
from counterfoil.core.vouching import folded, is_same_person, via_of
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import ApprovalRecord, approvals, deciders


def add(tx: Tx, approval: ApprovalRecord, by: Principal, kind: DecisionKind, reason: str | None) -> None:
    """Add a decision to an approval, which must have been read under its thread's lock."""
    decision = {"by": by.id, "via": via_of(by), "kind": kind, "reason": reason, "at": tx.now}
    tx.change(approvals, approval.id, decisions=[*(approval.decisions or ()), decision])
    listed = {"approval_id": approval.id, "person": folded(by.id), "tenant": approval.tenant, "decided_at": tx.now}
    tx.upsert(deciders, [listed])


def unlist(tx: Tx, approval_id: str, person: str) -> None:
    """Take an approval off the list of what a person decided."""
    tx.execute(deciders.delete().filter_by(approval_id=approval_id, person=folded(person)))


def last_decided_at(approval: ApprovalRecord, person: str) -> float:
    """Return the time by which the approval is ordered in that person's list."""
    return float([it["at"] for it in approval.decisions or () if is_same_person(it["by"], person)][-1])


def vias(decisions: list[dict[str, Any]] | None) -> dict[str, str]:
    """Return, for each person who decided through another user, that user."""
    return {it["by"]: it["via"] for it in decisions or () if it["via"]}
