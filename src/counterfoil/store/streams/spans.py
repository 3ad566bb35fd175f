"""Storing spans. A leg adds a row now and then, with every span that has begun or ended since its last row.

So a span may be in two rows, and the later one counts. One that a kill cut short is on record as begun.

Spans are rows before they are OpenTelemetry's, because one in an SDK's buffer dies with its process and leaves its
children without a parent.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, bindparam, exists, false, func, select

from counterfoil.store.db import shared_settings
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.schema import RunRecord, SpanRecord, runs, spans

# Deleted in one sweep, so that many expiring together hold up nothing else.
_AT_ONCE = 2000
_RUNS_OF_A_TRACE = 100
_KEEP, _USUAL_KEEP = "trace_keep", 7 * 86400
_IS_EXPORTED = "trace_export"
_OF_RUN = (
    select(spans)
    .where(spans.c.thread_id == bindparam("thread_id"), spans.c.run_id == bindparam("run_id"))
    .order_by(spans.c.id)
)
_OLD = select(spans.c.id).where(spans.c.at < bindparam("before")).limit(_AT_ONCE)
_PURGE = Prepared(spans.delete().where(spans.c.id.in_(_OLD)))


def add(tx: Tx, thread: Thread, run_id: str, records: list[Any]) -> None:
    row = {"thread_id": thread.id, "run_id": run_id, "seq": thread.event_seq + 1, "data": records, "at": tx.now}
    tx.append(spans, [row] if records else [])


def of_run(tx: Tx, run: RunRecord) -> Sequence[SpanRecord]:
    return tx.records(SpanRecord, _OF_RUN, thread_id=run.thread_id, run_id=run.id)


def runs_in(tx: Tx, tenant: str, trace_id: str) -> list[str]:
    """Return the ids of the runs that were begun under a `traceparent` with this trace id, oldest first."""
    query = select(runs.c.id).where(
        runs.c.tenant == tenant, runs.c.traceparent > f"00-{trace_id}-", runs.c.traceparent < f"00-{trace_id}."
    )
    return [row.id for row in tx.all(query.order_by(runs.c.created_at).limit(_RUNS_OF_A_TRACE))]


def note_exported(tx: Tx, reached: dict[str, int]) -> None:
    for run_id, seq in sorted(reached.items()):
        is_behind = func.coalesce(runs.c.exported_seq, 0) < seq
        tx.execute(runs.update().where(runs.c.id == run_id, is_behind).values(exported_seq=seq))


def note_exporting(tx: Tx) -> None:
    shared_settings.state(tx, _IS_EXPORTED, 1)


def await_export(tx: Tx) -> ColumnElement[bool]:
    """Match the runs that have spans still to be exported, if any process exports. Those last until they are purged."""
    is_behind = spans.c.seq > func.coalesce(runs.c.exported_seq, 0)
    ours = spans.c.thread_id == runs.c.thread_id, spans.c.run_id == runs.c.id
    return exists().where(*ours, is_behind) if shared_settings.read(tx, _IS_EXPORTED) else false()


def kept_since(tx: Tx, keep: float | None) -> float:
    """Return the time of the oldest spans to keep. Without `keep`, the last one that any process stated applies."""
    return tx.now - (keep or shared_settings.read(tx, _KEEP) or _USUAL_KEEP)


def purge(tx: Tx, keep: float | None) -> None:
    if keep is not None:
        shared_settings.state(tx, _KEEP, keep)
    tx.execute(_PURGE, before=kept_since(tx, keep))
