"""The project's own app. As under LangGraph's server, its routes come first and its middleware sees ours too.

It runs on the graphs' loop, since they may use what its lifespan opens. Our routes stay on the loop of HTTP.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import fastapi.routing
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.core.principal import refuse_confined
from counterfoil.engine.graph_loop import on
from counterfoil.gate.concurrency import setting
from counterfoil.runtime.project.manifest import Project
from counterfoil.server.auth.authentication import Admitter, custom_route_caller
from counterfoil.server.http import problems
from counterfoil.server.http.routing import CALLER

# Our routes that do not authenticate a caller as the others do.
_OPEN = ("", "info", "openapi.json", "asyncapi.json", "metrics", "console")


def load_app(project: Project, path: str) -> Starlette:
    app = project.load(path, "The custom app")
    if not isinstance(app, Starlette):
        raise InvalidInput(f"The custom app, {path}, must be a Starlette or FastAPI app.", code="bad_project")
    return app


def routes_of(app: Starlette) -> Iterator[Any]:
    """Yield an app's routes, with those of its included routers. Older FastAPIs put them all in one list."""
    yield from getattr(fastapi.routing, "iter_route_contexts", iter)(app.routes)


class Custom:
    def __init__(self, admitter: Admitter, app: Starlette, routes: Starlette) -> None:
        self._admitter, self._app, self._routes = admitter, app, routes
        self._their_router, app.router.middleware_stack = app.router.middleware_stack, self._choose
        app.router.default = self._to_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop, channels = asyncio.get_running_loop(), (_from_elsewhere(receive), _from_elsewhere(send))
        is_auth_first = self._admitter.service.server_manifest.http.middleware_order == "auth_first"
        app = self._authenticate_first if is_auth_first and scope["type"] != "lifespan" else self._app
        await self._admitter.service.loops.run(lambda: app(scope, *channels))

    async def _authenticate_first(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Keep unknown callers from the app's middleware, which may then count on `request.user`."""
        is_ours = self._is_ours(scope)
        if scope.get("method") == "OPTIONS" and "access-control-request-method" in Headers(scope=scope):
            is_guarded = False  # A browser sends no credentials with a preflight.
        elif not is_ours:
            is_guarded = await self._needs_authentication()
        elif scope["path"].removeprefix(scope.get("root_path", "")).removeprefix("/").partition("/")[0] in _OPEN:
            await self._to_routes(scope, receive, send)
            return
        else:
            is_guarded = scope["type"] == "http"  # Our WebSocket may be given its key in a message.
        if is_guarded:
            await self._if_known(self._app, self._routes if is_ours else self._app, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _choose(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Route a request once it is past the app's middleware, which may answer a preflight or add credentials."""
        if scope["type"] == "lifespan":
            await self._their_router(scope, receive, send)
            return
        if self._is_ours(scope):
            await self._to_routes(scope, receive, send)
        elif CALLER not in scope and await self._needs_authentication():
            await self._if_known(self._their_router, self._app, scope, receive, send)
        else:
            await self._their_router(scope, receive, send)

    def _is_ours(self, scope: Scope) -> bool:
        """Return whether only we have a route for the request. The app may have its path, for another method."""
        return not _has_route(self._app, scope) and _has_route(self._routes, scope)

    async def _needs_authentication(self) -> bool:
        wanted = self._admitter.service.server_manifest.http.enable_custom_route_auth
        return not await on(self._loop, self._admitter.is_open) if wanted is None else wanted

    async def _to_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        channels = _from_elsewhere(receive), _from_elsewhere(send)
        await on(self._loop, partial(self._routes, dict(scope), *channels))

    async def _if_known(self, app: ASGIApp, owner: Starlette, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate the caller, and pass the request on to `app` if that succeeds. `owner` has its route."""
        path_params = _path_params(owner, scope) if self._admitter.asks_for("path_params", "request", "scope") else {}
        taken = deque[Message]()  # What `authenticate` reads of the body, the route still has to get.

        async def take() -> Message:
            taken.append(await receive())
            return taken[-1]

        async def receive_again() -> Message:
            return taken.popleft() if taken else await receive()

        admit = partial(self._admitter.admit_to_custom, {**scope, "path_params": path_params}, _from_elsewhere(take))
        try:
            caller = await on(self._loop, admit)
            if owner is self._app:  # Its route may have the path of one that a service or an auditor can call.
                refuse_confined(caller.by)
        except CounterfoilError as error:
            await problems.response_to(error)(scope, receive, send)
            return
        scope["user"], scope["auth"] = caller.user, AuthCredentials(sorted(caller.by.roles))
        scope[CALLER] = caller
        with setting(custom_route_caller, caller):
            await app(scope, receive_again, send)


def _has_route(app: Starlette, scope: Scope) -> bool:
    return any(route.matches(dict(scope))[0] is Match.FULL for route in app.routes)


def _path_params(app: Starlette, scope: Scope) -> Any:
    """Return the parameters in the request's path. An included router matches without giving them, so it is opened."""
    matches = (route.matches(dict(scope)) for route in routes_of(app))
    return next((found.get("path_params", {}) for match, found in matches if match is Match.FULL), {})


def _from_elsewhere(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Wrap `function` so that it runs on the present event loop, whichever loop calls it."""
    loop = asyncio.get_running_loop()
    return lambda *arguments: on(loop, partial(function, *arguments))
