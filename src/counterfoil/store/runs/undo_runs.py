"""Runs that have no graph, and undo a list of effects for the run that sent them.

One holds its thread like any live run, and acts as the requester of the run that it undoes. It keeps that run's `graph`
and `shape`, by which it reaches a worker that has the code. It writes no state and never becomes the thread's last run,
so what the thread shows, retries and goes on from is the same after it as before.
"""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import bindparam, select

from counterfoil.core.run import MCP_RUN, MCP_UNDO, Pinned, RunStatus
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import policies, runs
from counterfoil.store.schema import RunRecord, Undoing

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


def begin(tx: Tx, of: RunRecord, undoing: Undoing, policy: Pinned | None = None, **asked: str | None) -> RunRecord:
    """Queue an undo's run on a thread that has no live one. Without `policy`, it has that of the run `of`."""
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
        undoing=undoing,
        recoveries=0,
        created_at=tx.now,
        updated_at=tx.now,
        **{name: getattr(of, name) for name in _INHERITED},
    )
    thread.updated_at = tx.now
    tx.emit(thread.id, run.id, "run.accepted", by=asked.get("by"), graph=run.graph)
    tx.emit(thread.id, run.id, "undo.requested", parent=of.id, effects=undoing["effects"], **asked)
    return run


def of_thread(tx: Tx, thread_id: int) -> Sequence[RunRecord]:
    """Return the runs that have undone something on a thread, or tried to, newest first."""
    return tx.records(RunRecord, _OF_THREAD, id=thread_id)
