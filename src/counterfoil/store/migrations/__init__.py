"""Bringing a database up to this release's schema when it is opened."""

import threading
from pathlib import Path

from sqlalchemy import column, func, inspect, select, table

from counterfoil.core.errors import Conflict
from counterfoil.store.transaction import Tx

VERSION_TABLE = "cf_version"
# Oldest first. Listed here so that opening a current database does not pay for importing Alembic.
REVISIONS = ("0001",)
_ADVISORY_LOCK = int.from_bytes(b"cfoilmig")
_alembic = threading.Lock()  # Alembic keeps the running migration in module globals.


def is_current(tx: Tx) -> bool:
    if not inspect(tx.connection).has_table(VERSION_TABLE):
        return False
    found = tx.connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))
    if found not in REVISIONS:
        raise Conflict(
            f"This database was written by a newer release of Counterfoil (schema {found}; this one knows up to "
            f"{REVISIONS[-1]}). Upgrade Counterfoil. Nothing was changed.",
            code="newer_database",
        )
    return bool(found == REVISIONS[-1])


def upgrade(tx: Tx) -> None:
    if tx.connection.dialect.name == "postgresql":  # SQLite's write lock already keeps others out.
        tx.first(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if is_current(tx):  # Another process got there first.
        return

    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _alembic:
        command.upgrade(config, "head")
