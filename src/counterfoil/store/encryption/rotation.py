"""Encrypting every stored value anew under one key, beside live traffic, and counting the values under each key."""

import time
from collections import Counter
from functools import partial
from itertools import accumulate
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    LargeBinary,
    Table,
    Text,
    bindparam,
    case,
    func,
    or_,
    select,
    tuple_,
    type_coerce,
)

from counterfoil.core.errors import Conflict, InvalidInput
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.encryption import keyring
from counterfoil.store.encryption.cipher import BYTES_MARK, ID_LENGTH, NONE, TEXT_MARK, VARIABLE
from counterfoil.store.schema import derived_in, encrypted_in, metadata
from counterfoil.store.schema.columns import EncryptedBinary

# One transaction's share, which is how long a live write may have to wait. A larger row goes alone.
ROWS, _BYTES = 200, 2_000_000

Position = tuple[Any, ...]


def _tables() -> list[Table]:
    return [table for table in metadata.sorted_tables if encrypted_in(table)]


def _key_of(column: Column[Any]) -> ColumnElement[Any]:
    """Return SQL for the id of a value's key, as text or bytes like its column. It is NULL for a plain value."""
    kind, mark = (LargeBinary, BYTES_MARK) if isinstance(column.type, EncryptedBinary) else (Text, TEXT_MARK)
    stored = type_coerce(column, kind)
    return case((func.substr(stored, 1, 1, type_=kind) == mark, func.substr(stored, 2, ID_LENGTH, type_=kind)))


def _is_stale(column: Column[Any], id: str) -> ColumnElement[bool]:
    if id == NONE:
        return _key_of(column).is_not(None)
    wanted = id.encode() if isinstance(column.type, EncryptedBinary) else id
    return column.is_not(None) & _key_of(column).is_distinct_from(wanted)


def census(tx: Tx) -> Counter[str]:
    """Count the stored values under each key. This needs none of the keys."""
    counts: Counter[str] = Counter()
    for column in (column for table in _tables() for column in encrypted_in(table)):
        ids = select(_key_of(column).label("id")).where(column.is_not(None)).subquery()
        for id, count in tx.all(select(ids.c.id, func.count()).group_by(ids.c.id)):
            counts[id.decode(errors="replace") if isinstance(id, bytes) else id or NONE] += count
    return counts


def rotate(db: Database) -> tuple[str, int]:
    """Put every value under the process's first key. Return that key's id, and how many rows were rewritten."""
    if (id := next(iter(db.keys), None)) is None:
        raise InvalidInput(
            f"${VARIABLE} is not set. Put a key from `counterfoil encryption new-key` first in it.",
            code="bad_encryption_key",
        )
    db.change_keyring(partial(keyring.make_current, id=id), id)
    rewritten = 0
    while True:
        rewritten += sum(_rewrite_table(db, table, id) for table in _tables())
        # A thread that is being copied may be taking old values to where the pass has already been.
        db.change_keyring(keyring.await_others, id)
        seen, counts = db.read(lambda tx: (keyring.state(tx), census(tx)))
        assert seen is not None
        if seen.current != id:
            raise Conflict(f"Another process has made {seen.current} the current key. Rotate to that one instead.")
        if set(counts) == {id} and db.change_keyring(partial(keyring.retire_others, seen=seen), id):
            db.scrub()
            return id, rewritten
        time.sleep(0.1)


def _rewrite_table(db: Database, table: Table, id: str) -> int:
    rewritten, after = 0, None
    while True:
        stale, after = db.read(partial(_next_stale, table=table, id=id, after=after))
        if after is None:
            return rewritten
        if stale:
            rewritten += db.write_and_rest(partial(_rewrite, table=table, rows=stale))


def _next_stale(tx: Tx, table: Table, id: str, after: Position | None) -> tuple[list[Position], Position | None]:
    """Scan the next few rows. Return the positions of those under another key, and the last position scanned."""
    key, columns = list(table.primary_key), encrypted_in(table)
    size: Any = sum(func.coalesce(func.length(column), 0) for column in columns)
    query = select(or_(*(_is_stale(column, id) for column in columns)), size, *key)
    query = query if after is None else query.where(tuple_(*key) > after)
    rows = tx.all(query.order_by(*key).limit(ROWS))
    fitting = sum(total <= _BYTES for total in accumulate(row[1] if row[0] else 0 for row in rows))
    rows = rows[: max(fitting, 1)]
    return [tuple(row[2:]) for row in rows if row[0]], tuple(rows[-1][2:]) if rows else None


def _rewrite(tx: Tx, table: Table, rows: list[Position]) -> int:
    """Rewrite rows under the current key. Locked rows are left for the next pass, so this cannot deadlock."""
    tx.check_keys()
    key, columns = list(table.primary_key), encrypted_in(table)
    query = select(*key, *columns).where(tuple_(*key).between(tuple_(*rows[0]), tuple_(*rows[-1])))
    query = query.where(tuple_(*key).in_(rows)).with_for_update(key_share=True, skip_locked=True)
    names = [f"_{column.name}" for column in key] + [column.name for column in columns]
    found = [dict(zip(names, row, strict=True)) | dict.fromkeys(derived_in(table)) for row in tx.all(query)]
    if found:
        tx.connection.execute(table.update().where(*(it == bindparam(f"_{it.name}") for it in key)), found)
    return len(found)
