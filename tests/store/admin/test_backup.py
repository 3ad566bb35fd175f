"""The file that `db backup` writes and `db restore` reads."""

import json
import time
import tracemalloc
from itertools import count

import pytest

from counterfoil import App, Conflict, InvalidInput, Unavailable
from counterfoil.store import migrations
from counterfoil.store.encryption import cipher
from tests.keeping.whole import APPROVAL, ONLY_IN_FULL, back_up, findings, restore
from tests.store.desk import by_hand, content, desk, dying_at, order
from tests.support.agents import FINANCE
from tests.support.processes import Process, killed
from tests.support.service import eventually


class TestBackups:
    def test_it_is_one_moment_of_a_running_database(self, db, blank, service, tmp_path):
        with App(desk(service), db) as app:
            app.start(order())
            before = content(db)

            def traffic(table):
                assert app.start(order(table)).status == "succeeded"
                if table == "cf_runs" and db.startswith("postgres"):
                    time.sleep(2.2)  # Longer than the engine lets a transaction sit idle.

            file = back_up(db, tmp_path / "saved", traffic)
        assert content(f"sqlite:///{file}") == before != content(db)
        assert findings(f"sqlite:///{file}") == {}
        assert file.stat().st_mode & 0o077 == 0

    def test_beside_another_process_that_keeps_paying(self, db, blank, service, command):
        def traffic():
            with App(desk(service, lookup=True), db) as app:
                for number in count():
                    app.start(order(str(number)), wait=False)
                    app.recover()

        with Process(traffic):
            eventually(service.count)
            command("db", "backup", "saved", "--db", db).exits(0)
            at_backup = service.count()
            eventually(lambda: service.count() > at_backup + 1)
        command("db", "check", "--db", "saved").exits(0)
        command("db", "restore", "saved", "--db", new := blank()).exits(0)
        with App(desk(service, lookup=True), new) as app:
            app.recover()
            assert {run.status for run in app.runs(limit=1000)} == {"succeeded"}
        paid = [it["order"] for it in service.received()]
        assert len(paid) == len(set(paid))

    def test_either_kind_restores_to_the_other_and_stays_encrypted(
        self, sqlite_db, postgres_db, service, tmp_path, monkeypatch
    ):
        key, graph = cipher.new_key(), desk(service, lookup=True, **APPROVAL)
        monkeypatch.setenv(cipher.VARIABLE, key)
        with App(graph, sqlite_db) as app:
            run = app.start(order("top-secret"))
        with by_hand(sqlite_db) as sql:
            sql("DELETE FROM cf_memories")  # A memory's key is a name, and is not encrypted.
            sql("VACUUM")
        monkeypatch.delenv(cipher.VARIABLE)
        file = back_up(sqlite_db, tmp_path / "first")
        assert b"top-secret" not in file.read_bytes()
        assert findings(f"sqlite:///{file}").keys() == {"payloads", "checkpoints"}
        with pytest.raises(Unavailable, match="encrypted"):
            restore(file, postgres_db)
        monkeypatch.setenv(cipher.VARIABLE, key)
        restore(file, postgres_db)
        restore(second := back_up(postgres_db, tmp_path / "second"), last := f"sqlite:///{tmp_path}/last.db")
        assert b"top-secret" not in second.read_bytes()
        with App(graph, last) as app:
            [waiting] = app.recover()
            assert app.approve(waiting.approvals[0].id, by=FINANCE).id == run.id
        assert service.received() == [{"order": "top-secret"}]

    def test_killed(self, db, blank, service, tmp_path):
        with App(desk(service, **APPROVAL), db) as app:
            app.start(order())
        (folder := tmp_path / "backups").mkdir()
        file, new = folder / "saved", blank()
        killed(lambda: back_up(db, file, dying_at("cf_effects")))
        [leftover] = folder.iterdir()
        assert leftover.name.endswith(".partial")
        with pytest.raises((InvalidInput, Unavailable)):
            restore(leftover, new)
        assert list(folder.iterdir()) == [leftover]
        back_up(db, file)
        assert list(folder.iterdir()) == [file]
        for step in ("cf_effects", "committing"):
            killed(lambda step=step: restore(file, new, dying_at(step)))
            with by_hand(new) as run:
                assert migrations.mark_of(run("SELECT 1").connection) is None
        assert restore(file, new).unknown_effects == 1

    @ONLY_IN_FULL
    def test_memory_is_flat(self, db, blank, tmp_path):
        with by_hand(db) as run:
            for number in range(400):
                row = f"'default', 'n', '{number}', :value, 'me', 0, 0"
                columns = "tenant, namespace, key, value, written_by, created_at, updated_at"
                run(f"INSERT INTO cf_memories ({columns}) VALUES ({row})", value=json.dumps("x" * 100_000))
        tracemalloc.start()
        try:
            restore(back_up(db, tmp_path / "saved"), blank())
            assert tracemalloc.get_traced_memory()[1] < 20e6  # Of 40 MB.
        finally:
            tracemalloc.stop()

    @pytest.mark.parametrize(
        "damage", ["DELETE FROM cf_backup", "UPDATE cf_backup SET sums = '{'", "DELETE FROM cf_runs"], ids=range(3)
    )
    def test_damage_is_blamed_on_the_backup(self, db, blank, service, tmp_path, damage):
        with App(desk(service), db) as app:
            app.start(order())
        with by_hand(file := f"sqlite:///{back_up(db, tmp_path / 'saved')}") as sql:
            sql(damage)
        with pytest.raises(InvalidInput, match="saved is damaged"):
            restore(tmp_path / "saved", blank())
        assert "backup" in findings(file)

    def test_refusals(self, db, blank, service, command, tmp_path):
        with App(desk(service), db) as app:
            app.start(order())
        new, before = blank(), content(db)
        command("db", "backup", "saved", "--db", new).refuses(4, "no Counterfoil database")
        command("db", "backup", "nowhere/saved", "--db", db).refuses(6, "Cannot write")
        assert command("db", "backup", "saved", "--json", "--db", db).json()["rows"] > 10
        command("db", "backup", "saved", "--db", db).refuses(5, "already exists")
        command("db", "restore", "saved", "--db", db).refuses(5, "already holds data")
        command("db", "restore", "--db", db).refuses(2, "--in-place")
        assert content(db) == before
        command("db", "restore", "--in-place", "--db", "saved").refuses(5, "This is a backup")
        with pytest.raises(Conflict, match="This is a backup"):
            App(desk(service), tmp_path / "saved").recover()
        whole = (tmp_path / "saved").read_bytes()
        (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
        (tmp_path / "flipped").write_bytes(whole.replace(b"long long", b"long lang", 1))
        (tmp_path / "other").touch()
        (tmp_path / "notes").write_text(notes := "Not a database. " * 100)
        for words in (("backup", "more"), ("restore", "saved"), ("restore", "--in-place"), ("check",), ("migrate",)):
            command("db", *words, "--db", "notes").refuses(6, "not a database")
        command("db", "restore", "notes", "--db", new).refuses(6, "not a database")
        assert (tmp_path / "notes").read_text() == notes
        command("db", "restore", "absent", "--db", new).refuses(4, "no file")
        command("db", "restore", "other", "--db", new).refuses(2, "not a file from")
        command("db", "restore", "cut", "--db", new).refuses(6, "malformed")
        command("db", "restore", "flipped", "--db", new).refuses(2, "is damaged")
        assert findings(f"sqlite:///{tmp_path}/flipped").keys() == {"backup"}
        assert command("db", "migrate", "--json", "--db", new).json()["before"] is None
        assert "is up to date" in command("db", "migrate", "--db", new).exits(0).out
        command("db", "restore", "saved", "--db", new).exits(0)  # Tables with nothing in them are no obstacle.
