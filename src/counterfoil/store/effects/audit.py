"""The audit: each thing that a run asked for, with who decided it and what came of it.

It is read in short transactions, so it holds up no writer and keeps no old version of the database alive.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Column, Select, Text, bindparam, select, text, tuple_

from counterfoil.core import faults
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.budget import RAISE_BUDGET
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.effect_state import STATUS
from counterfoil.core.values import moment
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.runs import removed
from counterfoil.store.schema import approvals, effects, events, runs, threads
from counterfoil.store.schema.events_and_spans import FINDINGS, REPEATS, SIGNALS

_PAGE = 200


@dataclass(frozen=True, kw_only=True)
class AuditStep:
    at: datetime
    kind: str
    by: str | None
    reason: str | None
    evidence: str | None
    approval_id: str | None
    rest_of_node: bool
    via: str | None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One line of the audit. Its fields are the export's columns, which are promised: add new ones at the end."""

    asked_at: datetime
    tenant: str
    requester: str
    name: str
    outcome: str
    arguments: Any = None
    key: str | None = None
    amount: Any = None
    approved_by: Sequence[str] = ()
    rejected_by: str | None = None
    resolved_by: str | None = None
    reason: str | None = None
    result: Any = None
    error: Any = None
    attempts: int = 0
    sent_at: datetime | None = None
    policy_hash: str | None
    policy_mode: str | None
    graph: str | None
    thread: str
    run_id: str | None
    request_id: str | None
    effect_id: str | None = None
    idempotency_key: str | None = None
    erased: bool
    steps: Sequence[AuditStep] = ()
    doubtful: bool = False
    same_as: str | None = None
    summary: str | None = None
    asked: Any = None
    edited_by: Sequence[str] = ()
    reference: str | None = None
    completed_by: str | None = None
    contradicted: bool = False
    undoes: str | None = None
    undone_by: str | None = None
    undo_requested_by: str | None = None
    signalled_by: str | None = None
    decided_via: dict[str, str] = field(default_factory=dict)


_ASKER = (
    *runs.c["requester", "policy_hash", "policy_mode", "graph", "request_id"],
    threads.c.name.label("thread"),
    threads.c.erased_at.label("thread_erased_at"),
)
_COPIED = (
    *("name", "key", "amount", "error", "attempts", "idempotency_key", "same_as"),
    *("summary", "asked", "reference", "undoes", "undone_by"),
)
_OF_EFFECT = effects.c[
    *_COPIED,
    *("id", "run_id", "tenant", "state", "ending", "arguments", "result", "sent_at", "erased_at", "created_at"),
]
_TENANT = bindparam("tenant", type_=Text)
_EFFECTS = select(*_OF_EFFECT, *_ASKER).join_from(effects, runs).join(threads, threads.c.id == effects.c.thread_id)
_GRANTS = (
    select(*approvals.c["id", "run_id", "tenant", "status", "budget", "approved_by", "created_at"], *_ASKER)
    .join_from(approvals, runs)
    .join(threads, threads.c.id == approvals.c.thread_id)
    .where(approvals.c.effect_id.is_(None))
)
_REPEATS = (
    select(events, runs.c.tenant, *_ASKER)
    .join_from(events, runs, runs.c.id == events.c.run_id)
    .join(threads, threads.c.id == events.c.thread_id)
    .where(text(REPEATS), runs.c.tenant.concat("") == _TENANT)  # Or SQLite would walk all of the tenant's runs.
)
_SIGNALS = (
    select(events, threads.c.tenant, threads.c.starter, *_ASKER)
    .join_from(events, threads)
    .outerjoin(runs, runs.c.id == events.c.run_id)  # A signal may come before its run.
    .where(text(SIGNALS), threads.c.tenant.concat("") == _TENANT)
)
_IDS: Any = bindparam("ids", expanding=True)
_FINDINGS = select(events).where(text(FINDINGS), events.c.run_id.in_(_IDS))
_APPROVALS = select(*approvals.c["id", "effect_id", "status", "approved_by", "doubt"]).where(
    approvals.c.run_id.in_(_IDS)
)
_REPEATED = select(*effects.c["id", "key", "arguments", "erased_at"]).where(effects.c.id.in_(_IDS))

_GIVEN = (ApprovalStatus.APPROVED, ApprovalStatus.USED)
_OF_GRANT: dict[str, str] = {
    ApprovalStatus.PENDING: EffectStatus.PROPOSED,
    ApprovalStatus.USED: "granted",
    ApprovalStatus.REJECTED: Ending.REJECTED,
    ApprovalStatus.EXPIRED: Ending.EXPIRED,
    ApprovalStatus.VOID: Ending.DROPPED,
}


def has_tenant(tx: Tx, tenant: str) -> bool:
    has_thread = tx.first(select(threads.c.id).where(threads.c.tenant == tenant).limit(1)) is not None
    return has_thread or removed.until(tx, tenant) is not None


def entries(db: Database, tenant: str, since: float | None, until: float | None) -> Iterator[Entry]:
    """Yield a tenant's entries, oldest first. Those made after the reading began are left out, so that it ends."""
    now = db.read(lambda tx: tx.now)
    # Times are shown to the nearest microsecond, and a row that is shown at a bound has to count as on it.
    paged = partial(_paged, db, tenant, (since or 0) - 5e-7, now if until is None else min(now, until - 5e-7))
    kept = heapq.merge(
        paged(_EFFECTS.where(effects.c.tenant == _TENANT), effects.c["created_at", "id"], _of_effects),
        paged(_GRANTS.where(approvals.c.tenant == _TENANT), approvals.c["created_at", "id"], _of_grants),
        paged(_REPEATS, events.c["at", "thread_id", "seq"], _of_repeats),
        paged(_SIGNALS, events.c["at", "thread_id", "seq"], _of_signals),
        key=lambda entry: entry.asked_at,
    )
    return _with_removals(db, tenant, since or 0, kept)


def _with_removals(db: Database, tenant: str, since: float, kept: Iterator[Entry]) -> Iterator[Entry]:
    """Say in a first entry if retention has removed some of the period, and in a last if it has done so meanwhile."""
    told = None
    of_no_run: dict[str, Any] = dict.fromkeys(("policy_hash", "policy_mode", "graph", "run_id", "request_id"))
    for rows in (kept, ()):
        until = db.read(partial(removed.until, tenant=tenant))
        if until is not None and since <= until != told:
            told = until
            yield Entry(
                **of_no_run,
                asked_at=moment(until),
                tenant=tenant,
                requester="",
                thread="",
                name="retention",
                outcome="removed",
                reason="Retention has removed runs up to this time, so the audit is complete only after it.",
                erased=False,
            )
        yield from rows


def _paged(
    db: Database,
    tenant: str,
    since: float,
    until: float,
    query: Select[Any],
    columns: Any,
    build: Callable[[Tx, Sequence[Row]], list[Entry]],
) -> Iterator[Entry]:
    order: list[Column[Any]] = list(columns)
    query = query.where(order[0] < until).order_by(*order).limit(_PAGE)

    def read(tx: Tx, last: tuple[Any, ...] | None) -> tuple[Sequence[Row], list[Entry]]:
        later = [order[0] >= since] if last is None else [order[0] >= last[0], tuple_(*order) > last]
        rows = tx.all(query.where(*later), tenant=tenant)
        return rows, build(tx, rows) if rows else []

    rows, page = db.read(partial(read, last=None))
    while rows:
        faults.reach("audit.read")
        yield from page
        rows, page = db.read(partial(read, last=tuple(getattr(rows[-1], column.name) for column in order)))


def _asked(row: Row, at: float) -> dict[str, Any]:
    names = ("tenant", "requester", "policy_hash", "policy_mode", "graph", "thread", "run_id", "request_id")
    return {"asked_at": moment(at), **{name: getattr(row, name) for name in names}}


def _findings(tx: Tx, rows: Sequence[Row], effect_of: dict[str, str]) -> dict[str, list[Row]]:
    """Return the events about each row, in order. `effect_of` maps an approval's id to its effect's."""
    found: dict[str, list[Row]] = {row.id: [] for row in rows}
    for event in tx.all(_FINDINGS, ids=list({row.run_id for row in rows})):
        if event.kind == "undo.requested":  # It begins a run, all of whose effects are its doing.
            subjects = [row.id for row in rows if row.run_id == event.run_id]
        elif approval := event.data.get("approval"):
            subjects = [effect_of.get(approval, approval)]
        else:
            subjects = [event.data["effect"]]
        for subject in found.keys() & subjects:
            found[subject].append(event)
    return {id: sorted(theirs, key=lambda event: event.seq) for id, theirs in found.items()}


def _decided(found: Sequence[Row]) -> dict[str, Any]:
    steps = [
        AuditStep(
            at=moment(event.at),
            kind=event.kind,
            by=event.data.get("by"),
            reason=event.data.get("reason") or event.data.get("why") or event.data.get("message"),
            evidence=event.data.get("evidence"),
            approval_id=event.data.get("approval"),
            rest_of_node=bool(event.data.get("rest_of_node")),
            via=event.data.get("via"),
        )
        for event in found
    ]
    # A person's word on one attempt says nothing of the next, if that was lost too.
    doubted = max((event.seq for event in found if event.kind == "effect.unknown"), default=0)
    said = [it for it in reversed(found) if it.data.get("by")]
    callbacks = [it for it in said if it.data.get("evidence") == "callback"]
    by_people = [it for it in said if it not in callbacks and (it.seq > doubted or not it.kind.startswith("effect."))]

    def last_by(kind: str | tuple[str, ...], among: Sequence[Row] = by_people) -> str | None:
        return next((event.data["by"] for event in among if event.kind.startswith(kind)), None)

    return {
        "rejected_by": last_by("approval.rejected"),
        "resolved_by": last_by("effect.") or last_by("approval.same"),
        "completed_by": last_by(("effect.committed", "effect.failed"), callbacks),
        "undo_requested_by": last_by("undo.requested"),
        "reason": by_people[0].data.get("reason") if by_people else None,
        "steps": steps,
        "decided_via": {step.by: step.via for step in steps if step.via},
    }


def _of_effects(tx: Tx, rows: Sequence[Row]) -> list[Entry]:
    asked = tx.all(_APPROVALS, ids=list({row.run_id for row in rows}))
    found = _findings(tx, rows, {it.id: it.effect_id for it in asked if it.effect_id})
    approvers = defaultdict(list, {it.effect_id: it.approved_by for it in asked if it.status in _GIVEN})
    doubted = {it.effect_id for it in asked if it.doubt is not None}

    def entry(row: Row) -> Entry:
        against = [event for event in found[row.id] if event.kind == "effect.contradicted"]
        late = against[0] if against and STATUS[row.state] == EffectStatus.FAILED else None
        editors = (event.data["by"] for event in found[row.id] if event.kind == "approval.edited")
        return Entry(
            **_asked(row, row.created_at),
            **_decided(found[row.id]),
            **{name: getattr(row, name) for name in _COPIED},
            outcome="contradicted" if late else row.ending or STATUS[row.state],
            arguments=None if row.erased_at else row.arguments,
            approved_by=approvers[row.id],
            result=late.data.get("result") if late else row.result,
            sent_at=row.sent_at and moment(row.sent_at),
            effect_id=row.id,
            erased=row.erased_at is not None,
            doubtful=row.id in doubted,
            edited_by=() if row.asked is None else list(dict.fromkeys(editors)),
            contradicted=bool(against),
        )

    return list(map(entry, rows))


def _of_grants(tx: Tx, rows: Sequence[Row]) -> list[Entry]:
    found = _findings(tx, rows, {})
    return [
        Entry(
            **_asked(row, row.created_at),
            **_decided(found[row.id]),
            name=RAISE_BUDGET,
            outcome=_OF_GRANT[row.status],
            arguments=row.budget,
            approved_by=row.approved_by if row.status in _GIVEN else (),
            erased=row.thread_erased_at is not None,
        )
        for row in rows
    ]


def _of_signals(_: Tx, rows: Sequence[Row]) -> list[Entry]:
    """Return an entry for each signal. Its value is part of its thread's state, and so is not here."""
    return [
        Entry(
            **_asked(row, row.at) | {"requester": row.requester or row.starter},
            name="signal",
            outcome="signalled",
            arguments=None if row.thread_erased_at else {"name": row.data.get("signal")},
            signalled_by=row.data["by"],
            erased=row.thread_erased_at is not None,
        )
        for row in rows
    ]


def _of_repeats(tx: Tx, rows: Sequence[Row]) -> list[Entry]:
    """Return an entry for each call that another's effect answered.

    Only a repeat is known to have had the effect's arguments. The ledger keeps no others.
    """
    holders = {it.id: it for it in tx.all(_REPEATED, ids=list({row.data["effect"] for row in rows}))}

    def entry(row: Row) -> Entry:
        holder, outcome = holders.get(row.data["effect"]), row.kind.removeprefix("effect.")
        if holder is not None and (holder.erased_at is not None or row.thread_erased_at is not None):
            holder = None
        return Entry(
            **_asked(row, row.at),
            name=row.data["name"],
            outcome=outcome,
            arguments=holder.arguments if holder and outcome == "repeated" else None,
            key=holder.key if holder else None,
            effect_id=row.data["effect"],
            erased=holder is None,
        )

    return list(map(entry, rows))
