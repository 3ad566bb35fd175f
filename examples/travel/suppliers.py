"""Stand-ins for an airline, a hotel and a bank, in a process of their own. They keep a log of what they did."""

import asyncio
import json
import os
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal

import httpx
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Header
from pydantic import BaseModel, Field
from standardwebhooks import Webhook

SECRET = os.environ.get("BANK_SECRET", "whsec_" + "demo" * 8)
WEBHOOK_URL = os.environ.get("BANK_WEBHOOK_URL", "http://127.0.0.1:8123/bank")
IS_MANUAL = "BANK_MANUAL" in os.environ  # Then a transfer is pending until a test settles it.
PRICES = {"airline": 30_000, "hotel": 20_000}

Key = Annotated[str, Header(alias="Idempotency-Key")]


class Order(BaseModel):
    supplier: Literal["airline", "hotel", "bank"]
    trip: str
    what: str
    cents: int = 0
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    status: str = "new"


app = FastAPI()
orders: dict[str, Order] = {}
by_key: dict[str, Order] = {}
log: list[Order] = []


def record(order: Order, status: str) -> None:
    order.status = status
    log.append(order.model_copy())
    print(f"{order.trip}: {order.supplier} {status} {order.what}, {order.cents} cents", flush=True)


@app.post("/orders")
async def place(order: Order, key: Key, later: BackgroundTasks) -> Order:
    if key not in by_key:
        by_key[key] = orders[order.reference] = order
        order.cents = PRICES.get(order.supplier, order.cents)
        record(order, "pending" if order.supplier == "bank" else "booked")
        if order.supplier == "bank" and not IS_MANUAL:
            later.add_task(settle, order.reference, after=1)
    return by_key[key]


@app.delete("/orders/{reference}")
async def cancel(reference: str, key: Key) -> str:
    if key not in by_key:
        by_key[key] = orders[reference]
        record(orders[reference], "cancelled")
    return f"Cancelled {reference}."


@app.get("/order")
async def find(key: Key) -> Order | None:
    return by_key.get(key)


@app.get("/log")
async def read_log(trip: str) -> list[Order]:
    return [entry for entry in log if entry.trip == trip]


@app.post("/orders/{reference}/settle")
async def settle(reference: str, after: float = 0, notify: bool = True) -> None:
    """End a transfer, and send the signed webhook. It is sent only once, so it can be lost."""
    await asyncio.sleep(after)
    if (transfer := orders[reference]).status == "pending":
        record(transfer, "declined" if transfer.what == "expired" else "paid")
    if notify:
        body, now = json.dumps(transfer.model_dump()), datetime.now(UTC)
        signature = Webhook(SECRET).sign(reference, now, body)
        headers = {"webhook-id": reference, "webhook-timestamp": f"{int(now.timestamp())}"}
        with suppress(httpx.TransportError):
            async with httpx.AsyncClient(trust_env=False) as client:
                await client.post(WEBHOOK_URL, content=body, headers={**headers, "webhook-signature": signature})


if __name__ == "__main__":
    address = httpx.URL(os.environ.get("SUPPLIERS_URL", "http://127.0.0.1:8124"))
    uvicorn.run(app, host=address.host, port=address.port, log_level="warning")
