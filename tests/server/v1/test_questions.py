"""What `/v1` tells of a question: its answer, why it closed, and what a form needs."""

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from counterfoil import App, Principal
from tests.server.desks import desks, on_both_databases
from tests.support.agents import Log, agent, call, pipeline


def build(service):
    @tool
    def ship(order: str, boxes: int = 1) -> str:
        """Ship an order."""
        return "Shipped"

    def insist(_):
        answer = interrupt("How many?")
        while not answer.isdigit():
            answer = interrupt(f"{answer} is no number. How many?")
        return {"log": [answer]}

    fan = StateGraph(Log).add_node("ask", lambda it: {"log": [interrupt(f"{it} 1"), interrupt(f"{it} 2")]})
    return {
        "count": pipeline(("ask", lambda _: {"log": [int(interrupt("How many?"))]})),
        "insist": pipeline(insist),
        "fan": fan.add_conditional_edges(START, lambda _: [Send("ask", "a"), Send("ask", "b")]),
        "stop": pipeline(("pay", lambda _: None), interrupt_before=["pay"]),
        "review": agent([ship], call("ship", order="A1"), middleware=[HumanInTheLoopMiddleware({"ship": True})]),
    }


shared, desk = desks(build)


@pytest.fixture
def http(desk):
    return desk.server.http(desk.key)


def start(http, graph, **more):
    input = {"messages": ["Hello"]} if graph == "review" else {"log": []}
    return http.post("/v1/runs", json={"graph": graph, "input": input, "wait": True, **more}).json()


def answer(http, question, value):
    return http.post(f"/v1/questions/{question['id']}/answer", json={"value": value, "wait": True})


def read(http, question):
    return http.get(f"/v1/questions/{question['id']}").json()


@on_both_databases
def test_a_question_tells_why_an_answer_was_refused_and_then_who_answered_what(desk, http):
    [question] = start(http, "count")["questions"]
    olga = desk.server.http(desk.server.key("olga", "operator", tenant=desk.tenant))
    bob = desk.server.http(desk.server.key("bob", "finance", tenant=desk.tenant))

    assert answer(http, question, "many").status_code == 422
    refused = read(http, question)
    assert (refused["status"], refused["answer"], refused["closing"]) == ("pending", None, None)
    assert "'many'" in refused["refusal"]

    answer(olga, question, 2**53 + 1)
    closed = read(http, question)
    assert (closed["answer"], closed["answered_by"], closed["refusal"]) == (2**53 + 1, "olga", None)
    assert (closed["closing"]["cause"], closed["closing"]["by"]) == ("answered", "olga")
    assert bob.get(f"/v1/questions/{question['id']}").status_code == 403
    assert bob.get("/v1/questions", params={"status": "answered"}).json()["items"] == []


@on_both_databases
def test_a_question_that_nobody_answered_tells_why_it_closed(http):
    cancelled, superseded, forked = (start(http, "count") for _ in range(3))
    http.post(f"/v1/runs/{cancelled['id']}/cancel")
    start(http, "count", thread=superseded["thread"], supersede=True)
    [head, *_] = http.get("/v1/checkpoints", params={"thread": forked["thread"]}).json()["items"]
    http.post("/v1/forks", json={"thread": forked["thread"], "checkpoint": head["id"]})

    closings = [read(http, run["questions"][0])["closing"] for run in (cancelled, superseded, forked)]

    assert [(it["cause"], it["by"]) for it in closings] == [
        (it, "alice") for it in ("cancelled", "superseded", "forked")
    ]


@on_both_databases
def test_a_question_that_is_asked_again_is_linked_to_the_earlier_one_and_not_to_a_siblings(http):
    [first] = start(http, "insist")["questions"]
    [second] = answer(http, first, "many").json()["questions"]
    assert read(http, first)["later"]["value"] == "many is no number. How many?"
    assert (read(http, second)["earlier"]["answer"], read(http, second)["later"]) == ("many", None)

    for question in start(http, "fan")["questions"]:
        run = answer(http, question, "yes").json()
    assert {it["value"]: read(http, it)["earlier"]["value"] for it in run["questions"]} == {"a 2": "a 1", "b 2": "b 1"}


def test_a_form_is_told_of_a_breakpoint_and_of_a_reviewed_tools_arguments(http):
    stop, review = (read(http, start(http, graph)["questions"][0]) for graph in ("stop", "review"))

    assert (stop["is_breakpoint"], review["is_breakpoint"]) == (True, False)
    assert review["tool_schemas"]["ship"]["properties"]["boxes"] == {"default": 1, "title": "Boxes", "type": "integer"}


def test_an_erased_threads_answer_is_gone(desk, http):
    run = start(http, "insist")
    answer(http, run["questions"][0], "31337")

    with App(pipeline(("ask", lambda _: None)), db=desk.server.db) as app:
        app.erase(thread=run["thread"], by=Principal("olga", tenant=desk.tenant, roles={"operator"}))

    assert http.get(f"/v1/questions/{run['questions'][0]['id']}").status_code == 404
