"""Tokens are shown before they are stored, and still nobody is shown text twice or with a hole."""

import itertools
import json
from collections import deque
from contextlib import ExitStack

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState

from counterfoil import wait_for
from counterfoil.core.stream import TOKENS
from counterfoil.core.tokens import Audience, Token, TokenCursor, number_of, packed
from counterfoil.gate.leg import active_leg
from counterfoil.store import schema
from counterfoil.testing import Provider
from tests.support.agents import pipeline
from tests.support.providers import chat_openai
from tests.support.server import HELLO
from tests.support.service import eventually
from tests.support.stalling import Stall, words

GREETING, OLD, NEW = words("hey", 3), words("old", 12), words("new", 9)
TUPLES = {"input": HELLO, "stream_mode": "messages-tuple"}
LONG_LEASE = {"COUNTERFOIL_LEASE": "120"}  # It is not renewed while a test holds commits up.


def talking(url, *callbacks):
    model = chat_openai(url, callbacks=[*callbacks])
    nodes = ((name, lambda state: {"messages": [model.invoke(state["messages"])]}) for name in ("greet", "answer"))
    return pipeline(*nodes, state=MessagesState)


def said(stream):
    """The text of each `messages` event, with None for a removal."""
    messages = (part.data[0] for part in stream if part.event == "messages")
    return [it["content"] or None for it in messages if it["content"] or it["type"] == "remove"]


def until(stream, text):
    """Take the parts of a stream up to the first that has this text."""
    taken = []
    while not taken or text not in json.dumps(taken[-1]):
        taken.append(next(stream))
    return taken


def followed(stack, server, thread, **headers):
    """Follow a thread under `/v1`. Yields each event with its id."""
    path = f"/v1/events/stream?thread={thread}"
    lines = stack.enter_context(server.http(**headers).stream("GET", path)).iter_lines()
    fields = (line.partition(": ")[2] for line in lines if line.startswith(("id: ", "data: ")))
    return ({"id": id, **json.loads(next(fields))} for id in fields)


def texts(events):
    return [it["data"].get("text") for it in events if it["kind"] in ("token", "reply.withdrawn")]


@pytest.mark.filterwarnings("ignore:.*attempting reconnect")
def test_every_reader_of_a_reply_that_a_kill_cuts_short_is_told_to_drop_it(serve, service, join):
    with Provider(*map("".join, (GREETING, OLD, NEW))) as provider, ExitStack() as stack:
        url = provider.url
        server = serve(lambda: talking(url, Stall(service)), env=LONG_LEASE)
        sdk, socket = server.sdk(), join(server)
        thread = sdk.threads.create()["thread_id"]
        stack.callback(socket.socket.close)
        socket.ask("subscribe", thread=thread)
        events = followed(stack, server, thread)
        server.write(lambda tx: tx.execute(schema.threads.update().values(followed_until=tx.now + 600)))
        modes = ["values", "messages", "messages-tuple"]
        run = sdk.runs.stream(thread, "agent", input=HELLO, stream_mode=modes)
        of_thread = sdk.threads.join_stream(thread, last_event_id="0")
        readers = run, of_thread, events
        seen = [until(it, OLD[1]) for it in readers]
        socket.until("token", text=OLD[1])
        service.signal("reading")
        streamed, on_thread, told = (so_far + until(it, OLD[5]) for so_far, it in zip(seen, readers, strict=True))
        last = socket.until("token", text=OLD[5])

        server.kill()
        server.write(
            lambda tx: tx.execute(schema.threads.update().values(lease_until=tx.now, followed_until=tx.now + 600))
        )
        server.start()
        lost, run_id = streamed[-1].id, streamed[0].data["run_id"]
        streamed += run  # The SDK rejoins by itself.
        on_thread += until(sdk.threads.join_stream(thread, last_event_id=on_thread[-1].id), "run_done")
        told += until(followed(stack, server, thread, **{"last-event-id": told[-1]["id"]}), "run.succeeded")
        socket = join(server)
        socket.ask("subscribe", thread=thread, cursor=last["seq"], after_token=last["number"])
        socket.until("run_ended")

    for whole in (said(streamed), said(on_thread), texts(told)):
        cut = whole.index(None)  # A seventh token may have come too.
        assert whole[:cut] == [*GREETING, *OLD][:cut]
        assert OLD[5] in whole
        assert whole[cut + 1 :] == NEW
    [old] = {it.data[0]["id"] for it in streamed if it.event == "messages" and "old" in it.data[0]["content"]}
    [withdrawal] = (it for it in streamed if it.event == "withdrawn")
    removals = [(it.event, it.data[0]["id"]) for it in streamed if '"remove"' in json.dumps(it.data)]
    assert (withdrawal.data["messages"], removals) == ([old], [("messages", old), ("messages/complete", old)])
    assert [it.data[0]["content"] for it in streamed if it.event == "messages/partial"][-1] == "".join(NEW)
    assert [it["payload"].get("text") for it in socket.pushed if it["action"] in ("token", "withdrawn")] == [None, *NEW]
    dropped = socket.until("withdrawn")
    assert (dropped["messages"], dropped["attempt"]) == ([last["message"]], last["attempt"])
    assert socket.until("token")["attempt"] > last["attempt"]

    stored, by_id = list(sdk.runs.join_stream(thread, run_id)), {it.id: it for it in streamed}
    assert (len(by_id), lost in {it.id for it in stored}) == (len(streamed), False)
    assert stored == [by_id[it.id] for it in stored]
    assert list(sdk.runs.join_stream(thread, run_id, last_event_id=lost)) == stored[stored.index(withdrawal) :]


def test_a_reply_that_is_replayed_after_a_wait_is_withdrawn_and_said_again(serve_on, sqlite_db):
    with Provider("".join(NEW)) as provider, ExitStack() as stack:
        url = provider.url

        def answer(state):
            reply = chat_openai(url).invoke(state["messages"])
            wait_for("go")
            return {"messages": [reply]}

        server = serve_on(sqlite_db, lambda: pipeline(answer, state=MessagesState))
        sdk = server.sdk()
        thread = sdk.threads.create()["thread_id"]
        events = followed(stack, server, thread)
        server.write(lambda tx: tx.execute(schema.threads.update().values(followed_until=tx.now + 600)))
        run = sdk.runs.stream(thread, "agent", **TUPLES)
        streamed = until(run, "waits")
        server.http().post(f"/v1/threads/{thread}/signals/go", json={}).raise_for_status()

        assert said([*streamed, *run]) == texts(until(events, "run.succeeded")) == [*NEW, None, "".join(NEW)]
        assert len(provider.requests) == 1


def test_tokens_keep_their_places_among_other_parts_and_share_rows(serve_on, sqlite_db, service):
    class Interjecting(BaseCallbackHandler):
        """While nothing can commit, it writes a part that has to commit before it is shown."""

        def on_llm_new_token(self, token, **_):
            if token == OLD[2]:
                service.wait("reading")
                active_leg().journal.flush()
                active_leg().journal._committing.acquire()
            if token == OLD[6]:
                get_stream_writer()("between")
            if token == OLD[11]:
                service.wait("read")
                active_leg().journal._committing.release()

    with Provider(*map("".join, (GREETING, OLD))) as provider:
        url = provider.url
        server = serve_on(sqlite_db, lambda: talking(url, Interjecting()), env=LONG_LEASE)
        sdk = server.sdk()
        thread = sdk.threads.create()["thread_id"]
        run = sdk.runs.stream(thread, "agent", input=HELLO, stream_mode=["messages-tuple", "updates", "custom"])
        live = until(run, OLD[1])
        service.signal("reading")
        live += until(run, OLD[5])
        service.signal("read")
        live += run

    assert said(live) == [*GREETING, *OLD]
    assert live == list(sdk.runs.join_stream(thread, live[0].data["run_id"]))
    rows = server.write(lambda tx: tx.all(schema.stream.select().where(schema.stream.c.kind == TOKENS)))
    assert max(len(list(TokenCursor().from_row(row.data))) for row in rows) >= 3


def test_a_reader_in_another_process_has_the_driver_store_tokens_sooner(serve_on, postgres_db, service):
    class Holding(BaseCallbackHandler):
        raise_error = True

        def on_llm_new_token(self, token, **_):
            if token == OLD[2]:
                service.wait("reading")
                leg = active_leg()
                audience, stale = Audience(leg.run.thread_id, are_followers=False), Token(0, "", b"")
                # Each part is a commit for the other reader to hear of.
                eventually(lambda: get_stream_writer()("Here") or not leg.journal.hand_over(audience, stale))

    with Provider(*map("".join, (GREETING, OLD))) as provider:
        url = provider.url
        driver = serve_on(postgres_db, lambda: talking(url, Holding())).sdk()
        other = serve_on(postgres_db, lambda: talking(url), arguments=["--no-worker"]).sdk()
        thread = driver.threads.create()["thread_id"]
        run = driver.runs.stream(thread, "agent", input=HELLO, stream_mode=["messages-tuple", "custom"])
        here = until(run, OLD[1])
        joined = other.runs.join_stream(thread, here[0].data["run_id"])
        there = until(joined, OLD[1])
        service.signal("reading")

        assert [*here, *run] == (there := [*there, *joined])
    assert said(there) == [*GREETING, *OLD]


def test_a_reader_takes_no_token_from_a_driver_that_has_been_replaced():
    first, second, third = (Token(number_of(2, count), "token", b"") for count in (1, 2, 3))
    cursor, handed = TokenCursor(), deque([second])

    assert list(cursor.from_memory(handed)) == []
    assert list(itertools.chain(cursor.from_row(packed([first])), cursor.from_memory(handed))) == [first, second]
    cursor.interrupt()
    assert list(cursor.from_memory(deque([third]))) == []
