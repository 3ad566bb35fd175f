"""What has come of an approval. An approval's own status ends at `used`, which says only that its action was begun."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class OutcomeStatus(StrEnum):
    SIGNED = "signed"  # Someone has approved it, and it needs more people.
    APPROVED = "approved"
    SENDING = "sending"
    ACCEPTED = "accepted"
    DONE = "done"
    REFUSED = "refused"  # By the service.
    FAILED = "failed"  # It was tried, and did not happen.
    UNKNOWN = "unknown"
    UNDONE = "undone"
    BLOCKED = "blocked"  # By the policy, `authorize` or the budget.
    CANCELLED = "cancelled"
    RUN_FAILED = "run_failed"
    EXPIRED = "expired"
    REJECTED = "rejected"
    SAME = "same"
    REPLACED = "replaced"
    WITHDRAWN = "withdrawn"  # Its run stopped asking for it.


@dataclass(frozen=True)
class ApprovalOutcome:
    """How an approval's action stands or ended. It has only what an approver who cannot read the thread may know."""

    status: OutcomeStatus
    reason: str | None = None
    """The service's words, the policy's or a person's, or why the approval is void."""
    result: Any = None
    """What the effect returned, as JSON data."""
    replaced_by: str | None = None
    """The approval that was asked for in its place."""
    settled_by: str | None = None
    """The operator on whose word it failed."""
