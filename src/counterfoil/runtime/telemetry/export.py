"""Exporting traces, from the database and on a thread of its own, so that no collector can hold up a run.

When a run stops, the process that recorded the stop exports the spans that have ended since the run's last export.
These include any that a killed process left. The run's own span goes when it ends. Only news of
its effects can follow that.
"""

import atexit
import logging
import os
import threading
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.run import LIVE
from counterfoil.core.trace import Span, caller_of, is_sampled
from counterfoil.runtime.environment import Tracing
from counterfoil.runtime.telemetry.traces import STOPS, Material
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams import spans as traces

log = logging.getLogger("counterfoil")

_RUNS_AT_ONCE, _SPANS_AT_ONCE = 50, 512
# Behind a dead collector, later runs are left out. Their traces are still in the database.
_MOST_WAITING = 10_000
# How long a process that is ending waits for its collector.
_LAST_SECONDS = 3.0


class _Replay(IdGenerator, SpanProcessor):
    """Makes the SDK's spans from stored ones, under its own sampler, limits and resource."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "counterfoil"}))
        self._provider = TracerProvider(resource=resource, id_generator=self, shutdown_on_exit=False)
        self._provider.add_span_processor(self)
        self._tracer = self._provider.get_tracer("counterfoil", version("counterfoil"))
        self._trace_id = self._span_id = 0
        self._made: list[ReadableSpan] = []

    def generate_trace_id(self) -> int:
        return self._trace_id

    def generate_span_id(self) -> int:
        return self._span_id

    def on_end(self, span: ReadableSpan) -> None:
        self._made.append(span)

    def made_from(self, material: Material, spans: Sequence[Span]) -> list[ReadableSpan]:
        self._trace_id, self._made = int(material.trace_id, 16), []
        given = material.run.traceparent
        caller = self._under(caller_of(given), sampled=is_sampled(given))
        if self._provider.sampler.should_sample(caller, self._trace_id, "run").decision is Decision.RECORD_AND_SAMPLE:
            for span in spans:
                self._make(span, caller if span.kind == "run" else self._under(span.parent_id, sampled=True))
        return self._made

    def _under(self, parent_id: str | None, *, sampled: bool) -> Context:
        if parent_id is None:
            return Context()
        parent = SpanContext(self._trace_id, int(parent_id, 16), True, TraceFlags(sampled))
        return trace.set_span_in_context(NonRecordingSpan(parent), Context())

    def _make(self, span: Span, parent: Context) -> None:
        self._span_id = int(span.span_id, 16)
        attributes = {**span.attributes, "counterfoil.run.id": span.run_id, "counterfoil.kind": span.kind}
        attributes |= {"error.type": span.error} if span.error else {}
        kind = SpanKind.CLIENT if span.kind in ("model", "mcp") else SpanKind.INTERNAL
        made = self._tracer.start_span(span.name, parent, kind, attributes, start_time=_nanos(span.start))
        if span.error:
            made.set_status(StatusCode.ERROR)
        made.end(_nanos(span.end or span.start))


def _is_cue(kind: str, data: dict[str, Any]) -> bool:
    """Return whether an event is a run's stop, or news of an effect that may come after its run has ended."""
    if kind in ("effect.committed", "effect.failed"):
        return "by" in data or "evidence" in data
    return kind in STOPS or kind == "effect.undone"


def _exportable_until(material: Material) -> int:
    """Return the `seq` of the run's last stop or, once it has ended, of its last event."""
    is_live = material.run.status in LIVE
    return max((event.seq for event in material.events if event.kind in STOPS or not is_live), default=0)


def _nanos(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000


def _otlp() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "http/protobuf"):
        raise InvalidInput(
            f"Traces are exported as http/protobuf, and the OTLP protocol is set to {protocol!r:.80}. Set "
            "$OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to http/protobuf, and the endpoint to the collector's HTTP port."
        )
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()


class Exporter:
    def __init__(self, settings: Tracing) -> None:
        self._file = settings.trace_file.expanduser().absolute() if settings.trace_export != "otlp" else None
        self._collector = _otlp() if settings.trace_export != "file" else None
        self._replay, self._changed, self._is_closed = _Replay(), threading.Condition(), False
        self._waiting: dict[str, None] = {}
        self._has_begun = False
        try:
            if self._file is not None:
                self._file.touch(0o600)
        except OSError as error:
            raise InvalidInput(f"Traces cannot be written to {self._file}: {error.strerror}.") from None

    def start(self, db: Database) -> None:
        self._db, self._thread = db, threading.Thread(target=self._work, name="counterfoil-traces", daemon=True)
        self._thread.start()
        db.on_commit.append(self._on_commit)
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._thread.is_alive():
            with self._changed:
                self._is_closed = True
                self._changed.notify()
            self._thread.join(_LAST_SECONDS)

    def _on_commit(self, tx: Tx) -> None:
        stopped = [event["run_id"] for event in tx.events if _is_cue(event["kind"], event["data"])]
        if stopped and len(self._waiting) < _MOST_WAITING:
            with self._changed:
                self._waiting |= dict.fromkeys(stopped)
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not (run_ids := list(self._waiting)[:_RUNS_AT_ONCE]):
                    return
                for run_id in run_ids:
                    del self._waiting[run_id]
            try:
                self._export(run_ids)
            except Exception:
                log.exception("Could not export traces")

    def _export(self, run_ids: Sequence[str]) -> None:
        spans, reached = list[ReadableSpan](), dict[str, int]()
        if not self._has_begun:
            self._db.write(traces.note_exporting)
            self._has_begun = True
        for run_id in run_ids:
            try:
                material = self._db.read(partial(Material.read, run_id=run_id))
            except NotFound:  # It was removed with its deleted thread, and must not take the others with it.
                continue
            reached[run_id] = stop = _exportable_until(material)
            done = material.run.exported_seq or 0
            spans += self._replay.made_from(
                material, [it for it, seq in material.spans() if seq and done < seq <= stop]
            )
        if self._file is not None:
            # Private even if it has been moved away meanwhile, and in one write, since processes may share it.
            with open(self._file, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
                file.write("".join(f"{span.to_json(indent=None)}\n" for span in spans).encode())
        if self._collector is not None:
            ours = [span for span in spans if "counterfoil.exported_by_host" not in (span.attributes or ())]
            for start in range(0, len(ours), _SPANS_AT_ONCE):
                self._collector.export(ours[start : start + _SPANS_AT_ONCE])
        self._db.write(partial(traces.note_exported, reached=reached))
