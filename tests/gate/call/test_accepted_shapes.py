"""Accepted effects in parallel, under a fork, and on either side of an undo."""

import asyncio

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from counterfoil import Accepted, Applied, Conflict, effect, undo
from tests.support.agents import Log, pipeline, statuses
from tests.support.bank import BANK, PAID, REFUSED, begin, make_charge

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
ORDERS = ["A1", "A2", "A3"]


def sent_to_subgraphs(service):
    charge = make_charge(service, key=None)
    inner = pipeline(("pay", lambda state: {"log": [charge(state["log"][0]).cents]}))
    graph = StateGraph(Log).add_node("each", lambda state: {"log": inner.invoke(state)["log"][1:]})
    return graph.add_conditional_edges(START, lambda _: [Send("each", {"log": [it]}) for it in ORDERS]).compile()


def gathered(service):
    @effect(key=None)
    async def charge(order: str) -> dict:
        raise Accepted(begin(service, order))

    async def pay(state):
        return {"log": [paid["cents"] for paid in await asyncio.gather(*map(charge, ORDERS))]}

    return pipeline(pay)


@pytest.mark.parametrize("build", [sent_to_subgraphs, gathered])
def test_each_of_several_gets_its_own_callback_in_any_order(make_app, service, build):
    app, completed = make_app(build(service)), set()
    run = app.start({"log": []})

    while waiting := [it for it in run.effects if it.status == "accepted"]:
        completed.add(last := waiting[-1].reference)
        app.complete(last, Applied({"cents": ORDERS.index(waiting[-1].arguments["order"])}), by=BANK)
        run = app.run(run.id)

    assert (run.output, len(completed), service.count()) == ({"log": [0, 1, 2]}, 3, 3)


def test_a_fork_waits_for_the_charge_of_the_run_that_it_replaced(make_app, service):
    charge = make_charge(service)
    app = make_app(pipeline(("pay", lambda state: {"log": [charge("A1").cents]})))
    thread = app.start({"log": []}).thread
    fork = app.fork(thread, app.history(thread)[0])
    assert fork.status == "waiting"

    app.complete("t1", PAID, by=BANK)

    assert (app.run(fork.id).output, service.count()) == ({"log": [5]}, 1)


class TestAnUndoThatIsAccepted:
    @pytest.fixture
    def app(self, make_app, service):
        charge = make_charge(service)

        @effect(key="{order}", undoes=charge)
        def refund(order: str) -> None:
            raise Accepted(begin(service, order))

        @entrypoint()
        def regret(order):
            charge(order)
            undo()

        return make_app(regret)

    @pytest.fixture
    def run(self, app):
        run = app.start("A1")
        app.complete("t1", PAID, by=BANK)
        assert statuses(app.run(run.id)) == ["committed", "accepted"]
        return run

    def test_its_callback_undoes_the_original_which_late_callbacks_leave_undone(self, app, run):
        app.complete("t2", Applied(None), by=BANK)

        app.complete("t1", PAID, by=BANK)
        with pytest.raises(Conflict, match="another outcome"):
            app.complete("t1", REFUSED, by=BANK)

        assert (app.run(run.id).status, statuses(app.run(run.id))) == ("succeeded", ["undone", "committed"])

    def test_its_refusal_leaves_the_original_standing(self, app, run):
        app.complete("t2", REFUSED, by=BANK)

        assert statuses(app.run(run.id)) == ["committed", "failed"]
        assert "undo.stuck" in [event.kind for event in app.events(run.thread)]
