"""`Tx`: one transaction, with the threads that it has locked and the events that it emits.

Whatever changes a thread locks the thread's row first, and only then effects. That one lock orders the
thread's transitions, numbers its events without gaps and guards its lease.

On PostgreSQL a `Prepared` write costs no round trip of its own, and its error is raised by a later read or by the
commit. Each read costs one, unless it was `expect`ed or its record is `known`.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, cast

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Connection,
    CursorResult,
    Double,
    Executable,
    Select,
    Table,
    any_,
    bindparam,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy import Row as _Row
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from counterfoil.core.errors import NotFound
from counterfoil.core.stream import Part
from counterfoil.core.undo import UNDONE
from counterfoil.store.db import engines
from counterfoil.store.db.known import Known, as_read
from counterfoil.store.db.prepared import Parameters, Prepared, call_driver, can_defer
from counterfoil.store.encryption.cipher import AS_STORED, Encryption
from counterfoil.store.schema import ThreadRecord, events, threads, vault
from counterfoil.store.schema.columns import RecordTable

Row = _Row[*tuple[Any, ...]]
"""The result of a query that has no record. It stays inside the store."""

R = TypeVar("R")


class Clock(FunctionElement[float]):
    """The database's time. For SQLite that is this machine's, from a function that we register."""

    type = Double()
    inherit_cache = True


@compiles(Clock, "sqlite")
def _sqlite_clock(*_: Any, **__: Any) -> str:
    return "counterfoil_clock()"


@compiles(Clock, "postgresql")
def _postgresql_clock(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


@dataclass
class Thread:
    """A locked thread. Changes to it are written when the transaction ends."""

    id: int
    tenant: str
    name: str
    starter: str
    last_run_id: str | None
    epoch: int
    holder: str | None
    lease_until: float | None
    event_seq: int
    checkpoint_seq: int
    part_seq: int
    followed_until: float | None
    graph: str | None
    redo_from: int | None
    ancestors: list[int] | None
    created_at: float
    updated_at: float
    deleted_at: float | None
    undone_at: float | None

    @property
    def family(self) -> list[int]:
        """The ids of this thread and its ancestors, whose effects its state may tell of."""
        return [self.id, *(self.ancestors or ())]


class KeysChanged(Exception):
    """The database's keys are no longer what this process read."""


_KEY_VERSION = select(vault.c.stamp).scalar_subquery()
_NOW = Prepared(select(Clock(), _KEY_VERSION))
_TRACKED = [threads.c[field.name] for field in fields(Thread)]
_THREAD_LOCKS = int.from_bytes(b"cf") << 48  # Away from the numbers that other programs tend to pick.
# A row that is not committed yet cannot be seen, and so cannot be waited on. An advisory lock stands in for it.
_UNBORN = func.pg_advisory_xact_lock(threads.c.id + literal(_THREAD_LOCKS, BigInteger))
_CREATE = {
    "sqlite": Prepared(threads.insert().returning(*_TRACKED)),
    "postgresql": Prepared(threads.insert().returning(*_TRACKED, _UNBORN)),
}
_LOCK = Prepared(
    select(*_TRACKED, Clock(), _KEY_VERSION).where(threads.c.id == bindparam("id")).with_for_update(key_share=True)
)
_LOCK_FREE = Prepared(
    select(*_TRACKED, Clock(), _KEY_VERSION)
    .where(threads.c.id == any_(bindparam("ids", type_=ARRAY(BigInteger))))
    .with_for_update(key_share=True, skip_locked=True)
)
_NAMED = (
    select(threads)
    .where(threads.c.tenant == bindparam("tenant"), threads.c.name == bindparam("name"), threads.c.deleted_at.is_(None))
    .with_for_update(key_share=True)
    .subquery()
)
# The outer join gives the time even when there is no such thread.
_LOCK_BY_NAME = Prepared(
    select(_NAMED, Clock(), _KEY_VERSION).select_from(select(literal_column("1")).subquery().outerjoin(_NAMED, true()))
)
_ADVISORY_LOCK = Prepared(select(func.pg_advisory_xact_lock(bindparam("key", type_=BigInteger))))
_SCANNED = 200  # Rows at a time.


@cache
def _get(table: Table, lock: bool) -> Prepared:
    query = select(table).where(table.c.id == bindparam("id"))
    return Prepared(query.with_for_update(key_share=True) if lock else query)


@cache
def _insert(table: Table, returning: bool) -> Prepared:
    return Prepared(table.insert().returning(table) if returning else table.insert().inline())


@cache
def _nullable(table: Table) -> dict[str, None]:
    return dict.fromkeys(column.name for column in table.c if column.nullable and column.server_default is None)


@cache
def _update(table: Table, returning: bool) -> Prepared:
    statement = table.update().where(table.c.id == bindparam("_id"))
    return Prepared(statement.returning(table) if returning else statement)


@cache
def _upsert(table: Table, dialect: str, keep: tuple[str, ...]) -> Prepared:
    statement = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    replaced = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key and c.name not in keep}
    return Prepared(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=replaced))


@cache
def _insert_if_absent(table: Table, dialect: str) -> Prepared:
    return Prepared((sqlite if dialect == "sqlite" else postgresql).insert(table).on_conflict_do_nothing())


@cache
def _maker(kind: Any, names: tuple[str, ...]) -> Callable[[Row], Any]:
    is_plain = is_dataclass(kind) and not hasattr(kind, "__slots__") and not hasattr(kind, "__post_init__")
    if is_plain and {field.name for field in fields(kind)} == set(names):
        return lambda row: _made(kind, zip(names, row, strict=True))
    return lambda row: kind(**row._asdict())


def _made(kind: type[R], values: Any) -> R:
    """Make a record without its `__init__`. A frozen dataclass's takes longer than the database does for the row."""
    record = object.__new__(kind)
    vars(record).update(values)
    return record


def _found(row: R | None, table: Table) -> R:
    """Return a row that was read by an id which came from the database. Retention may have removed it since."""
    if row is None:
        raise NotFound(f"The {table.name.removeprefix('cf_').removesuffix('s')} is no longer on record.")
    return row


class Tx:
    def __init__(
        self,
        connection: Connection,
        encryption: Encryption = AS_STORED,
        clock_offset: engines.ClockOffset = engines.clock_offset,
    ) -> None:
        self._connection, self.encryption, self._clock_offset = connection, encryption, clock_offset
        self.dialect = connection.dialect.name
        self.events: list[dict[str, Any]] = []
        self.parts: list[Part] = []
        self.notifications: set[int | str] = set()
        """The subjects to notify after the commit, besides those of the transaction's threads."""
        self.after_commit: list[Callable[[], object]] = []
        """Called before anyone is notified, once this very try is known to have committed."""
        self._threads: dict[int, tuple[Thread, dict[str, Any]]] = {}
        self._now: float | None = None
        self._known = Known()

    @property
    def connection(self) -> Connection:
        """SQLAlchemy's connection. Anything may be done with it, so all that was known is forgotten."""
        self._known.forget()
        return self._connection

    @property
    def now(self) -> float:
        if self._now is None:
            return self._note(*self.one(_NOW))
        return self._now

    def _note(self, now: float, key_version: str | None) -> float:
        if self.encryption.key_version not in (key_version, None):
            raise KeysChanged
        self._now = self._now or now + self._clock_offset.seconds
        return self._now

    def check_keys(self) -> None:
        """Raise `KeysChanged` if the key version has changed. Locking a thread or asking the time does so too."""
        if self._now is None and self.encryption.key_version is not None:
            self._note(*self.one(_NOW))

    @property
    def locked_threads(self) -> Collection[int]:
        return self._threads.keys()

    @property
    def changed_threads(self) -> list[int]:
        """Return the locked threads, but for those of which only the lease was renewed."""
        return [
            id
            for id, (thread, before) in self._threads.items()
            if thread.lease_until == before["lease_until"]
            or vars(thread) != before | {"lease_until": thread.lease_until}
        ]

    @property
    def cancelled_runs(self) -> list[str]:
        """Return the runs that were ended from outside their legs: cancelled, or failed by an undo."""
        undone = (it for it in self.events if it["kind"] == "run.failed" and it["data"]["code"] == UNDONE)
        return [it["run_id"] for it in (*undone, *(it for it in self.events if it["kind"] == "run.cancelled"))]

    @property
    def queued_runs(self) -> list[str]:
        """Return the runs that were woken or handed back."""
        return [it["run_id"] for it in self.events if it["kind"] == "run.queued"]

    def lock(self, thread_id: int) -> Thread:
        if thread_id not in self._threads:
            self._note_locked(_found(self.first(_LOCK, id=thread_id), threads))
        return self._threads[thread_id][0]

    def lock_those_free(self, thread_ids: Sequence[int]) -> dict[int, Thread]:
        """Lock the threads that exist and that no other transaction has locked, and return them by id."""
        if self.dialect == "postgresql":
            rows = self.all(_LOCK_FREE, ids=thread_ids)
        else:
            rows = [row for id in thread_ids for row in self.all(_LOCK, id=id)]
        return {row.id: self._note_locked(row) for row in rows}

    def _note_locked(self, row: Sequence[Any]) -> Thread:
        """Return the thread that a locking statement found, with any changes that this transaction has made to it."""
        *columns, now, key_version = row
        self._note(now, key_version)
        thread, _ = self._threads.get(columns[0], (None, None))
        return thread or self._track(Thread(*columns))

    def lock_by_name(self, tenant: str, name: str) -> ThreadRecord | None:
        """Find a thread and lock it, in one statement."""
        *columns, now, stamp = self.one(_LOCK_BY_NAME, tenant=tenant, name=name)
        self._note(now, stamp)
        if columns[0] is None:
            return None
        found = ThreadRecord(*columns)
        if found.id not in self._threads:
            self._track(Thread(*(getattr(found, column.name) for column in _TRACKED)))
        return found

    def create_thread(self, **values: Any) -> Thread:
        return self._track(Thread(*self.one(_CREATE[self.dialect], **values)[: len(_TRACKED)]))

    def await_writers(self, thread_id: int) -> None:
        """Wait for any transaction that is still writing to the thread, or creating it."""
        self._lock_number(_THREAD_LOCKS + thread_id)
        self.first(_LOCK, id=thread_id)

    def lock_digest(self, digest: str) -> None:
        """Wait for any other transaction that has locked this digest, which may stand for a row that is yet to come."""
        self._lock_number(int(digest[:15], 16))

    def _lock_number(self, key: int) -> None:
        if self.dialect == "postgresql":  # SQLite has one writer.
            self._known.forget_reads()
            _ADVISORY_LOCK.execute(self._connection, [{"key": key}])

    def _track(self, thread: Thread) -> Thread:
        self._threads[thread.id] = thread, dict(vars(thread))
        return thread

    def emit(self, thread_id: int, run_id: str | None, kind: str, /, **data: Any) -> None:
        thread = self.lock(thread_id)
        thread.event_seq += 1
        self.events.append(
            {
                "thread_id": thread_id,
                "seq": thread.event_seq,
                "run_id": run_id,
                "kind": kind,
                "data": {name: value for name, value in data.items() if value is not None},
                "at": self.now,
            }
        )

    def expect(self, query: Prepared, /, **parameters: Any) -> None:
        """Say that this read is to come, so that it goes just behind the next one, in the same round trip.

        Expect reads in the order in which they are made. One that is expected in vain costs only time.
        """
        if can_defer(self._connection):
            self._known.expected.append((query, parameters))

    def expect_record(self, table: Table, id: str | int, *, lock: bool = False) -> None:
        """Say that a `get` is to come."""
        self.expect(_get(table, lock), id=id)

    def start_read(self, query: Prepared, /, **parameters: Any) -> Callable[[], Sequence[Row]]:
        """Read now, in the next round trip, and return a function that gives the rows, whatever comes between."""
        return query.start(self._connection, parameters)

    def all(self, query: Executable | Prepared, /, **parameters: Any) -> Sequence[Row]:
        if not isinstance(query, Prepared):
            return self._through_sqlalchemy(query, parameters).all()
        rows = self._known.rows(self._connection, query, parameters)
        if not query.statement.is_select:
            self._known.forget(query.tables or None)
        return rows

    def first(self, query: Executable | Prepared, /, **parameters: Any) -> Row | None:
        if isinstance(query, Prepared):
            return next(iter(self.all(query, **parameters)), None)
        return self._through_sqlalchemy(query, parameters).first()

    def one(self, query: Prepared, /, **parameters: Any) -> Row:
        [row] = self.all(query, **parameters)
        return row

    def _through_sqlalchemy(self, statement: Executable, parameters: Parameters) -> CursorResult[Any]:
        self._known.forget_reads()
        return (self._connection if statement.is_select else self.connection).execute(statement, parameters)

    def records(self, kind: type[R], query: Executable | Prepared, /, **parameters: Any) -> list[R]:
        """Read each row as a `kind`. The query's columns must be exactly its fields."""
        rows = self.all(query, **parameters)
        return list(map(_maker(cast(type, kind), rows[0]._fields), rows)) if rows else []

    def record(self, kind: type[R], query: Executable | Prepared, /, **parameters: Any) -> R | None:
        row = self.first(query, **parameters)
        return None if row is None else _maker(cast(type, kind), row._fields)(row)

    def scan(
        self, kind: Callable[..., R], query: Select[*tuple[Any, ...]], rows: int = _SCANNED
    ) -> Generator[R, None, None]:
        """Yield records as they are fetched, for a filter that SQL cannot apply. Close it if you leave early."""
        with self.connection.execute(query.execution_options(yield_per=rows)) as result:
            yield from (kind(**row._asdict()) for row in result)

    def execute(self, statement: Executable | Prepared, /, **parameters: Any) -> None:
        if isinstance(statement, Prepared):
            self.execute_many(statement, [parameters])
        else:
            self.connection.execute(statement, parameters)

    def execute_many(self, statement: Prepared, each: Sequence[Parameters]) -> None:
        if each:
            statement.execute(self._connection, each)
            self._known.forget(statement.tables or None)

    def count_changed(self, statement: Executable | Prepared, /, **parameters: Any) -> int:
        """Run a write, and wait to hear how many rows it changed."""
        if isinstance(statement, Prepared):
            return statement.count_changed(self.connection, parameters)
        return self.connection.execute(statement, parameters).rowcount

    def get(self, table: RecordTable[R], id: str | int, *, lock: bool = False) -> R:
        held: R | None = self._known.records.get((table.name, id))
        if held is not None:
            return held
        record = _found(self.record(table.record, _get(table, lock), id=id), table)
        return self._hold(table, record) if lock else record

    def _hold(self, table: Table, record: R) -> R:
        if "id" in table.c and not self._connection.in_nested_transaction():  # A savepoint may be rolled back.
            self._known.records[table.name, vars(record)["id"]] = record
        return record

    def change(self, table: Table, id: str | int, /, **values: Any) -> None:
        _update(table, False).execute(self._connection, [{"_id": id, **values}])
        self._known.forget_reads({table.name})
        self._known.records.pop((table.name, id), None)

    def insert(self, table: RecordTable[R], /, **values: Any) -> R:
        whole = {**_nullable(table), **as_read(table, values)}
        if len(whole) < len(table.c):  # The database fills in the rest.
            return self._hold(table, self.records(table.record, _insert(table, True), **values)[0])
        self.append(table, [values])
        return self._hold(table, _made(table.record, whole))

    def update(self, table: RecordTable[R], id: str, /, **values: Any) -> R:
        if (held := self._known.records.get((table.name, id))) is None:
            return self._hold(table, self.records(table.record, _update(table, True), _id=id, **values)[0])
        self.change(table, id, **values)
        return self._hold(table, _made(table.record, vars(held) | as_read(table, values)))

    def append(self, table: Table, rows: list[dict[str, Any]]) -> None:
        if rows:
            _insert(table, False).execute(self._connection, rows)
            self._known.forget_reads({table.name})

    def append_if_absent(self, table: Table, row: dict[str, Any]) -> None:
        self.execute(_insert_if_absent(table, self.dialect), **row)

    def upsert(self, table: Table, rows: list[dict[str, Any]], keep: tuple[str, ...] = ()) -> None:
        self.execute_many(_upsert(table, self.dialect, keep), rows)

    def finish(self) -> None:
        self.append(events, self.events)
        for thread, before in self._threads.values():
            if changed := {name: value for name, value in vars(thread).items() if value != before[name]}:
                self.change(threads, thread.id, **changed)
        # With no thread's lock to hold back a later try, the writes must have taken their own before COMMIT is sent.
        if not self._threads and can_defer(self._connection):
            pipeline: Any = self._connection.connection.dbapi_connection
            call_driver(self._connection, None, pipeline.send)
