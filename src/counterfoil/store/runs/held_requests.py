"""Requests that wait for their thread or their time. Each is a held SDK run.

One for a new run becomes that run when it is due. A resume names the run that it is for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import ormsgpack
from sqlalchemy import bindparam, exists, func, select

from counterfoil.core.principal import restored, stored_roles
from counterfoil.core.run import LIVE, MOVING, Pinned, RunStatus
from counterfoil.core.sdk_run import NewSdkRun, SdkRunStatus
from counterfoil.store import schema
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import runs, sdk_runs
from counterfoil.store.runs.runs import Request
from counterfoil.store.schema import RunRecord, SdkRunRecord, filled, status_in

_SDK_RUNS, _RUNS, _THREADS = schema.legs, schema.runs, schema.threads
_IS_HELD = status_in(_SDK_RUNS, [SdkRunStatus.HELD])
_IS_DUE = _IS_HELD & (_SDK_RUNS.c.due_at <= bindparam("now"))
_HELD = Prepared(
    select(*_SDK_RUNS.c["id", "due_at", "opener", "run_id"])
    .where(_SDK_RUNS.c.thread_id == bindparam("id"), _IS_HELD)
    .order_by(_SDK_RUNS.c.number)
)
_IS_TAKEN = exists().where(_RUNS.c.thread_id == _SDK_RUNS.c.thread_id, status_in(_RUNS, LIVE))
_READY = Prepared(select(_SDK_RUNS.c.thread_id).where(_IS_DUE, _SDK_RUNS.c.run_id.is_(None), ~_IS_TAKEN))
_DUE_RESUMES = Prepared(
    select(_SDK_RUNS.c.id).where(_IS_DUE, _SDK_RUNS.c.run_id.is_not(None)).order_by(_SDK_RUNS.c.due_at)
)
_STILL_HELD = Prepared(select(_SDK_RUNS).where(_SDK_RUNS.c.id == bindparam("id"), _IS_HELD))
# By the thread's name, so that it can be sent with the lock.
_BUSY = Prepared(
    select(_THREADS.c.id).where(
        _THREADS.c.tenant == bindparam("tenant"),
        _THREADS.c.name == bindparam("name"),
        _THREADS.c.deleted_at.is_(None),
        exists().where(_RUNS.c.thread_id == _THREADS.c.id, status_in(_RUNS, LIVE))
        | exists().where(_SDK_RUNS.c.thread_id == _THREADS.c.id, _IS_HELD),
    )
)
_WAITING = Prepared(
    select(
        select(func.count()).where(_SDK_RUNS.c.tenant == bindparam("tenant"), _IS_HELD).scalar_subquery()
        + select(func.count())
        .where(status_in(_RUNS, MOVING), _RUNS.c.status == RunStatus.QUEUED)
        .where(_RUNS.c.tenant.concat("") == bindparam("tenant"))  # Or SQLite would walk all of the tenant's runs.
        .scalar_subquery()
    )
)


@dataclass(frozen=True)
class HeldRequest:
    id: str
    due_at: float
    opener: str
    run_id: str | None


def hold(tx: Tx, thread: Thread, request: Request, new_sdk_run: NewSdkRun, seconds: float) -> None:
    by = request.by
    packed = {field.name: getattr(request, field.name) for field in fields(request)}
    packed["by"] = [by.id, by.tenant, stored_roles(by)]
    packed["policy"] = list(request.policy)
    _add(tx, thread, new_sdk_run, seconds, request=ormsgpack.packb(packed))


def hold_resume(tx: Tx, run: RunRecord, packed: bytes, new_sdk_run: NewSdkRun, seconds: float) -> None:
    _add(tx, tx.lock(run.thread_id), new_sdk_run, seconds, request=packed, run_id=run.id)


def _add(tx: Tx, thread: Thread, new_sdk_run: NewSdkRun, seconds: float, **values: Any) -> None:
    tx.emit(thread.id, None, "request.held", by=new_sdk_run.by, leg=new_sdk_run.id)
    row = sdk_runs.row_for(tx, thread, new_sdk_run, status=SdkRunStatus.HELD, due_at=tx.now + seconds, **values)
    tx.append(_SDK_RUNS, [row])


def due_resumes(tx: Tx) -> list[str]:
    return [row.id for row in tx.all(_DUE_RESUMES, now=tx.now)]


def locked(tx: Tx, sdk_run_id: str) -> SdkRunRecord | None:
    """Lock a request's thread, and return the request if it is still held."""
    if (seen := sdk_runs.find(tx, sdk_run_id)) is None:
        return None
    tx.lock(seen.thread_id)
    return tx.record(SdkRunRecord, _STILL_HELD, id=sdk_run_id)


def held(tx: Tx, thread_id: int) -> Sequence[HeldRequest]:
    """Return a thread's held requests, oldest first."""
    return tx.records(HeldRequest, _HELD, id=thread_id)


def expect_held(tx: Tx, thread_id: int) -> None:
    tx.expect(_HELD, id=thread_id)


def is_idle(tx: Tx, thread: Thread) -> bool:
    """Return whether a locked thread, which is not deleted, has neither a live run nor a held request."""
    return not thread.event_seq or tx.first(_BUSY, tenant=thread.tenant, name=thread.name) is None


def expect_request(tx: Tx, tenant: str, thread: str | None) -> None:
    """Say that a new request is about to ask for `size` and, if it names a thread, `is_idle`."""
    tx.expect(_WAITING, tenant=tenant)
    if thread is not None:
        tx.expect(_BUSY, tenant=tenant, name=thread)


def drop(tx: Tx, sdk_run_id: str, why: str) -> None:
    """Cancel a request if it is still held. The caller must have locked its thread."""
    if (sdk_run := sdk_runs.find(tx, sdk_run_id)) is not None and sdk_run.status == SdkRunStatus.HELD:
        tx.emit(sdk_run.thread_id, None, "request.dropped", leg=sdk_run.id, why=why)
        sdk_runs.close(tx, sdk_run, SdkRunStatus.INTERRUPTED, {"cancel_reason": why})


def drop_all(tx: Tx, thread_id: int, why: str) -> None:
    for request in held(tx, thread_id):
        drop(tx, request.id, why)


def ready_threads(tx: Tx) -> list[int]:
    # With DISTINCT, SQLite would walk every SDK run in the order of its thread.
    return list(dict.fromkeys(row.thread_id for row in tx.all(_READY, now=tx.now)))


def promote(tx: Tx, thread_id: int) -> None:
    """Accept the thread's oldest request that is due, if the thread is free."""
    thread = tx.lock(thread_id)
    first = next((it for it in held(tx, thread_id) if it.due_at <= tx.now and it.run_id is None), None)
    if first is not None and runs.live_run(tx, thread) is None:
        sdk_run = tx.get(_SDK_RUNS, first.id)
        packed = ormsgpack.unpackb(filled(sdk_run.request))
        request = Request(**{**packed, "by": restored(*packed["by"]), "policy": Pinned(*packed["policy"])})
        run = runs.accept(tx, thread, request, sdk_run.id)
        sdk_runs.begin(tx, thread, run.id, NewSdkRun(sdk_run.opener, sdk_run.options, sdk_run.id))
        if sdk_run.forgot_until is not None:
            tx.change(_RUNS, run.id, forgot_from=sdk_run.forgot_from, forgot_until=sdk_run.forgot_until)


def size(tx: Tx, tenant: str) -> int:
    """Return how many of the tenant's requests are held, or queued for a worker."""
    return int(tx.all(_WAITING, tenant=tenant)[0][0])
