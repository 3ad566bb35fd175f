"""Putting a run's trace together: the spans that its legs stored, and those that its events imply."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, Self

from counterfoil.core.run import LIVE, Event
from counterfoil.core.trace import EARLIER_ACTIVE_TIME, Span, Trace, caller_of, span_id_of, trace_id_of
from counterfoil.core.values import moment
from counterfoil.runtime.telemetry import event_spans
from counterfoil.runtime.telemetry.event_spans import ENDS, Closed
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import RunDetails
from counterfoil.store.schema import SpanRecord
from counterfoil.store.streams import events
from counterfoil.store.streams import spans as traces

STOPS = ("run.waiting", *ENDS)
UNFINISHED = "unfinished"
"""The error of a span whose process died, or whose work was cut short."""
# Active time is put on record every second. A leg that was silent for longer than this had died before its cancel.
_LONGEST_SILENCE = timedelta(seconds=3)


def encodable(value: Any) -> Any:
    """Replace half a surrogate pair in stored JSON with `?`, since it would cost a whole trace, batch or message."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


@dataclass(frozen=True)
class Material:
    run: RunDetails
    events: Sequence[Event]
    rows: Sequence[SpanRecord]

    @classmethod
    def read(cls, tx: Tx, run_id: str) -> Self:
        run = queries.get(tx, RunDetails, run_id)
        return cls(run, events.after(tx, run.thread_id, 0, run_id=run_id), traces.of_run(tx, run))

    @property
    def trace_id(self) -> str:
        return trace_id_of(self.run.id, self.run.traceparent)

    def spans(self) -> list[Closed]:
        implied = event_spans.of_run(self.run.id, self.events)
        return [self._root(), *((replace(it, name=encodable(it.name)), seq) for it, seq in implied), *self._stored()]

    def _root(self) -> Closed:
        run, used = self.run, budgets.usage_in(self.run.usage)
        last = None if run.status in LIVE else next(it for it in reversed(self.events) if it.kind in ENDS)
        operation, undone = "invoke_agent", next((it for it in self.events if it.kind == "undo.requested"), None)
        about = {"gen_ai.operation.name": operation}
        if run.undoing is not None and undone is not None:  # It runs no agent.
            operation, about = "undo", {"counterfoil.undoes": undone.data["parent"]}
        attributes = {
            **about,
            "gen_ai.agent.name": run.graph,
            "gen_ai.conversation.id": run.thread,
            "counterfoil.status": run.status,
            "counterfoil.tenant": run.tenant,
            "counterfoil.policy_hash": run.policy_hash,
            # Not under `gen_ai.usage`, which a back end would add to that of the model calls.
            "counterfoil.total.tokens": used.input_tokens + used.output_tokens,
            "counterfoil.total.cost": float(used.cost),
        }
        ids = span_id_of(run.id), caller_of(run.traceparent), run.id
        times = moment(run.created_at), last.at if last else None
        error = encodable(run.error["code"]) if run.error else None
        span = Span(*ids, "run", f"{operation} {run.graph}", *times, error, attributes)
        return span, last.seq if last else None

    def _stored(self) -> Iterator[Closed]:
        latest = {it[0]: (it, row.seq) for row in self.rows for it in encodable(row.data)}
        root, found = span_id_of(self.run.id), list[Span]()
        for (id, parent, kind, name, start, end, error, attributes), _ in latest.values():
            parent = parent if parent in latest else root  # Which may have been purged already.
            times = moment(start), end and moment(end)
            found.append(Span(id, parent, self.run.id, kind, name, *times, error, attributes))
        found = _in_order(found)
        # Where nothing says when a span ended, it lasted as long as its parent, and as anything that is inside it.
        last_sign = {span.span_id: span.end or span.start for span in found}
        for span in reversed(found):
            if span.parent_id in last_sign:
                last_sign[span.parent_id] = max(last_sign[span.parent_id], last_sign[span.span_id])
        boundaries = [it for it in self.events if it.kind.startswith("run.") and it.kind != "run.migrated"]
        active_times = self._active_times([span for span in found if span.kind == "leg"])
        ends: dict[str | None, datetime | None] = {}
        for span in found:
            seq = latest[span.span_id][1]
            end = ends.get(span.parent_id)
            if span.parent_id not in ends and (stop := next((it for it in boundaries if it.seq >= seq), None)):
                alive = max(last_sign[span.span_id], span.start + timedelta(seconds=active_times.get(span.span_id, 0)))
                was_cancelled = stop.kind == "run.cancelled" and stop.at - alive <= _LONGEST_SILENCE
                end = stop.at if was_cancelled else min(alive, stop.at)
            if span.end is None and end is not None:
                span = replace(span, end=max(end, last_sign[span.span_id]), error=UNFINISHED)
            ends[span.span_id] = span.end
            yield span, seq if span.end else None

    def _active_times(self, legs: Sequence[Span]) -> dict[str, float]:
        """Return the seconds that each leg has added to the run's active time, by the id of its span."""
        totals = [leg.attributes.get(EARLIER_ACTIVE_TIME, 0) for leg in legs]
        totals.append(budgets.usage_in(self.run.usage).active_time)
        return {leg.span_id: after - before for leg, (before, after) in zip(legs, pairwise(totals), strict=True)}


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """Sort spans by their start, with each span followed by its children."""
    by_start = sorted(spans, key=lambda span: span.start, reverse=True)
    known, children = {span.span_id for span in by_start}, defaultdict[str | None, list[Span]](list)
    for span in by_start:
        children[span.parent_id if span.parent_id in known else None].append(span)
    ordered, ahead = [], children[None]
    while ahead:
        ordered.append(span := ahead.pop())
        ahead += children[span.span_id]
    return ordered


def read(tx: Tx, run_ids: Iterable[str]) -> Trace:
    """Return the trace of one run, or of several runs that were begun in the same trace."""
    found = [Material.read(tx, run_id) for run_id in run_ids]
    return Trace(found[0].trace_id, _in_order(span for material in found for span, _ in material.spans()))
