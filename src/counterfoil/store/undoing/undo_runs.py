"""Runs that have no graph, and undo a list of effects for the run that sent them.

One holds its thread like any live run, and acts as the requester of the run that it undoes. It keeps that run's `graph`
and `shape`, by which it reaches a worker that has the code. It writes no state and never becomes the thread's last run,
so what the thread shows, retries and goes on from is the same after it as before.
"""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import bindparam, select

from counterfoil.core.errors import Problem
from counterfoil.core.principal import OPERATOR, Principal
from counterfoil.core.run import MCP_RUN, MCP_UNDO, Pinned, RunStatus, WaitKind
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import policies, runs, waits
from counterfoil.store.schema import RunRecord, UndoRequest, filled
from counterfoil.store.undoing import stuck_undos, undo_lists

_OF_THREAD = (
    select(schema.runs)
    .where(schema.runs.c.thread_id == bindparam("id"), schema.runs.c.undoing.is_not(None))
    .order_by(schema.runs.c.created_at.desc())
)
# A key may be made from the request's id, the context or the config. What a restore forgot may include this undo.
_INHERITED = (
    *("thread_id", "tenant", "requester", "roles", "graph", "version", "policy_hash", "policy_mode"),
    *("request_id", "settings", "forgot_from", "forgot_until"),
)


def begin(
    tx: Tx,
    of: RunRecord,
    effect_ids: list[str],
    by: Principal | None,
    *,
    policy: Pinned | None = None,
    plan: str | None = None,
    reason: str | None = None,
) -> RunRecord:
    """Queue an undo's run on a thread that has no live one. Without `by`, the policy of the run `of` asks for it."""
    thread, run_id = tx.lock(of.thread_id), runs.new_id()
    if policy is not None:
        policies.keep(tx, of.tenant, policy)
        of = replace(of, policy_hash=policy.hash, policy_mode=policy.mode)
    run = tx.insert(
        schema.runs,
        id=run_id,
        lineage=run_id,
        status=RunStatus.QUEUED,
        shape=MCP_UNDO if of.shape == MCP_RUN else of.shape,
        undoing=UndoRequest(
            of=of.id,
            effects=effect_ids,
            asked_by="policy" if by is None else "operator" if OPERATOR in by.roles else "owner",
            plan=plan,
        ),
        recoveries=0,
        created_at=tx.now,
        updated_at=tx.now,
        **{name: getattr(of, name) for name in _INHERITED},
    )
    thread.updated_at = tx.now
    tx.emit(thread.id, run.id, "run.accepted", by=by and by.id, graph=run.graph)
    tx.emit(thread.id, run.id, "undo.requested", by=by and by.id, reason=reason, parent=of.id, effects=effect_ids)
    return run


def follow(tx: Tx, ended: RunRecord, by: Principal | None = None) -> RunRecord | None:
    """Queue the undoing of what a run leaves standing as it ends, if `by` or its policy asks for that."""
    if by is None and ended.status not in (ended.undo_on or ()):
        return None
    standing = [effect.id for effect in undo_lists.standing(tx, ended)]
    return begin(tx, ended, standing, by) if standing else None


def narrow(tx: Tx, run: RunRecord, effect_ids: list[str]) -> None:
    tx.change(schema.runs, run.id, undoing={**filled(run.undoing), "effects": effect_ids})


def report_rest(tx: Tx, ended: RunRecord, error: Problem | None) -> None:
    """Put in the inbox all that an undo's run did not get to, since nothing else would come back for it."""
    there = {wait.subject_id for wait in waits.of_run(tx, ended.id) if wait.kind == WaitKind.STUCK_UNDO}
    why = Problem(error.code, error.message) if error else Problem("cancelled", "The undo was cancelled.")
    for effect_id in filled(ended.undoing)["effects"]:
        if effect_id not in there:
            stuck_undos.add(tx, effect_id, ended.id, why)


def live_after(tx: Tx, run_id: str) -> RunRecord | None:
    """Return the undo's run that followed this one, unless it has ended."""
    live = runs.live_run(tx, runs.with_thread(tx, run_id)[1])
    return live if live is not None and live.undoing is not None and live.undoing["of"] == run_id else None


def of_thread(tx: Tx, thread_id: int) -> Sequence[RunRecord]:
    """Return the runs that have undone something on a thread, or tried to, newest first."""
    return tx.records(RunRecord, _OF_THREAD, id=thread_id)
