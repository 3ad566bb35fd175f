"""The tables of what graphs keep: checkpoints, models' replies, children and memories."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ARRAY, REAL, Column, Index, LargeBinary

from counterfoil.store.schema.columns import (
    DERIVED,
    Big,
    Bytewise,
    Encrypted,
    EncryptedBinary,
    EncryptedBytes,
    Key,
    Serial,
    ThreadId,
    index_where,
    table,
)


@dataclass(frozen=True)
class CheckpointRecord:
    """A checkpoint. They are ordered by `seq`, which the thread's row hands out, as ids follow a worker's clock."""

    thread_id: Key[ThreadId]
    ns: Key[str]
    id: Key[str]
    seq: Big
    parent_id: str | None
    run_id: str | None  # An edit's is that of the checkpoint which it changed.
    version: str | None
    body: EncryptedBytes
    is_stub: bool | None  # Pruned, but for what a `DeltaChannel` of a later checkpoint needs.


checkpoints = table(
    "cf_checkpoints",
    CheckpointRecord,
    Index("cf_checkpoints_head", "thread_id", "ns", "seq"),
)


@dataclass(frozen=True)
class BlobRecord:
    """A channel's value, or a change to an earlier one. `chain` is the id of the full copy that it builds on."""

    thread_id: Key[ThreadId]
    chain: Key[Big]
    id: Key[Big]
    data: EncryptedBytes


blobs = table("cf_blobs", BlobRecord)


@dataclass(frozen=True)
class WriteRecord:
    thread_id: Key[ThreadId]
    ns: Key[str]
    checkpoint_id: Key[str]
    task_id: Key[str]
    idx: Key[int]
    task_path: str
    channel: str
    value: EncryptedBytes


writes = table("cf_writes", WriteRecord)


@dataclass(frozen=True)
class ReplyRecord:
    """A model's reply to an unfinished task of the thread's live run. Its random `id` says nothing of the prompt."""

    thread_id: Key[ThreadId]
    id: Key[str]
    value: EncryptedBytes


replies = table("cf_replies", ReplyRecord)


@dataclass(frozen=True)
class ChildRecord:
    """Something that a task or an effect had its own server make. It outlasts its thread's deletion."""

    thread_id: Key[ThreadId]
    scope: Key[str]  # Keyed.
    digest: Key[str]  # Keyed. Of the request.
    slot: Key[int]
    run_id: str
    kind: str  # "run", "cron" or "other".
    id: str
    checkpoint_seq: Big
    is_orphan: bool  # An edit of the state has given its task another id.


children = table("cf_children", ChildRecord, Index("cf_children_id", "id"))


@dataclass(frozen=True)
class MemoryRecord:
    tenant: Key[str]
    namespace: Key[Bytewise]
    key: Key[Bytewise]
    value: Encrypted[dict[str, Any]]
    written_by: str
    written_in: Serial | None  # The thread whose run last wrote it, if one did.
    ttl: float | None
    expires_at: float | None
    created_at: float
    updated_at: float
    paths: Encrypted[list[str]] | None  # Its own `index`: what to embed in place of the store's fields.
    embedder: str | None  # Stands for the model and the fields that gave its vectors.


# Vectors lie in their memory's row, so that whatever erases, expires or replaces it takes them too.
memories = table(
    "cf_memories",
    MemoryRecord,
    Column("vectors", EncryptedBinary),
    # The vectors again, where pgvector can read them.
    Column("floats", LargeBinary().with_variant(ARRAY(REAL), "postgresql"), info={DERIVED: True}),
    Index("cf_memories_expiring", "expires_at"),
    Index("cf_memories_writer", "tenant", "written_by"),
    index_where("cf_memories_thread", "written_in", condition="written_in IS NOT NULL"),
)


@dataclass(frozen=True)
class EmbedderRecord:
    """An embedding model that has been used here, with the vector that it gave a fixed text."""

    name: Key[str]
    number: Key[int]
    sample: EncryptedBytes


embedders = table("cf_embedders", EmbedderRecord)
