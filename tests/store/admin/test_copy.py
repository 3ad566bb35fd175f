"""`db copy`, from SQLite to PostgreSQL. At no moment may both be usable, or a paused run would pay in each."""

import sqlite3
import time
from contextlib import closing

import pytest

from counterfoil import App, Applied, Conflict, Unavailable
from counterfoil.store.admin import copy_database, copy_rows
from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher
from tests.keeping.whole import APPROVAL, ONLY_IN_FULL, back_up, findings, restore
from tests.store.desk import by_hand, content, desk, dying_at, order
from tests.support.agents import FINANCE, OPERATOR, statuses
from tests.support.processes import Process, killed
from tests.support.service import eventually


@pytest.fixture
def target(postgres):
    """Gives new PostgreSQL databases, with no tables."""
    names = []
    yield lambda options="": names.append(postgres.create(f"template0 {options}")) or postgres.url(names[-1])
    for name in names:
        postgres.drop(name)


def copy(source, target, report=str):
    return copy_database.move(engines.parse(source), engines.parse(target), report)


def refusal(db):
    """The code with which an app is kept out, or None."""
    try:
        with App({}, db) as app:
            app.runs()
    except Conflict as error:
        return error.code


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
def test_each_unfinished_run_finishes_there(sqlite_db, target, service, command, monkeypatch, is_encrypted):
    def graphs():
        return {"desk": desk(service, asks=True, **APPROVAL)}

    def answered(app, name):
        return app.answer(app.start(order(name), thread=name[:7]).questions[0].id, "yes\0").approvals[0].id

    def dies_in_mid_send():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(cipher.VARIABLE, key)
            App(graphs(), sqlite_db, lease=600).approve(flying, by=FINANCE)

    monkeypatch.setenv(cipher.VARIABLE, key := cipher.new_key() if is_encrypted else "")
    with App(graphs(), sqlite_db) as app:
        paid = app.run(app.approve(answered(app, "paid"), by=FINANCE).id)
        pending, flying = answered(app, awkward := "pending \U0001f9fe é top-secret"), answered(app, "flying")
        asking, queued = app.start(order("asking")), app.start(order("queued"), wait=False)
        events = list(app.events("paid"))
    killed(dies_in_mid_send, "effect.sent")

    said = command("db", "copy", new := target(), "--db", sqlite_db, **{cipher.VARIABLE: ""}).exits(0).out  # No key.
    assert "5 threads and 4 unfinished runs" in said
    assert (refusal(sqlite_db), findings(new)) == ("database_moved", {})
    with by_hand(new) as sql:
        assert ("top-secret" in str(sql("SELECT arguments FROM cf_effects").all())) != is_encrypted
    with App(graphs(), new) as app:
        assert (app.run(paid.id).output, list(app.events("paid"))) == (paid.output, events)
        moved = {run.thread: run for run in app.recover()}  # No lease of the dead process is waited for.
        assert statuses(moved["flying"]) == ["unknown"]
        app.resolve(moved["flying"].effects[0].id, Applied({"number": 2}), by=OPERATOR)
        app.approve(pending, by=FINANCE)
        for run in (asking, moved[queued.thread]):
            app.approve(app.answer(run.questions[0].id, "yes").approvals[0].id, by=FINANCE)
        again = app.answer(app.start(order("paid")).questions[0].id, "yes\0")  # Its key is still known.
        assert again.output == paid.output
        assert [run.status for run in app.runs()] == ["succeeded"] * 6
    assert [it["order"] for it in service.received()] == ["paid", "flying", awkward, "asking", "queued"]
    if is_encrypted:
        monkeypatch.delenv(cipher.VARIABLE)
        with pytest.raises(Unavailable, match="encrypted"):
            refusal(new)


@ONLY_IN_FULL
def test_a_server_goes_on_with_its_keys_and_threads(sqlite_db, target, service, serve_on, command):
    def build():
        return desk(service, asks=True)

    old, new = serve_on(sqlite_db, build), target()
    sdk = old.sdk(key := old.key("olga", "operator"))
    sdk.runs.wait(thread := sdk.threads.create()["thread_id"], "agent", input=order())
    command("db", "copy", new, "--db", sqlite_db).refuses(5, "is in use")
    old.kill()
    assert command("db", "copy", new, "--json", "--db", sqlite_db).json() == {"threads": 1, "unfinished_runs": 1}
    sdk = serve_on(new, build).sdk(key)
    assert sdk.runs.wait(thread, "agent", command={"resume": "yes"})["log"][-1] == {"number": 1}
    assert sdk.store.get_item(["orders"], "A1")["value"] == {"seen": True}


@pytest.mark.parametrize(
    ("step", "source_says", "target_says"),
    [
        ("cf_effects", None, None),
        ("retiring the source", None, "copy_unfinished"),
        ("opening the copy", "database_moved", "copy_unfinished"),
    ],
)
def test_killed(sqlite_db, target, service, command, step, source_says, target_says):
    graph, new = desk(service, **APPROVAL), target()
    with App(graph, sqlite_db) as app:
        first, second = app.start(order("first")), app.start(order("second"))
    killed(lambda: copy(sqlite_db, new, dying_at(step)))
    assert (refusal(sqlite_db), refusal(new)) == (source_says, target_says)
    if target_says is None:
        with App(graph, new) as app:
            assert app.runs() == []
    if source_says is None:  # So the rows that had arrived are out of date.
        with App(graph, sqlite_db) as app:
            app.approve(first.approvals[0].id, by=FINANCE)
    command("db", "copy", new, "--db", sqlite_db).exits(0)
    assert (refusal(sqlite_db), content(new)) == ("database_moved", content(sqlite_db))
    with App(graph, new) as app:
        for approval in app.approvals(status="pending", by=OPERATOR):
            app.approve(approval.id, by=FINANCE)
        assert [app.run(run.id).status for run in (first, second)] == ["succeeded"] * 2
    assert service.count() == 2


def test_only_the_copy_that_retired_the_source_can_be_opened(sqlite_db, target):
    abandoned, chosen = target(), target()
    killed(lambda: copy(sqlite_db, abandoned, dying_at("retiring the source")))
    copy(sqlite_db, chosen)
    with pytest.raises(Conflict, match="moved already"):
        copy(sqlite_db, abandoned)
    assert (refusal(abandoned), refusal(chosen)) == ("copy_unfinished", None)


def test_nobody_can_write_to_the_source_meanwhile(sqlite_db, target, service):
    def slowly(step):
        if step == "comparing":
            service.signal("copied")
            service.wait("tried")

    new = target()
    process = Process(lambda: copy(sqlite_db, new, slowly))
    service.wait("copied")
    other = sqlite3.connect(engines.parse(sqlite_db).database, timeout=0)
    with closing(other), pytest.raises(sqlite3.OperationalError, match="locked"):
        other.execute("DELETE FROM cf_workers")
    service.signal("tried")
    process.result()


def test_a_copy_that_differs_does_not_retire_the_source(sqlite_db, target, service, monkeypatch):
    def lossy(source, new, report, transfer=copy_rows.transfer):
        read = transfer(source, new, report)
        new.exec_driver_sql("DELETE FROM cf_memories")
        return read

    with App(desk(service), sqlite_db) as app:
        app.start(order())
    monkeypatch.setattr(copy_rows, "transfer", lossy)
    with pytest.raises(Unavailable, match="cf_memories"):
        copy(sqlite_db, target())
    assert refusal(sqlite_db) is None


def test_the_way_back_has_forgotten_all_since_the_move(sqlite_db, target, service, tmp_path):
    graph = desk(service, dedupe_window=1)
    with App(graph, sqlite_db) as app:
        run = app.start(order(), wait=False)
    copy(sqlite_db, new := target())
    with App(graph, new) as app:
        app.recover()
    time.sleep(1)  # The service's window has closed, though one that began with the backup would be open.
    restore(back_up(sqlite_db, tmp_path / "saved"), back := f"sqlite:///{tmp_path}/back.db")
    with App(graph, back) as app:
        eventually(app.recover)
        assert (statuses(app.run(run.id)), service.count()) == (["unknown"], 1)


def test_refusals_leave_both_as_they_were(sqlite_db, postgres_db, target, service, command, tmp_path):
    for db in (sqlite_db, postgres_db):
        with App(desk(service), db) as app:
            app.start(order("\U0001f9fe"))
    before, new = (content(sqlite_db), content(postgres_db)), target()
    (tmp_path / "notes").write_text("Not a database. " * 100)
    back_up(sqlite_db, tmp_path / "saved")
    command("db", "copy", postgres_db, "--db", sqlite_db).refuses(5, "already holds data")
    command("db", "copy", "sqlite:///other.db", "--db", sqlite_db).refuses(2, "SQLite database to PostgreSQL")
    command("db", "copy", new, "--db", postgres_db).refuses(2, "SQLite database to PostgreSQL")
    command("db", "copy", new, "--db", "notes").refuses(6, "not a database")
    command("db", "copy", new, "--db", "absent.db").refuses(4, "no Counterfoil database")
    command("db", "copy", new, "--db", "saved").refuses(5, "This is a backup")
    command("db", "copy", f"{new}_absent", "--db", sqlite_db).refuses(6, "does not exist")
    for encoding in ("LATIN1", "SQL_ASCII"):
        narrow = target(f"ENCODING '{encoding}'")
        command("db", "copy", narrow, "--db", sqlite_db).refuses(2, "UTF8")
        command("db", "restore", "saved", "--db", narrow).refuses(2, "UTF8")
    assert ((content(sqlite_db), content(postgres_db)), refusal(sqlite_db)) == (before, None)
