"""Undoing beside branches that still wait, and from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph

from counterfoil import Declined, effect, undo, wait_for
from tests.engine.undoing.trips import booking, sent, stuck
from tests.support import fans
from tests.support.agents import OPERATOR, Log
from tests.support.bank import BANK, PAID, REFUSED, make_charge


def test_a_branch_undoes_its_own_booking_while_an_edited_one_waits(make_app, service):
    (book, _), ran = booking(service, "flight"), []

    @effect(key="{trip}", approve=True, editable="cents")
    def charge(trip: str, cents: int) -> int:
        return cents

    def work(trip):
        ran.append(trip)
        book(trip)
        try:
            paid = charge(trip, 120)
        except Declined:
            undo()
            return 0
        wait_for("go")
        return paid

    graph, input = fans.sends(work, "AB")
    app = make_app(graph)
    run = app.start(input)
    approvals = {it.arguments["trip"]: it.id for it in run.approvals}
    app.approve(approvals["A"], arguments={"cents": 90})
    app.reject(approvals["B"])
    app.signal(run.thread, "go")

    assert (sorted(app.run(run.id).output["log"]), ran[2:]) == ([0, 90], ["A", "B", "A"])
    assert [it.arguments["trip"] for it in app.effects(status="undone")] == ["B"]


@pytest.mark.parametrize(("outcome", "requests"), [(PAID, ["charge", "refund"]), (REFUSED, ["charge"])])
def test_an_undo_waits_for_the_accepted_charge_of_a_node_beside_it(make_app, service, outcome, requests):
    charge = make_charge(service)

    @effect(key="{order}", undoes=charge)
    def refund(order: str) -> dict:
        return service.send("refund")

    def pay(_):
        with suppress(Declined):
            charge("A1")

    def watch(_):
        wait_for("stop")
        undo()

    app = make_app(StateGraph(Log).add_node(pay).add_node(watch).add_edge(START, "pay").add_edge(START, "watch"))
    run = app.start(fans.EMPTY)
    app.signal(run.thread, "stop")
    assert [wait.kind for wait in app.run(run.id).waits] == ["accepted_effect"]
    app.complete("t1", outcome, by=BANK)
    assert (app.run(run.id).status, sent(service), stuck(app.run(run.id))) == ("succeeded", requests, [])


def test_two_threads_undo_each_others_bookings_at_once(make_app, service):
    """On PostgreSQL each receipt locks its own thread and then the other, and one of the two is tried again."""
    both = threading.Barrier(2, timeout=60)
    book, unbook = booking(service, "flight", after_undo=both.wait)

    @entrypoint()
    def desk(asked):
        return {"book": book, "unbook": unbook}[asked[0]](asked[1])

    app = make_app(desk)
    for trip in "AB":
        app.start(["book", trip], thread=trip)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda thread, trip: app.start(["unbook", trip], thread=thread), "AB", "BA"))

    assert ([run.status for run in runs], sent(service)) == (["succeeded"] * 2, ["flight"] * 2 + ["unflight"] * 2)
    assert len(app.effects(status="undone", by=OPERATOR)) == 2
