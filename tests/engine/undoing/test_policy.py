"""The policy's `undo_on`."""

import pytest

from counterfoil import App, InvalidInput, NeverApplied, Policy
from tests.cli.command import Project
from tests.engine.undoing.trips import BOOKED, TRIP, UNDONE, asks, booking, fails, named, refused, sent, stuck, trip
from tests.keeping.whole import back_up, restore
from tests.store.conftest import blank as blank
from tests.support.agents import OPERATOR, pipeline, recovered, statuses
from tests.support.effects import finder
from tests.support.processes import killed

BOTH = {"undo_on": ["failed", "cancelled"]}


@pytest.mark.parametrize(
    ("undo_on", "after_failure", "after_cancel"),
    [("failed", UNDONE, BOOKED), (["cancelled"], BOOKED, UNDONE), ([], BOOKED, BOOKED)],
)
@pytest.mark.parametrize("last", [fails, asks])
def test_only_the_endings_that_it_names_undo(make_app, service, last, undo_on, after_failure, after_cancel):
    app = make_app(trip(service, last).graph, policy=Policy({"undo_on": undo_on}))
    run = app.start(TRIP)
    if last is asks:
        run = app.cancel(run.id)

    assert sent(service) == (after_failure if last is fails else after_cancel)
    assert ("undone" in statuses(run), app.recover()) == (sent(service) == UNDONE, [])


def test_a_run_that_succeeds_or_sent_nothing_is_followed_by_no_undo(make_app, service):
    app = make_app({"trip": trip(service).graph, "empty": pipeline(fails)}, policy=Policy(BOTH))
    ids = {app.start(TRIP, graph=name).id for name in ("trip", "empty")}
    assert ({run.id for run in app.runs()}, sent(service)) == (ids, BOOKED)


def test_the_run_keeps_its_own_policy(make_app, service):
    graph = trip(service, asks).graph
    run = make_app(graph, policy=Policy(BOTH)).start(TRIP)
    make_app(graph, policy=Policy()).cancel(run.id)
    assert sent(service) == UNDONE


@pytest.mark.parametrize("point", ["leg.stopping", "leg.stopped"])
def test_no_kill_loses_it(make_app, db, service, point):
    killed(lambda: App(trip(service, fails).graph, db, lease=1, policy=Policy(BOTH)).start(TRIP), point)
    app = make_app(trip(service, fails).graph)
    recovered(app)

    assert ([run.status for run in app.runs()], sent(service)) == (["succeeded", "failed"], UNDONE)


def test_an_undo_that_the_worker_lacks_goes_to_the_inbox(make_app, db, service):
    def lazily(state):
        booking(service, "flight")[0]("T1")

    graph = pipeline(lazily, fails)
    run = make_app(graph, policy=Policy(BOTH)).start(TRIP, wait=False)
    app = make_app(graph)
    killed(lambda: App(pipeline(lazily, fails), db, lease=1).recover(), "undo.requested")
    undo = recovered(app)

    assert (undo.error.code, stuck(undo), sent(service)) == ("undo_unavailable", ["flight"], ["flight"])
    assert app.undo_plan(run.id).obstacle.code == "undo_unavailable"


def test_a_request_that_takes_the_thread_over_goes_on_with_its_effects(make_app, service):
    app = make_app(trip(service, asks).graph, policy=Policy(BOTH))
    run = app.start(TRIP)
    app.fork(run.thread, app.history(run.thread)[0])

    assert app.start(TRIP, thread=run.thread, supersede=True).status == "waiting"
    assert (app.recover(), sent(service)) == ([], BOOKED)


def test_undoing_one_effect_of_a_live_run_shows_and_does_what_its_failure_brings(make_app, service):
    app = make_app(trip(service, asks).graph, policy=Policy(BOTH))
    flight = named(app.start(TRIP), "flight").id
    plan = app.undo_plan(flight)
    app.undo(flight, plan=plan.id)

    assert ([step.undo for step in plan.steps], sent(service)) == (["unhotel", "unflight"], UNDONE)


@pytest.mark.parametrize("was_queued", [False, True])
def test_in_a_restored_run_it_waits_for_an_operator(make_app, db, blank, tmp_path, service, was_queued):
    graph = trip(service, asks, lookup=finder(service, NeverApplied)).graph
    app = make_app(graph, policy=Policy(BOTH))
    run = app.start(TRIP)
    if was_queued:
        app.cancel(run.id, wait=False)
    restore(back_up(db, tmp_path / "backup"), restored := blank())
    with App(graph, restored) as app:
        app.recover() if was_queued else app.cancel(run.id)
        [approval] = app.approvals(status="pending")

        assert (approval.roles, "restored" in approval.why, sent(service)) == (("operator",), True, BOOKED)
        app.approve(approval.id, by=OPERATOR)
        assert sent(service) == [*BOOKED, "unhotel"]


@pytest.mark.parametrize(
    ("policy", "said"),
    [({"undo_on": ["faild"]}, "'failed' or 'cancelled'"), ({"undo_on": True}, "list"), ({"undo_no": []}, "'undo_on'")],
)
def test_a_slip_is_refused(policy, said):
    assert said in refused(InvalidInput, Policy, policy).message


def test_the_commands_show_it(tmp_path):
    modes = "{a: {undo_on: [failed]}, b: {undo_on: [failed, cancelled]}}"
    (tmp_path / "policy.yaml").write_text(f"mode: a\npolicies: {modes}")
    command = Project(tmp_path)

    assert 'undo_on: ["failed"]' in command("policy", "show", "policy.yaml").exits(0).out
    assert '+ undo_on[1]: "cancelled"' in command("policy", "diff", "policy.yaml", "--mode", "a", "--mode", "b").out
