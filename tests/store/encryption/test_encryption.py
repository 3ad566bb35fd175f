"""Encryption at rest: what is sealed, keys that are missing, and rotation."""

import os
import threading

import pytest
from fastmcp import Client, FastMCP
from sqlalchemy import LargeBinary, Text, create_engine, text

from counterfoil import App, Conflict, CounterfoilError, InvalidInput, Unavailable, govern
from counterfoil.core.action import Action, Site, identity
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher, keyring, rotation
from counterfoil.store.encryption.cipher import VARIABLE
from counterfoil.store.runs import queries
from counterfoil.store.schema import Enumerated
from counterfoil.store.schema.columns import Json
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
    stored,
)
from tests.support.agents import ALICE, OPERATOR, agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.processes import Process

OLD, NEW = cipher.new_key(), cipher.new_key()
READABLE = {"runs.request_id", "memories.namespace", "memories.key"}


def id_of(key):
    return key.split("_")[1]


@pytest.fixture
def holding(db, service, make_app, monkeypatch):
    """An app that has been opened with these keys. They stay in the environment."""

    def holding(*keys, graph=None):
        monkeypatch.setenv(VARIABLE, ",".join(keys))
        app = make_app(graph or desk(service))
        app.runs()
        return app

    return holding


def rotate(db):
    with opened(db) as database:
        return rotation.rotate(database)


def in_use(db):
    with opened(db, as_stored=True) as database:
        return set(database.read(rotation.census))


def test_every_column_that_could_hold_a_payload_is_sealed_or_known_not_to():
    columns = (column for table in schema.metadata.tables.values() for column in table.c)

    assert {str(it).removeprefix("cf_") for it in columns if isinstance(it.type, Json | LargeBinary)} == {
        *("threads.ancestors", "runs.roles", "runs.usage", "runs.carried", "approvals.roles", "approvals.approved_by"),
        *("runs.undo_on", "runs.undoing", "runs.parent", "runs.forked_from", "undo_lists.effect_ids"),
        *("approvals.editable", "approvals.tools"),
        "wait_calls.callers",  # Names of functions, line numbers and digests of code.
        *("keys.roles", "sessions.roles", "workers.graphs", "vault.in_use", "vault.retired"),
        "channels.route",  # The operator's names of tenants and roles.
        "memories.floats",  # Empty wherever there is a key: see tests/store/state/test_vectors.py.
    }


def test_every_plain_text_column_is_of_a_kind_that_the_docs_call_readable():
    """A new one that holds what people write must be encrypted, or named in the pages on encryption and erasure."""
    people = "starter requester decided_by answered_by erased_by opener creator user written_by completed_by person"
    chosen = "tenant name subject request_id traceparent namespace key url schedule timezone"
    from_code = "graph version shape origin node ns path task_path scope unsettled_under channel role account"
    from_code += " text mode policy_mode host"
    ours = "status kind ending holder sender ticket lineage replaces shown_at stamp current hash policy_hash identity"
    ours += " digest id state doubt folded same_as rest_of_node embedder asked key_digest content"
    ours += " undoes undone_by void_cause"
    ours += " problem sign_in provider_session"
    from_code += " call"
    names = {
        it.name for table in schema.metadata.tables.values() for it in table.c if isinstance(it.type, Text | Enumerated)
    }

    assert {it for it in names if not it.endswith("_id")} | {"request_id"} == {
        *f"{people} {chosen} {from_code} {ours}".split()
    }


def test_payloads_are_unreadable_and_runs_go_on(db, service, holding, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_TRACE_CONTENT", "true")
    plain = holding()
    fill(plain, "control", ALICE)
    begin(plain, "control-2", ALICE)
    assert columns_with(db, "control") - READABLE >= {
        "runs.request",
        *("checkpoints.body", "blobs.data", "writes.value", "runs.settings", "runs.error", "events.data", "spans.data"),
        *("effects.key", "effects.arguments", "effects.error", "approvals.reason", "questions.value"),
        *("questions.answer", "memories.value", "approvals.decisions", "effects.packed_result"),
    }

    app = holding(NEW)
    run = fill(app, MARK, ALICE)

    assert columns_with(db) == READABLE
    assert not is_in_files(db, f"fail {MARK}")
    assert (run.effects[0].result, run.error.message) == ((MARK, "paid"), f"ValueError: fail {MARK}")
    for word in (MARK, "control"):  # Whether its effect is from before or after the key.
        again = app.start({"log": [word]}, by=ALICE)
        assert (again.output["log"][1], service.count()) == ("paid", 2)
    with opened(db) as database:
        marked = [it.id for it in app.effects(by=OPERATOR) if MARK in str(it.arguments)]
        for part, ids in ((MARK[2:].upper(), marked), (run.effects[0].idempotency_key[:12], [run.effects[0].id])):
            asked = {"status": None, "thread": None, "limit": 9, "search": part}
            found = database.read(lambda tx, asked=asked: queries.listing(tx, queries.EffectDetails, OPERATOR, **asked))
            assert [row.id for row in found] == ids != []
    unkeyed = identity("default", "", Action("pay", MARK, {}, ""), Site(""), 0)
    assert not columns_with(db, unkeyed)


def test_what_only_a_server_stores_is_sealed_too(db, service, serve, monkeypatch):
    monkeypatch.setenv(VARIABLE, NEW)
    rotate(db)

    def graphs():
        refunds = agent([make_refund(service)], call("refund", id=MARK, order=f"{MARK}-2", cents=5), MARK)
        return {"agent": desk(service), "plain": refunds}

    server = serve(graphs, env={VARIABLE: NEW, "COUNTERFOIL_TRACE_CONTENT": "true"})
    key = server.key("alice", "operator")

    thread, copy = fill_through_server(server, MARK, key)

    sdk = server.sdk(key)
    assert MARK in str(sdk.runs.wait(None, "plain", input={"messages": [["user", MARK]]}))  # Answered from memory.
    assert (columns_with(db), is_in_files(db), in_use(db)) == (set(), False, {id_of(NEW)})
    assert {it["thread_id"] for it in sdk.threads.search(metadata={"said": MARK})} == {thread, copy}
    assert sdk.threads.get_state(copy)["values"] == {"log": [MARK]}
    assert sdk.store.search_items(["notes"], filter={"said": MARK})["items"][0]["key"] == "one"


async def test_the_name_of_a_served_calls_thread_confirms_no_guess_at_its_arguments(service, tmp_path):
    async def thread_in(db):
        server = FastMCP("shop", tools=[make_refund(service)])
        govern(server, db, principal=lambda _: ALICE)
        async with Client(server) as client:
            for _ in range(2):
                await client.call_tool("refund", {"order": "A1", "cents": 5})
        [name] = (value for column, value in stored(db) if column == "threads.name")
        return name

    assert await thread_in(f"sqlite:///{tmp_path}/ours.db") != await thread_in(f"sqlite:///{tmp_path}/guessed.db")


def test_a_missing_or_wrong_key_is_refused_on_opening_and_changes_nothing(db, holding):
    first = holding(OLD)
    run = begin(first, MARK, ALICE)
    first.close()
    before = sorted(map(repr, stored(db)))

    for keys in ([], [NEW], ["none"]):
        with pytest.raises(Unavailable, match=f"encrypted with the key {id_of(OLD)}") as caught:
            holding(*keys)
        assert (caught.value.code, NEW in str(caught.value)) == ("encryption_key_missing", False)
    for typed in (OLD[:-1], OLD[:20] + OLD[20:].swapcase(), "hunter2"):
        with pytest.raises(InvalidInput, match="Entry 2") as caught:
            holding(NEW, typed)
        assert typed not in str(caught.value)
    holding(NEW, OLD).approvals()  # Only reading, it does not impose its first key on others.

    assert sorted(map(repr, stored(db))) == before
    assert holding(f" {OLD}\r\n").approve(run.approvals[0].id, by=ALICE).questions


def test_a_process_that_is_left_without_the_key_writes_nothing_and_fails_no_run(db, holding):
    reached, go = threading.Event(), threading.Event()

    def slow(state):
        reached.set()
        assert go.wait(30)
        return {"log": [MARK]}

    stale, errors = holding(graph=pipeline(slow)), []

    def drive():
        with pytest.raises(Unavailable) as caught:
            stale.start({"log": []}, durability="sync")
        errors.append(caught.value.code)

    driver = threading.Thread(target=drive)
    driver.start()
    assert reached.wait(30)
    keyed = holding(NEW, graph=pipeline(slow))
    rotate(db)
    go.set()
    driver.join()

    with pytest.raises(Unavailable, match="has no key"):
        stale.start({"log": [MARK]})
    assert (errors, columns_with(db), in_use(db)) == (["encryption_key_missing"], set(), {id_of(NEW)})
    stale.close()
    with opened(db) as database:  # On PostgreSQL its lease would otherwise have to lapse.
        database.write(lambda tx: tx.execute(schema.threads.update().values(lease_until=0)))
    [run] = keyed.recover()
    assert (run.status, run.output) == ("succeeded", {"log": [MARK]})


def test_a_server_without_the_key_is_not_ready_and_does_not_start(db, service, serve, monkeypatch):
    server = serve(lambda: desk(service))
    assert server.http().get("/ready").status_code == 200
    monkeypatch.setenv(VARIABLE, NEW)

    rotate(db)

    assert server.http().get("/ready").status_code == 503
    with pytest.raises(ChildProcessError, match=f"encrypted with the key {id_of(NEW)}, and this process has only"):
        server.restart(env={VARIABLE: OLD})
    server.start(env={VARIABLE: NEW})
    assert (server.http().get("/ready").status_code, in_use(db)) == (200, {id_of(NEW)})


def test_a_write_that_began_before_the_key_came_is_not_left_plain(postgres_db, monkeypatch):
    begun, go = threading.Event(), threading.Event()

    def write(tx):
        row = {"tenant": "t", "id": "a", "version": 1, "content": MARK, "created_at": tx.now}
        tx.append(schema.assistant_versions, [row])
        begun.set()
        go.wait(1)  # Only a rotation that does not wait for this can end it sooner.

    with opened(postgres_db) as keyless:
        writer = threading.Thread(target=keyless.write, args=[write])
        writer.start()
        assert begun.wait(30)
        monkeypatch.setenv(VARIABLE, NEW)
        rotate(postgres_db)
        go.set()
        writer.join()

    assert columns_with(postgres_db) == set()


def test_rotating_beside_live_traffic_from_plain_to_one_key_to_another_and_back(db, service, holding, monkeypatch):
    monkeypatch.setattr(rotation, "ROWS", 25)
    app = holding("none", OLD, NEW)  # Started before any of it, and never again.
    waiting, stop, done = begin(app, MARK, ALICE), threading.Event(), []
    assert in_use(db) == {"none"}

    def traffic():
        while not stop.wait(0.2 if done else 0):
            done.append(fill(app, f"{MARK}-{len(done)}", ALICE))
        done.append("stopped")

    live = threading.Thread(target=traffic)
    live.start()
    try:
        for keys in ([OLD], [NEW, OLD]):
            monkeypatch.setenv(VARIABLE, ",".join(keys))
            rotate(db)
            assert in_use(db) == {id_of(keys[0])}
    finally:
        stop.set()
        live.join()

    assert (done[-1], in_use(db), columns_with(db)) == ("stopped", {id_of(NEW)}, READABLE)
    assert not is_in_files(db, f"fail {MARK}")
    fill(holding(OLD, NEW), "late", ALICE)  # A retired key does not come back by being first.
    assert in_use(db) == {id_of(NEW)}
    assert holding(NEW).approve(waiting.approvals[0].id, by=ALICE).questions
    monkeypatch.setenv(VARIABLE, f"none,{NEW}")
    rotate(db)
    sent = service.count()
    assert (holding().start({"log": [MARK]}).output["log"][1], service.count()) == ("paid", sent)


def test_a_rotation_that_is_killed_loses_nothing_and_is_finished_by_the_next(db, service, holding):
    app = holding(OLD)
    rotate(db)
    failed, waiting = fill(app, MARK, ALICE), begin(app, "second", ALICE)
    history, failed = app.history(failed.thread, by=ALICE), app.run(failed.id, by=ALICE)
    app.close()

    def work():
        os.environ[VARIABLE], rotation.ROWS = f"{NEW},{OLD}", 10
        with opened(db) as database:
            die_at_commit(database, 5)
            rotation.rotate(database)

    for _ in range(2):
        assert Process(work).outcome() == (False, None)
        assert in_use(db) == {id_of(OLD), id_of(NEW)}
        with pytest.raises(Unavailable, match=id_of(OLD)):
            holding(NEW)
        assert holding(NEW, OLD).history(failed.thread, by=ALICE) == history

    assert rotate(db)[0] == id_of(NEW)
    app = holding(NEW)
    assert (app.history(failed.thread, by=ALICE), app.run(failed.id, by=ALICE)) == (history, failed)
    assert (app.approve(waiting.approvals[0].id, by=ALICE).status, service.count()) == ("waiting", 2)


def test_damage_is_named(db, holding):
    run = fill(holding(NEW), MARK, ALICE)
    engine = create_engine(engines.parse(db), isolation_level="AUTOCOMMIT")

    with engine.connect() as connection:
        connection.execute(text("UPDATE cf_effects SET arguments = substr(arguments, 1, 9) || substr(arguments, 14)"))
        with pytest.raises(CounterfoilError, match="altered or damaged"):
            holding(NEW).run(run.id, by=ALICE)
        connection.execute(text("DELETE FROM cf_vault"))
        with pytest.raises(Conflict, match="would be sent again"):
            holding(NEW)
    engine.dispose()


def test_a_new_database_begins_with_the_first_key(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, NEW)
    with App({}, db := f"sqlite:///{tmp_path}/new.db") as app:
        app.runs()

    with opened(db, as_stored=True) as database:
        assert database.read(keyring.state).in_use == [id_of(NEW)]


def test_the_commands(db, holding, tmp_path):
    fill(holding(), MARK, ALICE)
    command = Project(tmp_path)
    command.env["COUNTERFOIL_DB"] = db
    key = command("encryption", "new-key").exits(0).out.strip()
    command("encryption", "rotate").refuses(2, "is not set")
    command.write(".env", f"{VARIABLE}={key}\n")

    assert f"under the key {id_of(key)}" in command("encryption", "rotate").exits(0).out

    command("audit", "audit.jsonl").exits(0)
    assert MARK in (tmp_path / "audit.jsonl").read_text()
    command.write(".env", "")
    [row] = command("encryption", "status", "--json").json()
    assert (row["id"], row["current"], row["held"], row["values"] > 20) == (id_of(key), True, False, True)
    assert id_of(key) in command("encryption", "status").exits(0).out
    command("runs").refuses(6, VARIABLE)
