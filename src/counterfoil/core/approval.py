"""An approval: one person's decision on one exact action."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class ApprovalStatus(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    VOID = "void"
    USED = "used"


# It can still lead to a send.
STANDING = (ApprovalStatus.PENDING, ApprovalStatus.APPROVED)


@dataclass(frozen=True)
class Approval:
    id: str
    effect: str
    """The effect's name."""
    arguments: dict[str, Any]
    status: ApprovalStatus
    role: str | None
    requester: str
    why: str
    """Why a person is being asked."""
    already_sent: tuple[dict[str, Any], ...]
    """Earlier effects that this one may repeat: the `id`, `status` and `arguments` of each."""
    replaces: str | None
    """The void approval in whose place this one is asked."""
    effect_id: str
    run_id: str
    thread: str
    node: str
    policy_hash: str
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    decided_at: datetime | None
    reason: str | None
