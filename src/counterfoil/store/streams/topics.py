"""What open streams wait for. A topic has a small value that changes when there is something new to read."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ARRAY, BigInteger, ColumnElement, Select, Text, any_, bindparam, func, select
from sqlalchemy.types import TypeEngine

from counterfoil.core.sdk_run import UNFINISHED
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.resources import api_keys
from counterfoil.store.runs import sdk_runs
from counterfoil.store.schema import KeyRecord, keys, legs, stream, threads
from counterfoil.store.streams import stream_parts
from counterfoil.store.streams.events import FOLLOW_SECONDS
from counterfoil.store.waiting import inbox

# Far below either database's limit on parameters.
_AT_ONCE = 1000


class _Among:
    """A query of the rows with some ids. PostgreSQL takes those as one array, which costs far less than a list."""

    def __init__(self, query: Select[*tuple[Any, ...]], id: ColumnElement[Any], kind: type[TypeEngine[Any]]) -> None:
        self._of_array = Prepared(query.where(id == any_(bindparam("ids", type_=ARRAY(kind)))))
        self._of_list = query.where(id.in_(bindparam("ids", expanding=True)))

    def rows(self, tx: Tx, ids: Sequence[Any]) -> Sequence[Row]:
        return tx.all(self._of_array if tx.dialect == "postgresql" else self._of_list, ids=ids)


_COUNTERS = threads.c["id", "event_seq", "part_seq", "checkpoint_seq", "deleted_at"]
_LAST_TOKENS = select(func.max(stream.c.id)).where(stream.c.thread_id == threads.c.id, stream.c.at.is_not(None))
_THREADS = _Among(select(*_COUNTERS, _LAST_TOKENS.scalar_subquery()), threads.c.id, BigInteger)
_SDK_RUNS = _Among(select(legs.c.id, legs.c.status, threads.c.part_seq).join_from(legs, threads), legs.c.id, Text)
_KEYS = _Among(select(keys), keys.c.id, Text)


class Topic(NamedTuple):
    subject: Hashable
    """What a commit that changes it notifies."""
    probe: Callable[[Tx, Sequence[Any]], dict[Any, object]]
    """Reads the values of many topics of this kind, by their keys."""
    key: Hashable
    at_first: object = None
    """Its value when a stream begins to wait for it, if that is known."""
    is_urgent: bool = True
    """Whether a reader is waiting to see each change at once."""


def thread(thread_id: int) -> Topic:
    return Topic(thread_id, _threads, thread_id)


def parts_of(sdk_run_id: str) -> Topic:
    return Topic(stream_parts.subject(sdk_run_id), _sdk_runs, sdk_run_id)


def end_of(sdk_run_id: str) -> Topic:
    return Topic(sdk_runs.end_subject(sdk_run_id), _unfinished, sdk_run_id, at_first=True)


def key(key_id: str) -> Topic:
    return Topic(("key", key_id), _usable, key_id, at_first=True, is_urgent=False)


def inbox_of(tenant: str) -> Topic:
    return Topic(("inbox", tenant), inbox.fingerprints, tenant, is_urgent=False)


def _by_id(rows: Iterable[Row]) -> dict[Any, object]:
    return {row[0]: tuple(row) for row in rows}


def _threads(tx: Tx, ids: Sequence[int]) -> dict[int, object]:
    return _by_id(_THREADS.rows(tx, ids))


def _sdk_runs(tx: Tx, ids: Sequence[str]) -> dict[str, object]:
    return _by_id(_SDK_RUNS.rows(tx, ids))


def _unfinished(tx: Tx, ids: Sequence[str]) -> dict[str, object]:
    return {id: status in UNFINISHED for id, status, _ in _SDK_RUNS.rows(tx, ids)}


def _usable(tx: Tx, ids: Sequence[str]) -> dict[str, object]:
    return {it.id: api_keys.status(tx, KeyRecord(*it)) not in api_keys.ENDED for it in _KEYS.rows(tx, ids)}


def _pages(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[at : at + _AT_ONCE] for at in range(0, len(items), _AT_ONCE)]


def read(tx: Tx, topics: Iterable[Topic]) -> dict[Topic, object]:
    """Return each topic's value, with one statement for each kind. It is None if its row has gone."""
    kinds: dict[object, list[Topic]] = defaultdict(list)
    for topic in topics:
        kinds[topic.probe].append(topic)
    values: dict[Topic, object] = {}
    for page in (page for kind in kinds.values() for page in _pages(kind)):
        found = page[0].probe(tx, [topic.key for topic in page])
        values |= {topic: found.get(topic.key) for topic in page}
    return values


def keep_followed(tx: Tx, thread_ids: Sequence[int]) -> None:
    """Renew the marks that are a third spent. A thread that is locked is left for the next time, so none deadlocks."""
    for page in _pages(thread_ids):
        due = threads.c.id.in_(page), threads.c.followed_until < tx.now + FOLLOW_SECONDS * 2 / 3
        free = select(threads.c.id).where(*due).with_for_update(key_share=True, skip_locked=True)
        tx.execute(threads.update().where(threads.c.id.in_(free)).values(followed_until=tx.now + FOLLOW_SECONDS))
