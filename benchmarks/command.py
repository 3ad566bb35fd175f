"""What the commands that print a table share: their options, and the account of the machine above it."""

import argparse
import asyncio
import os
import platform
import sqlite3
import tempfile
import time
import timeit
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil
import psycopg

from benchmarks import distance
from benchmarks.report import Invalid, Result, table
from tests.support.postgres import Postgres

_PACKAGES = ("counterfoil", "langgraph", "langchain", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres")
_AWAY_SECONDS = 0.001


class Bench(ExitStack):
    def __init__(self, *, short: bool) -> None:
        super().__init__()
        self.short = short
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-benchmark-")))
        self.versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
        self.simulations: list[str] = []

    @cached_property
    def _postgres(self) -> Postgres:
        connections = 200 + 100 * (os.cpu_count() or 1)  # A server may have pools in a process for each core.
        postgres = self.enter_context(Postgres(connections=connections))
        with psycopg.connect(postgres.url()) as connection:
            self.versions.append(f"PostgreSQL {connection.info.parameter_status('server_version').split()[0]}")
        return postgres

    @cached_property
    def _distant_port(self) -> int:
        port = self.enter_context(distance.relay(self._postgres.port, _AWAY_SECONDS))
        near, far = (_round_trip_milliseconds(self._postgres.url(port=it)) for it in (self._postgres.port, port))
        self.simulations.append(
            "1 ms away: a relay on loopback holds what each client sends for 1 ms. "
            f"`SELECT 1` takes {far:.2f} ms through it, and {near:.2f} ms without."
        )
        return port

    def new_sqlite(self) -> Path:
        return self.folder / f"{uuid.uuid4().hex}.db"

    def new_postgres(self, *, away: bool = False) -> str:
        """Return the URL of an empty database, which is 1 ms further off if it is `away`."""
        return self._postgres.url(self._postgres.create(), self._distant_port if away else None)

    def describe(self) -> str:
        memory, versions = psutil.virtual_memory().total / 1e9, [f"{name} {version(name)}" for name in _PACKAGES]
        return (
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, {memory:.0f} GB, "
            f"fsync {self._fsync_milliseconds():.2f} ms.\n{', '.join([*self.versions, *versions])}."
        )

    def _fsync_milliseconds(self) -> float:
        """The comparison depends on this: the slower the disk, the more the variant with fewer commits gains."""
        samples = []
        with (self.folder / "fsync").open("wb", buffering=0) as file:
            for _ in range(50):
                file.write(os.urandom(4096))
                began = time.perf_counter()
                os.fsync(file.fileno())
                samples.append(1000 * (time.perf_counter() - began))
        return median(samples)


def _round_trip_milliseconds(url: str) -> float:
    with psycopg.connect(url, autocommit=True) as connection:
        return 1000 * median(timeit.repeat(lambda: connection.execute("SELECT 1"), number=1, repeat=200))


def main(name: str, description: str, parts: Mapping[str, Callable[[Bench], Awaitable[list[Result]]]]) -> int:
    where = "The files go in $TMPDIR, which should be on a real disk."
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=description, epilog=where)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="take some of the measurements")
    parser.add_argument("--short", action="store_true", help="fewer rounds and smaller sizes")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    args = parser.parse_args()
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # It outranks the other names of this switch.
    load, began = os.getloadavg()[0], time.monotonic()
    with Bench(short=args.short) as bench:
        try:
            results = [result for part in args.only for result in asyncio.run(parts[part](bench))]
        except Invalid as error:
            parser.exit(1, f"Invalid: {error}\n")
        print(f"\n{bench.describe()} The load at the start was {load:.1f}.", *bench.simulations, sep="\n")
        print(f"It took {(time.monotonic() - began) / 60:.1f} minutes.")
    return int(not table(results) and args.strict)
