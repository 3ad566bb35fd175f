"""Many timers: what they cost while they sleep, and how they are woken together."""

import asyncio
import itertools
from collections import Counter
from contextlib import ExitStack
from functools import partial

from benchmarks.copies import WHOLE, copy_thread
from counterfoil import App, Principal, current, sleep
from counterfoil.engine import sweeper
from counterfoil.store import schema
from counterfoil.store.runs import workers
from counterfoil.store.runs.runs import Owner
from counterfoil.store.waiting import timers
from tests.store.marked import opened
from tests.support.agents import OPERATOR
from tests.support.server import Worker
from tests.support.service import eventually
from tests.support.waiting import count, process

ELSEWHERE = Principal("eve", "elsewhere")


def napping():
    return {"agent": process(lambda: sleep("1h"))}


def add_copies(store, number, first=1000):
    store.write(partial(copy_thread, thread_id=1, count=number, first=first, tables=(*WHOLE, "wait_calls", "legs")))


def test_sleeping_runs_add_no_steps_to_a_start_or_a_sweep_on_sqlite(sqlite_db, serve_on):
    def steps():
        for _ in range(3):  # Retention looks once at each thread that is past its ttl.
            app.recover()
        counted, connection = itertools.count(), store.read(lambda tx: tx.connection.connection.dbapi_connection)
        connection.set_progress_handler(lambda: next(counted) and None, 1)
        app.start({})
        app.recover()
        connection.set_progress_handler(None, 1)
        return next(counted)

    with App(napping(), sqlite_db) as app:
        server = serve_on(sqlite_db, napping)
        server.sdk().runs.create(None, "agent", input={})
        eventually(lambda: app.runs(status="waiting", by=OPERATOR))
        server.kill()
        store = app._app._worker.db
        store.write(lambda tx: tx.execute(schema.threads.update().values(ttl=1, updated_at=tx.now - 2)))
        app.start({})
        few = steps()
        add_copies(store, 200)
        assert 0 < steps() < few + 200  # A scan would take several for each.


def test_a_backlog_is_woken_in_batches_and_holds_up_only_its_own_tenant(db, make_app, clock, monkeypatch):
    monkeypatch.setattr(timers, "BATCH", 3)
    monkeypatch.setattr(timers, "BACKLOG", 6)
    app = make_app(napping())
    app.start({})
    other, worker = app.start({}, by=ELSEWHERE), app._app._worker
    add_copies(worker.db, 19)
    clock.advance("2h")
    batches = []
    worker.db.on_commit.append(lambda tx: batches.append(len(tx.events)))
    worker.db.write(lambda tx: workers.report(tx, Owner("busy", 600), ["agent"], 1))

    asyncio.run(sweeper.wake_timers(worker))

    assert (max(batches), len(app.runs(status="queued")), app.run(other.id, by=ELSEWHERE).status) == (3, 6, "queued")
    with opened(db) as store:  # With no worker to take them, `recover` does not leave any behind.
        store.write(lambda tx: workers.leave(tx, Owner("busy", 600)))
    assert Counter(run.status for run in app.recover()) == {"succeeded": 21}


def test_a_timer_that_two_processes_saw_due_does_not_wake_the_runs_next_wait(db, make_app, clock):
    app = make_app(process(lambda: [sleep("1h"), sleep("1h")]))
    run = app.start({})
    clock.advance("1h")
    with opened(db) as store:
        seen = store.read(timers.next_batch)
        app.recover()
        store.write(partial(timers.wake_if_due, seen=seen))
    assert (len(seen), app.run(run.id).status, count(app, run, "run.queued")) == (1, "waiting", 1)


def test_three_workers_wake_each_timer_once(postgres_db, tmp_path, service):
    def build():
        return {"agent": process(lambda: sleep(1) or service.send("woke", thread=current().thread))}

    with ExitStack() as stack:
        for number in range(3):
            stack.enter_context(Worker(tmp_path / str(number), postgres_db, build))
        app = stack.enter_context(App(build(), postgres_db))
        runs = [app.start({}) for _ in range(12)]
        eventually(lambda: len(app.runs(status="succeeded")) == len(runs))

        assert sorted(it["thread"] for it in service.received("woke")) == sorted(run.thread for run in runs)
        assert {count(app, run, "timer.fired") for run in runs} == {1}
        assert max(count(app, run, "run.queued") for run in runs) == 1
