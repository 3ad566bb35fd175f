"""`db migrate`, with a real next migration."""

import shutil
from pathlib import Path

import pytest
from sqlalchemy import event, inspect

from counterfoil import App, Conflict, InvalidInput
from counterfoil.store import migrations, schema
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines, probe
from tests.keeping.whole import APPROVAL, back_up, findings, restore
from tests.store.desk import content, desk, order
from tests.support.agents import FINANCE
from tests.support.processes import Process, at, die, killed

NEXT_REVISION = """
import os, signal
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", {last!r}

def upgrade():
    op.create_table("cf_new", sa.Column("id", sa.Integer))
    op.execute("UPDATE cf_threads SET name = name || ', migrated'")
    if {dies}:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def become_next_release(patch, folder, *, dies=False):
    """Adds a real migration, in a copy of the folder that holds them."""
    shutil.copytree(Path(migrations.__file__).parent, folder)
    (folder / "versions/next.py").write_text(NEXT_REVISION.format(last=migrations.REVISIONS[-1], dies=dies))
    patch(migrations, "__file__", str(folder / "__init__.py"))
    patch(migrations, "REVISIONS", (*migrations.REVISIONS, "next"))


def tables(db):
    with sessions.reading(engines.parse(db)) as connection:
        return inspect(connection).get_table_names()


class TestMigrating:
    def test_killed_in_an_upgrade(self, db, service, command, tmp_path, monkeypatch):
        def upgrade():
            become_next_release(setattr, tmp_path / "dying", dies=True)
            probe.migrate(engines.parse(db))

        with App(desk(service, **APPROVAL), db) as app:
            run = app.start(order(), thread="paused")
        before, last = (content(db), tables(db)), migrations.REVISIONS[-1]
        killed(upgrade)
        assert ((content(db), tables(db)), findings(db)) == (before, {})
        become_next_release(monkeypatch.setattr, tmp_path / "next")
        assert "db migrate" in findings(db)["schema"]
        assert [probe.migrate(engines.parse(db)) for _ in range(2)] == [last, "next"]
        with App(desk(service, **APPROVAL), db) as app:
            done = app.approve(run.approvals[0].id, by=FINANCE)
        assert (done.status, done.thread, service.count()) == ("succeeded", "paused, migrated", 1)
        for words in (("migrate",), ("backup", "saved"), ("restore", "--in-place")):  # These are of this release.
            command("db", *words, "--db", db).refuses(5, "newer release")

    def test_not_under_a_process_of_the_last_release(self, db, service, tmp_path, monkeypatch):
        def pay():
            with App(desk(service), db) as app:
                return app.start(order()).status

        def hold():
            service.signal("sending")
            service.wait("go")

        with Process(pay, at("effect.started", hold)) as old:
            service.wait("sending")
            become_next_release(monkeypatch.setattr, tmp_path / "next")
            with pytest.raises(Conflict, match="earlier release") as refusal:
                probe.migrate(engines.parse(db))
            service.signal("go")
            assert (refusal.value.code, old.result(), "cf_new" in tables(db)) == ("database_in_use", "succeeded", False)
        probe.migrate(engines.parse(db))
        assert "cf_new" in tables(db)

    def test_killed_while_creating(self, blank, command):
        def create():
            event.listen(schema.effects, "after_create", lambda *_, **__: die())
            probe.migrate(engines.parse(new))

        new = blank()
        killed(create)
        assert tables(new) == []
        assert "Created" in command("db", "migrate", "--db", new).exits(0).out
        assert findings(new) == {}

    def test_an_older_backup_is_migrated_in_a_copy(self, db, blank, service, tmp_path, monkeypatch):
        with App(desk(service), db) as app:
            app.start(order(), thread="done")
        whole = back_up(db, tmp_path / "saved").read_bytes()
        (tmp_path / "flipped").write_bytes(whole.replace(b"long long", b"long lang", 1))
        become_next_release(monkeypatch.setattr, tmp_path / "next")
        with pytest.raises(InvalidInput, match="is damaged"):
            restore(tmp_path / "flipped", new := blank())
        restore(tmp_path / "saved", new)
        with App(desk(service), new) as app:
            assert [run.thread for run in app.runs()] == ["done, migrated"]
        assert (findings(new), (tmp_path / "saved").read_bytes()) == ({}, whole)
