"""Webhooks to be sent. Each is written in the transaction of what it tells of, so a crash loses none."""

import uuid
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, and_, false, or_, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import WebhookRecord, endpoints, outbox

DUE = "mail"  # The subject that is notified when there is a webhook to send.
SDK_RUN_CLOSED = "leg.closed"  # To the address that the SDK run's own request gave.
UNKNOWN = "effect.unknown"
# A lookup settles most doubt at once, and nobody need hear of that.
_DELAYS = {UNKNOWN: 2.0}
LEFT_TO_OTHERS = 7 * 86400
"""How long a webhook that a process may not send waits for one that may."""
_ENDPOINTS = Prepared(select(endpoints.c.url))


def subscribed(tx: Tx) -> set[str]:
    return {row.url for row in tx.all(_ENDPOINTS)}


def subscribe(tx: Tx, urls: Collection[str]) -> set[str]:
    """Set the operator's endpoints. Delete the unsent webhooks of any that were dropped, and return those URLs."""
    before = subscribed(tx)
    if dropped := before - {*urls}:
        tx.execute(endpoints.delete().where(endpoints.c.url.in_(dropped)))
        tx.execute(outbox.delete().where(outbox.c.kind != SDK_RUN_CLOSED, outbox.c.url.in_(dropped)))
    for url in sorted({*urls} - before):
        tx.append_if_absent(endpoints, {"url": url})
    return dropped


def announce(tx: Tx, kind: str, thread_id: int, run_id: str, /, **data: Any) -> None:
    """Queue a webhook to each of the operator's endpoints."""
    for endpoint in tx.all(_ENDPOINTS):
        thread = tx.lock(thread_id)
        about = {"tenant": thread.tenant, "thread": thread.name, "run_id": run_id}
        add(tx, thread_id, endpoint.url, kind, about | data)


def add(tx: Tx, thread_id: int, url: str, kind: str, data: dict[str, Any]) -> None:
    tx.notifications.add(DUE)
    times = {"due_at": tx.now + _DELAYS.get(kind, 0), "created_at": tx.now}
    row = {"id": uuid.uuid4().hex, "thread_id": thread_id, "url": url, "kind": kind, "data": data, "attempts": 0}
    tx.append(outbox, [row | times])


def due(
    tx: Tx, limit: int, *, busy: Collection[str], ours: Collection[str], unlisted: Collection[str]
) -> Sequence[WebhookRecord]:
    """Return what one process should attend to, oldest first.

    Its `busy` receivers are left out. So is what only another process may send, until that is overdue: the operator's
    webhooks to other URLs than `ours`, and runs' own to its `unlisted` receivers.
    """
    is_sdk_run = outbox.c.kind == SDK_RUN_CLOSED
    is_ours = or_(and_(is_sdk_run, ~_goes_to(unlisted)), and_(~is_sdk_run, outbox.c.url.in_(ours)))
    is_overdue = outbox.c.due_at < tx.now - LEFT_TO_OTHERS
    query = select(outbox).where(outbox.c.due_at <= tx.now, ~_goes_to(busy), or_(is_ours, is_overdue))
    return tx.records(WebhookRecord, query.order_by(outbox.c.due_at).limit(limit))


def _goes_to(receivers: Collection[str]) -> ColumnElement[bool]:
    """Match the addresses that, with a slash added, begin with one of these."""
    return or_(false(), *(outbox.c.url.concat("/").startswith(it, autoescape=True) for it in receivers))


def take(tx: Tx, seen: WebhookRecord, seconds: float) -> bool:
    """Claim a webhook's next attempt. Should this process die, another tries again after `seconds`."""
    unchanged = outbox.update().where(outbox.c.id == seen.id, outbox.c.attempts == seen.attempts)
    return bool(tx.execute(unchanged.values(attempts=seen.attempts + 1, due_at=tx.now + seconds)))


def postpone(tx: Tx, id: str, seconds: float) -> None:
    tx.change(outbox, id, due_at=tx.now + seconds)


def remove(tx: Tx, id: str) -> None:
    tx.execute(outbox.delete().where(outbox.c.id == id))
