"""Parsing database URLs, and making engines whose commits are durable."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sqlalchemy import URL as URL
from sqlalchemy import Connection, QueuePool, create_engine, event, inspect, make_url
from sqlalchemy import Engine as Engine
from sqlalchemy.exc import ArgumentError, DBAPIError

from counterfoil.core.errors import InvalidInput, Unavailable

DEFAULT_URL = "sqlite:///counterfoil.db"
# Transactions are short and run no user code, so a few connections serve many runs.
_CONNECTIONS = 10
# Without these, a host that vanishes holds a caller for as long as the kernel cares to retry.
_PATIENCE = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
_RECONNECT_SECONDS = 0.5


@dataclass
class ClockOffset:
    """Holds the time that a test has added to a database's clock, instead of waiting."""

    seconds: float = 0.0


clock_offset = ClockOffset()
"""That of every database in this process, unless it is given one of its own."""


def parse(db: str | os.PathLike[str] | None) -> URL:
    """Check a database's address without touching it. Errors never repeat it: it may hold a password."""
    if isinstance(db, os.PathLike):
        url = URL.create("sqlite", database=os.fspath(db))
    else:
        try:
            url = make_url(db if db is not None else os.environ.get("COUNTERFOIL_DB") or DEFAULT_URL)
        except (ArgumentError, ValueError):
            url = URL.create("unreadable")
    backend = url.get_backend_name()
    if backend == "sqlite":
        if url.database in (None, "", ":memory:") or url.host or url.query:
            raise InvalidInput(
                "A SQLite URL must name a file and nothing else, since runs have to outlive the process: "
                "sqlite:///relative.db or sqlite:////absolute/path.db.",
                code="bad_url",
            )
        # Resolved now, so that a later change of directory does not open another database.
        return URL.create("sqlite", database=str(Path(url.database or "").expanduser().resolve()))
    if backend in ("postgres", "postgresql"):
        if find_spec("psycopg") is None:
            raise InvalidInput(
                "PostgreSQL needs the postgres extra. Install it with: pip install 'psycopg[binary]'",
                code="missing_extra",
            )
        return url.set(drivername="postgresql+psycopg")
    raise InvalidInput(
        "The database must be a URL such as sqlite:///counterfoil.db or postgresql://user@host/name.", code="bad_url"
    )


def path_of(url: URL) -> Path | None:
    return Path(url.database or "") if url.get_backend_name() == "sqlite" else None


def name_of(url: URL) -> str:
    """Return the URL for use in messages: without the password, and without the query, which may also hold it."""
    return url.set(drivername=url.get_backend_name(), query={}).render_as_string()


def cause_of(error: Exception) -> str:
    """Return the first line of what the driver said, whether or not SQLAlchemy has wrapped it."""
    return str(error.orig if isinstance(error, DBAPIError) else error).strip().partition("\n")[0]


def unavailable(url: URL, error: DBAPIError) -> Unavailable:
    return Unavailable(
        f"The database {name_of(url)} cannot be used: {cause_of(error)}. "
        "Check its address, its permissions and its disk, then try again."
    )


@contextmanager
def explaining(url: URL) -> Iterator[None]:
    """Turn a driver's error into `Unavailable`, so that an outage in a library's own queries reads like any other."""
    try:
        yield
    except DBAPIError as error:
        raise unavailable(url, error) from error


def create_sqlite(url: URL, connect: Callable[[], sqlite3.Connection]) -> Engine:
    return create_engine(
        url, creator=lambda: with_clock(connect()), poolclass=QueuePool, pool_size=1, hide_parameters=True
    )


def create(url: URL, lease: float, connections: int = _CONNECTIONS) -> Engine:
    """Make an engine for a PostgreSQL database, with psycopg's ordinary connections."""
    engine = _create(url, connections, isolation_level="READ COMMITTED")

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        record.info["settings"] = _configure(connection, lease)

    @event.listens_for(engine, "begin")
    def configure_transaction(connection: Connection) -> None:
        if settings := connection.info["settings"]:
            connection.exec_driver_sql(settings)

    return engine


def create_pipelined(url: URL, lease: float) -> Engine:
    """Make an engine for a PostgreSQL database, each of whose connections is a `Pipeline`."""
    from counterfoil.store.db.pipeline import Pipeline

    engine = _create(url, _CONNECTIONS, use_native_hstore=False)

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, arguments: Any, options: Any) -> Pipeline:
        with ExitStack() as unless_configured:
            connection = unless_configured.enter_context(closing(dialect.connect(*arguments, **options)))
            pipeline = Pipeline(connection, _configure(connection, lease))
            unless_configured.pop_all()
        return pipeline

    return engine


def _create(url: URL, connections: int, **options: Any) -> Engine:
    return create_engine(
        with_timeouts(url),
        pool_size=connections,
        max_overflow=0,  # One beyond the pool would be closed after each use, and opening one costs a whole run's time.
        pool_timeout=None,
        hide_parameters=True,
        **options,
    )


def _configure(connection: Any, lease: float) -> str | None:
    """Set up a new session. A pooled one keeps nothing, so return the statement that sets up each transaction."""
    is_local = is_pooled(connection)
    # A worker frozen inside a transaction would otherwise keep its thread locked for good.
    settings = (
        f"SELECT set_config('idle_in_transaction_session_timeout', '{int(max(lease, 2) * 1000)}', {is_local}), "
        "CASE current_setting('synchronous_commit') "
        f"WHEN 'off' THEN set_config('synchronous_commit', 'on', {is_local}) END"
    )
    if is_local:
        connection.prepare_threshold = None
    else:
        connection.execute(settings)
    connection.commit()
    return settings if is_local else None


def connect_directly(url: URL, **options: Any) -> Any:
    """Open a psycopg connection outside any pool.

    The URL goes as keywords. As text SQLAlchemy writes a space as `+`, which libpq does not read back.
    """
    import psycopg

    _, parameters = create_engine(url).dialect.create_connect_args(with_timeouts(url))
    return psycopg.connect(**{**parameters, **options})


def with_timeouts(url: URL) -> URL:
    return url.update_query_dict({name: value for name, value in _PATIENCE.items() if name not in url.query})


def wait_out_outages(engine: Engine) -> None:
    """Make the engine's connects wait until the server is back, instead of failing."""

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, arguments: Any, options: Any) -> Any:
        while True:
            try:
                return dialect.connect(*arguments, **options)
            except dialect.loaded_dbapi.OperationalError:
                time.sleep(_RECONNECT_SECONDS)


def is_pooled(connection: Any) -> bool:
    """Return whether PgBouncer, which makes up a process id, is in between. Then nothing may outlast a transaction."""
    return bool(connection.execute("SELECT pg_backend_pid()").fetchone()[0] != connection.info.backend_pid)


def look_for_schema(engine: Engine, name: str) -> tuple[bool, bool]:
    """Return whether the connection is pooled, and whether the database has the schema `name`."""
    with engine.connect() as connection:
        return connection.info["settings"] is not None, inspect(connection).has_schema(name)


def with_clock(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Give a SQLite connection the function from which transactions read the time."""
    connection.create_function("counterfoil_clock", 0, time.time)
    return connection
