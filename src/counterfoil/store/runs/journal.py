"""One ordered queue for all that a leg writes.

Checkpoints, task writes, events and stream parts wait here and commit together: when the heartbeat says, and
always ahead of any transaction that the leg makes. Each commit checks the lease, so a replaced driver writes nothing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from typing import Any, Protocol, TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, LeaseLost, Unavailable
from counterfoil.core.run import Usage
from counterfoil.core.stream import TOKENS, Part
from counterfoil.core.tokens import Audience, Token, number_of, packed
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import runs
from counterfoil.store.state import checkpoints, replies
from counterfoil.store.streams import spans as traces
from counterfoil.store.streams import stream_parts

T = TypeVar("T")
Expect = Callable[[Tx], None]
"""Says what a transaction will read. It is called ahead of the fence, so it may use nothing but `Tx.expect`."""

# A hold lasts a few turns of an event loop, unless user code blocks that loop.
_LONGEST_HOLD = 0.25
# Commits in the background take spans no more often than this, so a quick run writes each just once.
_SPAN_SECONDS = 0.5
# How long a token waits to be stored, and how long if a reader in another process may be waiting for it.
_TOKEN_SECONDS, _AWAITED_TOKEN_SECONDS = 0.25, 0.05


class Recordable(Protocol):
    id: str

    def record(self) -> list[Any]: ...


@dataclass
class Batch:
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    blobs: list[dict[str, Any]] = field(default_factory=list)
    writes: list[dict[str, Any]] = field(default_factory=list)
    events: list[tuple[str, dict[str, Any]] | Token] = field(default_factory=list)
    parts: list[Part | Token] = field(default_factory=list)
    sdk_run_id: str = ""
    """The SDK run of the tokens among `parts`."""
    holds_input: bool = False
    usage: Usage | None = None
    models: dict[str, list[str]] | None = None
    spans: dict[str, Recordable] = field(default_factory=dict)
    """Spans by id. They cause no commit, and wait for the next: at the latest, the lease's renewal."""
    replies: dict[str, bytes | None] = field(default_factory=dict)
    """Models' replies by id, with None for one to delete. They too wait for another commit."""
    drafts: dict[str, bytes | None] = field(default_factory=dict)
    """The same for the notes of messages that have been shown, which are stored with the replies."""

    def __len__(self) -> int:
        state = len(self.checkpoints) + len(self.writes)
        return state + len(self.events) + len(self.parts) + len(self.drafts) + bool(self.usage)

    def __add__(self, later: "Batch") -> "Batch":
        return Batch(
            self.checkpoints + later.checkpoints,
            self.blobs + later.blobs,
            self.writes + later.writes,
            self.events + later.events,
            self.parts + later.parts,
            self.sdk_run_id or later.sdk_run_id,
            self.holds_input or later.holds_input,
            later.usage or self.usage,
            later.models or self.models,
            self.spans | later.spans,
            self.replies | later.replies,
            self.drafts | later.drafts,
        )

    def save_state(self, tx: Tx, thread: Thread, run_id: str | None) -> None:
        stamped = [{**row, "run_id": run_id} for row in self.checkpoints]
        checkpoints.save(tx, thread, stamped, self.blobs, self.writes)

    def save(self, tx: Tx, thread: Thread, run_id: str) -> None:
        self.save_state(tx, thread, run_id)
        parts = _in_rows(self.parts)
        stream_parts.add(
            tx, thread, [Part(self.sdk_run_id, TOKENS, it) if isinstance(it, bytes) else it for it in parts]
        )
        replies.save(tx, thread.id, self.replies | self.drafts)
        traces.add(tx, thread, run_id, [span.record() for span in self.spans.values()])
        if self.holds_input:
            runs.note_input_stored(tx, run_id)
        if self.usage:
            budgets.record(tx, thread, run_id, self.usage, self.models)
        for entry in _in_rows(self.events):
            if isinstance(entry, bytes):
                stream_parts.add_for_followers(tx, thread, run_id, entry)
                continue
            kind, data = entry
            tx.emit(thread.id, run_id, kind, **data)
            if kind.startswith("gate.") and kind != "gate.passed":
                budgets.count_gate_failure(tx, thread.tenant, data["contract"])


def _in_rows(queued: Sequence[T | Token]) -> Iterator[T | bytes]:
    """Pack each stretch of tokens as one row, and pass on what lies between them."""
    for are_tokens, stretch in groupby(queued, lambda it: isinstance(it, Token)):
        items: list[Any] = list(stretch)
        yield from [packed(items)] if are_tokens else items


@dataclass
class _TokenLine:
    """The tokens that a leg has queued for one audience."""

    audience: Audience
    count: int = 0
    is_flowing: bool = False
    """Whether nothing else has been queued for that audience since the last."""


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
        self,
        db: Database,
        thread: Thread,
        run_id: str,
        lease: float,
        on_added: Callable[["Journal", float | None], None],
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
        self.hand_over: Callable[[Audience, Token], bool] = lambda *_: False
        """Gives a token to its readers in this process, and returns whether those seem to be all that it has."""
        self.attempt = thread.event_seq
        self._readers, self._followers = (_TokenLine(Audience(thread.id, it)) for it in (False, True))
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
            state, events, parts = len(batch.checkpoints) + len(batch.writes), len(batch.events), len(batch.parts)
            yield batch
            self._followers.is_flowing &= len(batch.events) == events
            self._readers.is_flowing &= len(batch.parts) == parts
            if len(batch.checkpoints) + len(batch.writes) > state:
                self.on_state()
        self._on_added(self, None)

    def add_token(self, sdk_run_id: str | None, kind: str, data: bytes, *, is_first: bool) -> None:
        """Queue a token of an SDK run or, with None, one for followers. Show it at once if `core.tokens` allows."""
        line, wait = self._followers if sdk_run_id is None else self._readers, None
        with self._adding:
            line.count += 1
            token = Token(number_of(self.attempt, line.count), kind, data)
            (self.pending.events if sdk_run_id is None else self.pending.parts).append(token)
            self.pending.sdk_run_id = sdk_run_id or self.pending.sdk_run_id
            if line.is_flowing and not is_first:
                has_reached_all = self.hand_over(line.audience, token)
                wait = _TOKEN_SECONDS if has_reached_all else _AWAITED_TOKEN_SECONDS
            line.is_flowing = True
        self._on_added(self, wait)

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
                self._on_added(self, None)  # Asks to be called again, since a blocked loop never releases its hold.
            elif self.pending:
                self._commit(lambda _: None, waits=False)

    def flush(self) -> None:
        self._require_own_process()
        with self._committing:  # Also waits for a batch that another thread is committing.
            if self.pending:
                self._commit(lambda _: None)

    def transact(self, work: Callable[[Tx], T], expect: Expect | None = None) -> T:
        self._require_own_process()
        with self._committing:
            return self._commit(work, expect)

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

    def _commit(self, work: Callable[[Tx], T], expect: Expect | None = None, *, waits: bool = True) -> T:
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
            if expect is not None:
                expect(tx)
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
