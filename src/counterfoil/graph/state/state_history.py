"""Reads a thread's state and its past."""

from datetime import datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import TASKS
from langgraph.types import Send, StateSnapshot

from counterfoil.core.errors import CounterfoilError
from counterfoil.core.run import Checkpoint
from counterfoil.graph import checkpoint_internals
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.checkpoint_internals import CONTROL_WRITES
from counterfoil.graph.loading.loaded_graph import Graph, LoadedGraph, address
from counterfoil.store.db.database import Database
from counterfoil.store.runs.journal import Draft
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.state import checkpoints


def reader(loaded: LoadedGraph, db: Database, thread_id: int) -> Graph:
    draft = Draft(db, thread_id)
    return loaded.bound_to(Saver(lambda _: draft))


def present(graph: Graph, where: RunnableConfig, *, subgraphs: bool = False) -> tuple[StateSnapshot, bool]:
    """Return the state, and whether it has the writes of the tasks that did finish.

    LangGraph saves a write before its reducer has seen it. One that is refused fails its run, and would fail every
    later reading too.
    """
    try:
        return graph.get_state(where, subgraphs=subgraphs), True
    except CounterfoilError:
        raise
    except Exception:
        for head in graph.get_state_history(where, limit=1):
            return graph.get_state(head.config, subgraphs=subgraphs), False
        raise


class _WithOneSend(Saver):
    """Gives a step's `Send` branches as one, which has the writes of them all, in their order.

    The state adds up to the same. To read it LangGraph prepares each branch to be run, in a time that grows as the
    square of their number.
    """

    def __init__(self, draft: Draft, graph: Graph) -> None:
        super().__init__(lambda _: draft)
        self._nodes = graph.nodes

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = super().get_tuple(config)
        if found is None or len(sends := found.checkpoint["channel_values"].get(TASKS, ())) < 2:
            return found
        if not all(isinstance(it, Send) and it.node in self._nodes for it in sends):  # LangGraph leaves those out.
            return found
        ids = checkpoint_internals.sent_tasks("", found.checkpoint["id"], found.metadata.get("step", -1) + 1, sends)
        first, places = next(iter(ids)), {id: place for place, id in enumerate(ids)}
        writes = sorted(found.pending_writes or (), key=lambda write: places.get(write[0], 0))
        kept = [(first if id in ids else id, name, it) for id, name, it in writes if name not in CONTROL_WRITES]
        found.checkpoint["channel_values"][TASKS] = sends[:1]
        return found._replace(pending_writes=kept)


def output_at(loaded: LoadedGraph, db: Database, thread_id: int, thread: str, checkpoint_id: str | None) -> Any:
    """Return the output at a checkpoint. With no id, return the present one, with an open step's finished writes."""
    graph = loaded.bound_to(_WithOneSend(Draft(db, thread_id), loaded.graph))
    state = graph.get_state(address(thread, "", checkpoint_id))
    return None if checkpoint_id and state.metadata is None else loaded.output_of(state)  # It has been removed.


def history(
    loaded: LoadedGraph, db: Database, thread: ThreadRecord, before: str | None, limit: int, run_id: str | None = None
) -> list[Checkpoint]:
    bound = db.read(lambda tx: checkpoints.required(tx, thread, "", before)) if before else None
    graph = reader(loaded, db, thread.id)
    if run_id is None:
        until = address(thread.name, "", before) if before else None
        states = graph.get_state_history(address(thread.name), before=until, limit=limit)
    else:
        ids = db.read(lambda tx: checkpoints.ids_of_run(tx, thread.id, run_id, bound, limit))
        states = (graph.get_state(address(thread.name, "", id)) for id in ids)
    return [
        Checkpoint(
            id=state.config["configurable"]["checkpoint_id"],
            parent_id=state.parent_config["configurable"]["checkpoint_id"] if state.parent_config else None,
            step=(state.metadata or {}).get("step", -1),
            values=state.values,
            next=tuple(task.name for task in state.tasks),
            created_at=datetime.fromisoformat(state.created_at or ""),
        )
        for state in states
    ]
