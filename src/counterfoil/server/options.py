"""What the operator sets in the environment. docs/server.md lists these."""

import binascii
from base64 import b64decode
from typing import Annotated, Any, Self

import limits
from pydantic import BeforeValidator, HttpUrl, PositiveInt, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import seconds

_PREFIX = "COUNTERFOIL_"
_SHORTEST_SECRET = 24  # In bytes, as the Standard Webhooks specification asks.


def _seconds(given: Any) -> float:
    try:
        return seconds(float(given) if str(given).replace(".", "", 1).isdecimal() else given, "It")
    except InvalidInput as error:
        raise ValueError(error.message) from None


def _split(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


class Options(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True)

    # Runs mostly wait on models and services, so this can be far above the number of cores.
    concurrency: PositiveInt = 64
    lease: Annotated[float, BeforeValidator(_seconds)] = 10
    # Inside the 30 seconds that Kubernetes allows between SIGTERM and SIGKILL.
    drain: Annotated[float, BeforeValidator(_seconds)] = 20
    # Under the 30 to 60 seconds after which MCP clients give a call up.
    mcp_wait: Annotated[float, BeforeValidator(_seconds)] = 20
    max_queued: PositiveInt = 1000
    rate: str = "30000/minute"
    webhook_urls: Annotated[list[HttpUrl], NoDecode, BeforeValidator(_split)] = []
    webhook_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    webhook_secret: SecretStr | None = None

    @field_validator("rate")
    @classmethod
    def _is_rate(cls, rate: str) -> str:
        try:
            if limits.parse(rate).amount > 0:
                return rate
        except ValueError:
            pass
        raise ValueError('It must be a rate, such as "100/second" or "5000/minute".')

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
                f"${_PREFIX}WEBHOOK_URLS needs ${_PREFIX}WEBHOOK_SECRET, with which to sign what is sent. "
                "`openssl rand -base64 32` prints one."
            )
        return self

    @classmethod
    def from_environment(cls, **flags: Any) -> Self:
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            why = first["msg"].removeprefix("Value error, ")
            name = str(first["loc"][0])
            where = f"${_PREFIX}{name.upper()}" if flags.get(name) is None else f"--{name}"
            raise InvalidInput(f"{where} cannot be used. {why}") from None
