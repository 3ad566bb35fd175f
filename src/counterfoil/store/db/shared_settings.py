"""Settings that concern the whole database, so that a process which was not given one follows those that were."""

from sqlalchemy import bindparam, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import settings

_VALUE = Prepared(select(settings.c.value).where(settings.c.name == bindparam("name")))


def read(tx: Tx, name: str) -> float | None:
    row = tx.first(_VALUE, name=name)
    return None if row is None else float(row.value)


def state(tx: Tx, name: str, value: float) -> None:
    if read(tx, name) != value:
        tx.upsert(settings, [{"name": name, "value": value}])
