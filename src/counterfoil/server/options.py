"""What the operator sets in the environment. docs/reference/settings.md lists these."""

import binascii
import re
from base64 import b64decode
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import limits
from pydantic import BeforeValidator, Field, HttpUrl, PositiveInt, SecretStr, field_validator, model_validator
from pydantic_settings import NoDecode

from counterfoil.core.errors import InvalidInput
from counterfoil.runtime.environment import PREFIX, Environment, Seconds

_MOST_WORKERS = 128
_SHORTEST_SECRET = 24  # In bytes, as the Standard Webhooks specification asks.
# Other characters would end a link in a chat service's markup, or a cookie's path.
_PLAIN_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?(/[\w.~%/-]*)?", re.IGNORECASE)


def _split(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _urls(given: Any) -> Any:
    """Parse a list of URLs. Only the word `none` means no URLs, as blank text is likely a template's missing value."""
    listed = _split(given)
    return [] if listed == ["none"] else listed or None


class Options(Environment):
    workers: Annotated[int, Field(ge=1, le=_MOST_WORKERS)] = 1
    # Of each worker. Runs mostly wait on models and services, so this can be far above the number of cores.
    concurrency: PositiveInt = 64
    lease: Seconds = 10
    # Inside the 30 seconds that Kubernetes allows between SIGTERM and SIGKILL.
    drain: Seconds = 20
    # Under the 30 to 60 seconds after which MCP clients give a call up.
    mcp_wait: Seconds = 20
    max_queued: PositiveInt = 1000
    rate: str = "30000/minute"
    log_format: Literal["text", "json"] = "text"
    metrics_token: SecretStr | None = None
    public_url: str | None = None
    """The server's address as people reach it, spelled as a browser spells it, with no slash at its end."""
    # Unset, it leaves the database's subscriptions as they are.
    webhook_urls: Annotated[list[HttpUrl] | None, NoDecode, BeforeValidator(_urls)] = None
    webhook_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field([])
    webhook_secret: SecretStr | None = None
    # With neither, the database's channels are left as they are.
    notice_urls: SecretStr | None = None
    notice_file: Path | None = None

    @field_validator("rate")
    @classmethod
    def _is_rate(cls, rate: str) -> str:
        try:
            if limits.parse(rate).amount > 0:
                return rate
        except ValueError:
            pass
        raise ValueError('It must be a rate, such as "100/second" or "5000/minute".')

    @field_validator("public_url")
    @classmethod
    def _is_public_url(cls, given: str | None) -> str | None:
        if given is None:
            return None
        address = str(HttpUrl(given)).rstrip("/") if _PLAIN_URL.fullmatch(given.strip()) else None
        if address is None or address.endswith("/console"):
            raise ValueError(
                'It must be the address that comes before /console, such as "https://agents.example.com" or '
                '"https://example.com/agents", with no user, query or fragment.'
            )
        return address

    @field_validator("webhook_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        if any("/" in host for host in hosts):
            raise ValueError('List hosts with no scheme or path, such as "hooks.example.com" or "*.example.com:8443".')
        return hosts

    @field_validator("webhook_secret")
    @classmethod
    def _is_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        try:
            key = secret and b64decode(secret.get_secret_value().removeprefix("whsec_"), validate=True)
        except binascii.Error:
            key = b""
        if key is not None and len(key) < _SHORTEST_SECRET:
            raise ValueError(
                f"It must be {_SHORTEST_SECRET} or more random bytes in base64, as `openssl rand -base64 32` prints."
            )
        return secret

    @model_validator(mode="after")
    def _can_sign(self) -> Self:
        if self.webhook_urls and self.webhook_secret is None:
            raise InvalidInput(
                f"${PREFIX}WEBHOOK_URLS needs ${PREFIX}WEBHOOK_SECRET, with which to sign what is sent. "
                "`openssl rand -base64 32` prints one."
            )
        return self
