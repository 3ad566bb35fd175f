"""An approval: one person's decision on one exact action."""

from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Any

from counterfoil.core.approval_outcome import ApprovalOutcome


class ApprovalStatus(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    VOID = "void"
    USED = "used"
    SAME = "same"


class Doubt(StrEnum):
    """Whether the doubt is all that a doubtful call's approval is about."""

    ONLY = "only"
    ALSO = "also"  # The call would need an approval anyway, so the usual people have to give it.


class Answer(StrEnum):
    """What a person can say of a doubtful call."""

    NEW = "new"
    SAME = "same"
    REJECT = "reject"


class DecisionKind(StrEnum):
    APPROVED = "approved"
    REJECTED = "rejected"
    SAME = "same"
    EDITED = "edited"  # Another approval has taken its place, with the new arguments.


# It can still lead to a send.
STANDING = (ApprovalStatus.PENDING, ApprovalStatus.APPROVED)
# In seconds, where nobody has said how long it stands.
LIFETIME = 86400


@dataclass(frozen=True)
class Deciders:
    """The people who have to approve an action."""

    roles: tuple[str, ...] = ()
    """Each approver needs all of these roles. With none, an approver is the requester or an operator."""
    approvers: int = 1
    self_approval: bool = True

    def with_role(self, role: str | None) -> "Deciders":
        return self if role is None else replace(self, roles=tuple(dict.fromkeys([role, *self.roles])))


@dataclass(frozen=True)
class ApprovalDecision:
    """What one person decided."""

    by: str
    via: str | None
    """The user who decided in their name, such as a chat bot."""
    kind: DecisionKind
    reason: str | None
    at: datetime


@dataclass(frozen=True)
class Approval:
    id: str
    effect: str
    """The effect's name, or `raise_budget`."""
    arguments: dict[str, Any]
    status: ApprovalStatus
    role: str | None
    """The first of `roles`."""
    roles: tuple[str, ...]
    """An approver needs all of these."""
    approvers: int
    """How many different people have to approve."""
    approved_by: tuple[str, ...]
    self_approval: bool
    """Whether the requester may be one of them."""
    requester: str
    why: str
    """Why a person is being asked."""
    doubtful: bool
    """Whether the call may be an action that was already sent. Then its requester has no say, as such."""
    already_sent: tuple[dict[str, Any], ...]
    """The effects that it may repeat, most alike first: the `id`, `status` and `arguments` of each.

    The arguments of another thread's effect are None, except in a list that is made for one who may decide.
    """
    same_as: str | None
    """The effect that a person said this call is the same as."""
    rest_of_node: bool
    """Whether the answer also covers the node's other doubtful calls of this effect."""
    replaces: str | None
    """The void approval in whose place this one is asked."""
    effect_id: str | None
    """None where it raises a budget."""
    run_id: str
    thread: str
    node: str
    policy_hash: str
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    decided_at: datetime | None
    reason: str | None
    decisions: tuple[ApprovalDecision, ...]
    """Each person's decision so far, oldest first."""
    summary: str | None
    """The effect's own sentence about `arguments`."""
    editable: tuple[str, ...]
    """The arguments that an approver may change."""
    asked: dict[str, Any] | None
    """The arguments that were first asked for, if an approver has changed them."""
    outcome: ApprovalOutcome | None
    """How its action stands or ended. None until someone has decided, or it has closed."""
