"""The keyring: one row that says which encryption keys a database uses, and holds the secret of its keyed digests.

1. A process that lacks any key in use can do nothing, so it can neither fail a run nor write what others cannot read.
2. Every process writes with the database's current key, wherever that stands in its own list.
3. A first key that the database has never had becomes the current one, at that process's first write.

Each change gives the row a new key version (the column `stamp`), which every write reads along with the clock. A
transaction that finds another version than its process knew is run again, after the row has been read anew.
"""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from sqlalchemy import select, text

from counterfoil.core.errors import Conflict
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.encryption import cipher
from counterfoil.store.encryption.cipher import NONE, Encryption, Key
from counterfoil.store.schema import effects, vault

Keys = Mapping[str, Key | None]

_STATE = select(*vault.c["stamp", "current", "in_use", "retired"])


def state(tx: Tx) -> Row | None:
    """Return the keyring's row without its secret, which needs no key."""
    return tx.first(_STATE)


def load(tx: Tx, keys: Keys) -> Encryption | None:
    """Read the keyring, if there is one. Raises `Unavailable` if `keys` lacks a key that is in use."""
    if (row := state(tx)) is None:
        return None
    if lacking := [id for id in row.in_use if id != NONE and id not in keys]:
        raise cipher.missing(lacking, keys)
    first = next(iter(keys), NONE)
    new_key_id = None if first in (NONE, *row.in_use, *row.retired) else first
    secret = bytes.fromhex(tx.all(select(vault.c.secret))[0].secret)
    return Encryption(keys, row.stamp, keys.get(row.current), secret, new_key_id)


def create(tx: Tx, keys: Keys) -> None:
    """Create the keyring if it is absent. The transaction's writer must be the first key."""
    if tx.first(select(effects.c.id).limit(1)) and state(tx) is None:
        raise Conflict(
            f"The table {vault.name} is empty, though the ledger is not. Without its row no business key would be "
            "recognised, and effects would be sent again. Restore the row from a backup.",
            code="damaged",
        )
    first = next(iter(keys), NONE)
    row = {"current": first, "in_use": [first], "retired": [], "secret": os.urandom(32).hex()}
    tx.append_if_absent(vault, {"id": 1, "stamp": uuid.uuid4().hex, **row})


def await_others(tx: Tx) -> None:
    """Wait for each transaction that has read the key version, and hold back new ones. SQLite has one writer."""
    if tx.connection.dialect.name == "postgresql":
        # Everybody queues behind this, so it gives way to a long reader, and is tried again.
        tx.execute(text("SET LOCAL lock_timeout = '500ms'"))
        tx.execute(text(f"LOCK TABLE {vault.name} IN ACCESS EXCLUSIVE MODE"))


def _change(tx: Tx, **values: Any) -> None:
    tx.execute(vault.update().values(stamp=uuid.uuid4().hex, **values))


def make_current(tx: Tx, id: str) -> None:
    """Make the key `id` the one that every process writes with. It must be the transaction's writer."""
    await_others(tx)
    [row] = tx.all(select(vault))  # Which fails if another process has meanwhile brought a key that we lack.
    if row.current != id:
        in_use, retired = sorted({*row.in_use, id}), sorted({*row.retired} - {id})
        _change(tx, current=id, in_use=in_use, retired=retired, secret=row.secret)


def retire_others(tx: Tx, seen: Row) -> bool:
    """Retire all keys but the current one, once no value uses them. Return False if the row changed since `seen`."""
    await_others(tx)
    if tx.all(_STATE)[0].stamp != seen.stamp:
        return False
    if others := {*seen.in_use} - {seen.current}:
        _change(tx, in_use=[seen.current], retired=sorted({*seen.retired, *others}))
    return True
