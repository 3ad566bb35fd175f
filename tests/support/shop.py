"""A shop whose refunds go as the order's name says, for following an approval to each of its ends."""

from typing import Annotated

from langgraph.func import entrypoint
from pydantic import BaseModel, Field

from counterfoil import Accepted, Declined, current, effect, undo

SECRET = "PRIVATE"
POLICY = """{effects: {refund: [
    {when: "cents > 100000", deny: true, reason: "That is more than any order."},
    {when: "cents > 50000", role: director},
    {when: "cents > 10000", role: finance, approvers: 2},
    {role: finance}]}}"""


class Receipt(BaseModel):
    number: int


def shop(service):
    @effect(key="{order}", editable=["cents"], summary="Refund {cents} cents of order {order}")
    def refund(order: str, cents: Annotated[int, Field(gt=0)], note: str = "") -> Receipt:
        receipt = service.send("refund", current().idempotency_key, order=order, cents=cents)
        if "refused" in order:
            raise Declined("The card has expired.")
        if "lost" in order:
            raise TimeoutError(SECRET)
        if "slow" in order:
            raise Accepted(f"r{receipt['number']}")
        return Receipt(**receipt)

    @effect(key="{order}", undoes=refund)
    def take_back(order: str) -> None:
        service.send("take back", order=order)
        if service.count("reopen") == 0:
            raise Declined("The shop is closed.")

    @entrypoint()
    def refunding(asked):
        try:
            refund(asked["order"], asked["cents"], asked["note"])
        except Declined:
            return SECRET
        if "regretted" in asked["order"]:
            undo()
        return SECRET

    return {"agent": refunding}


def ask(desk, order, cents=120, note=""):
    """Returns the approval."""
    given = {"order": order, "cents": cents, "note": note, "customer": SECRET}
    return desk.sdk.http.post("/v1/runs", json={"graph": "agent", "input": given, "wait": True})["approvals"][0]
