"""HTTP requests to a server. Every failure becomes a `CounterfoilError`, whose message never holds the API key."""

import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from counterfoil.cli.backends.base import KEY
from counterfoil.cli.exits import ServerFault
from counterfoil.core.addresses import is_loopback
from counterfoil.core.errors import Conflict, CounterfoilError, Forbidden, InvalidInput, NotFound, Unavailable

T = TypeVar("T")

_CONNECT_SECONDS = 10
# Longer than the server's own patience with its database, so that its 503 arrives first.
_REPLY_SECONDS = 60
# A wait for a run has no limit, so the kernel has to notice a host that has vanished. This takes about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5}
_MESSAGE_LENGTH = 2000
_REFUSALS: dict[int, type[CounterfoilError]] = {401: Forbidden, 403: Forbidden, 404: NotFound, 409: Conflict}


class _Problem(BaseModel):
    code: str
    detail: str


class Connection:
    def __init__(self, address: str, source: str) -> None:
        """Make a client for `address`. `source` names the option or variable that gave it, for error messages."""
        url = _checked(address, source)
        self.address, self._source, self._key = str(url).rstrip("/"), source, os.environ.get(KEY, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InvalidInput(f"${KEY} holds characters that cannot be sent. Set it to the key alone.")
        try:
            self._client = httpx.Client(
                base_url=url,
                # A project's own auth may read either.
                headers={"X-Api-Key": self._key, "Authorization": f"Bearer {self._key}"} if self._key else {},
                follow_redirects=False,
                trust_env=not (url.scheme == "http" and is_loopback(url.host)),  # A proxy would see the key.
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise InvalidInput(
                f"The proxy or certificate settings cannot be used ({type(error).__name__}). "
                "Check $HTTPS_PROXY, $ALL_PROXY and $SSL_CERT_FILE."
            ) from None

    def get(self, shape: type[T], path: str, **query: Any) -> T:
        return self._request(shape, "GET", path, None, params=_given(query))

    def post(
        self, shape: type[T], path: str, body: dict[str, Any], doubt: str | None = None, key: str | None = None
    ) -> T:
        """Post once. `doubt` is the advice if the request may have arrived, and `key` is its `Idempotency-Key`."""
        headers = _given({"Content-Type": "application/json", "Idempotency-Key": key})
        return self._request(shape, "POST", path, doubt, content=json.dumps(body), headers=headers)

    @contextmanager
    def download(self, path: str, **query: Any) -> Iterator[Iterator[bytes]]:
        """Get a reply of any size, in pieces. One that is cut short raises."""
        with self._opened("GET", path, None, params=_given(query)) as reply:
            if not reply.headers.get("content-disposition", "").startswith("attachment"):
                raise self._not_ours(f"its answer to GET {path} is no file")
            yield reply.iter_bytes()

    @contextmanager
    def _opened(self, method: str, path: str, doubt: str | None, **options: Any) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(_REPLY_SECONDS, connect=_CONNECT_SECONDS, read=None if doubt else _REPLY_SECONDS)
        try:
            with self._client.stream(
                method, path, timeout=timeout, extensions={"trace": _keep_alive}, **options
            ) as reply:
                if not reply.is_success:
                    reply.read()
                    raise self._error_for(reply, doubt)
                yield reply
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"Cannot reach {self.address}: {self._said(error)}. Check {self._source}, and that it is running."
            raise Unavailable(message, code="unreachable") from None
        except httpx.RequestError as error:
            message = f"The connection to {self.address} was cut: {self._said(error)}. {doubt or 'Try again.'}"
            raise Unavailable(message, code="connection_cut") from None

    def _request(self, shape: type[T], method: str, path: str, doubt: str | None, **options: Any) -> T:
        with self._opened(method, path, doubt, **options) as reply:
            reply.read()
        try:
            return TypeAdapter(shape).validate_python(None if reply.status_code == 204 else reply.json())
        except (ValueError, RecursionError):
            raise self._not_ours(f"its answer to {method} {path} cannot be read") from None

    def _error_for(self, reply: httpx.Response, doubt: str | None) -> CounterfoilError:
        status, problem = reply.status_code, _problem_in(reply)
        if 300 <= status < 400:
            target = self._said(reply.headers.get("location", "another address").partition("?")[0])
            return InvalidInput(
                f"{self.address} redirects to {target}. That is not followed, since the key would go along. "
                f"Put the server's own address in {self._source}.",
                code="redirected",
            )
        if problem is None and status < 500 and status not in (401, 403, 413, 429):  # A gateway may send those.
            return self._not_ours(f"it answered {status} to {reply.request.method} {self._path_of(reply)}")
        if problem and (status == 405 or problem.code == "no_route"):
            return InvalidInput(
                f"{self.address} has no route {reply.request.method} {self._path_of(reply)}. Check the path in "
                f"{self._source}, the server's version, and whether its langgraph.json turns the route off.",
                code="no_route",
            )
        code = self._said(problem.code) if problem else f"http_{status}"
        said = f"{self._said(problem.detail) if problem else f'{self.address} answered {status}'}."
        if status == 401:
            advice = f"Check ${KEY}." if self._key else f"Export your key as ${KEY}."
            return Forbidden(f"{said} {advice}", code=code)
        if status == 429:
            seconds = reply.headers.get("retry-after", "")
            return Unavailable(said + (f" Wait {seconds} s." if re.fullmatch(r"\d{1,6}", seconds) else ""), code=code)
        if status >= 500:  # Any of these can come after the request was acted on.
            kind = Unavailable if status in (502, 503, 504) else ServerFault
            return kind(f"{said} {doubt}" if doubt else said, code=code)
        return _REFUSALS.get(status, InvalidInput)(said, code=code)

    def _not_ours(self, why: str) -> InvalidInput:
        message = f"{self.address} does not look like a Counterfoil server: {why}. Check {self._source}."
        return InvalidInput(message, code="not_counterfoil")

    def _path_of(self, reply: httpx.Response) -> str:
        return "/" + reply.request.url.path.removeprefix(self._client.base_url.path)

    def _said(self, words: object) -> str:
        """Return text for an error, shortened and without the key, which a project's auth may quote as it refuses."""
        text = str(words) or type(words).__name__
        return (text.replace(self._key, "<key>") if self._key else text)[:_MESSAGE_LENGTH].removesuffix(".")


def _checked(address: str, source: str) -> httpx.URL:
    """Parse a server's address. Errors never repeat the address, since it may hold a password."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(address)
        if url.userinfo or url.query or url.fragment:
            raise InvalidInput(f"{source} must have no user, password or query. A key goes in ${KEY}.", code="bad_url")
        if url.scheme in ("http", "https") and url.host.encode("idna") and (url.port or 0) in range(2**16):
            return url
    raise InvalidInput(f"{source} must be a server's address, such as http://127.0.0.1:8123.", code="bad_url")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _problem_in(reply: httpx.Response) -> _Problem | None:
    if reply.headers.get("content-type", "").startswith("application/problem+json"):
        with suppress(ValidationError):
            return _Problem.model_validate_json(reply.content)
    return None


def _keep_alive(event: str, info: dict[str, Any]) -> None:
    """Turn on TCP keep-alive. A transport with `socket_options` would make httpx ignore the proxy variables."""
    if event == "connection.connect_tcp.complete":
        opened: socket.socket = info["return_value"].get_extra_info("socket")
        with suppress(OSError):
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
