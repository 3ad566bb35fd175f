"""The console's files. They are built from `console/`, and hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from counterfoil.core.errors import NotFound
from counterfoil.server.sso import routes as sso

routes = APIRouter(include_in_schema=False)
routes.include_router(sso.routes)  # First, since the files' route takes any path.

_FILES = StaticFiles(directory=Path(__file__).parents[1] / "static", html=True, check_dir=False)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@routes.get("/console")
async def add_slash() -> Response:
    return RedirectResponse("console/")  # Relative, like all of its addresses, so that it works under any prefix.


@routes.get("/console/{path:path}")
async def get_file(request: Request, path: str) -> Response:
    try:
        response = await _FILES.get_response(path or ".", request.scope)
    except HTTPException:
        raise NotFound("The console has no such file.") from None
    response.headers.update(_HEADERS)
    return response
