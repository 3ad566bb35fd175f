"""A fork with an update begins at the step that was chosen, however the graph came to that step."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from pydantic import BaseModel

from tests.support import shapes
from tests.support.agents import HELLO, agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.shapes import BEGIN

NEW = {"note": "new"}


def before(app, node):
    return next(point for point in reversed(app.history("t")) if node in point.next)


def since(point, run):
    assert run.status == "succeeded", run.error
    assert run.output["log"][: len(point.values["log"])] == point.values["log"]
    return run.output["log"][len(point.values["log"]) :]


@pytest.mark.parametrize(
    ("shape", "node", "ran"),
    [
        (shapes.fan_out, "last", ["last new"]),
        (shapes.fan_out, "work", ["work 1 new", "work 2 new", "work 3 new", "last new"]),
        (shapes.fan_out_beside_a_branch, "work", ["beside new", "work 1 new", "work 2 new", "work 3 new", "last new"]),
        (shapes.join, "longer", ["longer new", "last new"]),
        (shapes.join, "last", ["last new"]),
        (shapes.parallel, "after_a", ["after_a new", "after_b new", "deferred new"]),
        (shapes.parallel, "deferred", ["deferred new"]),
        (shapes.conditional, "old", ["old new"]),
        (shapes.command, "b", ["b new", "last new", "work sent"]),
        (shapes.command, "work", ["last new", "work sent"]),
        (shapes.nested, "last", ["last new"]),
        (shapes.nested, "inner", ["a old", "plan new", "work 1 new", "work 2 new", "work 3 new", *["last new"] * 2]),
    ],
)
def test_it_runs_that_step_and_what_follows(make_app, shape, node, ran):
    app = make_app(shape())
    app.start(BEGIN, thread="t")
    point = before(app, node)

    assert since(point, app.fork("t", point, update=NEW)) == ran


@pytest.mark.parametrize("update", [{"items": [1, 2, 3]}, {}])
@pytest.mark.parametrize(
    "shape", [shapes.fan_out_at_the_end, shapes.fan_out_beside_a_branch, shapes.join, shapes.parallel, shapes.command]
)
def test_one_that_changes_nothing_comes_to_the_same_end_from_every_step(make_app, shape, update):
    app = make_app(shape())
    first, history = app.start(BEGIN, thread="t"), app.history("t")

    assert [app.fork("t", point, update=update).output for point in history] == [first.output] * len(history)


@pytest.mark.parametrize(
    ("node", "ran"), [("work", ["work 7 new", "last new"]), ("last", ["last new"])], ids=["sends", "after them"]
)
def test_a_fork_of_a_fork(make_app, node, ran):
    app = make_app(shapes.fan_out())
    app.start(BEGIN, thread="t")
    app.fork("t", before(app, node), update=NEW)
    point = next(it for it in app.history("t") if node in it.next)

    assert since(point, app.fork("t", point, update={"items": [7]})) == ran


def test_as_node_asks_a_conditional_edge_again(make_app):
    app = make_app(shapes.conditional())
    app.start(BEGIN, thread="t")

    assert app.fork("t", before(app, "old"), update=NEW, as_node="a").output["log"] == ["a old", "new new"]


def test_from_a_later_turns_start_it_changes_that_input_and_keeps_the_rest(make_app):
    app = make_app(shapes.fan_out())
    app.start(BEGIN, thread="t")
    app.start({"note": "second", "items": [9]}, thread="t")
    point = next(it for it in app.history("t") if it.next == (START,))

    assert since(point, app.fork("t", point, update=NEW)) == ["plan new", "work 9 new", "last new"]


def test_from_an_agents_second_model_step(make_app, service):
    app = make_app(agent([make_refund(service)], call("refund", order="A", cents=5)))
    app.start(HELLO, thread="t")
    point = next(it for it in app.history("t") if it.next == ("model",))

    run = app.fork("t", point, update={"messages": [("user", "Thanks")]})

    assert [it.type for it in run.output["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert (run.effects, service.count()) == ([], 1)


@pytest.mark.parametrize(("calls", "paid"), [([call("refund", "1", order="B", cents=7)], ["B"]), ([], [])])
def test_an_agents_tools_get_the_calls_as_they_were_edited(make_app, service, calls, paid):
    app = make_app(agent([make_refund(service, approve=True)], call("refund", order="A", cents=5)))
    app.start(HELLO, thread="t")
    point = before(app, "tools")

    run = app.fork(
        "t", point, update={"messages": [AIMessage("", tool_calls=calls, id=point.values["messages"][-1].id)]}
    )

    assert [it.arguments["order"] for it in run.approvals] == paid


def test_a_delta_channel_has_the_update_once_and_nothing_of_the_old_branch(make_app):
    class Deltas(TypedDict):
        log: Annotated[list, DeltaChannel(lambda log, writes: [*log, *(it for write in writes for it in write)])]

    app = make_app(pipeline(("a", lambda _: {"log": ["a"]}), ("b", lambda _: {"log": ["b"]}), state=Deltas))
    app.start({"log": []}, thread="t")

    for point, log in [(app.history("t")[0], ["a", "b", "edit"]), (before(app, "b"), ["a", "edit", "b"])]:
        assert app.fork("t", point, update={"log": ["edit"]}).output == {"log": log}
        assert app.history("t")[0].values == {"log": log}


def test_the_update_may_be_a_model_or_a_whole_state(make_app):
    class Count(BaseModel):
        number: int

    for name, graph, begin, update, output in [
        (
            "model",
            pipeline(("a", lambda it: {"number": it.number + 1}), state=Count),
            {"number": 0},
            Count(number=5),
            6,
        ),
        (
            "whole",
            StateGraph(dict).add_node("a", lambda it: it).add_edge(START, "a").compile(),
            {"x": 0},
            {"number": 5},
            5,
        ),
    ]:
        app = make_app(graph)
        app.start(begin, thread=name)

        for point in app.history(name)[1:]:
            assert app.fork(name, point, update=update).output == {"number": output}
