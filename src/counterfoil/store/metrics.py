"""What an operator watches, by tenant. Each figure is read from an index of what is open, or from one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, func, select, true

from counterfoil.core.run import MOVING
from counterfoil.store import records, spending
from counterfoil.store.schema import approvals, effects, questions, runs, status_in
from counterfoil.store.schema import spending as accounts
from counterfoil.store.transaction import Tx


class Figure(NamedTuple):
    name: str
    labels: tuple[str, ...]
    """The tenant comes first."""
    value: float


def read(tx: Tx, tenant: str | None) -> Iterator[Figure]:
    """With no `tenant`, of every one."""

    def ours(table: Table) -> ColumnElement[bool]:
        # Or SQLite would walk all of the tenant's rows.
        return true() if tenant is None else table.c.tenant.concat("") == tenant

    def grouped(table: Table, since: str, is_open: ColumnElement[bool], *by: Any) -> Iterator[tuple[Any, int, float]]:
        query = select(func.count(), func.min(table.c[since]), table.c.tenant, *by).where(is_open, ours(table))
        for count, oldest, *labels in tx.all(query.group_by(table.c.tenant.concat(""), table.c.tenant, *by)):
            yield tuple(labels), count, max(tx.now - oldest, 0)

    moving = grouped(runs, "updated_at", status_in(runs, MOVING), runs.c.graph, runs.c.status)
    for (*labels, status), count, age in moving:
        yield Figure(f"runs_{status}", tuple(labels), count)
        if status == "queued":
            yield Figure("queue_age_seconds", tuple(labels), age)
    for name, table, status in (
        ("approvals_waiting", approvals, records.AWAITING["approval"]),
        ("questions_waiting", questions, records.AWAITING["question"]),
        ("effects_unknown", effects, records.AWAITING["effect"]),
    ):
        for labels, count, age in grouped(table, "created_at", status_in(table, [status])):
            yield from (Figure(name, labels, count), Figure(f"{name}_age_seconds", labels, age))
    wanted = select(accounts).where(accounts.c.account.in_([spending.day(tx), spending.GATE_FAILURES]))
    for row in tx.all(wanted if tenant is None else wanted.where(accounts.c.tenant == tenant)):
        if row.account == spending.GATE_FAILURES:
            yield from (Figure("gate_failures", (row.tenant, name), count) for name, count in row.used.items())
        else:
            yield Figure("cost_today_dollars", (row.tenant,), float(row.used.get("tenant_cost", 0)))
            yield Figure("amount_today", (row.tenant,), float(row.used.get("tenant_amount", 0)))
