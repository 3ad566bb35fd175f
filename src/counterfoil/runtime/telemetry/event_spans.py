"""The spans that a run's events imply: its waits, and what later became of its effects.

A wait begins in one process and ends in another, so no process could record it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.core.run import Event
from counterfoil.core.trace import Kind, Span, span_id_of

ENDS = ("run.succeeded", "run.failed", "run.cancelled")

Closed = tuple[Span, int | None]
"""A span, and the `seq` of the event by which it had ended."""


@dataclass(frozen=True)
class _Wait:
    kind: Kind
    title: str
    subject: str
    """The key under which its events have its subject's id."""
    endings: tuple[str, ...]
    """The events that end it, without their topic."""


_WAITS = {
    "approval.requested": _Wait(
        "approval", "approval", "approval", ("approved", "rejected", "same", "expired", "void")
    ),
    "question.asked": _Wait("question", "question", "question", ("answered", "void")),
    "effect.unknown": _Wait("doubt", "unknown", "effect", ("committed", "failed", "started", "accepted")),
    "effect.accepted": _Wait("accepted", "accepted", "effect", ("committed", "failed", "started", "unknown")),
    "timer.started": _Wait("timer", "timer", "wait", ("fired",)),
    "signal.awaited": _Wait("signal", "signal", "wait", ("used", "timed_out")),
}
_SUBJECTS = {kind.partition(".")[0]: wait.subject for kind, wait in _WAITS.items()}
_INSTANTS = {"effect.undone": "undone", "undo.stuck": "not undone"}


def of_run(run_id: str, events: Sequence[Event]) -> Iterator[Closed]:
    yield from _Waits(run_id, events).spans()
    for event in events:
        if event.kind in _INSTANTS:
            about = {
                "counterfoil.effect.id": event.data["effect"],
                "counterfoil.effect.undone_by": event.data.get("undone_by"),
            }
            span = _begun(
                run_id, _id_at(run_id, event), "undo", f"{_INSTANTS[event.kind]} {event.data['name']}", event, about
            )
            yield replace(span, end=event.at, error=event.data.get("code")), event.seq


class _Waits:
    def __init__(self, run_id: str, events: Sequence[Event]) -> None:
        self._run_id, self._events = run_id, events
        self._edits = {it.data["replaces"]: it.data for it in events if it.kind == "approval.edited"}
        self._senders = {it.data["signal_id"]: it.data.get("by") for it in events if it.kind == "signal.received"}

    def spans(self) -> Iterator[Closed]:
        waiting: dict[str, tuple[Span, _Wait]] = {}
        dropped: dict[str, tuple[Span, _Wait]] = {}
        for event in self._events:
            topic, _, change = event.kind.partition(".")
            id = event.data.get(_SUBJECTS.get(topic, "")) or ""
            if id in waiting and change in waiting[id][1].endings:
                yield _ended(waiting.pop(id)[0], event, self._ending(id, change, event))
            if id and id not in waiting and (wait := _WAITS.get(event.kind)):
                waiting[id] = self._span_of(wait, id, event), wait
            elif event.kind in ENDS:  # A timer or a wait for a signal ends with its run, and has no event of its own.
                dropped = {id: waiting.pop(id) for id, (_, wait) in list(waiting.items()) if wait.subject == "wait"}
                yield from (_ended(span, event, {"counterfoil.outcome": "dropped"}) for span, _ in dropped.values())
            elif event.kind == "run.retried":
                for id, (span, wait) in dropped.items():
                    waiting[id] = replace(span, span_id=_id_at(id, event), start=event.at), wait
        yield from ((span, None) for span, _ in waiting.values())

    def _span_of(self, wait: _Wait, id: str, event: Event) -> Span:
        data = event.data
        name = f"{wait.title} {data.get('name') or data.get('signal') or data.get('node')}"
        about = {f"counterfoil.{wait.subject}.id": id, "counterfoil.until": data.get("until")}
        span_id = _id_at(id, event) if wait.subject == "effect" else span_id_of(id)
        return _begun(self._run_id, span_id, wait.kind, name, event, about)

    def _ending(self, id: str, change: str, event: Event) -> dict[str, Any]:
        if edit := self._edits.get(id):
            changed = ", ".join(edit.get("changed") or ())
            who = {"user.id": edit.get("by"), "counterfoil.via": edit.get("via")}
            return {"counterfoil.outcome": "edited", "counterfoil.changed": changed or None, **who}
        by = event.data.get("by") or self._senders.get(event.data.get("signal_id"))
        who = {"user.id": by, "counterfoil.via": event.data.get("via")}
        return {"counterfoil.outcome": change, "counterfoil.evidence": event.data.get("evidence"), **who}


def _id_at(id: str, event: Event) -> str:
    """Derive the span id of something that can happen to one subject more than once."""
    return f"{id[:8]}{event.seq:08x}"


def _begun(run_id: str, id: str, kind: Kind, name: str, event: Event, about: dict[str, Any]) -> Span:
    return Span(id, span_id_of(run_id), run_id, kind, name, event.at, None, None, _known(about))


def _ended(span: Span, event: Event, ending: dict[str, Any]) -> Closed:
    return replace(span, end=event.at, attributes=span.attributes | _known(ending)), event.seq


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
