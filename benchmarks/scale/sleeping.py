"""What work costs beside 100,000 sleeping runs, and how promptly three workers wake a timer among them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from langgraph.func import entrypoint

from benchmarks import job
from benchmarks.cluster.waiting import sweep
from benchmarks.command import Bench
from benchmarks.copies import WHOLE, copy_thread
from benchmarks.report import Result, require, show
from benchmarks.sampling import interleaved, on_clock, timed
from benchmarks.scale.sizes import growth
from counterfoil import App, sleep
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.resources import metrics
from tests.support.agents import OPERATOR
from tests.support.server import Server, Worker
from tests.support.service import eventually

_STEEPEST_START = 1.2
_LATEST_WAKE = 1000
_NAP = 3
_YEAR = 365 * 86400


def _graphs() -> dict[str, Any]:
    @entrypoint()
    def nap(asked: dict[str, float]) -> float:
        """Gives how many milliseconds after its deadline its code went on."""
        sleep(until=datetime.fromtimestamp(asked["until"], UTC))
        return 1000 * (time.time() - asked["until"])

    return {"agent": job.agent(), "nap": nap}


class _Sleepers(ExitStack):
    """A database with one real sleeping run that the SDK began on a thread with a ttl, and copies of all its rows."""

    def __init__(self, folder: Path, db: str, count: int) -> None:
        super().__init__()
        self.db, self.app = db, self.enter_context(App(_graphs(), db))
        with Server(folder, db, _graphs) as server:
            sdk = server.sdk()
            thread = sdk.threads.create(ttl=1)["thread_id"]
            sdk.runs.create(thread, "nap", input={"until": time.time() + _YEAR})
            eventually(lambda: self.app.runs(status="waiting", by=OPERATOR))
        self.store = self.enter_context(closing(Database(engines.parse(db), 10)))
        tables = (*WHOLE, "wait_calls", "legs")
        self.store.write(partial(copy_thread, thread_id=1, count=count - 1, first=1_000_000, tables=tables))
        # As a week later: each is past its ttl, and retention has seen that its run is live.
        then = time.time() - 7 * 86400
        self.store.write(lambda tx: tx.execute(schema.threads.update().values(updated_at=then, pruned_at=then)))
        if db.startswith("postgres"):  # As autovacuum would have.
            self.store.write(lambda tx: tx.connection.exec_driver_sql("ANALYZE"))

    def start(self) -> None:
        require(self.app.start({"messages": ["A1"]}, graph="agent").status, "succeeded")

    def start_sleeper(self, seconds: float = _YEAR) -> str:
        return self.app.start({"until": time.time() + seconds}, graph="nap").id


_WORK: dict[str, tuple[Callable[[_Sleepers], object], float | None]] = {
    "A run": (_Sleepers.start, _STEEPEST_START),
    "A run that goes to sleep": (_Sleepers.start_sleeper, _STEEPEST_START),
    "An idle sweep": (lambda it: sweep(it.app), None),
    "`status`": (lambda it: it.store.read(metrics.status), None),
    "Metrics": (lambda it: it.store.read(lambda tx: list(metrics.read(tx, None))), None),
}


async def _costs(bench: Bench, kind: str, sides: dict[int, _Sleepers]) -> list[Result]:
    async def take(work: Callable[[_Sleepers], object], side: _Sleepers) -> Any:
        return (await timed(asyncio.to_thread(work, side)))[1]

    results = []
    for name, (work, target) in _WORK.items():
        timings = await interleaved(sides, partial(take, work), 10 if bench.short else 100, warm_up=3)
        results.append(growth(f"{name} beside {{}} sleeping runs, {kind}", "ms", on_clock("wall", timings), target))
    return results


def _wakes(bench: Bench, side: _Sleepers) -> Result:
    """The timers are due a fifth of a second apart, so that each finds the workers at another point of their polls."""
    count = 10 if bench.short else 100
    with ExitStack() as workers:
        for number in range(3):
            workers.enter_context(Worker(bench.folder / f"sleeping-worker-{number}", side.db, _graphs))
        ids = []
        for _ in range(count):
            ids.append(side.start_sleeper(_NAP))
            time.sleep(0.2)
        time.sleep(_NAP)
        runs = [eventually(lambda id=id: (run := side.app.run(id)).status == "succeeded" and run) for id in ids]
    for run in runs:
        kinds = [event.kind for event in side.app.events(run.thread)]
        require([kinds.count(kind) for kind in ("run.waiting", "run.queued", "timer.fired")], [1, 1, 1])
    late = [run.output for run in runs]
    [usual] = show("From a deadline until the code goes on, ms", {"three workers": late}).values()
    measure = f"The latest of {count} timers, with three workers"
    return Result(measure, "ms", max(late), "the median", usual, _LATEST_WAKE, is_absolute=True)


async def measure(bench: Bench) -> list[Result]:
    results = []
    for kind in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            sides = {}
            for size in (1000, 10_000 if bench.short else 100_000):
                folder = bench.folder / f"sleeping-{kind}-{size}"
                db = f"sqlite:///{folder}.db" if kind == "SQLite" else bench.new_postgres()
                sides[size] = stack.enter_context(await asyncio.to_thread(_Sleepers, folder, db, size))
            results += await _costs(bench, kind, sides)
            if kind == "PostgreSQL":
                results.append(await asyncio.to_thread(_wakes, bench, sides[max(sides)]))
    return results
