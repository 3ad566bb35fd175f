"""`app.undo`, its plan, `cancel(undo=True)` and `dismiss`, counted at the service."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.config import get_config

from counterfoil import (
    App,
    Applied,
    Conflict,
    Declined,
    Forbidden,
    InvalidInput,
    NeverApplied,
    NotFound,
    Policy,
    Principal,
    current,
)
from counterfoil.runtime.project.registry import Recipe
from counterfoil.runtime.sync_app import worker_of
from counterfoil.runtime.telemetry import reliability
from counterfoil.store.runs import runs, threads
from tests.engine.undoing.trips import BOOKED, TRIP, UNDONE, asks, booking, fails, named, refused, sent, stuck, trip
from tests.keeping.whole import findings
from tests.support.agents import ALICE, FINANCE, OPERATOR, STRANGER, pipeline, recovered, statuses
from tests.support.effects import finder
from tests.support.processes import Process, killed
from tests.support.service import eventually


def declines_once(service):
    def decline():
        if service.first_time("decline"):
            raise Declined("It is too late.", code="too_late")

    return decline


def times_out():
    raise TimeoutError


class TestUndo:
    def test_a_run_is_undone_newest_first_as_its_requester(self, make_app, service, db):
        app = make_app(trip(service).graph)
        run = app.start(TRIP, by=ALICE)
        undo = app.undo(run.id, by=OPERATOR, reason="The customer called")

        assert sent(service) == UNDONE
        assert service.received("unhotel") == [{"number": 2, "who": "alice"}]
        assert (undo.status, undo.thread, undo.requester, undo.output) == ("succeeded", run.thread, "alice", None)
        assert undo.undoes == (named(run, "hotel").id, named(run, "flight").id)
        assert statuses(app.run(run.id, by=ALICE)) == ["undone", "undone", "committed"]
        [asked] = (it.data for it in app.events(run.thread, by=ALICE) if it.kind == "undo.requested")
        assert (asked["by"], asked["reason"], asked["parent"]) == ("olga", "The customer called", run.id)
        assert findings(db) == {}

    def test_one_effect_is_undone_alone(self, make_app, service):
        app = make_app(trip(service).graph)
        app.undo(named(app.start(TRIP), "flight").id)
        assert sent(service) == [*BOOKED, "unflight"]

    def test_the_undo_has_the_context_config_and_request_of_its_run(self, make_app, service):
        seen = []

        def look():
            seen.append((current().context, get_config()["configurable"]["shop"], current().request_id))

        app = make_app(trip(service, before_undo=look).graph)
        run = app.start(TRIP, context={"a": 1}, config={"configurable": {"shop": "eu"}}, request_id="r1")
        app.undo(run.id)

        assert seen == [({"a": 1}, "eu", "r1")]
        assert app.start(TRIP, context={"a": 1}, config={"configurable": {"shop": "eu"}}, request_id="r1").id == run.id

    def test_the_thread_and_its_next_run_are_as_if_no_undo_had_run(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)
        history = app.history(run.thread)
        app.undo(run.id)

        assert app.history(run.thread) == history
        assert app.run(run.id).output == run.output
        assert app.start({"log": []}, thread=run.thread).output == {"log": ["T1", 1, 2, 3, 6, 7, 3]}
        assert sent(service) == [*UNDONE, "flight", "hotel"]

    def test_no_budget_stops_it(self, make_app, service):
        graph = trip(service).graph
        run = make_app(graph).start(TRIP)
        spent = Policy({"budget": {"effects": 0, "active_time": "0.001s"}})
        assert make_app(graph, policy=spent).undo(run.id).status == "succeeded"
        assert sent(service) == UNDONE

    def test_the_present_policy_rules_it(self, make_app, service):
        graph = trip(service).graph
        run = make_app(graph).start(TRIP)
        app = make_app(graph, policy=Policy({"effects": {"unhotel": {"deny": True}}}))
        assert (app.undo(run.id).error.code, sent(service)) == ("denied", BOOKED)

    def test_a_process_without_the_code_queues_it_for_one_that_has(self, make_app, service):
        app, bare = make_app({"trip": trip(service).graph}), make_app({})
        run = app.start(TRIP)

        assert refused(NotFound, bare.undo_plan, run.id).code == "no_graph"
        assert bare.undo(run.id).status == "queued"
        assert recovered(app).undoes == (named(run, "hotel").id, named(run, "flight").id)
        assert sent(service) == UNDONE

    def test_a_factory_makes_the_effects_again_and_a_deleted_thread_is_no_bar(self, make_app, service, db):
        app = make_app({"trip": Recipe(lambda: trip(service).graph)})
        run = app.start(TRIP)
        worker_of(app).db.write(lambda tx: threads.delete(tx, runs.get(tx, run.id).thread_id, OPERATOR))

        assert [step.undo for step in app.undo_plan(run.id).steps] == ["unhotel", "unflight"]
        assert (app.undo(run.id).status, sent(service), findings(db)) == ("succeeded", UNDONE, {})

    def test_it_is_no_run_of_the_graph_in_the_figures(self, make_app, service):
        app = make_app({"trip": trip(service, fails).graph})
        app.undo(app.start(TRIP).id)
        assert worker_of(app).db.read(lambda tx: reliability.of_graph(tx, "default", "trip")).observed.value == 0

    def test_what_has_no_undo_is_refused_with_the_cure(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)
        error = refused(Conflict, app.undo, named(run, "mail").id)
        assert (error.code, "undoes=" in error.message) == ("nothing_to_undo", True)

    def test_bad_input_changes_nothing(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)

        refused(InvalidInput, app.undo, run)
        refused(InvalidInput, app.undo, run.id, plan=app.undo_plan(run.id))
        refused(InvalidInput, app.undo, run.id, reason=5)
        refused(InvalidInput, app.cancel, run.id, undo="no")
        assert "no run or effect" in refused(NotFound, app.undo, "f" * 32).message
        assert sent(service) == BOOKED
        assert "itself an undo" in refused(InvalidInput, app.undo, app.undo(run.id).effects[0].id).message


class TestWhoMayAsk:
    @pytest.mark.parametrize(("by", "kind"), [(FINANCE, Forbidden), (STRANGER, NotFound)])
    def test_only_the_threads_starter_or_an_operator(self, make_app, service, by, kind):
        app = make_app(trip(service, asks).graph)
        run = app.start(TRIP, by=ALICE)

        for id in (run.id, run.effects[0].id):
            refused(kind, app.undo, id, by=by)
            refused(kind, app.undo_plan, id, by=by)
        refused(kind, app.cancel, run.id, undo=True, by=by)
        assert (app.run(run.id, by=ALICE).status, sent(service)) == ("waiting", BOOKED)

    def test_a_starter_cannot_act_as_an_operator_who_ran_on_their_thread(self, make_app, service):
        app = make_app({"trip": trip(service, asks).graph, "idle": pipeline(("idle", lambda _: {}))})
        app.start(TRIP, by=ALICE, graph="idle", thread="t")
        run = app.start(TRIP, by=OPERATOR, graph="trip", thread="t")

        assert app.undo_plan(run.id, by=ALICE).obstacle.code == "forbidden"
        refused(Forbidden, app.undo, run.id, by=ALICE)
        refused(Forbidden, app.cancel, run.id, undo=True, by=ALICE)
        assert sent(service) == BOOKED

    def test_an_operators_request_lends_the_undo_no_rights(self, make_app, service):
        app = make_app(trip(service, authorize=lambda principal: "operator" in principal.roles).graph)
        undo = app.undo(app.start(TRIP, by=ALICE).id, by=OPERATOR)
        assert (undo.error.code, sent(service)) == ("denied", BOOKED)


class TestAskingTwice:
    def test_a_double_click_gets_the_same_run_while_it_waits_and_once_it_is_done(self, make_app, service):
        app = make_app(trip(service, approve=True).graph)
        run = app.start(TRIP)
        undo = app.undo(run.id)

        assert app.undo(run.id).id == app.undo(named(run, "flight").id).id == undo.id
        app.approve(undo.approvals[0].id)
        assert app.undo(run.id).id == undo.id
        assert sent(service) == UNDONE

    def test_a_late_click_does_not_undo_what_was_booked_since(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)
        undo = app.undo(run.id)
        app.start(TRIP, thread=run.thread)

        assert app.undo(run.id).id == undo.id
        assert sent(service) == [*UNDONE, "flight", "hotel"]

    def test_two_operators_in_two_processes_undo_once(self, make_app, db, service):
        app = make_app(trip(service).graph)
        plan = app.undo_plan(app.start(TRIP).id)

        def click(ours, theirs):
            with App(trip(service).graph, db) as app:
                app.runs()
                service.signal(ours)
                service.wait(theirs)
                return app.undo(plan.run_id, plan=plan.id, by=Principal(ours, roles={"operator"})).id

        first, second = Process(lambda: click("a", "b")), Process(lambda: click("b", "a"))
        assert first.result() == second.result()
        assert sent(service) == UNDONE

    def test_a_plan_is_tried_once_even_if_it_fails(self, make_app, service):
        app = make_app(trip(service, before_undo=declines_once(service)).graph)
        run = app.start(TRIP)
        plan = app.undo_plan(run.id)
        failed = app.undo(run.id, plan=plan.id)

        assert (app.undo(run.id, plan=plan.id).id, sent(service)) == (failed.id, BOOKED)
        assert app.undo(run.id, plan=app.undo_plan(run.id).id).status == "succeeded"


class TestPlan:
    def test_it_says_what_would_be_done_and_changes_nothing(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        run = app.start(TRIP)
        events, plan = app.events(run.thread), app.undo_plan(run.id)

        assert [(it.effect, it.undo, it.arguments, it.needs_operator) for it in plan.steps] == [
            (named(run, "hotel"), "unhotel", {"trip": "T1"}, False),
            (named(run, "flight"), "unflight", {"trip": "T1"}, False),
        ]
        assert (plan.without_undo, plan.ends, plan.obstacle) == ([named(run, "mail")], (run.id,), None)
        assert (app.events(run.thread), sent(service)) == (events, BOOKED)

    def test_a_run_that_has_sent_more_since_is_not_undone(self, make_app, service):
        car, _ = booking(service, "car")
        app = make_app(trip(service, asks, ("car", lambda _: {"log": [car("T1")]})).graph)
        run = app.start(TRIP)
        plan = app.undo_plan(run.id)
        app.answer(run.questions[0].id, "yes")

        assert refused(Conflict, app.undo, run.id, plan=plan.id).code == "plan_changed"
        assert sent(service) == [*BOOKED, "car"]

    def test_a_repeat_that_was_given_since_changes_it(self, make_app, service):
        app = make_app(trip(service).graph)
        plan = app.undo_plan(app.start(TRIP).id, by=OPERATOR)
        app.start(TRIP)
        assert refused(Conflict, app.undo, plan.run_id, plan=plan.id, by=OPERATOR).code == "plan_changed"

    def test_a_later_live_run_of_the_thread_is_left_alone(self, make_app, service):
        app = make_app({"trip": trip(service).graph, "asks": pipeline(asks)})
        run = app.start(TRIP, graph="trip")
        later = app.start(TRIP, graph="asks", thread=run.thread)

        assert app.undo_plan(run.id).obstacle.code == refused(Conflict, app.undo, run.id).code == "thread_busy"
        assert (app.run(later.id).status, sent(service)) == ("waiting", BOOKED)


class TestWhileItWaits:
    def test_an_approval_carries_it_on_and_nothing_replaces_it_meanwhile(self, make_app, service, db):
        app = make_app(trip(service, fails, approve=True, role="finance").graph)
        run = app.start(TRIP)
        undo = app.undo(run.id)

        assert (undo.status, sent(service), findings(db)) == ("waiting", BOOKED, {})
        assert refused(Conflict, app.start, TRIP, thread=run.thread, supersede=True).code == "thread_busy"
        assert refused(Conflict, app.fork, run.thread, app.history(run.thread)[-2]).code == "thread_busy"
        assert refused(Conflict, app.retry, run.id).code == "thread_busy"
        assert app.approve(undo.approvals[0].id, by=FINANCE).status == "succeeded"
        assert sent(service) == UNDONE

    def test_an_unknown_outcome_holds_back_the_rest(self, make_app, service):
        app = make_app(trip(service, after_undo=times_out).graph)
        undo = app.undo(app.start(TRIP).id)

        assert (undo.status, statuses(undo), sent(service)) == ("waiting", ["unknown"], [*BOOKED, "unhotel"])
        assert app.resolve(undo.effects[0].id, Applied({}), by=OPERATOR).status == "succeeded"
        assert sent(service) == UNDONE

    @pytest.mark.parametrize(
        ("point", "nth"),
        [("undo.requested", 1), ("effect.started", 2), ("effect.sent", 1), ("effect.undone", 1), ("leg.stopping", 1)],
    )
    def test_another_process_finishes_it_after_a_kill(self, make_app, db, service, point, nth):
        def graph():
            return trip(service, lookup=finder(service)).graph

        app = make_app(graph())
        run_id = app.start(TRIP).id
        killed(lambda: App(graph(), db, lease=1).undo(run_id), point, nth)
        undo = recovered(app)
        if point == "effect.started":  # The flight's undo has no lookup.
            undo = app.resolve(named(undo, "unflight").id, NeverApplied(), by=OPERATOR)

        assert (undo.status, sent(service)) == ("succeeded", UNDONE)

    def test_erasing_its_thread_ends_it(self, make_app, service, db):
        app = make_app(trip(service, approve=True).graph)
        run = app.start(TRIP)
        undo = app.undo(run.id, reason="Jane Doe called")
        app.erase(thread=run.thread, by=OPERATOR)

        assert app.run(undo.id, by=OPERATOR).status == "cancelled"
        assert refused(Conflict, app.undo, run.id, by=OPERATOR).code == "undo_mismatch"
        assert findings(db) == {}


class TestCancel:
    def test_nothing_is_undone_unless_it_is_asked_for(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        app.cancel(app.start(TRIP).id)
        assert (app.recover(), sent(service)) == ([], BOOKED)

    def test_with_undo_it_returns_the_cancelled_run_with_what_still_stands(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        run = app.cancel(app.start(TRIP).id, undo=True)

        assert (run.status, statuses(run)) == ("cancelled", ["undone", "undone", "committed"])
        assert sent(service) == UNDONE

    def test_a_send_in_flight_is_undone_once_it_lands(self, make_app, service):
        def slowly():
            service.signal("sending")
            service.wait("cancelled")

        app = make_app(trip(service, after=slowly).graph)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(app.start, TRIP)
            service.wait("sending")
            app.cancel(app.runs()[0].id, undo=True, wait=False)
            service.signal("cancelled")
        eventually(lambda: app.recover() is not None and app.runs()[0].status == "succeeded")

        assert sent(service) == ["flight", "hotel", "unhotel", "unflight"]


class TestStuck:
    @pytest.fixture
    def app(self, make_app, service):
        return make_app(trip(service, before_undo=declines_once(service)).graph)

    def test_a_refusal_leaves_all_that_stands_in_the_inbox_until_it_is_undone(self, app, service, db):
        undo = app.undo(app.start(TRIP).id)

        assert (undo.error.code, stuck(undo), sent(service)) == ("too_late", ["flight", "hotel"], BOOKED)
        assert "Still standing: hotel, flight" in undo.error.message
        assert (refused(Conflict, app.retry, undo.id).code, findings(db)) == ("undo_run", {})
        assert app.undo(undo.id).status == "succeeded"
        assert (stuck(app.run(undo.id)), sent(service)) == ([], UNDONE)

    def test_an_operator_dismisses_it_once(self, app, service):
        run = app.start(TRIP)
        undo, hotel = app.undo(run.id), named(run, "hotel").id

        refused(Forbidden, app.dismiss, hotel)
        refused(NotFound, app.dismiss, hotel, by=STRANGER)
        app.dismiss(hotel, by=OPERATOR, reason="They will stay after all")
        assert refused(Conflict, app.dismiss, hotel, by=OPERATOR).code == "not_stuck"
        assert (stuck(app.run(undo.id)), named(app.run(run.id), "hotel").status) == (["flight"], "committed")
        assert app.events(run.thread)[-1].data.items() >= {"by": "olga", "reason": "They will stay after all"}.items()

    @pytest.mark.parametrize("end", [App.reject, lambda app, id: app.cancel(app.approvals()[0].run_id)])
    def test_one_that_is_rejected_or_cancelled_is_stuck_too(self, make_app, service, end):
        app = make_app(trip(service, approve=True).graph)
        undo = app.undo(app.start(TRIP).id)
        assert (stuck(end(app, undo.approvals[0].id)), sent(service)) == (["flight", "hotel"], BOOKED)
