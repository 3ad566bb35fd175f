"""An `undo()` in one branch never leaves another to pay for a booking that is gone."""

import asyncio

import pytest
from langchain.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from counterfoil import Declined, aundo, effect, undo, wait_for
from tests.support.agents import HELLO, Log, agent, call, pipeline, tool_node_agent
from tests.support.trips import Trips, live, sent

BEGIN = {"log": []}
CARDS = {"T1": "good", "T2": "bad"}


@pytest.fixture
def trips(service):
    return Trips(service)


def pay(trips, trip):
    try:
        trips.charge(trip, CARDS[trip])
    except Declined:
        undo()
        return "cancelled"
    return "paid"


def take(trips, trip):
    trips.book(trip)
    wait_for(trip)
    return pay(trips, trip)


def wake(app, run, order):
    for trip in order:
        app.signal(run.thread, trip)
    return app.run(run.id)


class TestTasks:
    @pytest.mark.parametrize("order", [["T1", "T2"], ["T2", "T1"]])
    @pytest.mark.parametrize("is_async", [False, True])
    def test_each_call_of_one_that_fans_out_is_a_branch(self, make_app, service, trips, order, is_async):
        @task
        def leg(trip):
            return take(trips, trip)

        def fan(_):
            return [it.result() for it in [leg(trip) for trip in CARDS]]

        async def gathered(_):
            return await asyncio.gather(*map(leg, CARDS))

        app = make_app(entrypoint()(gathered if is_async else fan))
        run = wake(app, app.start("go"), order)

        assert (run.output, live(service), service.count("charge")) == (["paid", "cancelled"], ["T1"], 1)

    def test_calls_in_a_row_are_not(self, make_app, service, trips):
        @task
        def step(trip):
            return take(trips, trip)

        app = make_app(entrypoint()(lambda _: [step(trip).result() for trip in CARDS]))
        wake(app, app.start("go"), CARDS)

        assert live(service) == []

    def test_a_branch_covers_what_it_sent_before_its_caller_was_retried(self, make_app, service, trips):
        @task
        def leg(trip):
            trips.book(trip)
            return service.first_time(trip) or pay(trips, trip)

        def fan(_):
            if True in [it.result() for it in [leg(trip) for trip in CARDS]]:
                raise ConnectionError

        run = make_app(pipeline(fan, retry_policy=RetryPolicy(initial_interval=0, jitter=False))).start(BEGIN)

        assert (run.status, live(service)) == ("succeeded", ["T1"])


class TestABranchWhoseEffectAnotherUndid:
    @pytest.mark.parametrize("inside", ["node", "subgraph"])
    def test_is_refused_its_next_send_until_it_has_undone_too(self, make_app, service, trips, inside):
        def branch(trip):
            def book(_):
                trips.book(trip)

            def finish(_):
                wait_for(trip)
                return {"log": [pay(trips, trip), trips.book(f"{trip} later") and "went on"]}

            return pipeline(book, finish) if inside == "subgraph" else lambda state: book(state) or finish(state)

        graph = StateGraph(Log)
        for trip in CARDS:
            graph.add_node(trip, branch(trip)).add_edge(START, trip)
        app = make_app(graph.compile())
        run = wake(app, app.start(BEGIN), ["T2", "T1"])

        assert (run.output["log"], service.count("charge")) == (["cancelled", "went on"] * 2, 0)
        assert "undo()" in next(it.error.message for it in run.effects if it.status == "abandoned")

    @pytest.mark.parametrize("undoer", ["sibling", "caller"])
    def test_so_is_a_coroutine(self, make_app, service, undoer):
        @effect(key="{trip}")
        async def book(trip: str) -> None:
            service.send("book")

        @effect(key="{trip}", undoes=book)
        async def unbook(trip: str) -> None:
            service.send("unbook")

        @effect(key="{trip}")
        async def charge(trip: str) -> None:
            service.send("charge")

        @entrypoint()
        async def order(_):
            booked, undone = asyncio.Event(), asyncio.Event()

            async def slow():
                await book("T1")
                booked.set()
                await undone.wait()
                await charge("T1")

            async def give_up():
                await booked.wait()
                await aundo()
                undone.set()

            paying = asyncio.create_task(slow())
            await (asyncio.create_task(give_up()) if undoer == "sibling" else give_up())
            await paying

        assert (make_app(order).start("go").status, sent(service)) == ("failed", ["book", "unbook"])

    def test_so_is_one_that_calls_sync_effects_in_threads(self, make_app, service, trips):
        @entrypoint()
        async def order(_):
            booked, undone = asyncio.Event(), asyncio.Event()

            async def slow():
                await asyncio.to_thread(trips.book, "T1")
                booked.set()
                await undone.wait()
                await asyncio.to_thread(trips.charge, "T1", "good")

            async def book_again():
                await booked.wait()
                await asyncio.to_thread(trips.book, "T2")
                await aundo()
                await asyncio.to_thread(trips.book, "T2")
                undone.set()

            await asyncio.gather(slow(), book_again())

        assert (make_app(order).start("go").status, live(service), service.count("charge")) == ("failed", ["T2"], 0)

    def test_a_thread_that_undid_its_own_goes_on(self, make_app, service, trips):
        def saga():
            trips.book("T1"), undo(), trips.book("T1"), trips.charge("T1", "good")

        @entrypoint()
        async def order(_):
            await asyncio.to_thread(saga)

        assert (make_app(order).start("go").status, live(service)) == ("succeeded", ["T1"])


@pytest.mark.parametrize("build", [agent, tool_node_agent])
class TestTwoCallsOfOneTool:
    def test_neither_undoes_earlier_calls_which_may_be_the_others(self, make_app, service, trips, build):
        @tool
        def check_out(trip: str) -> str:
            """Pay for a trip."""
            wait_for(trip)
            return pay(trips, trip)

        turns = ([call(name, trip=trip) for trip in CARDS] for name in ("book", "check_out"))
        app = make_app(build([trips.book, check_out], *turns))
        run = wake(app, app.start(HELLO), CARDS)

        assert (run.error and run.error.code, sorted(live(service))) == ("cannot_undo", ["T1", "T2"])
        assert "Call each undo itself" in run.error.message

    def test_each_undoes_its_own(self, make_app, service, trips, build):
        @tool
        def travel(trip: str) -> str:
            """Book a trip, and pay for it."""
            return take(trips, trip)

        app = make_app(build([travel], [call("travel", trip=trip) for trip in CARDS]))

        assert (wake(app, app.start(HELLO), CARDS).status, live(service)) == ("succeeded", ["T1"])
