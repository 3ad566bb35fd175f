"""The database of one of LangGraph's stock savers, opened so that nothing in it can change, and seen at one moment.

The saver itself reads every checkpoint. Only their ids are asked for here, since its own `list` would load the whole
database at once, and give up at the first value that it cannot read.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from counterfoil.core.errors import InvalidInput, NotFound, Unavailable
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines

_IDS = "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = {}"

_WRITTEN = "SELECT count(*), sum(length({value})) FROM {table} WHERE thread_id = {{0}} AND checkpoint_id >= {{0}}"


@dataclass(frozen=True)
class Stock:
    connection: Any
    is_sqlite: bool
    errors: type[Exception]
    """The class of the database's own errors, as against errors of one thread."""

    def _rows(self, query: str, *parameters: str) -> list[tuple[str, ...]]:
        found = self.connection.execute(query.format("?" if self.is_sqlite else "%s"), parameters)
        return sorted(tuple(row if self.is_sqlite else row.values()) for row in found)

    def threads(self) -> list[str]:
        return [name for (name,) in self._rows("SELECT DISTINCT thread_id FROM checkpoints")]

    def checkpoints(self, thread: str) -> list[tuple[str, str]]:
        """Return the namespace and id of each of a thread's checkpoints, oldest first."""
        return sorted(((ns, id) for ns, id in self._rows(_IDS, thread)), key=lambda row: row[1])

    def written(self, thread: str, since: str) -> str:
        """Return how much tasks have written from the checkpoint `since` on. Each answer or result adds to it."""
        table, value = ("writes", "value") if self.is_sqlite else ("checkpoint_writes", "blob")
        [(count, size)] = self._rows(_WRITTEN.format(table=table, value=value), thread, since)
        return f"{count}:{size}"

    def hold_still(self) -> None:
        """Begin the snapshot. Call this after the saver's setup, which on SQLite ends any transaction."""
        if self.is_sqlite:
            self.connection.execute("BEGIN")


@contextmanager
def opened(url: URL) -> Iterator[Stock]:
    path, name = engines.path_of(url), sessions.name_of(url)
    if path is not None and not path.is_file():
        raise NotFound(f"There is no file {path}.")
    if path is None:
        import psycopg
    errors: type[Exception] = sqlite3.Error if path else psycopg.Error
    try:
        with closing(_sqlite(path) if path else _postgres(url)) as connection:
            stock = Stock(connection, path is not None, errors)
            try:
                stock.checkpoints("")
            except errors as error:
                saver = "SqliteSaver" if path else "PostgresSaver"
                raise InvalidInput(
                    f"{name} is not the database of a {saver}: {engines.cause_of(error)}.", code="not_a_saver"
                ) from error
            yield stock
    except errors as error:
        raise Unavailable(f"{name} cannot be read: {engines.cause_of(error)}. Check it, then import again.") from error


def _sqlite(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    # The saver begins by setting the journal mode, which fails on a read-only file that has another.
    connection.set_authorizer(lambda act, *_: sqlite3.SQLITE_IGNORE if act == sqlite3.SQLITE_PRAGMA else 0)
    return connection


def _postgres(url: URL) -> Any:
    from psycopg import IsolationLevel
    from psycopg.rows import dict_row

    connection = engines.connect_directly(url, row_factory=dict_row, prepare_threshold=None)
    connection.read_only, connection.isolation_level = True, IsolationLevel.REPEATABLE_READ
    connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    return connection
