"""Checks that a thread can go on under a graph that has changed, and migrates it where the user says how.

LangGraph drops a pending node or a state key that it no longer knows, and reports success. So the
checkpoint is read here first, by the names that `StateGraph` gives its channels. A migration rewrites it
under the same id, which keeps the ids of its tasks, and with them their answers and their call sites. A
renamed node's task does get a new id, so it starts afresh.

What this cannot see: changes inside a subgraph that only shows itself at run time, or inside a node.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS
from langgraph.types import Send

from counterfoil.core.errors import Conflict, describe
from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.langgraph_internals import BRANCH, JOIN
from counterfoil.graph.loading.loaded_graph import Graph, LoadedGraph, Migration, address, node_names, node_path
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.journal import Draft
from counterfoil.store.schema import CheckpointRecord, RunRecord, ThreadRecord, WriteRecord
from counterfoil.store.state import checkpoints


def carry_over(loaded: LoadedGraph, db: Database, run: RunRecord, thread: ThreadRecord) -> Batch:
    """Return what must be written for this run to go on under this graph. Raises `Conflict` if it cannot."""
    draft = Draft(db, thread.id)
    resuming = run.input is None
    is_reshaped = resuming and run.shape != loaded.shape
    if not loaded.migrations and not is_reshaped:
        return draft.pending
    head = db.read(lambda tx: checkpoints.find(tx, thread.id, ""))
    migration = loaded.migrations.get(head.version) if head else None
    if head is None or (migration is None and not is_reshaped):
        return draft.pending
    saver = Saver(lambda _: draft, codec=loaded.codec, version=loaded.version)
    for ns in db.read(lambda tx: checkpoints.open_namespaces(tx, thread.id)):
        graph, found = loaded.graph_at(ns), saver.get_tuple(address(thread.name, ns))
        if graph is None or found is None:
            continue
        if migration is not None:
            found = _migrated(loaded, migration, found, saver, draft)
        if resuming:
            _require_fit(graph, found, f"Run {run.id}", head.version)
    return draft.pending


def require_forkable(loaded: LoadedGraph, db: Database, thread: ThreadRecord, base: CheckpointRecord) -> None:
    """Try the migration that a fork gets when it is claimed, or the fork could be accepted and never move."""
    scratch = Draft(db, thread.id)
    saver = Saver(lambda _: scratch, codec=loaded.codec)
    found = saver.get_tuple(address(thread.name, "", base.id))
    assert found is not None
    if (migration := loaded.migrations.get(base.version)) is not None:
        found = _migrated(loaded, migration, found, saver, scratch)
    _require_fit(loaded.graph, found._replace(pending_writes=[]), "A fork from there", base.version)


def _require_fit(graph: Graph, found: CheckpointTuple, subject: str, version: str | None) -> None:
    if lost := missing_from(graph, found):
        inside = node_path(found.config["configurable"]["checkpoint_ns"])
        raise Conflict(
            f"{subject} cannot go on: it needs {lost}{f' inside {inside!r}' if inside else ''}, "
            f"which the graph no longer has. Bring the old code back, or give App a new version and "
            f"migrations={{{version!r}: Migration(...)}}.",
            code="graph_changed",
        )


def missing_from(graph: Graph, found: CheckpointTuple, *, with_state: bool = True) -> str:
    """Name the nodes, edges and state keys that a checkpoint needs and the graph lacks, or return ""."""
    entries = [*found.checkpoint["channel_values"].items(), *(write[1:] for write in found.pending_writes or ())]
    return " and ".join(sorted(set(_lost(graph, (it for it in entries if with_state or not is_state(it[0]))))))


def _lost(graph: Graph, values: Iterable[tuple[str, Any]]) -> Iterator[str]:
    for channel, value in values:
        if channel == TASKS:
            sends = value if isinstance(value, list) else [value]
            yield from (f"the node {send.node!r}" for send in sends if send.node not in graph.nodes)
        elif channel in graph.channels or channel.startswith("__"):
            continue
        elif channel.startswith(BRANCH):
            yield f"the node {channel.removeprefix(BRANCH)!r}"
        elif not channel.startswith(JOIN):
            yield f"the state key {channel!r}"
        elif value[0] if isinstance(value, list | tuple) else value:  # Some of its branches have arrived.
            sources, _, target = channel.removeprefix(JOIN).rpartition(":")
            yield f"the edge from {sources!r} to the node {target!r}"


def is_state(channel: str) -> bool:
    return not channel.startswith(("__", BRANCH, JOIN))


def _migrated(
    loaded: LoadedGraph, migration: Migration, found: CheckpointTuple, saver: Saver, draft: Draft
) -> CheckpointTuple:
    where = found.config["configurable"]
    ns, inside = where["checkpoint_ns"], node_names(where["checkpoint_ns"])
    rename = _Renaming(
        {old.rpartition("/")[2]: new for old, new in migration.nodes.items() if old.split("/")[:-1] == inside}
    )
    checkpoint = rename.checkpoint(found.checkpoint)
    if migration.state is not None and not ns:
        _migrate_state(loaded, migration, checkpoint, loaded.bound_to(saver).get_state(found.config).values)
    parent = found.parent_config or address(where["thread_id"], ns)
    saver.queue(CheckpointTuple(parent, checkpoint, found.metadata), checkpoint["channel_versions"])

    def read(tx: Tx) -> tuple[list[WriteRecord], dict[int, bytes]]:
        rows = checkpoints.writes_of(tx, draft.thread_id, ns, [checkpoint["id"]])
        bases = filter(None, (channel_storage.base_of_write(row.value) for row in rows))
        return rows, checkpoints.chains(tx, draft.thread_id, {chain for chain, _ in bases})

    rows, blobs = draft.db.read(read)
    values = (channel_storage.load_write(row.value, blobs, loaded.codec) for row in rows)
    # Each is stored whole again, since the values that it built on are no longer the checkpoint's.
    writes = [(row.task_id, *rename.entry(row.channel, value)) for row, value in zip(rows, values, strict=True)]
    with draft.adding() as batch:
        for row, (_, channel, value) in zip(rows, writes, strict=True):
            batch.writes.append({**vars(row), "channel": channel, "value": loaded.codec.dump(value, "A write")})
    return found._replace(checkpoint=checkpoint, pending_writes=writes)


def _migrate_state(loaded: LoadedGraph, migration: Migration, checkpoint: Checkpoint, visible: Any) -> None:
    """Apply the migration's function in place. `visible` has the delta channels' values, which a checkpoint lacks."""
    assert migration.state is not None
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    known = {key: value for key, value in visible.items() if key in versions} if isinstance(visible, dict) else {}
    old = {key: value for key, value in {**known, **values}.items() if is_state(key)}
    try:
        new = migration.state(dict(old))
        if not isinstance(new, Mapping):
            raise TypeError(f"it must return the new state as a dict, and returned {new!r:.80}")
        for key, value in new.items():
            loaded.codec.dump(value, f"The state key {key!r}")
        if unknown := sorted(new.keys() - loaded.graph.channels.keys()):
            raise ValueError(f"it returned {unknown}, which the graph's state does not have")
    except Exception as error:
        raise Conflict(
            f"The migration failed, and nothing was changed: {describe(error)}. Fix it and try again.",
            code="migration_failed",
        ) from error
    for key in old.keys() - new.keys():
        values.pop(key, None)
        versions.pop(key, None)
    for key, value in new.items():
        values[key] = value
        versions.setdefault(key, 1)


class _Renaming:
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def node(self, name: str) -> str:
        return self._names.get(name, name)

    def channel(self, channel: str) -> str:
        if channel.startswith(BRANCH):
            return BRANCH + self.node(channel.removeprefix(BRANCH))
        if channel.startswith(JOIN):
            sources, _, target = channel.removeprefix(JOIN).rpartition(":")
            return f"{JOIN}{'+'.join(map(self.node, sources.split('+')))}:{self.node(target)}"
        return channel

    def entry(self, channel: str, value: Any) -> tuple[str, Any]:
        names_nodes = channel == TASKS or channel.startswith(JOIN)
        return self.channel(channel), self._within(value) if names_nodes else value

    def _within(self, value: Any) -> Any:
        if isinstance(value, Send):
            return Send(self.node(value.node), value.arg, timeout=value.timeout)
        if isinstance(value, list | set):
            return type(value)(map(self._within, value))
        return self.node(value) if isinstance(value, str) else value

    def checkpoint(self, old: Checkpoint) -> Checkpoint:
        def keyed(versions: Mapping[str, Any]) -> dict[str, Any]:
            return {self.channel(channel): version for channel, version in versions.items()}

        updated = old.get("updated_channels")
        return {
            **old,
            "channel_values": dict(self.entry(*item) for item in old["channel_values"].items()),
            "channel_versions": keyed(old["channel_versions"]),
            "versions_seen": {self.node(node): keyed(seen) for node, seen in old["versions_seen"].items()},
            "updated_channels": updated and sorted(map(self.channel, updated)),
        }
