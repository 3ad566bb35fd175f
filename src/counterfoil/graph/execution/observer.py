"""Follows a leg through LangChain's callbacks: which task and tool call is running, and what was retried.

The handler runs inline, in the context of the code that it follows, so what it sets there is inherited.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.constants import TAG_HIDDEN
from langgraph.errors import GraphBubbleUp, GraphDrained, GraphInterrupt
from pydantic_core import to_jsonable_python

from counterfoil.contracts import branches
from counterfoil.core import likeness
from counterfoil.core.budget import Overspent
from counterfoil.core.errors import Problem
from counterfoil.core.trace import Kind
from counterfoil.core.values import digest
from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.host import Attempt
from counterfoil.gate.leg import Leg
from counterfoil.gate.undo import replays
from counterfoil.gate.usage.model_replies import Replies, Scope
from counterfoil.gate.usage.span_recorder import Span
from counterfoil.graph.execution import repeated_results
from counterfoil.graph.execution.caught_pauses import Pauses
from counterfoil.graph.langgraph_internals import PUSH, STEP_TAG, is_in_tool_node, sends_reader
from counterfoil.graph.loading.loaded_graph import node_names, node_path
from counterfoil.graph.replay import call_inputs
from counterfoil.graph.streaming import token_callback
from counterfoil.graph.streaming.drafts import Drafts
from counterfoil.store.effects import ledger_queries


@dataclass
class Task:
    """Tracks one execution of a node."""

    run_id: UUID
    input: Any
    state: dict[Any, Any]
    """The entries of its input, as they were when it began."""
    is_hidden: bool
    is_functional: bool
    can_pause: bool
    """A graph that is invoked with a thread_id of its own swallows its tasks' pauses."""
    pauses: Pauses
    is_sent: bool = False
    """Whether a `Send` made it."""
    is_paused: bool = False
    started: set[int] = field(default_factory=set)
    """The positions of the tool calls that have begun."""
    expected: int = 0
    """How many a `ToolNode` runs side by side."""
    running: int = 0
    tool_calls: int = 0
    step: int | None = None
    reply_scope: Scope | None = None

    @property
    def is_tool_call(self) -> bool:
        return bool(_calls_given(self.input))

    @cached_property
    def values(self) -> set[str]:
        """Return the texts and numbers in the task's input."""
        try:
            return likeness.values_in(to_jsonable_python(self.input, bytes_mode="base64", serialize_unknown=True))
        except (TypeError, ValueError):  # It refers to itself.
            return set()


@dataclass
class ToolRun:
    """Tracks the outermost tool that is running in a task."""

    observer: "Observer"
    ns: str
    task: Task
    tool_call_id: str | None
    parent: "ToolRun | None"
    attempt: Attempt | None
    """None unless the call is in the node's input: only then does a replay make the same call."""
    reply_scope: Scope | None
    pauses: Pauses
    sent_in_step: Callable[[], list[Any]]
    is_over: bool = False

    def has_twin(self) -> bool:
        """Return whether the model's message also calls this tool with other arguments."""
        calls = _calls_in(self.task.input)
        beside = [call for it in self.sent_in_step() for call in _calls_given(it)] if self.task.is_tool_call else calls
        ours = [call for call in calls if call["id"] == self.tool_call_id]
        return any(it["name"] == call["name"] and it["args"] != call["args"] for call in ours for it in beside)


_tool_run: ContextVar[ToolRun | None] = ContextVar("counterfoil_tool_run", default=None)


def scope_of(*parts: Any) -> str:
    return digest(*parts)[:32]


def _calls_given(node_input: Any) -> list[Any]:
    """Return the tool calls that are a node's whole input, as when an agent sends each to a task of its own."""
    if isinstance(node_input, Mapping) and isinstance(node_input.get("tool_call"), Mapping):
        node_input = [node_input["tool_call"]]
    items = node_input if isinstance(node_input, list) else []
    return items if all(isinstance(it, Mapping) and {"id", "name", "args"} <= it.keys() for it in items) else []


def _calls_in(node_input: Any) -> list[Any]:
    """Return the tool calls that a node was given, directly or in the last model message of its state."""
    if given := _calls_given(node_input):
        return given
    if isinstance(node_input, list):
        lists = [node_input]
    else:
        state = node_input if isinstance(node_input, Mapping) else getattr(node_input, "__dict__", {})
        lists = [state[key] for key in sorted(state, key=str) if isinstance(state[key], list)]
    latest = (next((m for m in reversed(items) if isinstance(m, AIMessage)), None) for items in lists)
    return [call for message in latest if message is not None for call in message.tool_calls]


def _leave(scope: Scope | None) -> None:
    if scope is not None:
        scope.is_over = True


class Observer(BaseCallbackHandler):
    run_inline = True
    raise_error = True
    ignore_llm = ignore_chat_model = True  # Or LangChain would turn each whole prompt into text for `on_llm_start`.

    def __init__(self, leg: Leg, replies: Replies, drafts: Drafts) -> None:
        self._leg, self._replies, self._drafts = leg, replies, drafts
        self._lock = threading.Lock()
        self._namespaces: dict[UUID, str] = {}
        self._tools: dict[UUID, ToolRun] = {}
        self._spans: dict[UUID, Span] = {}
        self._root: UUID | None = None
        self.tasks: dict[str, Task] = {}
        self.went_past_pause: set[str] = set()
        """The tasks that caught a pause, and returned."""
        self.disturbed: dict[str, set[str]] = {}
        """Tasks in which something failed or ran twice, each with the effects reached since."""
        self.failed_calls: set[str] = set()
        """Each `@task` that failed. It runs again on a replay, and if it then succeeds, later ones are renumbered."""
        self.errors: list[tuple[BaseException, str]] = []
        """What tasks have raised, each with its task's namespace."""
        self.breakpoint_in: str | None = None
        """The node whose subgraph stopped at `interrupt_before` or `interrupt_after`."""

    def on_chain_start(
        self,
        serialized: dict[str, Any] | None,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        self._root = self._root or run_id
        metadata, tags = metadata or {}, tags or []
        if (ns := metadata.get("langgraph_checkpoint_ns")) is None:
            return
        self._namespaces[run_id] = ns
        # A `@task` has no step tag. Its path holds that of its caller, and it is the first thing in its namespace.
        is_functional = any(isinstance(part, tuple) for part in metadata.get("langgraph_path", ()))
        is_first = ns not in self.tasks or self.tasks[ns].run_id not in self._namespaces
        if (is_functional and is_first) or any(tag.startswith(STEP_TAG) for tag in tags):
            self._check()
            top = self.tasks.get(ns.partition("|")[0]) if "|" in ns else None
            can_pause = parent_run_id == self._root or (top is not None and top.can_pause)
            state, pauses = (
                call_inputs.fields_of(inputs),
                Pauses(None if is_functional else self._pauses_above(parent_run_id)),
            )
            task = Task(run_id, inputs, state, TAG_HIDDEN in tags, is_functional, can_pause, pauses)
            task.is_sent = not is_functional and PUSH in metadata.get("langgraph_path", ())[:1]
            if not task.is_hidden:
                self._hold("steps", task, ns)
                task.step, names = metadata.get("langgraph_step"), node_names(ns)
                self._begin(run_id, "node", names[-1], {"counterfoil.node": "/".join(names)})
                branches.enter(len(names) - 1, None if is_functional else task.step, ns, run_id)
            self.tasks[ns] = task
            if self._leg.undos.is_in_use:
                self._leg.undos.begin(scope_of(ns))
            task.reply_scope = self._enter_task(ns, metadata)
            tap = token_callback.Tap(self._leg, ns, self._drafts) if self._leg.journal.followed else None
            token_callback.attached.set(tap)

    def _enter_task(self, ns: str, metadata: dict[str, Any]) -> Scope:
        """Begin a task's scope. From a node's second call of a subgraph on, the namespace holds that call's number."""
        above, _, own = ns.rpartition("|")
        call = above.rpartition("|")[2]
        position = " ".join(str(metadata.get(f"langgraph_{name}")) for name in ("step", "node", "path"))
        return self._replies.enter(position, own.rpartition(":")[2], int(call) if call.isdecimal() else 0)

    def _begin(self, run_id: UUID, kind: Kind, name: str, attributes: dict[str, Any]) -> Span:
        self._spans[run_id] = span = self._leg.tracer.begin(kind, name, attributes)
        span.enter()
        return span

    def _finish(self, run_id: UUID, error: BaseException | str | None = None) -> None:
        if (span := self._spans.pop(run_id, None)) is not None:
            span.attributes["counterfoil.paused"] = isinstance(error, GraphInterrupt) or None
            span.finish(None if isinstance(error, GraphBubbleUp) else error)

    def _check(self) -> None:
        if not is_inside_effect():  # A body that is stopped halfway has an unknown outcome.
            self._leg.check()

    def _hold(self, name: str, task: Task, ns: str, position: int | None = None) -> None:
        try:
            self._leg.meter.hold(name, regardless=is_inside_effect())
        except Overspent as over:
            scope = scope_of(ns) if position is None else scope_of(ns, position)
            raise self._leg.veto(over.spent, scope, ns, can_pause=task.can_pause) from None

    def _settle(self, task: Task) -> None:
        if self._leg.closure is None:  # Otherwise its writes are dropped.
            self._leg.meter.settle(steps=not task.is_hidden, tool_calls=task.tool_calls)

    def _task_ending(self, run_id: UUID) -> tuple[str | None, Task | None]:
        ns = self._namespaces.pop(run_id, None)
        task = self.tasks.get(ns or "")
        return ns, task if task is not None and task.run_id == run_id else None

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._finish(run_id)
        ns, task = self._task_ending(run_id)
        if ns and task:
            self._require_sent_calls_reached(ns, task, outputs)
            if self._leg.undos.is_in_use:
                replays.settle(self._leg, self._leg.undos.of(scope_of(ns)))
            if task.pauses.caught():
                self.went_past_pause.add(ns)
            del self.tasks[ns]
            _leave(task.reply_scope)
            self._settle(task)
            self.failed_calls.discard(ns)
            if not task.is_hidden:
                self._leg.emit("step", {"node": node_path(ns), "step": task.step})

    def _require_sent_calls_reached(self, ns: str, task: Task, outputs: Any) -> None:
        """Fail the run if a `ToolNode` gave an error for a tool that it no longer has, but whose call was sent."""
        written = outputs.values() if isinstance(outputs, dict) else [outputs]
        messages = (it for value in written if isinstance(value, list) for it in value if isinstance(it, ToolMessage))
        if not (failed := {it.tool_call_id for it in messages if it.status == "error"}):
            return
        calls = enumerate(_calls_in(task.input))
        if scopes := {scope_of(ns, at) for at, call in calls if call["id"] in failed and at not in task.started}:
            sent = self._leg.journal.db.read(lambda tx: ledger_queries.sent_in(tx, self._leg.run.thread_id, scopes))
            if sent is not None:
                why = f"{sent.name!r} was sent, but the graph no longer has its tool. Restore it, then retry the run."
                self._leg.close(Problem("tool_missing", why))

    def pauses_in(self, ns: str | None) -> Pauses | None:
        """Return the pauses of the task at `ns`, or of its tool call that this code is part of."""
        tool = self.running_tool()
        owner = tool if tool is not None and tool.ns == ns else self.tasks.get(ns or "")
        return owner.pauses if owner else None

    def _pauses_above(self, parent_run_id: UUID | None) -> Pauses | None:
        return self.pauses_in(self._namespaces.get(parent_run_id)) if parent_run_id else None

    def on_chain_error(
        self, error: BaseException, *, run_id: UUID, parent_run_id: UUID | None = None, **_: Any
    ) -> None:
        self._finish(run_id, error)
        ns, task = self._task_ending(run_id)
        goes_to_caller = task is None or task.is_functional  # That of a node goes to its graph.
        if isinstance(error, GraphInterrupt) and goes_to_caller and (pauses := self._pauses_above(parent_run_id)):
            pauses.note(error)
        if task and not isinstance(error, GraphInterrupt | GraphDrained):
            _leave(task.reply_scope)
            self._settle(task)
        if ns and task and isinstance(error, GraphInterrupt):
            task.is_paused = True
            if not error.args[0] and self.breakpoint_in is None:
                self.breakpoint_in = ns
        elif ns and not isinstance(error, GraphBubbleUp):
            self._disturb(ns)
            if task:
                self.errors.append((error, ns))
            if task and task.is_functional:
                self.failed_calls.add(ns)

    def _disturb(self, ns: str) -> None:
        # A subgraph compiled with checkpointer=True leaves task ids out of its namespace.
        self.disturbed[ns] = self.disturbed["|".join(node_names(ns))] = set()

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        tool_call_id: str | None = None,
        **_: Any,
    ) -> None:
        metadata = metadata or {}
        ns, parent = metadata.get("langgraph_checkpoint_ns", ""), self.running_tool()
        task = self.tasks.get(ns)
        if task is None or (parent is not None and parent.ns == ns):
            return
        self._check()
        calls = _calls_in(task.input)
        with self._lock:
            position = self._position(ns, task, calls, tool_call_id, serialized.get("name"), inputs)
            self._hold("tool_calls", task, ns, position)
            task.running += 1
            task.tool_calls += 1
        if position is not None and is_in_tool_node(ns):
            task.expected = len(calls)
        attempt = None if position is None else Attempt(scope_of(ns, position))
        if attempt is not None and self._leg.undos.is_in_use:
            self._leg.undos.begin(attempt.scope)
        reply_scope = self._replies.enter(f"tool {position}", attempt.scope) if attempt else None
        pauses, sends = Pauses(task.pauses), sends_reader()
        self._tools[run_id] = ToolRun(self, ns, task, tool_call_id, parent, attempt, reply_scope, pauses, sends)
        _tool_run.set(self._tools[run_id])
        named = {"operation.name": "execute_tool", "tool.name": serialized.get("name"), "tool.call.id": tool_call_id}
        attributes = {f"gen_ai.{name}": value for name, value in named.items()}
        span = self._begin(run_id, "tool", f"execute_tool {serialized.get('name')}", attributes)
        span.add_content("gen_ai.tool.call.arguments", input_str if inputs is None else inputs)

    def _position(
        self, ns: str, task: Task, calls: list[Any], id: str | None, name: str | None, args: Any
    ) -> int | None:
        """Return this call's position in its message. Models reuse ids, so the id only narrows it down."""
        places = [index for index, call in enumerate(calls) if id is not None and call["id"] == id]
        for part, value in (("name", name), ("args", args)):
            places = [index for index in places if calls[index][part] == value] or places
        if not places:
            return None
        position = next((index for index in places if index not in task.started), places[0])
        if position in task.started:
            self._disturb(ns)
        task.started.add(position)
        return position

    def values_given_to(self, ns: str) -> set[str]:
        return task.values if (task := self.tasks.get(ns)) else set()

    def running_tool(self) -> ToolRun | None:
        run = _tool_run.get()
        while run is not None and run.is_over:
            run = run.parent
        return run if run is not None and run.observer is self else None

    def _tool_ending(self, run_id: UUID, *, is_paused: bool = False) -> ToolRun | None:
        if (run := self._tools.pop(run_id, None)) is not None:
            run.is_over = True
            if not is_paused:
                _leave(run.reply_scope)
            with self._lock:
                run.task.running -= 1
        return run

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if span := self._spans.get(run_id):
            span.add_content("gen_ai.tool.call.result", getattr(output, "content", output))
        self._finish(run_id, "tool_error" if isinstance(output, ToolMessage) and output.status == "error" else None)
        run = self._tool_ending(run_id)
        if run and run.attempt and self._leg.undos.is_in_use:
            replays.settle(self._leg, self._leg.undos.of(run.attempt.scope))
        if run and run.tool_call_id and run.attempt and (run.attempt.repeats or run.attempt.reworded):
            repeated_results.tell_of_repeat(output, run.tool_call_id, run.attempt.repeats, run.attempt.reworded)
        if run and run.tool_call_id and run.attempt and run.attempt.edits:
            repeated_results.tell(output, run.tool_call_id, " ".join(run.attempt.edits))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._finish(run_id, error)
        self._tool_ending(run_id, is_paused=isinstance(error, GraphInterrupt))
