"""A PostgreSQL connection that makes a round trip only when somebody needs an answer.

Statements wait in one queue, in order, and all go when the result of any is wanted. So `BEGIN` goes with the first
read, and writes go with the next read or with `COMMIT`. The server runs them one after another, each with a snapshot of
its own, just as if they had been sent singly, and skips the rest once one fails. All that differs is that a write's
error is raised later, by whatever sent it.

To SQLAlchemy this is an ordinary DB-API connection, so its statements, DBOS's and Alembic's keep their place in the
order. It drives libpq's pipeline mode through `psycopg.pq`. psycopg's own `pipeline()` makes two system calls for each
statement, and leaves the server in a state in which it does not time out a frozen client.
"""

import re
import selectors
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple, Self

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

_Values = Mapping[str, Any] | Sequence[Any] | None
# Not epoll, which takes more system calls to set up than a wait does.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_PLACEHOLDER = re.compile(r"%(?:\(([^)]+)\))?([s%])")
_LIBPQ_BUFFER = 8192  # Once it holds this many bytes, libpq writes them, even if that splits a message.
_QUEUED_BYTES = 1 << 20
_REMEMBERED_STATEMENTS = 500


class _Statement(NamedTuple):
    sql: bytes
    values: Sequence[Any]
    types: tuple[int, ...]
    formats: Any
    size: int
    """At least as many bytes as it takes to send."""
    cursor: "Cursor | None"


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any], settings: str | None) -> None:
        """Take over an idle connection. A pooled one needs `settings` in each transaction, and prepares nothing."""
        connection.autocommit, connection.prepare_threshold = True, None
        self.is_reading = False
        """Whether the next transaction only reads. Then it has one snapshot, and its end is not waited for."""
        self._connection, self._libpq, self._settings = connection, connection.pgconn, settings
        self._encoding, self._transformer = connection.info.encoding, Transformer(connection)
        self._has_begun = False
        self._queue: list[_Statement] = []
        self._queued_bytes = 0
        self._awaited: list[tuple[_Statement, bool] | None] = []
        """What each coming result answers: a statement and whether it is only being prepared, or else a Sync."""
        self._failure: psycopg.Error | None = None
        self._names: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._numbers = count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def cursor(self, name: str | None = None) -> Any:
        if name is None:
            return Cursor(self, defers=False)
        self._begin()
        self.send()  # A server-side cursor is psycopg's own. It sees what came before it, and nothing later.
        return self._connection.cursor(name)

    def deferring_cursor(self) -> "Cursor":
        return Cursor(self, defers=True)

    def commit(self) -> None:
        if not self._has_begun:
            return
        try:
            if self._failure is not None:  # It was caught, but it has ended the transaction.
                raise self._failure
            waits = not self.is_reading or bool(self._queue)
            self.add("COMMIT")
            self.send(waits=waits)
        except psycopg.Error:
            self.rollback()  # A write may have failed ahead of COMMIT, and SQLAlchemy takes the transaction for over.
            raise
        self._has_begun = False

    def rollback(self) -> None:
        self._queue, self._queued_bytes = [], 0
        if self._has_begun and not self._connection.closed:
            self.send()
            if self._libpq.transaction_status != TransactionStatus.IDLE:
                self.add("ROLLBACK")
                self.send()
        self._has_begun = False

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun, self._failure = True, None
        self.add(f"BEGIN ISOLATION LEVEL {'REPEATABLE READ' if self.is_reading else 'READ COMMITTED'}")
        if self._settings:
            self.add(self._settings)
        elif len(self._names) > _REMEMBERED_STATEMENTS:
            self._names.clear()
            self.add("DEALLOCATE ALL")

    def add(self, sql: str, parameters: _Values = None, cursor: "Cursor | None" = None) -> None:
        """Queue a statement, whose result will be given to `cursor`."""
        self._begin()
        if self._queued_bytes > _QUEUED_BYTES:
            self.send()
        given: Any = parameters
        sql, keys = (sql, ()) if given is None else _numbered(sql)
        text, dumper = sql.encode(self._encoding), self._transformer
        values = dumper.dump_sequence([given[key] for key in keys], [PyFormat.AUTO] * len(keys))
        types = dumper.types or ()
        size = 100 + 10 * len(keys) + sum(map(len, filter(None, values)))
        if not self._names.get((text, types)):
            size += len(text)
        self._queue.append(_Statement(text, values, types, dumper.formats, size, cursor))
        self._queued_bytes += size

    def send(self, *, waits: bool = True) -> None:
        """Send the queue and take its results. Raise the first error among them."""
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        try:
            error = self._receive()
            if queue and error is None:
                self._transmit(queue)
                error = self._receive() if waits else None
        except BaseException:  # Such as Ctrl-C. Results are still to come, which must not be taken for later ones.
            self._connection.close()
            raise
        if error is not None:
            raise error

    def _transmit(self, queue: list[_Statement]) -> None:
        # The server times out a frozen client only while the last whole message that it got is a Sync, so each write to
        # the socket ends with one. But if BEGIN has failed, what follows a Sync runs outside any transaction.
        is_safe = self._libpq.transaction_status == TransactionStatus.INTRANS or all(
            statement.sql.startswith((b"BEGIN", b"DEALLOCATE", b"SELECT")) for statement in queue
        )
        buffered = 0
        self._libpq.enter_pipeline_mode()
        for statement in queue:
            if is_safe and buffered and buffered + statement.size >= _LIBPQ_BUFFER:
                self._libpq.send_flush_request()  # Tells whoever reads the wire that this Sync is not waited for.
                self._sync()
                buffered = 0
            buffered += statement.size
            self._start(statement)
        self._sync()

    def _start(self, statement: _Statement) -> None:
        """Give a statement to libpq. It is prepared when it comes for the second time."""
        sql, values, types, formats, *_ = statement
        name = None if self._settings else self._names.get((sql, types))
        if name == b"":
            name = self._names[sql, types] = b"cf%d" % next(self._numbers)
            self._libpq.send_prepare(name, sql, types)
            self._awaited.append((statement, True))
        if name:
            self._libpq.send_query_prepared(name, values, formats)
        else:
            self._libpq.send_query_params(sql, values, types, formats)
            if not self._settings:
                self._names[sql, types] = b""
        self._awaited.append((statement, False))

    def _sync(self) -> None:
        self._libpq.pipeline_sync()
        self._awaited.append(None)
        while self._libpq.flush():  # The server stops reading unless its results are taken meanwhile.
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def _wait(self, events: int) -> None:
        with _Selector() as selector:
            selector.register(self._libpq.socket, events)
            selector.select()
        self._libpq.consume_input()

    def _receive(self) -> psycopg.Error | None:
        awaited, self._awaited, error = self._awaited, [], None
        if not awaited:
            return None
        try:
            for answered in awaited:
                result = self._next_result()
                if result.status == ExecStatus.FATAL_ERROR:
                    error = error or error_from_result(result, self._encoding)
                if answered is not None:
                    self._take(result, *answered)
        except psycopg.OperationalError as lost:
            raise error or lost from None  # The server may have said why it hung up.
        self._libpq.exit_pipeline_mode()
        # Once a transaction has failed, the server only says so. The first error says whether to try again.
        if error is not None:
            self._failure = self._failure or error
            return self._failure
        if self._libpq.transaction_status == TransactionStatus.INTRANS:  # Also after going back to a savepoint.
            self._failure = None
        return None

    def _next_result(self) -> PGresult:
        for _ in range(2):  # None comes between two statements' results.
            while self._libpq.is_busy():
                self._wait(selectors.EVENT_READ)
            if (result := self._libpq.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was lost")

    def _take(self, result: PGresult, statement: _Statement, is_preparing: bool) -> None:
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            if is_preparing:
                self._names.pop((statement.sql, statement.types), None)
        elif statement.cursor is not None and not is_preparing:
            statement.cursor.results.append(result)

    def rows_of(self, result: PGresult) -> list[tuple[Any, ...]]:
        self._transformer.set_pgresult(result)
        rows: list[tuple[Any, ...]] = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows


class Cursor:
    """As much of a DB-API cursor as SQLAlchemy uses. One that `defers` sends nothing until it is asked for a result."""

    def __init__(self, pipeline: Pipeline, *, defers: bool) -> None:
        self.results: list[PGresult] = []
        self._pipeline, self._defers, self._statements = pipeline, defers, 0
        self._rows: Iterator[tuple[Any, ...]] | None = None

    def execute(self, sql: str, parameters: _Values = None) -> Self:
        return self.executemany(sql, [parameters])

    def executemany(self, sql: str, each: Iterable[_Values]) -> Self:
        self.results, self._rows, self._statements = [], None, 0
        for parameters in each:
            self._pipeline.add(sql, parameters, self)
            self._statements += 1
        if not self._defers:
            self._pipeline.send()
        return self

    def _answered(self) -> list[PGresult]:
        if len(self.results) < self._statements:
            self._pipeline.send()
        if len(self.results) < self._statements:
            raise psycopg.InterfaceError("a statement has no result, since an earlier one failed")
        return self.results

    @property
    def rowcount(self) -> int:
        return sum(result.command_tuples or 0 for result in self._answered())

    @property
    def description(self) -> list[tuple[Any, ...]] | None:
        last = self._answered()[-1]
        columns = (((last.fname(at) or b"").decode(), last.ftype(at), *[None] * 5) for at in range(last.nfields))
        return list(columns) or None

    def fetchmany(self, size: int | None = 1) -> list[tuple[Any, ...]]:
        self._rows = self._rows or iter(self._pipeline.rows_of(self._answered()[-1]))
        return list(islice(self._rows, size))

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self.fetchmany(None)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(iter(self.fetchmany()), None)

    def close(self) -> None:
        """Do nothing, since it holds nothing on the server."""


@lru_cache(_REMEMBERED_STATEMENTS)
def _numbered(sql: str) -> tuple[str, tuple[str | int, ...]]:
    """Return the statement with PostgreSQL's placeholders, and the name or position of the parameter for each."""
    numbers: dict[str | int, int] = {}

    def replace(found: re.Match[str]) -> str:
        return "%" if found[2] == "%" else f"${numbers.setdefault(found[1] or len(numbers), len(numbers) + 1)}"

    return _PLACEHOLDER.sub(replace, sql), tuple(numbers)
