"""Webhooks and notices to be sent. Each is written in the transaction of what it tells of, so a crash loses none."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, and_, bindparam, false, null, or_, select

from counterfoil.core.notice import Notice, Route
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import WebhookRecord, channels, endpoints, outbox

DUE = "mail"  # The subject that is notified when there is a webhook to send.
SDK_RUN_CLOSED = "leg.closed"  # To the address that the SDK run's own request gave.
UNKNOWN = "effect.unknown"
# A lookup settles most doubt at once, and nobody need hear of that.
_DELAYS = {UNKNOWN: 2.0}
LEFT_TO_OTHERS = 7 * 86400
"""How long a webhook that a process may not send waits for one that may."""
_ANY_DUE = Prepared(select(outbox.c.id).where(outbox.c.due_at <= bindparam("now")).limit(1))
_ENDPOINTS = Prepared(select(endpoints.c.url))
# An endpoint has no route.
_RECEIVERS = Prepared(select(channels.c.id, channels.c.route).union_all(select(endpoints.c.url, null())))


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


def announce(tx: Tx, kind: str, thread_id: int, run_id: str, notice: Notice | None = None, /, **data: Any) -> None:
    """Queue a webhook to each of the operator's endpoints, and the notice to each channel that takes it."""
    urls, routes = _receivers(tx)
    for url in urls:
        thread = tx.lock(thread_id)
        about = {"tenant": thread.tenant, "thread": thread.name, "run_id": run_id}
        add(tx, thread_id, url, kind, about | data)
    if notice is not None:
        add_notice(tx, thread_id, notice, routes)


def expect_receivers(tx: Tx) -> None:
    tx.expect(_RECEIVERS)


def _receivers(tx: Tx) -> tuple[list[str], dict[str, Route]]:
    """Return the endpoints' URLs, and the channels' routes by their ids."""
    rows = tx.all(_RECEIVERS)
    return [it.id for it in rows if it.route is None], {it.id: Route(**it.route) for it in rows if it.route}


def all_routes(tx: Tx) -> dict[str, Route]:
    return _receivers(tx)[1]


def add_notice(tx: Tx, thread_id: int, notice: Notice, routes: Mapping[str, Route] | None = None) -> None:
    """Queue a notice, and any reminder, to each channel that takes it: of these, or else of all."""
    row = {"thread_id": thread_id, "subject_id": notice.subject_id, "data": {}, "attempts": 0, "created_at": tx.now}
    for id, route in (all_routes(tx) if routes is None else routes).items():
        for kind, due_at in route.schedule(notice, tx.now).items():
            tx.append(outbox, [row | {"id": uuid.uuid4().hex, "url": id, "kind": kind, "due_at": due_at}])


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
    if tx.first(_ANY_DUE, now=tx.now) is None:  # Building the query below is most of the cost of an idle poll.
        return ()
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
    return bool(tx.count_changed(unchanged.values(attempts=seen.attempts + 1, due_at=tx.now + seconds)))


def postpone(tx: Tx, id: str, seconds: float) -> None:
    tx.change(outbox, id, due_at=tx.now + seconds)


def remove(tx: Tx, id: str) -> None:
    tx.execute(outbox.delete().where(outbox.c.id == id))
