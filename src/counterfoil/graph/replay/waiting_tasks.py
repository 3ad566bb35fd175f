"""Keeps a paused task from running again while all that it waits for is still there.

LangGraph runs every unfinished task of a step on each resume, so deciding N branches one by one would run N²/2 bodies.
When a leg parks, each paused task's waits, and those of the tasks below it, are noted among the pending writes of its
checkpoint. On the next leg a task is *skipped* if its note is for this code and state, and none of those waits has
ended or been woken: it raises its stored interrupts, and nothing else. Any other task runs, as it would on LangGraph.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Interrupt

from counterfoil.gate.leg import BUDGET_PAUSE, Leg
from counterfoil.graph.loading.loaded_graph import node_names
from counterfoil.graph.loading.run_config import Settings
from counterfoil.store.schema import WaitRecord

CHANNEL = "__counterfoil_waits__"
Save = Callable[[RunnableConfig, Sequence[tuple[str, Any]], str], None]
"""Adds writes to a checkpoint under the given id."""


@dataclass(frozen=True)
class _Note:
    checkpoint: RunnableConfig
    stamp: str | None
    """Identifies the code and state under which the task paused. It is None once the task has begun again."""
    waits: Mapping[str, float | None]
    """By the id of its interrupt, when each wait had last been woken."""
    interrupts: Sequence[Interrupt[Any]]


class WaitingTasks:
    def __init__(self, leg: Leg, settings: Settings, waits: Mapping[str, WaitRecord]) -> None:
        """`waits` has what the run waited for when the leg began, by the ids of their interrupts."""
        self._leg, self._settings, self._waits = leg, settings, waits
        self._notes: dict[str, _Note] = {}
        self._paths: dict[str, str] = {}
        """The namespace of each task that has begun and not finished."""
        self._paused: dict[str, tuple[RunnableConfig, list[str]]] = {}
        """For each task that ran and paused, its checkpoint and the ids of its interrupts."""
        self._skipped: dict[str, str] = {}
        """The namespace of each task that was skipped."""
        self._changed: set[str] = set()
        self._lock = threading.Lock()

    @cached_property
    def _stamp(self) -> str:
        run = self._leg.run
        settings = replace(self._settings, origin=None).pack()  # Each resume brings its user's details afresh.
        return sha256(
            repr((run.id, run.version, run.shape, run.redo_until, run.forgot_until, settings)).encode()
        ).hexdigest()[:16]

    def load(self, found: CheckpointTuple) -> None:
        writes = found.pending_writes or []
        interrupts = {task: value for task, channel, value in writes if channel == INTERRUPT}
        for _, channel, value in writes:
            if channel == CHANNEL:
                task, stamp, waits = value
                self._notes.setdefault(task, _Note(found.config, stamp, waits, interrupts.get(task, ())))

    def note_other_input(self, task: str) -> None:
        """Have a `@task` run, since its caller has given it other arguments than before."""
        self._changed.add(task)

    def would_skip(self, task: str) -> bool:
        note = self._notes.get(task)
        if note is None or not note.interrupts or task in self._changed or self._leg.run.input is not None:
            return False
        return note.stamp == self._stamp and all(self._stands(*wait) for wait in note.waits.items())

    def _stands(self, id: str, woken_at: float | None) -> bool:
        return id in self._waits and self._waits[id].woken_at in (None, woken_at)

    def begin(self, task: str, ns: str, save: Save) -> Sequence[Interrupt[Any]]:
        """Return the interrupts that a task is to raise in place of running, or none if it is to run."""
        with self._lock:
            if self.would_skip(task):
                self._skipped[task] = ns
                return self._notes[task].interrupts
            self._paths[task] = ns
            self._paused.pop(task, None)
            self._skipped.pop(task, None)
            self._outdate(task, save)
        return ()

    def _outdate(self, task: str, save: Save) -> None:
        if (note := self._notes.get(task)) and note.stamp is not None:
            self._write(task, replace(note, stamp=None), save)

    def _write(self, task: str, note: _Note, save: Save) -> None:
        self._notes[task] = note
        save(note.checkpoint, [(CHANNEL, [task, note.stamp, note.waits])], f"{task}/waits")

    def was_skipped(self, task: str) -> bool:
        return task in self._skipped

    def note_pause(self, task: str, checkpoint: RunnableConfig, interrupts: Iterable[Interrupt[Any]]) -> None:
        with self._lock:
            self._paused[task] = checkpoint, [it.id for it in interrupts]

    def finish(self, task: str, save: Save) -> bool:
        """Note that a task has returned, and return whether its result may be saved.

        It may not if the task went on past a skipped one below it. That one then runs on a replay, where whatever
        guards its pause sees the real thing.
        """
        with self._lock:
            ns = self._paths.pop(task, None)
            if ns is None or not self._skipped:
                return True
            prefixes = tuple(f"{name}|" for name in _names_of(ns))
            passed = [id for id, path in self._skipped.items() if path.startswith(prefixes)]
            for id in passed:
                self._outdate(id, save)
            return not passed

    @property
    def skipped_paths(self) -> set[str]:
        return set(self._skipped.values())

    def still_awaited(self) -> dict[str, WaitRecord]:
        """Return the waits of the skipped tasks, by the ids of their interrupts."""
        return {id: self._waits[id] for task in list(self._skipped) for id in self._notes[task].waits}

    def note_waits(self, save: Save) -> None:
        """Note what each task that ran and paused waits for. Call this once the graph has stopped."""
        leg = self._leg
        with self._lock:
            paused = {task: self._paths[task] for task in self._paused if task in self._paths}
            below = _by_ancestor(
                *((ns, self._paused[task][1]) for task, ns in paused.items()),
                *((ns, self._notes[task].waits) for task, ns in self._skipped.items()),
                *((call.site.path, [call.interrupt_id]) for call in list(leg.paused_calls.values())),
                *((path, [BUDGET_PAUSE]) for path in leg.vetoed_paths()),
            )
            for task, ns in paused.items():
                # One pause can hide another of the same task, which was reached on an earlier leg.
                hidden = self._waits.keys() & self._notes[task].waits.keys() if task in self._notes else ()
                ids = sorted({*hidden, *(id for name in _names_of(ns) for id in below.get(name, ()))})
                waits = {id: self._waits[id].woken_at if id in self._waits else None for id in ids}
                self._write(task, _Note(self._paused[task][0], self._stamp, waits, ()), save)


def _names_of(ns: str) -> Iterator[str]:
    """Yield how the paths below a task can begin. With checkpointer=True, a subgraph leaves out the ids."""
    yield ns
    yield "|".join(node_names(ns))


def _by_ancestor(*pauses: tuple[str, Iterable[str]]) -> dict[str, set[str]]:
    """Return the ids of the interrupts at or below each path."""
    below: defaultdict[str, set[str]] = defaultdict(set)
    for path, ids in pauses:
        parts = path.split("|")
        for depth in range(len(parts)):
            below["|".join(parts[: depth + 1])].update(ids)
    return below
