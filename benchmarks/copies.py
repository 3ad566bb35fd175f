"""Filling a database with copies of one real run, which is far quicker than making each."""

from sqlalchemy import Text, cast, func, literal, select, true

from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx

LISTED = ("threads", "runs", "effects", "approvals", "calls", "waits")
"""All that any list reads."""
WHOLE = (*LISTED, "checkpoints", "events", "blobs", "writes", "spans")


def list_decisions(tx: Tx) -> None:
    """Put the copies of the one decided approval on its decider's list."""
    [first] = tx.all(schema.deciders.select())
    copies = schema.approvals.c.decided_by.is_not(None), schema.approvals.c.id != first.approval_id
    rows = select(schema.approvals.c.id, literal(first.person), *schema.approvals.c["tenant", "created_at"])
    tx.execute(schema.deciders.insert().from_select(list(schema.deciders.c), rows.where(*copies)))


def copy_thread(tx: Tx, thread_id: int, count: int, first: int, tables: tuple[str, ...] = WHOLE) -> None:
    """The copies are numbered from `first`. Their own ids end in that number."""
    numbers = select(literal(first).label("n")).cte(recursive=True)
    numbers = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n < first + count - 1))
    n = numbers.c.n

    def own(table, column):
        if column.name == "thread_id" or (column.name == "id" and table in (schema.threads, schema.spans)):
            return n * 10 + column if table is schema.spans and column.name == "id" else n
        if column.name in (
            "run_id",
            "last_run_id",
            "lineage",
            "effect_id",
            "subject_id",
            "identity",
            "folded",
            "leg_id",
        ) or (
            column.name == "id"
            and table in (schema.runs, schema.effects, schema.approvals, schema.wait_calls, schema.legs)
        ):
            return func.substr(column, 1, 25).concat(cast(n, Text))
        if column is schema.threads.c.name:
            return literal("copy-").concat(cast(n, Text))
        return column - n * 0.001 if column.name == "created_at" else column

    for table in (getattr(schema, name) for name in tables):
        ours = table.c.get("thread_id", table.c.get("id")) == thread_id
        rows = select(*(own(table, it) for it in table.c)).select_from(table.join(numbers, true())).where(ours)
        tx.execute(table.insert().from_select(list(table.c), rows))
