"""Finding a record by the first characters of its id. This needs no graph, and does not import LangGraph."""

from counterfoil.core import ids, limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.values import checked_name
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, runs
from counterfoil.store.runs.queries import R
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.state import checkpoints


def record(tx: Tx, kind: type[R], prefix: str, by: Principal) -> R:
    found = queries.ids_starting_with(tx, kind.noun, ids.checked_prefix(prefix, kind.noun), by.tenant, ids.SHOWN + 1)
    return queries.find(tx, kind, ids.only(found, kind.noun, prefix), by)


def thread_names(tx: Tx, name: str, tenant: str) -> list[str]:
    """Return the names of all threads that `name` may stand for, whoever started them.

    Only a generated name may be cut short: `ticket-1` is never `ticket-12`.
    """
    checked_name(name, "A thread's name")
    if len(name) < ids.SHORTEST or runs.find_thread(tx, tenant, name) is not None:
        return [name]
    return list(filter(ids.is_generated, queries.ids_starting_with(tx, "thread", name, tenant, limits.PAGE)))


def thread(tx: Tx, name: str, by: Principal) -> ThreadRecord:
    return queries.thread(tx, ids.only(thread_names(tx, name, by.tenant), "thread", name), by)


def checkpoint(tx: Tx, of: ThreadRecord, prefix: str, by: Principal) -> str:
    """Expand a checkpoint's id. These ids begin with the time, so neighbours share long prefixes."""
    start = ids.checked_prefix(prefix, "checkpoint")
    alike = queries.ids_starting_with(tx, "checkpoint", start, by.tenant, limits.PAGE)
    if len(alike) == limits.PAGE:  # There may be more, so a single match in this thread would prove nothing.
        raise InvalidInput(f"{prefix!r} fits more than one checkpoint. Give more of the id.", code="ambiguous_id")
    return ids.only([id for id in alike if checkpoints.find(tx, of.id, "", id)], "checkpoint", prefix)
