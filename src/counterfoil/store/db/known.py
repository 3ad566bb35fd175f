"""What a transaction knows without asking the database: rows that were read ahead, and records that it holds.

A read that was made ahead answers only if the outcome is that of making it now. Reads keep their order, among
themselves and with locks, so none that was sent before a lock is used after it. A read moves ahead only of writes to
other tables. A record is held from when this transaction inserts, updates or locks its row, since nobody else can then
change it.
"""

import json
from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any

from sqlalchemy import Column, Connection, Table

from counterfoil.store.db.prepared import Parameters, Prepared
from counterfoil.store.schema.columns import EncryptedBinary, EncryptedJson, Enumerated, Json


class Known:
    def __init__(self) -> None:
        self.expected: list[tuple[Prepared, Parameters]] = []
        self.records: dict[tuple[str, str | int], Any] = {}
        """By the name of the table and the id."""
        self._ahead: list[tuple[Prepared, Parameters, Callable[[], list[Any]]]] = []

    def rows(self, connection: Connection, query: Prepared, parameters: Parameters) -> list[Any]:
        """Return a query's rows. If they have to be fetched, the reads that are expected go just behind it."""
        for at, (early, its_parameters, fetch) in enumerate(self._ahead):
            if early is query and its_parameters == parameters:
                del self._ahead[: at + 1]
                return fetch()
        expected, self.expected = self.expected, []
        if (query, parameters) in expected:
            del expected[: expected.index((query, parameters)) + 1]
        fetch = query.start(connection, parameters)
        self._ahead = [(later, given, later.start(connection, given)) for later, given in expected]
        return fetch()

    def forget_reads(self, tables: Set[str] | None = None) -> None:
        """Drop what was read ahead from these tables, or from any."""
        if self._ahead:
            self._ahead = [it for it in self._ahead if tables is not None and tables.isdisjoint(it[0].tables)]

    def forget(self, tables: Set[str] | None = None) -> None:
        """Drop all that is known of these tables, or of any."""
        self.forget_reads(tables)
        self.records = {key: it for key, it in self.records.items() if tables is not None and key[0] not in tables}


def as_read(table: Table, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values as they would be read back: a tuple in JSON as a list, say, and 1 in a float's column as 1.0."""
    readers = _readers(table)
    return {name: None if value is None else readers[name](value) for name, value in values.items()}


@cache
def _readers(table: Table) -> dict[str, Callable[[Any], Any]]:
    return {column.name: _reader(column) for column in table.c}


def _reader(column: Column[Any]) -> Callable[[Any], Any]:
    match column.type:
        case Json() | EncryptedJson():
            return lambda value: value if type(value) is str else json.loads(json.dumps(value))
        case Enumerated(members=members):
            return members
        case EncryptedBinary():
            return bytes
    return column.type.python_type
