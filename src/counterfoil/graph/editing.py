"""Working out an edit of a thread's state. Nothing is written here, so a bad update changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.constants import END
from langgraph.types import StateUpdate

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, CounterfoilError, InvalidInput, describe
from counterfoil.graph import asking, changes
from counterfoil.graph.hosted import Hosted, address
from counterfoil.graph.saver import Saver
from counterfoil.store.database import Database
from counterfoil.store.journal import Batch, Draft
from counterfoil.store.transaction import Row

Update = tuple[Any, str | None]
"""Values, and the node as whose they are applied."""

COPY = "__copy__"
_NO_NODES = (None, END, COPY, "__input__")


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

    def place_of(self, question: Row, base: Row | None) -> dict[str, str] | None:
        """Where a question of the waiting run stands now: empty if it has not moved, None if it is void."""
        if question.task_id is None or base is None:
            return None
        if (question.ns, question.checkpoint_id) != (base.ns, base.id):
            return None if any(task_id in question.ns for task_id in self.successors) else {}
        task_id = self.successors.get(question.task_id)
        if task_id is None or asking.is_about_actions(question):  # The edit may have changed those actions.
            return None
        return {"checkpoint_id": self.checkpoint_id, "task_id": task_id}


class _Scratch(Saver):
    """Reads back the checkpoints that it has queued."""

    def __init__(self, draft: Draft, hosted: Hosted, version: str | None) -> None:
        super().__init__(lambda _: draft, codec=hosted.codec, version=version)
        self._queued: dict[str, CheckpointTuple] = {}

    def queue(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = super().queue(config, checkpoint, metadata, new_versions)
        self._queued[checkpoint["id"]] = CheckpointTuple(stored, checkpoint, metadata, None, [])
        return stored

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._queued.get(config["configurable"].get("checkpoint_id", "")) or super().get_tuple(config)


async def edit(hosted: Hosted, db: Database, thread: Row, base: Row | None, updates: Sequence[Update]) -> Edit:
    """`base` is None for a thread that has no state yet."""
    is_outdated = base is not None and base.version in hosted.migrations
    if base is not None and is_outdated and list(updates) != [(None, COPY)]:
        raise outdated(base)
    ns, draft = base.ns if base else "", Draft(db, thread.id)
    graph = hosted.bound_to(_Scratch(draft, hosted, base.version if base and is_outdated else hosted.version))
    checked = [StateUpdate(_checked(hosted, ns, values, as_node), as_node) for values, as_node in updates]
    config = address(thread.name, ns, base.id if base else None)
    try:
        before = await graph.aget_state(config)
        stored = (await graph.abulk_update_state(config, [checked]))["configurable"]["checkpoint_id"]
        after = await graph.aget_state(address(thread.name, ns, stored))
    except CounterfoilError:
        raise
    except Exception as error:
        raise InvalidInput(f"The update could not be applied: {describe(error)}") from error
    now = {(task.name, task.path): task.id for task in after.tasks}
    successors = {task.id: now.get((task.name, task.path)) for task in before.tasks}
    jumps = not set(now.values()) <= set(successors.values())
    return Edit(draft.pending, ns, stored, bool(now), jumps, successors)


def outdated(base: Row) -> Conflict:
    return Conflict(
        f"That checkpoint is of version {base.version!r}. Fork it without an update, which migrates it, "
        "and then fork the result.",
        code="graph_changed",
    )


def _checked(hosted: Hosted, ns: str, values: Any, as_node: str | None) -> Any:
    graph = hosted.graph_at(ns)
    if graph is not None and as_node not in (*_NO_NODES, *graph.nodes):
        raise InvalidInput(f"The graph has no node {as_node!r}. Its nodes are {', '.join(graph.nodes)}.")
    if graph is not None and isinstance(values, dict) and not isinstance(graph.output_channels, str):
        keys = set(filter(changes.is_state, graph.channels))
        if unknown := [key for key in values if key not in keys]:
            raise InvalidInput(f"The graph's state has no key {unknown[0]!r}, so that update would be lost.")
    return hosted.codec.unpack(hosted.codec.pack(values, "The update", limits.INPUT_BYTES))
