"""An idle stream reads nothing, and is woken all the same by what nobody announces."""

import time
from contextlib import ExitStack, closing
from threading import Event

import pytest
from sqlalchemy import select

from counterfoil import wait_for
from counterfoil.core.errors import Unavailable
from counterfoil.engine.watcher import Watcher
from counterfoil.server.auth.authentication import Caller
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.db.notify import Notifications
from counterfoil.store.streams import topics
from tests.support.agents import pipeline
from tests.support.service import eventually


def waiting():
    return pipeline(("wait", lambda _: {"log": [wait_for("go")]}))


def counting(service, graph):
    """Tell the service of each of the watcher's polls, and of each reading for a stream."""
    read, require_key = topics.read, Caller.require_key

    def poll(tx, topics):
        if not all(it.is_urgent for it in topics):  # It is no quick poll of a few.
            service.send("poll")
        return read(tx, topics)

    topics.read, Caller.require_key = poll, lambda *given: (service.send("read"), require_key(*given))
    return graph


def open_each_kind(stack, server, key, join, status="waiting"):
    """Return the thread of a quiet run, the lines of each kind of stream on it, and a socket that follows it."""
    sdk, socket = server.sdk(key), join(server, key)
    thread = sdk.threads.create()["thread_id"]
    run = sdk.runs.create(thread, "agent", input={"log": []})["run_id"]
    socket.ask("subscribe", thread=thread)
    socket.ask("watch_inbox")
    socket.until("run", status=status)
    paths = f"/threads/{thread}/runs/{run}/stream", f"/threads/{thread}/runs/{run}/join", f"/threads/{thread}/stream"
    replies = (server.http(key).stream("GET", path) for path in (*paths, f"/v1/events/stream?thread={thread}"))
    return thread, [stack.enter_context(it).iter_lines() for it in replies], socket


@pytest.mark.parametrize(("status", "ending"), [("waiting", "revoked_at"), ("running", "expires_at")])
def test_idle_streams_read_nothing_until_their_key_ends(serve, service, join, status, ending):
    def build():
        return counting(service, waiting() if status == "waiting" else pipeline(("work", lambda _: Event().wait())))

    server = serve(build)

    def is_quiet():
        return [it["what"] for it in service.requests()][-4:] == ["poll"] * 4

    with ExitStack() as stack:
        _, streams, socket = open_each_kind(stack, server, server.key("alice"), join, status)
        eventually(is_quiet)
        server.write(lambda tx: tx.execute(schema.keys.update().values({ending: tx.now})))

        code = "key_expired" if ending == "expires_at" else "unauthenticated"
        assert [code in "".join(lines) for lines in streams] == [True] * 4
        assert socket.close_code() == 4401


def test_streams_notice_another_process_though_every_notification_is_lost(serve, join):
    def unheard():
        Notifications.tell = lambda *_: None
        return waiting()

    reader, driver = serve(unheard), serve(unheard)
    key = reader.key("alice")
    with ExitStack() as stack:
        thread, streams, socket = open_each_kind(stack, reader, key, join)
        driver.http(key).post(f"/v1/threads/{thread}/signals/go", json={"value": "Gone"}).raise_for_status()

        for lines, expected in zip(streams, ["Gone", "Gone", "Gone", "run.succeeded"], strict=True):
            assert any(expected in line for line in lines)
        assert socket.until("run_ended")["status"] == "succeeded"


def test_a_thread_stays_followed_while_its_follower_is_idle(serve, join):
    server = serve(waiting)
    socket = join(server)
    socket.ask("subscribe", thread=socket.ask("start", graph="agent", input={"log": []})["thread"])
    socket.until("run", status="waiting")

    server.write(lambda tx: tx.execute(schema.threads.update().values(followed_until=1)))

    eventually(lambda: server.write(lambda tx: tx.all(select(schema.threads.c.followed_until))[0][0] > 1))


def test_a_poll_that_fails_wakes_its_streams_and_is_not_repeated_quickly(sqlite_db):
    def fail(*_):
        raise Unavailable("It is away.")

    began, woken_at = time.monotonic(), []
    with closing(Database(engines.parse(sqlite_db), 10)) as db, closing(Watcher(db, list)) as watcher:
        watcher.add(topics.Topic("subject", fail, "key"), lambda: woken_at.append(time.monotonic()))
        eventually(lambda: len(woken_at) >= 4)

    assert woken_at[3] - began > 1
