"""A trip whose input lists its steps, for trying a whole process on each door."""

from contextlib import suppress

from langgraph.func import entrypoint
from pydantic import BaseModel

from counterfoil import Accepted, Declined, current, effect, sleep, undo, wait_for


class Passport(BaseModel):
    number: str


def agency(service):
    """The first undo of the trip "stuck" is declined. A charge's reference is "ref-" and its trip."""

    def send(what, **arguments):
        return service.send(what, current().idempotency_key, **arguments)

    @effect(key="{trip}", summary="Book trip {trip}")
    def book(trip: str) -> dict:
        return send("book")

    @effect(key="{trip}", undoes=book)
    def unbook(trip: str) -> dict:
        if trip == "stuck" and service.first_time("unbook"):
            raise Declined("It is too late.")
        return send("unbook")

    @effect(key="{trip}")
    def mail(trip: str) -> dict:
        return send("mail")

    @effect(key="{trip}", approve=True, editable=["cents", "note"], summary="Charge {cents} for {trip}")
    def charge(trip: str, cents: int, note: str = "") -> int:
        send("charge", cents=cents, note=note)
        raise Accepted(f"ref-{trip}", within="2d")

    def try_to(work):
        with suppress(Declined):
            return work()
        return "declined"

    @entrypoint()
    def order(asked: dict) -> list:
        trip = asked.get("trip", "T1")
        steps = {
            "book": lambda: book(trip) and "booked",
            "mail": lambda: mail(trip) and "mailed",
            "passport": lambda: wait_for(asked.get("signal", "passport"), type=Passport, timeout="3d").number,
            "charge": lambda: try_to(lambda: charge(trip, 12000)),
            "sleep": lambda: sleep("3d"),
            "undo": lambda: try_to(undo),
            "fail": lambda: 1 / 0,
        }
        return [steps[name]() for name in asked["steps"]]

    return order


def sent(service):
    return [request["what"] for request in service.requests()]
