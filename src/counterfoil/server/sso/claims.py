"""Turning what a provider says of a person into a user of a tenant, with roles."""

from collections.abc import Mapping
from typing import Any

from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.values import checked_id
from counterfoil.runtime.environment import PREFIX
from counterfoil.server.sso.settings import EVERYONE, SsoSettings

Claims = Mapping[str, Any]

# The second is Entra's, which never sends the first.
_VERIFIED = ("email_verified", "xms_edov")


def are_complete(claims: Claims, settings: SsoSettings) -> bool:
    """Return whether an ID token says all that is needed. Some providers say the rest only in userinfo."""
    names = [it for it in (settings.oidc_user_claim, settings.oidc_tenant_claim, settings.oidc_roles_claim) if it]
    lacks_verdict = "email" in names and not any(it in claims for it in _VERIFIED)
    return not lacks_verdict and all(_find(claims, name) is not None for name in names)


def merged(of_token: Claims, of_userinfo: Claims) -> Claims:
    """Add userinfo to an ID token's claims. That one address is verified says nothing of another."""
    is_same_address = of_token.get("email") in (None, of_userinfo.get("email"))
    return {name: it for name, it in of_userinfo.items() if is_same_address or name not in _VERIFIED} | {**of_token}


def principal_of(claims: Claims, settings: SsoSettings) -> Principal:
    """Return who the person is here. Otherwise raise `Forbidden`, with a message for the operator."""
    user = _only(claims, settings.oidc_user_claim, "user")
    tenant = _only(claims, settings.oidc_tenant_claim, "tenant") if settings.oidc_tenant_claim else settings.oidc_tenant
    name = settings.oidc_roles_claim
    groups = {EVERYONE, *map(str, _values(claims, name))}
    mapped = [roles for group, roles in settings.oidc_roles.items() if _spelled(name, group) in groups]
    if name in (claims.get("_claim_names") or ()):
        why = "has too many groups for a token. Have the provider send only this application's, or use its roles"
    elif not mapped:
        why = f"has nothing in the claim {name!r} that ${PREFIX}OIDC_ROLES lists. It has {_find(claims, name)!r:.300}"
    else:
        return Principal(user, tenant, [role for roles in mapped for role in roles])
    raise Forbidden(f"{user} {why}.", code="no_access")


def _only(claims: Claims, name: str, what: str) -> str:
    values = _values(claims, name)
    if len(values) != 1:
        found = f"has {len(values)} values" if values else f"is missing or empty. The provider sent {sorted(claims)}"
        why = f"The claim {name!r}, which ${PREFIX}OIDC_{what.upper()}_CLAIM names, {found}."
        raise Forbidden(why, code=f"no_{what}")
    try:
        return checked_id(values[0], f"The claim {name!r}")
    except InvalidInput as error:
        raise Forbidden(error.message, code=f"no_{what}") from None


def _values(claims: Claims, name: str) -> list[Any]:
    """Return a claim's one value, its list, or the keys of its object, as Keycloak gives organisations."""
    found = _find(claims, name)
    values = [it for it in (found if isinstance(found, list | dict) else [found]) if it is not None and str(it).strip()]
    if name == "email" and values and not any(claims.get(it) in (True, "true", "1") for it in _VERIFIED):
        why = f"The provider does not say that {found!r:.80} is verified, by {' or '.join(_VERIFIED)}."
        raise Forbidden(f"{why} So it may be somebody else's address.", code="unverified_email")
    return [_spelled(name, it) for it in values]


def _spelled(name: str, value: Any) -> Any:
    """Put an address in lower case, so that one person is one approver. Beyond ASCII that could merge two people."""
    return value.lower() if name == "email" and isinstance(value, str) and value.isascii() else value


def _find(claims: Any, path: str) -> Any:
    """Follow a dotted path. A name may itself hold dots, as Auth0's, which are URLs, do."""
    if not isinstance(claims, Mapping):
        return None
    if path in claims:
        return claims[path]
    inner = (_find(it, path.removeprefix(f"{name}.")) for name, it in claims.items() if path.startswith(f"{name}."))
    return next((it for it in inner if it is not None), None)
