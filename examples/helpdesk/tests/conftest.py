"""One real help desk for all the tests: Django, the agent service and the catcher, with the models mocked at HTTP."""

import functools
import json
import os
import sqlite3
import threading
from contextlib import closing

import launch
import pytest
from people import PATIENCE, Person

from counterfoil.testing import Provider, Reply


class Models:
    """Triage drafts a reply about refunds and searches for the rest. The writer quotes the first article."""

    def __init__(self):
        self.may_write = threading.Event()

    def __call__(self, request):
        tools = [it["function"]["name"] for it in request["tools"]]
        if "draft" in tools:
            if "Break the model" in json.dumps(request["messages"][-1]):
                return Reply(status=400)
            is_refund = "refund" in json.dumps(request["messages"][-1])
            return Reply(calls=[("draft", {"query": "refunds"}) if is_refund else ("search", {"query": "tracking"})])
        self.may_write.wait(PATIENCE)
        instructions = next(it["content"] for it in reversed(request["messages"]) if it["role"] == "system")
        article = json.loads(instructions.rpartition("\n")[2])["articles"][0]
        quote = {"article": article["title"], "text": article["body"].partition("\n")[0]}
        return Reply(calls=[(tools[0], {"kind": "answer", "text": quote["text"], "quotes": [quote]})])


@pytest.fixture(scope="session")
def models():
    return Models()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def running(data, models):
    # Nothing of the developer's environment is passed on, so no key or address of theirs can be used.
    with Provider(models) as provider, launch.running(data, {"PATH": os.environ["PATH"], **provider.env}) as desk:
        yield desk


@pytest.fixture
def desk(running, models):
    models.may_write.set()
    running.catcher.mailbox.clear()
    yield running
    models.may_write.set()
    running.revive()


@pytest.fixture(scope="session")
def log_in(running):
    @functools.cache
    def log_in(name):
        person = Person(running)
        person.do("/session", username=name, password=running.password)
        return person

    return log_in


@pytest.fixture
def alice(desk, log_in):
    return log_in("alice")


@pytest.fixture
def sam(desk, log_in):
    return log_in("sam")


@pytest.fixture
def add_answered(desk, data):
    """Adds rows to Alice's list for the length of a test. Each real ticket would be a run."""

    def execute(statement, times=1):
        with closing(sqlite3.connect(data / "django.db", timeout=PATIENCE)) as db, db:
            db.executemany(statement, [()] * times)

    yield functools.partial(
        execute,
        "INSERT INTO desk_ticket (customer_id, subject, state, closed_after, cursor, run_id, run_status) "
        "SELECT id, 'Filler', 'answered', 0, 0, '', '' FROM desk_user WHERE username = 'alice'",
    )
    execute("DELETE FROM desk_ticket WHERE subject = 'Filler'")


@pytest.fixture
def on_next_mail(desk, monkeypatch):
    """Calls a function when the catcher has stored the next mail, and has yet to tell the sender so."""
    waiting, store = [], desk.catcher.handle_DATA

    async def handle(server, session, envelope):
        answer = await store(server, session, envelope)
        if waiting:
            waiting.pop()(server)
        return answer

    monkeypatch.setattr(desk.catcher, "handle_DATA", handle)
    return waiting.append
