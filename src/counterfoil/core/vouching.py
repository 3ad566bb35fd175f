"""Deciding in another person's name.

The right to do so is held as roles, so it comes from wherever roles do: a key, a project's `Auth` or a `Principal`.
"""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.principal import OPERATOR, Principal, refuse_confined, require_deciding_role
from counterfoil.core.values import checked_name

VOUCH = "vouch:"
"""The holder of `vouch:finance` may say that a person has the role `finance`."""
VOUCH_REQUESTERS = "vouch-requesters"
"""Its holder may decide an approval that names no role, in the name of its requester."""


@dataclass(frozen=True, init=False)
class Vouched(Principal):
    """A person who decides through another user, with the roles that this user vouches for."""

    via: Principal

    def __init__(self, person: object, via: Principal) -> None:
        if not isinstance(person, Principal):
            raise InvalidInput(f'on_behalf_of must be a Principal, such as Principal("bob"). Got {person!r:.80}.')
        _require_grant(person, via)
        refuse_confined(person)
        super().__init__(person.id, via.tenant, frozenset(person.roles))
        object.__setattr__(self, "via", via)


def _require_grant(person: Principal, via: Principal) -> None:
    if person.tenant != via.tenant:
        why = f"They are of the tenant {person.tenant!r}, and {via.id} is of {via.tenant!r}."
    elif beyond := sorted(role for role in person.roles if VOUCH + role not in via.roles):
        why = f"To say that someone has the role {beyond[0]!r} needs the role {VOUCH + beyond[0]!r}."
    elif not person.roles and VOUCH_REQUESTERS not in via.roles:
        why = f"Name the person's roles. To decide for one who has none needs the role {VOUCH_REQUESTERS!r}."
    elif folded(person.id) in ("", folded(via.id)):
        why = "Name the person who decided."
    else:
        return
    raise Forbidden(f"{via.id} cannot decide for {person.id!r}. {why}", code="cannot_vouch")


def roles_to_vouch_for(roles: Iterable[str], *, requesters: bool) -> list[str]:
    """Return the roles that let their holder vouch for these."""
    granted = [VOUCH_REQUESTERS] if requesters else []
    for role in roles:
        require_deciding_role(checked_name(role, "A role to vouch for"), "A role to vouch for")
        granted.append(VOUCH + role)
    return granted


def decider(by: Principal, on_behalf_of: object) -> Principal:
    """Return the person to whom a decision's rules apply."""
    return by if on_behalf_of is None else Vouched(on_behalf_of, by)


def caller_of(by: Principal) -> Principal:
    """Return the user who sent a decision, and who gets its reply."""
    return by.via if isinstance(by, Vouched) else by


def via_of(by: Principal) -> str | None:
    return by.via.id if isinstance(by, Vouched) else None


def counts_as_requester(by: Principal) -> bool:
    """Return whether having the requester's id is enough. Anyone who can read an approval can name its requester."""
    return not isinstance(by, Vouched) or VOUCH_REQUESTERS in by.via.roles


def vouched_roles(by: Principal) -> set[str]:
    return {role.removeprefix(VOUCH) for role in by.roles if role.startswith(VOUCH)}


def may_vouch_on(by: Principal, role: str | None, is_doubtful: bool) -> bool:
    """Return whether the user may vouch for someone who could decide an approval whose first role is `role`."""
    roles = vouched_roles(by)
    if role in roles or (OPERATOR in roles and (role is None or is_doubtful)):
        return True
    return role is None and not is_doubtful and VOUCH_REQUESTERS in by.roles


def folded(name: str) -> str:
    """Return what the spellings of one person's name share. Case, spacing and invisible characters do not count."""
    seen = "".join(it for it in unicodedata.normalize("NFKC", name) if unicodedata.category(it) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", seen.casefold()).split())


def is_same_person(one: str, other: str) -> bool:
    return folded(one) == folded(other)
