"""Authentication: finding out who is calling. Nothing in a request's body has a say in that.

A token is put to the project's own `Auth`, or else is an API key. With single sign-on, a request that has no token
may have a session. With none of the three, whoever reaches the loopback address is the OS user with every role.
"""

import asyncio
import inspect
import logging
import traceback
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from langgraph_sdk import Auth
from limits import parse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Receive, Scope

from counterfoil.core.errors import CounterfoilError, Forbidden, InvalidInput
from counterfoil.core.principal import Principal, restored, stored_roles, superuser
from counterfoil.core.values import checked_id
from counterfoil.gate.concurrency import setting
from counterfoil.graph.langgraph_internals import authenticator_of
from counterfoil.graph.loading.auth_user import User
from counterfoil.graph.streaming import plain_json
from counterfoil.runtime.project.manifest import Project, os_user
from counterfoil.server.auth import confinement
from counterfoil.server.auth.rate_limit import RateLimit
from counterfoil.server.http.problems import Refused, too_many
from counterfoil.server.http.request_body import CheckedRequest
from counterfoil.server.service import Service
from counterfoil.server.sso.sessions import Sessions
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import api_keys
from counterfoil.store.schema import KeyRecord

log = logging.getLogger("counterfoil")

T = TypeVar("T")

_PARAMETERS: dict[str, Callable[[HTTPConnection], Any]] = {
    "request": lambda request: request,
    "scope": lambda request: request.scope,
    "path": lambda request: request.scope["path"],  # `request.url` would end it at an encoded question mark.
    "method": lambda request: request.scope.get("method"),
    "path_params": lambda request: request.path_params,
    "query_params": lambda request: dict(request.query_params),
    "headers": lambda request: dict(request.headers.raw),
    "authorization": lambda request: request.headers.get("authorization"),
    "body": lambda request: request.scope.get("counterfoil.body"),
}
_USER_FIELDS = ("identity", "display_name", "is_authenticated", "permissions", "tenant")
_CREDENTIALS = ("authorization", "x-api-key", "cookie")
# A field of a session's user. It is stored with their runs, so it also marks what those ask of the server.
_BY_SESSION = "single_sign_on"

FOREIGN_COOKIES = "counterfoil.foreign_cookies"
"""True in the scope of a request that another site's page made with the user's cookies."""
KNOWN_CALLER = "counterfoil.known_caller"
"""In the scope of a request that the project's own code made, the `Caller` for whom that code is running."""


@dataclass(frozen=True)
class Planned:
    """The id of something that a run asks its own server to make."""

    id: str
    is_replay: bool
    """It was asked for before, so it may exist."""


@dataclass(frozen=True)
class Caller:
    by: Principal
    user: User | None = None
    key_id: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """The request headers that the project wants in a run's `configurable`."""
    authenticate_again: Callable[[], Awaitable["Caller"]] | None = field(default=None, compare=False, repr=False)
    """Authenticates the same request again, to learn if its session, or an `Auth`'s token, has ended."""
    planned: tuple[Planned, ...] = ()
    """One for each thing that the request makes, if it comes from a run."""

    @property
    def is_replaying(self) -> bool:
        return any(it.is_replay for it in self.planned)

    def new_id(self) -> str:
        """Return the id for what the request makes."""
        return self.planned[0].id if self.planned else str(uuid.uuid4())

    @property
    def user_fields(self) -> dict[str, Any] | None:
        return None if self.user is None else dict(plain_json.plain(dict(self.user)))

    def is_locked_out(self, tx: Tx) -> bool:
        """Return whether the caller's key has since ended, which matters to whatever outlasts a request."""
        return api_keys.status_of(tx, self.key_id) in api_keys.ENDED

    def require_key(self, tx: Tx) -> None:
        if (status := api_keys.status_of(tx, self.key_id)) == "expired":
            raise _expired()
        if status == "revoked":
            raise Refused(401, "unauthenticated", "That API key has been revoked. Connect again with another.")

    def refuse_session(self, what: str) -> None:
        """Refuse a signed-in person something that acts in their name later, when the provider cannot be asked."""
        if self.user is not None and self.user.get(_BY_SESSION) is True:
            why = f"{what} would keep your rights after your session has ended. Use an API key or a token for it."
            raise Forbidden(why, code="outlives_session")

    def stored(self) -> dict[str, Any]:
        return {"by": [self.by.id, self.by.tenant, stored_roles(self.by)], "user": self.user_fields}

    @classmethod
    def restored(cls, stored: Mapping[str, Any], key_id: str | None) -> Self:
        return cls(restored(*stored["by"]), stored["user"] and User(stored["user"]), key_id)


custom_route_caller: ContextVar[Caller | None] = ContextVar("counterfoil_custom_route_caller", default=None)
is_authenticating: ContextVar[bool] = ContextVar("counterfoil_is_authenticating", default=False)


def load_auth(project: Project, path: str) -> Auth:
    auth = project.load(path, "The project's auth")
    if not isinstance(auth, Auth) or authenticator_of(auth) is None:
        why = "must be a langgraph_sdk.Auth with an @auth.authenticate function"
    elif unknown := [name for name, it in _wanted(auth).items() if name not in _PARAMETERS and it.default is it.empty]:
        why = f"has an authenticate function that needs {unknown[0]!r}. It can take {', '.join(_PARAMETERS)}"
    else:
        return auth
    raise InvalidInput(f"The project's auth, {path}, {why}.", code="bad_project")


def _wanted(auth: Auth) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(authenticator_of(auth)).parameters
    return {name: it for name, it in parameters.items() if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}


class Admitter:
    """Authenticates each request's caller, and applies their tenant's rate limit."""

    def __init__(self, service: Service) -> None:
        # Known from the start, so that a health check by the server's public name never waits on the database.
        self.service, self._has_keys = service, service.db.read(api_keys.are_in_use)
        self._wanted = [name for name in _wanted(service.auth) if name in _PARAMETERS] if service.auth else []
        self.sessions = Sessions(service, service.sso) if service.sso else None
        self._limit = service.link or RateLimit(service.options.rate)

    async def admit(self, request: HTTPConnection) -> Caller:
        caller = await self.authenticate(request)
        if wait := await self._limit.count(caller.by.tenant):
            rate = parse(self.service.options.rate)
            message = f"This tenant has passed its rate of requests, {rate}. Wait, and send this one again."
            raise too_many("rate_limited", message, wait)
        return caller

    async def admit_to_custom(self, scope: Scope, receive: Receive) -> Caller:
        """Admit a request to the project's own app, whose routes may take a body of any kind and size."""
        if scope["type"] != "http":
            return await self.admit(HTTPConnection(scope))
        request = CheckedRequest(scope, receive)
        if self.asks_for("body"):
            with suppress(CounterfoilError, ClientDisconnect):
                await request.json()
        return await self.admit(request)

    def asks_for(self, *parameters: str) -> bool:
        return any(name in self._wanted for name in parameters)

    async def is_open(self) -> bool:
        if self.service.auth or self.sessions or self._has_keys:
            return False
        self._has_keys |= await self.service.peek(api_keys.are_in_use)
        return not self._has_keys

    async def authenticate(self, request: HTTPConnection) -> Caller:
        caller = await self._identify(request)
        require_expected(request, caller.by.id, caller.by.tenant)
        confinement.confine(caller.by, request.scope)
        return caller

    async def _identify(self, request: HTTPConnection) -> Caller:
        known: Caller | None = request.scope.get(KNOWN_CALLER)
        if known is not None:
            return replace(known, headers=self._configurable(request))
        try:
            caller = await self._by_session(request)
        except Refused as refusal:
            if self.service.auth is not None:  # It may know the caller by a cookie of its own.
                with suppress(Refused):
                    return await self._by_token(request)
            raise refusal
        return caller or await self._by_token(request)

    async def _by_session(self, request: HTTPConnection) -> Caller | None:
        if self.sessions is None or any(_tokens_in(request)) or (session := await self.sessions.of(request)) is None:
            return None
        by = Principal(session.user, session.tenant, session.roles)
        user = User({"identity": by.id, "permissions": session.roles, "tenant": by.tenant, _BY_SESSION: True})
        return Caller(by, user, None, self._configurable(request), partial(self.authenticate, request))

    async def _by_token(self, request: HTTPConnection) -> Caller:
        if self.service.auth is not None:
            if request.scope.get(FOREIGN_COOKIES):
                raise Refused(
                    403,
                    "foreign_origin",
                    "A page of another origin cannot call this server with cookies. Name it in langgraph.json, under "
                    "http.cors.allow_origins. `*` does not count.",
                )
            by, user = await self._ask_project(self.service.auth, request)
            return Caller(by, user, None, self._configurable(request), partial(self.authenticate, request))
        # The SDK sends any LangSmith key that it finds in the environment, so other text is as good as none.
        text = next((it for it in _tokens_in(request) if it.startswith(api_keys.PREFIX)), None)
        if text is None and await self.is_open():
            return Caller(superuser(os_user()), headers=self._configurable(request))
        if text is None:
            raise _unknown(
                "This server needs an API key, as `X-Api-Key` or as a bearer token. "
                "`counterfoil keys create` makes one."
            )
        key = await self.service.peek(partial(_active_key, text=text))
        user = User({"identity": key.user, "permissions": key.roles, "tenant": key.tenant})
        return Caller(Principal(key.user, key.tenant, key.roles), user, key.id, self._configurable(request))

    async def _ask_project(self, auth: Auth, request: HTTPConnection) -> tuple[Principal, User]:
        function = authenticator_of(auth)
        arguments = {name: _PARAMETERS[name](request) for name in self._wanted}

        async def authenticate() -> tuple[Principal, User]:
            is_async = inspect.iscoroutinefunction(function)
            given = function(**arguments) if is_async else await asyncio.to_thread(function, **arguments)
            user = _user_from(await given if inspect.isawaitable(given) else given)
            if not user.get("is_authenticated", True):
                raise _unknown("The project's authentication did not accept this request.")
            tenant = checked_id(user.get("tenant", "default"), "The user's tenant")
            return Principal(checked_id(user.get("identity"), "The user's identity"), tenant, user["permissions"]), user

        with setting(is_authenticating, True):
            return await call_project(self.service, authenticate, _unknown("This request could not be authenticated."))

    def _configurable(self, request: HTTPConnection) -> dict[str, str]:
        wanted = self.service.server_manifest.http.configurable_headers

        def is_among(name: str, patterns: list[str]) -> bool:  # A credential passes only if it is named in full.
            return any(
                name == it.lower() or (name not in _CREDENTIALS and fnmatchcase(name, it.lower())) for it in patterns
            )

        headers = request.headers.items() if wanted.includes else ()
        return {
            name: value
            for name, value in headers
            if is_among(name, wanted.includes) and not any(fnmatchcase(name, it.lower()) for it in wanted.excludes)
        }


def _tokens_in(request: HTTPConnection) -> tuple[str, str]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return request.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""


def _active_key(tx: Tx, text: str) -> KeyRecord:
    key = api_keys.find(tx, text)
    status = key and api_keys.status(tx, key)
    if status == "expired":
        raise _expired()
    if key is None or status != "active":
        raise _unknown("That API key is not valid, or has been revoked, or suspended by a restore.")
    return key


def require_expected(request: HTTPConnection, user: str, tenant: str) -> None:
    """Refuse a page that shows one person's name, once another tab has given the browser someone else's cookie."""
    expected = request.headers.get("counterfoil-expected-user")
    if expected is not None and [*map(unquote, expected.split("/"))] != [tenant, user]:
        raise Forbidden("Someone else has signed in on this browser, so nothing was done.", code="other_user")


async def call_project(service: Service, function: Callable[[], Awaitable[T]], otherwise: CounterfoilError) -> T:
    """Call the project's auth. Any unexpected error raises `otherwise`, since bad credentials are often the cause."""
    try:
        return await service.loops.run(function)
    except Refused:
        raise
    except (Auth.exceptions.HTTPException, HTTPException) as error:
        code = {401: "unauthenticated", 403: "forbidden"}.get(error.status_code, "refused")
        raise Refused(error.status_code, code, str(error.detail), error.headers) from None
    except Exception as error:
        if isinstance(error, CounterfoilError):
            log.warning("The project's auth cannot be followed. %s", error)
        elif not isinstance(error, AssertionError):  # Its message is left out, since that often holds the token.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            log.warning(
                "The project's auth raised %s at %s, line %s.", type(error).__name__, frame.filename, frame.lineno
            )
        raise otherwise from None


def _user_from(given: Any) -> User:
    if isinstance(given, str):
        given = {"identity": given}
    if isinstance(given, Mapping):
        fields, original = dict(given), None
    else:
        own = {name: value for name, value in getattr(given, "__dict__", {}).items() if not name.startswith("_")}
        fields, original = own | {name: getattr(given, name) for name in _USER_FIELDS if hasattr(given, name)}, given
    return User({**fields, "permissions": fields.get("permissions") or []}, original)


def _expired() -> Refused:
    message = "That API key has expired. An operator can make another with `counterfoil keys create`."
    return Refused(401, "key_expired", message, {"WWW-Authenticate": "Bearer"})


def _unknown(message: str) -> Refused:
    return Refused(401, "unauthenticated", message, {"WWW-Authenticate": "Bearer"})
