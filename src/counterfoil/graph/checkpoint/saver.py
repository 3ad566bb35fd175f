"""The checkpointer. It reaches only the threads whose journal it is handed, which is what confines it."""

import builtins
import re
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import ormsgpack
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.types import INTERRUPT

from counterfoil.core import faults
from counterfoil.core.errors import Conflict, InvalidInput
from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.channel_storage import Reference, Stored
from counterfoil.graph.checkpoint.codec import CODEC, Codec
from counterfoil.graph.langgraph_internals import NULL_TASK
from counterfoil.graph.loading.loaded_graph import address
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.journal import Draft, Journal
from counterfoil.store.schema import CheckpointRecord
from counterfoil.store.state import checkpoints

_PAGE = 100
# Past this many queued rows the graph waits for the database, so that a slow one cannot fill memory.
_BACKLOG = 2000
# LangGraph copies `configurable` into each checkpoint's metadata, which every reader of the thread sees.
_is_secret = lru_cache(256)(re.compile("key|token|secret|password|auth(?!or(?!iz))|cookie", re.IGNORECASE).search)
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class _Latest:
    """Holds the last checkpoint read or written in a namespace, against which the next one is stored."""

    id: str
    versions: ChannelVersions
    values: dict[str, Stored]


@dataclass(frozen=True)
class Body:
    checkpoint: bytes  # Without its values.
    metadata: bytes
    references: dict[str, Reference]

    def dump(self) -> bytes:
        # Channel names and versions recur throughout, so the fastest level already saves over half.
        packer = zlib.compressobj(1, wbits=11, memLevel=3)  # The usual tables take longer to set up than to use.
        return packer.compress(ormsgpack.packb([self.checkpoint, self.metadata, self.references])) + packer.flush()

    @classmethod
    def of(cls, row: CheckpointRecord) -> "Body":
        return cls(*ormsgpack.unpackb(zlib.decompress(row.body)))


class Saver(BaseCheckpointSaver[int]):
    def __init__(
        self,
        journal_of: Callable[[str], Draft],
        *,
        codec: Codec = CODEC,
        version: str | None = None,
        wait_for_commit: bool = False,
    ) -> None:
        super().__init__(serde=codec.serde)
        self._journal_of, self._version, self._wait_for_commit = journal_of, version, wait_for_commit
        self._latest: dict[tuple[int, str], _Latest] = {}
        self._loaded: set[tuple[int, str, str | None]] = set()

    @property
    def _codec(self) -> Codec:
        return Codec(self.serde)  # LangGraph swaps `serde` on a copy of the saver to add its allowlist.

    def _address(self, config: RunnableConfig) -> tuple[Draft, str, str | None]:
        where = config["configurable"]
        return (self._journal_of(where["thread_id"]), where.get("checkpoint_ns") or "", where.get("checkpoint_id"))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        journal, ns, checkpoint_id = self._address(config)
        journal.flush()

        def read(tx: Tx) -> builtins.list[tuple[CheckpointTuple, _Latest]]:
            row = checkpoints.find(tx, journal.thread_id, ns, checkpoint_id or None)
            return builtins.list(self._load(tx, config, [row] if row else []))

        for found, latest in journal.db.read(read):
            self._latest[journal.thread_id, ns] = latest
            return found
        return None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        if config is None:
            raise InvalidInput("Checkpoints are listed for one thread at a time. Pass its config.")
        journal, _, only = self._address(config)
        journal.flush()
        cursor = None
        if before_id := before and before["configurable"].get("checkpoint_id"):
            cursor = journal.db.read(lambda tx: checkpoints.seq_of(tx, journal.thread_id, before_id)) or 0

        def wanted(row: CheckpointRecord) -> bool:
            metadata = self._codec.unpack(Body.of(row).metadata) if filter else {}
            return only in (None, row.id) and all(metadata.get(k) == v for k, v in (filter or {}).items())

        ns = config["configurable"].get("checkpoint_ns")
        rows = islice((row for row in self._rows(journal, ns, cursor) if not row.is_stub and wanted(row)), limit)
        while page := builtins.list(islice(rows, _PAGE)):
            yield from journal.db.read(
                lambda tx: [found for found, _ in self._load(tx, config, checkpoints.still_whole(tx, page))]
            )

    def _rows(self, journal: Draft, ns: str | None, before: int | None) -> Iterator[CheckpointRecord]:
        while page := journal.db.read(lambda tx: checkpoints.page(tx, journal.thread_id, ns, before, _PAGE)):  # noqa: B023
            yield from page
            before = page[-1].seq

    def _load(
        self, tx: Tx, config: RunnableConfig, rows: Sequence[CheckpointRecord]
    ) -> Iterator[tuple[CheckpointTuple, _Latest]]:
        codec, bodies = self._codec, [Body.of(row) for row in rows]
        chains = {ref[0] for body in bodies for ref in body.references.values() if not isinstance(ref, bytes)}
        blobs = checkpoints.chains(tx, rows[0].thread_id, chains) if chains else {}
        for row, body in zip(rows, bodies, strict=True):
            stored = {name: channel_storage.load(reference, blobs) for name, reference in body.references.items()}
            checkpoint = codec.unpack(body.checkpoint)
            checkpoint["channel_values"] = {name: value.value(codec) for name, value in stored.items()}
            writes = checkpoints.writes_of(tx, row.thread_id, row.ns, [row.id])
            found = CheckpointTuple(
                _config(config, row.ns, row.id),
                checkpoint,
                codec.unpack(body.metadata),
                _config(config, row.ns, row.parent_id) if row.parent_id else None,
                [(it.task_id, it.channel, channel_storage.load_write(it.value, blobs, codec)) for it in writes],
            )
            self._loaded.add((row.thread_id, row.ns, row.id))
            yield found, _Latest(row.id, dict(checkpoint["channel_versions"]), stored)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self.queue(CheckpointTuple(config, checkpoint, metadata), new_versions)
        if journal := self._to_wait_for(config):
            journal.flush()
        return stored

    def queue(self, new: CheckpointTuple, changed: ChannelVersions) -> RunnableConfig:
        """Queue a checkpoint after the one that `new.config` names. It is serialised now, before a node changes it."""
        config, checkpoint, metadata = new.config, new.checkpoint, new.metadata
        journal, ns, parent_id = self._address(config)
        codec, versions = self._codec, checkpoint["channel_versions"]
        latest = self._latest.get((journal.thread_id, ns)) or _Latest("", {}, {})
        values, blobs = {}, []
        for name, value in checkpoint["channel_values"].items():
            earlier = latest.values.get(name)
            untouched = name not in changed and latest.versions.get(name) == versions.get(name)
            if earlier and latest.id == parent_id and untouched:
                values[name] = earlier
                continue
            channel_storage.refuse_transcripts({name: value})
            values[name], blob = channel_storage.store(value, earlier, codec, f"The state key {name!r}")
            if blob:
                blobs.append({"thread_id": journal.thread_id, **blob})
        body = Body(
            codec.dump({**checkpoint, "channel_values": None}, "The checkpoint"),
            codec.dump(get_checkpoint_metadata(_without_secrets(config), metadata), "The checkpoint's metadata"),
            {name: value.reference for name, value in values.items()},
        )
        row = {"thread_id": journal.thread_id, "ns": ns, "id": checkpoint["id"], "parent_id": parent_id}
        with journal.adding() as batch:
            batch.blobs += blobs
            batch.checkpoints.append({**row, "version": self._version, "body": body.dump()})
            batch.holds_input |= self._holds_input(ns, metadata.get("source"))
        self._latest[journal.thread_id, ns] = _Latest(checkpoint["id"], dict(versions), values)
        faults.reach("checkpoint.queued")
        return _config(config, ns, checkpoint["id"])

    def _holds_input(self, ns: str, source: str | None) -> bool:
        return False

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.queue_writes(config, writes, task_id, task_path)
        if journal := self._to_wait_for(config):
            journal.flush()

    def queue_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        journal, ns, checkpoint_id = self._address(config)
        codec, latest = self._codec, self._latest.get((journal.thread_id, ns))
        given = latest.values if latest and latest.id == checkpoint_id else {}

        def stored(channel: str, value: Any) -> bytes:
            if _UNSTORABLE.search(channel):  # A `goto` can name anything, and the whole commit would be refused.
                name = channel.rpartition(":")[2]
                raise InvalidInput(f"The name {name!r:.80} has a NUL or a lone surrogate, which no node's name may.")
            what = "The question" if channel == INTERRUPT else f"The value for {channel!r}"
            return channel_storage.store_write(value, given.get(channel), codec, what)

        task = {"thread_id": journal.thread_id, "ns": ns, "checkpoint_id": checkpoint_id, "task_id": task_id}
        rows = [
            {
                **task,
                "idx": WRITES_IDX_MAP.get(channel, index),
                "task_path": task_path,
                "channel": channel,
                "value": stored(channel, value),
            }
            for index, (channel, value) in enumerate(writes)
        ]
        with journal.adding() as batch:
            batch.writes += rows
            batch.holds_input |= self._holds_input(ns, "command" if task_id == NULL_TASK else None)
            self._with_writes(batch, task_id, {channel for channel, _ in writes})

    def _with_writes(self, batch: Batch, task_id: str, channels: set[str]) -> None:
        """Add whatever must commit together with a task's writes."""

    def _to_wait_for(self, config: RunnableConfig) -> Draft | None:
        journal = self._address(config)[0]
        return journal if self._wait_for_commit or len(journal.pending) > _BACKLOG else None

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """Return what the base class would, but read ancestors by the page, and only the values that are needed."""
        journal, ns, checkpoint_id = self._address(config)
        journal.flush()
        target = journal.db.read(lambda tx: checkpoints.find(tx, journal.thread_id, ns, checkpoint_id or None))
        history: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        if target is None and (journal.thread_id, ns, checkpoint_id) in self._loaded:
            raise _pruned_meanwhile()
        if target is None:
            return history
        seeds: dict[str, Reference] = {}
        ancestors: builtins.list[tuple[str, set[str]]] = []
        parent_id = target.parent_id
        for row in self._rows(journal, ns, target.seq):
            if parent_id is None or len(seeds) == len(history):
                break
            if row.id == parent_id:
                open_channels, references = history.keys() - seeds.keys(), Body.of(row).references
                ancestors.append((row.id, open_channels))
                seeds.update({name: references[name] for name in open_channels if name in references})
                parent_id = row.parent_id
        journal.db.read(lambda tx: self._fill(tx, target, history, seeds, ancestors[::-1]))
        return history

    def _fill(
        self,
        tx: Tx,
        target: CheckpointRecord,
        history: dict[str, DeltaChannelHistory],
        seeds: dict[str, Reference],
        ancestors: Sequence[tuple[str, set[str]]],
    ) -> None:
        if not checkpoints.still_whole(tx, [target]):  # While it is there, so is all that it needs.
            raise _pruned_meanwhile()
        codec = self._codec
        blobs = checkpoints.chains(tx, target.thread_id, [r[0] for r in seeds.values() if not isinstance(r, bytes)])
        order = {id: (position, wanted) for position, (id, wanted) in enumerate(ancestors)}
        writes = checkpoints.writes_of(tx, target.thread_id, target.ns, order)
        writes.sort(key=lambda write: order[write.checkpoint_id][0])
        for name, entry in history.items():
            if name in seeds:
                entry["seed"] = channel_storage.load(seeds[name], blobs).value(codec)
            entry["writes"] = [
                (write.task_id, name, channel_storage.load_write(write.value, blobs, codec))
                for write in writes
                if write.channel == name and name in order[write.checkpoint_id][1]
            ]

    def delete_thread(self, thread_id: str) -> None:
        journal = self._journal_of(thread_id)
        if not isinstance(journal, Journal):
            raise InvalidInput("Only the holder of a thread's lease can delete its checkpoints.")
        journal.transact(lambda tx: checkpoints.delete_all(tx, journal.thread_id))
        self._latest.clear()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await off_loop(self.get_tuple, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, **options)
        while page := await off_loop(lambda: builtins.list(islice(found, _PAGE))):
            for item in page:
                yield item

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self.queue(CheckpointTuple(config, checkpoint, metadata), new_versions)
        if journal := self._to_wait_for(config):
            await off_loop(journal.flush)
        return stored

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.queue_writes(config, writes, task_id, task_path)
        if journal := self._to_wait_for(config):
            await off_loop(journal.flush)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await off_loop(lambda: self.get_delta_channel_history(config=config, channels=channels))

    async def adelete_thread(self, thread_id: str) -> None:
        await off_loop(self.delete_thread, thread_id)


def _pruned_meanwhile() -> Conflict:
    return Conflict("A checkpoint was pruned while it was being read. Read the history again.", code="thread_moved")


def _without_secrets(config: RunnableConfig) -> RunnableConfig:
    plain = {k: v for k, v in config["configurable"].items() if not (k.startswith("__") or _is_secret(k))}
    return {**config, "configurable": plain}


def _config(config: RunnableConfig, ns: str, checkpoint_id: str) -> RunnableConfig:
    return address(config["configurable"]["thread_id"], ns, checkpoint_id)
