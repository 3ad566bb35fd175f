"""Bringing a database up to this release's schema when it is opened, and refusing one that must not be opened.

A backup, and either end of a copy, has its role written in front of its schema's version. No release knows such a
version, so none will run anything on it.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Column, Connection, MetaData, String, Table, func, inspect, select

from counterfoil.core.errors import Conflict
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import metadata

VERSION_TABLE = "cf_version"
# Oldest first. Listed here so that opening a current database does not pay for importing Alembic.
REVISIONS = ("0001", "0002")
_VERSION = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32), primary_key=True))
_ADVISORY_LOCK = int.from_bytes(b"cfoilmig")
_alembic = threading.Lock()  # Alembic keeps the running migration in module globals.

LIVE, BACKUP, MOVED, ARRIVING = "", "backup", "moved", "arriving"
_REFUSALS = {
    BACKUP: (
        "is_backup",
        "This is a backup, which has forgotten what was sent after it was taken. Nothing may run on it. "
        "`counterfoil db restore FILE --db URL` makes a database from it.",
    ),
    MOVED: (
        "database_moved",
        "This database was moved to PostgreSQL by `counterfoil db copy`, and its runs would pay a second time here. "
        "Point $COUNTERFOIL_DB at the new one. If the copy was interrupted, run it again.",
    ),
    ARRIVING: (
        "copy_unfinished",
        "`counterfoil db copy` has not finished filling this database. Run that command again.",
    ),
}


class Mark(NamedTuple):
    revision: str
    role: str = LIVE
    token: str = ""
    """A value that is the same at both ends of one copy."""

    def require_known(self) -> None:
        if self.revision not in REVISIONS:
            raise Conflict(
                f"This database was written by a newer release of Counterfoil (schema {self.revision}; this one knows "
                f"up to {REVISIONS[-1]}). Upgrade Counterfoil. Nothing was changed.",
                code="newer_database",
            )

    def require_role(self, *roles: str) -> None:
        self.require_known()
        if self.role not in roles:
            code, message = _REFUSALS[self.role]
            raise Conflict(message, code=code)

    def require_current(self) -> None:
        if self.revision != REVISIONS[-1]:
            raise Conflict(
                f"This database has the schema {self.revision}, and this release works on {REVISIONS[-1]}. Use the "
                "release that wrote it, or run `counterfoil db migrate` first.",
                code="older_database",
            )


def mark_of(connection: Connection) -> Mark | None:
    """Return the database's mark, or None if it has none of our tables."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found = str(connection.scalar(select(_VERSION)))
    role, *rest = found.split(":")
    return Mark(rest[0], role, rest[1]) if role in _REFUSALS and len(rest) == 2 else Mark(found)


def set_mark(connection: Connection, mark: Mark) -> None:
    _VERSION.create(connection, checkfirst=True)
    connection.execute(_VERSION.delete())
    text = f"{mark.role}:{mark.revision}:{mark.token}" if mark.role else mark.revision
    connection.execute(_VERSION.insert().values(version_num=text))


def is_current(tx: Tx) -> bool:
    if (mark := mark_of(tx.connection)) is None:
        return False
    mark.require_role(LIVE)
    return mark.revision == REVISIONS[-1]


def keep_others_out(connection: Connection) -> None:
    """Keep other processes from creating or changing the tables until this transaction ends."""
    if connection.dialect.name == "postgresql":  # SQLite's write lock does that already.
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))


def upgrade(tx: Tx, check: Callable[[Tx], None] = lambda _: None) -> None:
    """Create the tables, or migrate them. Before a migration, `check` may refuse it."""
    keep_others_out(tx.connection)
    if is_current(tx):  # Another process got there first.
        return
    if inspect(tx.connection).has_table(VERSION_TABLE):
        check(tx)
        run_alembic(tx)
        return
    # A test holds this to what the migrations give. It spares a first start the import of Alembic.
    metadata.create_all(tx.connection, checkfirst=False)
    set_mark(tx.connection, Mark(REVISIONS[-1]))


def run_alembic(tx: Tx) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _alembic:
        command.upgrade(config, "head")
