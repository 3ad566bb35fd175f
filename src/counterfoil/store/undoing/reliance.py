"""Who relies on an effect: the runs that were given it, and the threads whose state tells of it.

A run's *past* is its own calls, and those that the runs before it had made by the checkpoint that it was forked from.
It cannot go on if that past has the call of an undone effect and not the call of its undo. Only a thread with
`undone_at` can have such a run, so no other pays for a query.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, and_, case, exists, func, or_, select

from counterfoil.core import limits
from counterfoil.core.action import Action
from counterfoil.core.effect import HOLDS_KEY, EffectStatus
from counterfoil.core.errors import Conflict, Problem
from counterfoil.core.principal import OPERATOR
from counterfoil.core.run import LIVE, MCP_RUN
from counterfoil.core.undo import UNDONE
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.schema import EffectRecord, RunRecord, ThreadRecord, calls, effects, runs, status_in, threads
from counterfoil.store.state import checkpoints

SHARED = "Another run was given this effect as a repeat, and may rely on it."
RESTORED = "The database was restored from a backup, and the run may have gone on to its end since that was taken."

_IS_UNDONE = status_in(effects, [EffectStatus.UNDONE])
_GIVEN = select(calls.c.effect_id).join_from(calls, effects).where(~calls.c.conflict)
_SENDER = runs.alias("sender")
# On an MCP call's own thread, another run is only the same client trying again.
_IS_RETRY = and_(runs.c.shape == MCP_RUN, runs.c.thread_id == effects.c.thread_id)
_REPEATS = (
    _GIVEN.join(runs, runs.c.id == calls.c.run_id)
    .join(_SENDER, _SENDER.c.id == effects.c.run_id)
    .where(runs.c.lineage != _SENDER.c.lineage, runs.c.undoing.is_(None), ~_IS_RETRY)
)
# Where a call has no note of its place, the effect's own is the best there is.
_SEQ = func.coalesce(
    calls.c.checkpoint_seq, case((calls.c.thread_id == effects.c.thread_id, effects.c.checkpoint_seq), else_=0)
)


def _past(tx: Tx, run: RunRecord, which: ColumnElement[bool]) -> dict[str, int]:
    """Return the effects in a run's past that meet a condition, each with its thread's `checkpoint_seq` at the time."""

    def within(run_id: ColumnElement[Any], seq: ColumnElement[Any]) -> ColumnElement[bool]:
        return or_(run_id == run.id, *(and_(run_id == id, seq < end) for id, end in (run.forked_from or {}).items()))

    given = _GIVEN.add_columns(_SEQ).where(which, within(calls.c.run_id, _SEQ))
    # A later run that takes over an open task takes its calls too, so the sender is read from the effect.
    sent = select(*effects.c["id", "checkpoint_seq"]).where(which, within(effects.c.run_id, effects.c.checkpoint_seq))
    return {row[0]: row[1] for row in sorted(tx.all(given.union(sent)), key=lambda row: -row[1])}


def problem_of(tx: Tx, run: RunRecord, thread: Thread) -> Problem | None:
    """Return why a run cannot go on, if it would do so as if an undone effect stood."""
    if thread.undone_at is None or run.undoing is not None or not (undone := _past(tx, run, _IS_UNDONE)):
        return None
    rows = sorted((tx.get(effects, id) for id in undone), key=lambda row: -undone[row.id])
    undos = _past(tx, run, effects.c.undoes.is_not(None))
    missed = [row for row in rows if row.undone_by not in undos]
    if not missed:
        return None
    seq = undone[missed[-1].id]
    for row in rows:  # Going back that far may also pass the run's own undo of an earlier effect.
        if undone[row.id] < seq <= undos.get(row.undone_by or "", -1):
            seq = undone[row.id]
    before = checkpoints.latest_by(tx, thread.id, seq)
    cure = (
        f"Fork from checkpoint {before.id}, which sends it anew, or start a new run." if before else "Start a new run."
    )
    what = f"{missed[-1].name!r} (effect {missed[-1].id})"
    return Problem(UNDONE, f"{what} was undone, so the run cannot go on as if it stood. {cure}")


def require_none_undone(tx: Tx, run: RunRecord, thread: Thread) -> None:
    if problem := problem_of(tx, run, thread):
        raise Conflict(problem.message, code=problem.code)


def threads_told_of(tx: Tx, effect: EffectRecord) -> list[int]:
    """Return the threads whose state may tell of an effect: those that were given it, and their copies."""
    given = select(calls.c.thread_id).where(calls.c.effect_id == effect.id, ~calls.c.conflict)
    found = {effect.thread_id, *(row.thread_id for row in tx.all(given))}
    copies = select(threads.c.id, threads.c.ancestors).where(
        threads.c.tenant == effect.tenant, threads.c.ancestors.is_not(None), threads.c.created_at >= effect.created_at
    )
    return sorted(found | {row.id for row in tx.all(copies) if found.intersection(row.ancestors)})


def live_runs_on(tx: Tx, effect: EffectRecord) -> list[RunRecord]:
    """Return the live runs that have an effect in their past."""
    live = select(runs).where(runs.c.thread_id.in_(threads_told_of(tx, effect)), status_in(runs, LIVE))
    rows = tx.records(RunRecord, live.where(runs.c.undoing.is_(None)))
    return [run for run in rows if _past(tx, run, effects.c.id == effect.id)]


def is_shared(tx: Tx, effect: EffectRecord, undoer: RunRecord) -> bool:
    """Return whether an effect was given as a repeat to a run that is neither its sender's fork nor the undoer's."""
    query = _REPEATS.where(effects.c.id == effect.id, runs.c.lineage != undoer.lineage)
    return bool(effect.was_shared) or tx.first(query.limit(1)) is not None


def note_shared(tx: Tx, run_ids: Collection[str]) -> None:
    """Mark the effects that these runs, which are about to be removed, were given as repeats."""
    given = _REPEATS.where(runs.c.id.in_(run_ids)).correlate(None)
    tx.execute(effects.update().where(effects.c.id.in_(given)).values(was_shared=True))


def with_operator(tx: Tx, run: RunRecord, action: Action) -> Action:
    """Return the call of an undo, made to need an operator's approval if it is not its own run's to decide."""
    asked_by = run.undoing["asked_by"] if run.undoing else None
    if action.reversal is None or action.reversal.original_id is None or asked_by == "operator":
        return action
    if asked_by == "policy" and run.forgot_until is not None:
        why = RESTORED
    elif is_shared(tx, tx.get(effects, action.reversal.original_id, lock=True), run):
        why = SHARED
    else:
        return action
    reason = " ".join(filter(None, (why, action.approval_reason)))
    return replace(action, approval_reason=reason, deciders=action.deciders.with_role(OPERATOR))


@dataclass(frozen=True)
class Untold:
    id: str
    name: str
    arguments: dict[str, Any] | None
    """None where they are not what the thread itself asked for."""


def untold(tx: Tx, run: RunRecord) -> Sequence[Untold]:
    """Return the latest undone effects whose undo the thread's conversation has not seen, oldest first.

    One that an earlier run of the thread has sent again is left out. The present run's sends change nothing, so that a
    replayed node asks its model what it asked before.
    """
    return untold_in(tx, tx.get(threads, run.thread_id), run.id)


def untold_in(tx: Tx, thread: ThreadRecord, run_id: str | None = None) -> Sequence[Untold]:
    """Return `untold` for a run of the thread or, without `run_id`, for its next."""
    later, theirs = effects.alias(), calls.alias()

    def in_thread(call: Any, effect: Any) -> ColumnElement[bool]:
        is_copied = and_(call.c.thread_id.in_(thread.ancestors or ()), effect.c.created_at <= thread.created_at)
        return and_(call.c.effect_id == effect.c.id, ~call.c.conflict, or_(call.c.thread_id == thread.id, is_copied))

    by_graph = and_(in_thread(theirs, later), theirs.c.run_id == runs.c.id, runs.c.undoing.is_(None))
    is_seen = exists().where(by_graph, later.c.id == effects.c.undone_by)
    is_redone = exists().where(
        by_graph, later.c.identity == effects.c.identity, status_in(later, HOLDS_KEY), runs.c.id != run_id
    )
    is_other = and_(effects.c.thread_id != thread.id, or_(calls.c.reworded, effects.c.asked.is_not(None)))
    query = select(*effects.c["id", "name", "arguments", "erased_at"], is_other.label("is_other"))
    query = query.where(in_thread(calls, effects), _IS_UNDONE, ~is_seen, ~is_redone)
    rows = {row.id: row for row in tx.all(query.order_by(effects.c.created_at, effects.c.id))}
    return [
        Untold(row.id, row.name, None if row.erased_at or row.is_other else row.arguments)
        for row in list(rows.values())[-limits.UNDONE_TOLD :]
    ]
