"""What the Playground asks of the server: a graph's input, a person's conversations, and a send that acts once."""

import dataclasses
import operator
from decimal import Decimal
from typing import Annotated, NotRequired, TypedDict

import pytest
from langchain_core.messages import BaseMessage
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.managed import RemainingSteps
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.server.desks import desks, on_both_databases, race
from tests.support.agents import agent, pipeline


class Joke(TypedDict):
    topic: str
    joke: str


class Topic(TypedDict):
    topic: str
    mood: NotRequired[str]


class Invoice(BaseModel):
    total: Decimal
    note: str = ""


@dataclasses.dataclass
class Trip:
    city: str
    nights: int = 1


class Support(MessagesState):
    customer: str
    remaining_steps: RemainingSteps


class Loose(TypedDict):
    messages: Annotated[list, add_messages]


class Notes(TypedDict):
    messages: Annotated[list[str], operator.add]


def graph(state, **schemas):
    return StateGraph(state, **schemas).add_node("work", lambda _: None).add_edge(START, "work")


def build(service):
    def taking(kind):
        def work(input):
            return input

        work.__annotations__["input"] = kind
        return entrypoint()(work)

    return {
        **{it.__name__: graph(it) for it in (Joke, Invoice, Trip, Support, Loose, Notes)},
        "apart": graph(Joke, input_schema=Topic, context_schema=Trip),
        "factory": lambda config: graph(Invoice).compile(),
        "agent": agent([]),
        **{name: taking(kind) for name, kind in {"topic": Topic, "text": str, "turns": list[BaseMessage]}.items()},
        "ask": pipeline(("ask", lambda _: {"log": [interrupt("Which?")]})),
    }


shared, desk = desks(build)


@pytest.fixture
def http(desk):
    return desk.server.http(desk.key)


def start(http, graph, input, key=None, **more):
    headers = {"Idempotency-Key": key} if key else {}
    return http.post("/v1/runs", json={"graph": graph, "input": input, "wait": True, **more}, headers=headers).json()


def test_each_way_of_declaring_a_graph_tells_its_input(http):
    def told(name):
        it = http.get("/v1/graphs/input", params={"graph": name}).json()
        schema = it["input_schema"]
        fields = schema and (list(schema["properties"]) if "properties" in schema else schema["type"])
        return it["messages"], fields, schema and schema.get("required"), it["is_partial"]

    expected = {
        "Joke": (None, ["topic", "joke"], ["topic", "joke"], True),
        "Invoice": (None, ["total", "note"], ["total"], False),
        "Trip": (None, ["city", "nights"], ["city"], False),
        "Support": ("in_state", ["customer"], ["customer"], True),
        "Loose": ("in_state", None, None, True),
        "Notes": (None, ["messages"], ["messages"], True),
        "apart": (None, ["topic", "mood"], ["topic"], False),
        "factory": (None, ["total", "note"], ["total"], False),
        "agent": ("in_state", None, None, False),
        "topic": (None, ["topic", "mood"], ["topic"], False),
        "text": (None, "string", None, False),
        "turns": ("whole_input", None, None, False),
    }
    assert {name: told(name) for name in expected} == expected
    assert http.get("/v1/graphs/input?graph=apart").json()["context_schema"]["required"] == ["city"]
    assert http.get("/v1/graphs/input?graph=nothing").status_code == 404


@on_both_databases
def test_conversations_are_the_callers_own_by_their_first_request(desk, http):
    olga = desk.server.http(desk.server.key("olga", "operator", tenant=desk.tenant))
    bob = desk.server.http(desk.server.key("bob", tenant=desk.tenant))
    chat = start(http, "agent", {"messages": ["Where is my lamp?"]})
    start(http, "ask", {"log": []})
    last = start(http, "agent", {"messages": ["And my chair?"]}, thread=chat["thread"])

    first = http.get("/v1/conversations", params={"limit": 1}).json()
    second = http.get("/v1/conversations", params={"limit": 1, "cursor": first["next"]}).json()

    assert [(it["request"], it["last_run"]) for it in first["items"]] == [("Where is my lamp?", last["id"])]
    assert ([(it["graph"], it["status"]) for it in second["items"]], second["next"]) == ([("ask", "waiting")], None)
    assert [it.get("/v1/conversations").json()["items"] for it in (olga, bob)] == [[], []]
    one = {"thread": chat["thread"]}
    assert olga.get("/v1/conversations", params=one).json()["items"] == first["items"]
    assert bob.get("/v1/conversations", params=one).status_code == 403


@on_both_databases
@pytest.mark.parametrize("graph", ["ask", "Joke"])
def test_of_two_starts_that_saw_the_same_last_run_one_is_made_and_its_retry_finds_it(http, graph):
    input = {"log": []} if graph == "ask" else {"topic": "cats"}
    seen = start(http, graph, input)
    terms = {"thread": seen["thread"], "last_run": seen["id"], "supersede": True}

    replies = dict(zip("ab", race(*(lambda it=it: start(http, graph, input, it, **terms) for it in "ab")), strict=True))

    [(key, made)] = [(key, it) for key, it in replies.items() if "id" in it]
    assert {it.get("code") for it in replies.values()} == {None, "thread_moved"}
    assert start(http, graph, input, key, **terms)["id"] == made["id"]
    assert len(http.get("/v1/runs").json()["items"]) == 2
