"""Leads the SDK's `get_client()` and `get_sync_client()`, when they are given no URL, to this process's server.

Left alone, the first needs LangGraph's own server, and the second calls whatever listens on a default port.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cache, partial
from types import FunctionType
from typing import Any, Protocol

import httpx
from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient, get_client, get_sync_client

from counterfoil.core.errors import CounterfoilError

# No request goes there, since these clients' transports open no connection.
_BASE_URL = "http://localhost"


class Exchange(Protocol):
    """A request that the server is answering. Any thread may use it."""

    def read(self) -> Future[Any]:
        """Return the next ASGI message of the response."""

    def close(self) -> None: ...


class LocalServer(Protocol):
    def send(self, request: httpx.Request, *, blocks: bool) -> Exchange:
        """Begin to answer a request whose body has been read. `blocks` says that this thread will wait."""


server: LocalServer | None = None
"""Set by a server or a worker as it starts."""


def _send(request: httpx.Request, *, blocks: bool) -> Exchange:
    if server is None:
        raise CounterfoilError(
            "A client with no URL calls the server that it runs in, and none is running in this process. Use it "
            "in a graph under `counterfoil serve` or `counterfoil worker`, or give it a server's url=.",
            code="no_server",
        )
    return server.send(request, blocks=blocks)


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[bytes]:
        message = {"more_body": True}
        while message.get("more_body"):
            message = self._exchange.read().result()
            yield _bytes_of(message)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        message = {"more_body": True}
        while message.get("more_body"):
            message = await asyncio.wrap_future(self._exchange.read())
            yield _bytes_of(message)

    def close(self) -> None:
        self._exchange.close()

    async def aclose(self) -> None:
        self.close()


def _bytes_of(message: Mapping[str, Any]) -> bytes:
    return bytes(message.get("body", b""))


class _Transport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Streams each response as it comes, which httpx's own transport for ASGI does not."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        exchange = _send(request, blocks=True)
        return _response(exchange.read().result(), exchange)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        exchange = _send(request, blocks=False)
        try:
            return _response(await asyncio.wrap_future(exchange.read()), exchange)
        except asyncio.CancelledError:
            exchange.close()
            raise


def _response(start: Mapping[str, Any], exchange: Exchange) -> httpx.Response:
    return httpx.Response(start["status"], headers=start.get("headers", ()), stream=_Body(exchange))


def _client(original: Callable[..., Any], kind: type, http: type, *, url: str | None = None, **options: Any) -> Any:
    if url is not None:
        return original(url=url, **options)
    key = options.get("api_key")
    headers = {**(options.get("headers") or {}), **({"x-api-key": key} if isinstance(key, str) else {})}
    return kind(http(base_url=_BASE_URL, transport=_Transport(), headers=headers, trust_env=False))


def _forward(*, _to: Callable[..., Any], **options: Any) -> Any:
    return _to(**options)


@cache
def install() -> None:
    """Change the two functions in place, since other modules may have imported them by name already."""
    function: Any
    for function, kind, http in (
        (get_client, LangGraphClient, httpx.AsyncClient),
        (get_sync_client, SyncLangGraphClient, httpx.Client),
    ):
        original = FunctionType(function.__code__, function.__globals__, function.__name__)
        original.__kwdefaults__, function.__wrapped__ = function.__kwdefaults__, original
        function.__code__, function.__kwdefaults__ = _forward.__code__, {"_to": partial(_client, original, kind, http)}
