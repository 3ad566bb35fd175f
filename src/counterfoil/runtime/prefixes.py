"""From the first few characters of an id to the thing it names. Needs no graph, and does not import LangGraph."""

from counterfoil.core import ids, limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.values import checked_name
from counterfoil.store import checkpoints, records, runs
from counterfoil.store.transaction import Row, Tx


def record(tx: Tx, kind: records.Kind, prefix: str, by: Principal) -> Row:
    found = records.ids_starting_with(tx, kind, ids.checked_prefix(prefix, kind), by.tenant, ids.SHOWN + 1)
    return records.find(tx, kind, ids.only(found, kind, prefix), by)


def thread_names(tx: Tx, name: str, tenant: str) -> list[str]:
    """All that it may mean, whoever's they are. Only a generated name may be cut: `ticket-1` is never `ticket-12`."""
    checked_name(name, "A thread's name")
    if len(name) < ids.SHORTEST or runs.find_thread(tx, tenant, name) is not None:
        return [name]
    return list(filter(ids.is_generated, records.ids_starting_with(tx, "thread", name, tenant, limits.PAGE)))


def thread(tx: Tx, name: str, by: Principal) -> Row:
    return records.thread(tx, ids.only(thread_names(tx, name, by.tenant), "thread", name), by)


def checkpoint(tx: Tx, of: Row, prefix: str, by: Principal) -> str:
    """These ids begin with the time, so a prefix must also tell a checkpoint from its neighbours."""
    start = ids.checked_prefix(prefix, "checkpoint")
    alike = records.ids_starting_with(tx, "checkpoint", start, by.tenant, limits.PAGE)
    if len(alike) == limits.PAGE:  # There may be more, so a single match in this thread would prove nothing.
        raise InvalidInput(f"{prefix!r} fits more than one checkpoint. Give more of the id.", code="ambiguous_id")
    return ids.only([id for id in alike if checkpoints.find(tx, of.id, "", id)], "checkpoint", prefix)
