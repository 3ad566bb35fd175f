"""SQLite's files: who may read them, what happens when they vanish, and how the WAL is checkpointed."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import text

from counterfoil import App, Conflict, Unavailable
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.cli.command import Project
from tests.keeping.whole import back_up, restore
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.processes import Process
from tests.support.service import eventually

MEGABYTE = 1 << 20


def paying(service, before=lambda: None):
    refund = make_refund(service)

    def pay(state):
        before()
        refund(state["log"][0], 5)

    return pipeline(pay)


def path_of(db):
    return Path(engines.parse(db).database)


def files_of(path):
    return sorted(path.parent.glob(f"{path.name}*"))


def delete_all(path, older):
    for suffix in ("", "-wal", "-shm"):
        os.remove(f"{path}{suffix}")


MISHAPS = {
    "all deleted": delete_all,
    "main file deleted": lambda path, older: path.unlink(),
    "WAL deleted": lambda path, older: os.remove(f"{path}-wal"),
    "index deleted": lambda path, older: os.remove(f"{path}-shm"),
    "folder moved": lambda path, older: path.parent.rename(path.parent.with_name("previous")),
    "older copy moved over it": lambda path, older: older.replace(path),
    "older copy copied over it": lambda path, older: shutil.copyfile(older, path),
    "emptied": lambda path, older: os.truncate(path, 0),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_no_effect_starts_once_the_file_is_gone(tmp_path, service, mishap, caplog):
    path, older, due = tmp_path / "release" / "desk.db", tmp_path / "older.db", []
    path.parent.mkdir()
    graph = paying(service, before=lambda: due and due.pop()(path, older))
    with App(graph, path) as app:
        app.start({"log": ["A1"]})
    shutil.copy(path, older)

    with App(graph, path) as app:
        assert app.start({"log": ["A2"]}).status == "succeeded"
        due.append(MISHAPS[mishap])
        for order in ("A3", "A4"):  # One in mid-run, and one afterwards.
            with pytest.raises(Unavailable, match="while this process had it open") as refused:
                app.start({"log": [order]})
            assert refused.value.code == "database_replaced"

    assert service.count() == 2
    assert caplog.text.count("while this process had it open") == 1


def test_an_older_copy_that_is_put_in_its_place_is_refused_until_it_is_restored(tmp_path, service):
    path, older = tmp_path / "desk.db", tmp_path / "older.db"

    def pay(order):
        with App(paying(service), path) as app:
            return app.start({"log": [order]}).status

    pay("A1")
    shutil.copy(path, older)
    pay("A2")
    shutil.copy(older, path)

    with pytest.raises(Conflict, match="db restore --in-place") as refused:
        pay("A2")
    assert (refused.value.code, service.count()) == ("database_went_back", 2)
    Project(tmp_path)("db", "restore", "--in-place", "--db", "desk.db").exits(0)
    assert (pay("A1"), service.count()) == ("succeeded", 2)

    path.unlink()  # Starting afresh is no going back.
    assert pay("A3") == "succeeded"


def test_a_server_is_not_ready_while_its_file_is_away(serve_on, sqlite_db, service):
    server, path = serve_on(sqlite_db, lambda: paying(service)), path_of(sqlite_db)
    http = server.http()

    def state():
        run = http.post("/v1/runs", json={"input": {"log": ["A1"]}, "wait": True})
        return http.get("/ok").status_code, http.get("/ready").status_code, run.is_success, service.count()

    away = path.rename(path.with_name("away"))
    assert state() == (200, 503, False, 0)
    assert not path.exists()
    away.rename(path)
    assert state() == (200, 200, True, 1)


def test_a_deleted_file_is_not_made_anew_after_a_fork(tmp_path, service):
    def work():
        with App(paying(service), tmp_path / "desk.db") as app:
            app.start({"log": ["A1"]})
            if (child := os.fork()) == 0:  # The parent closes its connection for this, and opens another.
                os._exit(0)
            os.waitpid(child, 0)
            assert app.start({"log": ["A2"]}).status == "succeeded"
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            (tmp_path / "desk.db").unlink()
            with pytest.raises(Unavailable, match="deleted"):
                app.start({"log": ["A1"]})

    Process(work).result()

    assert (service.count(), (tmp_path / "desk.db").exists()) == (2, False)


def test_a_process_whose_lock_file_was_deleted_is_not_left_for_dead(sqlite_db):
    with App({}, sqlite_db) as first, App({}, sqlite_db) as second:
        first.runs(), second.runs()
        ours, theirs = first._app._worker.owner, second._app._worker.owner
        folder = Path(f"{path_of(sqlite_db)}-owners")

        for lock in folder.glob("*.lock"):
            lock.unlink()

        eventually(lambda: not theirs.has_died(ours.id), 10)


@pytest.fixture
def lax_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(*paths):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.usefixtures("lax_umask")
def test_new_files_are_for_their_owner_alone(tmp_path, service):
    path = tmp_path / "desk.db"
    with App(paying(service), path) as app:
        app.start({"log": ["A1"]})
        [lock] = Path(f"{path}-owners").glob("*.lock")
        assert modes(*files_of(path), lock) == {
            **dict.fromkeys(["desk.db", "desk.db-wal", "desk.db-shm", lock.name], 0o600),
            "desk.db-owners": 0o700,
        }

    backup = back_up(path, tmp_path / "monday.backup")
    restore(backup, tmp_path / "restored.db")
    Project(tmp_path)("audit", "audit.csv", "--db", "desk.db")

    assert set(modes(backup, tmp_path / "restored.db", tmp_path / "audit.csv").values()) == {0o600}


def test_a_file_that_was_shared_with_a_group_stays_shared(sqlite_db):
    path = path_of(sqlite_db)
    path.chmod(0o660)

    with App({}, sqlite_db) as app:
        app.runs()
        [lock] = Path(f"{path}-owners").glob("*.lock")

        assert sorted(modes(*files_of(path), lock).values()) == [0o660] * 4 + [0o770]


def test_a_sqlite_that_is_too_old_is_refused_before_anything_is_created(sqlite_db, tmp_path, monkeypatch):
    backup, new = back_up(sqlite_db, tmp_path / "monday.backup"), tmp_path / "new.db"
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")

    for attempt in (App({}, new).runs, lambda: restore(backup, new)):
        with pytest.raises(Unavailable, match=r"has SQLite 3\.34\.1.*needs 3\.35") as refused:
            attempt()
        assert refused.value.code == "old_sqlite"

    assert files_of(new) == []


def fill(db, megabytes):
    db.write(lambda tx: tx.execute(text("CREATE TABLE IF NOT EXISTS filler (data BLOB)")))
    for _ in range(megabytes):
        db.write(lambda tx: tx.execute(text(f"INSERT INTO filler VALUES (zeroblob({MEGABYTE}))")))


def test_the_wal_is_checkpointed_only_while_no_other_connection_can_commit(sqlite_db, monkeypatch):
    path, connect, others_found = path_of(sqlite_db), sqlite3.connect, []

    def try_to_write(statement):
        if "wal_checkpoint(" in statement:
            with closing(connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    others_found.append("free")
                except sqlite3.OperationalError as error:
                    others_found.append(error.sqlite_errorname)

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with closing(Database(engines.parse(sqlite_db), 10)) as db:
        fill(db, 20)

        assert db.read(lambda tx: tx.first(text("PRAGMA wal_autocheckpoint"))[0]) == 0
        assert set(others_found) == {"SQLITE_BUSY"}
        assert len(others_found) < 10
        assert os.path.getsize(f"{path}-wal") < 6 * MEGABYTE < 15 * MEGABYTE < path.stat().st_size


def test_the_wal_shrinks_again_after_a_long_reader(sqlite_db):
    path = path_of(sqlite_db)
    with closing(Database(engines.parse(sqlite_db), 10)) as db:
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM cf_version").fetchall()
            fill(db, 10)
            assert os.path.getsize(f"{path}-wal") > 10 * MEGABYTE

        fill(db, 4)

        assert os.path.getsize(f"{path}-wal") < 6 * MEGABYTE


def test_processes_that_checkpoint_by_turns_keep_every_commit(sqlite_db, service):
    def work():
        with closing(Database(engines.parse(sqlite_db), 10)) as db:
            service.wait("go")
            fill(db, 12)

    writers = [Process(work) for _ in range(3)]
    service.signal("go")
    for writer in writers:
        writer.result()

    with closing(sqlite3.connect(path_of(sqlite_db))) as reader:
        assert reader.execute("SELECT count(*) FROM filler").fetchall() == [(36,)]
        assert reader.execute("PRAGMA quick_check").fetchall() == [("ok",)]
