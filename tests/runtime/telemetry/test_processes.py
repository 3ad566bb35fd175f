"""Timers, signals, accepted effects, undos and edits in a trace, and in its export."""

import pytest
from langgraph.func import entrypoint

from counterfoil import App, Declined, TimedOut, sleep, undo, wait_for
from tests.cli.command import Project
from tests.runtime.telemetry.test_spans import outline, spans_of
from tests.support.agents import OPERATOR
from tests.support.bank import BANK, PAID, checkout, make_charge
from tests.support.effects import make_refund
from tests.support.trips import Trips


def flow(work):
    return entrypoint()(lambda _: work())


def of_kind(kind, db, run):
    return [span for span in spans_of(db, run) if span.kind == kind]


def outcomes(spans):
    return [(span.name, span.attributes.get("counterfoil.outcome"), span.attributes.get("user.id")) for span in spans]


@pytest.fixture
def exporting(db, collector, setenv):
    """Makes an app, which has exported all that it will once it is closed."""
    setenv(**collector.env)
    return lambda graph: App(graph, db)


def assert_all_exported(db, run, collector):
    exported = [span.id for span in collector.spans if span.trace_id == run.trace_id]
    assert sorted(exported) == sorted(span.span_id for span in spans_of(db, run) if span.end)


def test_a_timer_a_signal_and_a_timeout_each_last_as_long_as_their_wait(db, exporting, collector, clock):
    @entrypoint()
    def order(_):
        sleep("3d")
        wait_for("passport")
        try:
            wait_for("visa", timeout="1h")
        except TimedOut:
            return "no visa"

    with exporting(order) as app:
        run = app.start(1)
        [open] = of_kind("timer", db, run)
        assert (open.end, open.attributes["counterfoil.until"]) == (None, run.waits[0].until.isoformat())
        clock.advance("3d")
        app.recover()
        app.signal(run.thread, "passport", by=BANK)
        clock.advance("1h")
        app.recover()

    waits = [*of_kind("timer", db, run), *of_kind("signal", db, run)]
    assert outcomes(waits) == [
        ("timer order", "fired", None),
        ("signal passport", "used", "bank"),
        ("signal visa", "timed_out", None),
    ]
    assert [round((it.end - it.start).total_seconds() / 3600) for it in waits] == [72, 0, 1]
    assert_all_exported(db, run, collector)


def test_a_wait_ends_with_its_run(db, exporting, collector):
    with exporting(flow(lambda: wait_for("passport"))) as app:
        run = app.cancel(app.start(1).id)

    assert outcomes(of_kind("signal", db, run)) == [("signal passport", "dropped", None)]
    assert_all_exported(db, run, collector)


def test_an_accepted_effect_that_is_late_is_accepted_and_then_unknown(db, exporting, collector, service, clock):
    with exporting(checkout(make_charge(service))) as app:
        run = app.start("A1")
        clock.advance("2d")
        app.recover()
        app.complete("t1", PAID, by=BANK)

    accepted, unknown = *of_kind("accepted", db, run), *of_kind("doubt", db, run)
    assert outcomes([accepted, unknown]) == [
        ("accepted charge", "unknown", None),
        ("unknown charge", "committed", "bank"),
    ]
    assert (accepted.end, unknown.attributes["counterfoil.evidence"]) == (unknown.start, "callback")
    assert accepted.attributes["counterfoil.until"] == run.waits[0].until.isoformat()
    assert_all_exported(db, run, collector)


def test_a_callback_after_a_cancel_is_exported_too(db, exporting, collector, service):
    with exporting(checkout(make_charge(service))) as app:
        run = app.cancel(app.start("A1").id)
    with exporting({}) as app:
        app.complete("t1", PAID, by=BANK)

    assert outcomes(collector.named("accepted charge")) == [("accepted charge", "committed", "bank")]
    assert_all_exported(db, run, collector)


def test_an_edit_ends_its_approval_and_marks_its_effect(db, make_app, service):
    refund = make_refund(service, approve=True, editable=["cents"])
    app = make_app(flow(lambda: refund("A1", 120)))

    run = app.approve(app.start(1).approvals[0].id, arguments={"cents": 90}, by=OPERATOR)

    first, second = of_kind("approval", db, run)
    assert outcomes([first, second]) == [("approval refund", "edited", "olga"), ("approval refund", "approved", "olga")]
    assert first.attributes["counterfoil.changed"] == "cents"
    assert [it.attributes.get("counterfoil.effect.edited") for it in of_kind("effect", db, run)] == [None, True]


def test_an_undo_names_its_original_and_one_that_is_declined_is_an_error(db, make_app, service):
    def refuse():
        if service.count("unbook") > 1:
            raise Declined("Too late.", code="too_late")

    trips = Trips(service, unbook={"then": refuse})
    run = make_app(flow(lambda: [trips.book("T1"), trips.book("T2"), undo()])).start(1)

    _, second, unbook, _ = (it.attributes for it in of_kind("effect", db, run))
    undone, _ = instants = of_kind("undo", db, run)
    assert outline(instants) == ["undone book", "not undone book !too_late"]
    assert unbook["counterfoil.effect.undoes"] == second["counterfoil.effect.id"]
    assert undone.attributes["counterfoil.effect.undone_by"] == unbook["counterfoil.effect.id"]


def test_an_undo_from_outside_is_a_trace_of_its_own_and_shows_in_the_originals(db, exporting, collector, service):
    trips = Trips(service)
    with exporting({"trip": flow(lambda: trips.book("T1"))}) as app:
        run = app.start(1)
        undoing = app.undo(run.id, by=OPERATOR)

    spans = spans_of(db, undoing)
    assert (outline(spans), spans[0].attributes["counterfoil.undoes"]) == (
        ["undo trip", ".leg", "..effect unbook"],
        run.id,
    )
    assert [it.trace_id for it in collector.named("undone book")] == [run.trace_id]
    assert_all_exported(db, run, collector)
    assert_all_exported(db, undoing, collector)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_the_command_shows_a_long_wait_in_days(db, make_app, clock, tmp_path):
    app = make_app(flow(lambda: sleep("3d")))
    run = app.start(1)
    clock.advance("3d")
    app.recover()

    shown = Project(tmp_path)("trace", run.id, "--db", db).exits(0).out

    [line] = (line for line in shown.splitlines() if "timer" in line)
    assert ("3 days, 0:0" in line, f"fired, due {run.waits[0].until:%Y-%m-%dT%H:%M:%S}Z" in line) == (True, True)
