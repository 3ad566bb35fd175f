"""The library's job on a disk that flushes in 2 ms, as a cloud's network disk does.

`slow_disk.c` is compiled and preloaded into a new process, and so into the PostgreSQL that it starts. There every
`fsync` and `fdatasync` is done, and then waits out the rest of 2 ms, for the stock savers as for us. Bare commits are
timed on each database first, to show that even the quickest pays.
"""

import asyncio
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import timeit
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.command import Bench
from benchmarks.library import latency
from benchmarks.report import POSTGRES, SQLITE, Invalid, Result

_FLUSH_MILLISECONDS = 2
_DISK = f"a disk that flushes in {_FLUSH_MILLISECONDS} ms"
_Outcome = tuple[dict[str, float], list[Result]]
"""The time of the quickest bare commit on each database, and the job's figures."""


async def measure(bench: Bench) -> list[Result]:
    if sys.platform != "linux" or not shutil.which("cc"):
        bench.simulations.append(f"Left out: {_DISK}, which needs Linux and a C compiler.")
        return []
    commits, results = _in_a_slowed_process(15 if bench.short else 50)
    timed = " and ".join(f"{took:.2f} ms on {database}" for database, took in commits.items())
    if min(commits.values()) < _FLUSH_MILLISECONDS:
        raise Invalid(f"The disk was not slowed: a commit took {timed}.")
    bench.simulations.append(
        f"{_DISK.capitalize()}: a preloaded library draws out each fsync, for every contender. "
        f"The quickest commit took {timed}."
    )
    return [replace(it, measure=f"{it.measure}, {_DISK}", target=None) for it in results]


def _in_a_slowed_process(rounds: int) -> _Outcome:
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # PostgreSQL may run as another user.
        shim, outcome, source = Path(folder, "slow_disk.so"), Path(folder, "outcome"), Path(__file__).with_suffix(".c")
        duration = f"-DFLUSH_NANOSECONDS={_FLUSH_MILLISECONDS * 10**6}"
        subprocess.run(["cc", "-shared", "-fPIC", duration, "-o", shim, source], check=True)
        command = [sys.executable, "-m", __name__, outcome, str(rounds)]
        subprocess.run(command, env={**os.environ, "LD_PRELOAD": str(shim)}, check=True)
        return pickle.loads(outcome.read_bytes())


def _commit_milliseconds(connection: Any) -> float:
    with closing(connection):
        connection.execute("CREATE TABLE flushed (n integer)")
        samples = timeit.repeat(lambda: connection.execute("INSERT INTO flushed VALUES (1)"), number=1, repeat=20)
    return 1000 * min(samples)


async def _slowed(rounds: int) -> _Outcome:
    print(f"\nWith {_DISK}:")
    with Bench(short=False) as bench:
        file = sqlite3.connect(bench.new_sqlite(), isolation_level=None)
        file.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        connections = {SQLITE: file, POSTGRES: psycopg.connect(bench.new_postgres(), autocommit=True)}
        commits = {database: _commit_milliseconds(it) for database, it in connections.items()}
        return commits, [it for database in commits for it in await latency.compare(bench, database, rounds)]


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(asyncio.run(_slowed(int(sys.argv[2])))))
