"""A large value is stored once, however many steps hand it on."""

import argparse
import inspect
import random
from contextlib import closing
from typing import Annotated, TypedDict

import hypothesis
import pytest
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt
from pydantic import BaseModel
from sqlalchemy import func, select

from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.support.agents import pipeline

IMAGE = random.Random(0).randbytes(100_000).hex()
PROSE = inspect.getsource(argparse) + inspect.getsource(inspect)
ROWS = {
    "addresses": "https://shop.example/orders/{}".format,
    "records": lambda number: {"id": number, "status": "open", "paid": False},
}


class Page(BaseModel):
    before: str
    image: str
    after: str


def grown(key, text):
    return text if key == "image" else text + "more"


class State(TypedDict, total=False):
    value: object
    messages: Annotated[list, add_messages]


# How the state begins, and what a node makes of it.
SHAPES = {
    "the whole state": ({"value": IMAGE}, lambda state: state),
    "all the messages": (
        {"messages": [HumanMessage(IMAGE, id="0")]},
        lambda state: {"messages": [*state["messages"], AIMessage("Seen.", id=str(len(state["messages"])))]},
    ),
    "a list that grows in front": ({"value": [IMAGE]}, lambda state: {"value": [len(state["value"]), *state["value"]]}),
    "a dict": (
        {"value": {"before": 0, "image": IMAGE, "after": 0}},
        lambda state: {"value": state["value"] | dict.fromkeys(("before", "after"), state["value"]["after"] + 1)},
    ),
    "a dict of dicts": (
        {"value": {"page": {"before": "", "image": IMAGE, "after": ""}}},
        lambda state: {"value": {"page": {key: grown(key, it) for key, it in state["value"]["page"].items()}}},
    ),
    "a model": (
        {"value": Page(before="", image=IMAGE, after="")},
        lambda state: {"value": Page(**{key: grown(key, it) for key, it in state["value"]})},
    ),
    **{
        name: (
            {"value": {"note": "", "rows": list(map(row, range(4000)))}},
            lambda state: {"value": state["value"] | {"note": state["value"]["note"] + "x"}},
        )
        for name, row in ROWS.items()
    },
    "prose that grows at both ends": ({"value": PROSE}, lambda state: {"value": f"Well. {state['value']} So."}),
    "bytes that grow": ({"value": IMAGE.encode()}, lambda state: {"value": state["value"] + b"more"}),
    "one letter, repeated": ({"value": "x" * len(IMAGE)}, lambda state: {"value": "Well. " + state["value"]}),
}
shapes = pytest.mark.parametrize(("given", "node"), SHAPES.values(), ids=SHAPES)


@pytest.fixture
def store(db):
    with closing(Database(engines.parse(db), 10)) as database:
        yield database


def beside_a_question(node, state=State):
    """The node's write is all that there is of it when the run pauses."""
    graph = StateGraph(state).add_node("node", node).add_node("ask", lambda _: interrupt("?") and None)
    return graph.add_edge(START, "node").add_edge(START, "ask")


@shapes
def test_more_steps_store_no_more_copies(make_app, store, given, node):
    graph = pipeline(*((f"step {number}", node) for number in range(12)), state=State)
    app = make_app(graph)

    run = app.start(given)

    sizes = (select(func.sum(func.length(it))) for it in (schema.blobs.c.data, schema.writes.c.value))
    stored = sum(store.read(lambda tx, size=size: tx.first(size))[0] for size in sizes)
    assert stored < 3 * len(CODEC.dump(given, "The input")) + 100_000
    assert app.run(run.id).output == graph.invoke(given)


def test_a_change_costs_the_same_in_a_value_ten_times_as_large():
    def cost(size):
        text = random.Random(0).randbytes(size).hex()
        earlier, _ = channel_storage.store(text, None, CODEC, "The value")
        return len(channel_storage.store(text + "more", earlier, CODEC, "The value")[1]["data"])

    assert max(cost(200_000), cost(2_000_000)) < 5000


@hypothesis.settings(deadline=None, derandomize=True, suppress_health_check=[hypothesis.HealthCheck.too_slow])
@hypothesis.given(st.lists(st.lists(st.sampled_from("abcd").map(lambda letter: 200 * letter)), max_size=6))
def test_a_list_reads_back_however_its_items_move_or_repeat(versions):
    stored, blobs = None, {}
    for items in versions:
        stored, blob = channel_storage.store(items, stored, CODEC, "The value")
        blobs |= {blob["id"]: blob["data"]} if blob else {}

        assert channel_storage.load(stored.reference, blobs).value(CODEC) == items


@shapes
@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_write_that_builds_on_its_checkpoint_outlasts_a_pause(make_app, given, node, is_migrated):
    graph = beside_a_question(node)
    paused = make_app(graph, version=1).start(given)
    app = make_app(graph, version=2, migrations={1: lambda _: {}}) if is_migrated else make_app(graph, version=1)

    run = app.answer(paused.questions[0].id, "yes")

    assert paused.output == run.output == pipeline(("node", node), state=State).invoke(given)


def test_a_delta_channels_write_that_builds_on_a_pruned_checkpoint_is_still_read(make_app, store):
    class Plain(TypedDict):
        log: list

    class ByDeltas(TypedDict):
        log: Annotated[list, DeltaChannel(lambda _, writes: writes[-1])]

    def graph(state):
        return beside_a_question(lambda state: {"log": [*state["log"], "more"]}, state)

    paused = make_app(graph(Plain)).start({"log": [IMAGE]})
    app = make_app(graph(ByDeltas))
    run = app.answer(paused.questions[0].id, "yes")

    retention.apply_to_all(store, Retention(keep_checkpoints=1), dry_run=False)

    assert len(app.history(run.thread)) == 1
    assert app.run(run.id).output == {"log": [IMAGE, "more"]}
