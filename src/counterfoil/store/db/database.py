"""Running transactions so that a deadlock, a race for a key or a cut connection goes unnoticed.

A transaction is a function, and may be run more than once: it must change nothing but the database.
When the connection is cut during a commit, its first event shows whether the commit landed. A
transaction that emits no event must be safe to apply twice.

On PostgreSQL the last writes travel with the `COMMIT`, which is sent only after `work` has returned and every check has
passed. By then the server has confirmed a lock that any later try will wait for, so a commit that is still on its way
when its connection is cut cannot land behind that try.
"""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Dialect, select, text
from sqlalchemy.exc import DBAPIError, IntegrityError, OperationalError
from sqlalchemy.util import LRUCache

from counterfoil.core.errors import Conflict, Unavailable
from counterfoil.store import migrations
from counterfoil.store.db import dump_detection, engines, in_use
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.sqlite_file import SqliteFile
from counterfoil.store.db.transaction import KeysChanged, Tx
from counterfoil.store.encryption import cipher, keyring
from counterfoil.store.encryption.cipher import AS_STORED, Encryption
from counterfoil.store.schema import events

T = TypeVar("T")

# Long enough for a PostgreSQL restart or failover; short enough that a caller hears of a real outage.
PATIENCE = 30.0
# The loser of a race for a unique key sees the winner's row on its next try. More tries would hide a bug.
_RACES = 3
_STATEMENTS = 1000
_BEGIN = {True: Prepared(text("BEGIN IMMEDIATE")), False: Prepared(text("BEGIN"))}

_compiled: dict[object, tuple[Dialect, LRUCache[Any, Any]]] = {}


class StatementRefused(Unavailable):
    """The database refused a statement, so a transaction without that one may succeed."""


class Database:
    def __init__(self, url: URL, lease: float, *, as_stored: bool = False) -> None:
        """Open and migrate a database. `as_stored` needs no key, and is for work that uses no encrypted column."""
        self.url = url
        self.keys = {} if as_stored else cipher.keys_in_environment()
        self._encryption = AS_STORED
        self.name = engines.name_of(url)
        self.path = engines.path_of(url)
        self._file = SqliteFile(self.path) if self.path else None
        if self._file:
            self._engine = engines.create_sqlite(url, self._file.connect)
        else:
            self._engine = engines.create_pipelined(url, lease)
        # SQLite has one writer anyway, and a lock wakes the next one sooner than its busy handler would.
        self._turn = threading.Lock()
        self._established = False
        self._kept: Connection | None = None
        self.on_commit: list[Callable[[Tx], None]] = []
        """Called after each write, except another process's, or one whose commit lost its connection."""
        self.clock_offset = engines.clock_offset
        _open.add(self)
        try:
            if not self.read(migrations.is_current):
                self.write(partial(migrations.upgrade, check=self._require_unused))
            if not self.path and not self.read(dump_detection.is_noted):
                self.write(dump_detection.accept_as_current)
            if not as_stored:
                self._read_keyring()
        except BaseException:
            self.close()
            raise
        self._established = True
        # Compiling our statements takes longer than a short run, and an eval opens a database for each case.
        # A compiled one belongs to its dialect, which by now knows its server.
        server = url.drivername, url.host, url.port
        self._engine.dialect, statements = _compiled.setdefault(server, (self._engine.dialect, LRUCache(_STATEMENTS)))
        self._engine.update_execution_options(compiled_cache=statements)

    def _require_unused(self, tx: Tx) -> None:
        """Refuse to migrate under an earlier release's process, which could then not record what it has sent."""
        if in_use.has_owner(self.path) if self.path else in_use.has_lease(tx.connection):
            wait = "" if self.path else f" {in_use.LAPSING}"
            raise Conflict(
                f"The database {self.name} has to be migrated, but an earlier release of Counterfoil is using it. Stop "
                f"that release's processes, back the database up with it, and try again.{wait} Nothing was changed.",
                code="database_in_use",
            )

    @property
    def encryption(self) -> Encryption:
        return self._encryption

    def close(self) -> None:
        with self._turn:
            self._let_go()

    def _let_go(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = None
        self._engine.dispose()

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        """Yield a connection. SQLite's is kept unless it fails, since the pool costs more than a short transaction."""
        connection = self._kept or self._engine.connect()
        self._kept = None
        with ExitStack() as stack:
            yield stack.enter_context(connection)
            if self.path and self._established and not connection.in_transaction():
                self._kept = connection
                stack.pop_all()

    def _read_keyring(self, has_turn: bool = False) -> None:
        load, reading = partial(keyring.load, keys=self.keys), Encryption(self.keys)
        while (encryption := self._try(load, reading, write=False, has_turn=has_turn)) is None:
            writing = Encryption(self.keys, writer=next(iter(self.keys.values()), None))
            self._try(partial(keyring.create, keys=self.keys), writing, write=True, has_turn=has_turn)
        self._encryption = encryption

    def change_keyring(self, work: Callable[[Tx], T], writer: str) -> T:
        """Run `work` without the key-version check, encrypting with the key `writer`."""
        result = self._try(work, Encryption(self.keys, writer=self.keys.get(writer)), write=True)
        self._read_keyring()
        return result

    def _adopt(self, id: str) -> None:
        def adopt(tx: Tx) -> None:
            keyring.await_others(tx)
            if (latest := keyring.load(tx, self.keys)) and latest.new_key_id:
                keyring.make_current(tx, id)

        self.change_keyring(adopt, id)

    def scrub(self) -> None:
        """Rewrite a SQLite file and empty its WAL, so that neither holds anything that was deleted or replaced.

        `secure_delete` is not enough: a page that was split keeps stale copies of the rows that left it.
        """
        if self._file is None:
            return
        with engines.explaining(self.url), self._turn, self._connected() as connection:
            self._file.require_in_place()
            connection.exec_driver_sql("VACUUM")
            self._file.checkpoint()
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
        if is_blocked:
            raise Unavailable(
                f"Another program is in the middle of reading {self.name}, so its files still hold the old text. "
                "Do this again once that is over."
            )

    def write(self, work: Callable[[Tx], T]) -> T:
        return self._run(work, write=True)

    def write_and_rest(self, work: Callable[[Tx], T]) -> T:
        """Do one `write` of a long job, and then leave the database to others for as long as it took."""
        began = time.monotonic()
        result = self.write(work)
        if self.path:  # SQLite has no queue for its one write lock, so others get it only while it is left free.
            time.sleep(time.monotonic() - began)
        return result

    def read(self, work: Callable[[Tx], T]) -> T:
        """Run `work` in a read transaction, which sees one snapshot however many queries it makes."""
        return self._run(work, write=False)

    async def peek(self, work: Callable[[Tx], T]) -> T:
        """Do a `read` of a few rows by their keys, from async code.

        SQLite answers those sooner than another thread could be woken, and no other process can make it wait.
        """
        if self.path is None or not self._turn.acquire(blocking=False):
            return await off_loop(self.read, work)
        try:
            return self._run(work, write=False, has_turn=True)
        finally:
            self._turn.release()

    def _run(self, work: Callable[[Tx], T], *, write: bool, has_turn: bool = False) -> T:
        while True:
            if write and self._encryption.new_key_id:
                self._adopt(self._encryption.new_key_id)
            try:
                return self._try(work, self._encryption, write=write, has_turn=has_turn)
            except KeysChanged:
                self._read_keyring(has_turn)

    def _try(self, work: Callable[[Tx], T], encryption: Encryption, *, write: bool, has_turn: bool = False) -> T:
        deadline, delay, races = time.monotonic() + PATIENCE, 0.01, 0
        in_doubt: tuple[dict[str, Any], T] | None = None
        turn: AbstractContextManager[Any] = self._turn if self.path and not has_turn else nullcontext()
        while True:
            outer = cipher.current.set(encryption)
            try:
                with turn, self._connected() as connection:
                    self._begin(connection, write=write)
                    if in_doubt and _landed(Tx(connection), in_doubt[0]):
                        return in_doubt[1]
                    in_doubt = None
                    tx = Tx(connection, encryption, self.clock_offset)
                    result = work(tx)
                    if write:
                        tx.check_keys()
                    tx.finish()
                    in_doubt = (tx.events[0], result) if tx.events else None
                    connection.commit()
                    if write and self._file:
                        self._file.checkpoint_if_due()
                for then in tx.after_commit:
                    then()
                for listener in self.on_commit if write else ():
                    listener(tx)
                return result
            except IntegrityError:
                races += 1
                if races > _RACES:
                    raise
            except DBAPIError as error:
                if not self._passing(error):
                    raise StatementRefused(engines.unavailable(self.url, error).message) from error
                if time.monotonic() > deadline:
                    raise engines.unavailable(self.url, error) from error
                time.sleep(delay)
                delay = min(delay * 2, 0.5)
            finally:
                cipher.current.reset(outer)

    def _begin(self, connection: Connection, *, write: bool) -> None:
        connection.begin()
        if self._file:
            self._file.require_in_place()
            _BEGIN[write].execute(connection, [{}])
        else:
            pipeline: Any = connection.connection.dbapi_connection
            pipeline.is_reading = not write

    def _passing(self, error: DBAPIError) -> bool:
        if isinstance(error.orig, sqlite3.Error):
            return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        state = getattr(error.orig, "sqlstate", None) or ""
        if state.startswith(("40", "55P03")):  # Rolled back: a deadlock, a failure to serialise, a lock not given.
            return True
        # With no state the client could not connect. The others are the server ending or refusing a session.
        ended = isinstance(error, OperationalError) and (not state or state.startswith(("08", "57P", "53300")))
        lost = error.connection_invalidated or ended
        return lost and self._established  # One never reached is more likely a typing error than an outage.


async def off_loop(function: Callable[..., T], /, *args: Any) -> T:
    """Run database work from async code.

    Not on the loop's own executor, where sync nodes could take every thread while they wait for this.
    """
    work = partial(copy_context().run, function, *args)
    return await asyncio.get_running_loop().run_in_executor(_executor(os.getpid()), work)


@cache
def _executor(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=16, thread_name_prefix="counterfoil-database")


def _landed(tx: Tx, event: dict[str, Any]) -> bool:
    tx.await_writers(event["thread_id"])  # The server may still be working on the commit.
    match = [events.c[name] == event[name] for name in ("thread_id", "seq", "kind", "at")]
    return tx.first(select(events.c.seq).where(*match)) is not None


# A SQLite connection must not cross a fork: the child would believe in file locks that it does not hold,
# even on connections that it opens later. So they are closed first, and the parent reopens when it needs to.
_open: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.databases = sorted(_open, key=id)
    for database in _forking.databases:
        database._turn.acquire()
        if database.path:
            database._let_go()


def _after_fork(*, child: bool) -> None:
    for database in _forking.databases:
        if child:
            database._engine.dispose(close=False)  # PostgreSQL's sockets still belong to the parent.
        database._turn.release()
    _forking.databases = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
