"""Keeps the spans that Pydantic AI makes inside a run.

It sends them to the process's tracer provider. One that the program has set is left in place, and given a further
processor. Only where there is none do we set our own, which does nothing for any other library.
"""

import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace import Span as TheirSpan

from counterfoil.core.trace import Kind
from counterfoil.gate.usage import provider_names, span_recorder

_SCOPE = "pydantic-ai"
_KINDS: dict[Any, Kind] = {"chat": "model", "execute_tool": "tool"}

# Not a set, since Logfire's provider cannot be hashed.
_joined: list[Any] = []
_joining = threading.Lock()


def join() -> None:
    with _joining:
        is_theirs = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        if not is_theirs:
            trace.set_tracer_provider(_Provider(sampling.ALWAYS_ON))
        provider = trace.get_tracer_provider()
        if not any(it is provider for it in _joined) and hasattr(provider, "add_span_processor"):
            provider.add_span_processor(_Collector(is_theirs=is_theirs))
            _joined.append(provider)


class _Provider(TracerProvider):
    def get_tracer(self, instrumenting_module_name: str, *given: Any, **named: Any) -> trace.Tracer:
        is_wanted = instrumenting_module_name == _SCOPE
        return super().get_tracer(_SCOPE, *given, **named) if is_wanted else trace.NoOpTracer()


class _Collector(SpanProcessor):
    def __init__(self, *, is_theirs: bool) -> None:
        self._is_theirs = is_theirs

    def on_start(self, span: TheirSpan, parent_context: Any = None) -> None:
        if (tracer := _tracer_of(span)) is not None:
            kind, id = _KINDS.get((span.attributes or {}).get("gen_ai.operation.name"), "agent"), span.context.span_id
            mark = {"counterfoil.exported_by_host": True} if self._is_theirs else {}
            tracer.framework_spans[id] = span_recorder.Span(
                tracer, tracer.parent(), kind, span.name, mark, f"{id:016x}"
            )

    def on_end(self, span: ReadableSpan) -> None:
        tracer = _tracer_of(span)
        if tracer is None or (ours := tracer.framework_spans.pop(span.context.span_id, None)) is None:
            return
        for name, value in (span.attributes or {}).items():
            if name == "gen_ai.provider.name":
                ours.attributes[name] = provider_names.conventional(str(value))
            elif span_recorder.is_plain(name) or name.startswith("server."):
                ours.attributes[name] = value
            else:
                ours.add_content(name, value)
        ours.name = span.name
        ours.finish(None if span.status.is_ok else "error")


def _tracer_of(span: ReadableSpan) -> span_recorder.Tracer | None:
    tracer, scope = span_recorder.tracer(), span.instrumentation_scope
    is_wanted = tracer and scope and scope.name == _SCOPE and f"{span.context.trace_id:032x}" == tracer.trace_id
    return tracer if is_wanted else None
