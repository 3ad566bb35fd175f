"""Principals, and what their roles let them do."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.values import checked_name

OPERATOR = "operator"
SERVICE = "service"
"""The role of another system, which may send signals and completions in its tenant. It gives nothing to read."""
AUDITOR = "auditor"
"""The role that reads its tenant's ledger, approvals and audit export, and can do nothing else."""


class EveryRole(frozenset[str]):
    """The roles of someone who holds the database itself. No list of role names can spell this."""

    def __contains__(self, role: object) -> bool:
        return True

    def __repr__(self) -> str:
        return "<every role>"


@dataclass(frozen=True, init=False)
class Principal:
    """A user of a tenant. Build it from authentication, never from a request body or a model's words."""

    id: str
    tenant: str
    roles: frozenset[str]

    def __init__(self, id: str, tenant: str = "default", roles: Iterable[str] = ()) -> None:
        if isinstance(roles, str):
            raise InvalidInput(f"roles must be a collection of names. Write roles={{{roles!r}}}.")
        if not isinstance(roles, EveryRole):
            roles = frozenset(checked_name(role, "A role") for role in roles)
        object.__setattr__(self, "id", checked_name(id, "A principal's id"))
        object.__setattr__(self, "tenant", checked_name(tenant, "A tenant"))
        object.__setattr__(self, "roles", roles)


LOCAL = Principal("local")


def superuser(id: str, tenant: str = "default") -> Principal:
    return Principal(id, tenant, EveryRole({OPERATOR}))


def stored_roles(principal: Principal) -> list[str] | None:
    return None if isinstance(principal.roles, EveryRole) else sorted(principal.roles)


def restored(id: str, tenant: str, roles: list[str] | None) -> Principal:
    return superuser(id, tenant) if roles is None else Principal(id, tenant, roles)


def require_operator(principal: Principal, action: str) -> None:
    if OPERATOR not in principal.roles:
        raise Forbidden(f"Only someone with the role {OPERATOR!r} can {action}.")


_CONFINED_TO = {SERVICE: "send signals and completions", AUDITOR: "read the ledger, approvals and the audit export"}


def confining_roles(principal: Principal) -> list[str]:
    """Return the user's roles that take away the rights which every user has. None binds an operator."""
    return [] if OPERATOR in principal.roles else [role for role in _CONFINED_TO if role in principal.roles]


def refuse_confined(principal: Principal, open_to: Collection[str] = ()) -> None:
    """Raise if a role confines the user, unless what they are doing is open to that role."""
    for role in confining_roles(principal):
        if role not in open_to:
            raise Forbidden(
                f"A user with the role {role!r} can only {_CONFINED_TO[role]}. For anything else, use one without "
                "that role."
            )


def require_deciding_role(role: str | None, what: str, code: str | None = None) -> None:
    """Refuse to give approvals to a role whose holders could never decide them."""
    if role in _CONFINED_TO:
        raise InvalidInput(
            f"{what} is {role!r}, whose holders can only {_CONFINED_TO[role]}. Name another role, such as 'reviewer', "
            "and give that to the people who approve.",
            code=code,
        )


def reads_whole_ledger(principal: Principal) -> bool:
    return OPERATOR in principal.roles or AUDITOR in principal.roles


def may_act_for(principal: Principal, owner: str) -> bool:
    return principal.id == owner or OPERATOR in principal.roles


def may_decide(principal: Principal, roles: Collection[str], requester: str) -> bool:
    return all(role in principal.roles for role in roles) if roles else may_act_for(principal, requester)
