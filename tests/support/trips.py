"""A booking, its undo and a charge, on the stand-in service."""

from counterfoil import Declined, current, effect


class Trips:
    """Each keyword gives the options of that effect. Its `then` runs once the request has arrived, and may raise."""

    def __init__(self, service, book=(), unbook=(), charge=()):
        self.service = service
        options = {"book": dict(book), "unbook": dict(unbook), "charge": dict(charge)}
        hooks = {name: given.pop("then", lambda: None) for name, given in options.items()}

        def send(what, **arguments):
            receipt = service.send_deduplicated(what, current().idempotency_key, **arguments)
            hooks[what]()
            return receipt

        @effect(**{"key": "{trip}", **options["book"]})
        def book(trip: str, flight: str = "LH1") -> dict:
            """Book a flight."""
            return send("book", trip=trip, flight=flight)

        @effect(**{"key": "{trip}", **options["unbook"]}, undoes=book)
        def unbook(trip: str, note: str = "") -> dict:
            """Cancel a booking."""
            return send("unbook", booking=current().undoing.result["number"])

        @effect(**{"key": "{trip}", **options["charge"]})
        def charge(trip: str, card: str) -> dict:
            """Charge a card."""
            if card != "good":
                raise Declined("The card was declined.")
            return send("charge", trip=trip)

        self.tools = self.book, self.unbook, self.charge = book, unbook, charge


def sent(service):
    """What the service applied, in order. It drops a request whose idempotency key it has seen."""
    return [request["what"] for request in service.requests() if request["applied"]]


def live(service):
    """The trips that have a booking, once for each. Fails if one was cancelled twice, or before it was made."""
    bookings = {}
    for request in (it for it in service.requests() if it["applied"]):
        if request["what"] == "book":
            bookings[request["number"]] = request["arguments"]["trip"]
        elif request["what"] == "unbook":
            del bookings[request["arguments"]["booking"]]
    return list(bookings.values())
