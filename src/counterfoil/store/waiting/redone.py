"""Finding the signals that a fork or an edit has to give again. Their senders will not send them twice."""

from collections.abc import Callable, Set

from sqlalchemy import select

from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import (
    RunRecord,
    SignalRecord,
    WaitCallRecord,
    checkpoints,
    events,
    runs,
    signals,
    wait_calls,
)


def signal_for(tx: Tx, run: RunRecord, call: WaitCallRecord, unfit: Set[str]) -> SignalRecord | None:
    """Return the oldest signal that this node had in work which the run is doing again, and has not had since."""
    if run.redo_from is None:
        return None
    received = (
        select(wait_calls).join(runs).where(wait_calls.c.thread_id == run.thread_id, runs.c.lineage == run.lineage)
    )
    earlier = tx.records(
        WaitCallRecord, received.where(wait_calls.c.name == call.name, wait_calls.c.signal_id.is_not(None))
    )
    if not earlier:
        return None
    stands = _standing(tx, run.thread_id)
    taken = {it.signal_id for it in earlier if stands(it)}
    free = {it.signal_id for it in earlier if it.node == call.node} - taken - unfit
    return tx.record(SignalRecord, select(signals).where(signals.c.id.in_(free)).order_by(signals.c.seq).limit(1))


def _standing(tx: Tx, thread_id: int) -> Callable[[WaitCallRecord], bool]:
    """Return a test of whether a call's step is part of the history that leads to the thread's present state."""
    query = select(*checkpoints.c["id", "seq", "parent_id", "run_id"]).filter_by(thread_id=thread_id, ns="")
    roots = {row.id: row for row in tx.all(query.order_by(checkpoints.c.seq.desc()))}
    first_of = {row.run_id: row.id for row in roots.values()}
    # LangGraph makes a copy of a checkpoint its sibling, so only these events say where a fork or an edit began.
    changes = select(events).where(events.c.thread_id == thread_id, events.c.kind.in_(["run.forked", "thread.edited"]))
    bases = {}
    for event in tx.all(changes):
        if event.kind == "run.forked":
            bases[first_of.get(event.run_id)] = event.data["checkpoint"]
        else:
            bases[event.data["checkpoint"]] = event.data.get("parent")
    history = [next(iter(roots.values()))]
    while (parent := bases.get(history[0].id, history[0].parent_id)) in roots:
        history.insert(0, roots[parent])

    def stands(call: WaitCallRecord) -> bool:
        after = next((row for row in history if row.seq > call.checkpoint_seq), None)
        if after is None or (after is history[0] and parent is not None):  # Its step is the present one, or was pruned.
            return True
        return after.run_id == call.run_id and after.id not in bases  # Its own run finished the step.

    return stands
