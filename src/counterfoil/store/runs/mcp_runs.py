"""Runs that have no graph. Each is one call of an effect, which a client made to a server.

Only that client can carry one on, by calling again, so a decision leaves it waiting and does not queue it.
"""

from sqlalchemy import bindparam, exists, literal_column, or_, select

from counterfoil.core import limits
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import Problem
from counterfoil.core.run import LIVE, MCP_RUN, MOVING, RunStatus
from counterfoil.store import schema
from counterfoil.store.admin.erase_thread import pseudonym
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import approvals, ledger
from counterfoil.store.runs import queries, removed, runs, stops
from counterfoil.store.runs.runs import Owner, QueuedRun
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import IS_IN_DOUBT, ThreadRecord, status_in

_RUNS, _APPROVALS, _EFFECTS = schema.runs, schema.approvals, schema.effects
_IS_CLIENT_GONE = (
    (_RUNS.c.updated_at < bindparam("since"))
    & ~exists().where(_APPROVALS.c.run_id == _RUNS.c.id, _APPROVALS.c.expires_at >= bindparam("since"))
    & ~exists().where(_EFFECTS.c.run_id == _RUNS.c.id, or_(_EFFECTS.c.updated_at >= bindparam("since"), IS_IN_DOUBT))
)
_IDLE = Prepared(
    runs.QUEUED_RUNS.where(status_in(_RUNS, LIVE), _RUNS.c.shape == literal_column(f"'{MCP_RUN}'"))
    .where(_RUNS.c.updated_at > 0)  # Or SQLite would choose the index of all live runs, sleeping ones included.
    .where(or_(status_in(_RUNS, MOVING), _IS_CLIENT_GONE))
)
_ONE_IDLE = _IDLE.statement.where(_RUNS.c.id == bindparam("id"))

_DELETED = Prepared(
    select(schema.threads.c.id)
    .filter_by(tenant=bindparam("tenant"), name=bindparam("name"))
    .where(schema.threads.c.deleted_at.is_not(None))
)

_CLIENT_GONE = Problem("unclaimed", "The call was not made again in time, so it was not done.")


def earlier_threads(tx: Tx, thread: Thread) -> list[int]:
    """Return the deleted threads of this name, which the same client's key made."""
    return [row.id for row in tx.all(_DELETED, tenant=thread.tenant, name=thread.name)]


def is_forgotten(tx: Tx, thread: Thread) -> bool:
    """Return whether the client's key for which a thread is named made a run that has been erased or removed."""
    erased = tx.first(_DELETED, tenant=thread.tenant, name=pseudonym(tx, thread.tenant, "thread", thread.name))
    return erased is not None or removed.time_of(tx, key_digest(tx, thread)) is not None


def key_digest(tx: Tx, thread: Thread | ThreadRecord) -> str:
    """Return what retention keeps of the client's key for which a thread is named."""
    return f"call-{pseudonym(tx, thread.tenant, 'thread', thread.name)}"


def deserted(tx: Tx, owner: Owner) -> list[QueuedRun]:
    """Return the MCP runs whose server has died, or whose client has not come back in time."""
    idle = tx.records(QueuedRun, _IDLE, since=tx.now - limits.UNCLAIMED_SECONDS)
    return [run for run in idle if owner.outlived(run.holder, run.lease_until, tx.now)]


def tidy_if_deserted(tx: Tx, seen: QueuedRun, owner: Owner) -> None:
    """Park a dead server's run, so that its effect is looked up. If its client is gone, end it as its effect ended."""
    run, _ = runs.locked(tx, seen)
    idle = tx.record(QueuedRun, _ONE_IDLE, id=run.id, since=tx.now - limits.UNCLAIMED_SECONDS)
    if idle is None or not owner.outlived(idle.holder, idle.lease_until, tx.now):
        return
    if run.status in MOVING:
        stops.park(tx, run, Pause(complete=False), owner)
        return
    for effect in ledger.unsettled(tx, run.id):
        if effect.status == EffectStatus.PROPOSED and (approval := ledger.approval_of(tx, effect.id)):
            approvals.expire(tx, approval)
    last = next((it for it in reversed(queries.effects_of(tx, run.id)) if it.is_asked_for), None)
    if last is not None and last.status == EffectStatus.COMMITTED:
        stops.end(tx, run, RunStatus.SUCCEEDED)
    else:
        stops.end(tx, run, RunStatus.FAILED, last.problem if last and last.ending else _CLIENT_GONE)
