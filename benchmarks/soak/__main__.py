"""Keep `counterfoil serve` under mixed traffic with all of retention on, and watch what it holds.

The first two fifths of the time are warm-up. Exits with 1 if a gauge is higher in the last fifth than in the third, by
their medians and beyond its allowance. That of memory and of rows is a rate, so a longer soak is no more lenient.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import NamedTuple

from sqlalchemy import func, select

from benchmarks.command import Bench
from benchmarks.servers.contenders import Running, serving
from benchmarks.servers.measures import client_of, listening
from benchmarks.soak import desk, traffic
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.schema import metadata

_VISITS_A_SECOND = 2
_PARTS, _SETTLED = 5, 2
_RETENTION = {"COUNTERFOIL_KEEP_THREADS": "90s", "COUNTERFOIL_KEEP_CHECKPOINTS": "2", "COUNTERFOIL_KEEP_RUNS": "90s"}
_ROWS = select(*(select(func.count()).select_from(it).scalar_subquery() for it in metadata.sorted_tables))


class Gauge(NamedTuple):
    name: str
    read: Callable[[], float]
    allowance: float


def _gauges(server: Running, db: Database, minutes_apart: float) -> list[Gauge]:
    gauges = [
        # That is a leak of 400 bytes a visit.
        Gauge("Memory, MB", lambda: server.megabytes, 0.05 * minutes_apart),
        # Pools add a thread or a connection when a busy moment finds them all taken.
        Gauge("Threads", server.process.num_threads, 3),
        Gauge("File handles", server.process.num_fds, 4),
        # Nine visits use seven keys, each of which keeps a row. Without retention a visit leaves about forty.
        Gauge("Rows", lambda: sum(db.read(lambda tx: tx.all(_ROWS))[0]), 90 * _VISITS_A_SECOND * minutes_apart),
    ]
    if db.path is not None:
        # The file keeps the size of its largest moment. SQLite starts it again at about 4 MB, unless a reader holds it.
        gauges.append(Gauge("WAL, MB", lambda: server.log.with_name("counterfoil.db-wal").stat().st_size / 1e6, 2))
    return gauges


async def _watch(gauges: list[Gauge], seconds: float) -> list[list[float]]:
    """Return each gauge's median in each part of the time."""
    clock, medians = asyncio.get_running_loop().time, []
    began = clock()
    print(f"\n{'Up to minute':<14}" + "".join(f"{gauge.name:>14}" for gauge in gauges), flush=True)
    for part in range(1, _PARTS + 1):
        samples, end = [], seconds * part / _PARTS
        while not samples or clock() - began < end:
            await asyncio.sleep(1.9)  # Out of step with the visits.
            samples.append(await asyncio.to_thread(lambda: [gauge.read() for gauge in gauges]))
        medians.append([median(values) for values in zip(*samples, strict=True)])
        print(f"{end / 60:<14.1f}" + "".join(f"{value:>14.1f}" for value in medians[-1]), flush=True)
    return medians


async def _soak(bench: Bench, url: str, minutes: float, leaks: list[str]) -> bool:
    seconds, apart = 60 * minutes, minutes * (_PARTS - 1 - _SETTLED) / _PARTS
    retention = {} if "rows" in leaks else _RETENTION
    with serving(bench.folder, desk.__file__, url, SOAK_LEAKS=" ".join(leaks), **retention) as server:
        await listening(server)
        before = sum(server.process.cpu_times()[:2])
        with closing(Database(engines.parse(url), lease=10)) as db:
            gauges = _gauges(server, db, apart)
            async with client_of(server) as client:
                visits, medians = await asyncio.gather(
                    traffic.keep_up(client, _VISITS_A_SECOND, seconds), _watch(gauges, seconds)
                )
        load = (sum(server.process.cpu_times()[:2]) - before) / seconds
    print(f"\n{visits:,} visits took {load:.0%} of a core. In {apart:g} minutes:")
    grown = False
    for gauge, settled, last in zip(gauges, medians[_SETTLED], medians[-1], strict=True):
        grows = last - settled > gauge.allowance
        print(f"{gauge.name}: {last - settled:+.1f}, of {gauge.allowance:g} allowed: {'GROWS' if grows else 'passes'}")
        grown |= grows
    return not grown


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="60 by default. Under 20 are too few to warm up in")
    parser.add_argument("--postgres", action="store_true", help="serve from PostgreSQL, and not from SQLite")
    parser.add_argument("--leak", nargs="+", choices=desk.LEAKS, default=[], help="leak on purpose, to see it fail")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    if args.postgres and "wal" in args.leak:
        parser.error("--leak wal is for SQLite")
    with Bench(short=False) as bench:
        url = bench.new_postgres() if args.postgres else f"sqlite:///{bench.folder / 'counterfoil.db'}"
        return 0 if asyncio.run(_soak(bench, url, args.minutes, args.leak)) else 1


if __name__ == "__main__":
    sys.exit(main())
