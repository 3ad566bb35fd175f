"""A travel agent. A trip ends with its bookings and one charge, or with nothing."""

import os
from typing import Any, Literal

import httpx
import offline_model
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langgraph.graph.state import CompiledStateGraph
from pydantic import BaseModel, PositiveInt

from counterfoil import Accepted, Applied, Declined, NotSeen, TimedOut, current, effect, undo, wait_for

PROMPT = (
    "You book trips, under the id that the customer gives. Book the flight and the hotel, and then check out with "
    "the sum of their prices. If that fails, the bookings are gone: book again only if there is another card."
)
HTTP = httpx.Client(headers={"Connection": "close"}, trust_env=False)


class Order(BaseModel):
    reference: str
    cents: int


class Passport(BaseModel):
    number: str


def request(method: str, path: str, **body: object) -> Any:
    """Call a supplier. Each drops repeats of an idempotency key, so the effects below have a `dedupe_window`."""
    url = os.environ.get("SUPPLIERS_URL", "http://127.0.0.1:8124") + path
    headers = {"Idempotency-Key": current().idempotency_key}
    return HTTP.request(method, url, json=body, headers=headers).raise_for_status().json()


def cancel_original() -> str:
    return request("DELETE", f"/orders/{current().undoing.result.reference}")


@effect(key="{trip}", dedupe_window="24h", summary="Book a flight to {city} for trip {trip}")
def book_flight(trip: str, city: str) -> Order:
    """Book the trip's flight."""
    return Order(**request("POST", "/orders", supplier="airline", trip=trip, what=city))


@effect(key="{trip}", undoes=book_flight, dedupe_window="24h", summary="Cancel the flight of trip {trip}")
def cancel_flight(trip: str) -> str:
    """Cancel the trip's flight, after which another can be booked."""
    return cancel_original()


@effect(key="{trip}", dedupe_window="24h", summary="Book a hotel in {city} for trip {trip}")
def book_hotel(trip: str, city: str) -> Order:
    """Book the trip's hotel."""
    return Order(**request("POST", "/orders", supplier="hotel", trip=trip, what=city))


@effect(key="{trip}", undoes=book_hotel, dedupe_window="24h", summary="Cancel the hotel of trip {trip}")
def cancel_hotel(trip: str) -> str:
    """Cancel the trip's hotel, after which another can be booked."""
    return cancel_original()


def find_charge() -> Applied[Order] | NotSeen:
    """Ask the bank, in case its webhook is lost."""
    transfer = request("GET", "/order")
    if transfer is None or transfer["status"] == "pending":
        return NotSeen()
    if transfer["status"] == "declined":
        raise Declined("The bank declined the card.")
    return Applied(Order(**transfer))


@effect(
    key="{trip}",
    approve=True,
    role="finance",
    editable=["cents"],
    summary="Charge {cents} cents to the {card} card for trip {trip}",
    lookup=find_charge,
    dedupe_window="24h",
)
def charge(trip: str, cents: PositiveInt, card: str) -> Order:
    transfer = request("POST", "/orders", supplier="bank", trip=trip, what=card, cents=cents)
    raise Accepted(transfer["reference"], within="2d")  # The outcome comes to bank_webhook.py.


@effect(key="{trip}", undoes=charge, dedupe_window="24h", summary="Refund trip {trip}")
def refund(trip: str) -> str:
    return cancel_original()


def check_out(trip: str, cents: PositiveInt, card: Literal["visa", "expired"]) -> str:
    """Wait for the traveller's passport, and charge their card. If either fails, the bookings are cancelled."""
    try:
        wait_for("passport", type=Passport, timeout="3d")
        paid = charge(trip, cents, card)
    except (Declined, TimedOut) as error:
        undo()
        return f"Nothing is booked or paid. {error}"
    return f"Trip {trip} is booked, and {paid.cents} cents are paid."


TOOLS = [book_flight, cancel_flight, book_hotel, cancel_hotel, check_out]


def graph() -> CompiledStateGraph:
    name = os.environ.get("TRAVEL_MODEL")
    return create_agent(init_chat_model(name) if name else offline_model.MODEL, TOOLS, system_prompt=PROMPT)
