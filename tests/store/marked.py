"""Putting a marker through every door, and finding where it has been stored."""

import json
import subprocess
import zlib
from contextlib import closing, suppress
from pathlib import Path

from langgraph.config import get_store
from langgraph.types import interrupt
from sqlalchemy import create_engine, inspect, text

from counterfoil import Declined, Principal, current, effect, progress
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.support.agents import pipeline
from tests.support.processes import die

MARK = "zq7secret"


def desk(service):
    """It pays behind an approval, is declined, asks, remembers, and fails."""

    @effect(key="{order}", approve=True, amount=lambda order: len(order))
    def pay(order: str):
        service.send("pay", current().idempotency_key, order=order)
        return order, "paid"

    @effect(key=None)
    def mail(to: str) -> dict:
        raise Declined(f"No such address: {to}", code=to)

    def act(state):
        word = state["log"][-1]
        progress(word)
        try:
            return {"log": [pay(word)[1], word * 400]}
        except Declined as refusal:
            return {"log": [refusal.code, refusal.message]}

    def write(state):
        with suppress(Declined):
            mail(state["log"][0])
        get_store().put(("notes", state["log"][0]), state["log"][0], {"note": state["log"][0]})

    def ask(state):
        return {"log": [interrupt(f"More, {state['log'][0]}?")]}

    def fail(state):
        raise ValueError(state["log"][-1])

    return pipeline(act, write, ask, fail)


def begin(app, word, by, thread=None):
    config = {"configurable": {"said": word}, "metadata": {"said": word}}
    return app.start(
        {"log": [word]}, by=by, thread=thread, request_id=f"r-{word}", context={"said": word}, config=config
    )


def fill(app, word, by, thread=None):
    """Leaves a failed run behind it."""
    run = app.approve(begin(app, word, by, thread).approvals[0].id, by=by, reason=word)
    run = app.answer(run.questions[0].id, f"fail {word}", by=by)
    assert (run.status, [it.status for it in run.effects]) == ("failed", ["committed", "failed"])
    return run


def operator(tenant="default"):
    return Principal("olga", tenant, {"operator"})


def stored(db):
    """Each value of each table as it is stored, those of DBOS too, with its column."""
    engine = create_engine(engines.parse(db))
    with engine.connect() as connection:
        seen = inspect(connection)
        for schema in set(seen.get_schema_names()) - {"information_schema"}:
            for table in seen.get_table_names(schema):
                for row in connection.execute(text(f'SELECT * FROM "{schema}"."{table}"')).mappings():
                    yield from ((f"{table.removeprefix('cf_')}.{name}", value) for name, value in row.items())
    engine.dispose()


def columns_with(db, word=MARK):
    def as_bytes(value):
        with suppress(zlib.error, TypeError):
            return zlib.decompress(value)
        return value if isinstance(value, bytes) else json.dumps(value, default=str).encode()

    return {column for column, value in stored(db) if word.encode() in as_bytes(value)}


def is_in_files(db, word=MARK):
    """Read by another process, since closing a file would drop this one's locks on it."""
    if not db.startswith("sqlite"):
        return False
    file = Path(engines.parse(db).database)
    files = [it for it in file.parent.glob(f"{file.name}*") if it.is_file()]
    return word.encode() in subprocess.run(["cat", *files], capture_output=True, check=True).stdout


def opened(db, **options):
    return closing(Database(engines.parse(db), 10, **options))


def die_at_commit(database, number):
    commits = iter(range(1, number + 1))
    database.on_commit.append(lambda _: next(commits) == number and die())


def fill_through_server(server, word, key):
    """What only a server stores. Returns the names of a thread that waits, and of its copy."""
    sdk = server.sdk(key)
    said = {"said": word}
    assistant = sdk.assistants.create("agent", config={"configurable": said}, metadata=said)["assistant_id"]
    thread = sdk.threads.create(metadata=said)["thread_id"]
    list(sdk.runs.stream(thread, assistant, input={"log": [word]}, metadata=said, stream_mode=["values", "updates"]))
    copy = server.http(key).post(f"/threads/{thread}/copy").raise_for_status().json()["thread_id"]
    sdk.runs.create(copy, assistant, input={"log": [word]}, after_seconds=3600)
    sdk.crons.create(assistant, schedule="0 0 1 1 *", input={"log": [word]}, metadata=said)
    sdk.store.put_item(["notes"], "one", said)
    return thread, copy
