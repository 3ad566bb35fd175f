"""Running a graph for one leg, and working out why it stopped.

The reason comes from what the gate and the checkpointer saw, never from the graph's return
value or its next nodes: user code can swallow an exception, and only one pause of a task surfaces.

A graph runs through `astream`. An agent whose middleware has only sync hooks cannot, so it runs through `stream` in a
thread. Where that shows only when the hook is reached, the leg runs again from its checkpoint.
"""

import asyncio
import logging
import os
import sys
import time
import traceback
from collections.abc import Mapping, Sequence, Set
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, cast

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import END
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.runtime import RunControl
from langgraph.store.base import BaseStore
from langgraph.types import Command

from counterfoil.core.budget import Spent
from counterfoil.core.effect import Declined
from counterfoil.core.errors import CounterfoilError, Problem, TimedOut, describe
from counterfoil.core.run import QuestionStatus
from counterfoil.engine.host import UNREAD, Finished, StopReason
from counterfoil.gate.concurrency import await_thread
from counterfoil.gate.current import using
from counterfoil.gate.leg import BUDGET_PAUSE, Closure, Halt, Leg, activated, active, active_leg
from counterfoil.gate.usage.model_replies import Replies
from counterfoil.graph import asyncio_internals, langchain_internals, langgraph_internals
from counterfoil.graph.checkpoint.leg_saver import LegSaver, swallowed
from counterfoil.graph.execution import dangling_tool_calls, failures, graph_commands, graph_questions, node_cache
from counterfoil.graph.execution.gate_adapter import MARKER, LangGraphHost
from counterfoil.graph.execution.observer import Observer
from counterfoil.graph.execution.refusal import UNCAUGHT, UNCAUGHT_TIMEOUT
from counterfoil.graph.loading.loaded_graph import LoadedGraph, address, node_path
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.metering import langchain_models
from counterfoil.graph.metering.langchain_models import Metering, PromptTooLarge
from counterfoil.graph.replay.child_calls import ChildCalls
from counterfoil.graph.replay.waiting_tasks import WaitingTasks
from counterfoil.graph.streaming import silent_pauses, token_callback
from counterfoil.graph.streaming.drafts import Drafts, without_drafts
from counterfoil.graph.streaming.feed import NO_FEED, Feed
from counterfoil.graph.streaming.sdk_recorder import Recorder
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import questions
from counterfoil.store.effects.questions import Asked
from counterfoil.store.runs import runs, waits
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import QuestionRecord, RunRecord, SdkRunRecord, WaitRecord, filled
from counterfoil.store.state import checkpoints, replies
from counterfoil.store.streams import stream_parts

log = logging.getLogger("counterfoil")


# How long a paused ToolNode's other calls get to begin. One that names no real tool never does.
_SIBLING_GRACE = 1.0
# How often active time is put on record, and so the most of it that a kill forgets.
_TICK = 1.0
# What a node raises on an answer of the wrong shape. Any other error fails the run, and keeps the answer.
_MISFITS = (ValueError, TypeError, LookupError, AttributeError, AssertionError)
_GROUPED = (
    "A call had to wait, but a task group wrapped its pause in an ExceptionGroup. Use asyncio.TaskGroup or "
    "asyncio.gather in its place, then retry the run."
)


@dataclass(frozen=True)
class Beginning:
    """What a leg needs from the database, read in the transaction that claims it."""

    is_new_thread: bool
    needs_repair: bool
    questions: Sequence[QuestionRecord]
    sdk_run: SdkRunRecord | None
    recorded: Set[int]
    """The digests of the SDK run's stream so far."""
    replies: Mapping[str, bytes]
    waits: Sequence[WaitRecord]

    @classmethod
    def read(cls, tx: Tx, run: RunRecord, thread: Thread, sdk_run: SdkRunRecord | None) -> "Beginning":
        has_input = run.input is not None
        has_parts = sdk_run is not None and thread.part_seq > filled(sdk_run.part_seq) + 1
        if thread.checkpoint_seq:
            questions.expect_of_run(tx, run.id)
            replies.expect_of_thread(tx, thread.id)
        return cls(
            is_new_thread=has_input and not thread.checkpoint_seq,
            needs_repair=has_input and run.base_id is None and runs.follows_unfinished_work(tx, thread),
            questions=questions.of_run(tx, run.id) if thread.checkpoint_seq else (),
            replies=replies.of_thread(tx, thread.id) if thread.checkpoint_seq else {},
            sdk_run=sdk_run,
            recorded=stream_parts.digests(tx, sdk_run) if sdk_run and has_parts else set(),
            waits=() if has_input else waits.holding_up(tx, run.id),
        )

    def waits_by_interrupt(self) -> dict[str, WaitRecord]:
        """Return the waits by the ids of their interrupts. Only a question's is not its subject's."""
        ids = {question.id: question.interrupt_id for question in self.questions}
        return {ids.get(wait.subject_id, wait.subject_id): wait for wait in self.waits}


Stop = StopReason | Closure


class Driver:
    def __init__(
        self,
        leg: Leg,
        loaded: LoadedGraph,
        settings: Settings,
        beginning: Beginning,
        feed: Feed | None,
        store: BaseStore,
        control: RunControl,
    ) -> None:
        self._leg, self._settings, self._beginning = leg, settings, beginning
        self._shared, self._loaded_graph = loaded, loaded.with_breakpoints(settings.breakpoints)
        self._drafts = Drafts(leg, beginning.replies)
        if feed is None and beginning.sdk_run is not None and beginning.sdk_run.options["stream_mode"]:
            feed = Recorder(leg, beginning.sdk_run, beginning.recorded, self._drafts)
        self._feed = feed or NO_FEED
        self._control = control
        self._answered = [q for q in beginning.questions if q.status == QuestionStatus.ANSWERED]
        leg.answers = graph_questions.answers_for_services(self._answered)
        self._replies = Replies(leg, without_drafts(beginning.replies))
        self.observer, self._metering = Observer(leg, self._replies, self._drafts), Metering(leg)
        self._waiting = WaitingTasks(leg, settings, beginning.waits_by_interrupt())
        calls = ChildCalls(leg, self.observer, self._waiting)
        self._saver = LegSaver(
            leg,
            loaded.codec,
            self._answered,
            self._replies,
            self._drafts,
            calls,
            self._waiting,
            is_new_thread=beginning.is_new_thread,
            wait_for_commit=settings.durability == "sync",
        )
        self._saver.is_held = lambda ns: bool(self._find_breakpoints(ns))
        self._graph = self._loaded_graph.bound_to(self._saver, store)
        self._output: Any = UNREAD
        self._closed_in: str | None = None
        """The task whose code closed the leg."""
        leg.host = LangGraphHost(leg, self.observer, self._saver.trail, calls)

    async def drive(self) -> StopReason | BaseException:
        """Run the graph. When this returns the leg is closed, and every send that it began is on record."""
        leg, clock = self._leg, asyncio.create_task(self._keep_time())
        try:
            stop = await self._drive()
        finally:
            clock.cancel()
        if isinstance(stop, Spent):
            return self._out_of_budget(stop, None)
        if leg.spent and leg.closure in (Halt.OVER, Halt.PARKED):
            return self._out_of_budget(leg.spent, stop if isinstance(stop, Pause) else None)
        return failures.at(stop, self._closed_in) if isinstance(stop, Problem) else stop

    def _out_of_budget(self, spent: Spent, pause: Pause | None) -> Pause | Problem:
        if failure := self._leg.failure_for(spent):
            return failures.at(failure, next(iter(self._leg.vetoed_paths()), self._closed_in))
        return replace(pause or self._parked(), complete=False, spent=spent)

    def _parked(self) -> Pause:
        paused_calls = list(self._leg.paused_calls.values())
        asked = [graph_questions.of_service(call.asking, call.site) for call in paused_calls if call.asking]
        answered = {question.id for question in self._answered}
        effects = {call.effect_id for call in paused_calls if call.effect_id}
        waits = {call.wait_id for call in paused_calls if call.wait_id}
        return Pause(effects, asked, answered, complete=False, waits=waits)

    async def _keep_time(self) -> None:
        leg = self._leg
        while leg.closure is None:
            left = leg.meter.seconds_left()
            await asyncio.sleep(_TICK if left is None else min(left, _TICK))
            leg.close_if_out_of_time()
            leg.meter.record()

    async def _drive(self) -> Stop:
        leg = self._leg
        if "pydantic_ai" in sys.modules:
            from counterfoil.graph.metering import pydantic_ai_spans

            pydantic_ai_spans.join()
        is_nested = active_leg() is not None
        with (
            activated(leg),
            using(leg.current),
            self._metering.installed(),
            leg.tracer.leg.running(),
            node_cache.confined(leg),
        ):
            context = copy_context()
        if is_nested:  # Its node's callbacks would count this run as that one's too, and stop it when that one ends.
            context.run(var_child_runnable_config.set, None)
        task = asyncio.create_task(self._run(), context=context)

        def on_close() -> None:
            ns = langgraph_internals.running_namespace()
            self._closed_in = ns if ns in self.observer.tasks else None
            if not leg.loop.is_closed():
                leg.loop.call_soon_threadsafe(task.cancel)

        leg.on_close = on_close
        if leg.closure is not None:
            task.cancel()
        stop: Stop = Halt.HANDED_BACK
        failure = None
        try:
            stop = await task
        except BaseException as error:
            if leg.closure is None and leg.spent is None and not isinstance(error, asyncio.CancelledError):
                failure = error
        leg.on_close = lambda: None
        leg.close(Halt.OVER)
        while leg.calls_in_flight:  # Async siblings outlive the graph.
            await asyncio.sleep(0.002)
        if leg.closure is Halt.PARKED:
            return self._parked()
        if leg.closure is not None and leg.closure is not Halt.OVER:
            return leg.closure
        return stop if failure is None else await self._after_error(failure)

    async def _run(self) -> Stop:
        leg, beginning = self._leg, self._beginning
        self._drafts.withdraw(self._feed.withdraw)
        if leg.run.input is not None:
            input = self._loaded_graph.codec.unpack(leg.run.input)
            if graph_commands.ends(input) and leg.run.base_id is None:
                await await_thread(self._drop_tasks)
                input = Command(update=input.update) if input.update else None
            elif beginning.needs_repair and not isinstance(input, Command):
                input = await await_thread(dangling_tool_calls.answer_open_calls, leg, self._graph, self._saver, input)
        else:
            asked = await self._breakpoints()
            if asked or any(q.task_id is None and q not in self._answered for q in beginning.questions):
                return Pause(asked=asked, complete=False)
            input = None  # With no checkpoint id in the config: even the latest one's would fork.
        try:
            await self._execute(input)
        except GraphDrained:
            return Halt.HANDED_BACK
        except NotImplementedError as error:
            if self._loaded_graph.is_sync_only or not (
                langchain_internals.is_missing_hook(error) and langgraph_internals.can_block(self._graph)
            ):
                raise
            self._shared.is_sync_only = True
            return Halt.AGAIN
        await self._await_siblings()
        return await self._stop()

    def _drop_tasks(self) -> None:
        dangling_tool_calls.answer_open_calls(self._leg, self._graph, self._saver)
        if self._graph.get_state(head := address(self._leg.current.thread)).tasks:
            self._graph.update_state(head, None, as_node=END)

    async def _execute(self, input: Any) -> None:
        leg, feed = self._leg, self._feed
        config = self._settings.config_for(leg.current.thread, leg.run.leg_id)
        config["configurable"][MARKER] = leg.run.id
        for part in ("metadata", "configurable"):  # A model that states no name would be priced under this one.
            config[part] = {key: value for key, value in config.get(part, {}).items() if key != "ls_model_name"}
        if leg.run.input is not None and leg.run.base_id is not None:
            config["configurable"]["checkpoint_id"] = leg.run.base_id
        options: dict[str, Any] = {
            "config": {**config, "callbacks": [self.observer, self._metering]},
            "context": leg.current.context,
            "stream_mode": list({"values", *feed.modes}),
            "subgraphs": feed.subgraphs,
            "durability": self._settings.durability,
            "control": self._control,
        }
        if not self._loaded_graph.is_sync_only:
            async with aclosing(cast(Any, feed.parts(self._graph, input, options))) as stream:
                async for part in stream:
                    self._take(part)
            return

        def run_blocking() -> None:
            for part in feed.blocking_parts(self._graph, input, options):
                leg.loop.call_soon_threadsafe(self._take, part)

        await await_thread(run_blocking)

    def _take(self, part: Any) -> None:
        if part["type"] == "values" and not part["ns"]:
            is_raw = isinstance(part["data"], dict) or isinstance(self._graph.output_channels, str)
            self._output = self._loaded_graph.output_in(part["data"]) if is_raw else UNREAD
        if part["type"] in self._feed.modes and (shown := silent_pauses.left_out_of(part)):
            if part["type"] == "messages":
                message, metadata = part["data"]
                self._drafts.note_streamed(message.id, metadata, part["ns"])
            self._feed.put(shown)

    async def _await_siblings(self) -> None:
        """Let the other calls of a paused task come to their own stop, as they do when it runs in threads."""
        grace_ends = time.monotonic() + _SIBLING_GRACE
        paused = [task for task in list(self.observer.tasks.values()) if task.is_paused]
        while self._leg.calls_in_flight or any(
            task.running
            or self._replies.calls_in_flight
            or (len(task.started) < task.expected and time.monotonic() < grace_ends)
            for task in paused
        ):
            await asyncio.sleep(0.002)

    async def _stop(self) -> Stop:
        leg, trail, observer = self._leg, self._saver.trail, self.observer
        paused_calls = list(leg.paused_calls.values())
        asked = await self._breakpoints()
        if observer.breakpoint_in and not asked:  # Its checkpoint does not show it, as just after a fork.
            asked = [graph_questions.breakpoint_at(observer.breakpoint_in, str(leg.journal.epoch), {})]
        skipped = self._waiting.still_awaited()
        if not (asked or trail.surfaced or skipped):
            return swallowed(paused_calls[0]) if paused_calls else Finished(self._output)
        if not asked:  # A breakpoint has no interrupt, so a note could not tell that its answer has come.
            self._waiting.note_waits(self._saver.save_note)
        ours = {BUDGET_PAUSE, *skipped, *(park.interrupt_id for park in paused_calls)}
        for raised in (trail.raised[id] for id in trail.surfaced if id not in ours):
            ns = next((ns for ns in list(observer.tasks) if ns.endswith(raised.task_id)), raised.ns)
            asked.append(raised.asked(node_path(ns)))
        parked = self._parked()
        return replace(
            parked,
            asked=[*asked, *parked.asked],
            deferred_scopes=leg.deferred_scopes,
            complete=True,
            skipped=self._waiting.skipped_paths,
            still_awaited={wait.subject_id: wait.woken_at for wait in skipped.values()},
        )

    async def _breakpoints(self) -> list[Asked]:
        """Return the breakpoints at which the thread stands, and that nobody has answered."""
        has_any = self._loaded_graph.has_breakpoints or self._saver.trail.with_breakpoints
        return await off_loop(self._find_breakpoints) if has_any else []

    def _find_breakpoints(self, only: str | None = None) -> list[Asked]:
        run, journal, thread = self._leg.run, self._leg.journal, self._leg.current.thread

        def reached(tx: Tx) -> list[str]:
            """Return the namespaces whose head this run wrote. Starting a run releases earlier runs' breakpoints."""
            namespaces = (ns for ns in checkpoints.open_namespaces(tx, run.thread_id) if only in (None, ns))
            heads = (checkpoints.find(tx, run.thread_id, ns) for ns in namespaces)
            return [head.ns for head in heads if head and head.run_id == run.id]

        journal.flush()
        met = self._saver.trail.with_breakpoints
        found = graph_questions.breakpoints(self._loaded_graph, self._graph, thread, journal.db.read(reached), met)
        released = {question.interrupt_id for question in self._answered}
        return [asked for asked in found if asked.interrupt_id not in released]

    async def _after_error(self, error: BaseException) -> Stop:
        misfits = {q.id: (q, why) for q, why in self._saver.trail.failed_on_answer if isinstance(why, _MISFITS)}

        def refusals(tx: Tx) -> list[tuple[QuestionRecord, str]]:
            return [(q, describe(why)) for q, why in misfits.values() if not graph_questions.was_acted_on(tx, q)]

        if misfits and isinstance(error, _MISFITS) and (refused := await off_loop(self._leg.journal.db.read, refusals)):
            return Pause(refused=refused, complete=False)
        origin = failures.origin_of(error, [*self._saver.trail.errors, *self.observer.errors])
        if asyncio_internals.pause_in(error):
            return failures.at(Problem("pause_swallowed", _GROUPED), origin)
        if isinstance(error.__cause__, PromptTooLarge):  # Summarising did not make it fit.
            error = error.__cause__
        if not isinstance(error, CounterfoilError):
            with self._leg.tracer.leg.running():
                log.warning("Run %s failed", self._leg.run.id, exc_info=error)
        code = "recursion_limit" if isinstance(error, GraphRecursionError) else "graph_error"
        trace = "".join(traceback.format_exception(error))[-20_000:]
        cure = UNCAUGHT if isinstance(error, Declined) else UNCAUGHT_TIMEOUT if isinstance(error, TimedOut) else None
        message = describe(error)
        if cure:  # A refusal may end in a person's own words.
            message = f"{message}{'.' * message[-1:].isalnum()} {cure}"
        return failures.at(Problem(error.code if isinstance(error, CounterfoilError) else code, message, trace), origin)


def _leave_run() -> None:
    """Put a process that a node has just forked outside the run. `current()` and the config can still be read.

    It inherits the node's context, and with it a copy of the leg, whose counters and queue the run never sees again.
    """
    if active_leg() is None:
        return
    active.set(None)
    langchain_models.attached.set(None)
    token_callback.attached.set(None)
    if config := var_child_runnable_config.get():
        var_child_runnable_config.set({**config, "callbacks": None})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_run)
