"""What a `RetryPolicy` does with the tasks and subgraphs of a node, once one of them has called an undo."""

import asyncio
import contextvars
from contextlib import suppress

import pytest
from langgraph.func import task
from langgraph.types import RetryPolicy, interrupt

from counterfoil import Declined, undo
from tests.support.agents import pipeline
from tests.support.trips import Trips, live, sent

pytestmark = pytest.mark.usefixtures("short_hold")
BEGIN = {"log": []}
RETRY = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=ConnectionError)


def flaky(service):
    if service.first_time("flaky"):
        raise ConnectionError("The hotel's site is down.")


def retried(work):
    """Return a graph whose one node has the policy. That of an entrypoint would also retry each task by itself."""
    return pipeline(("order", lambda _: {"log": [work()]}), retry_policy=RETRY)


def inside(kind, work):
    """Return a function that does the work in a task, in a subgraph, or in a task of a subgraph."""
    if kind == "task":
        return lambda: task(work)().result()
    step = work if kind == "subgraph" else inside("task", work)
    graph = pipeline(("step", lambda _: {"log": [step()]}))
    return lambda: graph.invoke(BEGIN)["log"][0]


@pytest.mark.parametrize("fails", ["inside", "later", "after a pause"])
@pytest.mark.parametrize("kind", ["task", "subgraph", "both"])
@pytest.mark.parametrize("how", ["undo()", "direct call"])
def test_a_trip_that_was_booked_again_is_kept(make_app, service, how, kind, fails):
    trips = Trips(service)

    def visit():
        for card in ("bad", "good"):
            booking = trips.book("T1")
            try:
                trips.charge("T1", card)
            except Declined:
                undo() if how == "undo()" else trips.unbook("T1")
        fails == "inside" and flaky(service)
        return booking

    visiting = inside(kind, visit)

    def order():
        booking = visiting()
        fails == "after a pause" and interrupt("Go on?")
        flaky(service)
        return booking

    app = make_app(retried(order))
    run = app.start(BEGIN)
    while run.questions:
        run = app.answer(run.questions[0].id, "yes")

    assert (run.status, sent(service)) == ("succeeded", ["book", "unbook", "book", "charge"])
    assert run.output == {"log": [{"number": 3}]}


@pytest.mark.parametrize("how", ["undo()", "direct call"])
def test_an_undo_that_found_nothing_does_not_take_what_its_caller_sent_later(make_app, service, how):
    trips = Trips(service)

    @task
    def clear():
        with suppress(Declined):
            undo() if how == "undo()" else trips.unbook("T1")

    run = make_app(retried(lambda: [clear().result(), trips.book("T1"), flaky(service)])).start(BEGIN)

    assert (run.status, sent(service)) == ("succeeded", ["book"])


@pytest.mark.parametrize("kind", ["task", "subgraph"])
@pytest.mark.parametrize("booked_by", ["itself", "another"])
def test_one_that_undid_its_trip_for_the_error_books_it_anew(make_app, service, kind, booked_by):
    trips = Trips(service)

    def pay():
        booked_by == "itself" and trips.book("T1")
        try:
            flaky(service)
        except ConnectionError:
            trips.unbook("T1")
            raise

    first, second = inside(kind, lambda: trips.book("T0" if booked_by == "itself" else "T1")), inside(kind, pay)
    run = make_app(retried(lambda: [first(), second()])).start(BEGIN)

    assert (run.status, sent(service)[-3:], live(service)[-1]) == ("succeeded", ["book", "unbook", "book"], "T1")


@pytest.mark.parametrize("kind", ["task", "subgraph", "both"])
@pytest.mark.parametrize("how", ["undo()", "direct call"])
def test_one_whose_last_booking_its_caller_undid_is_not_given_that_for_its_first(make_app, service, how, kind):
    trips, given = Trips(service), []
    rebook = inside(kind, lambda: given.append([trips.book("T1"), trips.unbook("T1"), trips.book("T1")]))

    def order():
        rebook()
        try:
            flaky(service)
        except ConnectionError:
            undo() if how == "undo()" else trips.unbook("T1")
            raise
        trips.charge("T1", "good")

    run = make_app(retried(order)).start(BEGIN)

    assert given == [[{"number": 1}, {"number": 2}, {"number": 3}]]
    assert (sent(service), run.error.code) == (["book", "unbook"] * 2, "undone")


class TestAnUndoThatARetryMakesAnew:
    @pytest.mark.parametrize("undone_in", ["node", "task", "subgraph"])
    @pytest.mark.parametrize("booked_in", ["node", "task", "subgraph"])
    def test_is_not_doubted_after_a_booking_of_the_same_attempt(self, make_app, service, booked_in, undone_in):
        trips = Trips(service)
        book, unbook = (
            work if kind == "node" else inside(kind, work)
            for kind, work in ((booked_in, lambda: trips.book("T1")), (undone_in, lambda: trips.unbook("T1")))
        )
        visit = inside("subgraph", lambda: [book(), unbook(), flaky(service)])

        run = make_app(retried(visit)).start(BEGIN)

        assert (run.status, sent(service)) == ("succeeded", ["book", "unbook"] * 2)

    @pytest.mark.parametrize("kind", ["task", "subgraph"])
    def test_nor_where_each_is_a_call_of_the_retried_node(self, make_app, service, kind):
        trips = Trips(service)
        book, unbook = inside(kind, lambda: trips.book("T1")), inside(kind, lambda: trips.unbook("T1"))

        run = make_app(retried(lambda: [book(), unbook(), flaky(service)])).start(BEGIN)

        assert (run.status, sent(service)) == ("succeeded", ["book", "unbook"] * 2)

    def test_is_doubted_if_its_original_is_another_runs(self, make_app, service):
        trips = Trips(service)
        other = make_app(pipeline(("book", lambda _: {"log": [trips.book("T1")]})))

        def meanwhile():
            if service.first_time("booked again"):
                contextvars.Context().run(other.start, BEGIN)

        unbook = inside("subgraph", lambda: trips.unbook("T1"))
        other.start(BEGIN)
        run = make_app(retried(lambda: [unbook(), meanwhile(), flaky(service)])).start(BEGIN)

        assert ([it.doubtful for it in run.approvals], live(service)) == ([True], ["T1"])


class TestATaskThatUndoesForItsCallersError:
    def order(self, trips, booked_by, before=lambda: None):
        def book():
            return trips.book("T1")

        def order():
            before()
            book() if booked_by == "caller" else inside("task", book)()
            try:
                flaky(trips.service)
            except ConnectionError:
                inside("task", lambda: trips.unbook("T1"))()
                raise
            trips.charge("T1", "good")

        return order

    def test_the_booking_is_made_anew_beside_an_older_one(self, make_app, service):
        trips = Trips(service)

        run = make_app(retried(self.order(trips, "task", lambda: trips.book("T0")))).start(BEGIN)

        assert (run.status, live(service)) == ("succeeded", ["T0", "T1"])

    @pytest.mark.parametrize(("how", "booked_by"), [("policy", "caller"), ("retry", "caller"), ("retry", "task")])
    def test_nothing_is_charged_for_a_booking_that_is_not_made_anew(self, make_app, service, how, booked_by):
        order = self.order(Trips(service), booked_by)
        app = make_app(retried(order) if how == "policy" else pipeline(("order", lambda _: order())))

        run = app.start(BEGIN) if how == "policy" else app.retry(app.start(BEGIN).id)

        assert (sent(service), run.status, run.error.code) == (["book", "unbook"], "failed", "undone")

    def test_nor_where_another_trip_keeps_the_tasks_from_running_anew(self, make_app, service):
        trips = Trips(service)
        rebook = inside("task", lambda: [trips.book("T0"), trips.unbook("T0"), trips.book("T0")])

        run = make_app(retried(self.order(trips, "task", rebook))).start(BEGIN)

        assert (service.count("charge"), live(service), run.error.code) == (0, ["T0"], "undone")


@pytest.mark.parametrize("kind", ["task", "subgraph"])
def test_a_caller_that_comes_back_to_the_call_that_undid_goes_on(make_app, service, kind):
    trips = Trips(service)
    cancel = inside(kind, lambda: trips.unbook("T1"))

    def order():
        trips.book("T1"), cancel(), interrupt("Go on?"), flaky(service), trips.book("T2")

    app = make_app(retried(order))
    run = app.start(BEGIN)
    while run.questions:
        run = app.answer(run.questions[0].id, "yes")

    assert (run.status, sent(service)) == ("succeeded", ["book", "unbook", "book"])


class TestABookingOfAnEarlierStep:
    def run(self, make_app, trips, pay, retry="policy"):
        steps = ("book", lambda _: {"log": [trips.book("T1")]}), ("pay", pay)
        app = make_app(pipeline(*steps, retry_policy=RETRY if retry == "policy" else None))
        run = app.start(BEGIN)
        return run if retry == "policy" else app.retry(run.id)

    def guarded(self, service, cancel):
        try:
            flaky(service)
        except ConnectionError:
            cancel()
            raise

    @pytest.mark.parametrize("retry", ["policy", "retry"])
    @pytest.mark.parametrize("kind", ["task", "subgraph", "both"])
    @pytest.mark.parametrize("how", ["undo()", "direct call"])
    @pytest.mark.parametrize("handler", ["in the node", "below it"])
    def test_nothing_is_charged_once_it_was_undone_for_an_error(self, make_app, service, handler, how, kind, retry):
        trips = Trips(service)

        def cancel():
            undo() if how == "undo()" else trips.unbook("T1")

        def pay(_):
            inside("task", lambda: "a quote")()
            if handler == "in the node":
                self.guarded(service, inside(kind, cancel))
            else:
                inside(kind, lambda: self.guarded(service, cancel))()
            trips.charge("T1", "good")

        run = self.run(make_app, trips, pay, retry)

        assert sent(service) == ["book", "unbook"]
        assert (run.status, run.error.code) == ("failed", "undone")

    @pytest.mark.parametrize("kind", ["task", "subgraph"])
    def test_nor_by_an_async_node(self, make_app, service, kind):
        trips = Trips(service)

        async def cancel(_):
            await asyncio.to_thread(trips.unbook, "T1")

        cancelling = task(cancel) if kind == "task" else pipeline(cancel).ainvoke

        async def pay(_):
            try:
                flaky(service)
            except ConnectionError:
                await cancelling(BEGIN)
                raise
            await asyncio.to_thread(trips.charge, "T1", "good")

        run = self.run(make_app, trips, pay)

        assert sent(service) == ["book", "unbook"]
        assert (run.status, run.error.code) == ("failed", "undone")

    @pytest.mark.parametrize("retry", ["policy", "retry"])
    def test_a_node_that_asks_what_is_left_to_cancel_goes_on(self, make_app, service, retry):
        trips = Trips(service)

        def move(_):
            live(service) and inside("task", lambda: trips.unbook("T1"))()
            flaky(service), trips.book("T2")

        assert (self.run(make_app, trips, move, retry).status, live(service)) == ("succeeded", ["T2"])

    @pytest.mark.parametrize("retry", ["policy", "retry"])
    @pytest.mark.parametrize("kind", ["task", "subgraph"])
    def test_so_does_one_that_comes_back_to_the_call_that_undid(self, make_app, service, kind, retry):
        trips = Trips(service)

        def move(_):
            inside(kind, lambda: len(undo()))(), flaky(service), trips.book("T2")

        assert (self.run(make_app, trips, move, retry).status, live(service)) == ("succeeded", ["T2"])
