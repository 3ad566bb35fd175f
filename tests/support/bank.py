"""A charge that the stand-in service accepts, and finishes later."""

from langgraph.func import entrypoint
from pydantic import BaseModel

from counterfoil import Accepted, Applied, Declined, Principal, current, effect

BANK = Principal("bank", roles={"service"})


class Paid(BaseModel):
    cents: int


PAID, REFUSED = Applied(Paid(cents=5)), Declined("No funds.", code="no_funds")


def begin(service, order):
    """Have the service accept a transfer. Its references are t1, t2 and so on."""
    return f"t{service.send('charge', current().idempotency_key, order=order)['number']}"


def make_charge(service, then=lambda reference: None, within="2d", **options):
    """`then` runs once the service has the request, before the body ends."""

    @effect(**{"key": "{order}", **options})
    def charge(order: str) -> Paid:
        """Charge for an order."""
        reference = begin(service, order)
        then(reference)
        raise Accepted(reference, within=within)

    return charge


def checkout(charge):
    @entrypoint()
    def checkout(order: str):
        try:
            return charge(order)
        except Declined as refusal:
            return refusal.code

    return checkout
