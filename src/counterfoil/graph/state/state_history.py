"""Reads a thread's state and its past."""

from datetime import datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot

from counterfoil.core.errors import CounterfoilError
from counterfoil.core.run import Checkpoint
from counterfoil.graph.checkpoint.saver import Saver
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


def output_at(loaded: LoadedGraph, db: Database, thread_id: int, thread: str, checkpoint_id: str | None) -> Any:
    """Return the output at a checkpoint. With no id, return the present one, with an open step's finished writes."""
    state = reader(loaded, db, thread_id).get_state(address(thread, "", checkpoint_id))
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
