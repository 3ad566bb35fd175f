"""How the runs of one thread descend from each other, and which effects a fork has from those before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import and_, or_, select

from counterfoil.core.run import Parent, RunStatus
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import EffectDetails
from counterfoil.store.schema import RunRecord, UndoRequest, effects, runs
from counterfoil.store.schema.threads_and_runs import Descent


@dataclass(frozen=True)
class RunOutline:
    id: str
    status: RunStatus
    request: str | None
    parent: Descent | None
    undoing: UndoRequest | None
    created_at: float


def parent_of(run: RunRecord | RunOutline) -> Parent | None:
    if run.undoing is not None:
        return Parent(run.undoing["of"], "undo", None)
    if run.parent is None:
        return None
    return Parent(run.parent["run"], "fork" if run.parent["checkpoint"] else "continuation", run.parent["checkpoint"])


def of_thread(tx: Tx, thread_id: int, limit: int) -> list[RunOutline]:
    """Return a thread's newest runs, oldest first."""
    query = select(*runs.c["id", "status", "request", "parent", "undoing", "created_at"])
    query = query.where(runs.c.thread_id == thread_id).order_by(runs.c.created_at.desc()).limit(limit)
    return tx.records(RunOutline, query)[::-1]


def predecessors(history: Sequence[RunOutline]) -> dict[str, str | None]:
    """Return the run from whose state each one set out: its parent, or else the thread's last run at the time."""
    found, last = {}, None
    for run in history:
        found[run.id] = parent.run_id if (parent := parent_of(run)) else last
        last = last if run.undoing else run.id
    return found


def inherited_effects(tx: Tx, run: RunRecord) -> Sequence[EffectDetails]:
    """Return what earlier runs of its thread had sent by the checkpoint from which this one set out."""
    if not run.forked_from:
        return ()
    before = (and_(effects.c.run_id == id, effects.c.checkpoint_seq < seq) for id, seq in run.forked_from.items())
    query = queries.selection(EffectDetails).where(effects.c.thread_id == run.thread_id, effects.c.attempts > 0)
    return tx.records(EffectDetails, query.where(or_(*before)).order_by(effects.c.created_at, effects.c.id))
