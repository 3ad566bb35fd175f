"""What starting, approving and sweeping cost beside many waiting runs, against few."""

import time
from functools import partial
from statistics import median

from benchmarks.cluster.rig import Rig, graph, said
from counterfoil import App
from counterfoil.runtime import sweeper
from counterfoil.store import backlog, tickets

# The columns that each copy of a waiting run's rows needs of its own. `n` numbers the copies.
_THREAD = "'thread_id', n + 1000000"
_RUN = f"{_THREAD}, 'run_id', md5('run' || n)"
_COPIES = {
    "cf_threads": "'id', n + 1000000, 'name', 'copy-' || n, 'last_run_id', md5('run' || n)",
    "cf_runs": f"{_THREAD}, 'id', md5('run' || n), 'lineage', md5('run' || n)",
    "cf_effects": f"{_RUN}, 'id', md5('effect' || n), 'identity', md5('identity' || n)",
    "cf_approvals": f"{_RUN}, 'id', md5('approval' || n), 'effect_id', md5('effect' || n)",
    "cf_calls": f"{_RUN}, 'effect_id', md5('effect' || n)",
    "cf_checkpoints": _RUN,
    "cf_events": _RUN,
    "cf_blobs": _THREAD,
    "cf_writes": _THREAD,
}


def _fill(rig: Rig, app: App, count: int) -> None:
    """One real run, and copies of all its rows."""
    app.start(said("refund"))
    for table, changes in _COPIES.items():
        rig.sql(
            f"INSERT INTO {table} SELECT copy.* FROM {table} AS it, generate_series(1, {count - 1}) AS n, "
            f"jsonb_populate_record(it, jsonb_build_object({changes})) AS copy"
        )
    rig.sql("ANALYZE")
    rig.sql("CHECKPOINT")


def _sweep(app: App) -> None:
    worker = app._app._worker
    sweeper.do_what_is_due(worker)
    worker.db.read(lambda tx: (backlog.ready_threads(tx), tickets.due(tx)))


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
            timed("sweep", side, partial(_sweep, app))
    return {name: list(map(median, sides)) for name, sides in times.items()}
