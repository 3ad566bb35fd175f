"""The checker of the trips' chaos run finds each kind of fault in a log."""

import pytest

from conformance.trips import checker
from conformance.trips.suppliers import Entry

BOOKINGS = "order 1, flight 2, hotel 3, passport in time 4"
PAID = f"{BOOKINGS}, transfer 5, charge 5, callback taken 5"
CANCELLED = "hotel cancelled 3, flight cancelled 2"
STUCK = [{"kind": "stuck undo of", "name": "hotel", "reference": None}]


def log(text):
    return [Entry(what, int(number)) for what, _, number in (it.rpartition(" ") for it in text.split(", "))]


@pytest.mark.parametrize(
    ("text", "items", "outcome"),
    [
        (PAID, [], checker.BOOKED),
        (f"{PAID}, undo taken 6, charge cancelled 5, {CANCELLED}", [], checker.NOTHING),
        (f"{BOOKINGS}, transfer 5, refusal 5", STUCK, checker.INBOX),
    ],
)
def test_a_sound_trip_passes(text, items, outcome):
    assert (checker.outcome(log(text), items), [*checker.findings(log(text), items)]) == (outcome, [])


@pytest.mark.parametrize(
    ("text", "items", "words"),
    [
        (BOOKINGS, [], "half done"),
        (f"{PAID}, {CANCELLED}", [], "half done"),
        (f"{PAID}, transfer 6, charge 6", STUCK, "charged 2 times"),
        (f"{PAID}, hotel 6", STUCK, "its hotel 2 times"),
        (f"{PAID}, charge cancelled 5, charge cancelled 5", STUCK, "cancelled twice"),
        (f"{PAID}, callback refused 5", [], "callback refused"),
        (PAID, [{"kind": "unknown", "name": "charge", "reference": "5"}], "lost a callback"),
        (f"{PAID}, undo taken 6", [], "still stands"),
        (f"{BOOKINGS}, {CANCELLED}", [], "lost a passport"),
    ],
)
def test_a_fault_is_found(text, items, words):
    assert words in " ".join(checker.findings(log(text), items))
