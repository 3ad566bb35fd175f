"""What `undo()` covers, and what it does when an undo is refused or its step runs again."""

import asyncio
from typing import TypedDict

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolRuntime, tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt

from counterfoil import App, Applied, CounterfoilError, Declined, InvalidInput, Policy, aundo, effect, undo
from tests.support.agents import HELLO, OPERATOR, Log, agent, call, pipeline, recovered, statuses, tool_node_agent
from tests.support.effects import finder, make_mail
from tests.support.processes import Process, killed
from tests.support.trips import Trips, live, sent

BEGIN = {"log": []}
RETRY = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=ConnectionError)


def cancelled(service):
    return [it["booking"] for it in service.received("unbook")]


def stuck(app):
    return [wait.id for run in app.runs(by=OPERATOR) for wait in run.waits if wait.kind == "stuck_undo"]


def flaky(service):
    if service.first_time("flaky"):
        raise ConnectionError("The hotel's site is down.")


class TestWhatItCovers:
    def test_it_goes_newest_first_and_returns_what_has_no_undo(self, make_app, service):
        trips, mail = Trips(service), make_mail(service)

        @entrypoint()
        def order(_):
            trips.book("T1"), mail("ann"), trips.book("T2"), trips.book("T3"), trips.unbook("T2")
            return [[(it.name, it.result) for it in undo()] for _ in range(2)]

        run = make_app(order).start("go")

        assert (run.output, cancelled(service)) == ([[("mail", {"number": 2})]] * 2, [3, 4, 1])

    def test_named_effects_narrow_it(self, make_app, service):
        trips, mail = Trips(service), make_mail(service)

        @entrypoint()
        def order(_):
            trips.book("T1"), mail("ann")
            return len(undo(mail)), live(service), undo(trips.book), live(service)

        assert make_app(order).start("go").output == (1, ["T1"], [], [])

    def test_it_skips_what_another_run_sent_even_on_its_own_thread(self, make_app, service):
        trips = Trips(service)

        @entrypoint()
        def order(names):
            [trips.book(name) for name in names]
            return len(names) > 1 and undo()

        app = make_app(order)
        app.start(["T1"], thread="a"), app.start(["T1", "T2"], thread="a")

        assert live(service) == ["T1"]

    def test_its_list_is_fixed_by_its_first_call(self, make_app, service):
        trips = Trips(service)

        def order(state):
            undo(), trips.book("T1"), undo(), trips.book("T1"), trips.book("T2")
            interrupt("Go on?")

        app = make_app(pipeline(order))
        run = app.answer(app.start(BEGIN).questions[0].id, "yes")

        assert (run.status, live(service), service.count()) == ("succeeded", ["T1", "T2"], 4)

    @pytest.mark.parametrize("inside", ["node", "subgraph", "task"])
    def test_under_a_send_it_covers_that_branch(self, make_app, service, inside):
        trips = Trips(service)

        class Trip(TypedDict):
            trip: str

        def book(state):
            trips.book(state["trip"])
            service.signal(state["trip"])

        def cancel(state):
            if state["trip"] == "T2":
                service.wait("T1")
                task(lambda: undo())().result() if inside == "task" else undo()

        both = pipeline(book, cancel, state=Trip)
        graph = StateGraph(Log).add_node("first", lambda _: {"log": [trips.book("T0")]}).add_edge(START, "first")
        graph.add_node(
            "trip", lambda state: both.invoke(state) and None if inside == "subgraph" else book(state) or cancel(state)
        )
        graph.add_conditional_edges("first", lambda _: [Send("trip", {"trip": it}) for it in ("T1", "T2")])

        assert (make_app(graph.compile()).start(BEGIN).status, live(service)) == ("succeeded", ["T0", "T1"])

    @pytest.mark.parametrize("build", [agent, tool_node_agent])
    def test_in_a_tool_it_covers_earlier_calls_but_not_those_beside_it(self, make_app, service, build):
        trips = Trips(service, book={"then": lambda: service.count() == 3 and service.signal("all booked")})

        @tool
        def give_up() -> str:
            """Cancel everything."""
            trips.book("own")
            service.wait("all booked")
            return f"Left: {undo()}"

        turns = call("book", trip="earlier"), [call("book", trip="beside"), call("give_up")]
        run = make_app(build([trips.book, give_up], *turns)).start(HELLO)

        assert (run.status, live(service)) == ("succeeded", ["beside"])

    @pytest.mark.parametrize("update", [None, {"log": ["edited"]}])
    def test_a_fork_undoes_what_it_inherits_or_is_given_again(self, make_app, service, update):
        trips = Trips(service)

        def first(state):
            trips.book("before")

        def second(state):
            trips.book("again")
            if service.first_time("second"):
                trips.book("left behind")
            else:
                undo()

        app = make_app(pipeline(first, second))
        app.start(BEGIN, thread="a")
        app.fork("a", next(it for it in app.history("a") if it.next == ("second",)), update=update)

        assert live(service) == ["left behind"]

    def test_a_new_process_finds_the_undo_of_an_effect_that_it_has_not_called(self, db, service):
        def graph():
            trips = Trips(service)
            return pipeline(
                ("book", lambda _: {"log": [trips.book("T1")]}), ("end", lambda _: (interrupt("?") and undo()) or None)
            )

        question = Process(lambda: App(graph(), db).start(BEGIN).questions[0].id).result()
        status = Process(lambda: App(graph(), db).answer(question, "yes").status).result()

        assert (status, sent(service)) == ("succeeded", ["book", "unbook"])


class TestWhenAnUndoDoesNotGoThrough:
    def order(self, trips):
        @entrypoint()
        def order(names):
            if isinstance(names, str):
                return trips.unbook(names)
            [trips.book(name) for name in names]
            return undo()

        return order

    def test_a_declined_one_stops_the_rest_and_stays_in_the_inbox_until_it_is_undone(self, make_app, service):
        def refuse_the_second():
            if service.count("unbook") == 2:
                raise Declined("Too late.", code="too_late")

        app = make_app(self.order(Trips(service, unbook={"then": refuse_the_second})))
        run = app.start(["T1", "T2", "T3"], thread="a")

        assert (run.status, run.error.code, cancelled(service)) == ("failed", "too_late", [3, 2])
        assert "Too late. Still standing: book, book." in run.error.message
        assert statuses(run)[:3] == ["committed", "committed", "undone"]
        assert stuck(app) == [run.effects[1].id]
        assert [it.data["effect"] for it in app.events("a") if it.kind == "undo.stuck"] == [run.effects[1].id]
        assert (app.start("T2").status, stuck(app)) == ("succeeded", [])
        assert len({it["key"] for it in service.requests("unbook")}) == 3

    def test_a_direct_call_that_the_service_declines_goes_there_too(self, make_app, service):
        def refuse():
            raise Declined("Too late.")

        app = make_app(self.order(trips := Trips(service, unbook={"then": refuse})))
        [booking] = make_app(entrypoint()(lambda trip: trips.book(trip))).start("T1").effects

        assert [wait.id for wait in app.start("T1").waits] == [booking.id]

    def test_a_rejected_one_goes_to_the_inbox(self, make_app, service):
        app = make_app(self.order(Trips(service, unbook={"approve": True})))
        run = app.reject(app.start(["T1"]).approvals[0].id)

        assert (run.error.code, stuck(app), live(service)) == ("rejected", [run.effects[0].id], ["T1"])

    def test_an_unknown_one_parks_the_run_before_the_rest(self, make_app, service):
        app = make_app(self.order(Trips(service, unbook={"then": lambda: flaky(service)})))
        run = app.start(["T1", "T2"])
        assert (run.status, statuses(run)) == ("waiting", ["committed", "committed", "unknown"])

        run = app.resolve(run.effects[2].id, Applied({}), by=OPERATOR)

        assert (run.status, statuses(run)[:2], cancelled(service)) == ("succeeded", ["undone"] * 2, [2, 1])

    def test_one_that_needs_its_caller_is_not_started(self, make_app, service):
        book = make_mail(service, key="{to}")

        @effect(key="{to}", undoes=book)
        def recall(to: str, runtime: ToolRuntime) -> None: ...

        app = make_app(entrypoint()(lambda _: (book("ann"), undo())))
        run = app.start("go")

        assert (run.error.code, statuses(run), stuck(app)) == ("undo_unavailable", ["committed"], [run.effects[0].id])


class TestBudgets:
    def order(self, trips):
        @entrypoint()
        def order(_):
            try:
                trips.book("T1"), trips.book("T2")
            except Exception:
                undo()
                raise

        return order

    def test_a_spent_budget_does_not_stop_it_and_gets_nothing_back(self, make_app, service):
        trips = Trips(service, book={"amount": 60}, unbook={"amount": 500})
        app = make_app(self.order(trips), policy=Policy({"budget": {"effects": 1, "tenant_per_day": {"amount": 100}}}))

        first, second = app.start("go"), app.start("go")

        assert (first.error.code, second.error.code) == ("budget_effects", "budget_tenant_amount")
        assert sent(service) == ["book", "unbook"]

    def test_a_budget_that_asks_is_a_pause_so_nothing_is_undone(self, make_app, service):
        app = make_app(self.order(Trips(service)), policy=Policy({"budget": {"effects": 1, "when_spent": "ask"}}))

        run = app.approve(app.start("go").approvals[0].id, by=OPERATOR)

        assert (run.status, sent(service)) == ("succeeded", ["book", "book"])

    def test_it_does_stop_a_direct_call(self, make_app, service):
        trips = Trips(service)
        order = entrypoint()(lambda _: (trips.book("T1"), trips.unbook("T1")))

        assert make_app(order, policy=Policy({"budget": {"effects": 1}})).start("go").error.code == "budget_effects"


@pytest.mark.parametrize("cancel", ["undo()", "direct call"])
@pytest.mark.parametrize("pause", ["approval", "approval in a task", "question"])
def test_code_that_catches_a_pause_undoes_nothing(make_app, service, pause, cancel):
    trips = Trips(service, charge={"approve": pause != "question"})

    def pay():
        return (pause != "question" or interrupt("Go on?")) and trips.charge("T1", "good")

    @entrypoint()
    def order(_):
        trips.book("T1")
        try:
            task(pay)().result() if pause == "approval in a task" else pay()
        except Exception:
            undo() if cancel == "undo()" else trips.unbook("T1")
            raise

    app = make_app(order)
    run = app.start("go")
    run = app.approve(run.approvals[0].id) if run.approvals else app.answer(run.questions[0].id, "yes")

    assert (run.status, sent(service)) == ("succeeded", ["book", "charge"])


@pytest.mark.usefixtures("short_hold")
class TestAStepThatUndoesAndIsTriedAgain:
    def risky(self, trips, cancel=undo, then="charge"):
        try:
            flaky(trips.service)
        except ConnectionError:
            cancel()
            raise
        if then == "charge":
            trips.charge("T1", "good")

    @pytest.mark.parametrize("then", ["charge", "return"])
    @pytest.mark.parametrize("how", ["policy", "retry", "middleware", "direct call"])
    def test_it_sends_anew_what_it_undid(self, make_app, service, how, then):
        trips = Trips(service)

        def order(state: str = "") -> None:
            """Book and pay."""
            trips.book("T1")
            self.risky(trips, (lambda: trips.unbook("T1")) if how == "direct call" else undo, then)

        if how == "middleware":
            run = make_app(agent([order], call("order"), middleware=[ToolRetryMiddleware(initial_delay=0)])).start(
                HELLO
            )
        else:
            app = make_app(pipeline(("order", lambda _: order()), retry_policy=None if how == "retry" else RETRY))
            run = app.retry(app.start(BEGIN).id) if how == "retry" else app.start(BEGIN)

        assert (run.status, sent(service)) == (
            "succeeded",
            ["book", "unbook", "book", *["charge"] * (then == "charge")],
        )

    @pytest.mark.parametrize(("how", "then"), [("undo()", "charge"), ("undo()", "return"), ("direct call", "charge")])
    def test_the_run_fails_if_an_earlier_step_sent_it(self, make_app, service, how, then):
        trips = Trips(service)
        cancel = undo if how == "undo()" else lambda: trips.unbook("T1")
        steps = ("book", lambda _: {"log": [trips.book("T1")]}), ("pay", lambda _: self.risky(trips, cancel, then))
        app = make_app(pipeline(*steps))

        run = app.retry(app.start(BEGIN).id)

        assert (run.status, run.error.code, sent(service)) == ("failed", "undone", ["book", "unbook"])

    @pytest.mark.parametrize("fails", ["before its undo", "after its undo"])
    def test_tasks_that_a_retry_runs_anew_get_the_old_booking_only_before_its_undo(self, make_app, service, fails):
        trips = Trips(service)
        book = task(lambda: trips.book("T1")["number"])

        def order(state):
            first = book().result()
            fails == "before its undo" and flaky(service)
            interrupt("Go on?"), trips.unbook("T1"), flaky(service)
            return {"log": [first, book().result()]}

        app = make_app(pipeline(order, retry_policy=RETRY))
        run = app.start(BEGIN)
        while run.questions:
            run = app.answer(run.questions[0].id, "yes")

        assert (run.output, live(service)) == ({"log": [1, 3]}, ["T1"])

    def test_it_waits_for_an_undo_that_a_kill_left_open_and_then_sends_anew(self, db, make_app, service):
        def graph():
            trips = Trips(service, unbook={"lookup": finder(service)})
            return entrypoint()(lambda _: (trips.book("T1"), self.risky(trips)))

        killed(lambda: App(graph(), db, lease=1).start("go"), "effect.sent", 2)
        run = recovered(make_app(graph()))

        assert (run.status, sent(service)) == ("succeeded", ["book", "unbook", "book", "charge"])

    @pytest.mark.parametrize("how", ["undo()", "direct call"])
    def test_a_subgraph_that_runs_anew_undoes_its_new_booking_unasked(self, make_app, service, how):
        trips = Trips(service)

        def order(state):
            trips.book("T1"), undo() if how == "undo()" else trips.unbook("T1"), flaky(service)

        inner = pipeline(order)
        run = make_app(pipeline(("outer", lambda state: inner.invoke(state)), retry_policy=RETRY)).start(BEGIN)

        assert (run.status, sent(service)) == ("succeeded", ["book", "unbook"] * 2)

    def test_a_loop_over_what_is_still_booked_need_not_come_back_to_its_undos(self, make_app, service):
        trips = Trips(service)

        def cancel(state):
            [trips.unbook(trip) for trip in live(service)]
            flaky(service)

        app = make_app(pipeline(("book", lambda _: {"log": [trips.book("T1")]}), cancel))

        assert (app.retry(app.start(BEGIN).id).status, live(service)) == ("succeeded", [])

    def test_it_goes_on_if_it_comes_back_to_its_undo(self, make_app, service):
        trips = Trips(service)
        app = make_app(entrypoint()(lambda _: (trips.book("T1"), undo(), flaky(service))[0]))

        run = app.retry(app.start("go").id)

        assert (run.output, sent(service)) == ({"number": 1}, ["book", "unbook"])

    def test_a_list_that_was_empty_does_not_hide_what_is_sent_later(self, make_app, service):
        trips = Trips(service)

        def order(state):
            try:
                flaky(service), trips.book("T1"), trips.charge("T1", "bad")
            except Exception:
                undo()
                raise

        run = make_app(pipeline(order, retry_policy=RETRY)).start(BEGIN)

        assert (run.error.code, sent(service)) == ("declined", ["book", "unbook"])


def test_a_replay_waits_for_an_undo_that_runs_beside_a_new_send(make_app, service):
    trips = Trips(service)

    @entrypoint()
    async def order(_):
        await asyncio.to_thread(trips.book, "T1")
        if service.first_time("attempt"):
            await aundo()
            interrupt("Go on?")

        async def cancel_later():
            await asyncio.sleep(0.3)
            await aundo()

        await asyncio.gather(asyncio.to_thread(trips.book, "T2"), cancel_later())

    app = make_app(order)
    run = app.answer(app.start("go").questions[0].id, "yes")

    assert (run.status, sent(service), live(service)) == ("succeeded", ["book", "unbook", "book"], ["T2"])


def test_it_is_refused_where_it_cannot_work(make_app, service):
    trips, codes = Trips(service), []

    def refused(*effects):
        with pytest.raises(CounterfoilError) as raised:
            undo(*effects)
        codes.append(raised.value.code)

    @entrypoint()
    def order(_):
        refused("book"), refused(trips.unbook)
        effect(key=None, name="nested")(lambda: refused())()
        pipeline(("inner", lambda _: refused())).invoke(BEGIN, {"configurable": {"thread_id": "its own"}})

    refused()
    make_app(order).start("go")

    assert codes == ["outside_run", InvalidInput.code, InvalidInput.code, "nested_effect", "cannot_undo"]
