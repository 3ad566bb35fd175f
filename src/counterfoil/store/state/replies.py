"""Models' replies that a live run may need again, as bytes that `gate.usage.model_replies` understands."""

from collections.abc import Mapping

from sqlalchemy import bindparam, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import replies

_OF_THREAD = replies.c.thread_id == bindparam("thread")
_ALL = Prepared(select(*replies.c["id", "value"]).where(_OF_THREAD))
_DELETE_ALL = Prepared(replies.delete().where(_OF_THREAD))
_DELETE = Prepared(replies.delete().where(_OF_THREAD, replies.c.id == bindparam("reply")))


def of_thread(tx: Tx, thread_id: int) -> dict[str, bytes]:
    return {row.id: row.value for row in tx.all(_ALL, thread=thread_id)}


def expect_of_thread(tx: Tx, thread_id: int) -> None:
    tx.expect(_ALL, thread=thread_id)


def save(tx: Tx, thread_id: int, changes: Mapping[str, bytes | None]) -> None:
    """Store each value under its id, and delete those that are None. It is safe to apply twice."""
    tx.upsert(replies, [{"thread_id": thread_id, "id": id, "value": it} for id, it in changes.items() if it])
    tx.execute_many(_DELETE, [{"thread": thread_id, "reply": id} for id, it in changes.items() if it is None])


def delete_all(tx: Tx, thread_id: int) -> None:
    tx.execute(_DELETE_ALL, thread=thread_id)
