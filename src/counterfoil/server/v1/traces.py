"""The routes for traces, which are open to whoever may read their runs."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from counterfoil.core.errors import NotFound
from counterfoil.core.ids import is_whole
from counterfoil.core.principal import OPERATOR
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.trace import Span, Trace, trace_id_of
from counterfoil.core.values import moment
from counterfoil.gate.usage.span_recorder import is_plain
from counterfoil.runtime.telemetry import traces
from counterfoil.server.auth.authorization import DENIALS
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.lists import Page, RunListing, page
from counterfoil.store.runs.queries import RunDetails
from counterfoil.store.streams import spans as stored

routes = router("v1", "/v1")


class TraceSummary(BaseModel):
    trace_id: str
    run_id: str
    graph: str
    thread: str
    status: RunStatus
    start: datetime
    end: datetime | None


@routes.get("/traces", response_model=Page[TraceSummary])
async def list_traces(service: ServiceDep, caller: CallerDep, query: Annotated[RunListing, Query()]) -> PlainJson:
    """One for each run. Runs that were begun under the same `traceparent` have the same `trace_id`."""

    def summary(run: RunDetails) -> TraceSummary:
        return TraceSummary(
            trace_id=trace_id_of(run.id, run.traceparent),
            run_id=run.id,
            graph=run.graph,
            thread=run.thread,
            status=run.status,
            start=moment(run.created_at),
            end=None if run.status in LIVE else moment(run.updated_at),
        )

    since = await service.read(lambda tx: stored.kept_since(tx, service.host.tracing.trace_keep))
    wanted = {"search": query.search, "graph": query.graph, "since": since}
    return await page(service, caller, RunDetails, query, lambda _, rows: map(summary, rows), **wanted)


@routes.get("/traces/{id}", response_model=Trace)
async def get_trace(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """By its `trace_id` or, for the spans of one run, by that run's id."""
    joined = await service.read(lambda tx: stored.runs_in(tx, caller.by.tenant, id)) if is_whole(id) else []
    runs: list[RunDetails] = []
    for run_id in (id, *joined):
        with suppress(*(DENIALS if joined else (NotFound,))):
            runs.append(await permissions.record(service, caller, "read", RunDetails, run_id))
    since = await service.read(lambda tx: stored.kept_since(tx, service.host.tracing.trace_keep))
    if not (runs := [run for run in runs if run.updated_at >= since or run.status in LIVE]):
        raise NotFound(f"There is no trace {id!r}. It may be older than traces are kept.")
    trace = await service.read(lambda tx: traces.read(tx, [run.id for run in runs]))
    return PlainJson(trace if OPERATOR in caller.by.roles else replace(trace, spans=[_plain(it) for it in trace.spans]))


def _plain(span: Span) -> Span:
    """Return a span without its content, such as system prompts, which the thread's user cannot read elsewhere."""
    return replace(span, attributes={name: it for name, it in span.attributes.items() if is_plain(name)})
