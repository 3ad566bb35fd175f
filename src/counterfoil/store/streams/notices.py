"""The channels that notices go to, and which of the outbox's notices each should be sent now.

A channel is sent one message at a time, which tells of all that is ready. A row of the outbox holds only the id of its
subject, so whether that still waits, and what is said of it, are read when it is sent.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, case, func, select

from counterfoil.core.effect_state import State
from counterfoil.core.notice import Notice, NoticeKind, Route
from counterfoil.core.run import MOVING, RunStatus, WaitKind
from counterfoil.core.values import digest
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import ChannelRecord, approvals, channels, effects, questions, runs, waits
from counterfoil.store.streams import outbox

# All in seconds. A run's notices go together: once it has added none for so long, or for longer while it is moving.
_QUIET, _QUIET_WHILE_MOVING, _LONGEST_HOLD = 2, 30, 300
# How long an unknown effect is left to its lookups and resends.
_LOOKUPS = 60
# A reminder takes others along that would be due this soon.
_EARLY = 900
# The rest after a message doubles for as long as more keep coming.
_SHORTEST_REST, _LONGEST_REST = 10, 120
_SOONEST_RETRY, _LATEST_RETRY = 5, 900
_DELETED_AT_ONCE = 500

_BEING_RESENT = (State.STARTED, State.NOT_SENT, State.NOT_APPLIED)
_ROWS = schema.outbox
_KINDS = {
    WaitKind.APPROVAL: NoticeKind.APPROVAL,
    WaitKind.QUESTION: NoticeKind.QUESTION,
    WaitKind.UNKNOWN_EFFECT: NoticeKind.UNKNOWN,
    WaitKind.STUCK_UNDO: NoticeKind.STUCK,
}
_WAIT_KIND = case(
    {kind.value: wait.value for wait, kind in _KINDS.items()}, value=_ROWS.c.kind, else_=WaitKind.APPROVAL.value
)
_ITS_WAIT = (waits.c.subject_id == _ROWS.c.subject_id) & (waits.c.kind == _WAIT_KIND)


@dataclass(frozen=True)
class Unsent:
    """A notice in the outbox, with how its subject stands. `run_id` is None if that no longer waits."""

    id: str
    kind: str
    subject_id: str
    due_at: float
    created_at: float
    run_id: str | None
    run_status: RunStatus | None
    wait_due_at: float | None
    """When an approval expires, or an effect is next looked up."""
    state: State | None


@dataclass(frozen=True)
class Batch:
    ready: list[Unsent]
    settled: list[Unsent]


@dataclass(frozen=True)
class Subject:
    """What may be said of the subject of a notice."""

    id: str
    kind: NoticeKind
    tenant: str
    name: str | None = None
    """Its effect's."""
    summary: str | None = None
    arguments: dict[str, Any] | None = None
    question: bytes | None = None
    expires_at: float | None = None


def subscribed(tx: Tx) -> list[ChannelRecord]:
    return tx.records(ChannelRecord, select(channels).order_by(channels.c.name))


def subscribe(tx: Tx, wanted: Mapping[str, tuple[str, Route]]) -> set[str]:
    """Set the channels, each a name and a route by its id. Return the names of those that were dropped.

    A new one is told of all that waits already. One that is failing is tried at once, as its address may be mended.
    """
    tx.lock_digest(digest(channels.name))
    before = {it.id: it.name for it in subscribed(tx)}
    if dropped := before.keys() - wanted.keys():
        tx.execute(channels.delete().where(channels.c.id.in_(dropped)))
        tx.execute(_ROWS.delete().where(_ROWS.c.url.in_(dropped)))
    tx.execute(channels.update().where(channels.c.failing_since.is_not(None)).values(next_at=tx.now))
    added = {id: it for id, it in wanted.items() if id not in before}
    for id, (name, route) in added.items():
        tx.append(channels, [{"id": id, "name": name, "route": asdict(route), "next_at": tx.now, "rest": 0}])
    for thread_id, notice in _waiting(tx) if added else ():
        outbox.add_notice(tx, thread_id, notice, {id: route for id, (_, route) in added.items()})
    return {*before.values()} - {name for name, _ in wanted.values()}


def _waiting(tx: Tx) -> Iterator[tuple[int, Notice]]:
    query = select(waits, *approvals.c["role", "doubt", "expires_at"]).where(waits.c.kind.in_(_KINDS))
    for row in tx.all(query.outerjoin(approvals, approvals.c.id == waits.c.subject_id)):
        kind = NoticeKind.DOUBTFUL if row.doubt else _KINDS[row.kind]
        yield row.thread_id, Notice(kind, row.subject_id, row.tenant, row.role, row.expires_at)


def with_notices_due(tx: Tx, ours: Collection[str]) -> list[ChannelRecord]:
    """Return those of these channels that have a notice due, and are neither resting nor being sent to."""
    has_some = channels.c.id.in_(select(_ROWS.c.url).where(_ROWS.c.due_at <= tx.now))
    return tx.records(
        ChannelRecord, select(channels).where(channels.c.id.in_(ours), channels.c.next_at <= tx.now, has_some)
    )


def batch(tx: Tx, channel_id: str) -> Batch:
    """Return the notices that a channel should be sent now, and those that there is no more need to send."""
    query = (
        select(*_ROWS.c["id", "kind", "subject_id", "due_at", "created_at"], waits.c.run_id, effects.c.state)
        .add_columns(runs.c.status.label("run_status"), waits.c.due_at.label("wait_due_at"))
        .outerjoin_from(_ROWS, waits, _ITS_WAIT)
        .outerjoin(runs, runs.c.id == waits.c.run_id)
        .outerjoin(effects, effects.c.id == _ROWS.c.subject_id)
        .where(_ROWS.c.url == channel_id, _ROWS.c.due_at <= tx.now + _EARLY)
        .order_by(_ROWS.c.due_at, _ROWS.c.id)
    )
    now, settled, reminders, by_run = tx.now, [], [], defaultdict(list)
    for it in tx.records(Unsent, query):
        has_expired = it.state is None and it.wait_due_at is not None and it.wait_due_at <= now
        if it.kind == NoticeKind.UNKNOWN and it.state in _BEING_RESENT:  # It may be in doubt again in a moment.
            continue
        if it.run_id is None or has_expired:
            settled.append(it)
        elif it.kind == NoticeKind.REMINDER:
            reminders.append(it)
        else:
            by_run[it.run_id, it.kind == NoticeKind.UNKNOWN].append(it)
    ready = [it for of_run in by_run.values() if _is_complete(of_run, now) for it in of_run]
    if any(it.due_at <= now for it in reminders):  # None goes before three quarters of its time have passed.
        ready += (it for it in reminders if it.due_at - now <= (now - it.created_at) / 3)
    return Batch(ready, settled)


def _is_complete(of_run: Sequence[Unsent], now: float) -> bool:
    """Return whether a run is done adding notices, or they have been held long enough."""
    first, last = of_run[0], of_run[-1]
    is_looked_into = first.kind == NoticeKind.UNKNOWN and all(it.wait_due_at is not None for it in of_run)
    if is_looked_into and now < first.created_at + _LOOKUPS:
        return False
    quiet = _QUIET_WHILE_MOVING if last.run_status in MOVING else _QUIET
    return now >= min(last.created_at + quiet, first.created_at + _LONGEST_HOLD)


def subject_of(tx: Tx, notice: Unsent) -> Subject:
    id, kind, expires_at = notice.subject_id, NoticeKind(notice.kind), None
    if kind == NoticeKind.QUESTION:
        question = tx.get(questions, id)
        return Subject(id, kind, question.tenant, question=question.value if question.task_id else None)
    effect_id = id
    if kind not in (NoticeKind.UNKNOWN, NoticeKind.STUCK):
        approval = tx.get(approvals, id)
        if approval.effect_id is None:
            return Subject(id, kind, approval.tenant, arguments=approval.budget, expires_at=approval.expires_at)
        effect_id, expires_at = approval.effect_id, approval.expires_at
    effect = tx.get(effects, effect_id)
    return Subject(id, kind, effect.tenant, effect.name, effect.summary, effect.arguments, expires_at=expires_at)


def take(tx: Tx, seen: ChannelRecord, seconds: float) -> bool:
    """Claim a channel's next message. Should this process die, another tries again after `seconds`."""
    unchanged = channels.update().where(channels.c.id == seen.id, channels.c.next_at == seen.next_at)
    return bool(tx.count_changed(unchanged.values(next_at=tx.now + seconds)))


def remove(tx: Tx, notices: Sequence[Unsent]) -> None:
    ids = sorted(it.id for it in notices)
    for start in range(0, len(ids), _DELETED_AT_ONCE):
        tx.execute(_ROWS.delete().where(_ROWS.c.id.in_(ids[start : start + _DELETED_AT_ONCE])))


def note_sent(tx: Tx, seen: ChannelRecord, notices: Sequence[Unsent], problem: str | None) -> None:
    """Record that a message has gone, and let the channel rest. With a `problem`, it missed some recipients."""
    is_busy = seen.sent_at is not None and min(it.due_at for it in notices) < seen.sent_at + 2 * seen.rest
    rest = min(2 * seen.rest, _LONGEST_REST) if is_busy else _SHORTEST_REST
    times = {"sent_at": tx.now, "next_at": tx.now + rest, "failing_since": None}
    tx.change(channels, seen.id, **times, rest=rest, problem=problem)
    remove(tx, notices)


def note_failure(tx: Tx, seen: ChannelRecord, problem: str) -> None:
    """Record that a message did not go. The longer that has been so, the later the next attempt."""
    since = seen.failing_since or tx.now
    delay = min(max((tx.now - since) / 2, _SOONEST_RETRY), _LATEST_RETRY)
    tx.change(channels, seen.id, failing_since=since, next_at=tx.now + delay, problem=problem)


def backlog(tx: Tx, *by: ColumnElement[Any]) -> Sequence[Any]:
    """Count the notices that are due and still needed, as `(count, age of the oldest, *by)` for each group."""
    query = select(func.count(), tx.now - func.min(_ROWS.c.due_at), *by).join_from(_ROWS, waits, _ITS_WAIT)
    query = query.join(channels, channels.c.id == _ROWS.c.url).where(_ROWS.c.due_at <= tx.now)
    return tx.all(query.group_by(*by))


def status(tx: Tx) -> dict[str, Any]:
    """Return how each channel stands, and the tenants in which something waits that no channel covers."""

    def ago(at: float | None) -> float | None:
        return None if at is None else round(tx.now - at, 1)

    if not (found := subscribed(tx)):
        return {"channels": [], "untold_tenants": []}
    unsent = {id: {"count": count, "oldest": round(age, 1)} for count, age, id in backlog(tx, channels.c.id)}
    routes = [Route(**it.route) for it in found]
    tenants = sorted(row.tenant for row in tx.all(select(waits.c.tenant).where(waits.c.kind.in_(_KINDS)).distinct()))
    return {
        "channels": [
            {"name": it.name, **unsent.get(it.id, {"count": 0, "oldest": None}), "sent": ago(it.sent_at)}
            | {"failing_for": ago(it.failing_since), "problem": it.problem}
            for it in found
        ],
        "untold_tenants": [tenant for tenant in tenants if not any(route.covers(tenant) for route in routes)],
    }
