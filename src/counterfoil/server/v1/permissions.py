"""Who may see or move what under `/v1`.

The library's rules always hold. Where the project's `Auth` has a handler for threads, that must agree too,
or these routes would be a way round it. Roles come from the same `Auth`, so an operator, an auditor, and an
approver for their own approvals, need no handler's consent.
"""

from dataclasses import replace
from typing import Any

from counterfoil.core.principal import AUDITOR, OPERATOR, confining_roles, reads_whole_ledger
from counterfoil.core.run import Run
from counterfoil.engine import approver_view
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.service import Service
from counterfoil.store.runs import queries, runs, thread_search
from counterfoil.store.runs.queries import ApprovalDetails, EffectDetails, InThread, QuestionDetails, R, RunDetails
from counterfoil.store.schema import ThreadRecord


async def grant(service: Service, caller: Caller, action: str, /, **value: Any) -> Grant:
    if reads_whole_ledger(caller.by):
        return Grant(caller.by)
    return await authorization.grant(service, caller, "threads", action, {"metadata": {}, **value})


async def require(service: Service, caller: Caller, action: str, thread: ThreadRecord, /, **value: Any) -> None:
    runs.require_access(caller.by, thread)
    (await grant(service, caller, action, thread_id=authorization.as_uuid(thread.name), **value)).require(thread)


async def thread(service: Service, caller: Caller, action: str, name: str, /, **value: Any) -> ThreadRecord:
    row = await service.read(lambda tx: queries.thread(tx, name, caller.by))
    await require(service, caller, action, row, **value)
    return row


def is_theirs_to_decide(caller: Caller, row: InThread) -> bool:
    """Return whether a role of the caller's opens the record, in anyone's thread."""
    if isinstance(row, ApprovalDetails | EffectDetails) and AUDITOR in confining_roles(caller.by):
        return True
    return isinstance(row, ApprovalDetails) and approver_view.is_theirs(caller.by, row)


async def record(service: Service, caller: Caller, action: str, kind: type[R], id: str, /, **value: Any) -> R:
    row = await service.read(lambda tx: queries.find(tx, kind, id, caller.by))
    if not is_theirs_to_decide(caller, row):
        its_thread = await service.read(lambda tx: thread_search.get(tx, row.thread_id))
        await require(service, caller, action, its_thread, **value)
    return row


async def readable(service: Service, caller: Caller, kind: type[R], id: str) -> tuple[R, bool]:
    """Return a record to be shown, and whether the caller may see all of it, and not only an approver's view."""
    try:
        return await record(service, caller, "read", kind, id), True
    except authorization.DENIALS:
        row = await service.read(lambda tx: queries.find(tx, kind, id, caller.by))
        if await service.read(lambda tx: approver_view.opens(tx, row, caller.by)):
            return row, False
        raise


def going_on() -> dict[str, Any]:
    """Return what a handler for `create_run` is told of a call that carries a run on."""
    kwargs: dict[str, Any] = {"input": None, "command": None, "config": {}, "context": None}
    return {"assistant_id": None, "run_id": None, "multitask_strategy": "reject", "kwargs": kwargs}


async def may_carry_on(
    service: Service,
    caller: Caller,
    kind: type[RunDetails | ApprovalDetails | QuestionDetails | EffectDetails],
    id: str,
) -> None:
    """Refuse a caller who may not set the record's run going, and have that run's graph at hand."""
    row = await record(service, caller, "create_run", kind, id, **going_on())
    await service.make_graph_of(row.id if isinstance(row, RunDetails) else row.run_id)


def as_shown(caller: Caller, run: Run) -> Run:
    """Return the run without its traceback, unless for an operator. A traceback shows the server's paths and code."""
    if run.error is None or OPERATOR in caller.by.roles:
        return run
    return replace(run, error=replace(run.error, traceback=None))
