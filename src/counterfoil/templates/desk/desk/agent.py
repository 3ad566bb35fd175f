"""The agent and its three tools. The two that cannot be taken back are effects."""

import json
import os
from typing import Annotated

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langgraph.graph.state import CompiledStateGraph
from pydantic import Field

from counterfoil import Applied, NotSeen, current, effect

from . import scripted, shop

APPROVAL_ABOVE_CENTS = 10_000

PROMPT = (
    "You are a shop's support desk. Look an order up before you act on it. Refund only what the customer asks for, "
    "then mail them a confirmation. Amounts are in cents. If a tool refuses, say why and do not try again."
)


def look_up_order(order_id: str) -> shop.Order | str:
    """Look up an order: its items, its total and what has been refunded."""
    # It only reads, so it is an ordinary tool and may run any number of times.
    try:
        return shop.order(order_id)
    except shop.Refused as refusal:
        return str(refusal)


def find_refund() -> Applied[shop.Receipt] | NotSeen:
    """Asked after a crash or a timeout. Not finding it is no proof that it failed: it may be on its way."""
    receipt = shop.find_refund(current().idempotency_key)
    return Applied(receipt) if receipt else NotSeen()


@effect(
    key="{order_id}",  # One refund an order, whoever asks and however often.
    approve=lambda amount_cents: amount_cents > APPROVAL_ABOVE_CENTS,
    role="finance",
    summary=lambda order_id, amount_cents: f"Refund {amount_cents / 100:.2f} on order {order_id}",
    editable=["amount_cents"],  # An approver may change it.
    lookup=find_refund,
    declines=shop.Refused,
    amount="amount_cents",  # What counts against `amount` in policy.yaml.
)
def refund(order_id: str, amount_cents: Annotated[int, Field(gt=0)]) -> shop.Receipt:
    """Refund money on an order."""
    return shop.refund(order_id, amount_cents, reference=current().idempotency_key)


# One mail an order in each ticket (a thread). The text is no part of the key, because a model rewords it.
# The mail service cannot be asked what it sent, so after doubt the run waits for `counterfoil resolve`.
@effect(
    key=lambda order_id: f"{order_id}/{current().thread}",
    summary="Mail the customer of order {order_id}",
    declines=shop.Refused,
)
def mail_customer(order_id: str, text: str) -> str:
    """Mail the customer who placed an order."""
    return shop.mail(order_id, text)


def build(model: BaseChatModel) -> CompiledStateGraph:
    return create_agent(model, [look_up_order, refund, mail_customer], system_prompt=PROMPT)


def graph() -> CompiledStateGraph:
    """What langgraph.json points at. See .env for how to choose a model."""
    if name := os.environ.get("DESK_MODEL"):
        return build(init_chat_model(name, **json.loads(os.environ.get("DESK_MODEL_OPTIONS") or "{}")))
    return build(scripted.model())
