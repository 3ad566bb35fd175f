"""A tenant's long-term memories. Every query here names the tenant."""

import json
import struct
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, bindparam, or_, select, tuple_

from counterfoil.store.db import pgvector
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import MemoryRecord, memories

Namespace = tuple[str, ...]

COLUMNS = [memories.c[field.name] for field in fields(MemoryRecord)]


@dataclass(frozen=True)
class Embedded:
    """A memory's vectors, in the form that `vectors.joined` gives, and the embedder that made them."""

    embedder: str | None = None
    vectors: bytes | None = None

    def columns(self, for_pgvector: bool) -> dict[str, Any]:
        floats = floats_of(self.vectors) if self.vectors and for_pgvector else None
        return {"embedder": self.embedder, "vectors": self.vectors, "floats": floats}


NOT_EMBEDDED = Embedded()


def floats_of(vectors: bytes) -> list[float]:
    return list(struct.unpack(f"<x{len(vectors) // 4}f", vectors))


def _encode(namespace: Namespace) -> str:
    """Return a namespace as text. Each label ends in a comma outside its quotes, so none is a prefix of another."""
    return "".join(f"{json.dumps(label)}," for label in namespace)


def decode(text: str) -> Namespace:
    return tuple(json.loads(f"[{text.removesuffix(',')}]"))


def _one(tenant: str, namespace: Namespace, key: str) -> list[ColumnElement[bool]]:
    return [memories.c.tenant == tenant, memories.c.namespace == _encode(namespace), memories.c.key == key]


def _unexpired(tx: Tx) -> ColumnElement[bool]:
    return or_(memories.c.expires_at.is_(None), memories.c.expires_at > tx.now)


def within(tx: Tx, tenant: str, prefix: Namespace, after: tuple[str, str] | None = None) -> list[ColumnElement[bool]]:
    """Match a tenant's unexpired memories under a prefix, and past the stored namespace and key of one of them."""
    start = _encode(prefix)
    # Given both lower bounds, SQLite could seek to the first on every page.
    lowest = memories.c.namespace >= start if after is None else tuple_(memories.c.namespace, memories.c.key) > after
    # Encoded namespaces are printable ASCII, which all sorts below DEL.
    return [memories.c.tenant == tenant, lowest, memories.c.namespace < f"{start}\x7f", _unexpired(tx)]


def get(tx: Tx, tenant: str, namespace: Namespace, key: str) -> MemoryRecord | None:
    return tx.record(MemoryRecord, select(*COLUMNS).where(*_one(tenant, namespace, key), _unexpired(tx)))


def put(
    tx: Tx,
    tenant: str,
    namespace: Namespace,
    key: str,
    value: Any,
    ttl: float | None,
    by: str,
    thread_id: int | None = None,
    paths: list[str] | None = None,
    embedded: Embedded = NOT_EMBEDDED,
) -> None:
    tx.execute(memories.delete().where(*_one(tenant, namespace, key), memories.c.expires_at <= tx.now))
    row = {
        "tenant": tenant,
        "namespace": _encode(namespace),
        "key": key,
        "value": value,
        "written_by": by,
        "written_in": thread_id,
        "ttl": ttl,
        "expires_at": None if ttl is None else tx.now + ttl,
        "created_at": tx.now,
        "updated_at": tx.now,
        "paths": paths,
        **embedded.columns(for_pgvector=bool(embedded.vectors and pgvector.schema_of(tx))),
    }
    tx.upsert(memories, [row], keep=("created_at",))


def delete(tx: Tx, tenant: str, namespace: Namespace, key: str) -> None:
    tx.execute(memories.delete().where(*_one(tenant, namespace, key)))


def refresh(tx: Tx, rows: list[MemoryRecord]) -> None:
    for row in rows:
        where = _one(row.tenant, decode(row.namespace), row.key)
        tx.execute(memories.update().where(*where).values(expires_at=tx.now + memories.c.ttl))


def search(
    tx: Tx, tenant: str, prefix: Namespace, matches: Callable[[Any], bool] | None, offset: int, limit: int
) -> list[MemoryRecord]:
    """Return memories, most recently written first. Python runs the filter, so it means the same on both databases."""
    query = select(*COLUMNS).where(*within(tx, tenant, prefix))
    query = query.order_by(memories.c.updated_at.desc(), memories.c.namespace, memories.c.key)
    if matches is None:
        return tx.records(MemoryRecord, query.offset(offset).limit(limit))
    with closing(tx.scan(MemoryRecord, query)) as rows:
        return list(islice((row for row in rows if matches(row.value)), offset, offset + limit))


def namespaces(
    tx: Tx, tenant: str, prefix: Namespace, keeps: Callable[[MemoryRecord], bool] | None = None
) -> list[Namespace]:
    """Return the namespaces that hold an item or, with `keeps`, an item that it passes."""
    if keeps is not None:
        rows = tx.scan(MemoryRecord, select(*COLUMNS).where(*within(tx, tenant, prefix)))
        return [decode(namespace) for namespace in {row.namespace for row in rows if keeps(row)}]
    query = select(memories.c.namespace).where(*within(tx, tenant, prefix)).distinct()
    return [decode(row.namespace) for row in tx.all(query)]


_PURGE = Prepared(memories.delete().where(memories.c.expires_at <= bindparam("now")))


def purge_expired(tx: Tx) -> None:
    tx.execute(_PURGE, now=tx.now)
