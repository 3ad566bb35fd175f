"""Reads a thread from one of LangGraph's stock savers: its checkpoints as ours, and what it is waiting for.

Four things differ between their checkpoints and ours:

- Their channel versions are text that begins with a number. Ours are that number.
- They do not give out a write's task path, only the order that it makes. A finished step's writes get a path that
  keeps that order. An open step's get their real one, since more writes will be sorted in among them.
- A bare `Command(resume=...)` stays among their writes, where it would answer the next question too. It is left out.
- They keep a task's earlier answers in its writes. Here those are rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import ormsgpack
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import PregelTask

from counterfoil.core.errors import Conflict, InvalidInput
from counterfoil.core.values import digest
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.checkpoint.leg_saver import Raised
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.execution import graph_questions
from counterfoil.graph.langgraph_internals import NULL_TASK, TRANSCRIPT_CODE, task_path_str
from counterfoil.graph.loading.loaded_graph import LoadedGraph, address, node_names
from counterfoil.graph.state import graph_migration
from counterfoil.store.admin.import_threads import ImportedState
from counterfoil.store.admin.langgraph_source import Stock
from counterfoil.store.effects.questions import Asked
from counterfoil.store.runs.journal import Draft

CheckpointAddress = tuple[str, str]
"""A checkpoint's namespace and id."""

_NO_RESULT = (INTERRUPT, RESUME, ERROR)


class _Opaque(SerializerProtocol):
    """Leaves each object as the bytes that it was stored as, so that none is lost for want of its class."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return CODEC.serde.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, payload = data
        if kind == "pickle":
            raise InvalidInput("It holds a pickled value, and nothing is ever unpickled here.")
        if "+" in kind:
            raise InvalidInput("It is encrypted by the saver's own serializer.")
        if kind != "msgpack":
            return CODEC.serde.loads_typed(data)
        codes = set()

        def keep(code: int, content: bytes) -> ormsgpack.Ext:
            codes.add(code)
            return ormsgpack.Ext(code, content)

        value = ormsgpack.unpackb(payload, ext_hook=keep, option=ormsgpack.OPT_NON_STR_KEYS)
        if TRANSCRIPT_CODE in codes:
            raise InvalidInput("It has a TranscriptChannel, which Counterfoil cannot store.")
        return value


def _saver(source: Stock, serde: SerializerProtocol) -> BaseCheckpointSaver[Any]:
    if source.is_sqlite:
        from langgraph.checkpoint.sqlite import SqliteSaver

        saver = SqliteSaver(source.connection, serde=serde)
        saver.setup()  # On a read-only file, this only finds out which columns it has.
        return saver
    try:
        from langgraph.checkpoint.postgres import PostgresSaver
    except ImportError as error:
        raise InvalidInput(
            "This needs the stock PostgreSQL saver. Install it with: pip install langgraph-checkpoint-postgres",
            code="missing_extra",
        ) from error
    return PostgresSaver(source.connection, serde=serde)


@dataclass(frozen=True)
class _Open:
    """Holds the latest checkpoint of the root, or of a subgraph that is part-way through the root's step."""

    found: CheckpointTuple
    tasks: Mapping[str, PregelTask]
    """This is empty for a subgraph that only shows itself at run time."""

    @property
    def place(self) -> CheckpointAddress:
        return self.found.config["configurable"]["checkpoint_ns"], self.found.checkpoint["id"]

    def unfinished(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the writes of each task that has no result yet. A task comes after the one that called it."""
        for task_id, writes in groupby(self.found.pending_writes or (), lambda write: write[0]):
            written = {channel: value for _, channel, value in writes}
            if task_id != NULL_TASK and written.keys() <= set(_NO_RESULT):
                yield task_id, written


class Reader:
    def __init__(self, source: Stock, loaded: LoadedGraph) -> None:
        self._loaded_graph = loaded
        self._as_stored, self._revived = _saver(source, _Opaque()), _saver(source, loaded.codec.serde)
        self._graph = loaded.bound_to(self._revived)
        source.hold_still()

    def read(
        self, thread: str, places: Sequence[CheckpointAddress], draft: Draft
    ) -> tuple[ImportedState, dict[str, Any]]:
        """Queue a thread's checkpoints in the draft. Return what it waits for, and its last checkpoint's metadata."""
        heads = dict(places)
        saver = Saver(lambda _: draft, version=self._loaded_graph.version)
        for ns, id in places:  # First, because this refuses what cannot be revived either.
            self._queue(saver, _required(self._as_stored, thread, ns, id))
        # A subgraph's ids are later than that of the step which called it.
        opened = [self._open(thread, ns, id) for ns, id in sorted(heads.items()) if id >= heads[""]]
        paths = {(*it.place, id): task_path_str(task.path) for it in opened for id, task in it.tasks.items()}
        for write in draft.pending.writes:
            write["task_path"] = paths.get((write["ns"], write["checkpoint_id"], write["task_id"]), write["task_path"])
        self._require_fit(opened)
        return self._imported_state(thread, opened), dict(opened[0].found.metadata)

    def _queue(self, saver: Saver, found: CheckpointTuple) -> None:
        where, checkpoint = found.config["configurable"], _renumbered(found.checkpoint)
        parent = found.parent_config or address(where["thread_id"], where["checkpoint_ns"])
        stored = saver.queue(CheckpointTuple(parent, checkpoint, found.metadata), checkpoint["channel_versions"])
        kept = (write for write in found.pending_writes or () if write[:2] != (NULL_TASK, RESUME))
        by_task: dict[str, list[tuple[str, Any]]] = {}
        for task_id, channel, value in kept:
            by_task.setdefault(task_id, []).append((channel, value))
        for position, (task_id, writes) in enumerate(by_task.items()):
            saver.queue_writes(stored, writes, task_id, "" if task_id == NULL_TASK else f"{position:08}")

    def _open(self, thread: str, ns: str, id: str) -> _Open:
        is_known = self._loaded_graph.graph_at(ns) is not None
        tasks = self._graph.get_state(address(thread, ns)).tasks if is_known else ()
        return _Open(_required(self._revived, thread, ns, id), {task.id: task for task in tasks})

    def _require_fit(self, opened: Sequence[_Open]) -> None:
        """Refuse a thread of another graph. LangGraph drops what it does not know, so that would look finished."""
        name, root = self._loaded_graph.name, opened[0]
        keys = set(filter(graph_migration.is_state, root.found.checkpoint["channel_versions"]))
        if keys and keys.isdisjoint(self._loaded_graph.graph.channels):
            raise Conflict(f"The graph {name!r} has none of its state keys ({', '.join(sorted(keys))}).")
        for it in opened:
            graph = self._loaded_graph.graph_at(it.place[0])
            # A finished thread may lose a state key, as it would with the stock saver.
            if graph and (lost := graph_migration.missing_from(graph, it.found, with_state=bool(root.tasks))):
                raise Conflict(f"It needs {lost}, which the graph {name!r} does not have.")

    def _imported_state(self, thread: str, opened: Sequence[_Open]) -> ImportedState:
        raised: dict[str, Asked] = {}
        answered: list[tuple[Asked, bytes]] = []
        surfaced: dict[str, None] = {}
        for it in opened:  # Outermost first, so that each interrupt ends up with the task that raised it.
            ns, checkpoint_id = it.place
            for task_id, written in it.unfinished():
                task, answers = it.tasks.get(task_id), written.get(RESUME, [])
                node = "/".join([*node_names(ns), *([task.name] if task else [])])
                for position, answer in enumerate(answers):
                    unknown = CODEC.dump(None, "The question")  # Only a task's latest question is kept.
                    earlier = Asked(digest(ns, task_id, position)[:32], node, ns, checkpoint_id, unknown, task_id)
                    answered.append((replace(earlier, position=position), CODEC.dump(answer, "An answer")))
                for interrupt in () if ERROR in written else written.get(INTERRUPT, ()):
                    raised[interrupt.id] = Raised(interrupt, ns, checkpoint_id, task_id, len(answers)).asked(node)
                    surfaced |= {} if ns else {interrupt.id: None}
        asked = [raised[id] for id in surfaced]
        # A task that has begun has passed its breakpoint.
        unbegun = [it.place[0] for it in opened if not any(it.unfinished())]
        stops = graph_questions.breakpoints(self._loaded_graph, self._graph, thread, [it.place[0] for it in opened])
        asked += [stop for stop in stops if stop.ns in unbegun]
        answered += [(stop, CODEC.dump(None, "An answer")) for stop in stops if stop.ns not in unbegun]
        begun = [task_id for it in opened for task_id, _ in it.unfinished()]
        return ImportedState(list(opened[0].tasks), begun, asked, answered)


def _required(saver: BaseCheckpointSaver[Any], thread: str, ns: str, id: str) -> CheckpointTuple:
    found = saver.get_tuple(address(thread, ns, id))
    assert found is not None, "The source is read at one moment."
    return found


def _renumbered(checkpoint: Checkpoint) -> Checkpoint:
    def numbers(versions: Mapping[str, Any]) -> dict[str, Any]:
        return {name: int(str(version).partition(".")[0]) for name, version in versions.items()}

    return {
        **checkpoint,
        "channel_versions": numbers(checkpoint["channel_versions"]),
        "versions_seen": {node: numbers(seen) for node, seen in checkpoint["versions_seen"].items()},
    }
