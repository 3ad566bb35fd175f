"""The tables behind `sleep`, `wait_for` and `signal`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sqlalchemy import CheckConstraint, Index

from counterfoil.core.run import WaitKind
from counterfoil.store.schema.columns import (
    AsJson,
    Big,
    EncryptedValue,
    Key,
    RunId,
    ThreadId,
    among,
    index_where,
    table,
)


class WaitCallStatus(StrEnum):
    PENDING = "pending"
    RECEIVED = "received"
    ELAPSED = "elapsed"  # A timer fired, or a wait for a signal timed out.


@dataclass(frozen=True)
class WaitCallRecord:
    """One call of `sleep` or `wait_for`, and how it ended. It stays pending if its run ends, since a retry goes on."""

    id: Key[str]
    thread_id: ThreadId
    run_id: RunId
    tenant: str
    kind: WaitKind
    status: WaitCallStatus
    name: str | None  # The signal's.
    scope: str
    position: int  # How many calls of its kind and name the scope had made before.
    callers: AsJson[list[list[Any]]]  # The lines of code that led to it.
    asked: str  # Its duration or its time, as the first call gave it.
    path: str
    node: str
    checkpoint_seq: Big
    deadline: float | None
    signal_id: str | None
    created_at: float


wait_calls = table(
    "cf_wait_calls",
    WaitCallRecord,
    CheckConstraint(among(WaitCallStatus), name="cf_wait_calls_status"),
    CheckConstraint("(status = 'received') = (signal_id IS NOT NULL)", name="cf_wait_calls_signal"),
    Index("cf_wait_calls_scope", "thread_id", "scope"),
    Index("cf_wait_calls_run", "run_id"),
)


@dataclass(frozen=True)
class SignalRecord:
    id: Key[str]
    thread_id: ThreadId
    seq: Big  # Of its event, which orders the thread's signals.
    run_id: RunId | None  # The run that it is for. NULL if that had not begun, and `NO_RUN` once it has been removed.
    name: str
    request_id: str | None  # A keyed digest of the sender's.
    value: EncryptedValue
    received_at: float
    spent_at: float | None  # When a wait used it, or refused it.


signals = table(
    "cf_signals",
    SignalRecord,
    Index("cf_signals_request", "thread_id", "name", "request_id", unique=True),
    Index("cf_signals_run", "run_id"),
    index_where("cf_signals_unused", "thread_id", "seq", condition="spent_at IS NULL"),
)
