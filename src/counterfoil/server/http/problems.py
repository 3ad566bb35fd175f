"""Errors as `application/problem+json` (RFC 9457)."""

import json
from collections.abc import Mapping
from http.client import responses
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Match

from counterfoil.core.errors import Conflict, CounterfoilError, Expired, Forbidden, InvalidInput, NotFound, Unavailable

MEDIA_TYPE = "application/problem+json"

_STATUSES = {NotFound: 404, Forbidden: 403, Conflict: 409, Expired: 409, InvalidInput: 422, Unavailable: 503}
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_FIELDS_SHOWN = 10


class FieldProblem(BaseModel):
    field: str
    cause: str


class ProblemDetails(BaseModel):
    title: str
    status: int
    code: str
    detail: str
    errors: list[FieldProblem] | None = None


class Refused(CounterfoilError):
    """An error that exists only in HTTP, and carries its own status and headers."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message, code=code)
        self.status, self.headers = status, headers


def not_supported(what: str, instead: str) -> InvalidInput:
    return InvalidInput(f"{what} is not supported. {instead}", code="not_supported")


def too_many(code: str, message: str, seconds: int) -> Refused:
    return Refused(429, code, message, {"Retry-After": str(seconds)})


def _response(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None, **more: Any) -> Response:
    body = {"title": responses.get(status, "Error"), "status": status, "code": code, "detail": detail, **more}
    return Response(json.dumps(body), status, headers, MEDIA_TYPE)


def response_to(error: Exception) -> Response:
    if isinstance(error, Refused):
        return _response(error.status, error.code, error.message, error.headers)
    if isinstance(error, CounterfoilError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)
        if status == 503:  # Its message has the database's address.
            return _response(status, error.code, "The database cannot be reached. Try again.", {"Retry-After": "5"})
        return _response(413 if error.code == "too_large" else status, error.code, error.message)
    if isinstance(error, RequestValidationError):
        errors = [{"field": _field(it["loc"]), "cause": it["msg"]} for it in error.errors()[:_FIELDS_SHOWN]]
        detail = " ".join(f"{it['field']}: {it['cause'].removesuffix('.')}." for it in errors)
        return _response(422, InvalidInput.code, detail, errors=errors)
    if isinstance(error, HTTPException):
        return _response(error.status_code, "refused", error.detail, error.headers)
    return _response(500, "unexpected", "The server met an unexpected error. Its log has the cause.")


def details_of(error: Exception) -> ProblemDetails:
    """Return what a caller may be told of an error."""
    return ProblemDetails.model_validate_json(bytes(response_to(error).body))


def _field(location: tuple[str | int, ...]) -> str:
    return ".".join(map(str, location[1:] or location))[:200]


def _no_route(app: FastAPI, request: Request) -> Refused:
    """Return a 404, or a 405 with every allowed method. The router knows only those of the path's first route."""

    def takes(method: str) -> bool:
        scope = {**request.scope, "type": "http", "method": method}
        return any(route.matches(scope)[0] is Match.FULL for route in app.routes)

    path = request.scope["path"]
    if allowed := ", ".join(filter(takes, _METHODS)):
        return Refused(405, "method_not_allowed", f"The route {path!r:.200} takes only {allowed}.", {"Allow": allowed})
    return Refused(404, "no_route", f"There is no route {path!r:.200}, or langgraph.json has disabled it.")


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        is_unrouted = isinstance(error, HTTPException) and error.status_code in (404, 405)
        return response_to(_no_route(app, request) if is_unrouted else error)

    for kind in (CounterfoilError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
