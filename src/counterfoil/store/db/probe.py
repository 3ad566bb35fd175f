"""Checking whether a Counterfoil database exists without changing it, and creating or migrating one."""

from pathlib import Path

from sqlalchemy import URL, inspect

from counterfoil.core.errors import NotFound, Unavailable
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.migrations import VERSION_TABLE


def is_absent(url: URL) -> bool:
    """Return whether opening the database would create it. If it is unreadable, say no and let the opening explain."""
    try:
        with sessions.connected(url) as connection:  # `Database` would switch someone else's file to WAL.
            return not inspect(connection).has_table(VERSION_TABLE)
    except NotFound:
        return True
    except (OSError, Unavailable):
        return False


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
