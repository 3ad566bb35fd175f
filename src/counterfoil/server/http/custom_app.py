"""The project's own app. As under LangGraph's server, its routes come first and its middleware sees ours too.

It runs on the graphs' loop, since they may use what its lifespan opens. Our routes stay on the loop of HTTP.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.authentication import AuthCredentials
from starlette.routing import Match
from starlette.types import Message, Receive, Scope, Send

from counterfoil.core.errors import CounterfoilError
from counterfoil.engine.graph_loop import on
from counterfoil.server.auth.authentication import Admitter
from counterfoil.server.http import problems


class Custom:
    def __init__(self, admitter: Admitter, app: Starlette, routes: Starlette) -> None:
        self._admitter, self._app, self._routes = admitter, app, routes
        self._their_router, app.router.middleware_stack = app.router.middleware_stack, self._choose
        app.router.default = self._to_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop, channels = asyncio.get_running_loop(), (_from_elsewhere(receive), _from_elsewhere(send))
        await self._admitter.service.loops.run(lambda: self._app(scope, *channels))

    async def _choose(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Route a request once it is past the app's middleware, which may answer a preflight or add credentials."""
        if scope["type"] == "lifespan":
            await self._their_router(scope, receive, send)
            return
        found = _route_for(self._app, scope)
        if found is None and _route_for(self._routes, scope) is not None:  # Even if it has the path for another method.
            await self._to_routes(scope, receive, send)
        elif await self._needs_authentication():
            await self._to_theirs_if_known(scope, (found or {}).get("path_params", {}), receive, send)
        else:
            await self._their_router(scope, receive, send)

    async def _needs_authentication(self) -> bool:
        wanted = self._admitter.service.server_manifest.http.enable_custom_route_auth
        return not await on(self._loop, self._admitter.is_open) if wanted is None else wanted

    async def _to_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        channels = _from_elsewhere(receive), _from_elsewhere(send)
        await on(self._loop, partial(self._routes, dict(scope), *channels))

    async def _to_theirs_if_known(self, scope: Scope, path_params: Any, receive: Receive, send: Send) -> None:
        taken = deque[Message]()  # What `authenticate` reads of the body, the route still has to get.

        async def take() -> Message:
            taken.append(await receive())
            return taken[-1]

        async def receive_again() -> Message:
            return taken.popleft() if taken else await receive()

        admit = partial(self._admitter.admit_to_custom, {**scope, "path_params": path_params}, _from_elsewhere(take))
        try:
            caller = await on(self._loop, admit)
        except CounterfoilError as error:
            await problems.response_to(error)(scope, receive, send)
            return
        scope["user"], scope["auth"] = caller.user, AuthCredentials(sorted(caller.by.roles))
        await self._their_router(scope, receive_again, send)


def _route_for(app: Starlette, scope: Scope) -> Scope | None:
    matches = (route.matches(dict(scope)) for route in app.routes)
    return next((found for match, found in matches if match is Match.FULL), None)


def _from_elsewhere(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Wrap `function` so that it runs on the present event loop, whichever loop calls it."""
    loop = asyncio.get_running_loop()
    return lambda *arguments: on(loop, partial(function, *arguments))
