"""`stream`, and reading or following a thread's events."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langgraph.config import get_stream_writer

from counterfoil import App, InvalidInput, Run
from counterfoil.core.tokens import Token, packed
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store import schema
from counterfoil.store.streams import stream_parts
from counterfoil.store.streams.events import with_tokens
from counterfoil.testing import Provider
from tests.support.agents import HELLO, agent, call, pipeline
from tests.support.effects import make_mail
from tests.support.processes import Process, die, killed
from tests.support.providers import chat_openai
from tests.support.service import eventually
from tests.support.stalling import Stall, words

DUE = call("mail", to="ann")


def test_a_stream_has_langgraphs_own_parts_and_then_the_run(make_app):
    def report(_):
        get_stream_writer()("half way")
        return {"log": ["done"]}

    graph = pipeline(("inner", pipeline(report)))
    options = {"stream_mode": ["updates", "custom"], "subgraphs": True}

    *parts, run = make_app(graph).stream({"log": []}, **options)

    def essence(parts):
        return [(part["type"], len(part["ns"]), part["data"]) for part in parts]

    assert essence(parts) == essence(graph.stream({"log": []}, version="v2", **options))
    assert (isinstance(run, Run), run.output) == (True, {"log": ["done"]})


def test_tokens_stream_and_a_pause_ends_the_stream(make_app, service):
    app = make_app({"talk": agent([], "One two three"), "mail": agent([make_mail(service, approve=True)], DUE)})

    *parts, _ = app.stream(HELLO, graph="talk", stream_mode="messages")
    *updates, run = app.stream(HELLO, graph="mail")

    assert [part["data"][0].content for part in parts][:3] == ["One ", "two ", "three"]
    assert updates[-1]["data"]["__interrupt__"][0].id == run.approvals[0].id
    with pytest.raises(InvalidInput, match="stream_mode"):
        next(app.stream(HELLO, graph="talk", stream_mode="tokens"))


def test_leaving_a_stream_early_cancels_nothing(db, service):
    graph = agent([make_mail(service, then=lambda: service.wait("left"))], DUE)

    with App(graph, db) as app:
        parts = app.stream(HELLO)
        next(parts)
        parts.close()
        service.signal("left")

    with App(graph, db) as app:
        assert [run.status for run in app.runs()] == ["succeeded"]


def test_events_tell_the_story_and_can_be_read_from_any_cursor(make_app, service):
    app = make_app(agent([make_mail(service, approve=True)], DUE))
    run = app.approve(app.start(HELLO).approvals[0].id, reason="Fine")

    events = app.events(run.thread)

    assert [event.data["node"] if event.kind == "step" else event.kind for event in events] == [
        *("run.accepted", "run.started", "model", "effect.proposed", "approval.requested", "run.waiting"),
        *("approval.approved", "run.queued", "run.started", "effect.started", "effect.committed", "tools"),
        *("model", "run.succeeded"),
    ]
    assert [app.events(run.thread, after=seq) for seq in range(16)] == [events[seq:] for seq in range(16)]


def test_events_of_parallel_branches_have_no_gaps(make_app, service):
    app = make_app(agent([make_mail(service)], [call("mail", to=str(n)) for n in range(40)]))

    events = app.events(app.start(HELLO).thread)

    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert sum(event.kind == "effect.committed" for event in events) == service.count() == 40


def test_following_gives_the_events_and_tokens_of_another_process(db, make_app):
    def graph():
        return agent([], "One two three")

    app = make_app(graph())
    thread = app.start(HELLO, wait=False).thread
    followed = app.events(thread, follow=True)
    events = [next(followed)]

    with Process(lambda: App(graph(), db).recover()):
        events += itertools.takewhile(lambda event: event.kind != "run.succeeded", followed)

    assert "".join(event.data["text"] for event in events if event.kind == "token") == "One two three"
    assert [event for event in events if event.kind != "token"] == app.events(thread)[:-1]
    assert [kind for kind, _ in itertools.groupby(event.kind for event in events)][-2:] == ["token", "step"]


def test_a_stream_that_takes_up_a_killed_run_removes_its_unfinished_reply(sqlite_db, service):
    old, new = words("old", 9), words("new", 3)
    with Provider("".join(old), "".join(new)) as provider:
        url = provider.url

        def stream():
            with App(create_agent(chat_openai(url, callbacks=[Stall(service)])), sqlite_db) as app:
                yield from app.stream(HELLO, request_id="one", stream_mode="messages")

        def read_until_killed():
            for part in stream():
                if (message := part["data"][0]).content == old[1]:
                    service.send("shown", id=message.id)
                    service.signal("reading")
                if message.content == old[5]:
                    die()

        killed(read_until_killed)
        removal, *rest = (part["data"][0] for part in stream() if not isinstance(part, Run))

    assert (removal.type, [{"id": removal.id}]) == ("remove", service.received("shown"))
    assert [it.content for it in rest if it.content] == new


def test_a_follower_gets_a_backlog_of_tokens_in_pages_and_a_purge_leaves_no_hole(make_app):
    app = make_app(agent([]))
    run, db = app.start(HELLO), worker_of(app).db

    def talk(tx):
        thread = tx.lock(tx.first(schema.threads.select()).id)
        for number in range(1, 251):
            stream_parts.add_for_followers(tx, thread, run.id, packed([Token(number, "token", b"{}")]))
        tx.emit(thread.id, run.id, "progress")
        return with_tokens(tx, thread.id, thread.event_seq - 1, 0)

    def purged(*old):
        db.write(lambda tx: tx.execute(schema.stream.update().where(*old).values(at=1)))
        db.write(stream_parts.purge)
        return db.read(lambda tx: len(tx.all(schema.stream.select())))

    page, has_more = db.write(talk)
    followed = app.events(run.thread, follow=True, after_token=20)
    before = itertools.takewhile(lambda it: it.kind != "progress", followed)

    assert (len(page), has_more) == (100, True)
    assert [it.data["number"] for it in before if it.kind == "token"] == list(range(21, 251))
    assert (purged(schema.stream.c.id < 100), purged()) == (250, 0)


def test_following_ends_when_the_app_closes(make_app):
    app = make_app(agent([]))
    thread, seen = app.start(HELLO).thread, []

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(lambda: seen.extend(app.events(thread, follow=True)))
        eventually(lambda: seen and seen[-1].kind == "run.succeeded")
        app.close()
        following.result(30)

    assert seen == app.events(thread)
