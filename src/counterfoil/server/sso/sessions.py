"""Beginning a person's session, and recognising it in a request."""

import asyncio
from functools import partial

from starlette.requests import HTTPConnection

from counterfoil.core.values import digest
from counterfoil.engine.slots import guarded
from counterfoil.server.http.problems import Refused
from counterfoil.server.service import Service
from counterfoil.server.sso import claims, cookies
from counterfoil.server.sso.cookies import Cookie, SignIn
from counterfoil.server.sso.settings import SsoSettings
from counterfoil.store.resources import console_sessions
from counterfoil.store.schema import SessionRecord, filled

_SWEEP_SECONDS = 60


class Sessions:
    def __init__(self, service: Service, settings: SsoSettings) -> None:
        self._service, self.settings, self.public_url = service, settings, filled(service.options.public_url)
        self.cookie, self._origin = Cookie.of_session(self.public_url), cookies.origin_of(self.public_url)

    async def begin(self, sign_in: SignIn, said: claims.Claims, id_token: str) -> str:
        """Store a session for the person whom the provider described. Return the value of its cookie."""
        person, seconds = claims.principal_of(said, self.settings), self.settings.oidc_session
        secret = cookies.stamped_secret(seconds)
        new = console_sessions.NewSession(
            self._id_of(secret), sign_in.state, person, said["sub"], said.get("sid"), id_token, seconds
        )
        await self._service.write(partial(console_sessions.create, new=new))
        return secret

    async def sweep(self) -> None:
        """Delete the sessions that have ended, until the server stops."""
        while not self._service.worker.is_closing:
            await guarded(partial(self._service.write, console_sessions.purge), "delete ended sessions")
            await asyncio.sleep(_SWEEP_SECONDS)

    async def of(self, request: HTTPConnection) -> SessionRecord | None:
        """Return the request's session, or None if it has no cookie. Refuse a cookie that does not count."""
        if (secret := self.cookie.read(request)) is None:
            return None
        self.require_own_page(request)
        if session := await self._service.peek(partial(console_sessions.find_live, id=self._id_of(secret))):
            return session
        if cookies.has_run_out(secret):
            raise Refused(
                401, "session_expired", "Your session had expired, so nothing was done. Sign in and try again."
            )
        raise Refused(401, "signed_out", "You have been signed out. Sign in again.")

    def require_own_page(self, request: HTTPConnection) -> None:
        """Refuse what any other page sent. `SameSite` is not enough: other ports and subdomains are the same site."""
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        if site != "same-origin" and (site not in (None, "none") or origin not in (None, self._origin)):
            raise Refused(403, "foreign_origin", f"A session counts only on the pages of {self._origin}.")

    def _id_of(self, secret: str) -> str:
        """The settings are a part of it, so that nobody keeps rights which they no longer give."""
        return digest(secret, self.settings.fingerprint)
