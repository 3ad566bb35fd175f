"""The graphs that both servers run. They import nothing of Counterfoil, and are the same on every run."""

import asyncio
import json
import operator
import re
import threading
from collections import deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, TypedDict
from uuid import UUID

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.config import get_store, get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, Field, SecretStr


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: Any


def chain(*nodes, state=State, **options):
    return StateGraph(state, **options).add_sequence(nodes).add_edge(START, nodes[0][0]).compile()


def note(name):
    async def node(state):
        get_stream_writer()({"in": name})
        return {"log": [name]}

    return name, node


async def ask(state):
    return {"log": [interrupt({"question": "Which?"})]}


async def hold(state):
    """Wait until the script makes the file that `value` names."""
    if state.get("value"):
        Path(f"{state['value']}.reached").touch()  # noqa: ASYNC240
        while not Path(state["value"]).exists():  # noqa: ASYNC240
            await asyncio.sleep(0.05)
    return {"log": ["held"]}


async def fail(state):
    raise {"value": ValueError, "os": OSError}[state.get("value", "value")]("no such order")


plain = chain(note("first"), note("second"))
nested = chain(note("outer"), ("inner", chain(note("middle"), ("deep", plain))))
asking = chain(note("first"), ("ask", ask), note("last"))
asking_inside = chain(note("outer"), ("inner", asking))
asking_both = (
    StateGraph(State).add_node("a", ask).add_node("b", ask).add_edge(START, "a").add_edge(START, "b").compile()
)
held = chain(note("first"), ("hold", hold))
failing = chain(note("first"), ("fail", fail))
looping = StateGraph(State).add_node(*note("again")).add_edge(START, "again").add_edge("again", "again").compile()
sending = (
    StateGraph(State)
    .add_node(*note("each"))
    .add_conditional_edges(START, lambda state: [Send("each", {"value": 1})], ["each"])
    .compile()
)


@task
async def double(number):
    return 2 * number


@entrypoint()
async def functional(given: dict):
    return {"doubled": await double(given["value"])}


class Question(BaseModel):
    question: str


class Answer(BaseModel):
    answer: str = ""


class Working(Question, Answer):
    notes: str = ""


typed = chain(
    ("answer", lambda state: {"answer": state.question.upper(), "notes": "private"}),
    state=Working,
    input_schema=Question,
    output_schema=Answer,
)


class Model(BaseChatModel):
    """Calls `weather`, and then repeats its result word by word."""

    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _stream(self, messages, stop=None, run_manager=None, **options):
        if messages[-1].type == "tool":
            chunks = [AIMessageChunk(word) for word in re.findall(r"\S+\s*", messages[-1].text)]
        else:
            pieces = [{"name": "weather", "id": f"call_{len(messages)}", "args": '{"city": '}, {"args": '"Oslo"}'}]
            chunks = [AIMessageChunk("", tool_call_chunks=[{"index": 0, **piece}]) for piece in pieces]
        return (ChatGenerationChunk(message=chunk) for chunk in chunks)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return generate_from_stream(self._stream(messages))


@tool
def weather(city: str) -> str:
    """Tell a city's weather."""
    return f"Rain in {city}"


agent = create_agent(Model(), [weather])
reviewed = create_agent(Model(), [weather], middleware=[HumanInTheLoopMiddleware({"weather": True})])
team = chain(("agent", agent), ("sign", lambda state: {"messages": [AIMessage("Bye")]}), state=MessagesState)


@dataclass
class Context:
    colour: str = "none"
    size: int = 0


async def look(state, config: RunnableConfig, runtime: Runtime[Context]):
    """Return what a graph can learn of its run. LangGraph's own keys are the same on any server."""
    settings = {key: it for key, it in config["configurable"].items() if not key.startswith(("__", "checkpoint_"))}
    user, info = settings.pop("langgraph_auth_user", None), runtime.server_info
    user = user if user and user.identity else None
    seen = {
        "configurable": settings,
        "metadata": {key: it for key, it in config["metadata"].items() if not key.startswith("__")},
        "context": runtime.context,
        "tags": config.get("tags"),
        "recursion_limit": config.get("recursion_limit"),
        "user": user and [user.identity, user["team"], user.display_name, user.is_authenticated, user.permissions],
        "server": info and [info.assistant_id, info.graph_id, user and info.user.identity],
    }
    return {"value": json.loads(json.dumps(seen, default=str))}


looking = chain(("look", look), context_schema=Context)


def factory(config: RunnableConfig):
    return chain(note(config["configurable"].get("node", "default")))


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    HIGH = 3


class Order(BaseModel):
    total: Decimal = Field(serialization_alias="sum")
    at: datetime
    photo: bytes


@dataclass
class Parcel:
    weight: Decimal
    tags: set


Point = namedtuple("Point", "x y")
NOON = datetime(2001, 2, 3, 12, 0, 0, 500, UTC)
ODD = {
    "bytes": [b"\xfb\xff\xfe", b""],
    "numbers": [Decimal("10.50"), Decimal(7), Decimal("1E+3"), 2**63 - 1, 1e-7, 1e22, 1.0],
    "not_numbers": [float("nan"), float("inf"), Decimal("NaN")],
    "collections": [{1}, frozenset({"a"}), deque([1, 2]), (1, 2), Point(1, 2)],
    "times": [NOON, NOON.replace(tzinfo=None), NOON.astimezone(timezone(timedelta(hours=2))), date(2001, 2, 3)],
    "durations": [timedelta(days=1, milliseconds=500), time(1, 2, 3), UTC],
    "names": [UUID(int=5), Colour.RED, Level.HIGH, Path("a/b"), re.compile("a+")],
    "addresses": [ip_address("192.0.2.1"), ip_network("2001:db8::/32")],
    "keys": {1: "int", 2.5: "float", None: "none", False: "bool", Colour.RED: "enum", date(2001, 2, 3): "date"},
    "models": [Order(total=Decimal("1.5"), at=NOON, photo=b"\xff"), Parcel(Decimal("2.5"), {"x"})],
    "text": ["é😀", "a\r\nb\u2028c", "data: x\n\n", "<script>"],
    "surrogate": ["half \ud83d of an emoji", b"\xff"],
    "nul": "a\x00b",
    "long_integer": 2**70,
    "errors": [ValueError("told"), KeyError("key"), OSError("not told")],
    "steering": [Send("node", {"a": 1}), Command(goto="node", update={"a": 1})],
    "opaque": [threading.Lock(), SecretStr("hidden"), int, 1j, range(2)],
}


async def show(state):
    """Put one of the odd values where the input says."""
    kind, place = state["value"]
    if place == "custom":
        get_stream_writer()({"odd": ODD[kind]})
    elif place == "interrupt":
        interrupt(ODD[kind])
    elif place == "store":
        await get_store().aput(("odd",), kind, {"odd": ODD[kind]}, index=False)
    return {"value": ODD[kind] if place == "state" else None}


async def remember(state):
    store, namespace = get_store(), (state["value"],)
    await store.aput(namespace, "from_graph", {"text": "likes tea"})
    found = await store.asearch(namespace, query="peanuts", limit=1)
    return {"log": [(await store.aget(namespace, "from_client")).value, [item.key for item in found]]}


def embed(texts):
    return [[0.1 + text.count(word) for word in ("peanuts", "tea", "rain")] for text in texts]


odd = chain(("show", show))
remembering = chain(("remember", remember))
