"""The routes by which other systems speak to runs: signals and completions. Their replies have nothing to read."""

from typing import Annotated, Any, Literal

from fastapi import Header
from pydantic import BaseModel, Field, StrictInt

from counterfoil.core import limits
from counterfoil.core.effect import Applied, Declined
from counterfoil.core.principal import SERVICE
from counterfoil.engine import callbacks, signals
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.routing import CallerDep, Name, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.actions import Move, check_outcome
from counterfoil.store.db.database import off_loop

# Escapes and indentation make a body larger than the value in it, whose own limit the engine checks.
signal_routes = router("v1", "/v1", body_bytes=8 * limits.SIGNAL_BYTES)
routes = router("v1", "/v1")


class Signal(Move):
    value: Any = None


class Callback(BaseModel):
    reference: Name | StrictInt = Field(description="The service's own, or the effect's `idempotency_key`.")
    outcome: Literal["applied", "declined"]
    result: Any = Field(None, description="For `applied`: what the effect returns.")
    message: str | None = Field(
        None, max_length=limits.REASON_LENGTH, description="For `declined`: what the effect's caller is told."
    )
    effect: Name | None = Field(None, description="The effect's name or id. Needed only if references can clash.")


class Completion(Callback, Move):
    pass


@signal_routes.post("/threads/{thread:path}/signals/{name:path}", status_code=204)
async def send_signal(
    service: ServiceDep,
    caller: CallerDep,
    thread: Name,
    name: Name,
    body: Signal = Signal(),  # noqa: B008
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> None:
    """Give a value to the thread's `wait_for`, now or when it comes. One `Idempotency-Key` counts once."""
    await signal(service, caller, thread, name, body.value, idempotency_key, wait=body.wait)


async def signal(
    service: Service, caller: Caller, thread: str, name: str, value: Any, request_id: str | None, *, wait: bool = False
) -> None:
    if SERVICE not in caller.by.roles:  # A handler's filter, which is about owners, would hide every thread from one.
        await permissions.thread(service, caller, "create_run", thread, **permissions.going_on())
    checked = await off_loop(signals.Signal.checked, thread, name, value, request_id, caller.by)
    await signals.send(service.worker, checked, wait=wait)


@routes.post("/completions", status_code=204)
async def complete_effect(service: ServiceDep, caller: CallerDep, body: Completion) -> None:
    """A service or an operator says how an accepted effect ended. A repeat is harmless; a contradiction is a 409."""
    await complete(service, caller, body, wait=body.wait)


async def complete(service: Service, caller: Caller, body: Callback, *, wait: bool = False) -> None:
    check_outcome(body.outcome, body.result, body.message)
    outcome = Applied(body.result) if body.outcome == "applied" else Declined(body.message or "")
    await callbacks.complete(service.worker, body.reference, outcome, caller.by, effect=body.effect, wait=wait)
