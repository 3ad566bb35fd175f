"""What a request passes before it reaches a route: the loopback guard, CORS and the project's own app."""

import asyncio
import ipaddress
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.authentication import AuthCredentials
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil.core.errors import CounterfoilError
from counterfoil.server import problems
from counterfoil.server.hosting import Cors
from counterfoil.server.loops import on
from counterfoil.server.problems import Refused
from counterfoil.server.routing import Door

HEALTH = ("/ok", "/ready")
# The SDK reads these, and a browser hides them unless it is told not to.
_EXPOSED = ("Location", "Content-Location", "Retry-After", "X-Pagination-Next", "X-Pagination-Total")


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _is_local(address: str) -> bool:
    with suppress(ValueError):
        return "@" not in address and is_loopback(urlsplit(address).hostname)
    return False


class Front:
    def __init__(self, door: Door, routes: ASGIApp, custom: Starlette | None) -> None:
        self._door, self._routes, self._custom = door, routes, custom
        self._http = http = door.service.hosting.http
        self._prefix, self._cors = http.mount_prefix.rstrip("/"), http.cors or Cors(allow_origins=["*"])
        self._inner: ASGIApp = self._route
        if http.cors or not (custom and any(it.cls is CORSMiddleware for it in custom.user_middleware)):  # type: ignore[comparison-overlap]
            options = self._cors.model_dump(mode="json", include=set(Cors.model_fields))
            options["expose_headers"] += _EXPOSED
            self._inner = CORSMiddleware(self._route, **options)
        if custom is not None:  # As under LangGraph's server: its routes come first, and its middleware sees ours.
            custom.router.default = self._back_to_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._loop = asyncio.get_running_loop()
            await (self._enter_custom if self._custom else self._routes)(scope, receive, send)
            return
        try:
            await self._refuse_foreigners(Headers(scope=scope))
        except CounterfoilError as error:
            await problems.response_to(error)(scope, receive, send)
            return
        if self._prefix and f"{scope['path']}/".startswith(f"{self._prefix}/"):
            scope["root_path"] = self._prefix
        await self._inner(scope, receive, send)

    async def _refuse_foreigners(self, headers: Headers) -> None:
        """Any page in the user's browser can reach a loopback port, directly or by a name that it rebinds."""
        origin, pattern = headers.get("origin"), self._cors.allow_origin_regex
        is_named = origin != "*" and (
            origin in self._cors.allow_origins or (pattern and pattern.fullmatch(origin or ""))
        )
        is_foreign = not (origin is None or is_named or _is_local(origin))
        header = "Host" if not _is_local(f"//{headers.get('host')}") else "Origin" if is_foreign else None
        if header is not None and await self._door.identities.is_open():
            raise Refused(
                403,
                f"foreign_{header.lower()}",
                f"This server has no authentication, so it refuses a {header} that is not of this machine. "
                "Give it API keys with `counterfoil keys create`, or `auth` in langgraph.json.",
            )

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._custom is None or scope["path"].removeprefix(self._prefix) in HEALTH:
            await self._routes(scope, receive, send)
            return
        if self._http.enable_custom_route_auth:
            try:
                caller = await self._door.admit(HTTPConnection(scope))
            except CounterfoilError as error:
                await problems.response_to(error)(scope, receive, send)
                return
            scope["user"], scope["auth"] = caller.user, AuthCredentials(sorted(caller.by.roles))
        await self._enter_custom(scope, receive, send)

    async def _enter_custom(self, scope: Scope, receive: Receive, send: Send) -> None:
        """On the graphs' loop, since they may use what its lifespan opens."""
        custom, channels = self._custom, (_from_elsewhere(receive), _from_elsewhere(send))
        assert custom is not None
        await self._door.service.loops.run(lambda: custom(scope, *channels))

    async def _back_to_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        channels = _from_elsewhere(receive), _from_elsewhere(send)
        await on(self._loop, _awaited(self._routes, scope, *channels))


async def _awaited(function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    return await function(*arguments)


def _from_elsewhere(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """It runs on the present loop, whichever calls it."""
    loop = asyncio.get_running_loop()
    return lambda *arguments: on(loop, _awaited(function, *arguments))
