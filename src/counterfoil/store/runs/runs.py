"""Accepting, leasing and waking runs. `stops` has the ways in which a leg ends."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, func, select

from counterfoil.core.effect import FATAL
from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import Conflict, Forbidden, LeaseLost, NotFound
from counterfoil.core.principal import OPERATOR, Principal, may_act_for, restored, stored_roles
from counterfoil.core.run import LIVE, MCP_RUN, MOVING, NO_POLICY, Pinned, RunStatus
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import policies, removed, sdk_runs
from counterfoil.store.schema import (
    CheckpointRecord,
    Descent,
    RunRecord,
    ThreadRecord,
    calls,
    effects,
    runs,
    status_in,
    threads,
)
from counterfoil.store.state import checkpoints
from counterfoil.store.undoing import reliance

EVER = 0
"""The value of `redo_from` which means that any earlier step may run again."""


@dataclass(frozen=True)
class Owner:
    """A process that can hold leases."""

    id: str
    lease: float
    has_died: Callable[[str], bool] = lambda _: False

    def outlived(self, holder: str | None, until: float | None, now: float) -> bool:
        """Return whether a holder's lease is over, by the clock or because its process is known to be gone."""
        return holder is None or until is None or until <= now or self.has_died(holder)


@dataclass(frozen=True)
class Request:
    by: Principal
    thread: str | None
    graph: str
    version: str | None
    shape: str
    input: bytes | None
    settings: bytes
    policy: Pinned = NO_POLICY
    request_id: str | None = None
    digest: str | None = None
    continues: bool = False
    """Whether the run takes over the open tasks of the thread's last run."""
    base_id: str | None = None
    """The checkpoint from which the run branches."""
    jumps: bool = False
    """Whether the run goes to a node of the caller's choosing, which may have done its work at any earlier time."""
    traceparent: str | None = None
    text: str | None = None
    """What lists show of the input."""


@dataclass(frozen=True)
class QueuedRun:
    """What a queue needs to know of a run and its lease. It leaves out the input, which can be large."""

    id: str
    thread_id: int
    tenant: str
    status: RunStatus
    graph: str
    shape: str
    recoveries: int
    updated_at: float
    holder: str | None
    lease_until: float | None


def new_id() -> str:
    return uuid.uuid4().hex


def requester(run: RunRecord) -> Principal:
    return restored(run.requester, run.tenant, run.roles)


_THREAD = Prepared(
    select(threads).where(
        threads.c.tenant == bindparam("tenant"), threads.c.name == bindparam("name"), threads.c.deleted_at.is_(None)
    )
)
_REQUEST = Prepared(
    select(runs).where(
        runs.c.tenant == bindparam("tenant"),
        runs.c.request_id.in_([bindparam("id"), bindparam("erased")]),
        runs.c.request_digest.is_not(None),
    )
)
QUEUED_RUNS = select(
    *runs.c["id", "thread_id", "tenant", "status", "graph", "shape", "recoveries", "updated_at"],
    *threads.c["holder", "lease_until"],
).join_from(runs, threads)
_MOVING = Prepared(QUEUED_RUNS.where(status_in(runs, MOVING)).order_by(runs.c.updated_at))
_LIVE = Prepared(select(runs).where(runs.c.thread_id == bindparam("id"), status_in(runs, LIVE)))
_AUTHOR_STATUS = Prepared(select(runs.c.status).where(runs.c.id == checkpoints.HEAD_RUN_ID))
_REDONE_SINCE = select(func.min(runs.c.redo_from)).where(
    runs.c.thread_id.in_(bindparam("family", expanding=True)), runs.c.redo_until > bindparam("seq")
)


def find_thread(tx: Tx, tenant: str, name: str, *, lock: bool = False) -> ThreadRecord | None:
    return tx.lock_by_name(tenant, name) if lock else tx.record(ThreadRecord, _THREAD, tenant=tenant, name=name)


def require_access(by: Principal, thread: ThreadRecord | Thread) -> None:
    if not may_act_for(by, thread.starter):
        raise Forbidden(
            f"Thread {thread.name!r} belongs to another user. Ask its starter, or someone with the role {OPERATOR!r}."
        )


def erased_request(tx: Tx, tenant: str, request_id: str) -> str:
    """Return what an erased run has in place of its `request_id`."""
    return f"{ERASED}-{tx.encryption.digest(f'request {tenant!r} {request_id}')[:32]}"


def with_request_id(tx: Tx, tenant: str, id: str) -> RunRecord | None:
    return tx.record(RunRecord, _REQUEST, tenant=tenant, id=id, erased=erased_request(tx, tenant, id))


def was_removed(tx: Tx, tenant: str, request_id: str) -> bool:
    """Return whether retention has removed what this request made. Look for that first, or it may go in between."""
    return removed.time_of(tx, erased_request(tx, tenant, request_id)) is not None


def find_request(tx: Tx, request: Request) -> RunRecord | None:
    """Return the run that this request already made, if any."""
    if request.request_id is None:
        return None
    tenant, id = request.by.tenant, request.request_id
    run = with_request_id(tx, tenant, id)
    if was_removed(tx, tenant, id) if run is None else run.request_digest == ERASED:
        since = "erased" if run else "removed by retention"
        raise Conflict(
            f"request_id {id!r} already made a run, which has since been {since}. For a new run, use a new request_id.",
            code=ERASED,
        )
    if run is not None and run.request_digest != request.digest:
        raise Conflict(
            f"request_id {request.request_id!r} was already used for a different request. Send the same "
            "input as the same user to get that run, or use a new request_id.",
            code="request_mismatch",
        )
    return run


def open_thread(tx: Tx, by: Principal, name: str | None) -> Thread:
    """Lock the caller's thread, creating it if need be."""
    if name is not None and (found := find_thread(tx, by.tenant, name, lock=True)):
        require_access(by, found)
        return tx.lock(found.id)
    return new_thread(tx, by, name or str(uuid.uuid4()))


def new_thread(tx: Tx, by: Principal, name: str, **values: Any) -> Thread:
    empty = {"epoch": 0, "event_seq": 0, "checkpoint_seq": 0, "part_seq": 0, "is_temporary": False}
    times = {"created_at": tx.now, "updated_at": tx.now, "oldest_at": tx.now}
    return tx.create_thread(tenant=by.tenant, name=name, starter=by.id, **{**empty, **times, **values})


def lock_thread(tx: Tx, thread_id: int) -> Thread:
    """Lock a thread that was found earlier, and raise `NotFound` if it has been deleted since."""
    thread = tx.lock(thread_id)
    if thread.deleted_at is not None:
        raise NotFound(f"Thread {thread.name!r} has been deleted.")
    return thread


def live_run(tx: Tx, thread: Thread | ThreadRecord) -> RunRecord | None:
    """Return the thread's live run. That is its last one, or else an undo's, which even a deleted thread can have."""
    return tx.record(RunRecord, _LIVE, id=thread.id) if thread.last_run_id or thread.deleted_at else None


def require_not_undoing(live: RunRecord | None, thread: Thread) -> None:
    """Refuse what would replace an undo's run, which would then be left half done."""
    if live is not None and live.undoing is not None:
        raise Conflict(
            f"Thread {thread.name!r} is busy: run {live.id} is undoing effects, and is {live.status}. Let it finish, "
            "or cancel it.",
            code="thread_busy",
        )


def _inheritance(tx: Tx, thread: Thread, request: Request) -> dict[str, Any]:
    """Return the columns that a new run inherits with an earlier run's tasks: what is known of their effects."""
    base = None
    if request.base_id or (request.continues and thread.redo_from is not None):
        base = checkpoints.find(tx, thread.id, "", request.base_id)
    parent_id = base.run_id if base else thread.last_run_id if request.continues else None
    parent = get(tx, parent_id) if parent_id else None
    inherited: dict[str, Any] = {}
    if parent is not None and (base is not None or parent.status != RunStatus.SUCCEEDED):
        names = ("redo_from", "redo_until", "forgot_from", "forgot_until", "begun_elsewhere", "has_undone")
        inherited = {name: getattr(parent, name) for name in names}
        if request.continues:  # New input has a new budget, also at an earlier checkpoint, as for an edited message.
            inherited |= {"lineage": parent.lineage, "carried": budgets.carried(tx, thread, parent.lineage)}
            parted = checkpoints.parting_seq(tx, base) if base else thread.checkpoint_seq + 1
            inherited["forked_from"] = {**(parent.forked_from or {}), parent.id: parted}
            inherited |= {
                "parent": Descent(run=parent.id, checkpoint=base.id if base else None),
                "request": parent.request,
            }
        if request.continues and request.request_id is None:
            inherited["request_id"] = parent.request_id
    if not request.continues and (departure := _departure(tx, thread, base)):
        inherited["parent"] = departure
    redone = [thread.redo_from, base.seq if base else None, EVER if request.jumps else None]
    if (request.continues or base) and (start := base or checkpoints.find(tx, thread.id, "")):
        # An edit or a goto leaves its mark on the first run after it, and the state can be run from again.
        redone.append(tx.all(_REDONE_SINCE, family=thread.family, seq=start.seq)[0][0])
    if any(seq is not None for seq in redone):
        inherited |= redo(thread, *redone, inherited.get("redo_from"))
    return inherited


def _departure(tx: Tx, thread: Thread, base: CheckpointRecord | None) -> Descent | None:
    """Return where new input leaves the thread's line: at an earlier checkpoint, or at an edit of an earlier run's."""
    if base is None and (thread.redo_from is None or thread.last_run_id is None):
        return None
    head = checkpoints.find(tx, thread.id, "")
    if head is None or (start := base or head).run_id is None:
        return None
    is_edit = thread.redo_from is not None and thread.last_run_id not in (None, start.run_id)
    return Descent(run=start.run_id, checkpoint=start.id) if start.id != head.id or is_edit else None


def redo(thread: Thread, *since: int | None) -> dict[str, int]:
    """Return the columns of a run that may repeat all that the thread has done since these checkpoints."""
    return {"redo_from": min(seq for seq in since if seq is not None), "redo_until": thread.checkpoint_seq + 1}


def note_redo(tx: Tx, run: RunRecord, since: int) -> None:
    tx.change(runs, run.id, **redo(tx.lock(run.thread_id), since, get(tx, run.id).redo_from))


def accept(tx: Tx, thread: Thread, request: Request, sdk_run_id: str | None = None) -> RunRecord:
    """Queue a run on a thread that has no live one. The caller then opens its SDK run, if it is to have one."""
    run_id, by = new_id(), request.by
    inherited = {"lineage": run_id, "request_id": request.request_id, "request": request.text}
    inherited |= _inheritance(tx, thread, request)
    run = tx.insert(
        runs,
        id=run_id,
        thread_id=thread.id,
        tenant=by.tenant,
        status=RunStatus.QUEUED,
        requester=by.id,
        roles=stored_roles(by),
        graph=request.graph,
        version=request.version,
        shape=request.shape,
        policy_hash=request.policy.hash,
        policy_mode=request.policy.mode,
        undo_on=policies.undo_on(request.policy),
        request_digest=request.digest,
        input=request.input,
        base_id=request.base_id,
        settings=request.settings,
        leg_id=sdk_run_id,
        traceparent=request.traceparent,
        recoveries=0,
        created_at=tx.now,
        updated_at=tx.now,
        **inherited,
    )
    policies.keep(tx, by.tenant, request.policy)
    thread.last_run_id, thread.graph, thread.redo_from, thread.updated_at = run_id, request.graph, None, tx.now
    tx.emit(thread.id, run_id, "run.accepted", by=by.id, graph=request.graph, request_id=run.request_id)
    return run


def is_claimable(run: RunRecord, thread: ThreadRecord | Thread, owner: Owner, now: float) -> bool:
    return run.status in MOVING and owner.outlived(thread.holder, thread.lease_until, now)


def recoveries_after_claim(run: RunRecord, thread: Thread) -> int:
    """Return how many takeovers in a row, this claim included, found the run no further on."""
    if run.status != RunStatus.RUNNING:
        return 0
    return run.recoveries + 1 if run.claimed_at_seq == thread.checkpoint_seq else 1


def claim(tx: Tx, run: RunRecord, owner: Owner, **changes: Any) -> RunRecord:
    """Take the lease on a claimable run. The new epoch shuts out whoever held it."""
    thread = tx.lock(run.thread_id)
    thread.epoch += 1
    thread.holder, thread.lease_until = owner.id, tx.now + owner.lease
    tx.emit(thread.id, run.id, "run.recovered" if run.status == RunStatus.RUNNING else "run.started")
    return tx.update(
        runs,
        run.id,
        status=RunStatus.RUNNING,
        recoveries=recoveries_after_claim(run, thread),
        claimed_at_seq=thread.checkpoint_seq,
        ticket=None,
        updated_at=tx.now,
        **changes,
    )


def fence(tx: Tx, thread_id: int, epoch: int, lease: float) -> Thread:
    """Check that the caller still holds the thread, and renew its lease."""
    thread = tx.lock(thread_id)
    if thread.epoch != epoch:
        raise LeaseLost
    thread.lease_until = tx.now + lease
    return thread


def release(thread: Thread) -> None:
    thread.epoch += 1
    thread.holder = thread.lease_until = None


def note_progress(tx: Tx, run_id: str) -> None:
    tx.change(runs, run_id, claimed_at_seq=None)


def note_input_stored(tx: Tx, run_id: str) -> None:
    tx.change(runs, run_id, input=None, base_id=None)


def amend(tx: Tx, run_id: str, **columns: bytes) -> None:
    """Give a run that is about to be woken other `settings`, or a command as its `input`."""
    tx.change(runs, run_id, **columns)


def wake_if_waiting(tx: Tx, thread_id: int, run_id: str) -> None:
    """Queue a waiting run. A running one needs nothing: it looks again before it parks."""
    if tx.lock(thread_id).holder is None and (run := tx.get(runs, run_id)).status == RunStatus.WAITING:
        if run.shape == MCP_RUN:  # No worker can carry it on. It waits for its client to call again.
            return
        tx.update(runs, run_id, status=RunStatus.QUEUED, leg_id=sdk_runs.carry_on(tx, run), updated_at=tx.now)
        tx.emit(thread_id, run_id, "run.queued")


def retry_if_failed(tx: Tx, run: RunRecord, by: Principal, attempt: int | None = None) -> None:
    run, thread = locked(tx, run)
    if run.status != RunStatus.FAILED:
        raise Conflict(f"Run {run.id} is {run.status}. Only a failed run can be retried.", code="not_failed")
    attempts = 1 + (run.retries or 0)
    if attempt not in (None, attempts):
        raise Conflict(
            f"Run {run.id} has failed at attempt {attempts}, and this retry is of attempt {attempt}. Read its error "
            "before you retry it again.",
            code="stale_attempt",
        )
    if run.undoing is not None:
        raise Conflict(f"Run {run.id} was an undo, which is not retried. Ask for the undo again.", code="undo_run")
    require_not_undoing(live_run(tx, thread), thread)
    reliance.require_none_undone(tx, run, thread)
    if thread.last_run_id != run.id or thread.redo_from is not None:
        raise Conflict(
            f"Thread {thread.name!r} has moved on since run {run.id} failed. Start a new run, or fork.",
            code="thread_moved",
        )
    # With its binding gone, a call whose effect failed is a new call.
    fatal = select(effects.c.id).where(effects.c.run_id == run.id, effects.c.ending.in_(FATAL))
    tx.execute(calls.delete().where(calls.c.effect_id.in_(fatal)))
    leg_id = sdk_runs.carry_on(tx, run)
    tx.update(runs, run.id, status=RunStatus.QUEUED, error=None, retries=attempts, leg_id=leg_id, updated_at=tx.now)
    tx.emit(thread.id, run.id, "run.retried", by=by.id)


def follows_unfinished_work(tx: Tx, thread: Thread) -> bool:
    """Return whether the thread's state was left by a run that did not get to its end."""
    author = tx.first(_AUTHOR_STATUS, thread_id=thread.id, ns="") if thread.checkpoint_seq else None
    return author is not None and author.status != RunStatus.SUCCEEDED


def get(tx: Tx, run_id: str) -> RunRecord:
    return tx.get(runs, run_id)


def with_thread(tx: Tx, run_id: str) -> tuple[RunRecord, ThreadRecord]:
    run = tx.get(runs, run_id)
    return run, tx.get(threads, run.thread_id)


def locked(tx: Tx, run: RunRecord | QueuedRun) -> tuple[RunRecord, Thread]:
    """Lock a run's thread, and return the run as it then stands, with the thread."""
    thread = tx.lock(run.thread_id)
    return tx.get(runs, run.id), thread


def claimable(tx: Tx, owner: Owner) -> list[QueuedRun]:
    """Return the queued runs and those of dead owners, across all tenants, oldest first."""
    return [row for row in tx.records(QueuedRun, _MOVING) if owner.outlived(row.holder, row.lease_until, tx.now)]
