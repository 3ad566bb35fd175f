"""What starting, approving and sweeping cost beside many waiting runs, against few."""

import time
from functools import partial
from statistics import median

from benchmarks.cluster.rig import Rig, graph, said
from benchmarks.copies import copy_thread
from counterfoil import App
from counterfoil.engine import sweeper
from counterfoil.store.runs import held_requests, queue_entries
from counterfoil.store.waiting import timers


def _fill(rig: Rig, app: App, count: int) -> None:
    """One real run, and copies of all its rows."""
    app.start(said("refund"))
    rig.store.write(partial(copy_thread, thread_id=1, count=count - 1, first=1_000_000))
    rig.sql("ANALYZE")
    rig.sql("CHECKPOINT")


def sweep(app: App) -> None:
    worker = app._app._worker
    sweeper.do_what_is_due(worker)
    worker.db.read(lambda tx: (held_requests.ready_threads(tx), queue_entries.due(tx), timers.next_batch(tx)))


def measure(rigs: dict[int, Rig], rounds: int) -> dict[str, list[float]]:
    """Median seconds, for each size in turn."""
    apps = [rig.enter_context(App(graph(), rig.db)) for rig in rigs.values()]
    for (count, rig), app in zip(rigs.items(), apps, strict=True):
        _fill(rig, app, count)
    times = {name: [[] for _ in apps] for name in ("start", "approve", "sweep")}

    def timed(name, side, work):
        began = time.perf_counter()
        result = work()
        times[name][side].append(time.perf_counter() - began)
        return result

    for _ in range(rounds):
        for side, app in enumerate(apps):
            run = timed("start", side, partial(app.start, said("refund")))
            assert timed("approve", side, partial(app.approve, run.approvals[0].id)).status == "succeeded"
            timed("sweep", side, partial(sweep, app))
    return {name: list(map(median, sides)) for name, sides in times.items()}
