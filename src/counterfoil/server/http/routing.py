"""What every authenticated route has in common. A route made with `router()` cannot forget any of it."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import Field, StringConstraints
from starlette.requests import ClientDisconnect, HTTPConnection

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.graph.streaming import plain_json, sdk_json
from counterfoil.server.auth.authentication import Admitter, Caller
from counterfoil.server.http.request_body import CheckedRequest
from counterfoil.server.service import Service

CALLER = "counterfoil.caller"
"""The key under which a request's scope holds its caller, once they have been admitted."""

Name = Annotated[
    str, StringConstraints(min_length=1, max_length=limits.NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
]
Limit = Annotated[int, Field(ge=1, le=limits.PAGE)]
Offset = Annotated[int, Field(ge=0, lt=2**31)]


class Json(Response):
    """A reply of the SDK's routes."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return sdk_json.dumps(content)


class SavedJson(Json):
    """A reply that holds states, as they were saved."""

    def render(self, content: Any) -> bytes:
        return sdk_json.dumps_saved(content)


class PlainJson(Json):
    """A reply of the routes under `/v1`."""

    def render(self, content: Any) -> bytes:
        return plain_json.dumps(content)


@contextmanager
def traced(headers: Mapping[str, str]) -> Iterator[None]:
    """Join runs begun in the block to the `traceparent` header's trace, unless the project's app began a span."""
    if "traceparent" not in headers or trace.get_current_span().get_span_context().is_valid:
        yield
        return
    token = context.attach(TraceContextTextMapPropagator().extract({"traceparent": headers["traceparent"]}))
    try:
        yield
    finally:
        context.detach(token)


class _Route(APIRoute):
    body_bytes: int

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def guarded(given: Request) -> Response:
            request = CheckedRequest(given.scope, given.receive, self.body_bytes)
            admitter: Admitter = request.app.state.admitter
            try:
                if admitter.asks_for("body", "request"):
                    await request.json()
                if CALLER not in request.scope:
                    request.scope[CALLER] = await admitter.admit(request)
                await request.json()
            except ClientDisconnect:
                raise InvalidInput("The connection closed before the body was complete.") from None
            with traced(request.headers):
                return await handle(request)

        return guarded


def router(tag: str, prefix: str = "", body_bytes: int = limits.BODY_BYTES) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=type("Route", (_Route,), {"body_bytes": body_bytes}))


async def _service(request: HTTPConnection) -> Service:
    admitter: Admitter = request.app.state.admitter
    return admitter.service


async def _caller(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


ServiceDep = Annotated[Service, Depends(_service)]
CallerDep = Annotated[Caller, Depends(_caller)]
