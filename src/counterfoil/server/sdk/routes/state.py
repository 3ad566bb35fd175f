"""A thread's state and history."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Query
from langgraph.types import StateSnapshot
from pydantic import BeforeValidator

from counterfoil.graph.loading.loaded_graph import address
from counterfoil.runtime.state import revisions, sdk_interrupts
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.routing import CallerDep, Json, Limit, Name, SavedJson, ServiceDep, router
from counterfoil.server.runs import run_request
from counterfoil.server.sdk import responses
from counterfoil.server.sdk.requests import Address, AtCheckpoint, Body, Metadata, Selection, selected
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import thread_search
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.state import checkpoints

routes = router("threads", "/threads/{thread_id}")

Selecting = Annotated[Selection | None, Query()]


def _as_address(before: Any) -> Any:
    """Clients send an id, a checkpoint or a whole config."""
    if isinstance(before, str):
        return {"checkpoint_id": before}
    return before.get("configurable", before) if isinstance(before, dict) else before


class StateQuery(AtCheckpoint):
    subgraphs: bool = False
    select: Selection | None = None


class StateChange(AtCheckpoint):
    values: Any = None
    as_node: Name | None = None


class HistoryQuery(Body):
    limit: Limit = 10
    before: Annotated[Address, BeforeValidator(_as_address)] = Address()
    metadata: Metadata
    checkpoint: Address = Address()
    select: Selection | None = None


async def _documents(
    service: Service, thread: ThreadRecord, found: Sequence[StateSnapshot], select: Any, *, is_present: bool = False
) -> list[Any]:
    """The present may have passed since it was read. What it waited for must then not look as if it were pending."""
    places = [state.config["configurable"] for state in found]

    def read(tx: Tx) -> tuple[Any, ...]:
        ids = [] if is_present else [id for target in places if (id := target.get("checkpoint_id"))]
        now = sdk_interrupts.pending(tx, thread_search.get(tx, thread.id).last_run_id)
        return checkpoints.head_id(tx, thread.id), now, sdk_interrupts.past(tx, thread.id, ids)

    head, now, past = await service.read(read)
    shown = (
        now if it.get("checkpoint_ns") or it.get("checkpoint_id") == head else past.get(it.get("checkpoint_id"), [])
        for it in places
    )
    return [_selected(responses.of_state(*pair), select) for pair in zip(found, shown, strict=True)]


def _selected(state: dict[str, Any], fields: Sequence[str] | None) -> dict[str, Any]:
    keys = [name.removeprefix("values.") for name in fields or () if name.startswith("values.")]
    if keys and isinstance(state["values"], dict) and "values" not in (fields or ()):
        state["values"] = {key: state["values"][key] for key in keys if key in state["values"]}
    return selected(state, fields and ["values" if name.startswith("values.") else name for name in fields])


async def _state(service: Service, caller: Caller, name: str, query: StateQuery) -> Json:
    thread, ns, at = await authorization.thread(service, caller, "read", name), query.checkpoint.checkpoint_ns, query.at
    if at or ns:
        await service.read(lambda tx: checkpoints.addressed(tx, thread, ns, at))
    state = await responses.state_at(service, thread, address(thread.name, ns, at), caller, subgraphs=query.subgraphs)
    return SavedJson((await _documents(service, thread, [state], query.select, is_present=not at))[0])


@routes.get("/state")
async def get_state(
    service: ServiceDep, caller: CallerDep, thread_id: Name, subgraphs: bool = False, select: Selecting = None
) -> Json:
    return await _state(service, caller, thread_id, StateQuery(subgraphs=subgraphs, select=select))


@routes.post("/state/checkpoint")
async def get_state_at_checkpoint(service: ServiceDep, caller: CallerDep, thread_id: Name, body: StateQuery) -> Json:
    return await _state(service, caller, thread_id, body)


@routes.get("/state/{checkpoint_id}")
async def get_state_by_id(
    service: ServiceDep,
    caller: CallerDep,
    thread_id: Name,
    checkpoint_id: Name,
    subgraphs: bool = False,
    select: Selecting = None,
) -> Json:
    query = StateQuery(checkpoint_id=checkpoint_id, subgraphs=subgraphs, select=select)
    return await _state(service, caller, thread_id, query)


@routes.post("/state")
async def update_state(service: ServiceDep, caller: CallerDep, thread_id: Name, body: StateChange) -> Json:
    """On a paused thread this voids every approval that is unused. They are asked for again when it goes on."""
    thread = await authorization.thread(service, caller, "update", thread_id, metadata={})
    ns, updates = body.checkpoint.checkpoint_ns, [(body.values, body.as_node)]
    revision = await service.loops.run(
        lambda: revisions.revise(service.host, thread, caller.by, updates, ns, body.at, caller.user_fields)
    )

    def store(tx: Tx) -> None:
        revision.store(tx)
        run_request.add_metadata(tx, thread_search.get(tx, thread.id), {"graph_id": revision.graph})

    await service.write(store)
    where = address(thread.name, ns, revision.edit.checkpoint_id)
    return Json({"checkpoint": responses.checkpoint_in(where), **where, "checkpoint_id": revision.edit.checkpoint_id})


@routes.post("/history")
async def get_history(service: ServiceDep, caller: CallerDep, thread_id: Name, body: HistoryQuery) -> Json:
    thread, ns = await authorization.thread(service, caller, "read", thread_id), body.checkpoint.checkpoint_ns
    before = body.before.checkpoint_id
    if before or ns:
        await service.read(lambda tx: checkpoints.addressed(tx, thread, ns, before))
    if not thread.checkpoint_seq:
        return Json([])
    where = address(thread.name, ns, body.checkpoint.checkpoint_id)
    options: dict[str, Any] = {"filter": body.metadata or None, "limit": body.limit}
    options["before"] = address(thread.name, ns, before) if before else None
    found = await responses.reading(
        service, thread, lambda graph: list(graph.get_state_history(where, **options)), caller
    )
    return SavedJson(await _documents(service, thread, found, body.select))


@routes.get("/history")
async def list_history(
    service: ServiceDep, caller: CallerDep, thread_id: Name, limit: Limit = 10, before: Name | None = None
) -> Json:
    return await get_history(
        service, caller, thread_id, HistoryQuery.model_validate({"limit": limit, "before": before})
    )
