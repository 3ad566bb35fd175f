"""The routes of `client.assistants`, except those in `graphs`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, InvalidInput, NotFound
from counterfoil.core.values import as_json, moment
from counterfoil.server.auth import authorization, filters
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.routing import CallerDep, Json, Name, ServiceDep, router
from counterfoil.server.runs import assistants
from counterfoil.server.runs.assistants import Assistant
from counterfoil.server.sdk import delete_threads as deleting
from counterfoil.server.sdk.requests import Body, Config, IfExists, Metadata, NewId, Paging
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import assistants as stored
from counterfoil.store.runs import thread_search
from counterfoil.store.schema import AssistantRecord

routes = router("assistants", "/assistants")

_EMPTY: Any = {"graph_id": None, "name": None, "description": None, "config": {}, "context": {}, "metadata": {}}


class AssistantChange(Body):
    graph_id: Name | None = None
    config: Config | None = None
    context: dict[str, Any] | None = None
    metadata: Metadata
    name: Name | None = None
    description: Annotated[str, StringConstraints(max_length=limits.REASON_LENGTH)] | None = None

    def value(self, id: str) -> dict[str, Any]:
        config = {} if self.config is None else {"config": self.config.model_dump(exclude_unset=True)}
        given = self.model_dump(include={"graph_id", "context", "metadata", "name", "description"}, exclude_none=True)
        return {"assistant_id": authorization.as_uuid(id), **given, **config}


class AssistantCreate(AssistantChange):
    graph_id: Name
    assistant_id: NewId | None = None
    if_exists: IfExists = "raise"


class AssistantFilter(Body):
    metadata: Metadata
    graph_id: Name | None = None
    name: Name | None = None


class AssistantSearch(AssistantFilter, Paging):
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"


class VersionSearch(Paging):
    metadata: Metadata


class Latest(Body):
    version: Annotated[int, Field(ge=1)]


def _under_both_names(before: dict[str, Any], after: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Repeat new settings as both `context` and `configurable`, unless the assistant keeps different ones in each."""
    had, configurable = before["config"].get("configurable"), (given.get("config") or {}).get("configurable")
    if (had and before["context"] and had != before["context"]) or (configurable and given.get("context")):
        return {}
    if configurable:
        return {"context": configurable}
    if given.get("context") or (given.get("context") == {} and had == before["context"]):
        return {"config": {**after["config"], "configurable": given["context"]}}
    return {}


def _content(service: Service, before: dict[str, Any], value: dict[str, Any]) -> dict[str, Any]:
    content = {key: before[key] if value.get(key) is None else value[key] for key in before}
    content["metadata"] = authorization.checked_metadata(before["metadata"] | authorization.stamped(value))
    content |= _under_both_names(before, content, value)
    service.graphs.named(content["graph_id"])
    return dict(as_json(content, "The assistant", limits.VALUE_BYTES))


@routes.post("")
async def create_assistant(service: ServiceDep, caller: CallerDep, body: AssistantCreate) -> Json:
    id, by = body.assistant_id or caller.new_id(), caller.by
    value = {"config": {}, "context": {}, "name": "Untitled", **body.value(id), "if_exists": body.if_exists}
    await authorization.grant(service, caller, "assistants", "create", value)
    content = _content(service, _EMPTY, value)

    def create(tx: Tx) -> AssistantRecord | None:
        return None if assistants.find(tx, service, by.tenant, id) else stored.create(tx, by.tenant, id, content, by.id)

    if (row := await service.write(create)) is not None:
        return Json(Assistant.of(row).document())
    if body.if_exists == "raise" and not caller.is_replaying:
        raise Conflict(
            f"Assistant {id} already exists. Choose another id, or send if_exists=do_nothing.", code="exists"
        )
    return Json((await assistants.read(service, caller, id)).document())


async def _matching(service: Service, caller: Caller, body: AssistantFilter) -> list[dict[str, Any]]:
    value = {"limit": 0, "offset": 0, **body.model_dump(include={"graph_id", "metadata", "limit", "offset"})}
    granted = await authorization.grant(service, caller, "assistants", "search", value)
    stamped = authorization.stamped(value)  # A handler may confine a search by stamping it, and return no filter.
    return [
        it.document()
        for it in await service.read(lambda tx: assistants.of_tenant(tx, service, caller.by.tenant))
        if it.is_visible(granted)
        and body.graph_id in (None, it.graph)
        and (body.name or "").casefold() in it.content["name"].casefold()
        and filters.contains(it.content["metadata"], stamped if it.creator else body.metadata)
    ]


@routes.post("/search")
async def search_assistants(service: ServiceDep, caller: CallerDep, body: AssistantSearch) -> Json:
    found = await _matching(service, caller, body)
    headers = body.headers(len(found)) | {"X-Pagination-Total": str(len(found))}
    return Json(body.page(found, body.sort_by), headers=headers)


@routes.post("/count")
async def count_assistants(service: ServiceDep, caller: CallerDep, body: AssistantFilter) -> int:
    return len(await _matching(service, caller, body))


@routes.get("/{assistant_id}")
async def get_assistant(service: ServiceDep, caller: CallerDep, assistant_id: Name) -> Json:
    return Json((await assistants.read(service, caller, assistant_id)).document())


async def _edit(
    service: Service,
    caller: Caller,
    id: str,
    value: dict[str, Any],
    change: Callable[[Tx, AssistantRecord], AssistantRecord],
) -> Json:
    granted = await authorization.grant(service, caller, "assistants", "update", value)

    def edit(tx: Tx) -> AssistantRecord:
        found, tenant = assistants.visible(tx, service, granted, id, lock=True), caller.by.tenant
        found.require_editor(granted)
        return change(tx, stored.find(tx, tenant, found.id) or stored.create(tx, tenant, found.id, found.content, None))

    return Json(Assistant.of(await service.write(edit)).document())


@routes.patch("/{assistant_id}")
async def update_assistant(service: ServiceDep, caller: CallerDep, assistant_id: Name, body: AssistantChange) -> Json:
    value = body.value(assistants.id_of(service, assistant_id))

    def add_version(tx: Tx, row: AssistantRecord) -> AssistantRecord:
        content = _content(service, row.content, value)
        if row.creator is None and content["graph_id"] != row.content["graph_id"]:
            raise InvalidInput("graph_id: A graph's own assistant cannot be given another graph. Create a new one.")
        return stored.add_version(tx, row, content)

    return await _edit(service, caller, assistant_id, value, add_version)


@routes.post("/{assistant_id}/latest")
async def set_latest_version(service: ServiceDep, caller: CallerDep, assistant_id: Name, body: Latest) -> Json:
    def use_version(tx: Tx, row: AssistantRecord) -> AssistantRecord:
        if (version := next((it for it in stored.versions(tx, row) if it.version == body.version), None)) is None:
            raise NotFound(f"Assistant {row.id} has no version {body.version}.")
        return stored.use_version(tx, row, version)

    id = assistants.id_of(service, assistant_id)
    value: dict[str, Any] = {"assistant_id": authorization.as_uuid(id), "version": body.version, "metadata": {}}
    return await _edit(service, caller, assistant_id, value, use_version)


@routes.post("/{assistant_id}/versions")
async def list_versions(service: ServiceDep, caller: CallerDep, assistant_id: Name, body: VersionSearch) -> Json:
    found = await assistants.read(service, caller, assistant_id)

    def read(tx: Tx) -> list[Any]:
        row = stored.find(tx, caller.by.tenant, found.id)
        return [found] if row is None else list(stored.versions(tx, row))

    documents = [
        {"assistant_id": found.id, **it.content, "version": it.version, "created_at": moment(it.created_at)}
        for it in await service.read(read)
        if filters.contains(it.content["metadata"], body.metadata)
    ]
    return Json(body.page(documents, "version"))


@routes.delete("/{assistant_id}", status_code=204)
async def delete_assistant(
    service: ServiceDep, caller: CallerDep, assistant_id: Name, delete_threads: bool = False
) -> None:
    """Its crons go with it. `delete_threads` takes those of its threads that the caller could delete one by one."""
    granted = await authorization.grant(
        service, caller, "assistants", "delete", {"assistant_id": authorization.as_uuid(assistant_id)}
    )

    def deletable(tx: Tx) -> AssistantRecord:
        found = assistants.visible(tx, service, granted, assistant_id)
        found.require_editor(granted)
        if found.creator is None or (row := stored.find(tx, caller.by.tenant, found.id)) is None:
            raise Conflict(f"Assistant {found.id} comes with the graph {found.graph!r}, and cannot be deleted.")
        return row

    if delete_threads:
        its = {"assistant_id": (await service.read(deletable)).id}
        search = thread_search.Search(caller.by.tenant, having=[[its]], matches=lambda has: filters.contains(has, its))
        found = await service.read(lambda tx: thread_search.page(tx, search, 0, thread_search.count(tx, search)))
        await deleting.prune_each(service, caller, [row.name for row in found], "delete")
    await service.write(lambda tx: stored.delete(tx, deletable(tx)))
