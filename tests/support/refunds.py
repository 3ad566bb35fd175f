"""A graph that refunds one order, under the terms that the order's first letter chooses."""

from langgraph.func import entrypoint

from counterfoil import Declined, current, effect

SECRET = "PRIVATE"
POLICY = {
    "effects": {
        "refund": [
            {"when": "order.startsWith('F')", "role": "finance"},
            {"when": "order.startsWith('L')", "role": "legal"},
            {"when": "order.startsWith('T')", "role": "finance", "approvers": 2},
            {"when": "order.startsWith('N')", "approve": True},
            {"when": "cents > 1000", "role": "cfo"},
        ]
    }
}
"""Finance, legal, two of finance, and no role. Any other order needs nobody."""


def refunds(service):
    """The shop refuses an order that ends in "no", and the code fails on one that ends in "bug"."""

    @effect(key="{order}", editable=["cents"], summary="Refund {cents} cents of order {order}")
    def refund(order: str, cents: int) -> int:
        if order.endswith("no"):
            raise Declined("The card has expired.")
        if order.endswith("bug"):
            raise ValueError(SECRET)
        service.send("refund", current().idempotency_key, order=order, cents=cents)
        return cents

    @entrypoint()
    def desk(order: str) -> str:
        try:
            refund(order, 120)
        except Declined:
            return f"{SECRET} declined"
        return SECRET

    return desk


def ask(http, order):
    """Returns the id of the approval that the refund waits for, if it does."""
    run = http.post("/v1/runs", json={"input": order, "wait": True}).raise_for_status().json()
    return run["approvals"][0]["id"] if run["approvals"] else None


def decide(http, id, verb="approve", **body):
    return http.post(f"/v1/approvals/{id}/{verb}", json={"wait": True, **body})


def person(id, *roles):
    return {"on_behalf_of": {"id": id, "roles": roles}}
