"""A refusal in a tool node that the user wrote, where nothing turns it into a message for the model."""

import re
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState, StateGraph

from counterfoil import effect

GUIDE = Path(__file__).parents[3] / "docs/start/start.md"
CALL = AIMessage("", tool_calls=[{"id": "1", "name": "refund", "args": {"order_id": "A1", "cents": 5}}])


@pytest.fixture
def refund():
    @effect(key="{order_id}", approve=True)
    def refund(order_id: str, cents: int) -> str:
        raise AssertionError("A rejected refund was sent.")

    return refund


def rejected(make_app, node):
    app = make_app(StateGraph(MessagesState).add_node("tools", node).set_entry_point("tools").compile())
    [approval] = app.start({"messages": [CALL]}).approvals
    return app.reject(approval.id, reason="Too much")


def test_the_runs_error_says_what_to_catch(make_app, refund):
    run = rejected(make_app, lambda state: {"messages": [refund("A1", 5)]})
    assert (run.status, run.error.code) == ("failed", "rejected")
    assert "Too much" in run.error.message
    assert "catch `counterfoil.Declined`" in run.error.message


def test_the_guides_tool_node_tells_the_model(make_app, refund):
    source = re.search(r"file=tool_node.py\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    exec(source.replace("from tools import refund", ""), names := {"refund": refund})
    message = rejected(make_app, names["call_tools"]).output["messages"][-1]
    assert message.status == "error"
    assert "Too much" in message.text
    assert "catch" not in message.text
