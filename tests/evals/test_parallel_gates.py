"""The reliability of gates whose verdicts are interleaved, or given again."""

import asyncio
import operator
from contextlib import closing
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from counterfoil import ContractError, add_gate, contract
from counterfoil.runtime.telemetry import reliability
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.support.agents import Log, pipeline

GOOD, BAD = {"n": 1}, {"n": None}
VALUES = [BAD, BAD, GOOD, BAD, BAD, BAD]
EMPTY = {"log": []}


@contract
def number(policy):
    class Number(BaseModel):
        n: int

    return Number


class Branch(TypedDict, total=False):
    value: Any
    log: Annotated[list, operator.add]


def figures(db, app, run):
    """How many passed first and of how many, how many were repaired and of how many, and what that predicts."""
    assert run.status == "succeeded", run.error
    with closing(Database(engines.parse(db), 10)) as database:
        found = database.read(lambda tx: reliability.of_graph(tx, "default", run.graph))
    [gate] = found.gates
    return [*((round(it.value * it.of), it.of) for it in (gate.first_pass, gate.repair)), found.predicted]


def fanned_out(work, **others):
    graph = StateGraph(Log).add_node("work", work)
    for name, node in others.items():
        graph.add_node(name, node)
    return graph.add_conditional_edges(START, lambda _: [Send("work", {"value": it}) for it in VALUES])


def gate_nodes():
    graph = StateGraph(Branch, output_schema=Log)
    gate = add_gate(graph, number, key="value", refine=lambda *_: {"value": GOOD})
    return fanned_out(graph.add_edge(START, gate).compile())


async def repair(state):
    if not number.gate(state["value"]):
        await asyncio.sleep(0.01)
        number.gate(GOOD)


def repaired_in_a_later_step():
    def work(state):
        return Command(goto=END if number.gate(state["value"]) else Send("mend", {"value": GOOD}))

    return fanned_out(work, mend=work)


def gathered():
    async def work(_):
        await asyncio.gather(*(repair({"value": it}) for it in VALUES))

    return pipeline(work)


def in_tasks():
    @entrypoint()
    async def work(_):
        await asyncio.gather(*(task(repair)({"value": it}) for it in VALUES))

    return work


@pytest.mark.parametrize(
    "build", [gate_nodes, lambda: fanned_out(repair), repaired_in_a_later_step, gathered, in_tasks]
)
def test_each_branch_is_counted_by_itself(db, make_app, build):
    app = make_app(build())

    assert figures(db, app, app.start(EMPTY)) == [(1, 6), (5, 5), 1]


def test_a_neighbour_that_passes_is_no_repair(db, make_app):
    app = make_app(fanned_out(lambda state: {"log": [bool(number.gate(state["value"]))]}))

    assert figures(db, app, app.start(EMPTY))[:2] == [(1, 6), (0, 5)]


def test_a_node_that_runs_again_after_a_pause_counts_once(db, make_app):
    def work(_):
        number.gate(BAD)
        number.gate(GOOD)
        interrupt("Go on?")

    app = make_app(pipeline(work))

    assert figures(db, app, app.answer(app.start(EMPTY).questions[0].id, "Yes")) == [(0, 1), (1, 1), 1]


def test_a_nodes_retry_is_a_repair(db, make_app):
    values = [GOOD, BAD]

    def work(_):
        number.gate(values.pop()).require()

    app = make_app(pipeline(work, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=ContractError)))

    assert figures(db, app, app.start(EMPTY)) == [(0, 1), (1, 1), 1]
