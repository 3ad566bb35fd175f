"""The tables of threads and runs, and of what runs asked for and what came of it."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from sqlalchemy import CheckConstraint, Index, and_, text

from counterfoil.core.approval import STANDING, Answer, ApprovalStatus, Doubt
from counterfoil.core.effect import HOLDS_KEY, OPEN, EffectStatus, Ending
from counterfoil.core.effect_state import KNOWN_NOT_APPLIED, STATUS, State, states_of
from counterfoil.core.errors import Problem
from counterfoil.core.run import LIVE, MCP_RUN, MOVING, QuestionStatus, RunStatus, WaitKind
from counterfoil.store.schema.columns import (
    AsJson,
    Big,
    Bytewise,
    EffectId,
    Encrypted,
    EncryptedBytes,
    EncryptedValue,
    Key,
    RunId,
    Serial,
    Stored,
    ThreadId,
    among,
    filled,
    index_where,
    partial_index,
    status_in,
    table,
)


def _in_status(*statuses: str) -> str:
    return among(states_of(*statuses), "state")


# What retention has yet to look at, and what it has not seen to be waiting. So a sweep reads only what is due.
UNPRUNED = "deleted_at IS NULL AND pruned_at != updated_at"
AGEING = "deleted_at IS NULL AND (kept IS NOT NULL OR pruned_at != updated_at)"
MORTAL = "ttl IS NOT NULL AND (kept IS NOT NULL OR pruned_at != updated_at)"
HOLDS_FOLDED = f"{_in_status(*HOLDS_KEY)} AND folded IS NOT NULL AND shares_folded IS NULL"
# The events that the audit reads: calls that another's effect answered, what was decided or learned, and signals.
REPEATS = "kind IN ('effect.repeated', 'effect.conflict', 'effect.withheld', 'effect.reworded')"
FINDINGS = (
    "kind IN ('approval.signed', 'approval.approved', 'approval.rejected', 'approval.expired', 'approval.void', "
    "'approval.same', "
    "'effect.unknown', 'effect.not_applied', 'effect.committed', 'effect.failed', 'effect.contradicted', "
    "'approval.edited', 'effect.accepted', 'effect.undone', 'undo.requested', 'undo.dismissed')"
)
SIGNALS = "kind = 'signal.received'"


@dataclass(frozen=True)
class ThreadRecord:
    """A thread, with its lease and its counters. Every write to a thread locks this row first."""

    id: Key[Serial]
    tenant: str
    name: str
    starter: str
    last_run_id: str | None
    epoch: Big
    holder: str | None
    lease_until: float | None
    event_seq: Big
    checkpoint_seq: Big
    part_seq: Big
    followed_until: float | None
    graph: str | None  # Of its last run or edit.
    # It was edited, copied or rolled back, so its next run may reach the work since this checkpoint again.
    redo_from: Big | None
    ancestors: AsJson[list[int]] | None  # The threads that it is a copy of.
    metadata: Encrypted[dict[str, Any]] | None
    is_temporary: bool  # Made for a stateless run.
    ttl: float | None  # It is deleted once it has been idle for this long.
    created_at: float
    updated_at: float
    pruned_at: Annotated[float, Stored(server_default=text("0"))]  # Its `updated_at` when last looked at.
    kept: Big | None  # It then had at most this many checkpoints. NULL if it had a live run.
    deleted_at: float | None  # The row stays, because the ledger refers to it.
    erased_at: float | None
    undone_at: float | None  # When an effect that its state may tell of was last undone.


threads = table(
    "cf_threads",
    ThreadRecord,
    index_where("cf_threads_name", "tenant", "name", condition="deleted_at IS NULL", unique=True),
    index_where("cf_threads_mortal", "ttl", "updated_at", condition=MORTAL),
    index_where("cf_threads_unpruned", "pruned_at", condition=UNPRUNED),
    index_where("cf_threads_ageing", "updated_at", condition=AGEING),
    index_where("cf_threads_kept", "kept", condition="deleted_at IS NULL AND kept IS NOT NULL"),
    index_where("cf_threads_deleted", "tenant", "name", condition="deleted_at IS NOT NULL"),
    index_where("cf_threads_copies", "tenant", condition="ancestors IS NOT NULL"),
    Index("cf_threads_starter", "tenant", "starter", "created_at"),
    Index("cf_threads_recent", "tenant", "created_at"),
)


class UndoRequest(TypedDict):
    """What an undo's own run is to do."""

    of: str  # The run that it acts for.
    effects: list[str]  # Their ids, newest first.
    asked_by: Literal["operator", "owner", "policy"]
    plan: str | None  # The id of the plan that was carried out.


@dataclass(frozen=True)
class RunRecord:
    id: Key[str]
    thread_id: ThreadId
    tenant: str
    status: RunStatus
    requester: str
    roles: AsJson[list[str]] | None  # NULL is every role.
    graph: str
    version: str | None
    shape: str
    policy_hash: str
    policy_mode: str | None
    request_id: str | None  # A fork inherits it, so that keys made from it come out the same.
    request_digest: Encrypted[str] | None  # Only on the run that the request itself made.
    input: EncryptedBytes | None  # NULL once a checkpoint holds it.
    base_id: str | None  # The checkpoint to which that input goes, if not the latest.
    settings: EncryptedBytes
    leg_id: str | None  # Its latest SDK run, if it has any.
    ticket: str | None  # The workflow with which it is waiting in the workers' queue.
    traceparent: Bytewise | None  # Its caller's. Without one, its trace has the run's own id.
    # It was unfinished in a backup that has been restored. What it did between these times is not on record.
    forgot_from: float | None
    forgot_until: float | None
    exported_seq: Big | None  # The stop up to which its spans have been exported.
    recoveries: int
    claimed_at_seq: Big | None
    # Keyless effects that the thread sent in this range of checkpoints may be reached again by this run.
    redo_from: Big | None
    redo_until: Big | None
    lineage: str  # The run itself or, for a fork, the first run it descends from.
    # The earlier runs of its lineage, each with the checkpoint before which their effects are also this run's.
    forked_from: AsJson[dict[str, int]] | None
    has_undone: bool | None  # It, or a run whose tasks it took over, has called `undo()`.
    checkpoint_id: str | None  # Where it last stopped.
    usage: AsJson[dict[str, Any]] | None
    carried: AsJson[dict[str, Any]] | None  # What the earlier runs of its lineage used.
    models: Encrypted[dict[str, list[str]]] | None  # By name, the hashes of the system prompts.
    error: Encrypted[dict[str, Any]] | None
    created_at: float
    updated_at: float
    # Of an imported one: the ids of the tasks that had begun, and its thread's `checkpoint_seq` when it came.
    begun_elsewhere: Encrypted[dict[str, Any]] | None
    undo_on: AsJson[list[str]] | None  # Its policy's, so that ending a run need not read that.
    undoing: AsJson[UndoRequest] | None  # Set on a run that has no graph, and undoes another's effects.


runs = table(
    "cf_runs",
    RunRecord,
    CheckConstraint(among(RunStatus), name="cf_runs_status"),
    index_where("cf_runs_request", "tenant", "request_id", condition="request_digest IS NOT NULL", unique=True),
    partial_index("cf_runs_one_live", "thread_id", statuses=LIVE, unique=True),
    partial_index("cf_runs_moving", "updated_at", statuses=MOVING),
    index_where("cf_runs_served", "updated_at", condition=f"shape = '{MCP_RUN}' AND {among(LIVE)}"),
    index_where("cf_runs_unqueued", "updated_at", condition=f"{among(MOVING)} AND ticket IS NULL"),
    index_where("cf_runs_traced", "tenant", "traceparent", condition="traceparent IS NOT NULL"),
    Index("cf_runs_recent", "tenant", "created_at"),
    Index("cf_runs_thread", "thread_id"),
)


@dataclass(frozen=True)
class GapRecord:
    """A stretch of time whose sends are not on record, because the database was restored."""

    id: Key[Serial]
    since: float
    until: float
    reconciled_at: float | None


gaps = table("cf_gaps", GapRecord)


@dataclass(frozen=True)
class PolicyRecord:
    tenant: Key[str]
    hash: Key[str]
    mode: str | None
    text: str


policies = table("cf_policies", PolicyRecord)


@dataclass(frozen=True)
class AccountRecord:
    """A budget account, which several threads draw on: a lineage of runs, or a day in UTC. Sums are decimal text."""

    tenant: Key[str]
    account: Key[str]
    used: Encrypted[dict[str, Any]]
    raised: Encrypted[dict[str, Any]]  # The limits that people have granted.


spending = table("cf_spending", AccountRecord)


@dataclass(frozen=True)
class EffectRecord:
    id: Key[str]
    thread_id: ThreadId
    run_id: RunId
    tenant: str
    state: State
    name: str
    key: Encrypted[str] | None
    identity: str  # A keyed digest, which outlasts an erasure.
    idempotency_key: Encrypted[str] | None
    arguments: Encrypted[dict[str, Any]]
    arguments_digest: Encrypted[str]
    facts: Encrypted[dict[str, Any]] | None  # The arguments as a policy's conditions see them, where that differs.
    amount: EncryptedValue
    charge: Encrypted[list[str]] | None  # The day on which its amount was counted, and that amount.
    origin: str
    version: str | None
    policy_hash: str
    scope: str
    path: str
    node: str
    unsettled_under: str | None
    checkpoint_seq: Big
    attempts: int
    sent_at: float | None
    resend_until: float | None  # The end of the service's deduplication window.
    presumed_since: float | None  # Its one attempt is only what a restore may have forgotten, from this time on.
    sender: str | None  # The process whose attempt is running, and how long it has vouched for that.
    sender_until: float | None
    lookups: int
    result: EncryptedValue
    packed_result: EncryptedBytes | None  # Where JSON and the declared type would not bring it back.
    ending: Ending | None
    error: Encrypted[dict[str, Any]] | None
    created_at: float
    updated_at: float
    erased_at: float | None
    folded: str | None  # Like `identity`, but shared by keys that only look different.
    shares_folded: bool | None  # It may hold its key beside another with the same `folded`.
    same_as: str | None  # The effect of which a person said that it is a duplicate.
    literal_key: Encrypted[str] | None  # Of one that is presumed sent: its key as 0.1.0 spelled it, if that differs.
    undoes: str | None  # The id of its original, if it is an undo that found one.
    had_undo: bool | None  # An undo was declared for it, in the process that proposed it.
    is_listed: bool | None  # It is an undo that `undo()` or an operator asked for, and not the graph's own code.
    undone_by: str | None
    skipped_keys: int | None  # How many idempotency keys before its own were used by attempts that a restore forgot.
    voided: int | None  # How many approvals of its call were voided before it, by replays that changed it.
    summary: Encrypted[str] | None
    # An approver changed `arguments` from these. `arguments_digest` is still theirs.
    asked: Encrypted[dict[str, Any]] | None
    edited_digest: Encrypted[str] | None  # Of the changed arguments, once the effect's code has checked them.
    key_digest: str | None  # Keyed, of the idempotency key, by which a callback may name it.
    reference: Encrypted[str] | None
    accepted_until: float | None  # It stays set, because from then on only a person can have it sent again.
    unverified: bool | None  # Its result came by a callback, and so has not been through `verify`.

    @property
    def status(self) -> EffectStatus:
        return STATUS[self.state]

    @property
    def first_arguments(self) -> dict[str, Any]:
        return self.arguments if self.asked is None else self.asked

    def has_arguments(self, digest: str) -> bool:
        """Return whether the digest is that of the arguments that were asked for, or of those that were sent."""
        return digest in (self.arguments_digest, self.edited_digest)

    @property
    def known_not_applied(self) -> bool:
        """Return whether it is known that no attempt so far was applied, or still can be."""
        return self.state in KNOWN_NOT_APPLIED

    @property
    def problem(self) -> Problem:
        """Return why the effect failed, was abandoned or is unknown."""
        return Problem(**filled(self.error))


effects = table(
    "cf_effects",
    EffectRecord,
    CheckConstraint(_in_status(*EffectStatus), name="cf_effects_state"),
    CheckConstraint(f"(attempts = 0) = ({_in_status('proposed', 'abandoned')})", name="cf_effects_sent"),
    CheckConstraint(f"(ending IS NOT NULL) = ({_in_status('failed', 'abandoned')})", name="cf_effects_ending"),
    CheckConstraint("(undone_by IS NOT NULL) = (state = 'undone')", name="cf_effects_undone"),
    index_where("cf_effects_one_per_key", "identity", condition=_in_status(*HOLDS_KEY), unique=True),
    index_where("cf_effects_one_per_folded", "folded", condition=HOLDS_FOLDED, unique=True),
    index_where("cf_effects_folded", "folded", condition="folded IS NOT NULL"),
    index_where("cf_effects_open", "sender_until", condition=_in_status(*OPEN)),
    index_where("cf_effects_key_digest", "key_digest", condition="key_digest IS NOT NULL"),
    Index("cf_effects_identity", "identity"),
    Index("cf_effects_run", "run_id", "state"),
    Index("cf_effects_thread", "thread_id", "checkpoint_seq"),
    Index("cf_effects_recent", "tenant", "created_at"),
)


# It may have been applied, and nobody has said whether it was.
IS_IN_DOUBT = status_in(effects, OPEN) & and_(*(effects.c.state != state for state in KNOWN_NOT_APPLIED))


@dataclass(frozen=True)
class CallRecord:
    """Binds each call site to its row in the ledger."""

    thread_id: Key[ThreadId]
    scope: Key[str]
    name: Key[str]
    digest: Key[str]  # Keyed. Of the key and the arguments.
    slot: Key[int]
    run_id: RunId
    effect_id: EffectId
    repeat: bool
    conflict: bool  # The effect has this call's key, but other arguments.
    path: str
    tool_call_id: Encrypted[str] | None
    checkpoint_seq: Big | None  # The thread's, when the call was made. NULL for one that 0.1.0 recorded.
    reworded: bool | None  # The effect is what this call asks for, though its arguments may differ.


calls = table(
    "cf_calls",
    CallRecord,
    Index("cf_calls_run", "run_id"),
    Index("cf_calls_effect", "effect_id"),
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


approvals = table(
    "cf_approvals",
    ApprovalRecord,
    CheckConstraint(among(ApprovalStatus), name="cf_approvals_status"),
    CheckConstraint(
        "decided_by IS NOT NULL OR status NOT IN ('approved', 'used', 'rejected', 'same')", name="cf_approvals_decided"
    ),
    CheckConstraint("(effect_id IS NULL) != (budget IS NULL)", name="cf_approvals_subject"),
    partial_index("cf_approvals_one_per_effect", "effect_id", statuses=(*STANDING, ApprovalStatus.USED), unique=True),
    Index("cf_approvals_run", "run_id"),
    Index("cf_approvals_thread", "thread_id"),
    Index("cf_approvals_recent", "tenant", "created_at"),
)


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
    Index("cf_waits_inbox", "tenant", "kind", "created_at"),
    Index("cf_waits_due", "kind", "due_at", "tenant"),
)


@dataclass(frozen=True)
class EventRecord:
    thread_id: Key[ThreadId]
    seq: Key[Big]
    run_id: str | None
    kind: str
    data: Encrypted[dict[str, Any]]
    at: float


events = table(
    "cf_events",
    EventRecord,
    index_where("cf_events_repeats", "at", condition=REPEATS),
    index_where("cf_events_findings", "run_id", condition=FINDINGS),
    index_where("cf_events_signals", "at", condition=SIGNALS),
    sqlite_with_rowid=False,
)


@dataclass(frozen=True)
class SpanRecord:
    id: Key[Serial]
    thread_id: ThreadId
    run_id: str
    seq: Big  # Of the thread's next event.
    data: Encrypted[list[Any]]
    at: float


spans = table(
    "cf_spans",
    SpanRecord,
    Index("cf_spans_run", "thread_id", "run_id"),
    Index("cf_spans_age", "at"),
)
