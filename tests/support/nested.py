"""Graphs that fail, or wait, deep inside: one for each way in which a graph can be nested."""

from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from counterfoil import Failed, effect
from tests.support.agents import Log, agent, call, pipeline


def note(name):
    return name, lambda _: {"log": [name]}


def charge(state):
    """What it does is named by the first line of the log."""
    if state["log"][0] == "fail":
        raise ValueError("The card was refused")
    return {"log": [interrupt("Which card?") if state["log"][0] == "ask" else "charged"]}


@effect(key=None)
def post(parcel: str) -> None:
    """Fails its run without raising into the graph."""
    if parcel == "lost":
        raise Failed("No such street")


def billing():
    return pipeline(note("quote"), ("card", pipeline(note("check"), charge)))


def as_node():
    return pipeline(note("greet"), ("billing", billing()), note("thank"))


def called_twice():
    inner = pipeline(charge)
    return pipeline(("both", lambda state: inner.invoke({"log": ["fine"]}) and inner.invoke(state)))


def fanned(work):
    graph = StateGraph(Log)
    graph.add_node("work", work)
    graph.add_conditional_edges(START, lambda state: [Send("work", {"log": [it]}) for it in state["log"]], ["work"])
    return graph.compile()


def with_subagent():
    @tool
    def look_up(order: str) -> str:
        """Look an order up."""
        raise LookupError(f"No order {order}")

    @tool
    def research(topic: str) -> str:
        """Ask a subagent."""
        return agent([look_up], call("look_up", order=topic)).invoke({"messages": [topic]})["messages"][-1].text

    return agent([research], call("research", topic="L7"))


def with_tasks():
    inner = pipeline(charge)

    @task
    def pay(word):
        return inner.invoke({"log": [word]})["log"][-1]

    @task
    def order(word):
        return pay(word).result()

    @entrypoint()
    def shop(state):
        return [order(word).result() for word in state["log"]]

    return shop


def graphs():
    return {
        "as_node": as_node(),
        "called_twice": called_twice(),
        "sent": fanned(pipeline(charge)),
        "posting": fanned(lambda state: post(state["log"][0])),
        "subagent": with_subagent(),
        "tasks": with_tasks(),
    }
