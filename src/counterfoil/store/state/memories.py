"""A tenant's long-term memories. Every query here names the tenant."""

import json
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, bindparam, or_, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import MemoryRecord, memories

Namespace = tuple[str, ...]


def _encode(namespace: Namespace) -> str:
    """Return a namespace as text. Each label ends in a comma outside its quotes, so none is a prefix of another."""
    return "".join(f"{json.dumps(label)}," for label in namespace)


def decode(text: str) -> Namespace:
    return tuple(json.loads(f"[{text.removesuffix(',')}]"))


def _one(tenant: str, namespace: Namespace, key: str) -> list[ColumnElement[bool]]:
    return [memories.c.tenant == tenant, memories.c.namespace == _encode(namespace), memories.c.key == key]


def _unexpired(tx: Tx) -> ColumnElement[bool]:
    return or_(memories.c.expires_at.is_(None), memories.c.expires_at > tx.now)


def _below(tenant: str, prefix: Namespace) -> list[ColumnElement[bool]]:
    start = _encode(prefix)
    # Encoded namespaces are printable ASCII, which all sorts below DEL.
    return [memories.c.tenant == tenant, memories.c.namespace >= start, memories.c.namespace < f"{start}\x7f"]


def get(tx: Tx, tenant: str, namespace: Namespace, key: str) -> MemoryRecord | None:
    return tx.record(MemoryRecord, select(memories).where(*_one(tenant, namespace, key), _unexpired(tx)))


def put(
    tx: Tx,
    tenant: str,
    namespace: Namespace,
    key: str,
    value: Any,
    ttl: float | None,
    by: str,
    thread_id: int | None = None,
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
    query = select(memories).where(*_below(tenant, prefix), _unexpired(tx))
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
        rows = tx.scan(MemoryRecord, select(memories).where(*_below(tenant, prefix), _unexpired(tx)))
        return [decode(namespace) for namespace in {row.namespace for row in rows if keeps(row)}]
    query = select(memories.c.namespace).where(*_below(tenant, prefix), _unexpired(tx)).distinct()
    return [decode(row.namespace) for row in tx.all(query)]


_PURGE = Prepared(memories.delete().where(memories.c.expires_at <= bindparam("now")))


def purge_expired(tx: Tx) -> None:
    tx.execute(_PURGE, now=tx.now)
