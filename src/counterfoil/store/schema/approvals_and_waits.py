"""The tables of approvals and questions, and of all that runs wait for."""

from dataclasses import dataclass
from typing import Annotated, Any

from sqlalchemy import CheckConstraint, Index

from counterfoil.core.approval import STANDING, Answer, ApprovalStatus, Doubt
from counterfoil.core.approval_outcome import OutcomeStatus
from counterfoil.core.run import QuestionStatus, WaitKind
from counterfoil.store.schema.columns import (
    AsJson,
    EffectId,
    Encrypted,
    EncryptedBytes,
    Key,
    RunId,
    Stored,
    ThreadId,
    among,
    partial_index,
    table,
)


@dataclass(frozen=True)
class ApprovalRecord:
    id: Key[str]
    thread_id: ThreadId
    run_id: RunId
    effect_id: EffectId | None
    budget: Encrypted[dict[str, Any]] | None  # In place of an effect: the limit that it would raise.
    tenant: str
    status: ApprovalStatus
    fingerprint: Encrypted[str]
    role: str | None  # The first of `roles`, by which it is listed.
    roles: AsJson[list[str]]
    approvers: int
    self_approval: bool
    approved_by: AsJson[list[str]]
    requester: str
    why: Encrypted[str]
    already_sent: Encrypted[list[dict[str, Any]]]
    replaces: str | None
    shown_at: str | None  # The root checkpoint at which its run waited for it.
    decided_by: str | None
    decided_at: float | None
    reason: Encrypted[str] | None
    created_at: float
    expires_at: float
    doubt: Doubt | None  # Set where the call may be one of `already_sent`.
    rest_of_node: Answer | None  # The answer, where it also covers the node's other doubtful calls.
    editable: AsJson[list[str]] | None
    tools: AsJson[list[str]] | None  # Of an editable one: the tools that made the call, which a policy's rule may name.
    former_arguments: Encrypted[dict[str, Any]] | None  # What it showed, if its effect has been edited since.
    former_summary: Encrypted[str] | None
    decisions: Encrypted[list[dict[str, Any]]] | None  # The fields of each `ApprovalDecision`.
    void_reason: Encrypted[str] | None
    void_cause: OutcomeStatus | None  # Set where the end of its run made it void. A retry changes the run's own status.


approvals = table(
    "cf_approvals",
    ApprovalRecord,
    CheckConstraint(among(ApprovalStatus), name="cf_approvals_status"),
    CheckConstraint(
        "decided_by IS NOT NULL OR status NOT IN ('approved', 'used', 'rejected', 'same')", name="cf_approvals_decided"
    ),
    CheckConstraint("(effect_id IS NULL) != (budget IS NULL)", name="cf_approvals_subject"),
    partial_index("cf_approvals_one_per_effect", "effect_id", statuses=(*STANDING, ApprovalStatus.USED), unique=True),
    Index("cf_approvals_effect", "effect_id"),
    Index("cf_approvals_run", "run_id"),
    Index("cf_approvals_thread", "thread_id"),
    Index("cf_approvals_recent", "tenant", "created_at"),
)


@dataclass(frozen=True)
class DeciderRecord:
    """An entry in the list of what one person has decided."""

    approval_id: Key[Annotated[str, Stored(references="cf_approvals.id")]]
    person: Key[str]  # Folded, so that every spelling of their name has one list.
    tenant: str
    decided_at: float


deciders = table("cf_deciders", DeciderRecord, Index("cf_deciders_recent", "tenant", "person", "decided_at"))


@dataclass(frozen=True)
class QuestionRecord:
    id: Key[str]
    thread_id: ThreadId
    run_id: RunId
    tenant: str
    status: QuestionStatus
    interrupt_id: str
    node: str
    # The task that asked, and how many answers it had by then. A breakpoint has no task.
    ns: str
    checkpoint_id: str
    task_id: str | None
    position: int
    value: EncryptedBytes
    response_schema: Encrypted[dict[str, Any]] | None
    answer: EncryptedBytes | None
    answered_by: str | None
    shown_at: str | None
    refusal: Encrypted[str] | None  # Why the graph would not take the last answer.
    created_at: float


questions = table(
    "cf_questions",
    QuestionRecord,
    CheckConstraint(among(QuestionStatus), name="cf_questions_status"),
    CheckConstraint("status != 'answered' OR answer IS NOT NULL", name="cf_questions_answer"),
    Index("cf_questions_run", "run_id"),
    Index("cf_questions_thread", "thread_id"),
    Index("cf_questions_recent", "tenant", "created_at"),
)


@dataclass(frozen=True)
class WaitRecord:
    subject_id: Key[str]
    run_id: Key[RunId]
    thread_id: ThreadId
    tenant: str
    kind: WaitKind
    due_at: float | None
    created_at: float  # The subject's, by which the inbox is ordered.
    woken_at: float | None  # When its task was last told to look again. Otherwise a task is skipped while it waits.


waits = table(
    "cf_waits",
    WaitRecord,
    Index("cf_waits_run", "run_id"),
    Index("cf_waits_thread", "thread_id"),
    Index("cf_waits_inbox", "tenant", "kind", "created_at"),
    Index("cf_waits_due", "kind", "due_at", "tenant"),
)
