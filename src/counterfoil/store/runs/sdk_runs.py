"""Opening, finding and closing SDK runs. `held_requests` has those that have not begun."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, case, null, select

from counterfoil.core.errors import Problem
from counterfoil.core.run import RunStatus
from counterfoil.core.sdk_run import NewSdkRun, SdkRunStatus
from counterfoil.core.stream import BEGAN, ENDED, FAILED, Part
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import shared_interrupts
from counterfoil.store.schema import RunRecord, SdkRunRecord, legs, runs, status_in, threads
from counterfoil.store.state import checkpoints
from counterfoil.store.streams import outbox, stream_parts

# The status as the SDK names it. An open SDK run takes it from its run, which stays running during a recovery.
_PHASE: ColumnElement[str] = case(
    (legs.c.status == SdkRunStatus.HELD, "pending"),
    (legs.c.status != SdkRunStatus.OPEN, legs.c.status),
    (runs.c.status == RunStatus.QUEUED, "pending"),
    else_="running",
)
_SHOWN: Select[Any] = (
    select(*(column for column in legs.c if column is not legs.c.request), null().label("request"))
    .add_columns(_PHASE.label("phase"), threads.c.name.label("thread"), threads.c.part_seq.label("last_part"))
    .join_from(legs, threads)
    .outerjoin(runs, runs.c.id == legs.c.run_id)
)
_BY_ID = Prepared(_SHOWN.where(legs.c.id == bindparam("id")))
_LINGERED = Prepared(_SHOWN.where(legs.c.due_at <= bindparam("now"), legs.c.status == SdkRunStatus.OPEN))
_PAGE = 20
_LATEST = Prepared(
    _SHOWN.where(legs.c.thread_id == bindparam("id"), legs.c.number < bindparam("before"))
    .order_by(legs.c.number.desc())
    .limit(_PAGE)
)
_EXCEPTION = re.compile(r"(\w+)(?:: (.*))?", re.DOTALL)


@dataclass(frozen=True)
class SdkRun(SdkRunRecord):
    """An SDK run with its phase and its thread's name. It leaves out `request`, which can be large."""

    phase: str
    thread: str
    last_part: int


def request_id(sdk_run_id: str) -> str:
    """Return the `request_id` of the run that an SDK run with a chosen id begins."""
    return f"sdk-{sdk_run_id}"


def find(tx: Tx, sdk_run_id: str | None) -> SdkRun | None:
    found = tx.record(SdkRun, _BY_ID, id=sdk_run_id) if sdk_run_id else None
    if found is not None and "shared" in (found.outcome or ()):
        return replace(found, outcome={"interrupts": shared_interrupts.whole(tx, found)})
    return found


def expect(tx: Tx, sdk_run_id: str) -> None:
    tx.expect(_BY_ID, id=sdk_run_id)


def open_of(tx: Tx, run: RunRecord) -> SdkRun | None:
    sdk_run = find(tx, run.leg_id)
    return sdk_run if sdk_run is not None and sdk_run.status == SdkRunStatus.OPEN else None


def of_thread(tx: Tx, thread_id: int, phase: str | None, offset: int, limit: int) -> Sequence[SdkRun]:
    query = _SHOWN.where(legs.c.thread_id == thread_id, ~legs.c.is_hidden)
    query = query if phase is None else query.where(_PHASE.in_([phase]))
    return tx.records(SdkRun, query.order_by(legs.c.number.desc()).offset(offset).limit(limit))


def made_since(tx: Tx, thread_id: int, since: float) -> list[SdkRun]:
    """Return a thread's SDK runs that were made since this time, deleted ones included, oldest first."""
    found: list[SdkRun] = []
    while True:
        page = tx.records(SdkRun, _LATEST, id=thread_id, before=found[-1].number if found else 2**31 - 1)
        found += (recent := [it for it in page if it.created_at >= since])
        if len(recent) < _PAGE:
            return found[::-1]


def unfinished(tx: Tx, tenant: str, phases: Sequence[str]) -> Sequence[SdkRun]:
    """Return a tenant's unfinished SDK runs, held ones first, so that cancelling the others does not start them."""
    query = _SHOWN.where(legs.c.tenant == tenant, _PHASE.in_(phases))
    return [
        sdk_run for status in ("held", "open") for sdk_run in tx.records(SdkRun, query.where(status_in(legs, [status])))
    ]


def row_for(tx: Tx, thread: Thread, new_sdk_run: NewSdkRun, **values: Any) -> dict[str, Any]:
    return {
        **dict.fromkeys(legs.c.keys()),
        "id": new_sdk_run.id,
        "thread_id": thread.id,
        "number": thread.event_seq,
        "tenant": thread.tenant,
        "opener": new_sdk_run.by,
        "options": new_sdk_run.options,
        "is_hidden": False,
        "created_at": tx.now,
        "updated_at": tx.now,
        **values,
    }


def begin(tx: Tx, thread: Thread, run_id: str, new_sdk_run: NewSdkRun) -> None:
    """Open an SDK run, which may have been held until now. The caller sets the run's `leg_id`."""
    tx.upsert(legs, [_begin_stream(tx, thread, run_id, new_sdk_run)], keep=("number", "created_at"))


def begin_first(tx: Tx, thread: Thread, run_id: str, new_sdk_run: NewSdkRun) -> SdkRun:
    """Open the SDK run of a run that was queued as its request came, and return it as `find` would."""
    record = tx.insert(legs, **_begin_stream(tx, thread, run_id, new_sdk_run))
    return SdkRun(**vars(record), phase="pending", thread=thread.name, last_part=thread.part_seq)


def _begin_stream(tx: Tx, thread: Thread, run_id: str, new_sdk_run: NewSdkRun) -> dict[str, Any]:
    """Write an SDK run's first part, and return its row."""
    counters = {"checkpoint_seq": thread.checkpoint_seq, "part_seq": thread.part_seq}
    stream_parts.add(tx, thread, [Part(new_sdk_run.id, BEGAN)])
    return row_for(tx, thread, new_sdk_run, status=SdkRunStatus.OPEN, run_id=run_id, **counters)


def begin_next(tx: Tx, run: RunRecord, new_sdk_run: NewSdkRun) -> str:
    """Open an SDK run for a run that is about to be woken, unless its last is still open. Return the id."""
    if (sdk_run := open_of(tx, run)) is not None:
        return sdk_run.id
    begin(tx, tx.lock(run.thread_id), run.id, new_sdk_run)
    tx.change(runs, run.id, leg_id=new_sdk_run.id)
    return new_sdk_run.id


def carry_on(tx: Tx, run: RunRecord) -> str | None:
    """Return the id of the SDK run in which a woken run goes on, opening a new one if the last has closed."""
    if (last := find(tx, run.leg_id)) is None:
        return None
    if last.status == SdkRunStatus.OPEN:
        tx.change(legs, last.id, due_at=None)
        return last.id
    new_sdk_run = NewSdkRun(run.requester, last.options)
    begin(tx, tx.lock(run.thread_id), run.id, new_sdk_run)
    return new_sdk_run.id


def linger(tx: Tx, sdk_run: SdkRun, seconds: float | None) -> None:
    """Keep an SDK run open though its run is waiting: for `seconds`, or else until that is woken."""
    tx.change(legs, sdk_run.id, due_at=None if seconds is None else tx.now + seconds)


def done_lingering(tx: Tx) -> Sequence[SdkRun]:
    return tx.records(SdkRun, _LINGERED, now=tx.now)


def end_subject(sdk_run_id: str) -> str:
    """Return the subject that is notified when an SDK run closes.

    It is short, to fit in a notification. Two SDK runs may share a subject, which costs a needless read.
    """
    return f"end:{sdk_run_id[-12:]}"


def close(tx: Tx, sdk_run: SdkRun, status: SdkRunStatus, outcome: dict[str, Any], last: Sequence[Part] = ()) -> None:
    thread = tx.lock(sdk_run.thread_id)
    head = checkpoints.head_id(tx, thread.id) if sdk_run.status == SdkRunStatus.OPEN else None
    _close_at(tx, sdk_run, head, status, outcome, last)


def _close_at(
    tx: Tx, sdk_run: SdkRun, head: str | None, status: SdkRunStatus, outcome: dict[str, Any], last: Sequence[Part] = ()
) -> None:
    thread = tx.lock(sdk_run.thread_id)
    values: dict[str, Any] = {"status": status, "outcome": outcome, "request": None, "due_at": None}
    if sdk_run.status == SdkRunStatus.OPEN:
        error = [Part(sdk_run.id, FAILED, json.dumps(outcome["error"]).encode())] if "error" in outcome else []
        stream_parts.add(tx, thread, [*last, *error, Part(sdk_run.id, ENDED)])
        values |= {"parts_until": tx.now + stream_parts.KEEP_SECONDS, "checkpoint_id": head}
        shared_interrupts.take_from_last(tx, sdk_run, head, outcome.get("interrupts", []))
    tx.change(legs, sdk_run.id, updated_at=tx.now, **values)
    tx.notifications.add(end_subject(sdk_run.id))
    if sdk_run.options["webhook"]:
        outbox.add(tx, thread.id, sdk_run.options["webhook"], outbox.SDK_RUN_CLOSED, {"leg": sdk_run.id})


def close_with(tx: Tx, sdk_run: SdkRun, run: RunRecord, error: Problem | None, why: str | None) -> None:
    """Close the open SDK run of a run that has just ended, with that run's outcome."""
    close_as = partial(_close_at, tx, sdk_run, run.checkpoint_id)
    if run.status == RunStatus.CANCELLED:
        close_as(SdkRunStatus.INTERRUPTED, {"cancel_reason": why or "cancelled"})
    elif error is None:
        close_as(SdkRunStatus.SUCCESS, {})
    else:
        raised = _EXCEPTION.fullmatch(error.message) if error.code in ("graph_error", "recursion_limit") else None
        name, message = raised.groups("") if raised else (error.code, error.message)
        close_as(SdkRunStatus.ERROR, {"error": {"error": name, "message": message}})


def hide(tx: Tx, sdk_run_id: str) -> None:
    tx.change(legs, sdk_run_id, is_hidden=True)
