"""The routes that undo a run or an effect from outside, and that say beforehand what that would do."""

from functools import partial

from pydantic import BaseModel, ConfigDict, Field

from counterfoil.core import limits
from counterfoil.core.run import Run
from counterfoil.core.undo import UndoPlan
from counterfoil.engine.undoing import requests
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.actions import Move, shown
from counterfoil.store.runs.queries import EffectDetails, RunDetails

routes = router("v1", "/v1")

Target = type[RunDetails | EffectDetails]


class UndoTerms(BaseModel):
    reason: str | None = Field(default=None, max_length=limits.REASON_LENGTH)
    plan: Name | None = Field(default=None, description="The `id` of a plan that you saw. If it has changed, a 409.")


class Undo(UndoTerms, Move):
    pass


class Dismissal(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: str | None = Field(default=None, max_length=limits.REASON_LENGTH)


@routes.get("/runs/{id}/undo", response_model=UndoPlan)
async def plan_undo_of_run(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """What undoing the run's effects would send, and what would still stand. This changes nothing."""
    return await _plan(service, caller, RunDetails, id)


@routes.get("/effects/{id}/undo", response_model=UndoPlan)
async def plan_undo_of_effect(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """What undoing the effect would send. This changes nothing."""
    return await _plan(service, caller, EffectDetails, id)


async def _plan(service: Service, caller: Caller, kind: Target, id: str) -> PlainJson:
    await permissions.record(service, caller, "read", kind, id)
    return PlainJson(await service.loops.run(lambda: requests.plan(service.worker, id, caller.by)))


@routes.post("/runs/{id}/undo", response_model=Run)
async def undo_run(service: ServiceDep, caller: CallerDep, id: Name, body: Undo = Undo()) -> PlainJson:  # noqa: B008
    """Undo the run's effects, newest first. Returns the undo's own run."""
    return shown(caller, await undo(service, caller, RunDetails, id, body, wait=body.wait))


@routes.post("/effects/{id}/undo", response_model=Run)
async def undo_effect(service: ServiceDep, caller: CallerDep, id: Name, body: Undo = Undo()) -> PlainJson:  # noqa: B008
    """Undo one effect. Returns the undo's own run."""
    return shown(caller, await undo(service, caller, EffectDetails, id, body, wait=body.wait))


async def undo(service: Service, caller: Caller, kind: Target, id: str, body: UndoTerms, *, wait: bool = False) -> Run:
    await permissions.may_carry_on(service, caller, kind, id)
    undoing = partial(requests.undo, service.worker, id, caller.by, reason=body.reason, plan=body.plan, wait=wait)
    return await service.loops.run(undoing)  # It may call the graph's factory.


@routes.post("/effects/{id}/dismiss", status_code=204)
async def dismiss_undo(service: ServiceDep, caller: CallerDep, id: Name, body: Dismissal = Dismissal()) -> None:  # noqa: B008
    """An operator takes a stuck undo out of the inbox. The effect still stands."""
    await dismiss(service, caller, id, body)


async def dismiss(service: Service, caller: Caller, id: str, body: Dismissal) -> None:
    await requests.dismiss(service.worker, id, caller.by, reason=body.reason)
