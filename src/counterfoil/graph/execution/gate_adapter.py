"""Tells the gate where in the graph a call was made.

A call site is the task's namespace, the call's position in the message that the task was given, and its
ordinal in that attempt. Task ids derive from checkpoint ids, so a site holds only once every checkpoint
above it is stored here. Where a replay would not return to the site, it is *unsteady*: keyless effects
are refused there, and keyed ones count as calls of the top-level task.
"""

import threading
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.runtime import get_runtime
from langgraph.types import Interrupt

from counterfoil.core.action import Reach, ToolCall
from counterfoil.core.effect import Declined
from counterfoil.core.errors import CounterfoilError
from counterfoil.gate import pydantic_ai_internals
from counterfoil.gate.concurrency import is_current
from counterfoil.gate.host import Attempt, CallLocation
from counterfoil.gate.leg import Leg
from counterfoil.graph.checkpoint.leg_saver import Trail
from counterfoil.graph.execution.observer import Observer, ToolRun, scope_of
from counterfoil.graph.execution.refusal import refusal
from counterfoil.graph.langgraph_internals import DURABILITY, running_configurable, running_namespace
from counterfoil.graph.loading.loaded_graph import node_path
from counterfoil.graph.replay.callers import strand
from counterfoil.graph.replay.child_calls import ChildCalls

# In `configurable`, which LangGraph drops for a child that is invoked with a thread_id of its own.
MARKER = "__counterfoil_run"
# A checkpoint is handed to the saver within microseconds of its tasks starting, unless something is wrong.
_CHECKPOINT_SECONDS = 30


class LangGraphHost:
    def __init__(self, leg: Leg, observer: Observer, trail: Trail, calls: ChildCalls) -> None:
        self._leg, self._observer, self._trail, self._calls = leg, observer, trail, calls
        self._attempts: dict[tuple[Any, ...], Attempt] = {}
        self._reached: set[str] = set()
        self._lock = threading.Lock()

    def pause(self, id: str, value: dict[str, Any]) -> BaseException:
        # Not `interrupt()`: that would read a resume value, and gives two calls in one task the same id.
        pause = GraphInterrupt([Interrupt(value, id)])
        if pauses := self._observer.pauses_in(running_namespace()):
            pauses.note(pause)
        return pause

    def refusal(self, message: str, code: str) -> Declined:
        return refusal(message, code)

    def locate(self, name: str) -> CallLocation:
        configurable = running_configurable()
        tool = outermost = self._observer.running_tool()
        while outermost is not None and outermost.parent is not None:
            outermost = outermost.parent
        tool_call_id = outermost.tool_call_id if outermost else None
        answers = tool.tool_call_id if tool else None
        task = get_runtime().execution_info if configurable.get(MARKER) == self._leg.run.id else None
        if task is None:
            attempt = self._attempt(scope_of(self._leg.run.id))
            site = attempt.next_site(name, path=outermost.ns if outermost else "", tool_call_id=tool_call_id)
            why = "its graph was invoked with a thread_id of its own"
            return CallLocation(site, attempt, why, can_pause=False, tool_call_id=answers)

        ns, above = task.checkpoint_ns, configurable["checkpoint_map"]
        stored = {id for graph_ns, id in above.items() if graph_ns in self._trail.namespaces}
        unsteady = None
        if configurable.get(DURABILITY) == "exit" or not stored.issuperset(above.values()):
            unsteady, stored = "its graph does not save its steps", {above[""]}
            attempt = self._attempt(scope_of(above[""], ns.partition("|")[0]))
        elif tool is not None and tool.ns == ns and tool.attempt is not None:
            attempt = tool.attempt
        else:
            attempt = self._attempt(scope_of(ns), task.node_attempt, task.node_first_attempt_time)
        if pydantic_ai_internals.run_context() is not None:
            unsteady = "it was called by a Pydantic AI agent"

        if attempt.pause is None and (pauses := self._observer.pauses_in(ns)):
            attempt.pause = pauses.caught()

        parts = ns.split("|")
        ancestors = ["|".join(parts[:depth]) for depth in range(1, len(parts))]
        retried_under = next((path for path in ancestors if path in self._observer.disturbed), None)
        callers = {failed.rpartition("|")[0] for failed in list(self._observer.failed_calls)}
        site = attempt.next_site(
            name,
            path=ns,
            node=node_path(ns),
            tool_call_id=tool_call_id,
            retried_under=retried_under,
            unsettled_under=next((path for path in ancestors if path == retried_under or path in callers), None),
            fresh=self._observer.disturbed[retried_under] if retried_under else self._reached,
            passed_over=self._calls.passed_over(ns),
            redoes=self._calls.redone_by(ns),
            has_come_to=self._leg.undos.has_reached,
            given=partial(self._observer.values_given_to, ns),
        )
        return CallLocation(
            site,
            attempt,
            unsteady,
            await_durable=lambda: self._await_checkpoints(stored),
            tool_call_id=answers,
            reach=partial(self._reach, [*ancestors, ns], above, tool),
            pauses=(GraphInterrupt,),
            strand=partial(strand, answers),
            note_undo=partial(self._calls.note_undo, ns),
        )

    def _reach(self, paths: Sequence[str], checkpoints: Mapping[str, str], tool: ToolRun | None) -> Reach:
        """Return what `undo()` covers in the last of these nested tasks. A tool call is no branch."""
        tasks = {path: task for path in paths if (task := self._observer.tasks.get(path)) and task.is_sent}
        scopes: dict[str, str | None] = {path: None for path, task in tasks.items() if task.is_tool_call}
        twins = set()
        while tool is not None:
            if tool.attempt is not None:
                scopes.setdefault(tool.ns, tool.attempt.scope)
            if tool.has_twin():
                twins.add(tool.ns)
            tool = tool.parent
        steps = {path: checkpoints.get(path.rpartition("|")[0]) for path in scopes}
        calls = [ToolCall(path, scopes[path], id, path in twins) for path, id in steps.items() if id is not None]
        branches = [it for it in paths if (it in tasks and not tasks[it].is_tool_call) or self._calls.fans_out(it)]
        return Reach(branches[-1], calls, self._calls.redone_by(paths[-1])) if branches else Reach(None, calls)

    def _attempt(self, scope: str, *which: Any) -> Attempt:
        with self._lock:
            return self._attempts.setdefault((scope, *which), Attempt(scope))

    def _await_checkpoints(self, ids: Set[str]) -> str | None:
        trail = self._trail
        if is_current(self._leg.loop) and not ids <= trail.checkpoints:
            return "an async node called it without `await`, blocking the loop on which its checkpoint is waiting"
        for _ in range(_CHECKPOINT_SECONDS * 10):
            with trail.arrival:
                if trail.arrival.wait_for(lambda: ids <= trail.checkpoints, 0.1):
                    return None
            self._leg.check()
        raise CounterfoilError("The checkpoint of its task was never stored.", code="no_checkpoint")
