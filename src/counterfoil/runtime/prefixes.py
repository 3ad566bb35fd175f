"""From the first few characters of an id to the thing it names. Needs no graph, and does not import LangGraph."""

import re
from collections.abc import Sequence

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.principal import Principal
from counterfoil.core.values import checked_name
from counterfoil.store import checkpoints, records, runs
from counterfoil.store.transaction import Row, Tx

# As in git. With fewer, an empty shell variable or a slip of the finger could approve something.
SHORTEST = 4
_SHOWN = 5
_GENERATED = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_generated(thread: str) -> bool:
    return _GENERATED.fullmatch(thread) is not None


def record(tx: Tx, kind: records.Kind, prefix: str, by: Principal) -> Row:
    found = records.ids_starting_with(tx, kind, _checked(prefix, kind), by.tenant, _SHOWN + 1)
    return records.find(tx, kind, _only(found, kind, prefix), by)


def thread(tx: Tx, name: str, by: Principal) -> Row:
    """Only a generated name may be shortened: `ticket-1` must never mean `ticket-12`."""
    checked_name(name, "A thread's name")
    if len(name) >= SHORTEST and runs.find_thread(tx, by.tenant, name) is None:
        alike = records.ids_starting_with(tx, "thread", name, by.tenant, limits.PAGE)
        name = _only([found for found in alike if is_generated(found)], "thread", name)
    return records.thread(tx, name, by)


def checkpoint(tx: Tx, of: Row, prefix: str, by: Principal) -> str:
    """These ids begin with the time, so a prefix must also tell a checkpoint from its neighbours."""
    alike = records.ids_starting_with(tx, "checkpoint", _checked(prefix, "checkpoint"), by.tenant, limits.PAGE)
    if len(alike) == limits.PAGE:  # There may be more, so a single match in this thread would prove nothing.
        raise _ambiguous(alike, "checkpoint", prefix)
    return _only([id for id in alike if checkpoints.find(tx, of.id, "", id)], "checkpoint", prefix)


def _checked(prefix: str, kind: str) -> str:
    if len(prefix) < SHORTEST:
        raise InvalidInput(f"Give at least {SHORTEST} characters of the {kind}'s id. Got {prefix!r}.")
    return checked_name(prefix, f"The {kind}'s id").lower()


def _only(found: Sequence[str], kind: str, prefix: str) -> str:
    if not found:
        raise NotFound(f"There is no {kind} {prefix!r}. Check the id, the tenant and the database.")
    if len(found) > 1:
        raise _ambiguous(found, kind, prefix)
    return found[0]


def _ambiguous(found: Sequence[str], kind: str, prefix: str) -> InvalidInput:
    listed = ", ".join(found[:_SHOWN]) + (" and more" if len(found) > _SHOWN else "")
    return InvalidInput(f"{prefix!r} fits more than one {kind}: {listed}. Give more of the id.", code="ambiguous_id")
