"""What a request passes before it reaches a route: the loopback guard, CORS and the project's own app."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil.core.addresses import is_loopback
from counterfoil.core.errors import CounterfoilError, NotFound
from counterfoil.server.app import Routes
from counterfoil.server.auth.authentication import FOREIGN_COOKIES, Admitter
from counterfoil.server.http import problems
from counterfoil.server.http.custom_app import Custom
from counterfoil.server.http.problems import Refused
from counterfoil.server.manifest import Cors

HEALTH = ("/ok", "/ready")
# The SDK reads these, and a browser hides them unless it is told not to.
_EXPOSED = ("Location", "Content-Location", "Retry-After", "X-Pagination-Next", "X-Pagination-Total")


def _is_local(address: str) -> bool:
    with suppress(ValueError):
        return "@" not in address and is_loopback(urlsplit(address).hostname)
    return False


def _origins_of(options: Mapping[str, Any]) -> Cors:
    """Return the origins that a custom app's own CORS middleware allows."""
    origins = options.get("allow_origins", ())
    listed = [origins] if isinstance(origins, str) else list(origins)
    return Cors(allow_origins=listed, allow_origin_regex=options.get("allow_origin_regex"))


class OuterMiddleware:
    def __init__(self, admitter: Admitter, custom: Starlette | None) -> None:
        self._admitter, http = admitter, admitter.service.server_manifest.http
        self._routes = Routes(http, is_lazy=custom is None)  # A custom app's middleware can rewrite any path.
        routes = self._routes.app
        routes.state.admitter = admitter
        self._custom: ASGIApp = routes if custom is None else Custom(admitter, custom, routes)
        self._prefix, self._cors = http.mount_prefix.rstrip("/"), http.cors or Cors(allow_origins=["*"])
        self._inner: ASGIApp = self._route
        stack: list[Any] = custom.user_middleware if custom else []
        theirs = [_origins_of(it.kwargs) for it in stack if it.cls is CORSMiddleware]
        self._trusted = [self._cors, *theirs]
        if http.cors or not theirs:
            options = self._cors.model_dump(mode="json", include=set(Cors.model_fields))
            options["expose_headers"] += _EXPOSED
            self._inner = CORSMiddleware(self._route, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._custom(scope, receive, send)
            return
        headers = Headers(scope=scope)
        scope[FOREIGN_COOKIES] = "cookie" in headers and self._is_from_another_site(headers)
        try:
            await self._refuse_foreigners(headers)
        except CounterfoilError as error:
            await problems.response_to(error)(scope, receive, send)
            return
        await self._inner(scope, receive, send)

    def _is_from_another_site(self, headers: Headers) -> bool:
        """Return whether a page sent this that is neither the server's own nor named. A proxy may rewrite `Host`."""
        if (origin := headers.get("origin")) is None or headers.get("sec-fetch-site") == "same-origin":
            return False
        return origin.partition("://")[2] != headers.get("host") and not any(it.names(origin) for it in self._trusted)

    async def _refuse_foreigners(self, headers: Headers) -> None:
        """Refuse a foreign Host or Origin on an open server. Any page can reach loopback, if only by rebinding."""
        origin = headers.get("origin")
        is_foreign = not (origin is None or self._cors.names(origin) or _is_local(origin))
        header = "Host" if not _is_local(f"//{headers.get('host')}") else "Origin" if is_foreign else None
        if header is not None and await self._admitter.is_open():
            raise Refused(
                403,
                f"foreign_{header.lower()}",
                f"This server has no authentication, so it refuses a {header} that is not of this machine. "
                "Give it API keys with `counterfoil keys create`, or `auth` in langgraph.json.",
            )

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self._custom
        if self._prefix and f"{path}/".startswith(f"{self._prefix}/"):
            scope["root_path"], path = self._prefix, path.removeprefix(self._prefix)
        elif self._prefix and path not in HEALTH:  # A second path to a route would pass the project's checks of paths.
            app = problems.response_to(NotFound(f"This server's routes are under {self._prefix}."))
        await self._routes.load_for(path)
        await (self._routes.app if path in HEALTH else app)(scope, receive, send)
