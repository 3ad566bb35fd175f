"""What a run of the library costs in round trips to PostgreSQL, which decide its time across a network."""

import pytest

from benchmarks import job
from counterfoil import App, effect
from counterfoil.store.runs import heartbeat
from tests.support.wire import Wire

HOUR = 3600
ACCEPT, END = 3, 4
ADMIT, OUTCOME = 2, 2


def by_transaction(trips):
    counts = []
    for trip in trips:
        if trip[0].startswith("BEGIN"):
            counts.append(0)
        counts[-1] += 1
    return counts


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [(lambda tool: tool, [ACCEPT, END]), (effect(key="{order}"), [ACCEPT, *[ADMIT, OUTCOME] * 3, END])],
    ids=["plain tools", "three effects"],
)
def test_each_transaction_of_a_run_takes_a_few_round_trips(postgres_db, monkeypatch, wrap, expected):
    for timer in ("_LINGER", "_LONGEST_LINGER", "_LONGEST_BEAT"):  # So that nothing commits because time has passed.
        monkeypatch.setattr(heartbeat, timer, HOUR)

    with Wire(postgres_db) as wire, App(job.agent(wrap), wire.url, lease=HOUR) as app:
        for order in ("A1", "A2"):
            wire.trips.clear()
            assert app.start({"messages": [("user", order)]}, thread=order).status == "succeeded"

        assert by_transaction(wire.trips) == expected
