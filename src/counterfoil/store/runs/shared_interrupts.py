"""Storing once the interrupts that several SDK runs stopped with.

Each SDK run ends with all that still waits, so deciding many approvals one by one would store each many times. The
latest outcome is whole. The one before it keeps only the interrupts that are its own, and under `shared` where the rest
lie in its successor's.
"""

from typing import Any

from sqlalchemy import bindparam, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import SdkRunRecord, legs

# Fewer are not worth a read.
_FEWEST = 4

_OUTCOMES = select(*legs.c["id", "outcome"]).where(
    legs.c.thread_id == bindparam("thread_id"), legs.c.checkpoint_id == bindparam("checkpoint_id")
)
_BEFORE = Prepared(
    _OUTCOMES.where(legs.c.number < bindparam("number"), legs.c.run_id == bindparam("run_id"))
    .order_by(legs.c.number.desc())
    .limit(1)
)
_SINCE = Prepared(_OUTCOMES.where(legs.c.number >= bindparam("number")).order_by(legs.c.number.desc()))


def take_from_last(tx: Tx, sdk_run: SdkRunRecord, checkpoint_id: str | None, interrupts: list[Any]) -> None:
    """Shorten the outcome of the last SDK run that stopped where this one does."""
    where = {"thread_id": sdk_run.thread_id, "checkpoint_id": checkpoint_id, "number": sdk_run.number}
    last = tx.first(_BEFORE, **where, run_id=sdk_run.run_id) if len(interrupts) >= _FEWEST else None
    if last is None or (last.outcome or {}).keys() != {"interrupts"}:
        return
    places, own = {it["id"]: at for at, it in enumerate(interrupts)}, []
    pieces: list[Any] = []  # Each is the start and end of a range of the successor's, or None for the next of its own.
    for it in last.outcome["interrupts"]:
        if (at := places.get(it["id"])) is None or interrupts[at] != it:
            own.append(it)
            pieces.append(None)
        elif pieces and pieces[-1] and pieces[-1][1] == at:
            pieces[-1][1] += 1
        else:
            pieces.append([at, at + 1])
    tx.change(legs, last.id, outcome={"interrupts": own, "shared": {"with": sdk_run.id, "pieces": pieces}})


def whole(tx: Tx, sdk_run: SdkRunRecord) -> list[Any]:
    """Return all the interrupts of an SDK run whose outcome was shortened."""
    where = {"thread_id": sdk_run.thread_id, "checkpoint_id": sdk_run.checkpoint_id, "number": sdk_run.number}
    lists: dict[str, list[Any]] = {}
    for id, outcome in tx.all(_SINCE, **where):
        lists[id] = (outcome or {}).get("interrupts", [])
        if shared := (outcome or {}).get("shared"):
            own, later = iter(lists[id]), lists.pop(shared["with"], [])
            lists[id] = [it for piece in shared["pieces"] for it in (later[slice(*piece)] if piece else [next(own)])]
    return lists[sdk_run.id]
