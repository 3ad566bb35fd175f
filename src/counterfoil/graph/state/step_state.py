"""Reads the state around one step of a run, in its own graph or in any subgraph."""

from typing import Any

from langgraph.channels import DeltaChannel
from langgraph.constants import END, START, TASKS

from counterfoil.core.errors import NotFound
from counterfoil.core.steps import StepState
from counterfoil.graph import checkpoint_internals
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.langgraph_internals import DELTAS, WHOLE_STATE
from counterfoil.graph.loading.loaded_graph import LoadedGraph, address
from counterfoil.graph.state.graph_migration import is_state
from counterfoil.store.db.database import Database
from counterfoil.store.runs.journal import Draft


def read(
    loaded: LoadedGraph | None, db: Database, thread_id: int, ns: str, checkpoint_id: str, task_id: str | None
) -> StepState:
    draft = Draft(db, thread_id)
    saver = Saver(lambda _: draft, codec=loaded.codec if loaded else CODEC)
    if (saved := saver.get_tuple(address("", ns, checkpoint_id))) is None:
        raise NotFound(f"The run's thread has no checkpoint {checkpoint_id!r} in {ns!r}. It may have been pruned.")
    stored = saved.checkpoint["channel_values"]
    deltas = dict(saved.metadata).get(DELTAS, {})
    # A graph that is made at run time, such as a subagent, most often has the channels of the one that calls it.
    graphs = [it for it in (loaded.graph, loaded.graph_at(ns)) if it] if loaded else []
    known = {name: it for graph in graphs for name, it in graph.channels.items() if isinstance(it, DeltaChannel)}
    ours = {name: it for name, it in known.items() if name in saved.checkpoint["channel_versions"]}
    values = {name: value for name, value in stored.items() if is_state(name) or name == WHOLE_STATE}
    values |= checkpoint_internals.added_up(ours, saved, saver)
    unreadable = [name for name in saved.checkpoint["channel_versions"] if name in deltas and name not in values]  # type: ignore[operator]
    sends = stored.get(TASKS, ())
    sent = checkpoint_internals.sent_tasks(ns, checkpoint_id, saved.metadata.get("step", -1) + 1, sends)
    given = dict(zip(sent, sends, strict=True))[task_id].arg if task_id in sent else stored.get(START)
    written = [(channel, value) for id, channel, value in saved.pending_writes or () if id == task_id]
    return StepState(values, unreadable, given, _update_in(written))


def _update_in(written: list[tuple[str, Any]]) -> dict[str, Any] | None:
    if all(channel in checkpoint_internals.CONTROL_WRITES for channel, _ in written):
        return None
    update: dict[str, list[Any]] = {}
    for channel, value in written:
        if channel in (END, checkpoint_internals.RETURN):
            update["return"] = [value]
        elif is_state(channel) or channel == WHOLE_STATE:
            update.setdefault(channel, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in update.items()}
