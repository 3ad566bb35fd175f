"""The tables of a thread's timeline and its traces."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Index

from counterfoil.store.schema.columns import (
    Big,
    Encrypted,
    Key,
    Serial,
    ThreadId,
    index_where,
    table,
)

# The events that the audit reads: calls that another's effect answered, what was decided or learned, and signals.
REPEATS = "kind IN ('effect.repeated', 'effect.conflict', 'effect.withheld', 'effect.reworded')"
FINDINGS = (
    "kind IN ('approval.signed', 'approval.approved', 'approval.rejected', 'approval.expired', 'approval.void', "
    "'approval.same', "
    "'effect.unknown', 'effect.not_applied', 'effect.committed', 'effect.failed', 'effect.contradicted', "
    "'approval.edited', 'effect.accepted', 'effect.undone', 'undo.requested', 'undo.dismissed')"
)
SIGNALS = "kind = 'signal.received'"


@dataclass(frozen=True)
class EventRecord:
    thread_id: Key[ThreadId]
    seq: Key[Big]
    run_id: str | None
    kind: str
    data: Encrypted[dict[str, Any]]
    at: float


events = table(
    "cf_events",
    EventRecord,
    index_where("cf_events_repeats", "at", condition=REPEATS),
    index_where("cf_events_findings", "run_id", condition=FINDINGS),
    index_where("cf_events_signals", "at", condition=SIGNALS),
    sqlite_with_rowid=False,
)


@dataclass(frozen=True)
class SpanRecord:
    id: Key[Serial]
    thread_id: ThreadId
    run_id: str
    seq: Big  # Of the thread's next event.
    data: Encrypted[list[Any]]
    at: float


spans = table(
    "cf_spans",
    SpanRecord,
    Index("cf_spans_run", "thread_id", "run_id"),
    Index("cf_spans_age", "at"),
)
