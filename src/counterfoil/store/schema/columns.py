"""Column types, and the declaration of a table from a record's fields."""

import json
from collections.abc import Iterable
from enum import StrEnum
from types import NoneType
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Double,
    ForeignKey,
    FromClause,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    literal_column,
    text,
)
from sqlalchemy.schema import SchemaItem

from counterfoil.core.effect_state import states_of
from counterfoil.store.encryption import cipher

T = TypeVar("T")

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Json(TypeDecorator[Any]):
    """ASCII JSON in a text column. Free text goes here too, since PostgreSQL cannot hold a raw NUL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else _encode(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


class EncryptedJson(TypeDecorator[Any]):
    """`Json` that is encrypted if the database has a key. SQL can tell only whether it is NULL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if value is None:
            return None
        key = cipher.current.get().writer
        return _encode(value) if key is None else cipher.encrypt_text(key, _encode(value))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        return json.loads(cipher.current.get().decrypt_text(value) if value[:1] == cipher.TEXT_MARK else value)


class EncryptedBinary(TypeDecorator[bytes]):
    """Bytes that are encrypted if the database has a key. They must not themselves begin with `cipher.BYTES_MARK`."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        key = cipher.current.get().writer
        return value if key is None or value is None else cipher.encrypt_bytes(key, value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return cipher.current.get().decrypt_bytes(value) if value and value[:1] == cipher.BYTES_MARK else value


def encrypted_in(table: Table) -> list[Column[Any]]:
    return [column for column in table.c if isinstance(column.type, EncryptedJson | EncryptedBinary)]


DERIVED = "derived"
"""Marks a readable copy of an encrypted column. It is made again when needed, so copies and rotations empty it."""


def derived_in(table: Table) -> list[str]:
    return [column.name for column in table.c if DERIVED in column.info]


def among(values: Iterable[str], column: str = "status") -> str:
    return "{} IN ({})".format(column, ", ".join(f"'{value}'" for value in values))


def status_in(table: FromClause, statuses: Iterable[str]) -> ColumnElement[bool]:
    """Match rows by status, spelled out, since neither database matches parameters to a partial index."""
    column, values = (table.c.state, states_of(*statuses)) if "state" in table.c else (table.c.status, statuses)
    return column.in_([literal_column(f"'{value}'") for value in values])


def partial_index(name: str, *columns: str, statuses: Iterable[str], unique: bool = False) -> Index:
    return index_where(name, *columns, condition=among(statuses), unique=unique)


def index_where(name: str, *columns: str, condition: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=text(condition), postgresql_where=text(condition))


class Enumerated(TypeDecorator[StrEnum]):
    """Text that is read back as a member of an enumeration."""

    impl = Text
    cache_ok = True

    def __init__(self, members: type[StrEnum]) -> None:
        super().__init__()
        self.members = members

    def process_result_value(self, value: str | None, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.members(value)


class Stored:
    """Says in a field's annotation how its column differs from the usual one. It takes the options of `Column`."""

    def __init__(self, **options: Any) -> None:
        self.options = options


Key = Annotated[T, Stored(primary_key=True)]
AsJson = Annotated[T, Stored(type_=Json)]
Encrypted = Annotated[T, Stored(type_=EncryptedJson)]
EncryptedBytes = Annotated[bytes, Stored(type_=EncryptedBinary)]
EncryptedValue = Annotated[Any, Stored(type_=EncryptedJson, nullable=True)]
Big = Annotated[int, Stored(type_=BigInteger)]
# SQLite only numbers a key that is declared INTEGER.
Serial = Annotated[int, Stored(type_=BigInteger().with_variant(Integer, "sqlite"))]
# Compared byte by byte on both databases, so that a prefix is a range.
Bytewise = Annotated[str, Stored(type_=Text().with_variant(Text(collation="C"), "postgresql"))]
ThreadId = Annotated[Serial, Stored(references="cf_threads.id")]
RunId = Annotated[str, Stored(references="cf_runs.id")]
EffectId = Annotated[str, Stored(references="cf_effects.id")]
KeyId = Annotated[str, Stored(references="cf_keys.id")]

_PLAIN = {str: Text, int: Integer, float: Double, bool: Boolean}
metadata = MetaData()


class RecordTable(Table, Generic[T]):
    """A table whose rows are read as one dataclass."""

    inherit_cache = True
    record: type[T]


def table(name: str, record: type[T], *constraints: SchemaItem, **options: Any) -> RecordTable[T]:
    """Declare a table with a column for each field of a dataclass. Only `| None` makes a column nullable."""
    columns = [_column(field, hint) for field, hint in get_type_hints(record, include_extras=True).items()]
    made: RecordTable[T] = RecordTable(name, metadata, *columns, *constraints, **options)
    made.record = record
    return made


def filled(value: T | None) -> T:
    """Return the value of a nullable column that its row's state requires, such as a sent effect's `sent_at`."""
    assert value is not None
    return value


def _column(name: str, hint: Any) -> Column[Any]:
    is_optional = NoneType in get_args(hint)
    hint = get_args(hint)[0] if is_optional else hint
    base, *marks = get_args(hint) if get_origin(hint) is Annotated else [hint]
    options: dict[str, Any] = {"nullable": is_optional} | {k: v for mark in marks for k, v in mark.options.items()}
    sql_type = options.pop("type_", None) or _PLAIN.get(base) or Enumerated(base)
    references = [ForeignKey(options.pop("references"))] if "references" in options else []
    return Column(name, sql_type, *references, **options)
