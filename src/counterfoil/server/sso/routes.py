"""Signing in and out. A refused sign-in goes back to the console with a code, and its cause goes to the log."""

import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from counterfoil.core import limits
from counterfoil.core.errors import CounterfoilError, Forbidden, NotFound
from counterfoil.server.auth.authentication import require_expected
from counterfoil.server.http.problems import Refused
from counterfoil.server.http.request_body import CheckedRequest
from counterfoil.server.http.routing import ServiceDep
from counterfoil.server.sso import cookies
from counterfoil.server.sso.cookies import Cookie, SignIn
from counterfoil.server.sso.sessions import Sessions
from counterfoil.store.resources import console_sessions

if TYPE_CHECKING:
    from counterfoil.server.sso.provider import Provider

log = logging.getLogger("counterfoil")

routes = APIRouter(prefix="/console/sso", include_in_schema=False)

_PRIVATE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


async def _sessions(request: Request) -> Sessions:
    sessions: Sessions | None = request.app.state.admitter.sessions
    if sessions is None:
        raise NotFound("This server has no single sign-on. $COUNTERFOIL_OIDC_ISSUER turns it on.")
    return sessions


SessionsDep = Annotated[Sessions, Depends(_sessions)]


def _provider(sessions: Sessions) -> "Provider":
    from counterfoil.server.sso.provider import Provider

    return Provider(sessions.settings, sessions.public_url)


def _to_console(sessions: Sessions, page: str, refusal: CounterfoilError | None = None) -> Response:
    """Whatever `page` holds stays after the `#`, so it can lead nowhere else."""
    if refusal is not None:
        log.warning("A sign-in was refused (%s). %s", refusal.code, refusal.message)
    query = f"?refused={quote(refusal.code)}" if refusal else ""
    return RedirectResponse(f"{sessions.public_url}/console/{query}#{page}", 303, _PRIVATE)


@routes.get("")
async def describe(request: Request) -> Response:
    """Say where signing in begins, if it is offered, and whether this browser has a session's cookie."""
    sessions: Sessions | None = request.app.state.admitter.sessions
    url = sessions and f"{sessions.public_url}/console/sso/sign-in"
    return JSONResponse({"url": url, "has_cookie": bool(sessions and sessions.cookie.read(request))}, headers=_PRIVATE)


@routes.get("/sign-in")
async def begin_sign_in(sessions: SessionsDep, page: str = "", fresh: bool = False) -> Response:
    sign_in = SignIn.begin(page)
    try:
        url = await _provider(sessions).sign_in_url(sign_in, is_fresh=fresh)
    except CounterfoilError as refusal:
        return _to_console(sessions, sign_in.page, refusal)
    response = RedirectResponse(url, 303, _PRIVATE)
    Cookie.of_sign_in(sessions.public_url, sign_in.state).set(response, sign_in.secret)
    return response


@routes.get("/callback")
async def finish_sign_in(request: Request, sessions: SessionsDep, state: str = "", code: str = "") -> Response:
    from counterfoil.server.sso.provider import refusal_for

    cookie = Cookie.of_sign_in(sessions.public_url, state)
    sign_in = SignIn(cookie.read(request) or "")
    try:
        if sign_in.state != state or cookies.has_run_out(sign_in.secret):
            raise Forbidden("It was not begun in this browser, or took too long, or was used before.", code="bad_state")
        if error := request.query_params.get("error"):
            raise refusal_for(error, request.query_params.get("error_description"))
        if not code:
            raise Forbidden("The provider sent no code.", code="bad_code")
        secret = await sessions.begin(sign_in, *await _provider(sessions).redeem(sign_in, code))
    except CounterfoilError as refusal:
        response = _to_console(sessions, sign_in.page, refusal)
    else:
        response = _to_console(sessions, sign_in.page)
        sessions.cookie.set(response, secret)
    cookie.clear(response)
    return response


@routes.post("/sign-out")
async def sign_out(request: Request, service: ServiceDep, sessions: SessionsDep) -> Response:
    """End all of the person's sessions. The reply has the address at which the provider ends its own, if any."""
    sessions.require_own_page(request)
    session, url = None, None
    with suppress(Refused):  # One that has ended can end no others.
        session = await sessions.of(request)
    if session is not None:
        require_expected(request, session.user, session.tenant)
        await service.write(partial(console_sessions.end_all_of, subject=session.subject))
    if sessions.cookie.read(request):
        try:
            url = await _provider(sessions).sign_out_url(session.id_token if session else None)
        except CounterfoilError as error:
            log.warning("A person was signed out here, but not at the provider. %s", error.message)
    response = JSONResponse({"url": url}, headers=_PRIVATE)
    sessions.cookie.clear(response)
    return response


@routes.post("/back-channel-logout")
async def take_logout(request: Request, service: ServiceDep, sessions: SessionsDep) -> Response:
    """End the sessions that the provider says are over."""
    form = parse_qs((await CheckedRequest(request.scope, request.receive, 64 * limits.KB).body()).decode("latin-1"))
    try:
        said = await _provider(sessions).signed_out_by(form.get("logout_token", [""])[0])
    except CounterfoilError as error:
        log.warning("A back-channel logout was refused. %s", error.message)
        raise Refused(400, error.code, "That logout token was not accepted. The server's log says why.") from None
    await service.write(partial(console_sessions.end_for_provider, sub=said.get("sub"), sid=said.get("sid")))
    return Response(headers=_PRIVATE)
