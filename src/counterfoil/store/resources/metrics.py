"""The figures that an operator watches. Each is read from an index of what is open, or from one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, exists, func, select

from counterfoil.core.effect import OPEN, EffectStatus
from counterfoil.core.run import MOVING, RunStatus, WaitKind
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets, gaps
from counterfoil.store.runs import workers
from counterfoil.store.schema import WorkerRecord, approvals, channels, effects, legs, runs, status_in, waits
from counterfoil.store.schema import spending as accounts
from counterfoil.store.streams import notices


class Figure(NamedTuple):
    name: str
    labels: tuple[str, ...]
    """The values of the figure's labels, of which the tenant is first."""
    value: float


class _Open(NamedTuple):
    """A kind of thing that somebody has yet to deal with, and the time from which its age counts."""

    since: Column[float]
    condition: ColumnElement[bool]


_MOVING = status_in(runs, MOVING)
_QUEUED = _Open(runs.c.updated_at, _MOVING & (runs.c.status == RunStatus.QUEUED))
_RUNNING = _Open(runs.c.updated_at, _MOVING & (runs.c.status == RunStatus.RUNNING))
_HELD = _Open(legs.c.created_at, status_in(legs, [SdkRunStatus.HELD]))
_APPROVALS = _Open(waits.c.created_at, waits.c.kind == WaitKind.APPROVAL)
_IS_DOUBTFUL = exists().where(approvals.c.id == waits.c.subject_id, approvals.c.doubt.is_not(None))
_DOUBTFUL = _Open(waits.c.created_at, _APPROVALS.condition & _IS_DOUBTFUL)
_QUESTIONS = _Open(waits.c.created_at, waits.c.kind == WaitKind.QUESTION)
_UNKNOWN = _Open(effects.c.sent_at, status_in(effects, OPEN) & status_in(effects, [EffectStatus.UNKNOWN]))
_ACCEPTED = _Open(effects.c.sent_at, status_in(effects, OPEN) & status_in(effects, [EffectStatus.ACCEPTED]))
_STUCK = _Open(waits.c.created_at, waits.c.kind == WaitKind.STUCK_UNDO)
_TIMERS = _Open(waits.c.created_at, waits.c.kind == WaitKind.TIMER)
_SIGNALS = _Open(waits.c.created_at, waits.c.kind == WaitKind.SIGNAL)


def _overdue(tx: Tx) -> _Open:
    """Match the timers and timeouts whose time has come, and whose runs nothing has woken."""
    return _Open(waits.c.due_at, waits.c.kind.in_([WaitKind.TIMER, WaitKind.SIGNAL]) & (waits.c.due_at <= tx.now))


def _tally(tx: Tx, kind: _Open, *by: str, tenant: str | None = None) -> Iterator[tuple[tuple[str, ...], int, float]]:
    """Yield each non-empty group's values of the columns `by`, its size, and the age of its oldest in seconds."""
    columns = kind.since.table.c
    groups = [columns[name].concat("") for name in by]  # Or SQLite would choose an index of all the tenant's rows.
    query = select(func.count(), func.min(kind.since), *groups).where(kind.condition).group_by(*groups)
    for count, oldest, *labels in tx.all(query if tenant is None else query.where(columns.tenant.concat("") == tenant)):
        if count:
            yield tuple(labels), count, max(tx.now - oldest, 0)


def status(tx: Tx) -> dict[str, Any]:
    """Return the figures of `counterfoil status`: the workers, and what is open in all tenants together."""

    def shown(count: int, age: float) -> dict[str, Any]:
        return {"count": count, "oldest": round(age, 1)}

    def total(kind: _Open) -> dict[str, Any]:
        return next((shown(count, age) for _, count, age in _tally(tx, kind)), {"count": 0, "oldest": None})

    def described(row: WorkerRecord) -> dict[str, Any]:
        fields = {name: getattr(row, name) for name in ("id", "host", "pid", "graphs", "concurrency")}
        return {**fields, "running": loads.get(row.id, 0), "age": round(tx.now - row.started_at, 1)}

    loads = workers.loads(tx)
    return {
        "workers": [described(row) for row in workers.alive(tx).values()],
        "queued": {graph: shown(count, age) for (graph,), count, age in sorted(_tally(tx, _QUEUED, "graph"))},
        "running": total(_RUNNING),
        "held": total(_HELD),
        "approvals": total(_APPROVALS),
        "doubtful_calls": total(_DOUBTFUL),
        "unknown_effects": total(_UNKNOWN),
        "stuck_undos": total(_STUCK),
        "accepted_effects": total(_ACCEPTED),
        "signals": total(_SIGNALS),
        "timers": total(_TIMERS),
        "overdue": total(_overdue(tx)),
        "notices": notices.status(tx),
        "gap": (gap := gaps.current(tx)) and gap.document(),
    }


def read(tx: Tx, tenant: str | None) -> Iterator[Figure]:
    """Yield the figures of `/metrics` for one tenant or, with no `tenant`, for each."""
    for kind, by, name, name_of_age in (
        (_QUEUED, ["graph"], "runs_queued", "queue_age_seconds"),
        (_RUNNING, ["graph"], "runs_running", None),
        (_APPROVALS, [], "approvals_waiting", "approvals_waiting_age_seconds"),
        (_DOUBTFUL, [], "calls_doubtful", "calls_doubtful_age_seconds"),
        (_QUESTIONS, [], "questions_waiting", "questions_waiting_age_seconds"),
        (_UNKNOWN, [], "effects_unknown", "effects_unknown_age_seconds"),
        (_ACCEPTED, [], "effects_accepted", "effects_accepted_age_seconds"),
        (_STUCK, [], "undos_stuck", None),
        (_SIGNALS, [], "signals_awaited", None),
        (_TIMERS, [], "timers_waiting", None),
        (_overdue(tx), [], "timers_overdue", "timers_overdue_age_seconds"),
    ):
        for labels, count, age in _tally(tx, kind, "tenant", *by, tenant=tenant):
            yield Figure(name, labels, count)
            if name_of_age:
                yield Figure(name_of_age, labels, age)
    for count, age, whose, name, since in notices.backlog(tx, waits.c.tenant, *channels.c["name", "failing_since"]):
        if tenant in (None, whose):
            yield Figure("notices_waiting", (whose, name), count)
            yield Figure("notices_waiting_age_seconds", (whose, name), age)
            yield Figure("notices_failing", (whose, name), 0 if since is None else count)
    wanted = select(accounts).where(accounts.c.account.in_([budgets.day(tx), budgets.GATE_FAILURES]))
    for row in tx.all(wanted if tenant is None else wanted.where(accounts.c.tenant == tenant)):
        if row.account == budgets.GATE_FAILURES:
            yield from (Figure("gate_failures", (row.tenant, name), count) for name, count in row.used.items())
        else:
            yield Figure("cost_today_dollars", (row.tenant,), float(row.used.get("tenant_cost", 0)))
            yield Figure("amount_today", (row.tenant,), float(row.used.get("tenant_amount", 0)))
