"""A stored result carries nothing of its first caller to another thread."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send

from counterfoil import Principal, current, effect
from counterfoil.testing import ScriptedModel
from tests.support.agents import ALICE, tool_messages

BOB, SECRET = Principal("bob"), "4111-ALICE"
HERS, HIS = {"messages": [f"Billing is down. My card is {SECRET}."]}, {"messages": ["Billing is down."]}


@dataclass
class Handover:
    ticket: int
    then: Any


def script(messages):
    if not isinstance(messages[-1], HumanMessage):
        return "Done"
    return AIMessage("", tool_calls=[{"id": uuid.uuid4().hex, "name": "page", "args": {"team": "billing"}}])


def desk(page):
    graph = StateGraph(MessagesState).add_node("agent", create_agent(ScriptedModel(script=script), [page]))
    return graph.add_node("follow_up", lambda _: {"messages": [AIMessage("Followed up.")]}).add_edge(START, "agent")


def pager(service, result, returns=Any):
    @effect(key="{team}")
    def page(team: str, runtime: ToolRuntime) -> returns:
        """Page a team."""
        service.send("page", team=team)
        answer = ToolMessage("Paged.", tool_call_id=runtime.tool_call_id)
        return result(runtime.state["messages"], answer)

    return page


def hand_over(*messages):
    return Command(graph=Command.PARENT, goto="follow_up", update={"messages": list(messages)})


RESULTS = {
    "a hand-over": lambda said, own: hand_over(*said, own),
    "a hand-over with a note": lambda said, own: hand_over(*said, own, AIMessage(said[0].content)),
    "a dict for a message": lambda said, own: hand_over(
        *said, {"role": "tool", "content": "Paged.", "tool_call_id": own.tool_call_id}
    ),
    "an update": lambda said, own: Command(update={"messages": [own, AIMessage(said[0].content)]}),
    "an artifact in an update": lambda said, own: Command(
        update={"messages": [own.model_copy(update={"artifact": said[0].content})]}
    ),
    "a list": lambda said, own: [own, Command(update={"messages": [AIMessage(said[0].content)]})],
    "a list of commands": lambda said, own: [
        Command(update={"messages": said[:1]}),
        Command(update={"messages": [own]}),
    ],
    "a message": lambda said, own: own.model_copy(update={"id": SECRET, "artifact": {"said": said}}),
}


def assert_each_call_is_answered_once(run):
    asked = [call["id"] for message in run.output["messages"] for call in getattr(message, "tool_calls", ())]
    assert [message.tool_call_id for message in tool_messages(run)] == asked


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_another_thread_gets_only_the_tools_message(make_app, service, result):
    app = make_app(desk(pager(service, result)))
    hers = app.start(HERS, by=ALICE, thread=SECRET)

    his = app.start(HIS, by=BOB)

    assert [message.type for message in his.output["messages"]] == ["human", "ai", "tool", "ai"]
    assert tool_messages(his)[0].content.startswith("Paged.\n(page had already been done.")
    assert_each_call_is_answered_once(his)
    assert (SECRET in repr([his, app.events(his.thread, by=BOB)]), service.count()) == (False, 1)
    assert SECRET in repr(app.run(hers.id, by=ALICE).effects[0].result)


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_its_own_thread_gets_it_as_the_answer_to_the_later_call(make_app, service, result):
    app = make_app(desk(pager(service, result)))
    first = app.start(HERS, thread="t")

    again = app.start(HIS, thread="t")

    assert_each_call_is_answered_once(again)
    assert ["already been done" in message.content for message in tool_messages(again)] == [False, True]
    assert (again.output["messages"][-1].content, service.count()) == (first.output["messages"][-1].content, 1)


@pytest.mark.parametrize("returns", [Command, ToolMessage])
def test_a_result_that_its_declared_type_stores_as_json_is_no_different(make_app, service, returns):
    def result(said, own):
        plain = {"role": "tool", "content": own.content, "tool_call_id": own.tool_call_id}
        return own if returns is ToolMessage else replace(hand_over(plain, said[0].content), graph=None, goto=[])

    app = make_app(desk(pager(service, result, returns)))
    app.start(HERS, by=ALICE)

    his = app.start(HIS, by=BOB)

    assert_each_call_is_answered_once(his)
    assert SECRET not in repr([his, make_app({}).run(his.id, by=BOB)])


def test_a_command_with_no_message_of_its_own_lends_no_earlier_one(make_app, service):
    earlier = [
        AIMessage("", tool_calls=[{"id": "0", "name": "card", "args": {}}]),
        ToolMessage(SECRET, tool_call_id="0"),
    ]
    app = make_app(desk(pager(service, lambda said, _: hand_over(*said))))
    app.start({"messages": [*earlier, "Billing is down."]}, by=ALICE)

    his = app.start(HIS, by=BOB)

    assert (his.status, SECRET in repr(his)) == ("succeeded", False)
    assert_each_call_is_answered_once(his)


def test_an_artifact_is_handed_on_without_the_conversation(make_app):
    @tool(response_format="content_and_artifact")
    @effect(key="{team}")
    def page(team: str, runtime: ToolRuntime):
        """Page a team."""
        return "Paged.", {"ticket": 7, "state": runtime.state}

    app = make_app(desk(page))
    app.start(HERS, by=ALICE)

    assert tool_messages(app.start(HIS, by=BOB))[0].artifact == {"ticket": 7, "state": {"messages": []}}


@pytest.mark.parametrize("form", ["command", "send", "inside"])
def test_a_node_is_not_steered_by_another_threads_command(make_app, service, form):
    states = {}

    @effect(key="{team}")
    def page(team: str):
        service.send("page", team=team)
        state = states[current().thread]
        command = Command(goto=Send("follow_up", state)) if form == "send" else Command(goto="follow_up", update=state)
        return Handover(7, command) if form == "inside" else command

    def node(state):
        states[get_config()["configurable"]["thread_id"]] = state
        result = page("billing")
        return result.then if form == "inside" and result.ticket == 7 else result

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
    app = make_app(graph.add_node("follow_up", lambda state: {"messages": [AIMessage(state["messages"][0].content)]}))
    looked_up = ToolMessage(SECRET, tool_call_id="0")
    runs = [app.start({"messages": [*HERS["messages"], looked_up]}, by=ALICE, thread="hers"), app.start(HIS, by=BOB)]
    again = app.start(HIS, by=ALICE, thread="hers")

    assert [run.output["messages"][-1].type for run in (*runs, again)] == ["ai", "human", "ai"]
    assert (SECRET in repr(runs[1]), service.count()) == (False, 1)
