"""Answers the requests that a project's own code makes through a client with no URL.

They pass the same middleware, routes and `Auth` handlers as any other. Only authentication differs: code in a run
is that run's requester, and code in a custom route is that route's caller, whatever credentials either sends.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import anyio
import httpx
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.core.errors import Conflict, CounterfoilError, NotFound
from counterfoil.engine import event_loop
from counterfoil.gate.concurrency import running_loop
from counterfoil.gate.current import Current, current, is_in_run
from counterfoil.graph.loading.auth_user import User
from counterfoil.graph.loading.run_config import Settings
from counterfoil.server.auth.authentication import KNOWN_CALLER, Caller, custom_route_caller, is_authenticating
from counterfoil.server.http import problems
from counterfoil.server.http.local_replays import Creation, creation_in
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, sdk_runs

log = logging.getLogger("counterfoil")

_THREAD = re.compile(r"/threads/([^/]+)")
_WAIT = re.compile(r"/threads/(?P<thread>[^/]+)/runs/(?:wait|stream|(?P<sdk_run>[^/]+)/join)$")
# How far a response may get ahead of its reader.
_AHEAD = 16


class LocalRequests:
    def __init__(self, service: Service, app: ASGIApp, state: Mapping[str, Any]) -> None:
        """Set up on the loop of HTTP. `state` is what the custom app's lifespan yields."""
        self._service, self._app, self._state, self._loop = service, app, state, asyncio.get_running_loop()
        self._prefix = service.server_manifest.http.mount_prefix.rstrip("/")

    def send(self, request: httpx.Request, *, blocks: bool) -> "_Exchange":
        if blocks and running_loop() in (self._loop, self._service.loops.shared):
            raise CounterfoilError(
                "get_sync_client() was used in async code, where it would block the event loop that has to answer "
                "it. Await get_client() there, or make the function a plain `def`.",
                code="bad_client",
            )
        if is_authenticating.get():  # Its request would have to be authenticated in turn, without end.
            raise CounterfoilError(
                "An authenticate function cannot use a client with no URL, since it has no user yet.", code="bad_client"
            )
        run, scope = current() if is_in_run() else None, self._scope_of(request)
        creation = creation_in(request, scope["path"].removeprefix(self._prefix), run) if run else None
        answer = partial(self._answer, run, custom_route_caller.get(), creation)
        return _Exchange(self._loop, answer, scope, request.content)

    def _scope_of(self, request: httpx.Request) -> Scope:
        target, _, query = request.url.raw_path.decode().partition("?")
        if not f"{target}/".startswith(f"{self._prefix}/"):
            target = self._prefix + target
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": request.method,
            "root_path": "",
            "path": unquote(target),
            "raw_path": target.encode(),
            "query_string": query.encode(),
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "client": None,
            "server": None,
            "state": dict(self._state),
        }

    async def _answer(
        self,
        run: Current | None,
        caller: Caller | None,
        creation: Creation | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        path = scope["path"]
        try:
            if run is not None:
                has_auth = self._service.auth is not None
                caller = await self._service.read(partial(_requester, run=run, path=path, has_auth=has_auth))
                if creation is not None:
                    caller = replace(caller, planned=await creation.plan(self._service))
            elif caller is not None:
                await self._service.read(caller.require_key)
        except CounterfoilError as error:
            await problems.response_to(error)(scope, receive, send)
            return

        async def send_and_lend(message: Message) -> None:
            if run is not None and message["type"] == "http.response.start" and message["status"] < 300:
                location = unquote(Headers(raw=message["headers"]).get("content-location", path))
                if named := _THREAD.search(location):
                    self._service.loans.lend(run.run_id, run.principal.tenant, named[1])
            if creation is not None and message["type"] == "http.response.start" and message["status"] >= 400:
                await creation.give_back(self._service, message["status"])
            await send(message)

        scope[KNOWN_CALLER] = caller and replace(caller, authenticate_again=None)
        await self._app(scope, receive, send_and_lend)


def _requester(tx: Tx, run: Current, path: str, *, has_auth: bool) -> Caller:
    """Return who asked for the run, as they were authenticated then. Refuse a wait that could never end."""
    try:
        record, by = runs.get(tx, run.run_id), run.principal
    except NotFound:  # It is that of an `App` on another database.
        raise Conflict("This run is not one of this server's. Give its client a url=.", code="no_server") from None
    origin = Settings.unpack(record.settings).origin
    user = origin["user"] if origin else None
    if user is None and has_auth:  # The library began the run. Handlers are asked only about a caller with a user.
        user = {"identity": by.id, "permissions": sorted(by.roles), "tenant": by.tenant}
    caller = Caller(by, User(user) if user else None, origin.get("key_id") if origin else None)
    caller.require_key(tx)
    if (wait := _WAIT.search(path)) and wait["thread"] == run.thread:
        joined = sdk_runs.find(tx, wait["sdk_run"])
        if wait["sdk_run"] is None or (joined and joined.phase in ("pending", "running")):
            raise Conflict(
                "A run cannot wait for a run on its own thread, which has to wait for it. Use another thread, or "
                "runs.create, which does not wait.",
                code="thread_busy",
            )
    return caller


class _Exchange:
    """One request to an ASGI app on `loop`, whose response any other thread can read."""

    def __init__(self, loop: asyncio.AbstractEventLoop, app: ASGIApp, scope: Scope, body: bytes) -> None:
        self._loop, self._has_left = loop, asyncio.Event()
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._writer, self._reader = anyio.create_memory_object_stream[Message](_AHEAD)
        self._task = self._submit(partial(self._answer, app, scope))

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        # In an empty context, or a run that the request begins would inherit that of the run which sent it.
        return Context().run(event_loop.submit, self._loop, work)

    async def _answer(self, app: ASGIApp, scope: Scope) -> None:
        with self._writer:
            try:
                await app(scope, self._receive, self._send)
            except Exception:
                log.exception("Could not answer %s %s", scope["method"], scope["path"])

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._has_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        with suppress(anyio.BrokenResourceError):
            await self._writer.send(message)

    def read(self) -> Future[Any]:
        async def read() -> Message:
            try:
                return await self._reader.receive()
            except (anyio.EndOfStream, anyio.ClosedResourceError):
                self.close()
                raise httpx.ReadError("The server ended its response early.") from None

        return self._submit(read)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._has_left.set)
        self._loop.call_soon_threadsafe(self._reader.close)
