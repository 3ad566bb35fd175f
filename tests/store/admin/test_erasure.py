"""Erasure: the text goes, from the tables and from the file, and the business key stays used."""

import os
import random
import sqlite3
from contextlib import closing

import pytest
from fastmcp import Client, FastMCP

from counterfoil import (
    App,
    Applied,
    Conflict,
    Declined,
    Forbidden,
    InvalidInput,
    NotFound,
    Principal,
    Unavailable,
    govern,
)
from counterfoil.mcp import wire
from counterfoil.runtime.admin import erase
from counterfoil.runtime.telemetry import traces
from counterfoil.store import schema
from counterfoil.store.admin import erase_thread, erasure
from counterfoil.store.db import engines
from counterfoil.store.effects import ledger
from counterfoil.store.encryption import cipher
from counterfoil.store.runs import threads
from counterfoil.store.streams import outbox
from tests.cli.command import Project
from tests.store.marked import (
    MARK,
    begin,
    columns_with,
    desk,
    die_at_commit,
    fill,
    fill_through_server,
    is_in_files,
    opened,
    operator,
)
from tests.support.agents import ALICE, HELLO, OPERATOR, agent, call, tool_messages
from tests.support.effects import make_mail, make_refund
from tests.support.processes import Process

USER = Principal(f"{MARK}@example.com")


def is_gone(db, word=MARK):
    assert columns_with(db, word) == set()
    return not is_in_files(db, word)


def test_erasure_has_decided_on_every_table_and_payload_column():
    """A new one belongs in `store/admin/erase_thread.py` or `store/admin/erasure.py`, and then here."""
    deleted = "checkpoints blobs writes replies stream legs spans questions calls labels memories crons spending "
    deleted += "assistants assistant_versions children wait_calls signals early_completions undo_lists sessions"
    no_text = "policies endpoints workers vault erasures gaps settings waits embedders references channels spent_keys"
    redacted = {
        "threads": "metadata",
        "runs": "request_digest input settings models error begun_elsewhere request",  # begun_elsewhere has only ids.
        "effects": "key idempotency_key arguments arguments_digest facts amount charge result packed_result error "
        "literal_key summary asked edited_digest reference",
        "approvals": "budget fingerprint why already_sent reason former_arguments former_summary decisions void_reason",
        "deciders": "",
        "events": "data",
        "outbox": "data",
        "keys": "",
    }
    tables = {name.removeprefix("cf_"): table for name, table in schema.metadata.tables.items()}

    others = tables.keys() - {*deleted.split(), *no_text.split()}
    assert {name: " ".join(it.name for it in schema.encrypted_in(tables[name])) for name in others} == redacted


@pytest.mark.parametrize("kind", ["thread", "user", "tenant"])
def test_the_text_is_gone_and_the_key_cannot_pay_again(db, service, make_app, monkeypatch, kind):
    monkeypatch.setenv("COUNTERFOIL_TRACE_CONTENT", "true")
    with opened(db) as database:
        database.write(lambda tx: outbox.subscribe(tx, ["https://example.com/hook"]))  # No server is there to send.
    app, owner = make_app(desk(service)), ALICE if kind == "thread" else USER
    bystander = Principal("bob", "another matter" if kind == "tenant" else "default")
    kept, run = fill(app, "bystander", bystander), fill(app, MARK, owner, thread=f"t-{MARK}")
    waiting = begin(app, f"{MARK}-2", owner, thread=run.thread)
    app.start({"log": [MARK]}, by=owner, thread=run.thread, supersede=True, wait=False)
    before = app.events(run.thread, by=owner)
    assert len(columns_with(db)) >= 20
    assert is_in_files(db) == db.startswith("sqlite")

    done = app.erase(**{kind: {"thread": run.thread, "user": owner.id, "tenant": "default"}[kind]}, by=OPERATOR)

    assert is_gone(db)
    assert (done.kind, done.by, done.threads, done.finished_at > done.started_at) == (kind, "olga", 1, True)
    assert (app.run(kept.id, by=bystander), "memories.value" in columns_with(db, "bystander")) == (kept, True)
    stub = app.run(run.id, by=OPERATOR)
    assert [(it.name, it.status, it.arguments, it.result) for it in stub.effects] == [
        ("pay", "committed", {}, None),
        ("mail", "failed", {}, None),
    ]
    assert [it.status for it in app.runs(by=OPERATOR, thread=stub.thread)] == ["cancelled", "cancelled", "failed"]
    assert (stub.requester == "alice", len(app.approvals(by=OPERATOR, thread=stub.thread))) == (kind == "thread", 2)
    with opened(db) as database:
        assert database.read(lambda tx: erasure.listing(tx, "default", 9)) == [done]
        assert database.read(lambda tx: traces.read(tx, [run.id]))
        rows = database.read(lambda tx: tx.all(schema.events.select().where(schema.events.c.kind == "thread.erased")))
    assert [(row.seq, row.data["by"]) for row in rows] == [(len(before) + 3, "olga")]
    with pytest.raises(Conflict):
        app.approve(waiting.approvals[0].id, by=OPERATOR)
    with pytest.raises(Conflict):
        app.retry(run.id, by=OPERATOR)
    with pytest.raises(Conflict, match="has since been erased"):
        begin(app, MARK, owner, thread=run.thread)
    again = app.start({"log": [MARK]}, by=owner, thread=run.thread)
    assert (again.output["log"][1], again.approvals, service.count()) == ("erased", [], 2)


def test_an_agents_messages_and_tool_calls_go_too(db, service, make_app, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_TRACE_CONTENT", "true")
    app = make_app(agent([make_refund(service)], call("refund", id=MARK, order=MARK, cents=5), MARK))
    run = app.start({"messages": [("user", MARK)]})
    app.fork(run.thread, app.history(run.thread)[-2].id)
    assert "calls.tool_call_id" in columns_with(db)

    app.erase(thread=run.thread, by=OPERATOR)

    assert is_gone(db)
    assert ("erased" in tool_messages(app.start(HELLO))[0].text, service.count()) == (True, 1)


def test_rows_that_moved_between_pages_leave_no_copy_in_the_file(sqlite_db):
    with opened(sqlite_db) as database:

        def write(tx):
            names = [f"{MARK}-{n}" if n % 10 == 0 else f"other-{n}" for n in range(100)]
            ids = [threads.create(tx, Principal(name.split("-")[0]), name, {}).id for name in names]
            chance = random.Random(0)  # Pages split unevenly, so this fails without VACUUM even under `secure_delete`.
            for at in chance.choices(range(100), k=20_000):
                tx.emit(ids[at], None, "noted", said=names[at] + "." * chance.randrange(200))

        database.write(write)

        assert erase.erase(database, "user", MARK, OPERATOR).threads == 10
        assert is_gone(sqlite_db)


def test_a_reader_that_keeps_the_old_text_in_the_wal_is_reported(sqlite_db, service, monkeypatch):
    monkeypatch.setattr("counterfoil.store.db.sqlite_file._BUSY_SECONDS", 0.1)
    with App(desk(service), sqlite_db) as app, closing(sqlite3.connect(engines.parse(sqlite_db).database)) as reader:
        fill(app, MARK, USER)
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM cf_runs").fetchall()
        with pytest.raises(Unavailable, match="still hold the old text"):
            app.erase(user=USER.id, by=OPERATOR)
        reader.rollback()

        assert (app.erase(user=USER.id, by=OPERATOR).threads, is_gone(sqlite_db)) == (1, True)


def test_what_a_server_stores_goes_too_while_it_runs(db, service, serve, tmp_path):
    server = serve(lambda: desk(service))
    key, others = server.key(USER.id, "operator"), server.key("olga", "operator")
    thread, _ = fill_through_server(server, MARK, key)
    server.http(others).post(f"/threads/{thread}/copy").raise_for_status()
    assert columns_with(db) >= {
        *("threads.metadata", "stream.data", "legs.options", "legs.request", "crons.payload", "crons.caller"),
        *("assistants.content", "assistant_versions.content", "memories.value", "keys.user"),
    }
    command = Project(tmp_path)
    command("erase", "user", USER.id, "--db", db).refuses(2, "--yes")
    command("erase", "user", USER.id, "--yes", COUNTERFOIL_URL=server.url).refuses(2, "only on a database")
    command("erase", "thread", "nameless", "--db", db, "--yes").refuses(4, "no thread")

    done = command("erase", "user", USER.id, "--db", db, "--yes", "--json").json()

    assert (done["threads"], len(done["cancelled"]), is_gone(db)) == (3, 1, True)
    assert done["subject"] in command("erase", "list", "--db", db).exits(0).out
    assert server.http(key).get("/v1/runs").status_code == 401
    for path in ("runs", f"runs/{done['cancelled'][0]}", "approvals?status=void", "effects"):
        assert server.http(others).get(f"/v1/{path}").status_code == 200
    for place in (["--db", db], ["--url", server.url]):
        shown = command("show", done["cancelled"][0], *place, COUNTERFOIL_API_KEY=others)
        assert "approval.void" in shown.exits(0).out
    assert "Traceback" not in server.log


def test_a_thread_with_an_effect_in_doubt_is_left_until_that_is_settled(db, service, make_app):
    def lost():
        raise TimeoutError

    app = make_app(agent([make_refund(service, then=lost)], call("refund", order=MARK, cents=5)))
    doubtful = app.start(HELLO, by=USER)
    app.start({"messages": [("user", "another matter")]}, by=USER, wait=False)
    [effect] = doubtful.effects

    with pytest.raises(Conflict, match=effect.id) as caught:
        app.erase(user=USER.id, by=OPERATOR)

    assert (caught.value.code, app.run(doubtful.id, by=USER), is_gone(db, "another matter")) == (
        "effects_open",
        doubtful,
        True,
    )
    app.resolve(effect.id, Declined(MARK), by=OPERATOR, reason=MARK)
    assert app.erase(user=USER.id, by=OPERATOR).threads == 2
    with opened(db) as database:
        database.write(lambda tx: ledger.commit(tx, ledger.get(tx, effect.id), ledger.Receipt(MARK)))  # A late one.
    assert is_gone(db)
    with pytest.raises(Conflict):
        app.resolve(effect.id, Applied({"said": MARK}), by=OPERATOR)


def test_a_run_that_is_under_way_can_write_and_send_no_more(db, service, make_app, hooks):
    app = make_app(agent([make_refund(service)], call("refund", order=MARK, cents=5)))
    hooks.append(lambda point: point == "effect.starting" and app.erase(thread="t", by=OPERATOR))

    run = app.start({"messages": [("user", MARK)]}, thread="t")

    assert (run.status, service.count(), is_gone(db)) == ("cancelled", 0, True)


@pytest.mark.parametrize("kind", ["thread", "user", "tenant"])
def test_an_erasure_that_is_killed_again_and_again_is_finished_by_the_next(db, service, make_app, monkeypatch, kind):
    keys = cipher.new_key() if kind == "tenant" else ""
    monkeypatch.setenv(cipher.VARIABLE, keys)
    app, owner = make_app(desk(service)), ALICE if kind == "thread" else USER
    name = {"thread": MARK, "user": owner.id, "tenant": "default"}[kind]
    fill(app, MARK, owner, thread=MARK)
    begin(app, f"{MARK}-2", owner, thread=MARK if kind == "thread" else None)

    def work(commits):
        os.environ[cipher.VARIABLE], erase_thread.ROWS = keys, 12
        with opened(db) as database:
            die_at_commit(database, commits)
            return erase.erase(database, kind, name, OPERATOR)

    for kills, commits in enumerate(range(1, 99, 2)):  # noqa: B007
        survived, done = Process(lambda commits=commits: work(commits)).outcome()
        if survived:
            break
        assert (app.start({"log": [MARK]}).approvals, service.count()) == ([], 1)

    assert (kills >= 3, done.threads) == (True, {"thread": 1, "user": 2, "tenant": 2 + kills}[kind])
    app.erase(user="local", by=OPERATOR)
    assert is_gone(db)


async def test_a_client_whose_call_was_erased_is_not_told_that_nothing_was_done(db, service):
    server = FastMCP("shop", tools=[make_mail(service)])
    govern(server, db, principal=lambda _: USER)

    async with Client(server) as client:
        await client.call_tool_mcp("mail", {"to": MARK}, meta={wire.KEY: MARK})
        with opened(db) as database:
            erase.erase(database, "user", USER.id, OPERATOR)
        assert is_gone(db)
        again = await client.call_tool_mcp("mail", {"to": MARK}, meta={wire.KEY: MARK})

    assert (again.meta[wire.OUTCOME], service.count()) == ({"status": "unknown", "code": "erased"}, 1)


def test_only_an_operator_of_the_tenant_may_erase(service, make_app):
    app = make_app(desk(service))
    run = begin(app, MARK, ALICE, thread="t")

    for error, asked in [
        (Forbidden, {"thread": "t", "by": ALICE}),
        (Forbidden, {"user": "alice"}),
        (Forbidden, {"tenant": "default", "by": operator("another matter")}),
        (NotFound, {"thread": "t", "by": operator("another matter")}),
        (InvalidInput, {"by": OPERATOR}),
        (InvalidInput, {"user": "", "by": OPERATOR}),
        (InvalidInput, {"thread": "t", "user": "alice", "by": OPERATOR}),
    ]:
        with pytest.raises(error):
            app.erase(**asked)

    assert app.erase(user="alice", by=operator("another matter")).threads == 0
    assert app.run(run.id, by=ALICE) == run
