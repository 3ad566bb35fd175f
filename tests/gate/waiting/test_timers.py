"""`sleep` and `asleep`."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.func import entrypoint

from counterfoil import App, AsyncApp, CounterfoilError, asleep, effect, sleep, wait_for
from counterfoil.testing import ungated
from tests.support.agents import HELLO, agent, call, pipeline, recovered, tool_messages
from tests.support.effects import make_refund
from tests.support.processes import killed
from tests.support.waiting import DAY, async_process, count, lengths, process


def paying_after(service, duration="3d"):
    refund = make_refund(service)
    return process(lambda: (sleep(duration), refund("A1", 5))[0] or "paid")


def test_a_run_sleeps_without_a_worker_and_recover_wakes_it_once(make_app, service, later):
    app = make_app(paying_after(service))
    run = app.start({})

    [wait] = run.waits
    assert (run.status, wait.kind, wait.name, wait.node, lengths(run)) == ("waiting", "timer", None, "order", [3 * DAY])
    assert (run.approvals, run.questions) == ([], [])
    assert (later(app, run, "71h").waits, service.count()) == ([wait], 0)
    done = later(app, run, "1h")
    assert (done.output, done.waits, app.recover(), service.count()) == ("paid", [], [], 1)
    assert [count(app, run, f"timer.{it}") for it in ("started", "fired")] == [1, 1]


def test_an_async_app_sleeps_until_a_time_by_the_databases_clock(db, clock):
    check_in = datetime.now(UTC).replace(microsecond=0) + timedelta(days=30)

    async def main():
        async with AsyncApp(async_process(lambda: asleep(until=check_in)), db) as app:
            assert (await app.start({})).waits[0].until == check_in
            clock.advance(to=check_in)
            return await app.recover()

    assert [run.status for run in asyncio.run(main())] == ["succeeded"]


@pytest.mark.parametrize("form", ["until", "duration"])
def test_the_first_call_fixes_the_deadline(make_app, clock, later, form):
    end = clock.now() + timedelta(days=3)
    forms = {
        "until": lambda: sleep(until=clock.now() + timedelta(days=3)),
        "duration": lambda: sleep(end - clock.now()),
    }
    app = make_app(process(lambda: (forms[form](), wait_for("go"))[1]))
    run = later(app, app.start({}), "4d")

    assert [wait.kind for wait in run.waits] == ["signal"]
    app.signal(run.thread, "go", 1)
    assert (app.run(run.id).output, count(app, run, "timer.started")) == (1, 1)


def test_a_time_that_has_passed_does_not_park(make_app):
    run = make_app(process(lambda: (sleep(0), sleep(-5), sleep(until=datetime(1970, 1, 1, tzinfo=UTC))))).start({})
    assert run.status == "succeeded"


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ({}, "invalid_input", "either a duration"),
        ({"duration": 1, "until": datetime.now(UTC)}, "invalid_input", "either a duration"),
        ({"duration": datetime.now(UTC)}, "invalid_input", "until="),
        ({"until": datetime.fromisoformat("2040-01-01")}, "invalid_input", "time zone"),
        ({"duration": "soon"}, "invalid_input", '"30s"'),
        ({"duration": float("nan")}, "invalid_input", "nan"),
        ({"duration": "3661d"}, "too_far", "3660 days"),
        ({"until": datetime.max.replace(tzinfo=UTC)}, "too_far", "3660 days"),
    ],
)
def test_a_bad_time_is_refused(make_app, arguments, code, says):
    run = make_app(process(lambda: sleep(**arguments))).start({})
    assert (run.error.code, says in run.error.message, run.waits) == (code, True, [])


def test_a_model_is_told_of_its_bad_duration_and_tries_again(make_app, later):
    def remind(after: str) -> str:
        """Remind the customer."""
        sleep(after)
        return "Reminded."

    app = make_app(agent([remind], call("remind", after="9999d"), call("remind", after="1d")))
    refused, done = tool_messages(later(app, app.start(HELLO), "1d"))
    assert (refused.status, "3660 days" in refused.text, done.text) == ("error", True, "Reminded.")


@pytest.mark.parametrize(("wait", "cure"), [(sleep, "await asleep"), (wait_for, "await await_for")])
def test_a_sync_form_on_an_event_loop_fails_the_run_at_once_even_if_caught(make_app, service, wait, cure):
    refund = make_refund(service)

    async def hurried():
        try:
            await wait("3d")
        except Exception:
            await asyncio.to_thread(refund, "A1", 5)

    run = make_app(async_process(hurried)).start({})
    assert (run.error.code, cure in run.error.message, service.count()) == ("cannot_wait", True, 0)


def test_an_effects_body_cannot_wait(make_app):
    @effect(key=None)
    def slow():
        sleep(1)

    run = make_app(process(slow)).start({})
    assert "inside an effect" in run.effects[0].error.message
    assert [wait.kind for wait in run.waits] == ["effect"]


def test_a_graph_with_a_thread_id_of_its_own_cannot_wait(make_app):
    inner = pipeline(("nap", lambda _: sleep(1)))
    run = make_app(process(lambda: inner.invoke({}, {"configurable": {"thread_id": "own"}}))).start({})
    assert (run.error.code, "thread_id" in run.error.message) == ("cannot_wait", True)


def test_outside_a_run_it_is_refused_and_in_a_unit_test_it_returns():
    with pytest.raises(CounterfoilError, match="outside a Counterfoil run"):
        sleep("3d")
    with ungated():
        assert sleep("3d") is None


def test_a_cancelled_run_is_not_woken(make_app, service, later):
    app = make_app(paying_after(service))
    run = app.cancel(app.start({}).id)
    assert (later(app, run, "4d").status, count(app, run, "timer.fired"), service.count()) == ("cancelled", 0, 0)


def test_a_retried_run_keeps_its_deadline(make_app, service, later):
    @entrypoint()
    def order(_):
        try:
            sleep("3d")
        except Exception:
            if service.first_time("fail"):
                raise ValueError from None
            raise

    app = make_app(order)
    run = later(app, app.start({}), "2d")
    assert (run.status, lengths(app.retry(run.id))) == ("failed", [3 * DAY])
    assert later(app, run, "1d").status == "succeeded"


@pytest.mark.parametrize("point", ["wait.begun", "timer.fired"])
def test_a_kill_neither_restarts_a_timer_nor_fires_it_twice(db, make_app, service, point):
    def live():
        with App(paying_after(service, 0.05), db, lease=0.5) as app:
            app.start({})
            recovered(app)

    killed(live, point)
    app = make_app(paying_after(service, 0.05))
    while (run := recovered(app)).status == "waiting":
        pass

    assert (run.output, service.count()) == ("paid", 1)
    assert [count(app, run, f"timer.{it}") for it in ("started", "fired")] == [1, 1]
