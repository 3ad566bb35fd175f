"""The inventory's database. Each change is one transaction, which also writes its audit row."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from pydantic import BaseModel

PATH = os.path.abspath(os.environ.get("INVENTORY_DB", "inventory.db"))

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS items (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    category TEXT NOT NULL,
    quantity INTEGER NOT NULL CHECK (quantity >= 0),
    reorder_level INTEGER NOT NULL
) STRICT;
CREATE TABLE IF NOT EXISTS audit (
    id INTEGER PRIMARY KEY,
    item_id INTEGER NOT NULL REFERENCES items,
    change INTEGER NOT NULL,
    quantity INTEGER NOT NULL,
    reference TEXT NOT NULL,
    actor TEXT NOT NULL,
    idempotency_key TEXT NOT NULL UNIQUE,
    at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
) STRICT;
"""


class Item(BaseModel):
    id: int
    name: str
    category: str
    quantity: int
    reorder_level: int


class Adjustment(BaseModel):
    """A row of the audit log. `quantity` is the stock after the change."""

    id: int
    item_id: int
    change: int
    quantity: int
    reference: str
    actor: str


class Refusal(Exception):
    """The change was rolled back."""


@contextmanager
def _connection() -> Iterator[sqlite3.Connection]:
    """One for each call, since calls run in threads. Leaving commits, or on an exception rolls back."""
    with closing(sqlite3.connect(PATH, timeout=30, isolation_level="IMMEDIATE")) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA synchronous = FULL")  # The ledger takes a commit here for a fact.
        yield db


def prepare() -> None:
    with _connection() as db:
        db.executescript(_SCHEMA)


def create(name: str, category: str, quantity: int, reorder_level: int, actor: str, key: str) -> Item:
    with _connection() as db:
        row = db.execute(
            "INSERT INTO items (name, category, quantity, reorder_level) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (name) DO NOTHING RETURNING *",
            (name, category, quantity, reorder_level),
        ).fetchone()
        if row is None:
            raise Refusal(f"There is already an item named {name!r}.")
        _audit(db, row, quantity, "CREATED", actor, key)
        return Item(**row)


def adjust(item_id: int, change: int, reference: str, actor: str, key: str) -> Adjustment:
    with _connection() as db:
        row = db.execute(
            "UPDATE items SET quantity = quantity + :change WHERE id = :id AND quantity + :change >= 0 RETURNING *",
            {"id": item_id, "change": change},
        ).fetchone()
        if row is not None:
            return _audit(db, row, change, reference, actor, key)
        item = db.execute("SELECT quantity FROM items WHERE id = ?", (item_id,)).fetchone()
        if item is None:
            raise Refusal(f"There is no item {item_id}.")
        raise Refusal(f"Not enough stock: item {item_id} has {item['quantity']}, and {-change} were asked for.")


def _audit(db: sqlite3.Connection, item: sqlite3.Row, change: int, reference: str, actor: str, key: str) -> Adjustment:
    row = db.execute(
        "INSERT INTO audit (item_id, change, quantity, reference, actor, idempotency_key) VALUES (?, ?, ?, ?, ?, ?) "
        "RETURNING *",
        (item["id"], change, item["quantity"], reference, actor, key),
    ).fetchone()
    return Adjustment(**row)


def audited(key: str) -> Adjustment | None:
    with _connection() as db:
        db.execute("BEGIN IMMEDIATE")  # Waits for any write under way, so that "none" is final.
        row = db.execute("SELECT * FROM audit WHERE idempotency_key = ?", (key,)).fetchone()
        return Adjustment(**row) if row else None


def items(item_id: int | None = None, category: str | None = None, low_stock: bool = False) -> list[Item]:
    with _connection() as db:
        rows = db.execute(
            "SELECT * FROM items WHERE (:id IS NULL OR id = :id) AND (:category IS NULL OR category = :category) "
            "AND (NOT :low OR quantity <= reorder_level) ORDER BY id",
            {"id": item_id, "category": category, "low": low_stock},
        )
        return [Item(**row) for row in rows]
