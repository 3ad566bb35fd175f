"""The routes of one server, and their OpenAPI document."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from counterfoil.core.errors import Unavailable
from counterfoil.server.http import problems
from counterfoil.server.http.problems import ProblemDetails, Refused
from counterfoil.server.http.routing import ServiceDep
from counterfoil.server.manifest import Http
from counterfoil.server.mcp import route as mcp_route
from counterfoil.server.ops import console, metrics
from counterfoil.server.sdk.routes import assistants, crons, graphs, runs, state, store, thread_stream, threads
from counterfoil.server.websocket import route as live

_PROBLEM = {"content": {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Refused", **_PROBLEM},
    503: {"description": "The database cannot be reached, or the server is draining", **_PROBLEM},
}
_EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("id", "event", "data")}}

health, meta = APIRouter(tags=["health"]), APIRouter(tags=["health"])


class Ok(BaseModel):
    ok: bool = True


@health.head("/ok", include_in_schema=False)
@health.get("/ok")
async def ok() -> Ok:
    """The process answers. This touches neither the database nor the project's code."""
    return Ok()


@health.head("/ready", include_in_schema=False)
@health.get("/ready")
async def ready(service: ServiceDep) -> Ok:
    """The database answers, and the server is not draining."""
    if service.worker.is_closing:
        raise Refused(503, "draining", "This server is shutting down.")
    if not await service.database_answers():
        raise Unavailable("The database does not answer.")
    return Ok()


@meta.get("/", include_in_schema=False)
async def root() -> Ok:
    return Ok()


@meta.get("/info")
async def info() -> dict[str, Any]:
    flags = {"assistants": True, "crons": True, "langsmith": False, "strict_resume": True}
    versions = {"version": version("counterfoil"), "langgraph_py_version": version("langgraph")}
    return {"server": "counterfoil", **versions, "flags": flags}


def routes_for(http: Http) -> FastAPI:
    app = routes_without_v1(http)
    add_v1(app, http)
    return app


def routes_without_v1(http: Http) -> FastAPI:
    app = FastAPI(
        title="Counterfoil",
        version=version("counterfoil"),
        openapi_url=None if http.disable_meta else "/openapi.json",
        docs_url=None,  # Both pages load their scripts from other people's hosts.
        redoc_url=None,
        redirect_slashes=False,
    )
    problems.install(app)
    _include(
        app,
        (health, False),
        (meta, http.disable_meta),
        (assistants.routes, http.disable_assistants),
        (graphs.routes, http.disable_assistants),
        (threads.routes, http.disable_threads),
        (state.routes, http.disable_threads),
        (thread_stream.routes, http.disable_threads),
        (crons.routes, http.disable_runs),  # Ahead of the runs', where `crons` would pass for an id.
        (runs.routes, http.disable_runs),
        (store.routes, http.disable_store),
        (live.routes, False),
        (live.documents, http.disable_meta),
        (metrics.routes, http.disable_meta),
        (console.routes, http.disable_ui),
        (mcp_route.routes, http.disable_mcp or http.disable_runs),
    )
    app.openapi = lambda: _document(app)  # type: ignore[method-assign]
    return app


def add_v1(app: FastAPI, http: Http) -> None:
    """Add the routes under /v1. They take a tenth of a second to make, so a server does this when it needs them."""
    from counterfoil.server.v1 import (
        actions,
        audit,
        callbacks,
        debugging,
        details,
        effect_background,
        inbox,
        ledger,
        lists,
        playground,
        questions,
        traces,
        undo,
    )

    _include(
        app,
        *((it.routes, False) for it in (lists, ledger, audit, actions, callbacks, inbox, undo)),
        *((it.routes, False) for it in (details, debugging, effect_background, playground, questions, traces)),
        (callbacks.signal_routes, False),
        *((it.histories, http.disable_threads) for it in (lists, debugging)),
        (actions.starts, http.disable_runs),
        (actions.forks, http.disable_runs or http.disable_threads),
    )


def _include(app: FastAPI, *routers: tuple[APIRouter, bool]) -> None:
    for router, is_off in routers:
        if not is_off:
            app.include_router(router, responses=_PROBLEMS)


def _document(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        document = get_openapi(title=app.title, version=app.version, routes=app.routes)
        problem = ProblemDetails.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= {**problem.pop("$defs"), "ProblemDetails": problem}
        document["components"]["securitySchemes"] = {"key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"}}
        for operation in (operation for path in document["paths"].values() for operation in path.values()):
            operation["security"] = [] if "health" in operation["tags"] else [{"key": []}]
            if events := operation["responses"].get("200", {}).get("content", {}).get("text/event-stream"):
                events["schema"] = _EVENT
        app.openapi_schema = document
    return app.openapi_schema
