"""The tables. Times are seconds since the epoch, by the database's clock."""

import json
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    literal_column,
    text,
)

from counterfoil.core.approval import STANDING, ApprovalStatus
from counterfoil.core.effect import HOLDS_KEY, OPEN, EffectStatus
from counterfoil.core.leg import LegStatus
from counterfoil.core.run import LIVE, MOVING, QuestionStatus, RunStatus


class Json(TypeDecorator[Any]):
    """ASCII JSON in a text column. Free text goes here too, since PostgreSQL cannot hold a raw NUL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


# SQLite only numbers a key that is declared INTEGER.
Serial = BigInteger().with_variant(Integer, "sqlite")
# Compared byte by byte on both databases, so that a prefix is a range.
Bytewise = Text().with_variant(Text(collation="C"), "postgresql")


def _among(statuses: Iterable[str]) -> str:
    return "status IN ({})".format(", ".join(f"'{status}'" for status in statuses))


def status_in(table: Table, statuses: Iterable[str]) -> ColumnElement[bool]:
    """Spelled out, because neither database matches bound parameters to a partial index."""
    return table.c.status.in_([literal_column(f"'{status}'") for status in statuses])


def _partial(name: str, *columns: str, statuses: Iterable[str], unique: bool = False) -> Index:
    return _where(name, *columns, condition=_among(statuses), unique=unique)


def _where(name: str, *columns: str, condition: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=text(condition), postgresql_where=text(condition))


def _thread(*, primary_key: bool = False) -> Column[int]:
    return Column("thread_id", Serial, ForeignKey("cf_threads.id"), nullable=False, primary_key=primary_key)


def _run() -> Column[str]:
    return Column("run_id", Text, ForeignKey("cf_runs.id"), nullable=False)


metadata = MetaData()

# Every write to a thread locks this row first. It holds the lease and the counters.
threads = Table(
    "cf_threads",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("starter", Text, nullable=False),
    Column("last_run_id", Text),
    Column("epoch", BigInteger, nullable=False),
    Column("holder", Text),
    Column("lease_until", Double),
    Column("event_seq", BigInteger, nullable=False),
    Column("checkpoint_seq", BigInteger, nullable=False),
    Column("part_seq", BigInteger, nullable=False),
    Column("followed_until", Double),
    Column("graph", Text),  # Of its last run or edit.
    # It was edited, copied or rolled back, so its next run may reach the work since this checkpoint again.
    Column("redo_from", BigInteger),
    Column("ancestors", Json),  # The threads that it is a copy of.
    Column("metadata", Json),
    Column("is_temporary", Boolean, nullable=False),  # Made for a stateless run.
    Column("ttl", Double),  # It is deleted once it has been idle for this long.
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("deleted_at", Double),  # The row stays, because the ledger refers to it.
    _where("cf_threads_name", "tenant", "name", condition="deleted_at IS NULL", unique=True),
    _where("cf_threads_mortal", "updated_at", condition="ttl IS NOT NULL"),
    Index("cf_threads_recent", "tenant", "created_at"),
)

# An index of threads' metadata: a digest of each key with its value, or with each item of its list.
labels = Table(
    "cf_labels",
    metadata,
    Column("digest", BigInteger, primary_key=True),
    _thread(primary_key=True),
    sqlite_with_rowid=False,
)

runs = Table(
    "cf_runs",
    metadata,
    Column("id", Text, primary_key=True),
    _thread(),
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("requester", Text, nullable=False),
    Column("roles", Json),  # NULL is every role.
    Column("graph", Text, nullable=False),
    Column("version", Text),
    Column("shape", Text, nullable=False),
    Column("policy_hash", Text, nullable=False),
    Column("request_id", Text),  # A fork inherits it, so that keys made from it come out the same.
    Column("request_digest", Text),  # Only on the run that the request itself made.
    Column("input", LargeBinary),  # NULL once a checkpoint holds it.
    Column("base_id", Text),  # The checkpoint to which that input goes, if not the latest.
    Column("settings", LargeBinary, nullable=False),
    Column("leg_id", Text),  # The latest of its legs, if they are on record.
    Column("recoveries", Integer, nullable=False),
    Column("claimed_at_seq", BigInteger),
    # Keyless effects that the thread sent in this range of checkpoints may be reached again by this run.
    Column("redo_from", BigInteger),
    Column("redo_until", BigInteger),
    Column("lineage", Text, nullable=False),  # The run itself or, for a fork, the first run it descends from.
    Column("checkpoint_id", Text),  # Where it last stopped.
    Column("usage", Json),
    Column("error", Json),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    CheckConstraint(_among(RunStatus), name="cf_runs_status"),
    _where("cf_runs_request", "tenant", "request_id", condition="request_digest IS NOT NULL", unique=True),
    _partial("cf_runs_one_live", "thread_id", statuses=LIVE, unique=True),
    _partial("cf_runs_moving", "updated_at", statuses=MOVING),
    Index("cf_runs_recent", "tenant", "created_at"),
    Index("cf_runs_thread", "thread_id"),
)

effects = Table(
    "cf_effects",
    metadata,
    Column("id", Text, primary_key=True),
    _thread(),
    _run(),
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("key", Json),
    Column("identity", Text, nullable=False),
    Column("idempotency_key", Text),
    Column("arguments", Json, nullable=False),
    Column("arguments_digest", Text, nullable=False),
    Column("amount", Json),
    Column("origin", Text, nullable=False),
    Column("version", Text),
    Column("policy_hash", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("path", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("unsettled_under", Text),
    Column("checkpoint_seq", BigInteger, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("sent_at", Double),
    Column("resend_until", Double),  # The end of the service's deduplication window.
    Column("sender", Text),  # The process whose attempt is running, and how long it has vouched for that.
    Column("sender_until", Double),
    Column("cleared", Boolean, nullable=False),  # No attempt so far was applied, or can be.
    Column("lookups", Integer, nullable=False),
    Column("due_at", Double),
    Column("result", Json),
    Column("packed_result", LargeBinary),  # Where JSON and the declared type would not bring it back.
    Column("ending", Text),
    Column("error", Json),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    CheckConstraint(_among(EffectStatus), name="cf_effects_status"),
    CheckConstraint("(attempts = 0) = (status IN ('proposed', 'abandoned'))", name="cf_effects_sent"),
    CheckConstraint("(ending IS NOT NULL) = (status IN ('failed', 'abandoned'))", name="cf_effects_ending"),
    _partial("cf_effects_one_per_key", "identity", statuses=HOLDS_KEY, unique=True),
    _partial("cf_effects_open", "due_at", statuses=OPEN),
    Index("cf_effects_identity", "identity"),
    Index("cf_effects_run", "run_id", "status"),
    Index("cf_effects_thread", "thread_id", "checkpoint_seq"),
    Index("cf_effects_recent", "tenant", "created_at"),
)

# Binds each call site to its row in the ledger.
calls = Table(
    "cf_calls",
    metadata,
    _thread(primary_key=True),
    Column("scope", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("digest", Text, primary_key=True),  # Of the key and the arguments.
    Column("slot", Integer, primary_key=True),
    _run(),
    Column("effect_id", Text, ForeignKey("cf_effects.id"), nullable=False),
    Column("repeat", Boolean, nullable=False),
    Column("conflict", Boolean, nullable=False),  # The effect has this call's key, but other arguments.
    Column("path", Text, nullable=False),
    Column("tool_call_id", Json),
    Index("cf_calls_run", "run_id"),
    Index("cf_calls_effect", "effect_id"),
)

approvals = Table(
    "cf_approvals",
    metadata,
    Column("id", Text, primary_key=True),
    _thread(),
    _run(),
    Column("effect_id", Text, ForeignKey("cf_effects.id"), nullable=False),
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("role", Text),
    Column("requester", Text, nullable=False),
    Column("why", Json, nullable=False),
    Column("already_sent", Json, nullable=False),
    Column("replaces", Text),
    Column("shown_at", Text),  # The root checkpoint at which its run waited for it.
    Column("decided_by", Text),
    Column("decided_at", Double),
    Column("reason", Json),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    CheckConstraint(_among(ApprovalStatus), name="cf_approvals_status"),
    CheckConstraint(
        "decided_by IS NOT NULL OR status NOT IN ('approved', 'used', 'rejected')", name="cf_approvals_decided"
    ),
    _partial("cf_approvals_one_per_effect", "effect_id", statuses=(*STANDING, ApprovalStatus.USED), unique=True),
    _partial("cf_approvals_expiring", "expires_at", statuses=[ApprovalStatus.PENDING]),
    Index("cf_approvals_run", "run_id"),
    Index("cf_approvals_thread", "thread_id"),
    Index("cf_approvals_recent", "tenant", "created_at"),
)

questions = Table(
    "cf_questions",
    metadata,
    Column("id", Text, primary_key=True),
    _thread(),
    _run(),
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("interrupt_id", Text, nullable=False),
    Column("node", Text, nullable=False),
    # The task that asked, and how many answers it had by then. A breakpoint has no task.
    Column("ns", Text, nullable=False),
    Column("checkpoint_id", Text, nullable=False),
    Column("task_id", Text),
    Column("position", Integer, nullable=False),
    Column("value", LargeBinary, nullable=False),
    Column("response_schema", Json),
    Column("answer", LargeBinary),
    Column("answered_by", Text),
    Column("shown_at", Text),
    Column("refusal", Json),  # Why the graph would not take the last answer.
    Column("created_at", Double, nullable=False),
    CheckConstraint(_among(QuestionStatus), name="cf_questions_status"),
    CheckConstraint("status != 'answered' OR answer IS NOT NULL", name="cf_questions_answer"),
    Index("cf_questions_run", "run_id"),
    Index("cf_questions_thread", "thread_id"),
    Index("cf_questions_recent", "tenant", "created_at"),
)

events = Table(
    "cf_events",
    metadata,
    _thread(primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("run_id", Text),
    Column("kind", Text, nullable=False),
    Column("data", Json, nullable=False),
    Column("at", Double, nullable=False),
    sqlite_with_rowid=False,
)

tokens = Table(
    "cf_tokens",
    metadata,
    Column("id", Serial, primary_key=True),
    _thread(),
    Column("after_seq", BigInteger, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("data", Json, nullable=False),
    Column("at", Double, nullable=False),
    Index("cf_tokens_thread", "thread_id", "id"),
    sqlite_autoincrement=True,  # Followers keep a cursor, so an id must not come back after a purge.
)

# Ordered by `seq`, which the thread's row hands out. Their ids follow the worker's clock.
checkpoints = Table(
    "cf_checkpoints",
    metadata,
    _thread(primary_key=True),
    Column("ns", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("parent_id", Text),
    Column("run_id", Text),  # An edit's is that of the checkpoint which it changed.
    Column("version", Text),
    Column("body", LargeBinary, nullable=False),
    Index("cf_checkpoints_head", "thread_id", "ns", "seq"),
)

# A channel's value, or a change to an earlier one. `chain` is the id of the full copy that it builds on.
blobs = Table(
    "cf_blobs",
    metadata,
    _thread(primary_key=True),
    Column("chain", BigInteger, primary_key=True),
    Column("id", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

writes = Table(
    "cf_writes",
    metadata,
    _thread(primary_key=True),
    Column("ns", Text, primary_key=True),
    Column("checkpoint_id", Text, primary_key=True),
    Column("task_id", Text, primary_key=True),
    Column("idx", Integer, primary_key=True),
    Column("task_path", Text, nullable=False),
    Column("channel", Text, nullable=False),
    Column("value", LargeBinary, nullable=False),
)

memories = Table(
    "cf_memories",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("namespace", Bytewise, primary_key=True),
    Column("key", Bytewise, primary_key=True),
    Column("value", Json, nullable=False),
    Column("written_by", Text, nullable=False),
    Column("ttl", Double),
    Column("expires_at", Double),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Index("cf_memories_expiring", "expires_at"),
)

# What the LangGraph SDK calls runs. Only a run that a server began or resumed has its legs on record.
legs = Table(
    "cf_legs",
    metadata,
    Column("id", Text, primary_key=True),
    _thread(),
    Column("number", BigInteger, nullable=False),  # Orders a thread's legs.
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("run_id", Text, ForeignKey("cf_runs.id")),
    Column("opener", Text, nullable=False),
    Column("options", Json, nullable=False),
    Column("request", LargeBinary),  # While it is held: the run that it will become.
    Column("due_at", Double),  # When a held one may begin, or one whose run is waiting has to close.
    # The thread's counters when it began.
    Column("checkpoint_seq", BigInteger),
    Column("part_seq", BigInteger),
    Column("checkpoint_id", Text),  # Where it stopped.
    Column("outcome", Json),
    Column("parts_until", Double),  # Of a closed one. NULL once its parts are gone.
    Column("is_hidden", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    CheckConstraint(_among(LegStatus), name="cf_legs_status"),
    _partial("cf_legs_one_open", "thread_id", statuses=[LegStatus.OPEN], unique=True),
    _partial("cf_legs_held", "tenant", statuses=[LegStatus.HELD]),
    _where("cf_legs_due", "due_at", condition="due_at IS NOT NULL"),
    _where("cf_legs_parts", "parts_until", condition="parts_until IS NOT NULL"),
    Index("cf_legs_thread", "thread_id", "number"),
)

# A leg's stream, as clients get it. Short-lived, and no part of the record.
parts = Table(
    "cf_parts",
    metadata,
    _thread(primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("leg_id", Text, nullable=False),
    Column("event", Text, nullable=False),
    Column("digest", BigInteger),  # Of one that LangGraph would emit again after a recovery.
    Column("data", LargeBinary, nullable=False),
)


def _assistant_version(*, is_key: bool) -> list[Column[Any]]:
    return [
        Column("tenant", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("version", Integer, nullable=False, primary_key=is_key),
        Column("content", Json, nullable=False),  # Its graph, name, description, config, context and metadata.
        Column("created_at", Double, nullable=False),
    ]


assistants = Table(
    "cf_assistants",
    metadata,
    *_assistant_version(is_key=False),
    Column("creator", Text),  # NULL for the one that each graph comes with.
    Column("updated_at", Double, nullable=False),
)

assistant_versions = Table("cf_assistant_versions", metadata, *_assistant_version(is_key=True))

keys = Table(
    "cf_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("roles", Json, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

crons = Table(
    "cf_crons",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("thread_id", Serial, ForeignKey("cf_threads.id")),
    Column("assistant_id", Text, nullable=False),
    Column("creator", Text, nullable=False),
    Column("caller", Json, nullable=False),  # All that authentication said of the creator.
    Column("key_id", Text, ForeignKey("cf_keys.id")),
    Column("schedule", Text, nullable=False),
    Column("timezone", Text),
    Column("payload", Json, nullable=False),
    Column("metadata", Json, nullable=False),
    Column("enabled", Boolean, nullable=False),
    Column("end_at", Double),
    Column("next_at", Double),  # NULL unless it will fire again.
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Index("cf_crons_next", "next_at"),
    Index("cf_crons_tenant", "tenant"),
    Index("cf_crons_thread", "thread_id"),
)

# Where the operator's webhooks go. Kept here so that any process on the database fills the outbox.
endpoints = Table("cf_endpoints", metadata, Column("url", Text, primary_key=True))

outbox = Table(
    "cf_outbox",
    metadata,
    Column("id", Text, primary_key=True),
    Column("url", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("data", Json, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("cf_outbox_due", "due_at"),
)
