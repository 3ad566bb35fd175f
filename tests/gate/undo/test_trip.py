"""Book, have the card declined, cancel, and try again: one live booking and one charge, however it is written."""

import pytest
from langchain.agents import create_agent
from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import App, Declined, aundo, undo
from tests.support.agents import HELLO, agent, call, model, pipeline, recovered, statuses, tool_node_agent
from tests.support.effects import finder
from tests.support.processes import killed
from tests.support.trips import Trips, live, sent

BOOK, UNBOOK = call("book", trip="T1"), call("unbook", trip="T1")
BAD, GOOD = (call("charge", trip="T1", card=card) for card in ("bad", "good"))
TWICE = ["book", "unbook", "book", "unbook", "book", "charge"]
both_ways = pytest.mark.parametrize("way", ["directly", "by undo()"])


def try_card(trips, card, way):
    trips.book("T1")
    try:
        return trips.charge("T1", card)
    except Declined:
        trips.unbook("T1") if way == "directly" else undo()


@both_ways
@pytest.mark.parametrize("threads", ["aaa", "abc"])
def test_each_card_in_a_run_of_its_own(make_app, service, way, threads):
    trips = Trips(service)
    app = make_app(entrypoint()(lambda card: try_card(trips, card, way)))

    first, _, last = (app.start(card, thread=it) for card, it in zip(["bad", "bad", "good"], threads, strict=True))

    assert (sent(service), live(service), service.count()) == (TWICE, ["T1"], len(TWICE))
    booking, _, cancellation = first.effects
    assert (statuses(first), statuses(last)) == (["undone", "failed", "committed"], ["committed"] * 2)
    assert (booking.undone_by, cancellation.undoes, booking.result) == (cancellation.id, booking.id, {"number": 1})


@both_ways
def test_three_cards_in_one_node_that_is_replayed_after_each(make_app, service, way):
    trips = Trips(service)

    def order(state):
        for card in ("bad", "bad", "good"):
            try_card(trips, card, way)
            interrupt("Go on?")

    app = make_app(pipeline(order))
    run = app.start({"log": []})
    for _ in range(3):
        run = app.answer(run.questions[0].id, "yes")

    assert (run.status, sent(service), live(service), service.count()) == ("succeeded", TWICE, ["T1"], len(TWICE))


@pytest.mark.parametrize("build", [agent, tool_node_agent])
def test_a_model_books_and_cancels_twice_in_one_run(make_app, service, build):
    run = make_app(build(Trips(service).tools, *[BOOK, BAD, UNBOOK] * 2, BOOK, GOOD)).start(HELLO)

    assert (run.status, sent(service), live(service)) == ("succeeded", TWICE, ["T1"])


@pytest.mark.parametrize("threads", ["aaaaa", "abcde"])
def test_a_model_does_each_part_in_another_run(make_app, service, threads):
    parts = [[BOOK, BAD], [UNBOOK, UNBOOK], [BOOK, BAD, UNBOOK], [BOOK], [BOOK, GOOD]]
    tools = Trips(service).tools
    for number, (thread, calls) in enumerate(zip(threads, parts, strict=True)):
        earlier = [turn for it in parts[:number] for turn in (*it, "Done")] if threads[0] == threads[1] else []
        assert make_app(create_agent(model(*earlier, *calls), tools)).start(HELLO, thread=thread).status == "succeeded"

    assert (sent(service), live(service), service.count()) == (TWICE, ["T1"], len(TWICE))


def test_async_code_awaits_aundo(make_app, service):
    trips = Trips(service)

    @entrypoint()
    async def order(card):
        trips.book("T1")
        with pytest.raises(Exception, match="await aundo"):
            undo()
        return await aundo()

    run = make_app(order).start("bad")

    assert (run.output, sent(service)) == ([], ["book", "unbook"])


@pytest.mark.parametrize(
    ("point", "nth"), [("undo.listed", 2), ("effect.started", 3), ("effect.sent", 3), ("effect.undone", 2)]
)
def test_killed_while_undoing(db, make_app, service, point, nth):
    def graph():
        trips = Trips(service, unbook={"lookup": finder(service), "dedupe_window": "1h"})
        return entrypoint()(lambda _: [try_card(trips, card, "by undo()") for card in ("bad", "bad", "good")])

    killed(lambda: App(graph(), db, lease=1).start("go"), point, nth)
    run = recovered(make_app(graph()))

    assert (run.status, sent(service), live(service), service.count()) == ("succeeded", TWICE, ["T1"], len(TWICE))
