"""Talking to the identity provider, through Authlib. Only a sign-in or a sign-out imports this."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import InvalidIDTokenError, InvalidUserInfoError
from authlib.integrations.starlette_client import OAuth
from authlib.oauth2.claims import JWTClaims

from counterfoil.core.errors import Forbidden
from counterfoil.server.http.problems import Refused
from counterfoil.server.sso import claims
from counterfoil.server.sso.cookies import SignIn
from counterfoil.server.sso.settings import SsoSettings

_ANSWER_SECONDS = 10
_GOOGLE = "https://accounts.google.com"
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"

_tls = cache(httpx2.create_ssl_context)


class Provider:
    """Each call reads the provider's endpoints and keys afresh, so a new key counts at once, and an old one no more."""

    def __init__(self, settings: SsoSettings, public_url: str) -> None:
        self._settings, self._console = settings, f"{public_url}/console/"
        self._callback = f"{self._console}sso/callback"

    async def sign_in_url(self, sign_in: SignIn, *, is_fresh: bool) -> str:
        """`is_fresh` has the provider ask who is there, even if it remembers someone."""
        asked = {"state": sign_in.state, "nonce": sign_in.nonce, "code_verifier": sign_in.verifier}
        if is_fresh:
            asked["prompt"] = "select_account" if self._settings.oidc_issuer == _GOOGLE else "login"
        async with self._client() as client:
            return str((await client.create_authorization_url(self._callback, **asked))["url"])

    async def redeem(self, sign_in: SignIn, code: str) -> tuple[claims.Claims, str]:
        """Return what the provider says of the person, once that is verified, and their ID token."""
        async with self._client() as client:
            token = await client.fetch_access_token(self._callback, code=code, code_verifier=sign_in.verifier)
            said = token["userinfo"] = await client.parse_id_token(token, sign_in.nonce)
            if said is None:
                raise InvalidIDTokenError(description="It sent no ID token.")
            if not claims.are_complete(said, self._settings) and "userinfo_endpoint" in client.server_metadata:
                said = claims.merged(said, await client.userinfo(token=token))
            return said, token["id_token"]

    async def sign_out_url(self, id_token: str | None) -> str | None:
        async with self._client() as client:
            if "end_session_endpoint" not in client.server_metadata:
                return None
            return str((await client.create_logout_url(self._console, id_token, client_id=client.client_id))["url"])

    async def signed_out_by(self, logout_token: str) -> claims.Claims:
        """Verify a back-channel logout token, and return its claims."""
        wanted = {
            **{name: {"essential": True} for name in ("iss", "iat", "exp")},
            "aud": {"essential": True, "value": self._settings.oidc_client_id},
            "events": {"essential": True, "validate": lambda _, it: isinstance(it, dict) and _LOGOUT_EVENT in it},
        }
        async with self._client() as client:
            said: claims.Claims = await client.parse_id_token({"id_token": logout_token}, None, wanted, JWTClaims)
            if "nonce" in said or not (said.get("sub") or said.get("sid")):
                raise InvalidIDTokenError(description="It is not a logout token.")
            return said

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        """Yield a client that knows the provider's endpoints, and turn whatever goes wrong into a refusal."""
        settings, secret = self._settings, self._settings.oidc_client_secret
        client = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=secret and secret.get_secret_value(),
            server_metadata_url=f"{settings.oidc_issuer}/.well-known/openid-configuration",
            client_kwargs={"scope": settings.oidc_scopes, "code_challenge_method": "S256", "verify": _tls()},
        )
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                methods = (await client.load_server_metadata()).get("token_endpoint_auth_methods_supported")
                if secret and methods and "client_secret_basic" not in methods:
                    client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
                yield client
        except (InvalidIDTokenError, InvalidUserInfoError) as error:
            raise Forbidden(f"The provider's token is not valid: {str(error)!r:.300}", code="bad_token") from None
        except AuthlibBaseError as error:
            raise refusal_for(error.error, error.description) from None
        except Exception as error:  # No answer, or one that is not what the protocol says.
            why = f"{settings.oidc_issuer} gave no usable answer: {error!r:.300}"
            raise Refused(503, "provider_unavailable", why) from None


def refusal_for(error: str | None, description: str | None) -> Forbidden:
    """Return the refusal that stands for one of OAuth's errors."""
    code = {
        "access_denied": "provider_denied",
        "invalid_grant": "bad_code",
        "server_error": "provider_unavailable",
        "temporarily_unavailable": "provider_unavailable",
    }.get(error or "", "provider_misconfigured")
    return Forbidden(f"The provider answered {error!r:.80}: {description!r:.300}", code=code)
