"""Addresses, the schema, and databases that cannot be used."""

from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, inspect, select, text
from sqlalchemy.engine.default import CACHE_HIT
from sqlalchemy.exc import IntegrityError

from counterfoil import App, Conflict, InvalidInput, Unavailable
from counterfoil.store import migrations, schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund
from tests.support.postgres import free_port
from tests.support.processes import Process


@pytest.fixture
def connection(db):
    with App({}, db) as app:
        app.runs()
    engine = create_engine(engines.parse(db), isolation_level="AUTOCOMMIT")
    with engine.connect() as opened:
        yield opened
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def blank_db(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/blank.db"
    server = request.getfixturevalue("postgres")
    return server.url(server.create())


def migrated(db):
    """A new database is made straight from the schema, so the migrations have to be asked for."""
    engine = create_engine(engines.parse(db))
    with engine.begin() as opened:
        migrations.run_alembic(Tx(opened))
    return engine


def test_the_migrations_give_the_schema(blank_db):
    with migrated(blank_db).connect() as opened:
        context = MigrationContext.configure(opened, opts={"version_table": migrations.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
    assert App(agent([]), blank_db).start(HELLO).status == "succeeded"
    found = ScriptDirectory(migrations.__path__[0]).walk_revisions()
    assert tuple(script.revision for script in found)[::-1] == migrations.REVISIONS


def test_the_migrations_give_the_constraints_that_alembic_does_not_compare(tmp_path):
    def rules(engine):
        seen = inspect(engine)
        checks = {(t, c["name"], c["sqltext"]) for t in schema.metadata.tables for c in seen.get_check_constraints(t)}
        with engine.connect() as opened:
            return checks, set(opened.scalars(text("SELECT sql FROM sqlite_master WHERE type = 'index'")))

    declared = create_engine("sqlite://")
    schema.metadata.create_all(declared)

    assert rules(migrated(tmp_path / "migrated.db")) == rules(declared)


def test_several_processes_can_create_the_database_at_once(blank_db, service):
    def work():
        service.wait("go")
        return App(agent([]), blank_db).start(HELLO).status

    workers = [Process(work) for _ in range(4)]
    service.signal("go")

    assert [worker.result() for worker in workers] == ["succeeded"] * 4


def test_a_database_from_a_newer_release_is_refused(db, connection):
    connection.execute(text("UPDATE cf_version SET version_num = '9999'"))

    with pytest.raises(Conflict, match="newer release"):
        App(agent([]), db).start(HELLO)

    assert connection.scalar(text("SELECT count(*) FROM cf_runs")) == 0


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE cf_effects SET state = 'started', ending = NULL, attempts = 1",
        "UPDATE cf_effects SET state = 'proposed' WHERE state = 'committed'",
        "UPDATE cf_approvals SET status = 'approved', decided_by = NULL",
        "UPDATE cf_approvals SET status = 'used', effect_id = (SELECT min(id) FROM cf_effects)",
        "UPDATE cf_runs SET status = 'queued'",
    ],
)
def test_the_invariants_are_constraints(make_app, connection, service, statement):
    refund = call("refund", order="A1", cents=50)
    app = make_app(agent([make_refund(service, approve=True)], refund, refund))
    run = app.approve(app.reject(app.start(HELLO).approvals[0].id).approvals[0].id)
    app.start(HELLO, thread=run.thread)

    with pytest.raises(IntegrityError):
        connection.execute(text(statement))


def test_commits_are_synced(make_app):
    app = make_app({})
    app.runs()
    db = app._app._worker.db

    setting = db.read(lambda tx: tx.first(text("PRAGMA synchronous" if db.path else "SHOW synchronous_commit"))[0])

    assert setting == (2 if db.path else "on")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "desk.db",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://desk.db",
        "mysql://u:hunter2@h/d",
        "postgres://u:hunter2@h:x/d",
        7,
    ],
)
def test_a_bad_url_is_refused_at_once_without_repeating_it(url):
    with pytest.raises(InvalidInput) as caught:
        App({}, url)

    assert (caught.value.code, "hunter2" in str(caught.value)) == ("bad_url", False)


def test_a_database_that_cannot_be_opened_says_why(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("Not a database. " * 100)
    unreachable = f"postgresql://test:hunter2@127.0.0.1:{free_port()}/desk"

    for db, why in [
        (notes, "not a database"),
        (tmp_path / "no" / "desk.db", "unable to open"),
        (unreachable, "refused"),
    ]:
        with pytest.raises(Unavailable, match=why) as caught:
            App({}, db).runs()
        assert "hunter2" not in str(caught.value)

    assert (list(tmp_path.iterdir()), notes.read_text()) == ([notes], "Not a database. " * 100)


def test_the_default_database_comes_from_the_environment_or_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert engines.parse(None).database == str(tmp_path / "counterfoil.db")
    monkeypatch.setenv("COUNTERFOIL_DB", "sqlite:///other.db")
    assert engines.parse(None).database == str(tmp_path / "other.db")


def test_a_second_database_uses_the_statements_that_the_first_compiled(db):
    def was_compiled(tx):
        return tx.connection.execute(select(schema.workers.c.pid + 1)).context.cache_hit is not CACHE_HIT

    found = []
    for _ in range(2):
        with closing(Database(engines.parse(db), 10)) as database:
            found.append(database.read(was_compiled))

    assert found == [True, False]
