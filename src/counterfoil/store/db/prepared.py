"""Statements that every run makes, compiled by SQLAlchemy once and then run on the driver's own cursor.

SQLAlchemy's way from a statement to its rows costs several times what the database does for one of these.
They take no expanding parameters, and no column of ours has a default that Python computes.
On PostgreSQL they are only queued, until a result is needed: see `pipeline`.
"""

import re
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect
from sqlalchemy.exc import DBAPIError

T = TypeVar("T")
Parameters = Mapping[str, Any]
_Converters = list[tuple[Any, Callable[[Any], Any]]]
_TABLE = re.compile(r"\bcf_\w+")


class Prepared:
    def __init__(self, statement: Any) -> None:
        self.statement = statement
        self.tables: frozenset[str] = frozenset()
        """The names of the tables that it mentions, once it has been run."""
        self._forms: dict[tuple[str, ...], _Form] = {}

    def start(self, connection: Connection, parameters: Parameters) -> Callable[[], list[Any]]:
        """Run or queue the statement, and return a function that gives its rows as named tuples."""
        form, cursor = self._run(connection, [parameters])
        return partial(call_driver, connection, form.sql, form.fetched, cursor, connection.dialect)

    def execute(self, connection: Connection, each: Sequence[Parameters]) -> None:
        """Run or queue the statement for each set of parameters, all with the same names."""
        self._run(connection, each)

    def count_changed(self, connection: Connection, parameters: Parameters) -> int:
        form, cursor = self._run(connection, [parameters])
        return int(call_driver(connection, form.sql, lambda: cursor.rowcount))

    def _run(self, connection: Connection, each: Sequence[Parameters]) -> tuple["_Form", Any]:
        key = connection.dialect.name, *each[0]  # An INSERT or an UPDATE sets the columns that it is given.
        if (form := self._forms.get(key)) is None:
            form = _Form(self.statement, connection.dialect, list(each[0]))
            self.tables = frozenset(_TABLE.findall(form.sql))
            self._forms[key] = form
        return form, call_driver(connection, form.sql, form.run, connection, each)


def can_defer(connection: Connection) -> bool:
    """Return whether statements can wait in a `Pipeline`. An error inside a savepoint has to be raised inside it."""
    if connection.dialect.name == "sqlite" or connection.in_nested_transaction():
        return False
    return hasattr(connection.connection.dbapi_connection, "deferring_cursor")


def call_driver(connection: Connection, sql: str | None, function: Callable[..., T], /, *args: Any) -> T:
    """Call a function of the driver, and raise its errors as SQLAlchemy would."""
    try:
        return function(*args)
    except connection.dialect.loaded_dbapi.Error as error:
        if is_lost := connection.dialect.is_disconnect(error, connection.connection, None):
            connection.invalidate(error)
        base = connection.dialect.loaded_dbapi.Error
        raise DBAPIError.instance(sql, None, error, base, connection_invalidated=is_lost) from error


class _Form:
    """A statement for one database and one set of parameter names."""

    def __init__(self, statement: Any, dialect: Dialect, names: list[str]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=names)
        self.sql: str = compiled.string
        assert "POSTCOMPILE" not in self.sql, "A prepared statement cannot have an expanding parameter."
        self._order: list[str] | None = compiled.positiontup
        binds = {name: compiled.binds[name] for name in compiled.params}
        self._constants = {name: bind.effective_value for name, bind in binds.items() if not bind.required}
        converters = {name: bind.type.dialect_impl(dialect).bind_processor(dialect) for name, bind in binds.items()}
        self._to_driver: _Converters = [(name, convert) for name, convert in converters.items() if convert]
        self._types = [column.type for column in getattr(statement, "exported_columns", ())]
        self._reading: tuple[Any, _Converters] | None = None

    def run(self, connection: Connection, each: Sequence[Parameters]) -> Any:
        driver: Any = connection.connection.dbapi_connection
        cursor = driver.deferring_cursor() if can_defer(connection) else driver.cursor()
        if len(each) == 1:
            return cursor.execute(self.sql, self._bound(each[0]))
        cursor.executemany(self.sql, map(self._bound, each))
        return cursor

    def _bound(self, parameters: Parameters) -> Any:
        values = {**self._constants, **parameters}
        for name, convert in self._to_driver:
            if values[name] is not None:
                values[name] = convert(values[name])
        return values if self._order is None else [*map(values.__getitem__, self._order)]

    def fetched(self, cursor: Any, dialect: Dialect) -> list[Any]:
        if not self._types:
            return []
        if self._reading is None:
            described = list(zip(self._types, cursor.description, strict=True))
            found = (type.dialect_impl(dialect).result_processor(dialect, column[1]) for type, column in described)
            row = namedtuple("Row", [column[0] for _, column in described], rename=True)  # type: ignore[misc]
            self._reading = row._make, [(at, convert) for at, convert in enumerate(found) if convert]
        make, converters = self._reading
        rows = []
        for values in map(list, cursor.fetchall()):
            for at, convert in converters:
                if values[at] is not None:
                    values[at] = convert(values[at])
            rows.append(make(values))
        return rows
