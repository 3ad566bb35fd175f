"""Which step follows an update that names no node, through the SDK and through /v1."""

import pytest

from tests.server.desks import desks
from tests.support import shapes
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund
from tests.support.shapes import BEGIN

NEW = {"note": "new"}


def graphs(service):
    made = shapes.fan_out, shapes.fan_out_beside_a_branch, shapes.parallel, shapes.conditional, shapes.command
    return {
        **{make.__name__: make() for make in made},
        "nested": shapes.nested(interrupt_before=["last"]),
        "agent": agent([make_refund(service)], call("refund", order="A", cents=5)),
    }


shared, desk = desks(graphs)


@pytest.mark.parametrize(
    ("graph", "node", "next"),
    [
        ("fan_out", "last", ["last"]),
        ("fan_out_beside_a_branch", "work", ["beside", "work"]),
        ("parallel", "after_a", ["after_a", "after_b"]),
        ("command", "b", ["b"]),
        ("conditional", "old", ["new"]),
        ("fan_out", "__start__", ["plan"]),
    ],
)
def test_update_state_loses_no_task_and_asks_the_edge_that_led_there_again(desk, graph, node, next):
    chat = desk.chat(graph)
    chat.run(BEGIN)

    chat.edit({**NEW, "items": [7]}, checkpoint=chat.before(node))

    state = chat.state()
    assert (sorted(state["next"]), state["values"]["note"], state["metadata"]["source"]) == (next, "new", "update")
    assert chat.run(None)["log"][-1].endswith(("new", "sent"))


def test_update_state_in_a_subgraph_that_has_fanned_out(desk):
    chat = desk.chat("nested")
    chat.run(BEGIN)

    chat.edit(NEW, checkpoint=chat.state()["tasks"][0]["checkpoint"])

    assert chat.run(None)["log"][-5:] == ["work 1 old", "work 2 old", "work 3 old", "last new", "last new"]


@pytest.mark.parametrize("door", ["sdk", "v1"])
def test_from_an_agents_second_model_step(desk, service, door):
    chat, update = desk.chat("agent"), {"messages": [{"type": "human", "content": "Thanks"}]}
    chat.run(HELLO)
    point = next(it["checkpoint"] for it in chat.history() if it["next"] == ["model"])

    if door == "sdk":
        chat.run(None, checkpoint=chat.edit(update, checkpoint=point)["checkpoint"])
    else:
        fork = {"thread": chat.id, "checkpoint": point["checkpoint_id"], "update": update, "wait": True}
        desk.server.http(desk.key).post("/v1/forks", json=fork).raise_for_status()

    assert [it["type"] for it in chat.state()["values"]["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert service.count() == 1
