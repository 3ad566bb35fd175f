"""Undoing a run whose charge a service has accepted, and has yet to finish."""

import pytest
from langgraph.func import entrypoint

from counterfoil import effect
from tests.engine.undoing.trips import sent, stuck
from tests.support.bank import BANK, PAID, REFUSED, checkout, make_charge
from tests.support.trips import Trips


@pytest.fixture
def undoing(make_app, service):
    """An app, and the undo's run that waits for the accepted charge of a cancelled run."""
    charge = make_charge(service)

    @effect(key="{order}", undoes=charge)
    def refund(order: str) -> dict:
        return service.send("refund", order=order)

    app = make_app(checkout(charge))
    app.cancel(app.start("A1").id, undo=True)
    [run] = app.runs(status="waiting")
    return app, run


@pytest.mark.parametrize(("outcome", "requests"), [(PAID, ["charge", "refund"]), (REFUSED, ["charge"])])
def test_the_undo_follows_the_callback(undoing, service, outcome, requests):
    app, run = undoing
    app.complete("t1", outcome, by=BANK)
    assert (app.run(run.id).status, sent(service), app.waits()) == ("succeeded", requests, [])


@pytest.mark.parametrize(("outcome", "inbox"), [(PAID, ["charge"]), (REFUSED, [])])
def test_a_cancelled_undo_stays_in_the_inbox_if_the_charge_lands(undoing, service, outcome, inbox):
    app, run = undoing
    assert stuck(app.cancel(run.id)) == ["charge"]
    app.complete("t1", outcome, by=BANK)
    assert (stuck(app.run(run.id)), len(app.waits()), sent(service)) == (inbox, len(inbox), ["charge"])


@pytest.mark.parametrize("asking", [lambda app, id: app.cancel(id, undo=True), lambda app, id: app.undo(id)])
@pytest.mark.parametrize(("outcome", "inbox"), [(PAID, ["charge"]), (REFUSED, [])])
def test_a_charge_with_no_undo_that_lands_after_the_rest_was_undone_is_in_the_inbox(
    make_app, service, asking, outcome, inbox
):
    trips, charge = Trips(service), make_charge(service)

    @entrypoint()
    def order(trip: str):
        return trips.book(trip), charge(trip)

    app = make_app(order)
    asking(app, app.start("A1").id)
    app.complete(app.effects(status="accepted")[0].reference, outcome, by=BANK)
    assert sent(service) == ["book", "charge", "unbook"]
    assert [wait.name for wait in app.waits(kind="stuck_undo")] == inbox
