"""The routes for looking into a run: its steps and their state, its relatives, and the whole of a short id."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path, Query
from pydantic import BaseModel, Field

from counterfoil.core import ids, limits
from counterfoil.core.effect import Effect
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Parent, RunStatus
from counterfoil.core.steps import RunSteps, StepState
from counterfoil.core.values import moment
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.state import run_steps, step_state
from counterfoil.runtime import views
from counterfoil.server.auth.authorization import DENIALS
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.details import graph_of
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, relatives, runs
from counterfoil.store.runs.queries import EffectDetails, RunDetails
from counterfoil.store.state import checkpoints

routes, histories = router("v1", "/v1"), router("v1", "/v1")

Namespace = Annotated[str, Query(max_length=10_000, pattern=r"^[^\x00]*$")]
_ALIKE = 20
"""How many records with the same start of an id are looked at."""


class Relative(BaseModel):
    id: str
    status: RunStatus
    request: str | None
    created_at: datetime
    parent: Parent | None
    step: int | None = Field(description="Of a fork: the `number` of its parent's step, unless that has been pruned.")
    follows: str | None = Field(description="The run from whose state it set out.")
    is_current: bool = Field(description="Whether the thread's present state descends from it, or from part of it.")


class Family(BaseModel):
    runs: list[Relative] = Field(description=f"The thread's newest {limits.PAGE}, oldest first.")
    last_run: str | None = Field(description="The thread's, to be named in a fork. Null if the thread is deleted.")
    inherited: list[Effect] = Field(description="What had been sent by the checkpoint from which this run set out.")


class WholeId(BaseModel):
    kind: Literal["run", "effect"]
    id: str


@routes.get("/runs/{id}/steps", response_model=RunSteps)
async def get_run_steps(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """With those of every subgraph and `@task`, to any depth, and without their state."""
    run = await permissions.record(service, caller, "read", RunDetails, id)
    codec = loaded.codec if (loaded := await graph_of(service, run)) else CODEC
    return PlainJson(await service.read(lambda tx: run_steps.of_run(tx, runs.get(tx, run.id), codec)))


@histories.get("/runs/{id}/state", response_model=StepState)
async def get_step_state(
    service: ServiceDep, caller: CallerDep, id: Name, checkpoint: Name, ns: Namespace = "", task: Name | None = None
) -> PlainJson:
    """At a checkpoint that the run's steps name."""
    run = await permissions.record(service, caller, "read", RunDetails, id)
    loaded = await graph_of(service, run)
    return PlainJson(await off_loop(step_state.read, loaded, service.db, run.thread_id, ns, checkpoint, task))


@routes.get("/runs/{id}/family", response_model=Family)
async def get_run_family(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """The runs of its thread, with the forks and undos among them."""
    run = await permissions.record(service, caller, "read", RunDetails, id)

    def read(tx: Tx) -> dict[str, object]:
        history, thread = relatives.of_thread(tx, run.thread_id, limits.PAGE), runs.with_thread(tx, run.id)[1]
        follows, current, on_line = relatives.predecessors(history), set(), thread.last_run_id
        while on_line in follows:
            current.add(on_line)
            on_line = follows[on_line]
        listed = []
        for it in history:
            parent = relatives.parent_of(it)
            base = checkpoints.find(tx, thread.id, "", parent.checkpoint) if parent and parent.checkpoint else None
            place = {"step": base and run_steps.number_at(base), "follows": follows[it.id], "parent": parent}
            listed.append(
                Relative.model_validate(
                    vars(it) | place | {"created_at": moment(it.created_at), "is_current": it.id in current}
                )
            )
        inherited = [views.effect_of(row, service.graphs.catalog) for row in relatives.inherited_effects(tx, run)]
        return {"runs": listed, "last_run": thread.last_run_id, "inherited": inherited}

    return PlainJson(await service.read(read))


@routes.get("/ids/{start}")
async def expand_id(service: ServiceDep, caller: CallerDep, start: Annotated[str, Path(max_length=32)]) -> WholeId:
    """The run or the effect whose id begins so. Only those that the caller may open count."""
    start, tenant = ids.checked_prefix(start, "run or effect"), caller.by.tenant
    found: dict[str, WholeId] = {}
    kinds: tuple[type[RunDetails | EffectDetails], ...] = RunDetails, EffectDetails
    for kind in kinds:
        alike = await service.read(lambda tx: queries.ids_starting_with(tx, kind.noun, start, tenant, _ALIKE))  # noqa: B023
        if len(alike) == _ALIKE:
            raise InvalidInput(f"{start!r} is too short to tell ids apart. Give more of the id.", code="ambiguous_id")
        for id in alike:
            with suppress(*DENIALS):
                await permissions.readable(service, caller, kind, id)
                found[id] = WholeId.model_validate({"kind": kind.noun, "id": id})
    return found[ids.only([*found], "run or effect", start)]
