"""The travel example, killed at each named point and judged by the suppliers' own log."""

import itertools

import agency
import pytest
from langchain.agents import create_agent
from langgraph.types import interrupt

from counterfoil import App, sleep
from counterfoil.core import faults
from counterfoil.testing import crash
from examples.travel.conftest import new_trip as new_trip
from examples.travel.conftest import suppliers as suppliers
from examples.travel.test_travel import BOOK, EXPIRED, FINANCE, PORTAL, VISA
from tests.support.agents import OPERATOR

# tests/engine/test_every_point.py has the others in the default suite.
OF_PROCESSES = (
    *("wait.begun", "timer.fired", "signal.received", "signal.used", "approval.edited"),
    *("effect.accepted", "effect.completed", "undo.listed", "effect.undone", "undo.requested"),
)
TWICE = "booked cancelled booked"
PAID = {"airline": TWICE, "hotel": TWICE, "bank": "pending declined pending paid"}


def choose_seat(trip: str) -> str:
    """Wait for check-in, and ask for a seat. The example itself has no timer and no question."""
    sleep("10m")
    return interrupt("Which seat?")


def play(app, trip, clock):
    """Play everyone's part from where the trip stands. The second card's amount is lowered, and its webhook lost."""
    run = trip.start(app)
    for _ in range(40):
        app.recover()
        if (run := app.run(run.id)).status != "waiting":
            break
        match run.waits[0].kind:
            case "signal":
                app.signal(trip.id, "passport", {"number": "X1"}, by=PORTAL)
            case "approval" if not trip.entries("bank"):
                app.approve(run.approvals[0].id, by=FINANCE)
            case "approval":
                app.approve(run.approvals[0].id, arguments={"cents": 45_000}, by=FINANCE)
            case "question":
                app.answer(run.questions[0].id, "Window")
            case "accepted_effect" if trip.entries("bank")[-1]["status"] == "pending":
                trip.settle(notify=trip.entries("bank")[-1]["what"] == "expired")
            case _:
                clock.advance("10m")
    assert run.status == "succeeded", (run.error, run.waits)
    if len(app.runs(thread=trip.id)) == 1:
        assert trip.log() == PAID
        app.undo(run.id, by=OPERATOR)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("point", faults.POINTS if metafunc.config.getoption("--full") else OF_PROCESSES)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_suppliers_see_the_same_trip_wherever_it_is_killed(db, new_trip, clock, point, pytestconfig):
    """A card is declined, another pays, and then an operator undoes it all. --full kills at each arrival at a point."""
    with App(create_agent("openai:gpt-4o-mini", [*agency.TOOLS, choose_seat]), db) as app:
        for nth in itertools.count(1) if pytestconfig.getoption("--full") else [1]:
            trip = new_trip()
            trip.script(BOOK, EXPIRED, BOOK, VISA, {"choose_seat": {}})
            try:
                crash(lambda: play(app, trip, clock), at=point, nth=nth)  # noqa: B023
            except AssertionError as error:
                if nth > 1 and "returned before" in str(error):
                    break
                raise
            clock.advance("1h")  # Past the lease, and past wherever the dead process had moved its own clock.

            play(app, trip, clock)

            assert trip.log() == {supplier: f"{log} cancelled" for supplier, log in PAID.items()}, nth
            assert [it["cents"] for it in trip.entries("bank")] == [50_000] * 2 + [45_000] * 3
            assert [(run.status, run.waits) for run in app.runs(thread=trip.id)] == [("succeeded", [])] * 2
