"""The routes of one server, and their OpenAPI document.

Importing a route builds its models, and all of them together would be a tenth of a server's start. So they come in
groups, and only those that a run needs are there at first. No two groups share a path, so their order decides nothing.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import cache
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
from counterfoil.server.sdk.routes import crons, runs, state, thread_stream, threads

Routers = Iterable[tuple[APIRouter, bool]]
"""Routers in the order in which they are tried, each with whether the project has turned it off."""
Group = Callable[[Http], Routers]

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


def _about(http: Http) -> Routers:
    return (health, False), (meta, http.disable_meta)


def _assistants(http: Http) -> Routers:
    from counterfoil.server.sdk.routes import assistants, graphs

    return (assistants.routes, http.disable_assistants), (graphs.routes, http.disable_assistants)


def _threads_and_runs(http: Http) -> Routers:
    return (
        *((it.routes, http.disable_threads) for it in (threads, state, thread_stream)),
        (crons.routes, http.disable_runs),  # Ahead of the runs', where `crons` would pass for an id.
        (runs.routes, http.disable_runs),
    )


def _others(http: Http) -> Routers:
    from counterfoil.server.mcp import route as mcp
    from counterfoil.server.ops import console, metrics
    from counterfoil.server.sdk.routes import store
    from counterfoil.server.websocket import route as live

    return (
        (store.routes, http.disable_store),
        (live.documents, http.disable_meta),
        (metrics.routes, http.disable_meta),
        (console.routes, http.disable_ui),
        (mcp.routes, http.disable_mcp or http.disable_runs),
    )


def _v1(http: Http) -> Routers:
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
    from counterfoil.server.websocket import route as live

    return (
        *((it.routes, False) for it in (live, lists, ledger, audit, actions, callbacks, inbox, undo)),
        *((it.routes, False) for it in (details, debugging, effect_background, playground, questions, traces)),
        (callbacks.signal_routes, False),
        *((it.histories, http.disable_threads) for it in (lists, debugging)),
        (actions.starts, http.disable_runs),
        (actions.forks, http.disable_runs or http.disable_threads),
    )


_GROUPS = (_about, _assistants, _threads_and_runs, _others, _v1)
# By the first segment of a path.
_GROUP_OF: dict[str, Group] = {
    **dict.fromkeys(("", "ok", "ready", "info", "openapi.json"), _about),
    **dict.fromkeys(("threads", "runs"), _threads_and_runs),
    "assistants": _assistants,
    "v1": _v1,
}


class Routes:
    """An app, to which each group of routes is added when a request first needs it."""

    def __init__(self, http: Http, *, is_lazy: bool) -> None:
        self._http, self._added = http, set[Group]()
        self._loading = asyncio.Lock()
        self.app = FastAPI(
            title="Counterfoil",
            version=version("counterfoil"),
            openapi_url=None if http.disable_meta else "/openapi.json",
            docs_url=None,  # Both pages load their scripts from other people's hosts.
            redoc_url=None,
            redirect_slashes=False,
        )
        problems.install(self.app)
        self._document = cache(lambda: _document(routes_for(http) if is_lazy else self.app))
        self.app.openapi = self._document  # type: ignore[method-assign]
        for group in (_about, _threads_and_runs) if is_lazy else _GROUPS:
            self._add(group, group(http))

    async def load_for(self, path: str) -> None:
        """Load what a request for the path needs. That is done in a thread, so that open streams go on."""
        segment = path.removeprefix("/").partition("/")[0].removesuffix("\n")  # A route's `$` lets that pass.
        if segment == "openapi.json" and self.app.openapi_url:
            async with self._loading:
                await asyncio.to_thread(self._document)
        elif (group := _GROUP_OF.get(segment, _others)) not in self._added:
            async with self._loading:
                if group not in self._added:
                    self._add(group, await asyncio.to_thread(group, self._http))

    def _add(self, group: Group, routers: Routers) -> None:
        for router, is_off in routers:
            if not is_off:
                self.app.include_router(router, responses=_PROBLEMS)
        self._added.add(group)


def routes_for(http: Http) -> FastAPI:
    """Return an app with all of its routes."""
    return Routes(http, is_lazy=False).app


def _document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    problem = ProblemDetails.model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= {**problem.pop("$defs"), "ProblemDetails": problem}
    document["components"]["securitySchemes"] = {"key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"}}
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        operation["security"] = [] if "health" in operation["tags"] else [{"key": []}]
        if events := operation["responses"].get("200", {}).get("content", {}).get("text/event-stream"):
            events["schema"] = _EVENT
    return document
