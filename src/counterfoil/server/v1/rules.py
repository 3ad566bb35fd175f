"""Who may see or move what under `/v1`.

The library's rules always hold. Where the project's `Auth` has a handler for threads, that must agree too,
or these routes would be a way round it. Roles come from the same `Auth`, so an operator, and an approver for
their own approvals, need no handler's consent.
"""

from dataclasses import replace
from typing import Any

from counterfoil.core.principal import OPERATOR
from counterfoil.core.run import Run
from counterfoil.server import access
from counterfoil.server.access import Grant
from counterfoil.server.identity import Caller
from counterfoil.server.service import Service
from counterfoil.store import directory, records, runs
from counterfoil.store.transaction import Row


async def grant(service: Service, caller: Caller, action: str, /, **value: Any) -> Grant:
    if OPERATOR in caller.by.roles:
        return Grant(caller.by)
    return await access.grant(service, caller, "threads", action, {"metadata": {}, **value})


async def require(service: Service, caller: Caller, action: str, thread: Row, /, **value: Any) -> None:
    runs.require_access(caller.by, thread)
    (await grant(service, caller, action, thread_id=access.as_uuid(thread.name), **value)).require(thread)


async def thread(service: Service, caller: Caller, action: str, name: str, /, **value: Any) -> Row:
    row = await service.read(lambda tx: records.thread(tx, name, caller.by))
    await require(service, caller, action, row, **value)
    return row


def is_theirs_to_decide(caller: Caller, kind: records.Kind, row: Row) -> bool:
    return kind == "approval" and row.role is not None and row.role in caller.by.roles


async def record(service: Service, caller: Caller, action: str, kind: records.Kind, id: str, /, **value: Any) -> Row:
    row = await service.read(lambda tx: records.find(tx, kind, id, caller.by))
    if not is_theirs_to_decide(caller, kind, row):
        await require(service, caller, action, await service.read(lambda tx: directory.get(tx, row.thread_id)), **value)
    return row


def as_shown(caller: Caller, run: Run) -> Run:
    """A traceback has the server's paths and lines of its code."""
    if run.error is None or OPERATOR in caller.by.roles:
        return run
    return replace(run, error=replace(run.error, traceback=None))
