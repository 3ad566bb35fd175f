"""A graph that refunds each order in its input. An order that only looks like one that was refunded is doubtful."""

from typing import Any, TypedDict

from counterfoil import Declined
from tests.support.agents import pipeline
from tests.support.effects import make_refund


class Orders(TypedDict, total=False):
    orders: list[str]
    receipts: list[Any]


def refunding(service, **options):
    refund = make_refund(service, **options)

    def receipt(order):
        try:
            return refund(order, 5)["number"]
        except Declined as refusal:
            return refusal.code

    return pipeline(("pay", lambda state: {"receipts": [receipt(it) for it in state["orders"]]}), state=Orders)


def start(http, *orders):
    """Returns the run at its first stop."""
    return http.post("/v1/runs", json={"input": {"orders": orders}, "wait": True}).raise_for_status().json()


def refunded(service):
    return [it["order"] for it in service.received()]
