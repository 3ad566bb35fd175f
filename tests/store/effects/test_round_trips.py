"""How often an effect waits for PostgreSQL."""

import pytest

from counterfoil import App, effect
from counterfoil.core import faults
from counterfoil.store.runs import heartbeat
from tests.support.agents import pipeline
from tests.support.wire import Wire


@pytest.mark.parametrize(
    ("key", "has_undo", "trips_to_start"), [("{order}", False, 2), (None, False, 2), ("{order}", True, 3)]
)
def test_each_transaction_of_an_effect_reads_once_and_commits(postgres_db, monkeypatch, key, has_undo, trips_to_start):
    trips = {}

    @effect(key=key)
    def pay(order: int) -> int:
        return order

    if has_undo:

        @effect(key=key, undoes=pay)
        def refund(order: int) -> int:
            return order

    def note(point):
        trips[point] = len(wire.trips)

    monkeypatch.setattr(heartbeat, "_attempt", lambda _: None)  # Nothing commits in the background.
    monkeypatch.setattr(faults, "hooks", [note])
    graph = pipeline(("first", lambda _: {"log": [pay(1)]}), ("second", lambda _: {"log": [pay(2)]}))
    with Wire(postgres_db) as wire, App(graph, wire.url, lease=600) as app:
        assert app.start({"log": []}).output == {"log": [1, 2]}

    assert trips["effect.started"] - trips["effect.starting"] == trips_to_start
    assert trips["effect.recorded"] - trips["effect.sent"] == 2
