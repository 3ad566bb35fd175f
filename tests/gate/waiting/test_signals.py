"""`wait_for`, `await_for` and `signal`."""

import asyncio
from datetime import date

import pytest
from langgraph.types import RetryPolicy
from pydantic import BaseModel, Field, field_validator

from counterfoil import App, AsyncApp, Conflict, Forbidden, InvalidInput, NotFound, Principal, await_for, wait_for
from counterfoil.core import limits
from tests.support.agents import (
    ALICE,
    FINANCE,
    HELLO,
    OPERATOR,
    STRANGER,
    agent,
    call,
    pipeline,
    recovered,
    tool_messages,
    tool_node_agent,
)
from tests.support.effects import make_refund
from tests.support.processes import at, killed
from tests.support.waiting import BANK, DAY, async_process, count, lengths, or_late, process


class Passport(BaseModel):
    number: str = Field(alias="passportNumber")
    expires: date

    @field_validator("number", mode="before")
    @classmethod
    def _upper(cls, number):
        return number.upper()


def reading(times=1, **options):
    return process(lambda: [or_late("passport", **options) for _ in range(times)])


def test_a_signal_wakes_the_run_that_waits_for_its_name(make_app):
    app = make_app(reading())
    run = app.start({})
    assert [(it.kind, it.name, it.node, it.until) for it in run.waits] == [("signal", "passport", "order", None)]

    assert app.signal(run.thread, "visa", 1) is None
    assert (app.run(run.id).waits, count(app, run, "run.queued")) == (run.waits, 0)
    app.signal(run.thread, "passport", {"number": "X1"})
    assert app.run(run.id).output == [{"number": "X1"}]


def test_an_async_app_signals_without_driving(db):
    async def main():
        async with AsyncApp(async_process(lambda: await_for("go")), db) as app:
            run = await app.start({})
            await app.signal(run.thread, "go", "now", wait=False)
            return (await app.run(run.id)).status, [it.output for it in await app.recover()]

    assert asyncio.run(main()) == ("queued", ["now"])


def test_early_signals_are_kept_and_each_is_used_once_oldest_first(make_app):
    app = make_app(reading(4))
    run = app.start({}, wait=False)
    for value in (1, None, 1):
        app.signal(run.thread, "passport", value)

    assert [it.status for it in app.recover()] == ["waiting"]
    app.signal(run.thread, "passport", 4)
    assert (app.run(run.id).output, count(app, run, "signal.used")) == ([1, None, 1, 4], 4)


def test_a_repeated_request_counts_once_even_after_its_run(make_app):
    app = make_app(reading(2))
    run = app.start({})
    for value, id in (("a", "d1"), ("a", "d1"), ("b", "d2"), ("b", "d2")):
        app.signal(run.thread, "passport", value, request_id=id)

    assert (app.run(run.id).output, count(app, run, "signal.received")) == (["a", "b"], 2)
    with pytest.raises(Conflict, match="another value"):
        app.signal(run.thread, "passport", "c", request_id="d2")


@pytest.mark.parametrize("ending", ["succeeded", "cancelled", "failed"])
def test_a_signal_is_not_kept_for_the_threads_next_run(make_app, ending):
    app = make_app(process(lambda: 1 / wait_for("n")))
    run = app.start({}, wait=False)
    for value in (int(ending != "failed"), 2):
        app.signal(run.thread, "n", value)
    assert (app.cancel(run.id) if ending == "cancelled" else app.recover()[0]).status == ending

    if ending != "failed":
        with pytest.raises(Conflict, match="has ended, so the signal was not kept"):
            app.signal(run.thread, "n", 3)
    assert app.start({}, thread=run.thread).status == "waiting"


def test_a_failed_run_keeps_its_signals_for_a_retry(make_app, service):
    app = make_app(process(lambda: [wait_for("n"), 1 / (not service.first_time("fail")), wait_for("n")]))
    run = app.start({})
    app.signal(run.thread, "n", "used")
    app.signal(run.thread, "n", "kept")
    assert app.retry(run.id).output == ["used", 1, "kept"]


class TestTheDeadline:
    def test_raises_timed_out_and_that_outcome_stands(self, make_app, later):
        app = make_app(process(lambda: [or_late("passport", timeout="3d"), wait_for("go")]))
        run = app.start({})
        assert lengths(run) == [3 * DAY]
        later(app, run, "3d")
        app.signal(run.thread, "passport", "X1")
        app.signal(run.thread, "go", "on")
        assert (app.run(run.id).output, count(app, run, "signal.timed_out")) == (["late", "on"], 1)

    def test_yields_to_a_signal_that_came_in_time_however_late_the_run_wakes(self, make_app, later):
        app = make_app(reading(timeout="3d"))
        run = app.start({})
        app.signal(run.thread, "passport", "X1", wait=False)
        assert later(app, run, "9d").output == ["X1"]

    def test_beats_a_late_signal_though_no_sweep_has_run_and_the_next_wait_gets_that(self, make_app, clock):
        app = make_app(reading(2, timeout="3d"))
        run = app.start({})
        clock.advance("4d")
        app.signal(run.thread, "passport", "X1")
        assert app.run(run.id).output == ["late", "X1"]

    def test_fails_a_run_that_does_not_catch_it_with_no_retries(self, make_app):
        tries = []
        graph = pipeline(("ask", lambda _: tries.append(1) or wait_for("go", timeout=0)), retry_policy=RetryPolicy())
        error = make_app(graph).start({}).error
        assert (error.code, tries, "counterfoil.TimedOut" in error.message) == ("timed_out", [1], True)

    @pytest.mark.parametrize("build", [agent, tool_node_agent])
    def test_reaches_a_model_as_its_tools_error(self, make_app, later, build):
        def ask(name: str) -> str:
            """Wait for a document."""
            return wait_for(name, timeout="1d")

        app = make_app(build([ask], [call("ask", name="passport"), call("ask", name="visa")]))
        run = app.start(HELLO)
        app.signal(run.thread, "visa", "V1")
        late, visa = tool_messages(later(app, run, "1d"))
        assert (late.status, "'passport' had not come" in late.text, visa.text) == ("error", True, "V1")


@pytest.mark.parametrize("point", ["wait.begun", "leg.stopping"])
def test_a_signal_that_arrives_while_its_run_is_parking_wakes_it(make_app, hooks, point):
    app, other = make_app(reading()), make_app(reading())
    hooks.append(at(point, lambda: other.signal("t", "passport", "X1")))
    assert app.start({}, thread="t").output == ["X1"]


def test_a_deadline_that_passes_while_its_run_is_parking_wakes_it(make_app, hooks, clock):
    app, other = make_app(reading(timeout=1), lease="1h"), make_app(reading(timeout=1))
    hooks.append(at("leg.stopping", lambda: (clock.advance(2), other.recover())))
    assert app.start({}).output == ["late"]


def test_a_value_that_fails_its_type_is_refused_and_the_wait_goes_on(make_app):
    app = make_app(process(lambda: wait_for("passport", type=Passport, timeout="3d").expires.year))
    run = app.start({})
    for bad in ({"passportNumber": "x1"}, {"passportNumber": 7, "expires": "2030-01-01"}):
        app.signal(run.thread, "passport", bad)

    assert app.run(run.id).waits == run.waits
    missing, tripped = (it.data["why"] for it in app.events(run.thread) if it.kind == "signal.refused")
    assert ("expires" in missing, "AttributeError" in tripped) == (True, True)
    app.signal(run.thread, "passport", Passport(passportNumber="x1", expires=date(2030, 1, 1)))
    assert app.run(run.id).output == 2030


def test_a_signal_that_was_used_is_not_exchanged_when_its_type_changes(make_app):
    kind = [str]
    app = make_app(process(lambda: [wait_for("n", type=kind[0]), wait_for("go")]))
    run = app.start({})
    app.signal(run.thread, "n", "one")
    kind[0] = int
    app.signal(run.thread, "go")
    assert app.run(run.id).error.code == "contract"
    kind[0] = str
    assert app.retry(run.id).output == ["one", None]


class TestWhoMaySignal:
    @pytest.mark.parametrize("by", [ALICE, OPERATOR, BANK], ids=lambda it: it.id)
    def test_the_starter_an_operator_or_a_service(self, make_app, by):
        app = make_app(reading())
        run = app.start({}, by=ALICE)
        app.signal(run.thread, "passport", 1, by=by)
        assert app.run(run.id, by=ALICE).output == [1]

    def test_nobody_else_and_another_tenant_is_told_what_an_unknown_thread_is(self, make_app):
        app = make_app(reading())
        run = app.start({}, by=ALICE)
        with pytest.raises(Forbidden):
            app.signal(run.thread, "passport", by=FINANCE)
        for thread, by in (("nope", BANK), (run.thread, STRANGER), (run.thread, Principal("b", "x", {"service"}))):
            with pytest.raises(NotFound, match=f"^There is no thread '{thread}'"):
                app.signal(thread, "passport", by=by)
        assert app.run(run.id, by=ALICE) == run

    def test_a_service_reads_nothing(self, make_app):
        app = make_app(reading())
        run = app.start({}, by=ALICE)
        for read, what in (
            (app.run, run.id),
            (app.events, run.thread),
            (app.history, run.thread),
            (app.cancel, run.id),
            (app.start, {}),
            (app.policy, run.policy_hash),
        ):
            with pytest.raises(Forbidden, match="only send signals and completions"):
                read(what, by=BANK)
        for listing in (app.runs, app.effects, app.approvals, app.waits):
            with pytest.raises(Forbidden):
                listing(by=BANK)
        assert [it.id for it in app.runs(by=Principal("both", roles={"service", "operator"}))] == [run.id]


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [("go", "x" * limits.SIGNAL_BYTES, "too_large"), ("go", object(), "unstorable"), ("", 1, "invalid_input")],
    ids=["large", "unstorable", "nameless"],
)
def test_a_bad_signal_is_refused(make_app, name, value, code):
    with pytest.raises(InvalidInput) as refused:
        make_app(reading()).signal("t", name, value)
    assert refused.value.code == code


def test_a_thread_keeps_only_so_many_unused_signals(make_app, monkeypatch):
    monkeypatch.setattr(limits, "UNUSED_SIGNALS", 2)
    app = make_app(reading())
    run = app.start({})
    for id in ("a", "b", "b"):
        app.signal(run.thread, "visa", request_id=id)
    with pytest.raises(Conflict) as refused:
        app.signal(run.thread, "visa")
    assert refused.value.code == "too_many_signals"

    app.signal(run.thread, "passport", "awaited")  # The one that it waits for is never shut out by the others.
    assert app.run(run.id).output == ["awaited"]
    app.start({}, thread=run.thread)
    app.signal(run.thread, "visa")


@pytest.mark.parametrize("point", ["signal.received", "signal.used"])
def test_after_a_kill_the_senders_repeat_counts_once(db, make_app, service, point):
    def paying():
        refund = make_refund(service, key=None)
        return process(lambda: [refund("A1", wait_for("cents")) for _ in range(2)])

    def send():
        with App(paying(), db, lease=0.5) as app:
            app.signal("t", "cents", 5, request_id="d1")

    app = make_app(paying())
    run = app.start({}, thread="t")
    killed(send, point)
    app.signal("t", "cents", 5, request_id="d1", wait=False)

    assert (recovered(app).status, count(app, run, "signal.used"), service.count()) == ("waiting", 1, 1)


def test_a_runs_waits_include_its_approvals_and_an_approver_sees_only_theirs(make_app, service):
    def ask() -> str:
        """Wait for a passport."""
        return wait_for("passport")

    refund = make_refund(service, approve=True, role="finance")
    calls = call("ask"), call("refund", order="A1", cents=5), call("refund", order="A2", cents=5)
    app = make_app(agent([ask, refund], list(calls)))
    run = app.start(HELLO, by=ALICE)

    first, second = run.approvals
    shown = {(it.kind, it.name, it.node, it.until) for it in run.waits}
    assert shown == {
        ("signal", "passport", "tools", None),
        *(("approval", "refund", "tools", it.expires_at) for it in run.approvals),
    }
    assert [it.id for it in app.approve(first.id, by=FINANCE).waits] == [second.id]
