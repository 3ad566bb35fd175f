"""A run's trace, as it is read back. Ids are in hex, as OpenTelemetry writes them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

Kind = Literal[
    "run", "leg", "node", "model", "tool", "effect", "gate", "mcp", "agent", "undo",
    "approval", "question", "doubt", "accepted", "timer", "signal",
]  # fmt: skip

EARLIER_ACTIVE_TIME = "counterfoil.earlier_active_time"
"""The attribute of a leg's span that has the seconds for which its run had been driven before it."""


@dataclass(frozen=True)
class Span:
    span_id: str
    parent_id: str | None
    """For a run's own span, that of the caller who sent a `traceparent`."""
    run_id: str
    kind: Kind
    name: str
    start: datetime
    end: datetime | None
    """None while it lasts."""
    error: str | None
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Trace:
    trace_id: str
    spans: list[Span]
    """Each is followed by its children, in the order in which they began."""


def trace_id_of(run_id: str, traceparent: str | None) -> str:
    return run_id if traceparent is None else traceparent.split("-")[1]


def caller_of(traceparent: str | None) -> str | None:
    """Return the id of the caller's span in a `traceparent`."""
    return traceparent and traceparent.split("-")[2]


def span_id_of(id: str) -> str:
    """Derive the span id of a run or a wait, so that every process arrives at the same id."""
    return id[:16]


def is_sampled(traceparent: str | None) -> bool:
    return traceparent is None or bool(int(traceparent[-2:], 16) & 1)
