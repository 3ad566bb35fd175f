"""One connection to a server: for stdio, one process. Everything here runs on the background loop."""

import asyncio
import contextvars
import json
import logging
import os
import sys
import threading
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx2
from fastmcp import Client
from fastmcp.client.transports import ClientTransport, SSETransport, StdioTransport, StreamableHttpTransport
from mcp import MCPError, types

from counterfoil.core.errors import InvalidInput, describe
from counterfoil.mcp import background, pins
from counterfoil.mcp.exchange import Exchange
from counterfoil.mcp.files.config import Server
from counterfoil.mcp.pins import Pin

log = logging.getLogger("counterfoil.mcp")

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_LINE_BYTES = 64 * 1024
_CROSSINGS = 3
# Far above the limit on results, since a result that cannot even be read leaves its effect unknown.
_EVENT_BYTES = 32 * 1024 * 1024
_CONNECT_SECONDS = 30
_DISMISSED = types.ElicitResult(action="cancel")

# The SDK makes a request, and handles what comes back on its HTTP stream, in the context of its sender.
_calling: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("counterfoil_mcp_call", default=None)


class Connection:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._said: deque[str] = deque(maxlen=3)
        self._client: Client[Any] | None = None
        self._http_status: int | None = None
        self._calls: set[Exchange] = set()
        self._questions, self._has_strays = 0, False
        self._changed, self._alone = asyncio.Condition(), asyncio.Lock()
        self.users, self.is_retired = 0, False

    async def open(self) -> None:
        address, settings = self._server.address, self._server.settings
        with ExitStack() as files:
            transport: ClientTransport
            if address.transport == "stdio":
                reading, writing = os.pipe()
                errors = files.enter_context(os.fdopen(writing, "w"))
                threading.Thread(target=self._listen, args=(reading,), name="counterfoil-mcp-log", daemon=True).start()
                guarded = ["-I", "-S", _SUPERVISOR, str(os.getpid()), json.dumps(list(address.env)), *address.command]
                transport = StdioTransport(sys.executable, guarded, address.env, address.cwd, log_file=errors)
            elif address.transport == "sse":
                transport = SSETransport(address.url, address.headers, address.auth, httpx_client_factory=self._http)
            else:
                transport = StreamableHttpTransport(
                    address.url, address.headers, address.auth, self._http, max_sse_event_size=_EVENT_BYTES
                )
            self._client = Client(
                transport,
                mode=settings.protocol,
                elicitation_handler=self._elicit if settings.questions else None,
                message_handler=self._note,
                init_timeout=0,
            )
            # In a context of its own, or the session would keep alive whichever run happened to open it.
            await asyncio.create_task(self._client.__aenter__(), context=contextvars.Context())  # type: ignore[no-untyped-call]

    async def close(self) -> None:
        if self._client is not None:
            with suppress(Exception):
                await self._client.close()  # type: ignore[no-untyped-call]
            with suppress(Exception):  # After a failed handshake that raises first, and leaves the process running.
                await self._client.transport.close()

    def _http(
        self, headers: dict[str, str] | None = None, timeout: object = None, auth: Any = None, **_: Any
    ) -> httpx2.AsyncClient:
        """Make an HTTP client with no time limit on reading, since each request has a deadline of its own."""
        limit = httpx2.Timeout(_CONNECT_SECONDS, read=None)
        hooks: dict[str, list[Any]] = {"request": [self._forget_status], "response": [self._note_status]}
        return httpx2.AsyncClient(headers=headers, auth=auth, timeout=limit, event_hooks=hooks)

    async def _forget_status(self, request: httpx2.Request) -> None:
        """Clear the last status. `auth` may send a refused request again, and the refusal says nothing of that."""
        self._http_status = None
        if (call := _calling.get()) is not None:
            call.http_status = None

    async def _note_status(self, response: httpx2.Response) -> None:
        """Note an HTTP error's status, since the SDK reports every HTTP error as an internal one."""
        if response.is_error and response.request.method == "POST":
            self._http_status = response.status_code
            call = _calling.get()  # Its context also posts answers and cancellations.
            if call is not None and b'"method":"tools/call"' in (await response.request.aread())[:100]:
                call.http_status = response.status_code

    def _listen(self, descriptor: int) -> None:
        """Pass the server's standard error on to our log, with its secrets hidden."""
        with os.fdopen(descriptor, errors="replace") as stream:
            for line in iter(lambda: stream.readline(_LINE_BYTES), ""):
                if text := self._server.private.hidden_in(line.strip()):
                    self._said.append(text[:300])
                    log.info("%s: %r", self._server.name, text)

    async def _note(self, message: object) -> None:
        if isinstance(message, Exception):
            self._said.append("(something that is not JSON-RPC)")

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        why = "It did not answer in time" if isinstance(error, TimeoutError) else describe(error).partition("\n")[0]
        said = f". It last said: {' | '.join(self._said)}" if self._said else ""
        status = f" (HTTP {self._http_status})" if self._http_status else ""
        return str(self._server.private.hidden_in(why)[:500].removesuffix(".") + status + said)

    async def listing(self) -> dict[str, Pin]:
        assert self._client is not None
        background.censor_logs()
        tools = await self._client.list_tools(cache_mode="bypass")
        return {tool.name: self._server.credentials.hidden_in(pins.of(tool)) for tool in tools}

    async def call(self, exchange: Exchange) -> types.CallToolResult:
        result = await self._call(exchange)
        crossings = 0
        while exchange.is_crossed:
            if crossings == _CROSSINGS or (exchange.has_begun and exchange.meta):
                raise InvalidInput("It asked questions while several calls were under way, without saying about which.")
            crossings += 1
            async with self._alone:
                result = await self._call(exchange)
        return result

    async def _call(self, exchange: Exchange) -> types.CallToolResult:
        assert self._client is not None
        self._calls.add(exchange)
        token = _calling.set(exchange)
        try:
            return await exchange.run(self._client.session)
        except asyncio.CancelledError:
            self._has_strays = True
            raise
        except MCPError:
            if exchange.unanswered or exchange.is_crossed:  # Which is how some servers take a dismissed question.
                return types.CallToolResult(content=[])
            raise
        finally:
            _calling.reset(token)
            self._calls.discard(exchange)
            async with self._changed:
                self._changed.notify_all()

    async def _elicit(self, message: str, kind: object, params: types.ElicitRequestParams, context: object) -> Any:
        """Answer a question that the older protocol asks in mid-call. Only an HTTP stream says which call it is about.

        Otherwise, wait until only askers are left.
        """
        if (owner := _calling.get()) is not None:
            answers = owner.answers([params]) if owner in self._calls and not owner.is_crossed else None
            return (answers or [_DISMISSED])[0]
        async with self._changed:
            self._questions += 1
            self._changed.notify_all()
            try:
                await self._changed.wait_for(lambda: self._questions >= len(self._calls) or self._all_crossed())
                calls = list(self._calls)
                if self._has_strays or not calls:  # It may be about a call that was given up.
                    self.is_retired = True
                    raise RuntimeError("The client cannot tell which call this question is about. Call again.")
                if len(calls) == 1 and not calls[0].is_crossed:
                    return (calls[0].answers([params]) or [_DISMISSED])[0]
                for call in calls:  # One tool may have asked twice, while another is doing its work.
                    call.is_crossed = True
                    call.has_begun |= any(other.name != call.name for other in calls)
                return _DISMISSED
            finally:
                self._questions -= 1

    def _all_crossed(self) -> bool:
        return all(call.is_crossed for call in self._calls)
