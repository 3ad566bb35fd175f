"""One ordered queue for all that a leg writes.

Checkpoints, task writes, events and stream parts wait here and commit together: when the heartbeat says, and
always ahead of any transaction that the leg makes. Each commit checks the lease, so a replaced driver writes nothing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from typing import Any, Protocol, TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, LeaseLost, Unavailable
from counterfoil.core.run import Usage
from counterfoil.core.stream import Part
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import runs
from counterfoil.store.state import checkpoints, replies
from counterfoil.store.streams import spans as traces
from counterfoil.store.streams import stream_parts

T = TypeVar("T")

# A hold lasts a few turns of an event loop, unless user code blocks that loop.
_LONGEST_HOLD = 0.25
# Commits in the background take spans no more often than this, so a quick run writes each just once.
_SPAN_SECONDS = 0.5


class Recordable(Protocol):
    id: str

    def record(self) -> list[Any]: ...


@dataclass
class Batch:
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    blobs: list[dict[str, Any]] = field(default_factory=list)
    writes: list[dict[str, Any]] = field(default_factory=list)
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    holds_input: bool = False
    usage: Usage | None = None
    models: dict[str, list[str]] | None = None
    spans: dict[str, Recordable] = field(default_factory=dict)
    """Spans by id. They cause no commit, and wait for the next: at the latest, the lease's renewal."""
    replies: dict[str, bytes | None] = field(default_factory=dict)
    """Models' replies by id, with None for one to delete. They too wait for another commit."""

    def __len__(self) -> int:
        return len(self.checkpoints) + len(self.writes) + len(self.events) + len(self.parts) + bool(self.usage)

    def __add__(self, later: "Batch") -> "Batch":
        return Batch(
            self.checkpoints + later.checkpoints,
            self.blobs + later.blobs,
            self.writes + later.writes,
            self.events + later.events,
            self.parts + later.parts,
            self.holds_input or later.holds_input,
            later.usage or self.usage,
            later.models or self.models,
            self.spans | later.spans,
            self.replies | later.replies,
        )

    def save_state(self, tx: Tx, thread: Thread, run_id: str | None) -> None:
        stamped = [{**row, "run_id": run_id} for row in self.checkpoints]
        checkpoints.save(tx, thread, stamped, self.blobs, self.writes)

    def save(self, tx: Tx, thread: Thread, run_id: str) -> None:
        self.save_state(tx, thread, run_id)
        stream_parts.add(tx, thread, self.parts)
        replies.save(tx, thread.id, self.replies)
        traces.add(tx, thread, run_id, [span.record() for span in self.spans.values()])
        if self.holds_input:
            runs.note_input_stored(tx, run_id)
        if self.usage:
            budgets.record(tx, thread, run_id, self.usage, self.models)
        for message, group in groupby(self.events, lambda e: e[0] == "token" and (e[1]["node"], e[1]["message"])):
            entries = list(group)
            if message:
                text = "".join(data["text"] for _, data in entries)
                stream_parts.add_token(tx, thread, run_id, {**entries[0][1], "text": text})
                continue
            for kind, data in entries:
                tx.emit(thread.id, run_id, kind, **data)
                if kind.startswith("gate.") and kind != "gate.passed":
                    budgets.count_gate_failure(tx, thread.tenant, data["contract"])


class Draft:
    """Reads a thread, and collects writes for the caller to commit or throw away."""

    def __init__(self, db: Database, thread_id: int) -> None:
        self.db, self.thread_id = db, thread_id
        self.pending = Batch()
        self._adding = threading.Lock()

    @contextmanager
    def adding(self) -> Iterator[Batch]:
        """Yield the pending batch. What is added to it in one block commits together."""
        with self._adding:
            yield self.pending

    def flush(self) -> None:
        """Make what was added visible to reads. For a draft, this does nothing."""


class Journal(Draft):
    """The queue of writes to a thread whose lease this process holds."""

    def __init__(
        self, db: Database, thread: Thread, run_id: str, lease: float, on_added: Callable[["Journal"], None]
    ) -> None:
        super().__init__(db, thread.id)
        self.run_id, self.epoch, self.lease = run_id, thread.epoch, lease
        self.pid = os.getpid()
        self.followed = _is_followed(thread, lease)
        self.undone_at = thread.undone_at
        self.renewed_at = time.monotonic()
        self.on_broken: Callable[[BaseException], None] = lambda _: None
        self.on_state: Callable[[], None] = lambda: None
        """Called when a checkpoint or a task's writes have been added, before any commit can take them."""
        self.queue_usage: Callable[[], None] = lambda: None
        """Called before a model's reply commits, and before the heartbeat renews the lease.

        What it adds commits too.
        """
        self.parts_taken_at = -inf
        self._spans_due = time.monotonic() + _SPAN_SECONDS
        self._held_until: float | None = None
        self._released = threading.Condition(self._adding)
        self._on_added = on_added
        self._committing = threading.Lock()
        self._broken: BaseException | None = None

    @contextmanager
    def adding(self) -> Iterator[Batch]:
        with self._adding:
            batch = self.pending
            before = len(batch.checkpoints) + len(batch.writes)
            yield batch
            if len(batch.checkpoints) + len(batch.writes) > before:
                self.on_state()
        self._on_added(self)

    def note(self, span: Recordable) -> None:
        with self._adding:
            self.pending.spans[span.id] = span

    def add_reply(self, id: str, value: bytes) -> None:
        with self._adding:
            self.pending.replies[id] = value

    def drop_reply(self, id: str) -> None:
        """Delete a reply. If no commit has taken it yet, it never reaches the database."""
        with self._adding:
            if self.pending.replies.pop(id, None) is None:
                self.pending.replies[id] = None

    def _count_replies(self) -> set[str]:
        """Return the queued replies, having queued what they cost. A replay is free, so none may commit uncounted."""
        with self._adding:
            counted = {id for id, value in self.pending.replies.items() if value}
        if counted:
            self.queue_usage()
        return counted

    def hold(self) -> None:
        """Make everything that is queued from now until `release` commit together."""
        self._held_until = self._held_until or time.monotonic() + _LONGEST_HOLD

    def release(self) -> None:
        with self.adding():
            self._held_until = None
            self._released.notify_all()

    @property
    def has_parts_ready(self) -> bool:
        return bool(self.pending.parts) and self._held_until is None

    def _still_held(self) -> float:
        return max((self._held_until or 0) - time.monotonic(), 0)

    def flush_unless_held(self) -> None:
        with self._committing:
            if self.pending and self._still_held():
                self._on_added(self)  # Asks to be called again, since a blocked loop lets its hold lapse unreleased.
            elif self.pending:
                self._commit(lambda _: None, waits=False)

    def flush(self) -> None:
        self._require_own_process()
        with self._committing:  # Also waits for a batch that another thread is committing.
            if self.pending:
                self._commit(lambda _: None)

    def transact(self, work: Callable[[Tx], T]) -> T:
        self._require_own_process()
        with self._committing:
            return self._commit(work)

    def _require_own_process(self) -> None:
        """Raise in a forked child, which has a copy of the queue and would commit it a second time."""
        if self.pid != os.getpid():
            raise CounterfoilError(
                "A forked process cannot write to its parent's run. Return its results, and store them in the node.",
                code="outside_run",
            )

    def renew(self) -> None:
        """Renew the lease, unless a commit is under way, which renews it too."""
        if self._committing.acquire(blocking=False):
            try:
                self.queue_usage()
                self._commit(lambda _: None, waits=False)
            finally:
                self._committing.release()

    def _commit(self, work: Callable[[Tx], T], *, waits: bool = True) -> T:
        if self._broken is not None:
            raise self._broken
        counted = self._count_replies()
        with self._adding:
            if waits:
                self._released.wait_for(lambda: self._held_until is None, self._still_held())
            batch = Batch()
            if waits or not self._still_held():
                batch, self.pending = self.pending, batch
            for id in [id for id, value in batch.replies.items() if value and id not in counted]:
                self.pending.replies[id] = batch.replies.pop(id)
            if batch.parts:
                self.parts_taken_at = time.monotonic()
            if waits or time.monotonic() >= self._spans_due:
                self._spans_due = time.monotonic() + _SPAN_SECONDS
            elif batch.spans:
                self.pending.spans, batch.spans = batch.spans, {}

        part_seq = None

        def fenced(tx: Tx) -> T:
            nonlocal part_seq
            began = time.monotonic()
            thread = runs.fence(tx, self.thread_id, self.epoch, self.lease)
            if part_seq not in (None, thread.part_seq):  # The connection was cut during a commit that landed.
                batch.parts = []
            part_seq = thread.part_seq
            self.renewed_at, self.followed = began, _is_followed(thread, self.lease)
            self.undone_at = thread.undone_at
            batch.save(tx, thread, self.run_id)
            return work(tx)

        try:
            result = self.db.write(fenced)
        except (LeaseLost, Unavailable) as error:
            self._broken = error
            self.on_broken(error)
            raise
        except BaseException:
            with self._adding:
                self.pending = batch + self.pending
            raise
        if batch.checkpoints or batch.writes:
            faults.reach("checkpoint.committed")
        return result


def _is_followed(thread: Thread, lease: float) -> bool:
    """Return whether anyone follows a thread. Its lease must be newly renewed, which gives the database's time."""
    return (thread.followed_until or 0) > (thread.lease_until or 0) - lease
