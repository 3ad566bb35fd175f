"""How long a step lasted that never ended, and the active time of a run that is in such a step."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.types import interrupt

from counterfoil import App
from tests.runtime.telemetry.test_spans import spans_of
from tests.support.agents import pipeline, recovered
from tests.support.processes import Process
from tests.support.service import eventually

EMPTY = {"log": []}


async def endless(_):
    await asyncio.Event().wait()


def once_active(app, seconds):
    return eventually(lambda: next((it for it in app.runs() if it.usage.active_time > seconds), None))


def named(db, run, name):
    return [span for span in spans_of(db, run) if span.name == name]


def seconds(span):
    return (span.end - span.start).total_seconds()


def test_a_cancelled_node_lasts_until_the_cancel(db, make_app):
    app = make_app(pipeline(("outer", pipeline(endless))))
    with ThreadPoolExecutor() as pool:
        pool.submit(app.start, EMPTY)
        eventually(lambda: app.runs() and named(db, app.runs()[0], "endless"))
        run = app.cancel(app.runs()[0].id)

    [cancel] = [event for event in app.events(run.thread) if event.kind == "run.cancelled"]
    assert [(span.name, span.end) for span in spans_of(db, run)[1:]] == [
        (name, cancel.at) for name in ("leg", "outer", "endless")
    ]


def test_a_killed_node_lasts_as_long_as_it_was_known_to_be_alive(sqlite_db):
    def build(last):
        async def ask(_):
            await asyncio.sleep(0.1)
            interrupt("Go on?")

        return App(pipeline(ask, ("last", last)), sqlite_db)

    with build(lambda _: EMPTY) as app:
        asked = app.start(EMPTY)
        with Process(lambda: build(endless).answer(asked.questions[0].id, "Yes")):
            once_active(app, asked.usage.active_time + 1)
        active = app.run(asked.id).usage.active_time - asked.usage.active_time
        run = recovered(app)

    leg, node = named(sqlite_db, run, "leg")[1], named(sqlite_db, run, "last")[0]
    assert (seconds(leg), node.end, node.error) == (pytest.approx(active, abs=0.002), leg.end, "unfinished")


def test_a_node_that_died_long_before_the_cancel_does_not_last_until_then(sqlite_db, clock):
    with App(pipeline(endless), sqlite_db) as app:
        with Process(lambda: App(pipeline(endless), sqlite_db).start(EMPTY)):
            eventually(lambda: app.runs() and named(sqlite_db, app.runs()[0], "endless"))
        clock.advance("1h")
        run = app.cancel(app.runs()[0].id)

    assert seconds(*named(sqlite_db, run, "endless")) < 1800


def test_active_time_grows_while_a_node_blocks_the_event_loop(db):
    async def blocking(_):
        threading.Event().wait()

    with App(pipeline(blocking), db) as app, Process(lambda: App(pipeline(blocking), db).start(EMPTY)):
        first = once_active(app, 0)

        assert once_active(app, first.usage.active_time + 0.5).status == "running"
