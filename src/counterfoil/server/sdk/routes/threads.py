"""`client.threads`, but for state and history."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Header, Query, Response
from pydantic import Field, StringConstraints

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, CounterfoilError, InvalidInput
from counterfoil.core.run import THREAD_CREATED
from counterfoil.graph.state.state_edit import Update
from counterfoil.runtime.state import revisions
from counterfoil.server.auth import authorization, filters
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.http.problems import not_supported
from counterfoil.server.http.routing import CallerDep, Json, Name, ServiceDep, router
from counterfoil.server.manifest import Minutes
from counterfoil.server.runs import run_request
from counterfoil.server.sdk import delete_threads, responses, sse
from counterfoil.server.sdk.requests import Body, Ids, IfExists, Metadata, NewId, Paging, selected
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, thread_search, threads
from counterfoil.store.runs.thread_search import ThreadDetails

routes = router("threads", "/threads")

_STEP = r"\.(\w+)|\[(-?[0-9]{1,9})\]"
_Path = Annotated[str, StringConstraints(max_length=limits.NAME_LENGTH, pattern=rf"^\w+({_STEP})*$")]


class Ttl(Body):
    ttl: Minutes
    strategy: Literal["delete"] = "delete"


class StateUpdate(Body):
    values: Any = None
    as_node: Name | None = None
    command: Any = None


class Superstep(Body):
    updates: Annotated[list[StateUpdate], Field(min_length=1, max_length=100)]


class ThreadChange(Body):
    metadata: Metadata
    ttl: Ttl | None = None


class ThreadCreate(ThreadChange):
    thread_id: NewId | None = None
    if_exists: IfExists = "raise"
    supersteps: list[Superstep] = Field(default_factory=list, max_length=limits.PAGE)


class ThreadFilter(Body):
    metadata: Metadata
    values: dict[str, Any] = Field(default_factory=dict)
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    ids: Ids | None = None


class ThreadSearch(ThreadFilter, Paging):
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = "created_at"
    extract: dict[Name, _Path] = Field(default_factory=dict, max_length=10)


class Prune(Body):
    thread_ids: Ids
    strategy: Literal["delete", "keep_latest"] = "delete"


async def _shown(service: Service, caller: Caller, name: str) -> Json:
    row = await service.peek(lambda tx: thread_search.find(tx, caller.by.tenant, name))
    if row is None:
        raise authorization.no_thread(name)
    return Json(await responses.of_thread(service, caller, row))


@routes.post("")
async def create_thread(service: ServiceDep, caller: CallerDep, body: ThreadCreate | None = None) -> Json:
    body, by = body or ThreadCreate.model_validate({}), caller.by
    if any(update.command for step in body.supersteps for update in step.updates):
        raise not_supported("supersteps: `command`", "Give each update its `values` and `as_node`.")
    name = body.thread_id or caller.new_id()
    value = {"thread_id": authorization.as_uuid(name), **body.model_dump(include={"metadata", "if_exists", "ttl"})}
    await authorization.grant(service, caller, "threads", "create", value)
    metadata, ttl = authorization.stamped(value), body.ttl.ttl * 60 if body.ttl else service.server_manifest.thread_ttl

    def create(tx: Tx) -> ThreadDetails | None:
        if (body.thread_id or caller.planned) and runs.find_thread(tx, by.tenant, name):  # Or else its id is fresh.
            return None
        thread = threads.create(tx, by, name, metadata, ttl=ttl)
        tx.emit(thread.id, None, THREAD_CREATED, by=by.id)
        return thread_search.as_new(thread, metadata, ttl)

    if (made := await service.write(create)) is None:
        if body.if_exists == "raise" and not caller.is_replaying:
            raise Conflict(f"Thread {name!r} exists. Choose another id, or send if_exists=do_nothing.", code="exists")
        return Json(
            await responses.of_thread(service, caller, await authorization.thread(service, caller, "read", name))
        )
    if not body.supersteps:
        return Json(await responses.of_thread(service, caller, made))
    try:
        for step in body.supersteps:
            await _apply(service, caller, name, [(it.values, it.as_node) for it in step.updates])
    except CounterfoilError:
        await service.write(lambda tx: threads.delete(tx, made.id, by))
        raise
    return await _shown(service, caller, name)


async def _apply(service: Service, caller: Caller, name: str, updates: Sequence[Update]) -> None:
    thread = await authorization.thread(service, caller, "update", name, metadata={})
    revision = await service.loops.run(
        lambda: revisions.revise(service.host, thread, caller.by, updates, user=caller.user_fields)
    )
    await service.write(revision.store)


async def _search_for(service: Service, caller: Caller, body: ThreadFilter, **order: Any) -> thread_search.Search:
    value = {
        "limit": 0,
        "offset": 0,
        "ids": None if body.ids is None else [authorization.as_uuid(id) for id in body.ids],
        **body.model_dump(include={"metadata", "values", "status", "limit", "offset"}),
    }
    granted = await authorization.grant(service, caller, "threads", "search", value)
    wanted = authorization.stamped(value)  # A handler may confine a search by stamping it, and return no filter.
    having, is_open = [[wanted], *granted.filter.implied()], granted.filter.is_empty and not wanted
    matches = None if is_open else lambda has: granted.fits(has) and filters.contains(has, wanted)
    return thread_search.Search(caller.by.tenant, granted.starter, body.ids, body.status, having, matches, **order)


async def _with_values(
    service: Service, caller: Caller, search: thread_search.Search, values: dict[str, Any]
) -> list[ThreadDetails]:
    """Only a thread's graph can read its state, so each candidate has to be opened."""
    rows = await service.read(lambda tx: thread_search.page(tx, search, 0, limits.PAGE + 1))
    if len(rows) > limits.PAGE:
        raise InvalidInput(
            f"values: This can look through {limits.PAGE} threads. Narrow it by metadata, status or ids."
        )
    return [
        row for row in rows if filters.contains((await responses.of_thread(service, caller, row))["values"], values)
    ]


@routes.post("/search")
async def search_threads(service: ServiceDep, caller: CallerDep, body: ThreadSearch) -> Json:
    search = await _search_for(service, caller, body, sort_by=body.sort_by, descending=body.sort_order == "desc")
    rows: Sequence[ThreadDetails]
    if body.values:
        rows = (await _with_values(service, caller, search, body.values))[body.offset : body.offset + body.limit + 1]
    else:
        rows = await service.read(lambda tx: thread_search.page(tx, search, body.offset, body.limit + 1))
    with_state = bool(not body.select or body.extract or {"values", "interrupts"} & set(body.select))
    found = []
    for row in rows[: body.limit]:
        document = await responses.of_thread(service, caller, row, with_state=with_state)
        extracted = {alias: _extracted(document, path) for alias, path in body.extract.items()}
        found.append({**selected(document, body.select), **({"extracted": extracted} if extracted else {})})
    return Json(found, headers=body.headers(body.offset + len(rows)))


def _extracted(value: Any, path: str) -> Any:
    for key, index in re.findall(_STEP, f".{path}"):
        if key:
            value = value.get(key) if isinstance(value, dict) else None
        else:
            value = value[int(index)] if isinstance(value, list) and -len(value) <= int(index) < len(value) else None
    return value


@routes.post("/count")
async def count_threads(service: ServiceDep, caller: CallerDep, body: ThreadFilter) -> int:
    search = await _search_for(service, caller, body)
    if body.values:
        return len(await _with_values(service, caller, search, body.values))
    return await service.read(lambda tx: thread_search.count(tx, search))


@routes.post("/prune")
async def prune_threads(service: ServiceDep, caller: CallerDep, body: Prune) -> dict[str, int]:
    return {"pruned_count": await delete_threads.prune_each(service, caller, body.thread_ids, body.strategy)}


@routes.get("/{thread_id}")
async def get_thread(service: ServiceDep, caller: CallerDep, thread_id: Name) -> Json:
    thread = await authorization.thread(service, caller, "read", thread_id)
    if thread.is_temporary and thread.status in ("idle", "error"):  # Kept only so that its stream can be rejoined.
        raise authorization.no_thread(thread_id)
    return Json(await responses.of_thread(service, caller, thread))


@routes.patch("/{thread_id}")
async def update_thread(
    service: ServiceDep, caller: CallerDep, thread_id: Name, body: ThreadChange, prefer: Annotated[str, Header()] = ""
) -> Response:
    value = {"thread_id": authorization.as_uuid(thread_id), "metadata": body.metadata}
    granted = await authorization.grant(service, caller, "threads", "update", value)

    def update(tx: Tx) -> None:
        thread = runs.lock_thread(tx, granted.thread(tx, thread_id).id)
        run_request.add_metadata(tx, thread_search.get(tx, thread.id), authorization.stamped(value))
        thread.updated_at = tx.now
        if body.ttl is not None:
            threads.set_ttl(tx, thread, body.ttl.ttl * 60)

    if body.ttl is not None:  # Or whoever may only rename a thread could have it deleted in a second.
        await authorization.thread(service, caller, "delete", thread_id)
    await service.write(update)
    return Response(status_code=204) if "return=minimal" in prefer else await _shown(service, caller, thread_id)


@routes.delete("/{thread_id}", status_code=204)
async def delete_thread(service: ServiceDep, caller: CallerDep, thread_id: Name) -> None:
    """This cancels its run. Its effects, approvals and events stay on record."""
    await delete_threads.delete(service, caller, thread_id)


@routes.post("/{thread_id}/copy")
async def copy_thread(service: ServiceDep, caller: CallerDep, thread_id: Name) -> Json:
    source, name = await authorization.thread(service, caller, "read", thread_id), caller.new_id()
    value = {"thread_id": authorization.as_uuid(name), "metadata": dict(source.metadata or {}), "if_exists": "raise"}
    await authorization.grant(service, caller, "threads", "create", value)

    def copy(tx: Tx) -> None:
        if caller.is_replaying and runs.find_thread(tx, caller.by.tenant, name):
            return
        threads.copy(tx, source.id, caller.by, name, authorization.stamped(value))
        if (ttl := service.server_manifest.thread_ttl) is not None:
            threads.set_ttl(tx, runs.open_thread(tx, caller.by, name), ttl)

    await service.write(copy)
    return await _shown(service, caller, name)


@routes.get("/{thread_id}/stream", response_class=sse.EventStream)
async def join_thread_stream(
    service: ServiceDep,
    caller: CallerDep,
    thread_id: Name,
    stream_mode: Annotated[list[str], Query()] = [],  # noqa: B006
    stream_modes: Annotated[list[str], Query(description="Another name for `stream_mode`.")] = [],  # noqa: B006
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """Stream every run of the thread, from now or from `Last-Event-ID`, until the caller leaves."""
    modes = sse.modes_in([*stream_mode, *stream_modes], ("run_modes", "lifecycle", "state_update")) or {"run_modes"}
    thread = await authorization.thread(service, caller, "read", thread_id)
    recheck = Recheck(caller, lambda present: authorization.thread(service, present, "read", thread_id))
    return sse.EventStream(sse.of_thread(service, caller, recheck, thread, last_event_id, modes))
