"""The process that wrote the `trips` databases, which hold timers, signals, callbacks, undos and edited approvals.

They hold its version, the names of its nodes, state keys, effects and arguments, and the lines that call its waits, so
none of those may change.
"""

from datetime import timedelta
from typing import TypedDict

from langgraph.graph import START, StateGraph

from counterfoil import Accepted, App, Declined, Principal, current, effect, sleep, undo, wait_for

BANK = Principal("bank", roles={"service"})
_A_CENTURY = timedelta(days=36_500)
TERMS = " ".join(f"Clause {number}." for number in range(1000))


class Trip(TypedDict, total=False):
    id: str
    passport: str
    receipt: str
    terms: str
    """Large enough to be stored in pieces, and as its changes."""


def open_trips(db, send):
    """`send(action, idempotency_key, **arguments)` reaches the suppliers."""

    @effect(key="{trip}", name="book")
    def book(trip: str) -> str:
        send("book", current().idempotency_key, trip=trip)
        return f"booking of {trip}"

    @effect(key="{trip}", name="unbook", undoes=book)
    def unbook(trip: str) -> None:
        send("unbook", current().idempotency_key, booking=current().undoing.result)

    @effect(key="{trip}", name="charge", approve=True, role="finance", editable=["cents"], expires=_A_CENTURY)
    def charge(trip: str, cents: int) -> str:
        send("charge", current().idempotency_key, trip=trip, cents=cents)
        raise Accepted(f"transfer of {trip}", within="2d")

    def booking(trip):
        book(trip["id"])
        return {"terms": f"Booked. {trip['terms']}"} if "terms" in trip else None

    def papers(trip):
        return {"passport": wait_for("passport")}

    def payment(trip):
        try:
            return {"receipt": charge(trip["id"], 12_000)}
        except Declined:
            undo()
            return {"receipt": "none"}

    def holiday(trip):
        if trip["receipt"] != "none":
            sleep("3d")
            wait_for("home")

    graph = StateGraph(Trip).add_sequence([booking, papers, payment, holiday]).add_edge(START, "booking")
    return App({"trip": graph}, db, version=1)
