"""A project that leaves every kind of thing waiting for a person."""

from langgraph.func import entrypoint, task
from langgraph.types import interrupt

from counterfoil import Declined, current, effect, undo
from tests.support.effects import make_refund
from tests.support.trips import Trips

POLICY = """
policies:
  main:
    effects:
      pair: {role: finance, approvers: 2}
      strict: {role: finance, self_approval: false}
      both: {role: legal}
"""


def graphs(service):
    @effect(key="{order}", approve=True, role="finance", editable=["cents"], summary="Refund {cents} cents of {order}")
    def refund(order: str, cents: int) -> dict:
        """The shop holds an order with "slow" in its name until it is told, and refuses one with "bad"."""
        if "slow" in order:
            service.wait("answer")
        if "bad" in order:
            raise Declined("The card has been closed.")
        return service.send("refund", current().idempotency_key, order=order, cents=cents)

    def time_out():
        raise TimeoutError

    def refuse():
        raise Declined("The desk is closed.")

    options = {
        "plain": {},
        "own": {"approve": True},
        "urgent": {"approve": True, "role": "finance", "expires": "30m"},
        "pair": {},
        "strict": {},
        "both": {"approve": True, "role": "finance"},
        "lost": {"then": time_out},
        "approved_and_lost": {"then": time_out, "approve": True, "role": "finance"},
    }
    effects = {name: make_refund(service, name=name, **given) for name, given in options.items()}
    trips = Trips(service, unbook={"then": refuse})

    @task
    def one(what, order):
        if what == "question":
            return interrupt(f"Is {order} a gift?", response_schema=bool)
        if what == "stuck":
            trips.book(order)
            return undo() and None
        return (effects | {"refund": refund})[what](order, 1250)

    @entrypoint()
    def desk(asked):
        return [it.result() for it in [one(asked["what"], order) for order in asked["orders"]]]

    return {"desk": desk}


def ask(http, what, *orders):
    """Start one run, with a branch for each order, and return it at its first stop."""
    body = {"input": {"what": what, "orders": orders}, "wait": True}
    return http.post("/v1/runs", json=body).raise_for_status().json()
