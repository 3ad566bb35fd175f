"""python -m benchmarks.console.inbox. The CPU time of reading the inbox, beside 500 and 10,000 approvals."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import psutil

from benchmarks.cluster.rig import graph, said
from benchmarks.copies import LISTED, copy_thread
from counterfoil import App, Principal
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.waiting import inbox
from tests.support.postgres import Postgres
from tests.support.server import Server

_ROUNDS = 10
_BACKENDS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
_QUERIES = {
    "first page": {},
    "search that finds nothing": {"search": "nothing"},
    "search that finds all": {"search": "refund"},
}


def _cpu_time(work: Callable[[], object], processes: list[psutil.Process]) -> float:
    def used() -> float:
        return sum(sum(it.cpu_times()[:2]) for it in processes)

    before = used()
    for _ in range(_ROUNDS):
        work()
    return (used() - before) / _ROUNDS


def _measure(folder: Path, db: str, count: int) -> dict[str, float]:
    with App({"agent": graph()}, db) as app:
        app.start(said("refund"))
    with Server(folder, db, graph) as server, closing(Database(engines.parse(db), 10)) as store:
        store.write(partial(copy_thread, thread_id=1, count=count - 1, first=1_000_000, tables=LISTED))
        if db.startswith("postgres"):  # As autovacuum would have.
            store.write(lambda tx: tx.connection.exec_driver_sql("ANALYZE"))
        http = server.http()
        assert http.get("/v1/inbox").json()["waiting"] == {"all": count, "mine": count}
        works = {name: partial(http.get, "/v1/inbox", params={"limit": 25, **it}) for name, it in _QUERIES.items()}
        watch = partial(store.read, partial(inbox.fingerprint, by=Principal("olga", roles={"operator"})))
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        if db.startswith("postgres"):
            pids = store.read(lambda tx: tx.connection.exec_driver_sql(_BACKENDS).scalars().all())
            processes += map(psutil.Process, pids)
        return {name: _cpu_time(it, processes) for name, it in (works | {"watch": watch}).items()}


def main() -> None:
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        for name, count in product(("SQLite", "PostgreSQL"), (500, 10_000)):
            db = f"sqlite:///{folder}/{count}.db" if name == "SQLite" else postgres.url(postgres.create())
            times = _measure(Path(folder, f"{name}-{count}"), db, count)
            shown = ", ".join(f"{what} {it * 1000:.0f} ms" for what, it in times.items())
            print(f"{name}, {count:,} waiting: {shown}", flush=True)


if __name__ == "__main__":
    main()
