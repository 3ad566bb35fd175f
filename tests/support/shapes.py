"""Graphs that reach a step in each of LangGraph's ways. Every node logs its name and the `note` that it saw."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send


class Noted(TypedDict, total=False):
    log: Annotated[list, operator.add]
    note: str
    items: list


BEGIN = {"log": [], "note": "old", "items": [1, 2, 3]}


def _graph(*names, edges, goto=None):
    def node(name):
        def run(state):
            update = {"log": [f"{name} {state['note']}"]}
            return Command(update=update, goto=goto[name]) if name in (goto or {}) else update

        return run

    graph = StateGraph(Noted)
    for name in names:
        graph.add_node(name, node(name), defer=name == "deferred")
    for source, target in [(START, names[0]), *edges]:
        graph.add_conditional_edges(source, target) if callable(target) else graph.add_edge(source, target)
    return graph


def _spread(state):
    return [Send("work", {"note": f"{item} {state['note']}"}) for item in state["items"]]


def fan_out(**options):
    return _graph("plan", "work", "last", edges=[("plan", _spread), ("work", "last")]).compile(**options)


def fan_out_at_the_end():
    return _graph("plan", "work", edges=[("plan", _spread)]).compile()


def fan_out_beside_a_branch():
    edges = [(START, "other"), ("plan", _spread), ("other", "beside"), ("work", "last")]
    return _graph("plan", "other", "work", "beside", "last", edges=edges).compile()


def join():
    edges = [("a", "left"), ("a", "right"), ("left", "longer"), (["longer", "right"], "last")]
    return _graph("a", "left", "right", "longer", "last", edges=edges).compile()


def parallel():
    edges = [(START, "b"), ("a", "after_a"), ("b", "after_b"), ("a", "deferred")]
    return _graph("a", "b", "after_a", "after_b", "deferred", edges=edges).compile()


def conditional():
    return _graph("a", "old", "new", edges=[("a", lambda state: state["note"])]).compile()


def command():
    goto = {"a": "b", "b": [Send("work", {"note": "sent"}), "last"]}
    return _graph("a", "b", "work", "last", edges=[], goto=goto).compile()


def nested(**options):
    graph = _graph("a", "last", edges=[("a", "inner"), ("inner", "last")])
    return graph.add_node("inner", fan_out(**options)).compile()
