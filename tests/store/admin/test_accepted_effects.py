"""Accepted effects and early completions through a restore, an erasure and a change of keys."""

import pytest

from counterfoil import Accepted, App, Applied, NeverApplied, effect
from counterfoil.store.encryption import cipher, rotation
from tests.keeping.whole import back_up, findings, restore
from tests.store.marked import columns_with, opened
from tests.support.agents import OPERATOR, statuses
from tests.support.bank import BANK, PAID, checkout, make_charge

SECRET = "marker-of-a-secret"


@effect(key="{order}")
def charge(order: str) -> dict:
    raise Accepted(f"{SECRET}-{order}")


@pytest.fixture
def restored(db, blank, tmp_path):
    def restored():
        assert findings(db) == {}
        restore(back_up(db, tmp_path / "backup"), new := blank())
        assert findings(new) == {}
        return new

    return restored


@pytest.mark.parametrize(
    "options", [{"dedupe_window": "30d"}, {"lookup": lambda: NeverApplied()}], ids=["window", "lookup"]
)
def test_a_restore_asks_a_person_since_the_callback_may_be_forgotten(make_app, service, restored, options):
    graph = checkout(make_charge(service, **options))
    run = make_app(graph).start("A1")

    with App(graph, restored()) as app:
        app.recover()
        assert (statuses(app.run(run.id)), service.count()) == (["unknown"], 1)

        app.complete("t1", PAID, by=BANK)
        assert app.run(run.id).output == PAID.result


def test_after_a_restore_a_lookup_can_put_it_back_under_its_old_deadline(make_app, service, restored):
    graph = checkout(make_charge(service, lookup=lambda: Accepted("t1", within="9d")))
    run = make_app(graph).start("A1")

    with App(graph, restored()) as app:
        app.recover()

        assert (app.run(run.id).waits, service.count()) == (run.waits, 1)


def test_references_and_early_completions_are_encrypted_and_outlast_a_rotation(db, make_app, monkeypatch):
    old, new = cipher.new_key(), cipher.new_key()
    monkeypatch.setenv(cipher.VARIABLE, old)
    with App(checkout(charge), db) as app:
        run = app.start("A1")
        app.complete(f"{SECRET}-A2", Applied({"note": SECRET}), by=BANK)
    assert not columns_with(db, SECRET)
    monkeypatch.setenv(cipher.VARIABLE, f"{new},{old}")
    with opened(db) as database:
        rotation.rotate(database)
    monkeypatch.setenv(cipher.VARIABLE, new)

    app = make_app(checkout(charge))
    app.complete(f"{SECRET}-A1", Applied({}), by=BANK)

    assert (app.run(run.id).output, app.start("A2").output) == ({}, {"note": SECRET})


def test_an_erasure_leaves_no_reference_and_a_late_callback_brings_nothing_back(db, make_app):
    app, outcome = make_app(checkout(charge)), Applied({"note": SECRET})
    app.start("A1")
    for order in ("A1", "A2"):
        app.complete(f"{SECRET}-{order}", outcome, by=BANK)
    assert columns_with(db, SECRET)

    app.erase(tenant="default", by=OPERATOR)
    app.complete(f"{SECRET}-A1", outcome, by=BANK)

    assert (columns_with(db, SECRET), findings(db)) == (set(), {})
