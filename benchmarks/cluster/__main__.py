"""python -m benchmarks.cluster [NAME...]. Exits with 1 if a target is missed. It needs a quiet machine."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cluster import waiting
from benchmarks.cluster.rig import Rig, graph, said
from counterfoil import App
from tests.support.postgres import Postgres
from tests.support.processes import at, die
from tests.support.service import eventually

NewRig = Callable[[], Rig]


def takeover(new_rig: NewRig) -> tuple[bool, str]:
    with new_rig() as rig, App(graph(), rig.db) as app:
        victim = rig.worker(hooks=[at("leg.claimed", die)])
        run = app.start(said(0), wait=False)
        assert victim.process.exit_code(30) is not None
        died = time.time()
        rig.worker()
        done = eventually(lambda: (it := app.run(run.id)).status == "succeeded" and it)
    took = done.updated_at.timestamp() - died
    return took <= 12, f"a killed worker's run ended {took:.1f} s later, with a lease of 10 s"


def scaling(new_rig: NewRig) -> tuple[bool, str]:
    def rate(rig: Rig, app: App, count: int) -> float:
        runs = [app.start(said(0.2), wait=False) for _ in range(count)]
        while rig.sql("SELECT count(*) FROM cf_runs WHERE status != 'succeeded'")[0]:
            time.sleep(0.5)
        ends = sorted(app.run(run.id).updated_at.timestamp() for run in runs)[count // 4 :]  # Once all are queued.
        return (len(ends) - 1) / (ends[-1] - ends[0])

    with new_rig() as rig, App(graph(), rig.db) as app:
        rig.worker("--concurrency", "2")
        one = rate(rig, app, 80)
        rig.worker("--concurrency", "2")
        two = rate(rig, app, 160)
    return two >= 1.8 * one, f"one worker of two slots ran {one:.1f} a second, and two {two:.1f}: x {two / one:.2f}"


def latency(new_rig: NewRig) -> tuple[bool, str]:
    queued, called = [], []
    with new_rig() as rig:
        api, _ = rig.api(), [rig.worker() for _ in range(2)]
        for _ in range(50):
            time.sleep(0.15)
            sent = time.time()
            run = api.post("/v1/runs", json={"input": said(0), "wait": True}).json()
            started = "SELECT at FROM cf_events WHERE run_id = %s AND kind = 'run.started'"
            queued.append(rig.sql(started, run["id"])[0] - sent)
            called.append(float(run["output"]["messages"][-1]["content"]) - sent)
    started, model = (1000 * median(times[10:]) for times in (queued, called))
    return (
        started <= 50,
        f"after its request a run had started in {started:.0f} ms, and called its model in {model:.0f}",
    )


def size(new_rig: NewRig) -> tuple[bool, str]:
    with new_rig() as few, new_rig() as many:
        times = waiting.measure({1000: few, 100_000: many}, rounds=60)
    lines = (f"{name} {small * 1000:.1f} and {large * 1000:.1f} ms" for name, (small, large) in times.items())
    is_met = all(large <= 1.5 * small for small, large in times.values())
    return is_met, f"beside 1,000 and 100,000 waiting runs: {', '.join(lines)}"


def writes(new_rig: NewRig) -> tuple[bool, str]:
    counters = (
        "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_insert_lsn() - '0/0', "
        "(SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables), "
        "(SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables)"
    )
    count = 100
    with new_rig() as rig:
        api, worker = rig.api(), rig.worker()
        before = rig.sql(counters)
        for _ in range(count):
            [approval] = api.post("/v1/runs", json={"input": said("refund"), "wait": True}).json()["approvals"]
            api.post(f"/v1/approvals/{approval['id']}/approve", json={"wait": True}).raise_for_status()
        after = list(rig.sql(counters))
        worker.stop()
        rig.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )
        time.sleep(1)  # A session reports its rows when it ends.
        rig.sql("VACUUM FULL")
        after[2:] = rig.sql(counters)[2:]
    commits, log, rows, kept = ((end - start) / count for start, end in zip(before, after, strict=True))
    return True, (
        f"a run with an approval and two effects made {commits:.0f} writing transactions and {rows:.0f} row writes, "
        f"wrote {log / 1000:.0f} KB of WAL, and left {kept / 1000:.0f} KB"
    )


def main() -> int:
    # The counters that `writes` reads are the whole server's, and `size` leaves it a lot to vacuum.
    every = {it.__name__: it for it in (takeover, scaling, latency, writes, size)}
    missed = 0
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or every:
            is_met, figures = every[name](partial(Rig, postgres, Path(folder)))
            print(f"{'ok' if is_met else 'MISSED'}  {name}: {figures}", flush=True)
            missed += not is_met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
