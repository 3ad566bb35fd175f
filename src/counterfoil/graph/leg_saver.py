"""The checkpointer of one leg, which also notes what the driver and the gate need to know."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.errors import is_invalid_resume
from langgraph.types import Interrupt

from counterfoil.core.errors import Problem
from counterfoil.gate.leg import Leg, Park
from counterfoil.graph.saver import Saver


@dataclass(frozen=True)
class Raised:
    """An interrupt, with the innermost task that raised it and how many answers that task had used."""

    interrupt: Interrupt[Any]
    ns: str
    checkpoint_id: str
    task_id: str
    position: int


@dataclass
class Trail:
    namespaces: set[str] = field(default_factory=set)
    """Those of the graphs that checkpoint here."""
    checkpoints: set[str] = field(default_factory=set)
    arrival: threading.Condition = field(default_factory=threading.Condition)
    raised: dict[str, Raised] = field(default_factory=dict)
    surfaced: dict[str, None] = field(default_factory=dict)
    """The interrupts that reached the root, in order."""
    failed_on_answer: dict[str, BaseException] = field(default_factory=dict)
    """By task id, the error of each task that failed after it was given an answer."""
    awaits_input: bool = False


class LegSaver(Saver):
    def __init__(self, leg: Leg, *, is_new_thread: bool, wait_for_commit: bool) -> None:
        super().__init__(lambda _: leg.journal, version=leg.run.version, wait_for_commit=wait_for_commit)
        self._leg, self._is_new_thread = leg, is_new_thread
        self.trail = Trail(awaits_input=leg.run.input is not None)

    def _is_known_empty(self, config: RunnableConfig) -> bool:
        journal, ns, _ = self._address(config)
        self.trail.namespaces.add(ns)
        return self._is_new_thread and (journal.thread_id, ns) not in self._latest

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = None if self._is_known_empty(config) else super().get_tuple(config)
        if found is not None:
            self.trail.checkpoints.add(found.checkpoint["id"])
        return found

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return None if self._is_known_empty(config) else await super().aget_tuple(config)

    def queue(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._leg.closure is not None:  # Whatever runs on after that may have swallowed the reason.
            return config
        stored = super().queue(config, checkpoint, metadata, new_versions)
        with self.trail.arrival:
            self.trail.checkpoints.add(checkpoint["id"])
            self.trail.arrival.notify_all()
        return stored

    def _holds_input(self, ns: str, is_input: bool) -> bool:
        if holds := self.trail.awaits_input and is_input and not ns:
            self.trail.awaits_input = False
        return holds

    def queue_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if self._leg.closure is not None:
            return
        written = dict(writes)
        if ERROR in written:
            if RESUME in written or is_invalid_resume(written[ERROR]):
                self.trail.failed_on_answer[task_id] = written[ERROR]
            # Stored with the error, an answer that caused it would come back on every attempt.
            writes = [write for write in writes if write[0] != RESUME]
        elif INTERRUPT in written:
            self._note_interrupts(config, written[INTERRUPT], task_id, len(written.get(RESUME, ())))
        elif park := next((p for p in list(self._leg.parks.values()) if task_id in p.site.path), None):
            self._leg.close(swallowed(park))
            return
        super().queue_writes(config, writes, task_id, task_path)

    def _note_interrupts(
        self, config: RunnableConfig, interrupts: Sequence[Interrupt[Any]], task_id: str, position: int
    ) -> None:
        _, ns, checkpoint_id = self._address(config)
        for interrupt in interrupts:
            self.trail.raised.setdefault(interrupt.id, Raised(interrupt, ns, checkpoint_id or "", task_id, position))
            if not ns:
                self.trail.surfaced[interrupt.id] = None


def swallowed(park: Park) -> Problem:
    return Problem(
        "pause_swallowed",
        f"The effect {park.name!r} had to wait, but code in the node {park.site.node!r} caught the pause and "
        "went on. Let langgraph.errors.GraphInterrupt through any `except Exception`, then retry the run.",
    )
