"""What 0.1.0 paid under one spelling of a value is not paid again under any, and its migration survives a kill."""

import itertools
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from sqlalchemy import Engine, MetaData, event, select

from counterfoil import Applied, Declined, NeverApplied, effect
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines, probe
from counterfoil.store.encryption import cipher
from tests.keeping.released import books
from tests.keeping.released.desk import CUSTOMER, STAFF
from tests.keeping.released.load import DATABASES, loaded, unpacked
from tests.keeping.whole import findings, prune, restore
from tests.support.processes import Process, die

KEPT = Path(__file__).parents[2] / "keeping/released/books-0.1.0"
SPELLINGS = [books.as_first_spelled, books.in_utc_and_sorted, books.in_a_third_way]


def sender(service):
    def send(name, key):
        service.send("pay", key, name=name)
        return f"{name} now"

    return send


def sent_now(run):
    assert run.status == "succeeded", (run.error, run.approvals)
    return [it.removesuffix(" now") for it in run.output["receipts"] if not it.endswith(" by 0.1.0")]


def finishes_and_pays_nothing_again(db, facts, service, spell):
    with books.open_books(db, sender(service), spell) as app:
        was = {run.thread: run for run in app.runs(status="waiting", by=STAFF)}
        for name in ("approved", "approved_keyless"):
            assert sent_now(app.approve(was[name].approvals[0].id, by=STAFF)) == [name]
        [lost] = app.effects(status="unknown", by=STAFF)
        assert sent_now(app.resolve(lost.id, NeverApplied(), by=STAFF)) == ["lost"]
        assert service.requests()[-1]["key"] == facts["lost_under"]

        for again in ({"day": 1}, {"day": 2, "then": "approved"}, {"day": 4, "then": "lost"}):
            app.start(again, by=CUSTOMER)  # A new request, so its keyless call is a new action.
        assert {run.status for run in app.runs(by=STAFF)} == {"succeeded"}
    assert [it["name"] for it in service.received()] == ["approved", "approved_keyless", "lost", *["keyless"] * 3]
    assert findings(db) == {}


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize("name", DATABASES)
def test_its_runs_finish_and_nothing_is_paid_again(request, name, spell, service):
    finishes_and_pays_nothing_again(*loaded(request, KEPT, name), service, spell)


@pytest.mark.parametrize("name", ["sqlite-encrypted.db", "postgres-encrypted.sql"])
def test_nothing_is_paid_again_once_its_runs_have_been_removed(request, name, service, monkeypatch):
    def going_on(**options):
        def call(declared, value):
            with suppress(Declined):
                return declared(value)

        return lambda body: partial(call, effect(**options)(body))

    db, _ = loaded(request, KEPT, name)
    with books.open_books(db, sender(service), books.as_first_spelled) as app:
        for run in app.runs(status="waiting", by=STAFF):
            app.cancel(run.id, by=STAFF)
        for lost in app.effects(status="unknown", by=STAFF):
            app.resolve(lost.id, Applied("found"), by=STAFF)
        prune(db, 10**9, keep_threads=60, keep_runs=60)
        assert app.runs(by=STAFF) == app.effects(by=STAFF) == []

    monkeypatch.setattr(books, "effect", going_on)
    for spell in SPELLINGS:
        with books.open_books(db, sender(service), spell) as app:
            assert app.start({"day": 1}, by=CUSTOMER).status == "succeeded"
    assert ([it["name"] for it in service.received()], findings(db)) == (["keyless"] * 3, {})


def test_nothing_in_its_backup_is_paid_again(request, db, service, tmp_path):
    loaded(request, KEPT, "sqlite-encrypted.db")  # For its key.
    restore(unpacked(KEPT, "backup-encrypted", tmp_path), db)
    with books.open_books(db, sender(service), books.in_a_third_way) as app:
        assert sent_now(app.start({"day": 1}, by=CUSTOMER)) == ["keyless"]
        app.recover()
        for lost in app.effects(status="unknown", by=STAFF):
            assert sent_now(app.resolve(lost.id, Applied("found by 0.1.0"), by=STAFF)) == []
        assert {run.status for run in app.runs(by=STAFF)} == {"succeeded"}
    assert service.count() == 1


def as_stored(db):
    """Return every table's definition and rows, whichever release's they are."""
    with sessions.reading(engines.parse(db)) as connection:
        (found := MetaData()).reflect(connection)
        return {
            table.name: (
                sorted(it.name for it in (*table.columns, *table.indexes)),
                sorted(map(repr, connection.execute(select(table)))),
            )
            for table in found.tables.values()
        }


@pytest.mark.parametrize("name", ["sqlite-encrypted.db", "postgres-encrypted.sql"])
def test_a_kill_after_any_write_of_the_migration_loses_nothing(request, name, service):
    db, facts = loaded(request, KEPT, name)
    before, step = as_stored(db), 1 if request.config.getoption("--full") else 7

    def migrate(fatal, key=facts["encryption_key"]):
        writes = itertools.count(1)

        def die_in_time(connection, cursor, statement, *_):
            if statement.split()[0] in ("ALTER", "CREATE", "DROP", "INSERT", "UPDATE") and next(writes) == fatal:
                die()

        pytest.MonkeyPatch().setenv(cipher.VARIABLE, key)
        event.listen(Engine, "after_cursor_execute", die_in_time)
        return probe.migrate(engines.parse(db))

    for fatal in itertools.count(1, step):
        has_finished, _ = Process(lambda fatal=fatal: migrate(fatal)).outcome()
        if has_finished:
            break
        assert as_stored(db) == before

    assert fatal > 20
    finishes_and_pays_nothing_again(db, facts, service, books.in_a_third_way)
