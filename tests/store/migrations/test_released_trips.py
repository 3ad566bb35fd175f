"""Trips that a release stored at each of their waits go on from there, and nothing is sent for them twice."""

from pathlib import Path

import pytest

from counterfoil import Applied, Declined
from counterfoil.store.db import engines
from tests.keeping.released.desk import CUSTOMER, STAFF
from tests.keeping.released.load import DATABASES, LONG_AFTER, loaded
from tests.keeping.released.trips import BANK, TERMS, open_trips
from tests.keeping.whole import findings

RELEASES = sorted(Path(__file__).parents[2].glob("keeping/released/trips-*"))


@pytest.mark.parametrize("name", DATABASES)
@pytest.mark.parametrize("release", RELEASES, ids=lambda it: it.name)
def test_its_trips_finish(request, monkeypatch, release, name):
    (db, facts), sent = loaded(request, release, name), []
    monkeypatch.setattr(engines.clock_offset, "seconds", LONG_AFTER)

    with open_trips(db, lambda action, key, **arguments: sent.append((action, key, arguments))) as app:
        assert findings(db) == {}, "If this version is not released yet, run python -m tests.keeping.released.make"
        app.recover()
        app.signal("papers", "passport", "X1", by=BANK)
        for approval in app.approvals(status="pending", by=STAFF):
            app.approve(approval.id, by=STAFF)
        app.complete("transfer of accepted", Declined("No funds."), by=BANK)
        for trip in ("papers", "pending", "edited"):
            app.complete(f"transfer of {trip}", Applied(f"receipt of {trip}"), by=BANK)
            app.signal(trip, "home", by=BANK)
        monkeypatch.setattr(engines.clock_offset, "seconds", 2 * LONG_AFTER)
        app.recover()

        assert {run.thread: app.run(run.id, by=STAFF).output["receipt"] for run in app.runs(by=STAFF)} == {
            **{trip: f"receipt of {trip}" for trip in ("papers", "pending", "edited", "asleep")},
            **dict.fromkeys(("accepted", "undone"), "none"),
        }
        assert app.runs(thread="papers", by=STAFF)[0].output["terms"] == f"Booked. {TERMS}"
        for trip in ("asleep", "undone"):  # The first still holds its key, and the second has given it up.
            app.start({"id": trip}, by=CUSTOMER)

    assert sorted((action, *arguments.values()) for action, _, arguments in sent) == [
        ("book", "undone"),
        ("charge", "edited", 9000),
        ("charge", "papers", 12_000),
        ("charge", "pending", 12_000),
        ("unbook", "booking of accepted"),
    ]
    assert {key for _, key, _ in sent}.isdisjoint(facts["idempotency_keys"])
    assert findings(db) == {}
