"""The checkpointer of one leg, which also notes what the driver and the gate need to know.

It hands each task its answers, from the questions' rows and in their order. LangGraph's own record of them
cannot be relied on: a task that pauses early forgets the later ones, one that fails keeps the answer that
broke it, and an answer sent twice with `Command(resume=...)` goes to the next question.
"""

import threading
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.types import Interrupt

from counterfoil.core.errors import InvalidInput, Problem
from counterfoil.gate.leg import Halt, Leg, PausedCall
from counterfoil.gate.usage.model_replies import Replies
from counterfoil.gate.waiting.call import NO_RACE
from counterfoil.graph import asyncio_internals, langgraph_internals
from counterfoil.graph.checkpoint.codec import CODEC, Codec
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.execution import failures
from counterfoil.graph.loading.loaded_graph import Graph, address
from counterfoil.graph.replay import child_calls, waiting_tasks
from counterfoil.graph.replay.child_calls import ChildCalls
from counterfoil.graph.replay.waiting_tasks import WaitingTasks
from counterfoil.graph.streaming.drafts import Drafts
from counterfoil.store.db.database import off_loop
from counterfoil.store.effects.questions import Asked
from counterfoil.store.runs.batch import Batch
from counterfoil.store.schema import QuestionRecord, filled

T = TypeVar("T")

langgraph_internals.install()
asyncio_internals.install()


@dataclass(frozen=True)
class Raised:
    """Holds an interrupt, the innermost task that raised it, and how many answers that task had used."""

    interrupt: Interrupt[Any]
    ns: str
    checkpoint_id: str
    task_id: str
    position: int

    def asked(self, node: str) -> Asked:
        value, schema = CODEC.dump(self.interrupt.value, "The question"), self.interrupt.response_schema
        schema = schema if isinstance(schema, dict) else None
        return Asked(self.interrupt.id, node, self.ns, self.checkpoint_id, value, self.task_id, self.position, schema)


@dataclass
class Trail:
    namespaces: set[str] = field(default_factory=set)
    """The namespaces of the graphs that save their checkpoints here."""
    checkpoints: set[str] = field(default_factory=set)
    arrival: threading.Condition = field(default_factory=threading.Condition)
    raised: dict[str, Raised] = field(default_factory=dict)
    surfaced: dict[str, None] = field(default_factory=dict)
    """The interrupts that reached the root, in order."""
    failed_on_answer: list[tuple[QuestionRecord, BaseException]] = field(default_factory=list)
    """Each question whose task failed on first being given its answer, with the error."""
    errors: list[tuple[BaseException, str]] = field(default_factory=list)
    """The errors that were saved, each with its task's namespace. No callback is told of a node's timeout."""
    awaits_input: bool = False
    with_breakpoints: dict[str, Graph] = field(default_factory=dict)
    """By namespace, the subgraphs that have begun with breakpoints."""


class LegSaver(Saver):
    def __init__(
        self,
        leg: Leg,
        codec: Codec,
        answered: Sequence[QuestionRecord],
        replies: Replies,
        drafts: Drafts,
        calls: ChildCalls,
        waiting: WaitingTasks,
        *,
        is_new_thread: bool,
        wait_for_commit: bool,
    ) -> None:
        super().__init__(lambda _: leg.journal, codec=codec, version=leg.run.version, wait_for_commit=wait_for_commit)
        self._leg, self._replies, self._drafts, self._is_new_thread = leg, replies, drafts, is_new_thread
        self._calls, self._waiting = calls, waiting
        self._namespaces: dict[str, str] = {}
        """By id, those of the tasks that have begun."""
        self._given: dict[str, int] = {}
        """By task, how many answers it has."""
        self._answered = sorted((q for q in answered if q.task_id is not None), key=lambda q: q.position)
        self._untried: dict[str, QuestionRecord] = {}
        """By task, the question whose answer it has not yet got past."""
        # On a branch the input counts as stored only once the branch has become the thread's head.
        self._input_sources = ("input", "fork") if leg.run.base_id else ("input", "command")
        self.trail = Trail(awaits_input=leg.run.input is not None)
        self.is_held: Callable[[str], bool] = lambda _: False
        """Whether the subgraph in a namespace stands at a breakpoint that nobody has answered."""

    def _starts_with_breakpoints(self, config: RunnableConfig | None) -> str | None:
        """Note a subgraph with breakpoints that is loading its checkpoint, and return its namespace."""
        ns: str | None = config["configurable"].get("checkpoint_ns") if config else None
        if not ns or (graph := langgraph_internals.starting_with_breakpoints()) is None:
            return None
        self.trail.with_breakpoints[ns] = graph
        return ns

    def _stop_if_held(self, ns: str) -> None:
        """Stop as the breakpoint itself did, since LangGraph would take this start for its answer."""
        if self.is_held(ns):
            raise GraphInterrupt

    def _is_known_empty(self, config: RunnableConfig) -> bool:
        journal, ns, _ = self._address(config)
        self.trail.namespaces.add(ns)
        return self._is_new_thread and (journal.thread_id, ns) not in self._latest

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if ns := self._starts_with_breakpoints(config):
            self._stop_if_held(ns)
        found = None if self._is_known_empty(config) else super().get_tuple(config)
        if found is None:
            return None
        self.trail.checkpoints.add(found.checkpoint["id"])
        self._waiting.load(found)
        return self._with_answers(self._without_notes(found))

    def _without_notes(self, found: CheckpointTuple) -> CheckpointTuple:
        writes = [it for it in found.pending_writes or () if it[1] != waiting_tasks.CHANNEL]
        notes = [value for _, channel, value in writes if channel == child_calls.CHANNEL]
        if not notes:
            return found._replace(pending_writes=writes)
        again = self._calls.load(notes, {task for task, channel, _ in writes if channel not in (INTERRUPT, RESUME)})
        kept = [it for it in writes if it[1] != child_calls.CHANNEL and (it[0] not in again or it[1] == RESUME)]
        return found._replace(pending_writes=kept)

    def save_note(self, checkpoint: RunnableConfig, writes: Sequence[tuple[str, Any]], id: str) -> None:
        """Add writes of our own to a checkpoint. LangGraph is never given them."""
        if self._leg.closure is None:
            super().queue_writes(checkpoint, writes, id)

    def begin_task(self, task_id: str, ns: str) -> GraphInterrupt | None:
        self._namespaces[task_id] = ns
        if not (interrupts := self._waiting.begin(task_id, ns, self.save_note)):
            return None
        self._calls.note_skipped_task(task_id, pause := GraphInterrupt(interrupts))
        return pause

    def call_task(self, ns: str, call: Callable[[], Any]) -> Any:
        return self._calls.call_task(ns, call)

    def number_call(self, config: RunnableConfig, arrival: langgraph_internals.Arrival) -> None:
        """Begin a call that the task with this config makes, under the number that is its own."""
        where = config["configurable"]

        def save(id: str, note: dict[str, Any]) -> None:
            above = where["checkpoint_map"]
            checkpoint_id = next(reversed(above.values()))
            ns = next(ns for ns, it in above.items() if it == checkpoint_id)  # A `@task` adds its caller's there too.
            self.save_note(address(where["thread_id"], ns, checkpoint_id), [(child_calls.CHANNEL, note)], id)

        self._calls.number(where["checkpoint_ns"], save, arrival)

    def note_pause(self, config: RunnableConfig, segment: str) -> None:
        self._calls.note_pause(config["configurable"]["checkpoint_ns"], segment)

    def _with_answers(self, found: CheckpointTuple) -> CheckpointTuple:
        writes = found.pending_writes or []
        used = {task_id: len(value) for task_id, channel, value in writes if channel == RESUME}
        answers: dict[str, list[Any]] = {}
        for question in self._answered:
            if question.checkpoint_id == found.checkpoint["id"]:
                given = answers.setdefault(task_id := filled(question.task_id), [])
                if question.position == len(given):
                    given.append(self._codec.unpack(filled(question.answer)))
                    if question.position >= used.get(task_id, 0):
                        self._untried[task_id] = question
        self._given.update({task: len(given) for task, given in answers.items()})
        others = [write for write in writes if write[1] != RESUME or write[0] not in answers]
        return found._replace(pending_writes=[*others, *((task, RESUME, given) for task, given in answers.items())])

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if ns := self._starts_with_breakpoints(config):
            await off_loop(self._stop_if_held, ns)
        return None if self._is_known_empty(config) else await super().aget_tuple(config)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        self._starts_with_breakpoints(config)  # On a fork's first leg, this is how a subgraph loads its checkpoint.
        return map(self._without_notes, super().list(config, **options))

    def queue(self, new: CheckpointTuple, changed: ChannelVersions) -> RunnableConfig:
        if self._leg.closure is not None:  # Whatever runs on after that may have swallowed the reason.
            return new.config
        stored = self._or_fail(super().queue, new, changed)
        with self.trail.arrival:
            self.trail.checkpoints.add(new.checkpoint["id"])
            self.trail.arrival.notify_all()
        return stored

    def _or_fail(self, save: Callable[..., T], *arguments: Any, task: str | None = None) -> T:
        """Save, or close the leg at once. LangGraph saves in the background, and would first begin the next step."""
        try:
            return save(*arguments)
        except InvalidInput as error:
            self._leg.close(failures.at(Problem(error.code, error.message), task))
            raise

    def _holds_input(self, ns: str, source: str | None) -> bool:
        if holds := self.trail.awaits_input and not ns and source in self._input_sources:
            self.trail.awaits_input = False
        return holds

    def queue_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if self._leg.closure is not None:
            return
        written, spent = dict(writes), self._leg.spent
        if self._waiting.was_skipped(task_id):  # Its interrupts are stored already.
            return
        if spent and INTERRUPT not in written and any(task_id in path for path in self._leg.vetoed_paths()):
            self._leg.close(spent)  # The task caught the veto, and what it made of that must not be saved.
            return
        if ERROR in written:
            question, error = self._untried.get(task_id), written[ERROR]
            self.trail.errors.append((error, self._namespaces.get(task_id, "")))
            if question and (len(written.get(RESUME, ())) > question.position or is_invalid_resume(error)):
                self.trail.failed_on_answer.append((question, error))
            # An answer that was taken back must not be left behind.
            writes = [write for write in writes if write[0] != RESUME]
        elif INTERRUPT in written:
            position = max(self._given.get(task_id, 0), len(written.get(RESUME, ())))
            self._note_interrupts(config, written[INTERRUPT], task_id, position)
            self._calls.note_paused_task(task_id)
            self._waiting.note_pause(task_id, config, written[INTERRUPT])
        elif not self._waiting.finish(task_id, self.save_note):
            self._leg.close(Halt.AGAIN)
            return
        elif park := self._swallowed_by(task_id):
            self._leg.close(swallowed(park))
            return
        self._or_fail(super().queue_writes, config, writes, task_id, task_path, task=self._namespaces.get(task_id))
        if _is_result(written.keys()):
            self._replies.release(task_id)

    def _with_writes(self, batch: Batch, task_id: str, channels: set[str]) -> None:
        if _is_result(channels):
            self._drafts.finish(task_id, batch)

    def _swallowed_by(self, task_id: str) -> PausedCall | None:
        """Return a paused call that this task, which has returned, went on past."""
        ns = self._namespaces.get(task_id, "")
        below = (it for it in list(self._leg.paused_calls.values()) if task_id in it.site.path)
        return next((it for it in below if it.is_lost or not self._calls.lies_in_future(ns, it.site.path)), None)

    def _note_interrupts(
        self, config: RunnableConfig, interrupts: Sequence[Interrupt[Any]], task_id: str, position: int
    ) -> None:
        _, ns, checkpoint_id = self._address(config)
        for interrupt in interrupts:
            self.trail.raised.setdefault(interrupt.id, Raised(interrupt, ns, checkpoint_id or "", task_id, position))
            if not ns:
                self.trail.surfaced[interrupt.id] = None


def _is_result(channels: Set[str]) -> bool:
    return bool(channels - {RESUME}) and channels.isdisjoint((ERROR, INTERRUPT))


def swallowed(park: PausedCall) -> Problem | Halt:
    if park.is_lost:  # A timeout around the call, most likely. The replay gets the true outcome.
        return Halt.AGAIN
    what = park.name if park.wait_id else f"The effect {park.name!r}"
    problem = Problem(
        "pause_swallowed",
        f"{what} had to wait, but code in the node {park.site.node!r} caught the pause and "
        "went on. Let langgraph.errors.GraphInterrupt through any `except Exception`, then retry the run."
        + (f" {NO_RACE}" if park.wait_id else ""),
    )
    return failures.at(problem, park.site.path)
