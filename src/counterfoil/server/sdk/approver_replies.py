"""The SDK's replies to an approver who may not read the thread. `engine.approver_view` has the rule."""

from collections.abc import Collection
from typing import Any

from langgraph.checkpoint.serde.types import INTERRUPT

from counterfoil.core.principal import Principal
from counterfoil.engine import approver_view
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import ApprovalDetails, RunDetails
from counterfoil.store.runs.sdk_runs import SdkRun


async def are_due(service: Service, caller: Caller, run_id: str | None) -> bool:
    """Return whether the caller neither began this run nor may read its thread."""
    run = await service.peek(lambda tx: queries.get(tx, RunDetails, run_id)) if run_id else None
    if run is None or run.requester == caller.by.id:
        return False
    try:
        await authorization.thread(service, caller, "read", run.thread)
    except authorization.DENIALS:
        return True
    return False


def result(tx: Tx, sdk_run: SdkRun, by: Principal) -> dict[str, Any]:
    """Return what `wait` and `join` give for a closed SDK run: that it failed, or this user's approvals."""
    outcome = sdk_run.outcome or {}
    if "error" in outcome:
        return {"__error__": {"error": outcome["error"]["error"], "message": approver_view.HIDDEN_ERROR}}
    found = (
        (it, queries.in_thread(tx, ApprovalDetails, sdk_run.thread_id, it["id"]))
        for it in outcome.get("interrupts", ())
    )
    theirs = [interrupt for interrupt, approval in found if approval and approver_view.is_theirs(by, approval)]
    return {INTERRUPT: theirs} if theirs else {}


def last_parts(tx: Tx, sdk_run: SdkRun, by: Principal, modes: Collection[str]) -> list[tuple[str, Any]]:
    """Return the same result as the events of a stream."""
    shown = result(tx, sdk_run, by)
    if "__error__" in shown:
        return [("error", shown["__error__"])]
    wanted = (mode for mode in ("updates", "values") if mode in (modes or sdk_run.options["stream_mode"]))
    return [(mode, shown) for mode in wanted if shown]
