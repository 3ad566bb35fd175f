"""Records a leg's spans. They go into its journal, and cause no commit of their own.

The running span is also OpenTelemetry's current one, so that any instrumented library nests its spans in ours.
Times are the database's at the claim, carried on by this process's monotonic clock.
"""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from secrets import randbits
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags
from pydantic_core import to_json

from counterfoil.core.errors import CounterfoilError, describe
from counterfoil.core.trace import EARLIER_ACTIVE_TIME, Kind, is_sampled, span_id_of, trace_id_of
from counterfoil.store.effects.budgets import usage_in
from counterfoil.store.runs.journal import Journal
from counterfoil.store.schema import RunRecord

# Of one prompt, reply, set of arguments or result. A thread's whole history at every call would grow as its square.
_CONTENT_LENGTH = 32_000

# Attributes that say what was done, and quote nobody.
_PLAIN = (
    *("gen_ai.operation.", "gen_ai.provider.", "gen_ai.request.", "gen_ai.response.", "gen_ai.usage."),
    *("gen_ai.agent.name", "gen_ai.conversation.id", "gen_ai.tool.name", "gen_ai.tool.call.id"),
    *("counterfoil.", "mcp.method.", "user.id"),
)

_running: ContextVar["Span | None"] = ContextVar("counterfoil_span", default=None)


def is_plain(attribute: str) -> bool:
    """Return whether an attribute holds neither content nor the name of a machine."""
    return attribute == "gen_ai.system" or attribute.startswith(_PLAIN)


def inherited() -> str | None:
    """Return the caller's own span as the `traceparent` of a new run."""
    it = trace.get_current_span().get_span_context()
    return f"00-{it.trace_id:032x}-{it.span_id:016x}-{it.trace_flags:02x}" if it.is_valid else None


class Tracer:
    """Begins the spans of one leg."""

    def __init__(self, run: RunRecord, journal: Journal, *, has_content: bool) -> None:
        self.run_id, self.trace_id = run.id, trace_id_of(run.id, run.traceparent)
        self.journal, self.has_content = journal, has_content
        self.flags = TraceFlags(TraceFlags.SAMPLED if is_sampled(run.traceparent) else TraceFlags.DEFAULT)
        self.framework_spans: dict[int, Span] = {}
        """The open spans that a metered framework began, by id."""
        self.ids = itertools.count(randbits(63) + 1)  # A random one for each span would be a system call for each.
        self._offset: float = run.updated_at - time.monotonic()
        process = {"host.name": socket.gethostname(), "process.pid": os.getpid()}
        past = {
            "counterfoil.recovery": True if run.recoveries else None,
            EARLIER_ACTIVE_TIME: usage_in(run.usage).active_time or None,
        }
        self.leg = Span(self, None, "leg", "leg", process | past)

    def now(self) -> float:
        return round(self._offset + time.monotonic(), 6)

    def parent(self) -> "Span":
        spans = self.framework_spans
        ours = (spans.get(trace.get_current_span().get_span_context().span_id) if spans else None) or _running.get()
        return ours.nearest_open() if ours is not None and ours.tracer is self else self.leg

    def begin(self, kind: Kind, name: str, attributes: dict[str, Any]) -> "Span":
        return Span(self, self.parent(), kind, name, attributes)


class Span(NonRecordingSpan):
    def __init__(
        self, tracer: Tracer, parent: "Span | None", kind: Kind, name: str, attributes: dict[str, Any], id: str = ""
    ) -> None:
        self.tracer, self.parent, self.kind, self.name = tracer, parent, kind, name
        self.id = id or f"{next(tracer.ids):016x}"
        self.attributes, self._start = attributes, tracer.now()
        self._end: float | None = None
        self._error: str | None = None
        tracer.journal.note(self)

    def nearest_open(self) -> "Span":
        """Return this span or its nearest open ancestor. A callback can make a span current, but cannot undo that."""
        span = self
        while span._end is not None and span.parent is not None:
            span = span.parent
        return span

    def get_span_context(self) -> SpanContext:
        return SpanContext(int(self.tracer.trace_id, 16), int(self.nearest_open().id, 16), False, self.tracer.flags)

    def __repr__(self) -> str:
        return f"<span {self.name!r}>"

    def enter(self) -> None:
        """Make this the current span for the rest of this context."""
        _running.set(self)
        context.attach(trace.set_span_in_context(self))

    @contextmanager
    def running(self) -> Iterator[None]:
        ours, theirs = _running.set(self), context.attach(trace.set_span_in_context(self))
        try:
            yield
        finally:
            context.detach(theirs)
            _running.reset(ours)

    def add_content(self, name: str, value: Any) -> None:
        if self.tracer.has_content:
            with suppress(ValueError, RecursionError):  # A cycle, or text that is not Unicode.
                text = value if isinstance(value, str) else to_json(_at_rest(value), fallback=_unprintable).decode()
                self.attributes[name] = text[:_CONTENT_LENGTH]

    def finish(self, error: BaseException | str | None = None) -> None:
        """End the span. An error's message may quote a prompt, so it counts as content."""
        if self._end is None:
            if isinstance(error, BaseException):
                self.add_content("exception.message", describe(error))
                error = error.code if isinstance(error, CounterfoilError) else type(error).__name__
            self._end, self._error = self.tracer.now(), error
            self.tracer.journal.note(self)

    def record(self) -> list[Any]:
        parent = self.parent.id if self.parent else span_id_of(self.tracer.run_id)
        attributes = {name: value for name, value in self.attributes.copy().items() if value is not None}
        return [self.id, parent, self.kind, self.name, self._start, self._end, self._error, attributes]


def _at_rest(value: Any) -> Any:
    """Replace each iterator with its type's name. Writing it out would use it up, and the run would get nothing."""
    if isinstance(value, dict):
        return {name: _at_rest(it) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return [_at_rest(it) for it in value]
    return _unprintable(value) if isinstance(value, Iterator) else value


def _unprintable(value: Any) -> str:
    return f"<{type(value).__name__}>"


def tracer() -> Tracer | None:
    """Return the tracer of the leg that this code is part of."""
    span = _running.get()
    return None if span is None else span.tracer
