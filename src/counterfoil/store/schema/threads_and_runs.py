"""The tables of threads and runs, and of the policies, spending and restores that bear on a run."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from sqlalchemy import CheckConstraint, Index, text

from counterfoil.core.run import LIVE, MCP_RUN, MOVING, RunStatus
from counterfoil.store.schema.columns import (
    AsJson,
    Big,
    Bytewise,
    Encrypted,
    EncryptedBytes,
    Key,
    Serial,
    Stored,
    ThreadId,
    among,
    index_where,
    partial_index,
    table,
)

# What retention has yet to look at, and what it has not seen to be waiting. So a sweep reads only what is due.
UNPRUNED = "deleted_at IS NULL AND pruned_at != updated_at"
AGEING = "deleted_at IS NULL AND (kept IS NOT NULL OR pruned_at != updated_at)"
MORTAL = "ttl IS NOT NULL AND (kept IS NOT NULL OR pruned_at != updated_at)"
IS_FORK = "lineage != id"

NO_THREAD, NO_RUN = -1, ""
"""The ids of the thread and the run to which a row refers once retention has removed its own."""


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
    was_copied: bool | None
    metadata: Encrypted[dict[str, Any]] | None
    is_temporary: bool  # Made for a stateless run.
    ttl: float | None  # It is deleted once it has been idle for this long.
    created_at: float
    updated_at: float
    pruned_at: Annotated[float, Stored(server_default=text("0"))]  # Its `updated_at` when last looked at.
    kept: Big | None  # It then had at most this many checkpoints. NULL if it had a live run.
    deleted_at: float | None  # The row stays for as long as its runs and events do.
    erased_at: float | None
    undone_at: float | None  # When an effect that its state may tell of was last undone.
    oldest_at: Annotated[float, Stored(server_default=text("0"))]  # Retention looks at its runs once this time is old.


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
    Index("cf_threads_oldest", "oldest_at"),
)


class UndoRequest(TypedDict):
    """What an undo's own run is to do."""

    of: str  # The run that it acts for.
    effects: list[str]  # Their ids, newest first.
    asked_by: Literal["operator", "owner", "policy"]
    plan: str | None  # The id of the plan that was carried out.


class Descent(TypedDict):
    """The run from which another set out, where that is not simply the thread's next turn."""

    run: str
    checkpoint: str | None  # None if it only took over the step at which that run had stopped.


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
    request: Encrypted[str] | None  # A line of its input, which outlasts `input` but not its thread.
    parent: AsJson[Descent] | None
    retries: int | None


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
    index_where("cf_runs_forks", "lineage", condition=IS_FORK),
    Index("cf_runs_recent", "tenant", "created_at"),
    Index("cf_runs_thread", "thread_id"),
)


@dataclass(frozen=True)
class SpentKeyRecord:
    """A request's key, or the name of a thread that has paused, whose run retention has removed."""

    digest: Key[str]  # Keyed.
    at: float


spent_keys = table("cf_spent_keys", SpentKeyRecord, sqlite_with_rowid=False)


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
