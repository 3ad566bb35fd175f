"""Small graphs and scripted models that many tests need."""

import itertools
import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from counterfoil import Principal
from counterfoil.testing import ScriptedModel
from tests.support.service import eventually

ALICE = Principal("alice")
FINANCE = Principal("bob", roles={"finance"})
OPERATOR = Principal("olga", roles={"operator"})
STRANGER = Principal("alice", tenant="elsewhere", roles={"operator", "finance"})
HELLO = {"messages": [("user", "Hello")]}


def call(name, /, id=None, **args):
    return {"name": name, "args": args, "id": id}


def model(*turns):
    """Each turn is one call, a list of calls, or text. After the last it says "Done"."""

    def script(messages):
        number = sum(isinstance(message, AIMessage) for message in messages)
        turn = turns[number] if number < len(turns) else "Done"
        if isinstance(turn, str):
            return turn
        calls = turn if isinstance(turn, list) else [turn]
        return AIMessage("", tool_calls=[{**c, "id": c["id"] or f"call-{number}-{i}"} for i, c in enumerate(calls)])

    return ScriptedModel(script=script)


def agent(tools, *turns, **options):
    """`create_agent`, where each tool call is a task of its own."""
    return create_agent(model(*turns), tools, **options)


def tool_node_agent(tools, *turns, retry_policy=None):
    """A plain `ToolNode`, where one task runs all the calls of a message."""
    chat = model(*turns)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools), retry_policy=retry_policy)
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile()


class Log(TypedDict):
    log: Annotated[list, operator.add]


def pipeline(*nodes, state=Log, retry_policy=None, **options):
    """The nodes in a row, each a function or a (name, runnable) pair."""
    graph = StateGraph(state)
    named = [node if isinstance(node, tuple) else (node.__name__, node) for node in nodes]
    for name, node in named:
        graph.add_node(name, node, retry_policy=retry_policy)
    for source, target in itertools.pairwise([START, *(name for name, _ in named)]):
        graph.add_edge(source, target)
    return graph.compile(**options)


def tool_messages(run):
    return [message for message in run.output["messages"] if isinstance(message, ToolMessage)]


def statuses(run):
    return [effect.status for effect in run.effects]


def recovered(app):
    """The one run that `recover` moves, as soon as it does: on PostgreSQL a lease has to lapse first."""
    [run] = eventually(app.recover)
    return run
