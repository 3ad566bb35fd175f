"""Stands in for a language model, so that the desk runs with no API key. It matches patterns and nothing more."""

import json
import re
from decimal import Decimal

from langchain.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage

from counterfoil.testing import ScriptedModel

CONFIRMATION = "We have refunded {} on your order."

_ORDER = re.compile(r"\b[A-Z]\d+\b", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!\w)-?\d(?:[\d.,]*\d)?")
_AMOUNT = re.compile(r"\d+(\.\d\d?)?")
_PAID = re.compile(r'"amount_cents": (\d+)')


def model() -> ScriptedModel:
    return ScriptedModel(script=_reply)


def _reply(messages: list[AnyMessage]) -> AIMessage:
    asked_at = max((i for i, message in enumerate(messages) if isinstance(message, HumanMessage)), default=0)
    request = messages[asked_at].text
    results = {message.name: message for message in messages[asked_at:] if isinstance(message, ToolMessage)}

    def call(tool: str, **arguments: object) -> AIMessage:
        return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": f"call-{len(messages)}"}])

    if not (named := _ORDER.search(request)):
        return _say('I understand "Where is order A2?" and "Refund 120.00 on order A1". Set DESK_MODEL for more.')
    order_id = named[0].upper()
    if "look_up_order" not in results:
        return call("look_up_order", order_id=order_id)
    try:
        order = json.loads(results["look_up_order"].text)
    except ValueError:
        return _say(results["look_up_order"].text)
    if "refund" not in request.lower():
        total, refunded = _money(order["total_cents"]), _money(order["refunded_cents"])
        return _say(f"Order {order_id} ({order['items']}) was {order['status']}. Total {total}, refunded {refunded}.")

    numbers = _NUMBER.findall(request)
    if len(numbers) > 1 or not all(map(_AMOUNT.fullmatch, numbers)):
        return _say("Give one amount, written like 120.00, or none to refund the whole order.")
    cents = int(Decimal(numbers[0]) * 100) if numbers else order["total_cents"]
    if "refund" not in results:
        return call("refund", order_id=order_id, amount_cents=cents)
    if results["refund"].status == "error":
        return _say(f"I could not refund order {order_id}. {results['refund'].text}")
    cents = int(_PAID.findall(results["refund"].text)[0])  # An approver may have changed it.
    if order["refunded_cents"]:
        return _say(f"Order {order_id} had already been refunded {_money(cents)}. Nothing more was paid.")
    if "mail_customer" not in results:
        return call("mail_customer", order_id=order_id, text=CONFIRMATION.format(_money(cents)))
    mailed = "but the mail was not sent" if results["mail_customer"].status == "error" else "and mailed the customer"
    return _say(f"I refunded {_money(cents)} on order {order_id} {mailed}.")


def _say(text: str) -> AIMessage:
    return AIMessage(f"[scripted model] {text}")


def _money(cents: int) -> str:
    return f"{cents // 100}.{cents % 100:02}"
