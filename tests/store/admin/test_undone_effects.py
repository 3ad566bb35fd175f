"""Undone effects through a restore and an erasure."""

from contextlib import closing

import pytest
from langgraph.func import entrypoint
from langgraph.types import interrupt
from sqlalchemy import func, select

from counterfoil import App, Applied, Declined, NeverApplied, current, undo
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.schema import undo_lists
from tests.keeping.whole import back_up, findings, restore
from tests.support.agents import OPERATOR
from tests.support.effects import finder
from tests.support.trips import Trips, live, sent


def agency(service, **options):
    found = {"lookup": finder(service, NeverApplied)}
    trips = Trips(service, **{"book": found, "unbook": found, "charge": found, **options})

    @entrypoint()
    def order(cards):
        for card in cards:
            if card == "wait":
                interrupt("Go on?")
                continue
            trips.book("T1")
            try:
                card == "none" or trips.charge("T1", card)
            except Declined:
                undo()

    return order


@pytest.fixture
def restored(db, blank, tmp_path):
    def restored(meanwhile):
        file, new = back_up(db, tmp_path / "backup"), blank()
        meanwhile()
        restore(file, new)
        return new

    return restored


def test_a_restored_run_finds_each_booking_and_undo_under_its_own_key(db, service, restored):
    with App(agency(service), db) as app:
        [question] = app.start(["bad", "wait", "bad", "good"]).questions
        new = restored(lambda: app.answer(question.id, "yes"))

    with App(agency(service), new) as app:
        assert app.answer(question.id, "yes").status == "succeeded"
    assert (live(service), service.count(), findings(new)) == (["T1"], 6, {})


@pytest.mark.parametrize("backup_has_it", [True, False])
@pytest.mark.parametrize("is_undone", [True, False])
def test_a_new_run_is_not_given_a_booking_whose_undo_was_forgotten(db, service, restored, backup_has_it, is_undone):
    with App(agency(service), db) as app:
        runs = [app.start(["none"] if backup_has_it else [])]
        new = restored(lambda: backup_has_it or runs.append(app.start(["none"])))
        if is_undone:
            app.undo(runs[-1].id)

    with App(agency(service), new) as app:
        assert app.start(["good"]).status == "succeeded"
    assert sent(service) == ["book", *["unbook", "book"] * is_undone, "charge"]
    assert (service.count(), findings(new)) == (len(sent(service)), {})


def test_with_no_lookup_for_the_undo_a_person_says_whether_it_was_sent(db, service, restored):
    with App(agency(service), db) as app:
        app.start(["none"])
    with App(agency(service, unbook={}), restored(lambda: None)) as app:
        [wait] = app.start(["good"]).waits
        assert (wait.name, app.resolve(wait.id, NeverApplied(), by=OPERATOR).status) == ("unbook", "succeeded")
    assert sent(service) == ["book", "charge"]


def test_keys_that_a_lookup_skipped_are_not_used_again(db, service, restored):
    def find_live():
        """As a service that shows no cancelled booking."""
        receipt = service.find(current().idempotency_key)
        is_live = receipt and {"booking": receipt["number"]} not in service.received("unbook")
        return Applied(receipt) if is_live else NeverApplied()

    graph = agency(service, book={"lookup": find_live})
    with App(graph, db) as app:
        app.start([])
        new = restored(lambda: app.start(["bad", "none"]))

    with App(graph, new) as app:
        app.undo(app.start(["none"]).id)
        app.start(["good"])
    assert (sent(service), live(service)) == ([*["book", "unbook"] * 2, "book", "charge"], ["T1"])


def test_erasure_takes_the_lists_and_leaves_the_ledger_sound(db, service):
    with App(agency(service), db) as app:
        app.start(["bad"], thread="a"), app.start(["bad"], thread="b")
        app.erase(thread="a", by=OPERATOR)

    with closing(Database(engines.parse(db), 10)) as database:
        assert database.read(lambda tx: tx.all(select(func.count()).select_from(undo_lists))[0][0]) == 1
    assert findings(db) == {}
