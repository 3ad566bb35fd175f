"""`client.store`: the same memories that the tenant's graphs read and write."""

import logging
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar

from fastapi import Query
from langgraph.store.base import BaseStore, InvalidNamespaceError
from pydantic import Field, StringConstraints

from counterfoil.core import limits
from counterfoil.core.errors import CounterfoilError, Forbidden, InvalidInput
from counterfoil.core.principal import OPERATOR
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.problems import Refused
from counterfoil.server.http.routing import CallerDep, Json, Limit, Name, Offset, ServiceDep, router
from counterfoil.server.manifest import Minutes
from counterfoil.server.sdk.requests import Body
from counterfoil.server.service import Service

log = logging.getLogger("counterfoil")

routes = router("store", "/store")

T = TypeVar("T")

Labels = Annotated[tuple[Name, ...], Field(max_length=limits.DEPTH)]
Key = Annotated[str, StringConstraints(max_length=limits.KEY_LENGTH)]


class ItemAddress(Body):
    namespace: Labels = ()
    key: Key


class ItemPut(ItemAddress):
    value: dict[str, Any]
    index: Any = None
    ttl: Minutes | None = None


class ItemSearch(Body):
    namespace_prefix: Labels = ()
    filter: dict[str, Any] | None = None
    limit: Limit = 10
    offset: Offset = 0
    query: str | None = None
    refresh_ttl: bool | None = None


class NamespaceSearch(Body):
    prefix: Labels | None = None
    suffix: Labels | None = None
    max_depth: Annotated[int, Field(ge=1, le=limits.PAGE)] | None = None
    limit: Limit = 100
    offset: Offset = 0


async def _opened(service: Service, caller: Caller, action: str, value: dict[str, Any]) -> BaseStore:
    """Return the store as far as the caller may use it. A handler may also rewrite `value["namespace"]`."""
    granted = await authorization.grant(service, caller, "store", action, value)
    if not granted.is_ruled and OPERATOR not in caller.by.roles:
        cure = ", or a handler such as @auth.on.store that confines each user" if service.auth else ""
        raise Forbidden(f"The store holds every user's memories, so its routes need the role {OPERATOR!r}{cure}.")
    value["namespace"] = tuple(value["namespace"] or ())
    store = service.host.memory(caller.by)
    return store if granted.filter.is_empty else store.confined_to(granted.fits)


async def _checked(caller: Caller, call: Awaitable[T]) -> T:
    try:
        return await call
    except InvalidNamespaceError as error:
        raise InvalidInput(f"namespace: {error}") from None
    except CounterfoilError as error:
        if error.code != "embedding_failed":
            raise
        message = error.message
        if OPERATOR not in caller.by.roles:  # A provider's error can hold its address, or part of a key.
            log.warning("%s", message)
            message = "The store's embedding model failed, and the server's log says how. No memory was changed."
        raise Refused(502, error.code, message) from error


@routes.put("/items", status_code=204)
async def put_item(service: ServiceDep, caller: CallerDep, body: ItemPut) -> None:
    value = body.model_dump(exclude={"ttl"})
    store = await _opened(service, caller, "put", value)
    lasting: dict[str, Any] = {} if body.ttl is None else {"ttl": body.ttl}
    await _checked(caller, store.aput(value["namespace"], value["key"], value["value"], value.get("index"), **lasting))


@routes.get("/items")
async def get_item(
    service: ServiceDep,
    caller: CallerDep,
    key: Key,
    namespace: Annotated[str, Query(max_length=limits.KEY_LENGTH)] = "",
    refresh_ttl: bool | None = None,
) -> Json:
    """`namespace` is its labels joined by dots. An item that is not there is `null`."""
    value: dict[str, Any] = {"namespace": tuple(namespace.split(".")) if namespace else (), "key": key}
    store = await _opened(service, caller, "get", value)
    item = await _checked(caller, store.aget(value["namespace"], value["key"], refresh_ttl=refresh_ttl))
    return Json(item and item.dict())


@routes.delete("/items", status_code=204)
async def delete_item(service: ServiceDep, caller: CallerDep, body: ItemAddress) -> None:
    value = body.model_dump()
    store = await _opened(service, caller, "delete", value)
    await _checked(caller, store.adelete(value["namespace"], value["key"]))


@routes.post("/items/search")
async def search_items(service: ServiceDep, caller: CallerDep, body: ItemSearch) -> Json:
    value = {"namespace": body.namespace_prefix, **body.model_dump(include={"filter", "limit", "offset", "query"})}
    store = await _opened(service, caller, "search", value)
    options = {name: value[name] for name in ("query", "filter", "limit", "offset")}
    found = await _checked(caller, store.asearch(value["namespace"], **options, refresh_ttl=body.refresh_ttl))
    return Json({"items": [item.dict() for item in found]})


@routes.post("/namespaces")
async def list_namespaces(service: ServiceDep, caller: CallerDep, body: NamespaceSearch) -> Json:
    value = {"namespace": body.prefix, **body.model_dump(exclude={"prefix"})}
    store = await _opened(service, caller, "list_namespaces", value)
    if "*" in value["namespace"] and service.auth is not None:  # A handler would take it for a plain label.
        raise InvalidInput("prefix: A wildcard cannot be used where the project has its own auth.")
    options = {name: value[name] for name in ("suffix", "max_depth", "limit", "offset")}
    return Json(
        {"namespaces": await _checked(caller, store.alist_namespaces(prefix=value["namespace"] or None, **options))}
    )
