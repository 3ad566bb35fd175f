"""A stream's storage grows with its content, and a reader is given each whole state and reply all the same."""

import itertools
import json
import operator
import secrets
from collections import Counter
from typing import Annotated, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessageChunk, ChatMessageChunk, message_chunk_to_message
from langchain_core.tools import tool
from langgraph.channels import UntrackedValue
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from sqlalchemy import func, select

from counterfoil.core.stream import TOKENS, Deltas, Part
from counterfoil.core.tokens import Token, packed
from counterfoil.graph.streaming import sdk_json
from counterfoil.graph.streaming.sdk_recorder import MODES
from counterfoil.server.sdk.frames import Cursor, Frames, event
from counterfoil.store import schema
from counterfoil.store.state import checkpoints
from tests.support import fans
from tests.support.agents import agent, call, pipeline
from tests.support.server import HELLO


def stored_bytes(server):
    return server.write(lambda tx: tx.all(select(func.sum(func.length(schema.stream.c.data))))[0][0])


def test_a_long_reply_is_stored_in_step_with_its_length(serve):
    words = [f"word{number:05}" for number in range(600)]
    server = serve(lambda: agent([], " ".join(words)))

    stream = list(server.sdk().runs.stream(None, "agent", input=HELLO, stream_mode=["messages", "messages-tuple"]))

    assert stream[-1].data[0]["content"].split() == words
    assert stored_bytes(server) < 150 * len(words)


def test_a_large_value_is_not_stored_again_with_each_state(serve):
    class State(TypedDict):
        before: int
        log: Annotated[list, operator.add]
        after: Annotated[int, UntrackedValue(int)]

    def step(state):
        return {"before": len(state["log"]), "log": [{"text": "More"}], "after": len(state["log"])}

    image = {"image": secrets.token_hex(100_000)}
    steps = [(f"step{number}", step) for number in range(20)]
    server = serve(lambda: StateGraph(State).add_sequence(steps).add_edge(START, "step0").compile())
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]

    stream = list(sdk.runs.stream(thread, "agent", input={"log": [image]}))

    assert [it.data for it in stream[2:]] == [
        {"before": count, "log": [image, *[{"text": "More"}] * count], "after": count} for count in range(1, 21)
    ]
    assert stored_bytes(server) < 2.1 * len(image["image"])
    server.write(lambda tx: checkpoints.delete_all(tx, tx.first(schema.threads.select()).id))
    assert list(sdk.runs.join_stream(thread, stream[0].data["run_id"])) == stream


def test_no_mode_stores_the_conversation_again_at_each_step(serve_on, sqlite_db):
    turns, size = 12, 40_000

    def build():
        @tool
        def read() -> str:
            """Read a page."""
            return secrets.token_hex(size // 2)

        return agent([read], *[call("read")] * turns)

    server = serve_on(sqlite_db, build)
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    sdk.runs.join(thread, sdk.runs.create(thread, "agent", input=HELLO, stream_mode=MODES)["run_id"])

    stored = Counter()
    for row in server.write(lambda tx: tx.all(schema.stream.select())):
        stored[row.kind.partition(".")[0]] += len(row.data) / (turns * size)
    assert stored.keys() >= {"values", "updates", "messages", "tasks", "checkpoints", "debug", "events", "tools"}
    assert {mode: times for mode, times in stored.items() if times > 4.5} == {}


def test_interrupts_that_are_answered_one_by_one_are_stored_once(serve):
    count, size = 12, 5000
    server = serve(lambda: fans.sends(lambda item: interrupt(item * size), "abcdefghijkl")[0])
    sdk = server.sdk()
    thread, options = sdk.threads.create()["thread_id"], {"stream_mode": ["values", "updates"]}

    streams = [list(sdk.runs.stream(thread, "agent", input={"log": []}, **options))]
    while waiting := streams[-1][-1].data.get("__interrupt__"):
        resume = {waiting[len(waiting) // 2]["id"]: "Yes"}
        streams.append(list(sdk.runs.stream(thread, "agent", command={"resume": resume}, **options)))

    outcomes = server.write(lambda tx: [row.outcome for row in tx.all(select(schema.legs.c.outcome))])
    assert len(json.dumps(outcomes)) + stored_bytes(server) < 3 * count * size
    for left, stream in zip(range(count, 0, -1), streams, strict=False):
        run, shown = stream[0].data["run_id"], stream[-1].data["__interrupt__"]
        assert (len(shown), sdk.runs.join(thread, run)["__interrupt__"]) == (left, shown)
        assert list(sdk.runs.join_stream(thread, run)) == stream


def test_a_reader_who_is_far_behind_gets_the_latest_sum_of_a_long_reply():
    chunk = sdk_json.dumps([AIMessageChunk("word ", id="reply"), {}])
    rows = (packed(Token(first + it, "messages.chunk", chunk) for it in range(500)) for first in range(1, 3000, 500))
    parts = [Part("leg", TOKENS, row, seq=seq) for seq, row in enumerate(rows, 1)]

    sums = b"".join(Frames(Cursor(0), lambda _: True).of(parts)).split(b"data: ")[1:]

    assert [it.count(b"word") for it in sums] == [*range(1, 1001), 1500, 2000, 2500, 3000]


def test_a_reader_who_rejoins_gets_whole_replies_and_states_from_any_cursor(serve):
    def build():
        inner = agent([], "One two three", "One two three")
        ask = "ask", lambda _: {"messages": [interrupt("Well?")]}
        return pipeline(("inner", inner), ask, state=inner.builder.state_schema)

    sdk = serve(build).sdk()
    thread = sdk.threads.create()["thread_id"]
    options = {"stream_mode": ["values", "messages", "messages-tuple"], "stream_subgraphs": True}
    list(sdk.runs.stream(thread, "agent", input=HELLO, **options))
    list(sdk.runs.stream(thread, "agent", command={"resume": "Yes"}, **options))
    stream = list(sdk.runs.stream(thread, "agent", input=HELLO, **options))

    assert [it.data[0]["content"] for it in stream if "partial" in it.event][:3] == [
        "One ",
        "One two ",
        "One two three",
    ]
    assert stream[-1].data.keys() == {"messages", "__interrupt__"}
    for cut, part in enumerate(stream, 1):
        assert list(sdk.runs.join_stream(thread, stream[0].data["run_id"], last_event_id=part.id)) == stream[cut:]
        of_thread = sdk.threads.join_stream(thread, last_event_id=part.id)
        assert list(itertools.islice(of_thread, len(stream) - cut)) == stream[cut:]
        of_thread.close()


def calling(**given):
    return AIMessageChunk("", tool_call_chunks=[{"index": 0, **given}])


@pytest.mark.parametrize(
    "chunks",
    [
        [calling(name="refund", id="1", args=""), calling(args='{"order": "A'), calling(args='1", "cents": 5.50}')],
        [AIMessageChunk("", tool_calls=[{"name": "refund", "id": "1", "args": {"a": 1}}]), AIMessageChunk("é")],
        [AIMessageChunk([{"type": "thinking", "thinking": it, "index": 0}]) for it in ("Hm", "m")],
        [AIMessageChunk("", usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3})] * 2,
        [ChatMessageChunk(it, role="critic") for it in ("No", "!")],
    ],
    ids=["tool call in pieces", "whole tool call", "blocks", "usage", "another class"],
)
def test_a_reader_adds_chunks_up_as_langchain_does(chunks):
    chunks = [it.model_copy(update={"id": "reply"}) for it in chunks]
    parts = [Part("leg", "messages.chunk", sdk_json.dumps([it, {}]), seq=seq) for seq, it in enumerate(chunks, 1)]

    wholes = [sdk_json.dumps([message_chunk_to_message(it)]) for it in itertools.accumulate(chunks)]
    expected = b"".join(event("messages/partial", it, seq) for seq, it in enumerate(wholes, 1))
    assert b"".join(Frames(Cursor(0), lambda _: True).of(parts)) == expected


PIECES = st.lists(st.sampled_from(["", "a", ',"', "+", "b" * 200, "c" * 300, {"d": "é", "e": [1, 2]}]), max_size=8)


@given(st.lists(st.tuples(st.sampled_from(["values", "values|a:1", "values|b:2", "custom"]), PIECES)))
def test_any_parts_are_unpacked_to_the_bytes_that_were_packed(parts):
    writer, reader = Deltas(), Deltas()
    for kind, value in parts:
        data = json.dumps(value, separators=",:").encode()
        stored = writer.pack(kind, data)
        assert (reader.unpack(kind, stored), len(stored) <= len(data)) == (data, True)
