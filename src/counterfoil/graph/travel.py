"""Reading a thread's past, and branching from it."""

from datetime import datetime
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, CounterfoilError, InvalidInput, NotFound, describe
from counterfoil.core.run import Checkpoint
from counterfoil.graph import changes
from counterfoil.graph.hosted import Graph, Hosted, address
from counterfoil.graph.saver import Saver
from counterfoil.store import checkpoints
from counterfoil.store.database import Database, off_loop
from counterfoil.store.journal import Batch, Draft
from counterfoil.store.transaction import Row


def _reader(hosted: Hosted, db: Database, thread_id: int) -> Graph:
    draft = Draft(db, thread_id)
    return hosted.bound_to(Saver(lambda _: draft))


def output_at(hosted: Hosted, db: Database, thread_id: int, thread: str, checkpoint_id: str | None) -> Any:
    """Without an id, the state as it is now, with what the finished tasks of an open step have written."""
    return hosted.output_of(_reader(hosted, db, thread_id).get_state(address(thread, "", checkpoint_id)))


def history(hosted: Hosted, db: Database, thread: Row, before: str | None, limit: int) -> list[Checkpoint]:
    if before and db.read(lambda tx: checkpoints.find(tx, thread.id, "", before)) is None:
        raise NotFound(f"Thread {thread.name!r} has no checkpoint {before!r}. Take an id from its history.")
    states = _reader(hosted, db, thread.id).get_state_history(
        address(thread.name), before=address(thread.name, "", before) if before else None, limit=limit
    )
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


async def branch(hosted: Hosted, db: Database, thread: Row, base: Row, update: Any, as_node: str | None) -> Batch:
    """The checkpoint with which a fork begins. Nothing is written, so a bad update changes nothing."""
    is_copy, is_outdated = update is None and as_node is None, base.version in hosted.migrations
    draft = Draft(db, thread.id)
    saver = Saver(lambda _: draft, codec=hosted.codec, version=base.version if is_outdated else hosted.version)
    config = address(thread.name, "", base.id)
    if is_outdated and not is_copy:
        raise Conflict(
            f"That checkpoint is of version {base.version!r}. Fork it without an update, which migrates it, "
            "and then fork the result.",
            code="graph_changed",
        )
    await off_loop(changes.require_forkable, hosted, db, thread, base)
    if as_node not in (None, *hosted.graph.nodes):
        nodes = ", ".join(hosted.graph.nodes)
        raise InvalidInput(f"The graph has no node {as_node!r}. Its nodes are {nodes}.")
    is_state = isinstance(update, dict) and not isinstance(hosted.graph.output_channels, str)
    keys = set(filter(changes.is_state, hosted.graph.channels))
    if is_state and (unknown := [key for key in update if key not in keys]):
        raise InvalidInput(f"The graph's state has no key {unknown[0]!r}, so that update would be lost.")
    update = hosted.codec.unpack(hosted.codec.pack(update, "The update", limits.INPUT_BYTES))
    try:
        await hosted.bound_to(saver).aupdate_state(config, update, as_node="__copy__" if is_copy else as_node)
    except CounterfoilError:
        raise
    except Exception as error:
        raise InvalidInput(f"The update could not be applied: {describe(error)}") from error
    return draft.pending
