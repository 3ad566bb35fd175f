"""The settings of single sign-on. docs/reference/settings.md lists them."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, HttpUrl, SecretStr, field_validator
from pydantic_settings import NoDecode

from counterfoil.core.addresses import is_loopback
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import SERVICE
from counterfoil.core.values import checked_name, digest
from counterfoil.runtime.environment import PREFIX, Environment, SecondsWithUnit

EVERYONE = "*"

_CHOSEN_BY_THE_USER = ("name", "nickname", "given_name", "middle_name", "family_name")


class SsoSettings(Environment):
    oidc_issuer: str = ""
    oidc_client_id: str = ""
    oidc_client_secret: SecretStr | None = None
    oidc_scopes: str = "openid email profile"
    oidc_user_claim: str = "email"
    oidc_tenant: str = "default"
    oidc_tenant_claim: str | None = None
    oidc_roles_claim: str = "groups"
    oidc_roles: Annotated[dict[str, list[str]], NoDecode] = Field({})
    """The roles of each group. Nobody outside these groups gets in, and no group's own name is a role."""
    oidc_session: SecondsWithUnit = 12 * 3600

    @classmethod
    def if_set(cls, public_url: str | None) -> Self | None:
        """Return None if no setting is given. A part of them is refused, since it would leave the server open."""
        settings = cls.from_environment()
        if not (given := settings.model_fields_set):
            return None
        needed = [name.upper() for name in ("oidc_issuer", "oidc_client_id", "oidc_roles") if name not in given]
        if missing := needed + ["PUBLIC_URL"] * (public_url is None):
            raise InvalidInput(f"Single sign-on also needs {', '.join(f'${PREFIX}{name}' for name in missing)}.")
        if {"oidc_tenant", "oidc_tenant_claim"} <= given:
            raise InvalidInput(f"Set ${PREFIX}OIDC_TENANT or ${PREFIX}OIDC_TENANT_CLAIM, and not both.")
        return settings

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the settings that say who gets which rights."""
        return digest(self.model_dump(exclude={"oidc_client_secret", "oidc_scopes", "oidc_session"}))

    @field_validator("oidc_issuer")
    @classmethod
    def _is_issuer(cls, given: str) -> str:
        issuer = given.strip().removesuffix("/.well-known/openid-configuration").rstrip("/")
        if issuer and HttpUrl(issuer).scheme != "https" and not is_loopback(urlsplit(issuer).hostname):
            raise ValueError("It must begin with https://, or whoever is on the way could sign in as anyone.")
        return issuer

    @field_validator("oidc_scopes")
    @classmethod
    def _has_openid(cls, given: str) -> str:
        return " ".join(dict.fromkeys(["openid", *given.replace(",", " ").split()]))

    @field_validator("oidc_user_claim", "oidc_tenant_claim", "oidc_roles_claim")
    @classmethod
    def _is_vouched_for(cls, claim: str | None) -> str | None:
        if claim in _CHOSEN_BY_THE_USER:
            raise ValueError(f"People choose their own {claim!r}. Name a claim that only the provider can set.")
        return claim

    @field_validator("oidc_tenant")
    @classmethod
    def _is_tenant(cls, given: str) -> str:
        return checked_name(given, f"${PREFIX}OIDC_TENANT")

    @field_validator("oidc_roles", mode="before")
    @classmethod
    def _is_mapping(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        with suppress(ValueError):
            given = json.loads(given)
        if not (given and isinstance(given, dict)):
            raise ValueError('It must be JSON that gives groups their roles, such as {"Finance team": ["finance"]}.')
        return {group: [roles] if isinstance(roles, str) else roles for group, roles in given.items()}

    @field_validator("oidc_roles")
    @classmethod
    def _are_roles_of_people(cls, mapping: dict[str, list[str]]) -> dict[str, list[str]]:
        for role in (role for roles in mapping.values() for role in roles):
            if checked_name(role, f"A role in ${PREFIX}OIDC_ROLES") == SERVICE:
                raise ValueError(f"The role {SERVICE!r} is for another system's key, and would shut a person out.")
        return mapping
