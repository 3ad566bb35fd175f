"""What happened is read from the suppliers' own log."""

import base64
import json
from datetime import UTC, datetime

import agency
import pytest
from standardwebhooks import Webhook

from counterfoil import Declined, Principal
from counterfoil.testing import trajectory, ungated

FINANCE = Principal("fiona", roles={"finance"})
PORTAL = Principal("portal", roles={"service"})
BOOK = {"book_flight": {"city": "Lisbon"}, "book_hotel": {"city": "Lisbon"}}
CANCEL = {"cancel_flight": {}, "cancel_hotel": {}}
VISA, EXPIRED = ({"check_out": {"cents": 50_000, "card": card}} for card in ("visa", "expired"))
ONE_TRIP = ("book_flight", "book_hotel", "charge")


@pytest.fixture
def trip(new_trip):
    return new_trip()


@pytest.fixture
def app(make_app, trip):
    return make_app(agency.graph())


def send_charge(app, trip, **edit):
    app.signal(trip.id, "passport", {"number": "X1"}, by=PORTAL)
    [approval] = app.approvals(status="pending")
    app.approve(approval.id, arguments=edit or None, by=FINANCE)
    return approval


def pay(app, trip):
    send_charge(app, trip)
    trip.settle()
    app.recover()


def test_a_declined_card_undoes_the_bookings_and_a_good_one_books_and_pays_once(app, trip):
    trip.script(BOOK, EXPIRED, BOOK, VISA)
    run = trip.start(app)

    pay(app, trip)
    pay(app, trip)

    again = "booked cancelled booked"
    assert trip.log() == {"airline": again, "hotel": again, "bank": "pending declined pending paid"}
    trajectory(app, run).ended("succeeded").left(*ONE_TRIP)


def test_a_model_that_books_and_cancels_twice_is_left_with_one_trip(app, trip):
    trip.script(BOOK, CANCEL, BOOK, BOOK, CANCEL, CANCEL, BOOK, VISA)
    run = trip.start(app)

    pay(app, trip)

    thrice = "booked cancelled booked cancelled booked"
    assert trip.log() == {"airline": thrice, "hotel": thrice, "bank": "pending paid"}
    trajectory(app, run).ended("succeeded").left(*ONE_TRIP)


def test_the_bank_gets_the_amount_that_the_approver_set_and_a_second_webhook_changes_nothing(app, trip):
    trip.script(BOOK, VISA)
    run = trip.start(app)

    approval = send_charge(app, trip, cents=45_000)
    trip.settle()
    trip.settle()
    app.recover()

    assert approval.summary == f"Charge 50000 cents to the visa card for trip {trip.id}"
    assert [(it["status"], it["cents"]) for it in trip.entries("bank")] == [("pending", 45_000), ("paid", 45_000)]
    assert "45000 cents are paid" in app.run(run.id).output["messages"][-1].text


def test_with_no_passport_in_three_days_nothing_stands(app, trip, clock):
    trip.script(BOOK, VISA)
    run = trip.start(app)

    clock.advance("71h")
    assert app.recover() == []
    clock.advance("1h")
    app.recover()

    assert trip.log() == {"airline": "booked cancelled", "hotel": "booked cancelled", "bank": ""}
    trajectory(app, run).ended("succeeded").left()


def test_a_forged_webhook_is_refused_and_a_lost_one_is_made_up_for_by_the_lookup(app, trip, clock):
    trip.script(BOOK, EXPIRED)
    run = trip.start(app)
    send_charge(app, trip)
    body, now = json.dumps({**trip.entries("bank")[0], "status": "paid"}), datetime.now(UTC)
    signature = Webhook(base64.b64encode(b"not the secret of the bank").decode()).sign("1", now, body)
    forged = {"webhook-id": "1", "webhook-timestamp": f"{int(now.timestamp())}", "webhook-signature": signature}

    assert [trip.post_to_webhook(body, headers).status_code for headers in (forged, {})] == [401, 401]
    trip.settle(notify=False)
    assert len(app.effects(status="accepted")) == 1
    clock.advance("1h")
    app.recover()

    assert trip.log() == {"airline": "booked cancelled", "hotel": "booked cancelled", "bank": "pending declined"}
    trajectory(app, run).ended("succeeded").left()


def test_checking_out_can_be_tested_with_no_run(trip):
    with ungated(signals={"passport": {"number": "X1"}}, completions={"charge": Declined("No funds.")}):
        agency.book_flight(trip.id, "Lisbon")
        assert agency.check_out(trip.id, 30_000, "visa") == "Nothing is booked or paid. No funds."

    assert trip.log() == {"airline": "booked cancelled", "hotel": "", "bank": "pending"}
