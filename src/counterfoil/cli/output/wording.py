"""The short forms of ids, hashes and counts, which all of the command's text shares."""

from collections.abc import Sequence

from counterfoil.cli.output.terminal import exact, line
from counterfoil.core.run import NO_POLICY

_ID_LENGTH = 8
_HASH_LENGTH = 12


def short(id: str) -> str:
    return id[:_ID_LENGTH]


def short_hash(hash: str) -> str:
    return hash[:_HASH_LENGTH]


def short_thread(name: str) -> str:
    from counterfoil.core.ids import is_generated

    return short(name) if is_generated(name) else name


def argument_name(name: str) -> str:
    return name if name.isidentifier() else exact(name)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named_roles(roles: Sequence[str]) -> str:
    return f"the role{'s' * (len(roles) > 1)} {' and '.join(roles)}"


def policy_name(hash: str) -> str:
    return "none" if hash == NO_POLICY.hash else short_hash(hash)


def under_policy(hash: str) -> str:
    return "" if hash == NO_POLICY.hash else f", policy {short_hash(hash)}"


def hint(purpose: str, command: str) -> None:
    line(f"  {purpose + ':':<11} ", (command, "bold"))
