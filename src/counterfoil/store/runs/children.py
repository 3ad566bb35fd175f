"""What runs have had their own server make: threads, runs, crons and assistants."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import select

from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.sdk_run import UNFINISHED
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import crons
from counterfoil.store.runs import queries, runs, sdk_runs
from counterfoil.store.schema import ChildRecord, RunRecord, children


def in_scope(tx: Tx, thread_id: int, scope: str) -> Sequence[ChildRecord]:
    return tx.records(ChildRecord, select(children).where(children.c.thread_id == thread_id, children.c.scope == scope))


def orphan(tx: Tx, run: RunRecord, since: int) -> None:
    """Note that a waiting run's work from this checkpoint on will be done again, under new task ids."""
    own = children.update().filter_by(thread_id=run.thread_id, run_id=run.id)
    tx.execute(own.where(children.c.checkpoint_seq >= since).values(is_orphan=True))


def adopt(tx: Tx, run: RunRecord, scope: str, digest: str, slot: int) -> ChildRecord | None:
    """Move the run's oldest orphan of an equal request to this scope, and return it."""
    equal = select(children).filter_by(thread_id=run.thread_id, run_id=run.id, digest=digest, slot=slot, is_orphan=True)
    if (child := tx.record(ChildRecord, equal.order_by(children.c.checkpoint_seq).limit(1))) is None:
        return None
    forget(tx, run.thread_id, [child.id])
    save(tx, replace(child, scope=scope, checkpoint_seq=tx.lock(run.thread_id).checkpoint_seq, is_orphan=False))
    return child


def save(tx: Tx, child: ChildRecord) -> None:
    tx.upsert(children, [vars(child)])


def forget(tx: Tx, thread_id: int, ids: Collection[str]) -> None:
    tx.execute(children.delete().where(children.c.thread_id == thread_id, children.c.id.in_(ids)))


def failed_harmlessly(tx: Tx, tenant: str, child: ChildRecord) -> bool:
    run = _run_of(tx, tenant, child)
    return run is not None and run.status == RunStatus.FAILED and not may_act(tx, tenant, child)


def may_act(tx: Tx, tenant: str, child: ChildRecord, above: tuple[str, ...] = ()) -> bool:
    """Return whether the child, or one of its own, has sent an effect or can still send one."""
    if child.kind == "cron":
        return crons.find(tx, tenant, child.id) is not None
    if (run := _run_of(tx, tenant, child)) is None:
        if (held := sdk_runs.find(tx, child.id)) is None:  # Of one that retention has removed, nobody can tell.
            return runs.was_removed(tx, tenant, sdk_runs.request_id(child.id))
        return held.status in UNFINISHED
    if run.status in LIVE or any(effect.attempts for effect in queries.effects_of(tx, run.id)):
        return True
    own = select(children).where(children.c.thread_id == run.thread_id, children.c.run_id == run.id)
    return run.id not in above and any(may_act(tx, tenant, it, (*above, run.id)) for it in tx.records(ChildRecord, own))


def _run_of(tx: Tx, tenant: str, child: ChildRecord) -> RunRecord | None:
    if (sdk_run := sdk_runs.find(tx, child.id)) is not None:
        return runs.get(tx, sdk_run.run_id) if sdk_run.run_id else None
    return runs.with_request_id(tx, tenant, sdk_runs.request_id(child.id))  # Its thread may have been deleted.
