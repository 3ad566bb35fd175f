"""Long transactions for admin work. Unlike those of `Database` they are never run again, and migrate nothing."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from counterfoil.core.errors import Conflict, NotFound
from counterfoil.store import migrations
from counterfoil.store.db import engines, in_use, sqlite_file
from counterfoil.store.db.transaction import Tx
from counterfoil.store.encryption import cipher, keyring
from counterfoil.store.encryption.cipher import Encryption
from counterfoil.store.migrations import Mark

_BUSY_SECONDS = 5
# The engine ends a transaction that sits idle for a lease, and these wait for another database as long as that takes.
_NO_TIMEOUTS = (
    "SELECT set_config('idle_in_transaction_session_timeout', '0', true), set_config('statement_timeout', '0', true)"
)


def name_of(url: URL) -> str:
    return str(engines.path_of(url) or engines.name_of(url))


@contextmanager
def connected(url: URL, mode: str = "rw") -> Iterator[Connection]:
    """Connect to a database. A SQLite file keeps its journal mode, and is created only with the mode "rwc"."""
    path = engines.path_of(url)
    if path is None:
        # Without this, an SQL_ASCII database could not even be asked for its encoding.
        engine = engines.create(url.update_query_dict({"client_encoding": "utf8"}), lease=0)
    elif mode != "rwc" and not path.exists():
        raise _absent(url)
    else:
        engine = create_engine(url, creator=lambda: _connect(path, mode), poolclass=NullPool, hide_parameters=True)
    try:
        with engines.explaining(url), engine.connect() as connection:
            yield connection
    finally:
        engine.dispose()


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    if mode == "rwc":
        sqlite_file.prepare(path)
    address = f"{path.as_uri()}?mode={mode}"
    return engines.with_clock(sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True))


@contextmanager
def reading(url: URL) -> Iterator[Connection]:
    """Open a read-only snapshot, which holds up no writer."""
    with connected(url) as connection:
        if engines.path_of(url):
            connection.exec_driver_sql("PRAGMA query_only = ON")
            connection.exec_driver_sql("BEGIN")
            connection.exec_driver_sql("PRAGMA schema_version").all()  # The moment is that of the first read.
        else:
            connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            connection.exec_driver_sql(_NO_TIMEOUTS)
        yield connection


@contextmanager
def writing(connection: Connection) -> Iterator[None]:
    if connection.dialect.name == "sqlite":
        for statement in ("PRAGMA synchronous = FULL", "PRAGMA fullfsync = ON", "PRAGMA foreign_keys = ON"):
            connection.exec_driver_sql(statement)
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.exec_driver_sql(_NO_TIMEOUTS)
    migrations.keep_others_out(connection)
    yield
    connection.commit()


def required_mark(connection: Connection) -> Mark:
    if (mark := migrations.mark_of(connection)) is None:
        raise _absent(connection.engine.url)
    return mark


def _absent(url: URL) -> NotFound:
    return NotFound(f"There is no Counterfoil database at {name_of(url)}. Check its address.", code="no_database")


@contextmanager
def decrypting(connection: Connection) -> Iterator[Tx]:
    """Yield a `Tx` that can read and write encrypted payloads. Raises `Unavailable` if a key is lacking."""
    keys = cipher.keys_in_environment()
    outer = cipher.current.set(Encryption(keys))
    try:
        encryption = keyring.load(Tx(connection), keys) or Encryption(keys)
        cipher.current.set(encryption)
        yield Tx(connection, encryption)
    finally:
        cipher.current.reset(outer)


def take_alone(connection: Connection) -> None:
    """Refuse a SQLite file that any program has open, and keep them all out until this connection closes.

    For PostgreSQL this does nothing: see `require_no_workers`.
    """
    url = connection.engine.url
    if (path := engines.path_of(url)) is None:
        return
    if in_use.has_owner(path):  # A process that forks closes its connections, but keeps its lock.
        raise _in_use(url)
    try:
        connection.exec_driver_sql("PRAGMA busy_timeout = 500")
        connection.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
        connection.exec_driver_sql("BEGIN EXCLUSIVE")
        connection.commit()
    except DBAPIError as error:
        if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            raise _in_use(url) from None
        raise


def require_no_workers(connection: Connection) -> None:
    """Refuse a database that is in use. PostgreSQL can tell only of servers, and of programs that drive a run."""
    if in_use.has_lease(connection):
        raise _in_use(connection.engine.url, f" {in_use.LAPSING}")


def _in_use(url: URL, more: str = "") -> Conflict:
    return Conflict(
        f"The database {name_of(url)} is in use. Stop every server, worker and program that has it open, then try "
        f"again.{more} Nothing was changed.",
        code="database_in_use",
    )
