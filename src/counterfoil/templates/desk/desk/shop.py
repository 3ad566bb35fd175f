"""The shop's client. Replace this file with calls to your own services.

It never retries. A client that did could pay twice inside a single call, where no ledger can see it.
"""

import json
import os
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from typing_extensions import TypedDict

from counterfoil import NotSent

from . import standin

_TIMEOUT_SECONDS = 10


class Order(TypedDict):
    id: str
    items: str
    status: str
    total_cents: int
    refunded_cents: int


class Receipt(TypedDict):
    number: int
    order_id: str
    amount_cents: int


class Refused(Exception):
    """The shop said no, and changed nothing."""


def order(order_id: str) -> Order:
    return _request("/order?" + urlencode({"order_id": order_id}))


def refund(order_id: str, amount_cents: int, reference: str) -> Receipt:
    return _request("/refund", {"order_id": order_id, "amount_cents": amount_cents, "reference": reference})


def find_refund(reference: str) -> Receipt | None:
    return _request("/refund?" + urlencode({"reference": reference}))


def mail(order_id: str, text: str) -> str:
    return _request("/mail", {"order_id": order_id, "text": text})


def counts() -> dict[str, int]:
    return _request("/counts")


def _request(path: str, body: dict[str, Any] | None = None) -> Any:
    address = os.environ.get("SHOP_URL") or standin.on_demand()
    data = None if body is None else json.dumps(body).encode()
    try:
        # A proxy from the environment could not reach a shop on this machine.
        with build_opener(ProxyHandler({})).open(address + path, data, _TIMEOUT_SECONDS) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code == 422:
            raise Refused(json.load(error)) from None
        raise  # A server error may come after the payment. Left as it is, it makes the outcome unknown.
    except URLError as error:
        if isinstance(error.reason, ConnectionRefusedError):
            raise NotSent(f"The shop at {address} is not listening.") from error
        raise
