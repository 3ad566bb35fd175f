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
    stands = _standing(tx, run.thread_id, run.redo_from)
    taken = {it.signal_id for it in earlier if stands(it)}
    free = {it.signal_id for it in earlier if it.node == call.node} - taken - unfit
    return tx.record(SignalRecord, select(signals).where(signals.c.id.in_(free)).order_by(signals.c.seq).limit(1))


def _standing(tx: Tx, thread_id: int, since: int) -> Callable[[WaitCallRecord], bool]:
    """Return a test of whether a call's step is part of the history that leads to the thread's present state."""
    roots = select(*checkpoints.c["id", "seq", "parent_id", "run_id"]).filter_by(thread_id=thread_id, ns="")
    by_id = {row.id: row for row in tx.all(roots.where(checkpoints.c.seq >= since))}
    history = [max(by_id.values(), key=lambda row: row.seq)]
    while history[-1].parent_id in by_id:
        history.append(by_id[history[-1].parent_id])
    edited = select(events.c.data).filter_by(thread_id=thread_id, kind="thread.edited")
    edits = {row.data["checkpoint"] for row in tx.all(edited)}

    def stands(call: WaitCallRecord) -> bool:
        after = next((row for row in reversed(history) if row.seq > call.checkpoint_seq), None)
        if after is None or after is history[-1]:  # It is of the present step, or from before all that is redone.
            return True
        return after.run_id == call.run_id and after.id not in edits  # Its own run finished the step.

    return stands
