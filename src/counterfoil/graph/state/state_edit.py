"""Works out an edit of a thread's state. Nothing is written here, so a bad update changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, CheckpointMetadata, CheckpointTuple
from langgraph.constants import END
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, StateUpdate

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, CounterfoilError, InvalidInput, describe
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.execution import graph_questions
from counterfoil.graph.langgraph_internals import COPY, INPUT, using
from counterfoil.graph.loading.loaded_graph import LoadedGraph, address
from counterfoil.graph.state import graph_migration, next_step
from counterfoil.store.db.database import Database
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.journal import Draft
from counterfoil.store.schema import CheckpointRecord, QuestionRecord, ThreadRecord

Update = tuple[Any, str | None]
"""Values, and the node that is taken to have written them."""

_NO_NODES = (None, END, COPY, INPUT)


@dataclass(frozen=True)
class Edit:
    batch: Batch
    ns: str
    checkpoint_id: str
    has_tasks: bool
    jumps: bool
    """Whether it gives the graph a task that the old checkpoint did not have."""
    successors: Mapping[str, str | None]
    """For each task of the old checkpoint, the same task of the new one."""

    def place_of(self, question: QuestionRecord, base: CheckpointRecord | None) -> dict[str, str] | None:
        """Return a question's new checkpoint and task: empty if it has not moved, or None if the edit voids it."""
        if question.task_id is None or base is None:
            return None
        if (question.ns, question.checkpoint_id) != (base.ns, base.id):
            return None if any(task_id in question.ns for task_id in self.successors) else {}
        task_id = self.successors.get(question.task_id)
        if task_id is None or graph_questions.is_about_actions(question):  # The edit may have changed those actions.
            return None
        return {"checkpoint_id": self.checkpoint_id, "task_id": task_id}


class _Scratch(Saver):
    """Reads back the checkpoints that it has queued."""

    def __init__(self, draft: Draft, loaded: LoadedGraph, version: str | None) -> None:
        super().__init__(lambda _: draft, codec=loaded.codec, version=version)
        self._queued: dict[str, CheckpointTuple] = {}
        self.labels: CheckpointMetadata = {}
        """Metadata that replaces LangGraph's."""

    def queue(self, new: CheckpointTuple, changed: ChannelVersions) -> RunnableConfig:
        new = new._replace(metadata=new.metadata | self.labels)
        stored = super().queue(new, changed)
        self._queued[new.checkpoint["id"]] = CheckpointTuple(stored, new.checkpoint, new.metadata, None, [])
        return stored

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._queued.get(config["configurable"].get("checkpoint_id", "")) or super().get_tuple(config)


async def edit(
    loaded: LoadedGraph,
    db: Database,
    thread: ThreadRecord,
    base: CheckpointRecord | None,
    updates: Sequence[Update],
    *,
    reroute: bool = True,
) -> Edit:
    """Work out the checkpoint that the updates make of `base`, which is None for a thread that has no state yet.

    `reroute` says whether an update that names no node may take a conditional edge elsewhere, as `update_state` does.
    """
    is_outdated = base is not None and base.version in loaded.migrations
    if base is not None and is_outdated and list(updates) != [(None, COPY)]:
        raise outdated(base)
    ns, draft = base.ns if base else "", Draft(db, thread.id)
    saver = _Scratch(draft, loaded, base.version if base and is_outdated else loaded.version)
    graph, inner = loaded.bound_to(saver), loaded.graph_at(ns)
    checked = [StateUpdate(_checked(loaded, ns, values, as_node), as_node) for values, as_node in updates]
    config = address(thread.name, ns, base.id if base else None)
    try:
        before = await graph.aget_state(config)
        if base is not None and isinstance(inner, CompiledStateGraph) and _names_no_node(checked):
            inner, update = await next_step.plan(
                inner, lambda: _Scratch(Draft(db, thread.id), loaded, None), config, checked[0].values, reroute=reroute
            )
            saver.labels = {"source": "update"} if update.as_node == INPUT else {}
            made = await inner.abulk_update_state(using(saver, config), [[update]])
        else:
            made = await graph.abulk_update_state(config, [checked])
        stored = made["configurable"]["checkpoint_id"]
        after = await graph.aget_state(address(thread.name, ns, stored))
    except CounterfoilError:
        raise
    except Exception as error:
        raise InvalidInput(f"The update could not be applied: {describe(error)}") from error
    now = {(task.name, task.path): task.id for task in after.tasks}
    successors = {task.id: now.get((task.name, task.path)) for task in before.tasks}
    jumps = not set(now.values()) <= set(successors.values())
    return Edit(draft.pending, ns, stored, bool(now), jumps, successors)


def _names_no_node(updates: Sequence[StateUpdate]) -> bool:
    return len(updates) == 1 and updates[0].as_node is None and not isinstance(updates[0].values, Command)


def outdated(base: CheckpointRecord) -> Conflict:
    return Conflict(
        f"That checkpoint is of version {base.version!r}. Fork it without an update, which migrates it, "
        "and then fork the result.",
        code="graph_changed",
    )


def _checked(loaded: LoadedGraph, ns: str, values: Any, as_node: str | None) -> Any:
    graph = loaded.graph_at(ns)
    if graph is not None and as_node not in (*_NO_NODES, *graph.nodes):
        raise InvalidInput(f"The graph has no node {as_node!r}. Its nodes are {', '.join(graph.nodes)}.")
    if graph is not None and isinstance(values, dict) and not isinstance(graph.output_channels, str):
        keys = set(filter(graph_migration.is_state, graph.channels))
        if unknown := [key for key in values if key not in keys]:
            raise InvalidInput(f"The graph's state has no key {unknown[0]!r}, so that update would be lost.")
    return loaded.codec.unpack(loaded.codec.pack(values, "The update", limits.INPUT_BYTES))
