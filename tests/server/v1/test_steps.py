"""A run's steps at every depth, the state around them, and the place of a failure."""

import asyncio
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from tests.server.desks import desks, on_both_databases
from tests.support import nested
from tests.support.agents import Log, pipeline
from tests.support.journeys import start
from tests.support.nested import charge, note


class Changes(TypedDict):
    log: Annotated[list, DeltaChannel(lambda log, writes: [*log, *(it for write in writes for it in write)])]


def forgiving(state):
    try:
        return pipeline(charge).invoke(state)
    except ValueError:
        return {"log": ["forgiven"]}


def build(_):
    async def never(_):
        await asyncio.Event().wait()

    parallel = StateGraph(Log).add_node(charge).add_node(never).add_edge(START, "charge").add_edge(START, "never")
    slow = StateGraph(Log).add_node(never, timeout=0.01).add_edge(START, "never")
    handled = StateGraph(Log).add_node(charge, error_handler=lambda _: Command(update={"log": ["handled"]}))
    joined = StateGraph(Log).add_node(*note("a")).add_node(*note("b")).add_node("both", charge)
    joined.add_edge(START, "a").add_edge(START, "b").add_edge(["b", "a"], "both")
    undeclared = StateGraph(Log).add_node(*note("plan")).add_sequence([note("work"), note("sum")])
    undeclared.add_edge(START, "plan").add_conditional_edges("plan", lambda state: [Send("work", state)])
    undeclared.add_node(*note("check")).add_conditional_edges("sum", lambda _: "check", ["check", "plan"])
    return nested.graphs() | {
        "undeclared": undeclared.compile(),
        "entered": StateGraph(Log).add_node(*note("a")).add_conditional_edges(START, lambda _: "a").compile(),
        "parallel": parallel.compile(),
        "slow": pipeline(("inner", slow.compile())),
        "handled": handled.add_edge(START, "charge").compile(),
        "joined": joined.compile(interrupt_before=["both"]),
        "remembering": pipeline(("inner", pipeline(charge, checkpointer=True))),
        "unsaved": pipeline(("inner", pipeline(charge, checkpointer=False))),
        "unstorable": pipeline(("inner", pipeline(("odd", lambda _: {"log": [object()]})))),
        "forgiving": pipeline(forgiving),
        "changes": pipeline(
            ("outer", lambda state: pipeline(note("one"), note("two"), state=Changes).invoke(state)), state=Changes
        ),
    }


shared, desk = desks(build)


@pytest.fixture
def http(desk):
    return desk.server.http(desk.key)


def steps_of(http, run):
    return http.get(f"/v1/runs/{run['id']}/steps").raise_for_status().json()


def outline(call):
    """One line for a call of a graph: a task that is not done has its status, and what it called is in brackets."""

    def shown(task):
        inside = [f"[{outline(it)}]" for it in task["subgraphs"]] + [f"({shown(it)})" for it in task["tasks"]]
        return task["node"] + ("" if task["status"] == "done" else f"={task['status']}") + "".join(inside)

    return " ".join("+".join(map(shown, it["tasks"])) for it in call["steps"]).replace("__start__ ", "")


def state_at(http, run, call, step, task=0):
    step = call["steps"][step]
    where = {"ns": call["ns"], "checkpoint": step["checkpoint"], "task": step["tasks"][task]["id"]}
    return http.get(f"/v1/runs/{run['id']}/state", params=where).raise_for_status().json()


@pytest.mark.parametrize(
    ("graph", "log", "node", "expected"),
    [
        ("as_node", ["fail"], "billing/card/charge", "greet billing=failed[quote card=failed[check charge=failed]]"),
        ("called_twice", ["fail"], "both/charge", "both=failed[charge][charge=failed]"),
        ("subagent", [], "tools/tools", "model tools=failed[model tools=failed]"),
        (
            "tasks",
            ["fine", "fail"],
            "shop/order/pay/charge",
            "shop=failed(order(pay[charge]))(order=failed(pay=failed[charge=failed]))",
        ),
        ("parallel", ["fail"], "charge", "charge=failed+never=unfinished"),
        ("slow", [], "inner/never", "inner=failed[never=failed]"),
        ("remembering", ["fail"], "inner/charge", "inner=failed[charge=failed]"),
        ("unsaved", ["fail"], "inner/charge", "inner=failed"),
        ("unstorable", [], "inner/odd", "inner=failed[odd=failed]"),
        ("as_node", ["ask"], None, "greet billing=waiting[quote card=waiting[check charge=waiting]]"),
        ("sent", ["fine", "ask"], None, "work[charge]+work=waiting[charge=waiting]"),
        ("joined", ["fine"], None, "a+b both=waiting"),
        ("forgiving", ["fail"], None, "forgiving[charge=failed]"),
        ("handled", ["fail"], None, "charge=failed+__error_handler__charge"),
    ],
)
def test_the_steps_of_a_run_that_stops_inside(http, graph, log, node, expected):
    run = start(http, graph, *log)

    assert (run["error"] and run["error"]["node"]) == node
    assert outline(steps_of(http, run)) == expected


@pytest.mark.parametrize(("graph", "word", "node"), [("sent", "fail", "work/charge"), ("posting", "lost", "work")])
def test_of_the_branches_of_a_send_only_the_one_that_failed_is_marked(http, graph, word, node):
    run = start(http, graph, "fine", word, "fine too")

    steps = steps_of(http, run)
    assert run["error"]["node"] == node
    assert [it["status"] == "failed" for it in steps["steps"][1]["tasks"]] == [False, True, False]
    assert state_at(http, run, steps, 1, task=1)["given"] == {"log": [word]}


@on_both_databases
def test_a_failure_has_its_inner_state_and_its_place_is_in_the_list_and_the_timeline(http):
    run = start(http, "as_node", "fail")

    card = steps_of(http, run)["steps"][-1]["tasks"][0]["subgraphs"][0]["steps"][-1]["tasks"][0]["subgraphs"][0]
    assert card["steps"][-1]["tasks"][0]["error"] == "ValueError('The card was refused')"
    assert [state_at(http, run, card, at)["wrote"] for at in (1, 2)] == [{"log": ["check"]}, None]
    assert state_at(http, run, card, 2)["values"] == {"log": ["fail", "greet", "quote", "check"]}
    assert http.get("/v1/runs").json()["items"][0]["error"]["node"] == "billing/card/charge"
    last = http.get("/v1/events", params={"thread": run["thread"]}).json()["items"][-1]
    assert (last["kind"], last["data"]["node"]) == ("run.failed", "billing/card/charge")
    drawing = http.get(f"/v1/runs/{run['id']}/graph").json()
    assert drawing["subgraphs"]["billing"]["subgraphs"]["card"]["nodes"] == ["__start__", "check", "charge", "__end__"]


def test_a_route_that_names_no_targets_is_not_drawn_as_the_end_and_what_lies_beyond_it_has_its_edges(http):
    def edges_of(graph):
        drawing = http.get(f"/v1/runs/{start(http, graph)['id']}/graph").json()
        return sorted(tuple(it.values()) for it in drawing["edges"])

    assert edges_of("entered") == [("a", "__end__", False)]
    assert edges_of("undeclared") == [
        ("__start__", "plan", False),
        ("check", "__end__", False),
        ("sum", "check", True),
        ("sum", "plan", True),
        ("work", "sum", False),
    ]


def test_the_state_of_graphs_that_are_made_at_run_time_and_what_a_task_returned(http):
    asked, changed, shopped = start(http, "subagent"), start(http, "changes", "x"), start(http, "tasks", "fine")

    subagent, inner = (steps_of(http, it)["steps"][-1]["tasks"][0]["subgraphs"][0] for it in (asked, changed))
    assert [it["content"] for it in state_at(http, asked, subagent, -1)["values"]["messages"]] == ["L7", ""]
    assert state_at(http, changed, inner, -1)["values"] == {"log": ["x", "one"]}
    shop = steps_of(http, shopped)
    assert (state_at(http, shopped, shop, 0)["wrote"], shop["is_finished"]) == ({"return": ["charged"]}, True)
    shop["steps"][0]["tasks"] = shop["steps"][0]["tasks"][0]["tasks"]
    assert state_at(http, shopped, shop, 0)["wrote"] == {"return": "charged"}


def test_steps_follow_an_answer_and_say_when_they_are_no_longer_whole(desk, http):
    run = start(http, "as_node", "ask")
    http.post(f"/v1/questions/{run['questions'][0]['id']}/answer", json={"value": "Visa", "wait": True})

    steps = steps_of(http, run)
    assert (outline(steps), steps["is_whole"]) == ("greet billing[quote card[check charge]] thank", True)
    desk.sdk.threads.prune([run["thread"]], strategy="keep_latest")
    assert (steps_of(http, run)["steps"], steps_of(http, run)["is_whole"]) == ([], False)
    gone = http.get(f"/v1/runs/{run['id']}/state", params={"checkpoint": steps["steps"][0]["checkpoint"]})
    assert (gone.status_code, "pruned" in gone.text) == (404, True)
