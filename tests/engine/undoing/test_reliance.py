"""Nothing goes on as if an undone effect stood."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.func import entrypoint
from langgraph.types import Command

from counterfoil import Applied, Conflict, Forbidden, Policy, Principal, undo
from tests.engine.undoing.trips import BOOKED, TRIP, UNDONE, asks, booking, fails, named, refused, sent, trip
from tests.support.agents import ALICE, HELLO, OPERATOR, agent, call, pipeline, recovered

CAROL = Principal("carol")


def way_back(problem):
    return re.search(r"Fork from checkpoint (\S+),", problem.message)[1]


def before(app, run, node):
    return next(it for it in reversed(app.history(run.thread, by=OPERATOR)) if node in it.next)


def undoes(state):
    undo()


class TestRepeats:
    def test_from_outside_only_an_operator_undoes_what_another_run_was_given(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP, by=ALICE)
        app.start(TRIP, by=CAROL)
        plan = app.undo_plan(run.id, by=ALICE)

        assert ([step.needs_operator for step in plan.steps], plan.obstacle.code) == ([True, True], "forbidden")
        refused(Forbidden, app.undo, run.id, by=ALICE)
        assert app.undo(run.id, by=OPERATOR).status == "succeeded"
        assert sent(service) == UNDONE

    def test_the_run_that_was_given_it_has_nothing_to_undo(self, make_app, service):
        app = make_app(trip(service).graph)
        app.start(TRIP, by=ALICE)
        assert refused(Conflict, app.undo, app.start(TRIP, by=CAROL).id, by=CAROL).code == "nothing_to_undo"

    @pytest.mark.parametrize("how", ["undo()", "call", "undo_on", "cancel", "queued"])
    def test_any_other_way_waits_for_an_operators_approval(self, make_app, service, how):
        last = {"undo()": undoes, "call": ("call", lambda _: {"log": [it.unhotel("T1")]}), "undo_on": fails}
        it = trip(service, asks, last.get(how, ("last", lambda _: {})))
        app = make_app(it.graph, policy=Policy({"undo_on": "failed"}))
        run = app.start(TRIP, by=ALICE)
        if how == "queued":  # The repeat is given after the request.
            app.undo(run.id, by=ALICE, wait=False)
        app.cancel(app.start(TRIP, by=CAROL).id, by=CAROL)
        if how in last:
            app.answer(run.questions[0].id, "yes", by=ALICE)
        elif how == "cancel":
            app.cancel(run.id, undo=True, by=ALICE)
        app.recover()
        [approval] = app.approvals(by=ALICE, status="pending")

        assert ("given this effect as a repeat" in approval.why, sent(service)) == (True, BOOKED)
        refused(Forbidden, app.approve, approval.id, by=ALICE)
        app.approve(approval.id, by=OPERATOR)
        assert sent(service) == [*BOOKED, "unhotel"]

    def test_a_fork_that_was_given_it_is_no_other_run(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)
        app.undo(app.fork(run.thread, before(app, run, "flight")).id)
        assert sent(service) == UNDONE


class TestLiveRuns:
    def test_the_run_that_sent_it_fails_and_cannot_be_answered(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        run = app.start(TRIP)
        app.undo(named(run, "hotel").id)

        assert (app.run(run.id).status, app.run(run.id).error.code) == ("failed", "undone")
        refused(Conflict, app.answer, run.questions[0].id, "yes")

    def test_a_run_that_was_given_it_fails_and_sends_anew_from_before(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        run, other = app.start(TRIP, by=ALICE), app.start(TRIP, by=CAROL)
        hotel = named(run, "hotel").id
        assert set(app.undo_plan(hotel, by=OPERATOR).ends) == {run.id, other.id}
        app.undo(hotel, by=OPERATOR)
        failed = app.run(other.id, by=CAROL)

        assert (failed.error.code, way_back(failed.error)) == ("undone", before(app, other, "hotel").id)
        assert app.fork(other.thread, way_back(failed.error), by=CAROL).status == "waiting"
        assert sent(service) == [*BOOKED, "unhotel", "hotel"]

    def test_a_running_run_sends_nothing_more_once_another_run_has_undone_its_booking(self, make_app, service):
        (flight, unflight), (hotel, _) = booking(service, "flight"), booking(service, "hotel")

        @entrypoint()
        def books(trip):
            flight(trip)
            app.start(trip, graph="cancels")
            return hotel(trip)

        @entrypoint()
        def cancels(trip):
            return unflight(trip)

        app = make_app({"books": books, "cancels": cancels})
        assert app.start("T1", graph="books").error.code == "undone"
        assert sent(service) == ["flight", "unflight"]

    def test_a_node_that_is_running_is_stopped_at_once(self, make_app, service):
        async def dawdles(state):
            service.signal("began")
            await asyncio.Event().wait()

        app = make_app(trip(service, dawdles).graph, lease=3600)
        with ThreadPoolExecutor(1) as pool:
            started = pool.submit(app.start, TRIP)
            service.wait("began")
            app.undo(app.runs()[0].id)
            try:
                assert started.result(30).error.code == "undone"
            finally:
                app.close(wait=False)

    def test_an_undo_that_a_person_resolves_stops_them_too(self, make_app, service):
        def times_out():
            raise TimeoutError

        app = make_app(trip(service, asks, after_undo=times_out).graph)
        run, other = app.start(TRIP), app.start(TRIP)
        [unknown] = app.undo(named(run, "hotel").id, by=OPERATOR).effects

        assert app.run(other.id).status == "waiting"
        app.resolve(unknown.id, Applied({}), by=OPERATOR)
        assert app.run(other.id).error.code == "undone"

    def test_a_fork_that_inherited_it_fails(self, make_app, service):
        app = make_app(trip(service, asks).graph)
        run = app.start(TRIP)
        fork = app.fork(run.thread, before(app, run, "mail"))
        app.undo(named(run, "hotel").id)
        assert app.run(fork.id).error.code == "undone"

    def test_one_that_fails_so_has_its_own_effects_undone_if_its_policy_asks(self, make_app, service):
        car, _ = booking(service, "car")
        it = trip(service)
        other = pipeline(("both", lambda _: {"log": [it.hotel("T1"), car("T1")]}), asks)
        app = make_app({"trip": it.graph, "other": other}, policy=Policy({"undo_on": "failed"}))
        run = app.start(TRIP, graph="trip")
        app.start(TRIP, graph="other")
        app.undo(named(run, "hotel").id, by=OPERATOR)
        recovered(app)

        assert sent(service) == [*BOOKED, "car", "unhotel", "uncar"]


class TestRetryAndFork:
    def test_both_are_refused_with_the_checkpoint_from_which_it_is_sent_anew(self, make_app, service):
        app = make_app(trip(service, fails).graph)
        run = app.start(TRIP)
        app.undo(named(run, "hotel").id)
        history, back = app.history(run.thread), before(app, run, "hotel").id

        for error in (
            refused(Conflict, app.retry, run.id),
            refused(Conflict, app.fork, run.thread, before(app, run, "mail")),
            refused(Conflict, app.fork, run.thread, history[0], update={"log": ["x"]}),
            refused(Conflict, app.start, Command(update={"log": ["x"]}), thread=run.thread),
        ):
            assert (error.code, way_back(error)) == ("undone", back)
        assert app.history(run.thread) == history
        fork = app.fork(run.thread, back)
        assert sent(service) == [*BOOKED, "unhotel", "hotel"]
        assert len({request["key"] for request in service.requests("hotel")}) == 2
        assert app.retry(fork.id).error.code == "graph_error"

    def test_the_way_back_is_before_the_earliest_of_them(self, make_app, service):
        app = make_app(trip(service).graph)
        run = app.start(TRIP)
        app.undo(run.id)
        error = refused(Conflict, app.fork, run.thread, app.history(run.thread)[0])
        assert way_back(error) == before(app, run, "flight").id

    def test_an_agent_goes_back_to_its_tool_call(self, make_app, service):
        flight, _ = booking(service, "flight")
        app = make_app(agent([flight], call("flight", trip="T1")))
        run = app.start(HELLO)
        app.undo(run.id)
        error = refused(Conflict, app.fork, run.thread, app.history(run.thread)[0])

        assert app.fork(run.thread, way_back(error)).status == "succeeded"
        assert sent(service) == ["flight", "unflight", "flight"]

    def test_a_runs_own_undo_never_bars_its_retry(self, make_app, service):
        def flaky(state):
            undo()
            if service.first_time("fail"):
                raise ValueError

        app = make_app(trip(service, flaky).graph)
        assert app.retry(app.start(TRIP).id).status == "succeeded"
        assert sent(service) == UNDONE

    def test_a_fork_cannot_begin_between_an_effect_and_the_runs_own_undo(self, make_app, service):
        app = make_app(trip(service, undoes, ("last", lambda _: {})).graph)
        run = app.start(TRIP)

        assert refused(Conflict, app.fork, run.thread, before(app, run, "undoes")).code == "undone"
        assert app.fork(run.thread, before(app, run, "last")).status == "succeeded"

    def test_a_run_whose_undo_was_rejected_can_go_on(self, make_app, service):
        app = make_app(trip(service, asks, approve=True).graph)
        run = app.start(TRIP)
        app.reject(app.undo(run.id).approvals[0].id)
        assert (app.retry(run.id).status, sent(service)) == ("waiting", BOOKED)
