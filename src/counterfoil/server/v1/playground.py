"""What a page needs to let a person talk to a graph: the input that it takes, and her conversations."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, get_origin, get_type_hints

from fastapi import Query
from langgraph.managed.base import is_managed_value
from pydantic import BaseModel, Field
from typing_extensions import is_typeddict

from counterfoil.core.run import RunStatus
from counterfoil.core.values import moment
from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.server.http.routing import CallerDep, Limit, Name, ServiceDep, router
from counterfoil.server.mcp import schemas
from counterfoil.server.runs import assistants
from counterfoil.server.sdk.routes.graphs import described
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.lists import Page
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import thread_search
from counterfoil.store.runs.thread_search import Search
from counterfoil.store.schema import ThreadRecord

routes = router("v1", "/v1")


class GraphInput(BaseModel):
    messages: Literal["in_state", "whole_input"] | None = Field(description="Where it takes chat messages, if it does.")
    input_schema: dict[str, Any] | None = Field(description="Of the rest of its input, if there is any.")
    is_partial: bool = Field(description="Whether it is a TypedDict state, whose required keys its nodes may fill in.")
    context_schema: dict[str, Any] | None


class Conversation(BaseModel):
    thread: str
    graph: str
    request: str | None = Field(description="That of its first run.")
    last_run: str = Field(description="An undo's own run does not count.")
    status: RunStatus
    updated_at: datetime


@routes.get("/graphs/input")
async def get_graph_input(service: ServiceDep, caller: CallerDep, graph: Name) -> GraphInput:
    """For whoever may read the graph's assistant. A factory is called as it is for that assistant's schemas."""
    assistant = await assistants.read(service, caller, service.graphs.named(graph).name)
    return await described(service, caller, assistant, _input_of)


def _input_of(name: str, graph: Graph) -> GraphInput:
    schema, kind, context = schemas.of_input(name, graph), schemas.input_type(graph), None
    with suppress(Exception):  # A context may hold clients, which have no JSON form.
        context = graph.get_context_jsonschema()
    if _names_messages(schema.get("items"), schema):
        return GraphInput(messages="whole_input", input_schema=None, is_partial=False, context_schema=context)
    # What LangGraph manages itself, such as `remaining_steps`, is no input.
    fields = {
        key: it for key, it in schema.get("properties", {}).items() if not is_managed_value(graph.channels.get(key))
    }
    if is_chat := "messages" in fields and _takes_messages(fields["messages"], schema):
        del fields["messages"]
    if "properties" in schema:
        required = schema.get("required") or _required_keys(kind)
        schema = {**schema, "properties": fields, "required": [key for key in fields if key in required]}
    return GraphInput(
        messages="in_state" if is_chat else None,
        input_schema=None if is_chat and not fields else schema,
        is_partial=is_typeddict(kind) and kind is getattr(getattr(graph, "builder", None), "state_schema", None),
        context_schema=context,
    )


def _required_keys(kind: Any) -> set[str]:
    """Return those of a TypedDict, for a schema that was built field by field. A postponed annotation hides some."""
    hints = get_type_hints(kind, include_extras=True) if is_typeddict(kind) else {}
    return {key for key, hint in hints.items() if key in kind.__required_keys__ and get_origin(hint) is not NotRequired}


def _takes_messages(field: dict[str, Any], root: dict[str, Any]) -> bool:
    """Return whether a list takes `{"role": "user", "content": ...}`. A list of text or of other records does not."""
    items = [it.get("items", {}) for it in field.get("anyOf", [field]) if it.get("type", "array") == "array"]
    return any(_names_messages(it, root) or ("$ref" not in it and it.get("type", "object") == "object") for it in items)


def _names_messages(items: Any, root: dict[str, Any]) -> bool:
    named = (it for name, it in root.get("$defs", {}).items() if f"'#/$defs/{name}'" in str(items))
    return any("content" in (keys := it.get("properties", {})) and ("role" in keys or "type" in keys) for it in named)


@routes.get("/conversations")
async def list_conversations(
    service: ServiceDep,
    caller: CallerDep,
    thread: Name | None = None,
    limit: Limit = 100,
    cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Page[Conversation]:
    """The threads that the caller started and that have run a graph, the latest to change first. Or one `thread`."""
    found: Sequence[ThreadRecord]
    if thread is not None:
        found = [await permissions.thread(service, caller, "read", thread)]
    else:
        granted = await permissions.grant(service, caller, "search", limit=limit, offset=cursor)
        matches = granted.fits if granted.is_ruled else None
        search = Search(caller.by.tenant, caller.by.id, matches=matches, sort_by="updated_at")
        found = await service.read(lambda tx: thread_search.page(tx, search, cursor, limit + 1))

    def read(tx: Tx) -> list[Conversation]:
        ends = thread_search.first_and_last_runs(tx, [it.id for it in found[:limit]])
        return [
            Conversation(thread=it.name, updated_at=moment(it.updated_at), **vars(ends[it.id]))
            for it in found[:limit]
            if it.id in ends and (thread is not None or ends[it.id].graph in service.graphs.sources)
        ]

    return Page(items=await service.read(read), next=str(cursor + limit) if len(found) > limit else None)
