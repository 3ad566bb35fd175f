"""Statements that every run makes, compiled by SQLAlchemy once and then run on the driver's own cursor.

SQLAlchemy's way from a statement to its rows costs several times what the database does for one of these.
They take no expanding parameters, and no column of ours has a default that Python computes.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Dialect
from sqlalchemy.exc import DBAPIError

Parameters = Mapping[str, Any]
_Converters = list[tuple[Any, Callable[[Any], Any]]]


class Prepared:
    def __init__(self, statement: Any) -> None:
        self.statement = statement
        self._forms: dict[tuple[str, ...], _Form] = {}

    def rows(self, connection: Connection, parameters: Parameters) -> list[Any]:
        """Run the statement once, and return its rows as named tuples."""
        return self._run(connection, [parameters])[0]

    def execute(self, connection: Connection, each: Sequence[Parameters]) -> int:
        """Run the statement for each set of parameters, all with the same names. Return the count of changed rows."""
        return self._run(connection, each)[1]

    def _run(self, connection: Connection, each: Sequence[Parameters]) -> tuple[list[Any], int]:
        dialect = connection.dialect
        key = dialect.name, *each[0]  # An INSERT or an UPDATE sets the columns that it is given.
        form = self._forms.get(key) or self._forms.setdefault(key, _Form(self.statement, dialect, list(each[0])))
        proxy: Any = connection.connection
        try:
            cursor = proxy.dbapi_connection.cursor()
            if len(each) == 1:
                cursor.execute(form.sql, form.bound(each[0]))
            else:
                cursor.executemany(form.sql, map(form.bound, each))
            return form.fetched(cursor, dialect), cursor.rowcount
        except dialect.loaded_dbapi.Error as error:
            if is_lost := dialect.is_disconnect(error, proxy, None):
                connection.invalidate(error)
            base = dialect.loaded_dbapi.Error
            raise DBAPIError.instance(form.sql, None, error, base, connection_invalidated=is_lost) from error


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

    def bound(self, parameters: Parameters) -> Any:
        values = {**self._constants, **parameters}
        for name, convert in self._to_driver:
            values[name] = convert(values[name])
        return values if self._order is None else [values[name] for name in self._order]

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
