"""Checking whether a Counterfoil database exists without changing it, and creating or migrating one."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import URL, inspect
from sqlalchemy.exc import DBAPIError

from counterfoil.store.admin import sessions
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.migrations import VERSION_TABLE


def is_absent(url: URL) -> bool:
    """Return whether opening the database would create it. If it is unreadable, say no and let the opening explain."""
    try:
        return _sqlite_is_absent(Path(url.database or "")) if url.get_backend_name() == "sqlite" else _lacks_tables(url)
    except (OSError, sqlite3.Error, DBAPIError):
        return False


def _sqlite_is_absent(path: Path) -> bool:
    if not path.exists():
        return True
    # Not through our engine, which would switch someone else's file to WAL.
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
        return not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [VERSION_TABLE]).fetchall()


def _lacks_tables(url: URL) -> bool:
    engine = engines.create(url, lease=0)
    try:
        return not inspect(engine).has_table(VERSION_TABLE)
    finally:
        engine.dispose()


def create(file: Path) -> Path:
    """Create an empty SQLite database, and close it so that it can be copied."""
    Database(engines.parse(file), lease=10).close()
    return file


def migrate(url: URL) -> str | None:
    """Migrate the database, and return the schema revision that it had before, if any."""
    before = None
    if not is_absent(url):
        with sessions.reading(url) as connection:
            before = sessions.required_mark(connection).revision
    Database(url, lease=10, as_stored=True).close()
    return before
