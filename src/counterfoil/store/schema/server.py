"""The tables that only a server needs."""

from dataclasses import dataclass
from typing import Annotated, Any

from sqlalchemy import CheckConstraint, Index

from counterfoil.core.sdk_run import SdkRunOptions, SdkRunStatus
from counterfoil.store.schema.columns import (
    AsJson,
    Big,
    Encrypted,
    EncryptedBytes,
    Key,
    KeyId,
    RunId,
    Serial,
    Stored,
    ThreadId,
    among,
    index_where,
    partial_index,
    table,
)


@dataclass(frozen=True)
class LabelRecord:
    """An index of threads' metadata: a keyed digest of each key with its value, or with each item of its list."""

    digest: Key[Big]
    thread_id: Key[ThreadId]


labels = table(
    "cf_labels",
    LabelRecord,
    Index("cf_labels_thread", "thread_id"),
    sqlite_with_rowid=False,
)


@dataclass(frozen=True)
class SdkRunRecord:
    """What the LangGraph SDK calls a run. Only a run that a server began or resumed has SDK runs."""

    id: Key[str]
    thread_id: ThreadId
    number: Big  # Orders a thread's SDK runs.
    tenant: str
    status: SdkRunStatus
    run_id: RunId | None
    opener: str
    options: Encrypted[SdkRunOptions]
    request: EncryptedBytes | None  # While it is held: the run that it will become.
    due_at: float | None  # When a held one may begin, or one whose run is waiting has to close.
    # The thread's counters when it began.
    checkpoint_seq: Big | None
    part_seq: Big | None
    checkpoint_id: str | None  # Where it stopped.
    outcome: Encrypted[dict[str, Any]] | None
    parts_until: float | None  # Of a closed one. NULL once its parts are gone.
    forgot_from: float | None  # Of a held one, for the run that it will become.
    forgot_until: float | None
    is_hidden: bool
    created_at: float
    updated_at: float


legs = table(
    "cf_legs",
    SdkRunRecord,
    CheckConstraint(among(SdkRunStatus), name="cf_legs_status"),
    partial_index("cf_legs_one_open", "thread_id", statuses=[SdkRunStatus.OPEN], unique=True),
    partial_index("cf_legs_held", "tenant", statuses=[SdkRunStatus.HELD]),
    index_where("cf_legs_due", "due_at", condition="due_at IS NOT NULL"),
    index_where("cf_legs_parts", "parts_until", condition="parts_until IS NOT NULL"),
    Index("cf_legs_thread", "thread_id", "number"),
    Index("cf_legs_run", "run_id"),
)


@dataclass(frozen=True)
class StreamRecord:
    """A part of an SDK run's stream, or a model's text for a thread's followers. It is kept only for a short time."""

    id: Key[Serial]
    thread_id: ThreadId
    kind: str
    seq: Big | None  # Of a part.
    after_seq: Big | None  # Of a token: the event that it follows.
    leg_id: str | None
    digest: Encrypted[int] | None  # Of a part that LangGraph would emit again after a recovery.
    run_id: str | None
    at: float | None  # Of a token. A part lasts until its SDK run's `parts_until`.
    data: EncryptedBytes


stream = table(
    "cf_stream",
    StreamRecord,
    Index("cf_stream_parts", "thread_id", "seq", unique=True),
    index_where("cf_stream_tokens", "thread_id", "id", condition="at IS NOT NULL"),
    sqlite_autoincrement=True,  # Followers keep a cursor, so an id must not come back after a purge.
)


@dataclass(frozen=True)
class AssistantVersionRecord:
    tenant: Key[str]
    id: Key[str]
    version: Key[int]
    content: Encrypted[dict[str, Any]]  # Its graph, name, description, config, context and metadata.
    created_at: float


@dataclass(frozen=True)
class AssistantRecord(AssistantVersionRecord):
    version: int  # The one in use.
    creator: str | None  # NULL for the one that each graph comes with.
    updated_at: float


assistants = table("cf_assistants", AssistantRecord)
assistant_versions = table("cf_assistant_versions", AssistantVersionRecord)


@dataclass(frozen=True)
class KeyRecord:
    id: Key[str]
    digest: Annotated[str, Stored(unique=True)]
    tenant: str
    user: str
    roles: AsJson[list[str]]
    created_at: float
    revoked_at: float | None
    suspended_at: float | None  # By a restore, which may have forgotten that it was revoked.
    expires_at: float | None


keys = table("cf_keys", KeyRecord)


@dataclass(frozen=True)
class SessionRecord:
    """A person who signed in to the console through an identity provider."""

    id: Key[str]  # A digest of the cookie.
    sign_in: Annotated[str, Stored(unique=True)]  # A digest of the `state` that led to it.
    tenant: str
    user: str
    roles: AsJson[list[str]]
    # Digests of the provider's ids for the person, and for its own session.
    subject: str
    provider_session: str | None
    id_token: Encrypted[str]  # To show to the provider at sign-out.
    created_at: float
    ends_at: float  # 0 once it has been ended.


console_sessions = table("cf_sessions", SessionRecord)


@dataclass(frozen=True)
class CronRecord:
    id: Key[str]
    tenant: str
    thread_id: ThreadId | None
    assistant_id: str
    creator: str
    caller: Encrypted[dict[str, Any]]  # All that authentication said of the creator.
    key_id: KeyId | None
    schedule: str
    timezone: str | None
    payload: Encrypted[dict[str, Any]]
    metadata: Encrypted[dict[str, Any]]
    enabled: bool
    end_at: float | None
    next_at: float | None  # NULL unless it will fire again.
    created_at: float
    updated_at: float


crons = table(
    "cf_crons",
    CronRecord,
    Index("cf_crons_next", "next_at"),
    Index("cf_crons_tenant", "tenant"),
    Index("cf_crons_thread", "thread_id"),
)


@dataclass(frozen=True)
class EndpointRecord:
    """Where the operator's webhooks go. Kept here so that any process on the database fills the outbox."""

    url: Key[str]


endpoints = table("cf_endpoints", EndpointRecord)


@dataclass(frozen=True)
class ChannelRecord:
    """Where notices go, and how that has fared. Its address holds a secret, and is only in servers' settings."""

    id: Key[str]
    name: str
    route: AsJson[dict[str, Any]]
    next_at: float  # Until then it rests, or a server is sending to it.
    rest: float  # The seconds for which it last rested.
    sent_at: float | None
    failing_since: float | None
    problem: str | None  # Of the last attempt, in our own words.


channels = table("cf_channels", ChannelRecord)


@dataclass(frozen=True)
class SettingRecord:
    name: Key[str]
    value: float


settings = table("cf_settings", SettingRecord)


@dataclass(frozen=True)
class WebhookRecord:
    id: Key[str]
    thread_id: Serial
    url: str  # For a notice, its channel's id.
    kind: str
    data: Encrypted[dict[str, Any]]
    attempts: int
    due_at: float
    created_at: float
    subject_id: str | None  # Only a notice has one, and it has no data.


outbox = table(
    "cf_outbox",
    WebhookRecord,
    Index("cf_outbox_due", "due_at"),
    Index("cf_outbox_thread", "thread_id"),
)


@dataclass(frozen=True)
class WorkerRecord:
    id: Key[str]  # As it holds leases.
    host: str
    pid: int
    graphs: AsJson[list[str]]
    concurrency: int
    started_at: float
    alive_until: float


workers = table("cf_workers", WorkerRecord)
