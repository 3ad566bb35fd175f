"""Reading a thread's events, and the short-lived tokens that go between them."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, and_, bindparam, select, text

from counterfoil.core import limits
from counterfoil.core.run import Event, RunStatus
from counterfoil.core.values import moment
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import EffectRecord, events, runs, stream
from counterfoil.store.schema.events_and_spans import FINDINGS, EventRecord

# A follower renews its mark well within this; one that vanished stops costing anything after it.
FOLLOW_SECONDS = 30.0

_AFTER = (
    select(events)
    .where(events.c.thread_id == bindparam("thread_id"), events.c.seq > bindparam("seq"))
    .order_by(events.c.seq)
    .limit(bindparam("limit", type_=BigInteger))
)
_OF_RUN = _AFTER.where(events.c.run_id == bindparam("run_id"))
_TOKEN_ROWS = 100
_TOKENS = (
    select(*stream.c["id", "after_seq", "run_id", "at", "data"])
    .where(stream.c.thread_id == bindparam("thread_id"), stream.c.at.is_not(None), stream.c.id > bindparam("row_id"))
    .where(stream.c.after_seq.between(bindparam("first"), bindparam("last")))
    .order_by(stream.c.id)
    .limit(_TOKEN_ROWS)
)


@dataclass(frozen=True)
class TokenRow:
    id: int
    after_seq: int
    run_id: str
    at: float
    data: bytes


def after(tx: Tx, thread_id: int, seq: int, limit: int | None = None, run_id: str | None = None) -> list[Event]:
    given = {"thread_id": thread_id, "seq": seq, "limit": limit or 2**62}
    rows = tx.all(_AFTER, **given) if run_id is None else tx.all(_OF_RUN, **given, run_id=run_id)
    return [Event(e.seq, e.kind, e.data, e.run_id, moment(e.at)) for e in rows]


def of_kinds(tx: Tx, thread_id: int, run_id: str, kinds: Collection[str]) -> list[Event]:
    rows = tx.all(_OF_RUN.where(events.c.kind.in_(kinds)), thread_id=thread_id, seq=0, limit=2**62, run_id=run_id)
    return [Event(e.seq, e.kind, e.data, e.run_id, moment(e.at)) for e in rows]


def was_cleared_by_person(tx: Tx, effect: EffectRecord) -> bool:
    """Return whether a person has said of any attempt of this effect that it was never applied."""
    return any("by" in it.data for it in findings(tx, effect, "effect.not_applied"))


def was_contradicted(tx: Tx, effect: EffectRecord) -> bool:
    return bool(findings(tx, effect, "effect.contradicted"))


def contradicted_in(tx: Tx, run_ids: Collection[str]) -> set[str]:
    """Return the ids of these runs' effects that were contradicted."""
    ours = text(FINDINGS), events.c.run_id.in_(run_ids), events.c.kind == "effect.contradicted"
    return {row.data["effect"] for row in tx.all(select(events.c.data).where(*ours))}


def who_failed(tx: Tx, effect: EffectRecord) -> str | None:
    """Return the operator who resolved an effect as not done, or None if its service said so."""
    return who_failed_each(tx, [effect]).get(effect.id)


def who_failed_each(tx: Tx, effects: Sequence[EffectRecord]) -> dict[str, str]:
    ours = text(FINDINGS), events.c.run_id.in_({it.run_id for it in effects}), events.c.kind == "effect.failed"
    # Theirs are nearly always the first of these, so a run's other failures are not all decrypted.
    latest_first = select(events).where(*ours, events.c.at <= max(it.updated_at for it in effects))
    unseen, found = {it.id for it in effects}, {}
    with closing(tx.scan(EventRecord, latest_first.order_by(events.c.at.desc()), rows=4 * len(effects))) as failures:
        while unseen and (failure := next(failures, None)):
            if (id := failure.data["effect"]) in unseen and is_by_operator(failure.data):
                found[id] = failure.data["by"]
            unseen.discard(id)
    return found


def is_by_operator(finding: dict[str, Any]) -> bool:
    """Return whether an event's data is a person's word. A service's callback names its sender too."""
    return "by" in finding and "evidence" not in finding


def findings(tx: Tx, effect: EffectRecord, *kinds: str) -> list[Event]:
    """Return an effect's events of these kinds, which must be among `FINDINGS`, oldest first."""
    query = select(events).where(text(FINDINGS), events.c.run_id == effect.run_id, events.c.kind.in_(kinds))
    ours = sorted((row for row in tx.all(query) if row.data["effect"] == effect.id), key=lambda row: row.seq)
    return [Event(e.seq, e.kind, e.data, e.run_id, moment(e.at)) for e in ours]


def mark_followed(tx: Tx, thread_id: int) -> None:
    """Ask the thread's driver for tokens."""
    tx.lock(thread_id).followed_until = tx.now + FOLLOW_SECONDS


def with_tokens(tx: Tx, thread_id: int, seq: int, row_id: int) -> tuple[list[Event | TokenRow], bool]:
    """Return a page of events with the rows of tokens in their places, and whether there may be more."""
    page = after(tx, thread_id, seq, limits.PAGE)
    last = page[-1].seq if page else seq
    rows = tx.records(TokenRow, _TOKENS, thread_id=thread_id, row_id=row_id, first=seq, last=last)
    if len(rows) == _TOKEN_ROWS:
        page = [event for event in page if event.seq <= rows[-1].after_seq]
    merged: list[Event | TokenRow] = [*page, *rows]
    merged.sort(key=lambda it: it.after_seq if isinstance(it, TokenRow) else it.seq)
    return merged, len(rows) == _TOKEN_ROWS or len(page) == limits.PAGE


@dataclass(frozen=True)
class GateEvent:
    """A gate's verdict, with the id and the status of its run."""

    id: str
    status: RunStatus
    kind: str | None
    data: dict[str, Any] | None


def verdicts_of_latest(tx: Tx, tenant: str, graph: str, limit: int) -> list[GateEvent]:
    """Return the gate events of a graph's latest runs to succeed or fail, in order.

    A run with no gate events has one row, whose `kind` and `data` are None.
    """
    ours = runs.c.tenant == tenant, runs.c.graph == graph, runs.c.status.in_([RunStatus.SUCCEEDED, RunStatus.FAILED])
    of_graph = select(*runs.c["id", "thread_id", "status"]).where(*ours, runs.c.undoing.is_(None))
    run = of_graph.order_by(runs.c.created_at.desc()).limit(limit).subquery()
    is_verdict = and_(events.c.thread_id == run.c.thread_id, events.c.run_id == run.c.id, events.c.kind.like("gate.%"))
    query = select(run.c.id, run.c.status, events.c.kind, events.c.data).outerjoin_from(run, events, is_verdict)
    return tx.records(GateEvent, query.order_by(events.c.seq))
