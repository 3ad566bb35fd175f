"""An assistant's graph: its schemas, its subgraphs and its drawing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import Query
from langgraph.pregel import Pregel
from pydantic import TypeAdapter

from counterfoil.core.errors import InvalidInput, describe
from counterfoil.graph.loading.factory import Occasion
from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.graph.loading.run_config import Settings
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


def _schemas(name: str, graph: Graph) -> dict[str, Any]:
    """A schema that has no JSON form is null."""
    makers: dict[str, Callable[[], Any]] = {
        "input_schema": graph.get_input_jsonschema,
        "output_schema": graph.get_output_jsonschema,
        "state_schema": lambda: TypeAdapter(graph.builder.state_schema).json_schema(),  # type: ignore[attr-defined]
        "config_schema": graph.get_context_jsonschema,
        "context_schema": graph.get_context_jsonschema,
    }
    schemas: dict[str, Any] = {"graph_id": name, **dict.fromkeys(makers)}
    for key, make in makers.items():
        with suppress(Exception):
            schemas[key] = make()
    return {**schemas, "state_schema": schemas["state_schema"] or schemas["output_schema"]}


# A graph's name may hold a slash. These come first, since a subgraph may be named `graph` or `schemas`.
@routes.get("/{assistant_id:path}/subgraphs")
@routes.get("/{assistant_id:path}/subgraphs/{namespace}", include_in_schema=False)
async def get_subgraphs(
    service: ServiceDep, caller: CallerDep, assistant_id: Name, namespace: Name | None = None, recurse: bool = False
) -> Json:
    def list_them(name: str, graph: Graph) -> Any:
        found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
        return {path: _schemas(name, it) for path, it in found if isinstance(it, Pregel)}

    return await _describe(service, caller, assistant_id, list_them)


@routes.get("/{assistant_id:path}/schemas")
async def get_schemas(service: ServiceDep, caller: CallerDep, assistant_id: Name) -> Json:
    return await _describe(service, caller, assistant_id, _schemas)


@routes.get("/{assistant_id:path}/graph")
async def get_graph(
    service: ServiceDep,
    caller: CallerDep,
    assistant_id: Name,
    xray: Annotated[str, Query(pattern=r"^([Tt]rue|[Ff]alse|[0-9]{1,3})?$")] = "",
) -> Json:
    def draw(_: str, graph: Graph) -> Any:
        try:
            return graph.get_graph(xray=int(xray) if xray.isdigit() else xray.lower() == "true").to_json()
        except Exception as error:
            raise InvalidInput(f"This graph cannot be drawn: {describe(error)}", code="not_drawable") from error

    return await _describe(service, caller, assistant_id, draw)
