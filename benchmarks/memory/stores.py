"""Our store on each database, and LangGraph's own, with the same memories.

One user's memories are put, and their rows are copied for the other users. An exact search costs the same whatever
the vectors are.
"""

import os
import zlib
from contextlib import closing
from unittest.mock import patch

import numpy
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import PostgresStore

from benchmarks.command import Bench
from counterfoil import Principal
from counterfoil.graph.memory_index import MemoryIndex
from counterfoil.graph.memory_store import Memory
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.encryption import cipher

DIMS = 384
EACH = 100
"""Memories of one user."""


def embed(texts: list[str]) -> list[list[float]]:
    """Takes next to no time, so that only the store is measured."""
    return [numpy.random.default_rng(zlib.crc32(text.encode())).normal(size=DIMS).tolist() for text in texts]


_INDEX = {"embed": embed, "dims": DIMS, "fields": ["text"]}


def _puts(user: int) -> list[PutOp]:
    values = ({"text": f"Fact {n} about this user, in a usual sentence.", "kind": n % 10} for n in range(EACH))
    return [PutOp(("users", str(user)), str(n), value) for n, value in enumerate(values)]


def _copying(table: str, columns: list[str], namespace: str, users: int) -> str:
    """Return SQL that copies a table's rows for each further user `n`. The first column is the namespace."""
    return (
        f"WITH RECURSIVE users(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM users WHERE n + 1 < {users}) "
        f"INSERT INTO {table} ({', '.join(columns)}) SELECT {namespace}, {', '.join(columns[1:])} FROM users, {table}"
    )


def ours(bench: Bench, url: str, users: int, *, is_encrypted: bool = False) -> BaseStore:
    with patch.dict(os.environ, {cipher.VARIABLE: cipher.new_key() if is_encrypted else ""}):
        db = bench.enter_context(closing(Database(engines.parse(url), 600)))
    store = Memory(db, Principal("bench"), None, index=MemoryIndex(_INDEX, "index"))
    store.batch(_puts(0))
    columns = ["namespace", *(it.name for it in schema.memories.c if it.name != "namespace")]
    for sql in (_copying("cf_memories", columns, """'"users","' || n || '",'""", users), "ANALYZE cf_memories"):
        db.write(lambda tx, sql=sql: tx.connection.exec_driver_sql(sql))
    return store


def in_memory(users: int) -> BaseStore:
    vectors = dict(zip(texts := [op.value["text"] for op in _puts(0)], embed(texts), strict=True))
    store = InMemoryStore(index={**_INDEX, "embed": lambda some: [vectors.get(it) or embed([it])[0] for it in some]})
    for user in range(users):
        store.batch(_puts(user))
    return store


def on_postgres(bench: Bench, url: str, users: int) -> BaseStore:
    """Return a `PostgresStore` with no HNSW index, so that it is exact too."""
    store = bench.enter_context(
        PostgresStore.from_conn_string(url, index={**_INDEX, "ann_index_config": {"kind": "flat"}})
    )
    store.setup()
    store.batch(_puts(0))
    for table, *columns in (("store", "value"), ("store_vectors", "field_name", "embedding")):
        store.conn.execute(_copying(table, ["prefix", "key", *columns], "'users.' || n", users))
    store.conn.execute("ANALYZE")
    return store
