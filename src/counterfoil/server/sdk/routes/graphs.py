"""An assistant's graph: its schemas, its subgraphs and its drawing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import Query
from langchain_core.utils.pydantic import create_model
from langgraph.pregel import Pregel

from counterfoil.core.errors import InvalidInput, describe
from counterfoil.graph.loading.factory import Occasion
from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.streaming.sdk_recorder import UNNAMED
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.routing import CallerDep, Json, Name, ServiceDep, router
from counterfoil.server.runs import assistants, run_request
from counterfoil.server.runs.assistants import Assistant
from counterfoil.server.service import Service

routes = router("assistants", "/assistants")

T = TypeVar("T")


async def _describe(service: Service, caller: Caller, id: str, describe_graph: Callable[[str, Graph], Any]) -> Json:
    return Json(await described(service, caller, await assistants.read(service, caller, id), describe_graph))


async def described(service: Service, caller: Caller, found: Assistant, describe_graph: Callable[[str, Graph], T]) -> T:
    config = run_request.merged(
        {"configurable": found.content["context"]}, found.content["config"], {"configurable": caller.headers}
    )
    settings = Settings(None, config, "async", run_request.origin_for(caller, found.id, found.graph))
    occasion = Occasion("assistants.read", settings.config_for(None, None), service.host.memory(caller.by), caller.user)

    async def read() -> T:
        async with service.graphs.opened(found.graph, occasion) as loaded:
            return await asyncio.to_thread(describe_graph, found.graph, loaded.graph)

    return await service.loops.run(read)


def _state_schema(graph: Graph) -> dict[str, Any]:
    """Describe what an update may give each key of the state. A type that has no JSON schema is left open."""
    fields: dict[str, Any] = {}
    for key in graph.stream_channels_list:
        fields[key] = (Any, None)
        with suppress(Exception):
            field = (getattr(graph.channels[key], "UpdateType", Any), None)
            create_model(key, __root__=field).model_json_schema()
            fields[key] = field
    return create_model(graph.get_name("State"), **fields).model_json_schema()


def _schemas(graph: Graph) -> dict[str, Any]:
    """Return the graph's schemas. One that has no JSON form is null."""
    makers: dict[str, Callable[[], Any]] = {
        "input_schema": graph.get_input_jsonschema,
        "output_schema": graph.get_output_jsonschema,
        "state_schema": lambda: _state_schema(graph),
        "config_schema": lambda: graph.get_context_jsonschema() or {},
        "context_schema": graph.get_context_jsonschema,
    }
    schemas: dict[str, Any] = dict.fromkeys(makers)
    for key, make in makers.items():
        with suppress(Exception):
            schemas[key] = make()
    return schemas


# A graph's name may hold a slash. These come first, since a subgraph may be named `graph` or `schemas`.
@routes.get("/{assistant_id:path}/subgraphs")
@routes.get("/{assistant_id:path}/subgraphs/{namespace}", include_in_schema=False)
async def get_subgraphs(
    service: ServiceDep, caller: CallerDep, assistant_id: Name, namespace: Name | None = None, recurse: bool = False
) -> Json:
    def list_them(_: str, graph: Graph) -> Any:
        found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
        return {path: _schemas(it) for path, it in found if isinstance(it, Pregel)}

    return await _describe(service, caller, assistant_id, list_them)


@routes.get("/{assistant_id:path}/schemas")
async def get_schemas(service: ServiceDep, caller: CallerDep, assistant_id: Name) -> Json:
    def describe_it(name: str, graph: Graph) -> Any:
        return {"graph_id": name, **_schemas(graph.copy({"name": name}) if graph.name == UNNAMED else graph)}

    return await _describe(service, caller, assistant_id, describe_it)


@routes.get("/{assistant_id:path}/graph")
async def get_graph(
    service: ServiceDep,
    caller: CallerDep,
    assistant_id: Name,
    xray: Annotated[str, Query(pattern=r"^([Tt]rue|[Ff]alse|[0-9]{1,3})?$")] = "",
) -> Json:
    def draw(_: str, graph: Graph) -> Any:
        try:
            drawing = graph.get_graph(xray=int(xray) if xray.isdigit() else xray.lower() == "true").to_json()
        except Exception as error:
            raise InvalidInput(f"This graph cannot be drawn: {describe(error)}", code="not_drawable") from error
        for node in drawing["nodes"]:
            if isinstance(node.get("data"), dict):
                node["data"].pop("id", None)  # The import path of its class.
        return drawing

    return await _describe(service, caller, assistant_id, draw)
