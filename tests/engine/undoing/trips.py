"""A trip of two bookings and a mail on the stand-in service. The bookings have undos, and the mail has none."""

from types import SimpleNamespace

from langgraph.types import interrupt

from counterfoil import current, effect
from tests.support.agents import pipeline

TRIP = {"log": ["T1"]}
BOOKED = ["flight", "hotel", "mail"]
UNDONE = [*BOOKED, "unhotel", "unflight"]


def booking(service, name, *, after=lambda: None, before_undo=lambda: None, after_undo=lambda: None, **undo_options):
    """Return an effect and its undo, which is named with "un" in front."""

    def called(name):
        def rename(function):  # Earlier tests' effects may still be in memory, and must not pass for these.
            function.__name__, function.__qualname__ = name, f"{service.account}.<locals>.{name}"
            return function

        return rename

    @effect(key="{trip}")
    @called(name)
    def book(trip: str) -> dict:
        """Book for a trip."""
        receipt = service.send(name, current().idempotency_key, trip=trip)
        after()
        return receipt

    @effect(key="{trip}", undoes=book, **undo_options)
    @called(f"un{name}")
    def unbook(trip: str) -> dict:
        """Cancel a booking."""
        before_undo()
        number, who = current().undoing.result["number"], current().principal.id
        receipt = service.send(f"un{name}", current().idempotency_key, number=number, who=who)
        after_undo()
        return receipt

    return book, unbook


def asks(state):
    return {"log": [interrupt("Go on?")]}


def fails(state):
    raise ValueError("No visa")


def trip(service, *last, **hotel_options):
    """The graph books a flight and a hotel, sends a mail, and goes on to the nodes `last`."""
    flight, unflight = booking(service, "flight")
    hotel, unhotel = booking(service, "hotel", **hotel_options)

    @effect(key="{trip}")
    def mail(trip: str) -> dict:
        return service.send("mail", current().idempotency_key, trip=trip)

    def node(send):
        return lambda state: {"log": [send(state["log"][0])["number"]]}

    graph = pipeline(("flight", node(flight)), ("hotel", node(hotel)), ("mail", node(mail)), *last)
    return SimpleNamespace(graph=graph, flight=flight, unflight=unflight, hotel=hotel, unhotel=unhotel)


def sent(service):
    return [request["what"] for request in service.requests()]


def named(run, name):
    return next(it for it in run.effects if it.name == name)


def stuck(run):
    return sorted(wait.name for wait in run.waits if wait.kind == "stuck_undo")


def refused(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError("It was not refused.")
