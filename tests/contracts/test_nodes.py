"""`add_gate`: repair as nodes of the user's graph."""

from dataclasses import dataclass
from typing import Any

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from counterfoil import InvalidInput, add_gate
from tests.contracts.tickets import FORGED, GOOD, TEXT, TOO_URGENT, Plain, State, attempts, policy, ticket


def desk(refine, state=Plain, **options):
    graph = StateGraph(state).add_node("file", lambda state: {"filed": True})
    gate = add_gate(graph, ticket, key="draft", input="text", refine=refine, then="file", **options)
    return graph.add_edge(START, gate)


def stubborn(state, verdict):
    return {"draft": TOO_URGENT}


def pausing(state, verdict):
    return {"draft": interrupt(verdict.feedback)}


def draft(value):
    return {"text": TEXT, "draft": value}


def test_the_nodes_show_in_the_graph():
    edges = {(edge.source, edge.target) for edge in desk(stubborn, otherwise="ask").compile().get_graph().edges}

    assert edges >= {
        *(("ticket_gate", target) for target in ("file", "ticket_refine", "ticket_ask")),
        ("ticket_refine", "ticket_gate"),
        ("ticket_ask", "file"),
    }


def test_a_person_is_asked_durably_and_their_answer_is_gated_too(make_app):
    first = make_app(desk(stubborn, otherwise="ask"), policy=policy(max_retries=1))
    [question] = first.start(draft(FORGED)).questions
    first.close()
    assert (question.node, question.value["value"]) == ("ticket_ask", TOO_URGENT)
    assert (question.value["errors"][0]["path"], question.value["schema"]) == ("urgency", ticket.schema(policy()))
    app = make_app(desk(stubborn, otherwise="ask"), policy=policy(most=9))

    [again] = app.answer(question.id, FORGED).questions
    assert again.value["errors"][0]["code"] == "not_quoted"
    [again] = app.answer(again.id, TOO_URGENT).questions
    run = app.answer(again.id, {**GOOD, "urgency": "3"})

    assert run.output == {"text": TEXT, "draft": GOOD, "filed": True}
    assert attempts(app, run) == [*(("invalid", number) for number in (1, 2, 3, 4)), ("passed", 5)]


def test_a_refusal_goes_straight_to_the_person(app_of):
    refusal = AIMessage("", additional_kwargs={"refusal": "No."})
    app = app_of(desk(stubborn, otherwise="ask"))

    run = app.start(draft(refusal))

    assert (run.questions[0].value["outcome"], attempts(app, run)) == ("refused", [("refused", 1)])


def test_pauses_keep_the_count_and_a_new_run_has_its_own(app_of):
    app = app_of(desk(pausing), policy(max_retries=2))
    left = app.answer(app.start(draft(FORGED)).questions[0].id, FORGED)
    app.cancel(left.id)

    run = app.start(draft(FORGED), thread=left.thread)
    for _ in range(2):
        run = app.answer(run.questions[0].id, TOO_URGENT)

    assert (run.error.code, attempts(app, run)) == ("contract_invalid", [("invalid", n) for n in (1, 2, 3)])
    assert "filed" not in (run.output or {})


def test_a_fork_in_mid_repair_keeps_the_count(app_of):
    app = app_of(desk(stubborn), policy(max_retries=2))
    run = app.start(draft(FORGED))
    last_refine = next(point for point in app.history(run.thread) if "ticket_refine" in point.next)

    fork = app.fork(run.thread, last_refine.id)

    assert (fork.error.code, attempts(app, fork)) == ("contract_invalid", [("invalid", 3)])


def test_a_gate_that_is_reached_again_counts_again(app_of):
    graph = StateGraph(Plain)
    graph.add_node("next", lambda state: {"draft": FORGED, "filed": state.get("filed", 0) + 1})
    gate = add_gate(graph, ticket, key="draft", input="text", refine=lambda *_: {"draft": GOOD}, then="next")
    graph.add_edge(START, gate).add_conditional_edges("next", lambda state: gate if state["filed"] < 2 else "__end__")
    app = app_of(graph, policy(max_retries=1))

    assert attempts(app, app.start(draft(FORGED))) == [("invalid", 1), ("passed", 2)] * 2


class AsModel(BaseModel):
    text: str
    draft: Any
    filed: bool = False


@dataclass
class AsDataclass:
    text: str
    draft: Any
    filed: bool = False
    ticket_repair: Any = None


@pytest.mark.parametrize("state", [AsModel, AsDataclass])
def test_refine_gets_the_graphs_own_kind_of_state(state, app_of):
    def refine(state, verdict):
        return {"draft": {**state.draft, verdict.errors[0].path: state.text}}

    run = app_of(desk(refine, state)).start(draft(FORGED))

    assert run.output["draft"]["evidence"] == TEXT


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: add_gate(StateGraph(Plain), ticket, key="drfat", refine=stubborn), "no key 'drfat'. It has: text"),
        (lambda: add_gate(StateGraph(State), ticket, key="messages", refine=stubborn), "has a reducer"),
        (lambda: add_gate(desk(stubborn), ticket, key="draft", refine=stubborn), "another `name`"),
        (lambda: add_gate(desk(stubborn).compile(), ticket, key="draft", refine=stubborn), "not yet compiled"),
        (lambda: desk(stubborn, AsDataclass, name="second"), "Add the field `second_repair"),
        (lambda: desk(stubborn, otherwise="skip"), '"fail" or "ask"'),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(InvalidInput, match=words):
        mistake()
