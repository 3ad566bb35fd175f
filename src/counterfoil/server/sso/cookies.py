"""The two cookies of single sign-on: a session's, and that of a sign-in which is under way."""

import secrets
import time
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import quote, unquote, urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import Response

from counterfoil.core.values import digest
from counterfoil.store.resources.console_sessions import SIGN_IN_SECONDS

_LONGEST_PAGE = 2000  # A browser drops a cookie of over 4 KB.


@dataclass(frozen=True)
class Cookie:
    name: str
    is_secure: bool
    same_site: Literal["lax", "strict"]
    seconds: int | None = None

    @classmethod
    def of_session(cls, public_url: str) -> Self:
        return cls(_name(public_url, "session"), public_url.startswith("https:"), "strict")

    @classmethod
    def of_sign_in(cls, public_url: str, state: str) -> Self:
        """Each sign-in has its own, so that several tabs can sign in at once. It has to survive the provider's site."""
        name = _name(public_url, f"sign-in-{digest(state)[:12]}")
        return cls(name, public_url.startswith("https:"), "lax", SIGN_IN_SECONDS)

    def read(self, request: HTTPConnection) -> str | None:
        return request.cookies.get(self.name) or None

    def set(self, response: Response, value: str) -> None:
        response.set_cookie(
            self.name, value, self.seconds, secure=self.is_secure, httponly=True, samesite=self.same_site
        )

    def clear(self, response: Response) -> None:
        response.delete_cookie(self.name, secure=self.is_secure, httponly=True, samesite=self.same_site)


def _name(public_url: str, kind: str) -> str:
    """Name a cookie for this server, since others may share its host. No sibling domain can set a `__Host-` one."""
    return f"{'__Host-' * public_url.startswith('https:')}counterfoil-{digest(public_url)[:8]}-{kind}"


def origin_of(url: str) -> str:
    return "{0.scheme}://{0.netloc}".format(urlsplit(url))


def stamped_secret(seconds: float) -> str:
    """Return a secret that begins with the time at which it runs out. Whoever changes that has another secret."""
    return f"{time.time() + seconds:.3f}~{secrets.token_hex(32)}"


def has_run_out(secret: str) -> bool:
    try:
        return float(secret.partition("~")[0]) <= time.time()
    except ValueError:
        return True


@dataclass(frozen=True)
class SignIn:
    """A sign-in that is under way. All of it derives from its cookie, so only the browser that began it can finish it,
    any server can take the answer, and beginning one stores nothing.
    """

    secret: str

    @classmethod
    def begin(cls, page: str) -> Self:
        kept = quote(page, safe="")
        return cls(f"{stamped_secret(SIGN_IN_SECONDS)}~{kept if len(kept) <= _LONGEST_PAGE else ''}")

    @property
    def page(self) -> str:
        """What follows the `#` in the console's address, once the person is back."""
        return unquote(self.secret.split("~", 2)[-1])

    @property
    def state(self) -> str:
        return digest("state", self.secret)

    @property
    def nonce(self) -> str:
        return digest("nonce", self.secret)

    @property
    def verifier(self) -> str:
        return digest("verifier", self.secret)
