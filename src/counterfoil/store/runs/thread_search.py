"""Finding a tenant's threads by their metadata and status."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, case, exists, func, or_, select

from counterfoil.core.run import LIVE, MOVING, RunStatus
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.schema import ThreadRecord, labels, legs, runs, status_in, threads
from counterfoil.store.waiting.asleep import IS_ASLEEP

_INDEXED = 8  # More conditions than this narrow nothing, and both databases limit a query's size.


def _has_sdk_run(status: SdkRunStatus) -> ColumnElement[bool]:
    return exists().where(legs.c.thread_id == threads.c.id, status_in(legs, [status]))


_OTHER = runs.alias()
# An undo's run is never the last. To a client it is busy even while it waits, since no resume can answer it.
_IS_UNDOING = exists().where(_OTHER.c.thread_id == threads.c.id, status_in(_OTHER, LIVE), _OTHER.c.undoing.is_not(None))
_STATUS: ColumnElement[str] = case(
    (or_(status_in(runs, MOVING), _has_sdk_run(SdkRunStatus.OPEN), IS_ASLEEP), "busy"),
    (runs.c.status == RunStatus.WAITING, "interrupted"),
    (or_(_has_sdk_run(SdkRunStatus.HELD), _IS_UNDOING), "busy"),
    ((runs.c.status == RunStatus.FAILED) & threads.c.redo_from.is_(None), "error"),  # Unless edited since.
    else_="idle",
)
_SHOWN: Select[Any] = (
    select(threads, _STATUS.label("status"))
    .outerjoin_from(threads, runs, runs.c.id == threads.c.last_run_id)
    .where(threads.c.tenant == bindparam("tenant"), threads.c.deleted_at.is_(None))
)
_BY_NAME = Prepared(_SHOWN.where(threads.c.name == bindparam("name")))
_ORDER: dict[str, ColumnElement[Any]] = {
    "thread_id": threads.c.name,
    "status": _STATUS,
    "created_at": threads.c.created_at,
    "updated_at": threads.c.updated_at,
    "state_updated_at": threads.c.updated_at,
}


@dataclass(frozen=True)
class ThreadDetails(ThreadRecord):
    status: str
    """The thread's status, as the SDK names it."""


@dataclass(frozen=True)
class Search:
    tenant: str
    starter: str | None = None
    names: Sequence[str] | None = None
    status: str | None = None
    having: Sequence[Sequence[Mapping[str, Any]]] = field(default_factory=list)
    """Groups of metadata, of each of which a match has a member. It only narrows down what `matches` is shown."""
    matches: Callable[[dict[str, Any]], bool] | None = None
    sort_by: str = "created_at"
    descending: bool = True


def find(tx: Tx, tenant: str, name: str) -> ThreadDetails | None:
    return tx.record(ThreadDetails, _BY_NAME, tenant=tenant, name=name)


def as_new(thread: Thread, metadata: dict[str, Any], ttl: float | None) -> ThreadDetails:
    """Return what `find` would of a thread that was just made with these, and has had no run."""
    unset: dict[str, Any] = {"is_temporary": False, "pruned_at": 0.0, "kept": None, "erased_at": None}
    unset |= {"was_copied": None, "oldest_at": thread.created_at}
    return ThreadDetails(**vars(thread), **unset, metadata=metadata, ttl=ttl, status="idle")


def get(tx: Tx, thread_id: int) -> ThreadRecord:
    """Return a thread, even if it has been deleted."""
    return tx.get(threads, thread_id)


@dataclass(frozen=True)
class Ends:
    """What a thread's first run was asked, and how its last one stands."""

    thread_id: int
    request: str | None
    last_run: str
    graph: str
    status: RunStatus


def first_and_last_runs(tx: Tx, thread_ids: Sequence[int]) -> dict[int, Ends]:
    first = select(_OTHER.c.request).where(_OTHER.c.thread_id == threads.c.id).order_by(_OTHER.c.created_at).limit(1)
    query = select(runs.c.thread_id, first.label("request"), runs.c.id.label("last_run"), runs.c.graph, runs.c.status)
    query = query.join_from(threads, runs, runs.c.id == threads.c.last_run_id).where(threads.c.id.in_(thread_ids))
    return {it.thread_id: it for it in tx.records(Ends, query)}


def _labels(tx: Tx, tenant: str, metadata: Mapping[str, Any] | None) -> set[int]:
    def label(key: str, value: Any) -> int:
        same = int(value) if isinstance(value, float) and value.is_integer() else value
        return int.from_bytes(bytes.fromhex(tx.encryption.digest(json.dumps([tenant, key, same]))[:16]), signed=True)

    pairs = ((key, item) for key, value in (metadata or {}).items() for item in _items(value))
    return {label(key, item) for key, item in pairs if isinstance(item, str | int | float)}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def set_metadata(tx: Tx, locked: ThreadRecord, metadata: dict[str, Any] | None) -> None:
    """Replace the metadata of a thread, which must have been read under its lock."""
    if json.dumps(metadata) != json.dumps(locked.metadata):
        relabel(tx, locked.id, locked.metadata, metadata)
        tx.change(threads, locked.id, metadata=metadata)


def relabel(tx: Tx, thread_id: int, before: dict[str, Any] | None, after: dict[str, Any] | None) -> None:
    """Bring the index of a thread's metadata up to date."""
    old, new = (_labels(tx, tx.lock(thread_id).tenant, metadata) for metadata in (before, after))
    if old - new:
        tx.execute(labels.delete().where(labels.c.thread_id == thread_id, labels.c.digest.in_(old - new)))
    tx.append(labels, [{"digest": digest, "thread_id": thread_id} for digest in new - old])


def _required_labels(tx: Tx, search: Search) -> Iterator[tuple[int, ...]]:
    """Yield groups of labels, of each of which a match has at least one."""
    for group in search.having:
        # A member with nothing that is indexed could be any thread's, and then this yields nothing.
        yield from zip(*(_labels(tx, search.tenant, member) for member in group), strict=False)


def _query(tx: Tx, search: Search) -> Select[Any]:
    # A stateless run's thread is nobody's concern, unless it waits for somebody.
    query = _SHOWN.where(or_(~threads.c.is_temporary, runs.c.status == RunStatus.WAITING)).params(tenant=search.tenant)
    if search.starter is not None:
        query = query.where(threads.c.starter == search.starter)
    if search.names is not None:
        query = query.where(threads.c.name.in_(search.names))
    if search.status is not None:
        query = query.where(_STATUS.in_([search.status]))
    for digests in islice(_required_labels(tx, search), _INDEXED):
        query = query.where(threads.c.id.in_(select(labels.c.thread_id).where(labels.c.digest.in_(digests))))
    return query


def _matching(tx: Tx, query: Select[Any], matches: Callable[[dict[str, Any]], bool]) -> Iterator[ThreadDetails]:
    with closing(tx.scan(ThreadDetails, query)) as rows:
        yield from (row for row in rows if matches(row.metadata or {}))


def page(tx: Tx, search: Search, offset: int, limit: int) -> Sequence[ThreadDetails]:
    order = [_ORDER[search.sort_by], threads.c.id]
    query = _query(tx, search).order_by(*(column.desc() if search.descending else column for column in order))
    if search.matches is None:
        return tx.records(ThreadDetails, query.offset(offset).limit(limit))
    return list(islice(_matching(tx, query, search.matches), offset, offset + limit))


def count(tx: Tx, search: Search) -> int:
    if search.matches is None:
        return int(tx.all(_query(tx, search).with_only_columns(func.count()))[0][0])
    return sum(1 for _ in _matching(tx, _query(tx, search), search.matches))
