"""Gives each call of a `@task`, a subgraph or `interrupt()` its own saved work when its node runs again.

LangGraph numbers a node's calls as they come, and saves their results and answers by that number. After a loop over a
set, a shrinking query or a retry, a number can fall to another call, which is handed what is not its own and never
runs. So each call is noted among the pending writes of its caller's checkpoint, and gets:

1. The number of an earlier call with the same input.
2. Or else that of an earlier call from the same line. In a loop, where other input means another item, it may differ
   only by the clock. A call that was waiting, and a question, may also differ as drafts and random ids do.
3. Or else a new number. What the calls that it passed over have sent is then *unaccounted for*, as in a node.

A subgraph with `checkpointer=True` keeps LangGraph's order.

A retry must not run an undo anew over later work, since tasks that run anew have new scopes, in which an undo finds
whatever holds the key now. So a caller's first undo is noted. If something undoable that was sent since still stands,
the retry keeps its calls' numbers, and each replays from its own record.
"""

import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt

from counterfoil.core import limits
from counterfoil.core.action import PassedOver
from counterfoil.core.errors import Problem
from counterfoil.gate.concurrency import setting
from counterfoil.gate.leg import Halt, Leg
from counterfoil.gate.undo.owed import Debt
from counterfoil.gate.undo.replays import is_passing
from counterfoil.gate.usage.model_replies import current_scope
from counterfoil.graph.execution.observer import Observer, Task, scope_of
from counterfoil.graph.langgraph_internals import Arrival, Kind
from counterfoil.graph.loading.loaded_graph import node_path
from counterfoil.graph.replay import call_inputs
from counterfoil.graph.replay.waiting_tasks import WaitingTasks
from counterfoil.store.schema import EffectRecord
from counterfoil.store.undoing import undo_lists

CHANNEL = "__counterfoil_call__"
Save = Callable[[str, dict[str, Any]], None]
"""Adds a note to the caller's checkpoint under the given id."""
_task_answers_error = ContextVar("task_answers_error", default=False)
"""Carries that fact from the call of a `@task` to its numbering, which an async graph does in another task."""


@dataclass(frozen=True)
class ChildCall:
    kind: Kind
    callee: list[str]
    number: int
    segment: str
    """What its work adds to the caller's namespace. A first subgraph adds nothing, and has "0"."""
    site: str
    exact: str
    timeless: str
    outline: str
    attempt: int
    """Counts the runs of its caller that made a new call."""

    def has_callee_of(self, other: "ChildCall | Arrival") -> bool:
        return self.kind == other.kind and not set(self.callee).isdisjoint(other.callee)


@dataclass
class _Caller:
    """Tracks the calls that one task has made, in all its attempts."""

    ns: str
    calls: dict[str, ChildCall] = field(default_factory=dict)
    by_input: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    numbers: set[tuple[Kind, int]] = field(default_factory=set)
    spent: set[str] = field(default_factory=set)
    """The calls of attempts that failed. A retry runs its tasks and subgraphs anew, as on plain LangGraph.

    Where an undo among them makes that unsafe, none is spent, and the retry goes on as it does after a crash.
    """
    waiting: set[str] = field(default_factory=set)
    """The calls that paused, and that no attempt has come back to since."""
    is_exact: bool = False
    """This is set once a call was mistaken for an earlier one that then came too. It ends all guessing."""
    first_undo_at: float | None = None
    """When one of its tasks or subgraphs first called an undo."""
    undid: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By call, the effects that it undid, of those that the caller may rely on."""
    answers_error: dict[str, bool] = field(default_factory=dict)
    """By call, whether it was last made while handling an error that a later attempt may not meet."""
    fanned: set[str] = field(default_factory=set)
    """The names of the tasks that it has called again before their last call had ended."""
    latest: dict[str, Any] = field(default_factory=dict)
    """By a task's name, the future of its last call."""
    notes: int = 0
    save: Save = lambda id, note: None
    task: Task | None = None
    attempt: int = 0
    free: dict[str, ChildCall] = field(default_factory=dict)
    """The earlier attempts' calls that the present one has not come back to."""
    guessed: set[str] = field(default_factory=set)

    def note(self, about: str | None = None, **facts: Any) -> None:
        """Take in new facts, and store them. They replace the last note that was `about` the same call."""
        note = {"caller": self.ns, "index": self.notes, **facts}
        self.save(f"{self.ns.rpartition(':')[2]}/{self.notes if about is None else f'of {about}'}", note)
        self.apply(note)

    def apply(self, note: dict[str, Any]) -> None:
        self.notes = note["index"] + 1
        self.spent.update(note.get("spent", ()))
        self.waiting.update(note.get("waiting", ()))
        self.waiting.difference_update(note.get("resumed", ()))
        self.is_exact |= note.get("is_exact", False)
        self.first_undo_at = note.get("first_undo_at", self.first_undo_at)
        for segment, effect_id in note.get("undid", {}).items():
            self.undid[segment].append(effect_id)
        if "spent" in note:
            self.undid = defaultdict(list, {it: ids for it, ids in self.undid.items() if it not in self.spent})
        self.fanned.update(note.get("fanned", ()))
        if "call" in note:
            call = ChildCall(**note["call"])
            self.calls[call.segment] = call
            self.by_input[call.exact].append(call.segment)
            self.numbers.add((call.kind, call.number))

    def begin_attempt(self, task: Task, *, is_anew: bool) -> None:
        used = [it for it, call in self.calls.items() if call.kind != "question" and it not in self.free]
        if is_anew and (spent := sorted(set(used) - self.spent)):
            self.note(spent=spent)
        self.task, self.guessed = task, set()
        self.attempt = 1 + max((call.attempt for call in self.calls.values()), default=0)
        self.free = {segment: call for segment, call in self.calls.items() if segment not in self.spent}

    def call_above(self, path: str) -> ChildCall | None:
        """Return the call to which the work at a path belongs."""
        if not path.startswith(f"{self.ns}|"):
            return None
        first = path[len(self.ns) + 1 :].partition("|")[0]
        return self.calls.get(first if first.isdecimal() or first in self.calls else "0")

    def has_come_to(self, path: str) -> bool:
        """Return whether the work at a path belongs to a call of the present attempt."""
        call = self.call_above(path)
        return call is not None and call.segment not in self.free and call.segment not in self.spent

    def has_passed_over(self, ours: ChildCall, path: str) -> bool:
        theirs = self.call_above(path)
        if theirs is None or theirs.attempt >= ours.attempt or not theirs.has_callee_of(ours):
            return False
        return theirs.segment in self.free or theirs.segment in self.spent

    def is_redone_by(self, ours: ChildCall, path: str) -> bool:
        """Return whether a path belongs to a failed attempt's call with this input or, failing any, from this line."""
        theirs = self.call_above(path)
        if theirs is None or theirs.segment not in self.spent or not theirs.has_callee_of(ours):
            return False
        has_equal = not self.spent.isdisjoint(self.by_input[ours.exact])
        return theirs.exact == ours.exact if has_equal else theirs.site == ours.site


class ChildCalls:
    def __init__(self, leg: Leg, observer: Observer, waiting: WaitingTasks) -> None:
        self._leg, self._observer, self._waiting = leg, observer, waiting
        self._callers: dict[str, _Caller] = {}
        self._task_paths: dict[str, str] = {}
        self._lock = threading.RLock()

    def load(self, notes: Iterable[dict[str, Any]], ended: set[str]) -> set[str]:
        """Take in the notes that a checkpoint has, given the ids of its tasks that have ended.

        Return the ids of those that must run again, since they did not wait for a `@task` that has not ended.
        """
        with self._lock:
            loaded: dict[str, _Caller] = {}
            for note in sorted(notes, key=lambda it: it["index"]):
                loaded.setdefault(note["caller"], _Caller(note["caller"])).apply(note)
            for ns in loaded.keys() - self._callers.keys():
                self._require_return(self._debts(loaded[ns]))
            self._callers = loaded | self._callers
        again: set[str] = set()
        for ns in sorted(loaded, key=len, reverse=True):
            tasks = (it for it, call in loaded[ns].calls.items() if call.kind == "task" and it not in loaded[ns].spent)
            if any(id not in ended or id in again for id in (segment.rpartition(":")[2] for segment in tasks)):
                again.add(ns.rpartition(":")[2])
        return again & ended

    def number(self, ns: str, save: Save, arrival: Arrival) -> None:
        """Begin a call of the task `ns` under the number that is its own."""
        if (task := self._observer.tasks.get(ns)) is None:
            arrival.begin(arrival.turn)
            return
        digests = call_inputs.digests(arrival.input, task.state)
        tool = self._observer.running_tool()
        site = arrival.site.digest + (tool.attempt.scope[:8] if tool and tool.attempt and tool.ns == ns else "")
        with self._lock:
            caller = self._callers.setdefault(ns, _Caller(ns))
            caller.save = save
            if caller.task is not task:
                self._begin_attempt(caller, task)
            if (earlier := self._find(caller, arrival, site, digests)) is not None:
                del caller.free[earlier.segment]
                if earlier.segment in caller.undid:
                    self._leg.undos.reach(scope_of(ns), earlier.segment)
                task_id = earlier.segment.rpartition(":")[2]
                if earlier.kind == "task" and earlier.timeless != digests.timeless:
                    self._waiting.note_other_input(task_id)
                if earlier.segment in caller.waiting and not self._waiting.would_skip(task_id):
                    caller.note(earlier.segment, resumed=[earlier.segment])
                self._begin(ns, arrival, earlier.number)
                return
            self._require_progress(caller, arrival, site)
            number = self._new_number(caller, arrival)
            segment = self._begin(ns, arrival, number)
            if (rival := caller.calls.get(segment)) and segment not in caller.free and rival.kind == "question":
                return  # Of the questions that one attempt raises, the first is the one that is asked.
            caller.free.pop(segment, None)
            call = ChildCall(arrival.kind, arrival.callee, number, segment, site, *digests, caller.attempt)
            waiting = [segment] if arrival.kind == "question" else []
            caller.note(call=asdict(call), waiting=waiting, fanned=sorted(caller.fanned))

    def _begin_attempt(self, caller: _Caller, task: Task) -> None:
        is_anew, debts, leg = caller.task is not None, self._debts(caller), self._leg
        if is_anew and (since := caller.first_undo_at) is not None:
            undone = [id for debt in debts for id in debt.effect_ids]
            is_anew = leg.journal.db.read(lambda tx: undo_lists.can_run_anew(tx, leg.run, caller.ns, since, undone))
        caller.begin_attempt(task, is_anew=is_anew)
        for debt in debts:
            if debt.call in caller.spent:
                leg.undos.forget(debt)

    def note_undo(self, path: str, original: EffectRecord | None, is_owed: bool) -> None:
        """Tell each task above `path` of an undo there. One that may rely on the original must come back to it.

        For what an earlier step sent, that holds only if the undo `is_owed`, or a call on the way answers an error.
        """
        for caller in reversed(self._callers_above(path)):
            now = self._leg.journal.db.read(lambda tx: tx.now) if caller.first_undo_at is None else None
            with self._lock:
                if caller.first_undo_at is None:
                    caller.note(first_undo_at=now)
                ours = caller.call_above(path)
                if ours is None or original is None:
                    continue
                is_owed |= caller.answers_error.get(ours.segment, False) and original.run_id == self._leg.run.id
                if not is_owed and not f"{original.path}|".startswith(f"{caller.ns}|"):
                    continue
                if caller.call_above(original.path) != ours and original.id not in caller.undid[ours.segment]:
                    caller.note(undid={ours.segment: original.id})
                    self._require_return(it for it in self._debts(caller) if it.call == ours.segment)

    def _debts(self, caller: _Caller) -> list[Debt]:
        thread_id, undid = self._leg.run.thread_id, caller.undid.items()
        return [Debt(thread_id, scope_of(caller.ns), segment, caller.ns, ids) for segment, ids in undid]

    def _require_return(self, debts: Iterable[Debt]) -> None:
        for debt in debts:
            self._leg.undos.reach(debt.scope, debt.call, debt)

    def _begin(self, ns: str, arrival: Arrival, number: int) -> str:
        answers_error = _task_answers_error.get() if arrival.kind == "task" else is_passing(sys.exception())
        segment = arrival.begin(number)
        self._callers[ns].answers_error[segment] = answers_error
        if arrival.kind == "task":
            self._task_paths[segment.rpartition(":")[2]] = f"{ns}|{segment}"
        elif arrival.kind == "subgraph" and (scope := current_scope()):
            scope.kept_calls.add(number)
        return segment

    def note_pause(self, ns: str, segment: str) -> None:
        with self._lock:
            if (caller := self._callers.get(ns)) and segment in caller.calls and segment not in caller.waiting:
                caller.note(segment, waiting=[segment])

    def note_paused_task(self, task_id: str) -> None:
        if ns := self._task_paths.get(task_id):
            self.note_pause(*ns.rsplit("|", 1))

    def call_task(self, ns: str, call: Callable[[], Any]) -> Any:
        name = call.__name__
        with self._lock:
            caller = self._callers.setdefault(ns, _Caller(ns))
            if name in caller.latest and not caller.latest[name].done():
                caller.fanned.add(name)
        pauses = self._observer.pauses_in(ns)
        with setting(_task_answers_error, is_passing(sys.exception())):
            caller.latest[name] = future = pauses.call_task(call) if pauses else call()
        return future

    def fans_out(self, path: str) -> bool:
        """Return whether a path is that of a `@task` of which its caller runs several side by side."""
        with self._lock:
            caller = self._callers.get(path.rpartition("|")[0])
            call = caller.call_above(path) if caller else None
            return bool(caller and call and call.kind == "task" and call.callee[0] in caller.fanned)

    def lies_in_future(self, ns: str, path: str) -> bool:
        """Return whether a pause at `path` is that of a `@task` which `ns` began, and returned without waiting for."""
        with self._lock:
            call = caller.call_above(path) if (caller := self._callers.get(ns)) else None
        return call is not None and call.kind == "task" and ns not in self._observer.went_past_pause

    def note_skipped_task(self, task_id: str, pause: GraphInterrupt) -> None:
        """Tell the observer of a pause that a `@task` raises without running, and so without any callback."""
        if (ns := self._task_paths.get(task_id)) and (pauses := self._observer.pauses_in(ns.rpartition("|")[0])):
            pauses.note(pause)

    def _new_number(self, caller: _Caller, arrival: Arrival) -> int:
        """Number a new call. An answer with no note, from an earlier release or an import, goes by its order."""
        if arrival.kind == "question":
            is_unnoted = arrival.turn < arrival.answers and ("question", arrival.turn) not in caller.numbers
            return arrival.turn if is_unnoted else arrival.answers
        return next(number for number in itertools.count(arrival.turn) if (arrival.kind, number) not in caller.numbers)

    def _find(self, caller: _Caller, arrival: Arrival, site: str, digests: call_inputs.Digests) -> ChildCall | None:
        equal = [caller.calls[segment] for segment in caller.by_input.get(digests.exact, ())]
        equal = [call for call in equal if call.exact == digests.exact and call.has_callee_of(arrival)]
        if found := next((call for call in equal if call.segment in caller.free), None):
            return found
        if taken := next((call for call in equal if call.segment in caller.guessed), None):
            # A task that had not finished has by now been run with the other call's input.
            caller.note(is_exact=True, spent=[taken.segment] if taken.kind == "task" else [])
            self._leg.close(Halt.AGAIN)
            self._leg.check()
        for call in caller.free.values():
            if call.site != site or not call.has_callee_of(arrival):
                continue
            if not arrival.site.in_loop or call.timeless == digests.timeless:
                return call
            may_vary = call.kind == "question" or call.segment in caller.waiting
            if may_vary and call.outline == digests.outline and not caller.is_exact:
                caller.guessed.add(call.segment)
                return call
        return None

    def _require_progress(self, caller: _Caller, arrival: Arrival, site: str) -> None:
        """Fail the run if this line's calls pause again and again, and never come back."""
        stranded = (caller.calls[segment] for segment in caller.waiting if segment in caller.free)
        if len({call.attempt for call in stranded if call.site == site}) >= limits.STRANDED_APPROVALS:
            what = "an interrupt()" if arrival.kind == "question" else f"a {arrival.kind}"
            message = (
                f"A loop in {node_path(caller.ns)!r} calls {what} with other input each time the node runs, so it "
                "cannot be resumed. Work the input out in an earlier node or in a @task, where it is saved. Then "
                "retry the run."
            )
            caller.note(resumed=sorted(caller.waiting))
            self._leg.close(Problem("arguments_keep_changing", message))
            self._leg.check()

    def passed_over(self, path: str) -> PassedOver | None:
        """Return the calls that a task's ancestors passed over when they made the new calls that led to it."""
        later = [(it, ours) for it, ours in self._later_calls(path) if it.free or it.spent]
        if not later:
            return None

        def is_present(other: str) -> bool:
            above = [it for it, _ in later if f"{other}|".startswith(f"{it.ns}|")]
            return bool(above) and all(it.has_come_to(other) for it in above)

        return PassedOver(
            later[0][0].ns, lambda other: any(it.has_passed_over(ours, other) for it, ours in later), is_present
        )

    def redone_by(self, path: str) -> Callable[[str], bool] | None:
        """Return a test for the work that a task does again, because an ancestor of it failed and was retried."""
        tests = [partial(it.is_redone_by, ours) for it, ours in self._later_calls(path) if it.spent]
        return (lambda other: any(test(other) for test in tests)) if tests else None

    def _later_calls(self, path: str) -> list[tuple[_Caller, ChildCall]]:
        """Return the calls that led to a task, with their callers, but for those of first attempts."""
        with self._lock:
            callers = self._callers_above(path)
            return [(it, ours) for it in callers if (ours := it.call_above(path)) and ours.attempt > 1]

    def _callers_above(self, path: str) -> list[_Caller]:
        parts = path.split("|")
        with self._lock:
            return [it for depth in range(1, len(parts)) if (it := self._callers.get("|".join(parts[:depth])))]
