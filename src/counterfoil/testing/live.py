"""Stopping a test's calls to real models, at the transports of the two HTTP libraries that their clients use."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

_MODEL_PATH = re.compile(r"(/completions|/v1/messages|/responses|/embeddings|:\w*[gG]enerateContent|/api/chat)$")
_FIRST_STEPS = ("connect_tcp.started", "send_request_headers.started")


def _is_live(request: Any) -> bool:
    with suppress(ValueError):
        if request.url.host == "localhost" or ipaddress.ip_address(request.url.host).is_loopback:
            return False
    return bool(request.method == "POST" and _MODEL_PATH.search(request.url.path))


@contextmanager
def stopped(refuse: Callable[[str], None]) -> Iterator[None]:
    """Call `refuse`, which may raise, with the address of each request to a real model, without its query.

    It is called from httpcore's `trace` extension, before each step of a real exchange. So a request that a mock such
    as respx answers from below the transport is left alone.
    """

    def guarded(send: Any, *, is_async: bool) -> Any:
        def handle(transport: Any, request: Any) -> Any:
            theirs = request.extensions.get("trace")

            def trace(event: str, details: Any) -> Any:
                if event.endswith(_FIRST_STEPS):
                    refuse(f"{request.url.host}{request.url.path}")
                return theirs and theirs(event, details)

            async def atrace(event: str, details: Any) -> None:
                if (pending := trace(event, details)) is not None:
                    await pending

            if _is_live(request):
                request.extensions = {**request.extensions, "trace": atrace if is_async else trace}
            return send(transport, request)

        return handle

    with ExitStack() as stack:
        for name in ("httpx", "httpx2"):
            with suppress(ModuleNotFoundError):
                library = import_module(name)
                for kind, method in (
                    (library.HTTPTransport, "handle_request"),
                    (library.AsyncHTTPTransport, "handle_async_request"),
                ):
                    stack.enter_context(
                        patch.object(kind, method, guarded(getattr(kind, method), is_async="async" in method))
                    )
        yield


def only_models(request: Any) -> Any:
    """Have cassetter record only requests to models. Others, as to a test's stand-in services, are really made."""
    from cassetter import SkipRecording

    if not _MODEL_PATH.search(urlsplit(request.uri).path):
        raise SkipRecording
    return request
