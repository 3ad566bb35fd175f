"""Crons, which start runs on a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, bindparam, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import CronRecord, crons, threads


@dataclass(frozen=True)
class CronDetails(CronRecord):
    thread: str | None


_SHOWN: Select[Any] = select(crons, threads.c.name.label("thread")).outerjoin_from(crons, threads)
_DUE = Prepared(_SHOWN.where(crons.c.next_at <= bindparam("now")).order_by(crons.c.next_at))


def find(tx: Tx, tenant: str, id: str) -> CronDetails | None:
    return tx.record(CronDetails, _SHOWN.where(crons.c.tenant == tenant, crons.c.id == id))


def of_tenant(tx: Tx, tenant: str) -> Sequence[CronDetails]:
    return tx.records(CronDetails, _SHOWN.where(crons.c.tenant == tenant).order_by(crons.c.id))


def create(tx: Tx, **values: Any) -> None:
    tx.upsert(crons, [{**values, "created_at": tx.now, "updated_at": tx.now}])


def change(tx: Tx, id: str, **values: Any) -> None:
    tx.change(crons, id, updated_at=tx.now, **values)


def delete(tx: Tx, id: str) -> None:
    tx.execute(crons.delete().where(crons.c.id == id))


def due(tx: Tx) -> Sequence[CronDetails]:
    return tx.records(CronDetails, _DUE, now=tx.now)


def advance_if_unchanged(tx: Tx, seen: CronDetails, next_at: float | None) -> bool:
    """Set a cron's next time, and return True to one caller only. Call this as its run is accepted, to fire once."""
    unchanged = (crons.c.id == seen.id, crons.c.next_at == seen.next_at, crons.c.updated_at == seen.updated_at)
    return bool(tx.count_changed(crons.update().where(*unchanged).values(next_at=next_at)))
