"""Noticing that a PostgreSQL database was loaded from a dump, and so may have forgotten what was sent since.

Two settings note where the rows lie (the cluster and the table's OID) and which transaction wrote that note. Loading a
dump changes both. `pg_upgrade` changes only the first, and a tool that rewrites tables only the second. A physical copy
changes neither, and cannot be told from a failover that lost nothing.
"""

from sqlalchemy import text

from counterfoil.core.errors import Conflict
from counterfoil.store.db import shared_settings
from counterfoil.store.db.transaction import Tx

_PLACE, _WRITER = "postgres_place", "postgres_writer"
_EXACT = 1 << 52  # A setting is a float.

_TABLE = text("SELECT 'cf_settings'::regclass::oid::bigint, has_function_privilege('pg_control_system()', 'execute')")
_CLUSTER = text("SELECT system_identifier FROM pg_control_system()")
_WRITTEN_BY = text("SELECT xmin::text::bigint FROM cf_settings WHERE name = :name").bindparams(name=_PLACE)


def _place(tx: Tx) -> int:
    table, may_ask = tx.connection.execute(_TABLE).one()
    return int(table + (tx.connection.scalar(_CLUSTER) if may_ask else 0)) % _EXACT


def is_noted(tx: Tx) -> bool:
    """Return whether the note is up to date. Raises `Conflict` if it came with a dump."""
    if (place := shared_settings.read(tx, _PLACE)) is None:
        return False
    matches = place == _place(tx), shared_settings.read(tx, _WRITER) == tx.connection.scalar(_WRITTEN_BY)
    if not any(matches):
        raise Conflict(
            "This database was loaded from a dump, so it has forgotten whatever was sent after that was taken. Stop "
            "all that uses the original, and run `counterfoil db restore --in-place`.",
            code="database_went_back",
        )
    return all(matches)


def accept_as_current(tx: Tx) -> None:
    """Note the database as the original, wherever its rows came from."""
    if tx.connection.dialect.name == "postgresql":
        shared_settings.state(tx, _PLACE, _place(tx))
        shared_settings.state(tx, _WRITER, tx.connection.execute(_WRITTEN_BY).scalar_one())
