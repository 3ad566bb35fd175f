"""A write that its reducer refuses fails its run, and leaves the thread usable."""

import pytest
from langchain.agents import AgentState
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from tests.server.desks import desks, paid
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.server import HELLO


class Noted(AgentState):
    note: str


def graphs(service):
    @tool
    def note(text: str, runtime: ToolRuntime) -> Command:
        """Only one such write fits in a step."""
        return Command(update={"note": text, "messages": [ToolMessage("Noted", tool_call_id=runtime.tool_call_id)]})

    calls = [call("note", text="a"), call("note", text="b"), call("refund", order="A", cents=5)]
    return {"chat": agent([]), "clashing": agent([note, make_refund(service)], calls, state_schema=Noted)}


shared, desk = desks(graphs)


def said(values):
    return [message["content"] for message in values["messages"]]


@pytest.mark.parametrize("edits", [False, True])
def test_after_a_malformed_message(desk, edits):
    chat = desk.chat("chat")
    chat.run(HELLO)

    failed = chat.run({"messages": [{"text": "No role"}]}, raise_error=False)

    assert "must contain" in failed["__error__"]["message"]
    assert said(chat.state()["values"]) == said(desk.sdk.threads.get(chat.id)["values"]) == ["Hello", "Done"]
    if edits:
        chat.edit({"messages": []}, as_node="model")
    assert said(chat.run(HELLO)) == ["Hello", "Done"] * 2


def test_after_tools_whose_writes_clash_each_call_is_answered(desk, service):
    chat = desk.chat("clashing")
    assert "one value per step" in chat.run(HELLO, raise_error=False)["__error__"]["message"]

    _, _, first, second, refund, *rest = said(chat.run(HELLO))

    assert ("no result" in first, "no result" in second, "was done" in refund) == (True, True, True)
    assert (rest, paid(service)) == (["Hello", "Done"], [5])
