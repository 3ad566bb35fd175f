"""One ordered queue for all that a leg writes.

Checkpoints, task writes, events and stream parts wait here and commit together: when the heartbeat says, and
always ahead of any transaction that the leg makes. Each commit checks the lease, so a replaced driver writes nothing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, LeaseLost, Unavailable
from counterfoil.core.tokens import Audience, Token, number_of
from counterfoil.store.db.database import Database, StatementRefused
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import runs
from counterfoil.store.runs.batch import Batch, Recordable

T = TypeVar("T")
Expect = Callable[[Tx], None]
"""Says what a transaction will read. It is called ahead of the fence, so it may use nothing but `Tx.expect`."""

# A hold lasts a few turns of an event loop, unless user code blocks that loop.
_LONGEST_HOLD = 0.25
# Commits in the background take spans no more often than this, so a quick run writes each just once.
_SPAN_SECONDS = 0.5
# How long a token waits to be stored, and how long if a reader in another process may be waiting for it.
_TOKEN_SECONDS, _AWAITED_TOKEN_SECONDS = 0.25, 0.05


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
            batch.has_unseen_parts |= len(batch.parts) > parts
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
            elif sdk_run_id is not None:
                self.pending.has_unseen_parts = True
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
        return self.pending.has_unseen_parts and self._held_until is None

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
                self._commit(lambda _: None, waits=False)
            finally:
                self._committing.release()

    def _commit(self, work: Callable[[Tx], T], expect: Expect | None = None, *, waits: bool = True) -> T:
        if self._broken is not None:
            raise self._broken
        batch = self._take(waits=waits)

        def fenced(tx: Tx) -> T:
            if expect is not None:
                expect(tx)
            self._save(tx, batch)
            return work(tx)

        try:
            result = self.db.write(fenced)
        except BaseException as error:
            self._note_failed(batch, error)
            raise
        _note_committed(batch)
        return result

    def _take(self, *, waits: bool) -> Batch:
        """Take out of the queue what the next commit is to have."""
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
        return batch

    def _save(self, tx: Tx, batch: Batch) -> None:
        began = time.monotonic()
        thread = runs.fence(tx, self.thread_id, self.epoch, self.lease)
        self.renewed_at, self.followed = began, _is_followed(thread, self.lease)
        self.undone_at = thread.undone_at
        batch.save(tx, thread, self.run_id)

    def _note_failed(self, batch: Batch, error: BaseException | None) -> None:
        """Break the journal if it can never commit again. Otherwise put the batch back."""
        if isinstance(error, LeaseLost | Unavailable):
            self._broken = error
            self.on_broken(error)
        else:
            with self._adding:
                self.pending = batch + self.pending


def commit_together(db: Database, journals: Sequence[Journal]) -> list[Journal]:
    """Commit journals in one transaction, which renews their leases. Return those that must commit by themselves.

    None may hold up or fail the others. So one is left out if it is held, is committing, has its thread locked or has
    lost its lease, and all are left if the transaction fails for any reason but an outage.
    """
    batches: dict[Journal, Batch] = {}
    saved: set[Journal] = set()
    with ExitStack() as committing:
        failure = None
        try:
            for journal in journals:
                if journal._committing.acquire(blocking=False):
                    committing.callback(journal._committing.release)
                    if journal._broken is None and not journal._still_held():
                        batches[journal] = journal._take(waits=False)
            saved = db.write(partial(_save_those_free, batches=batches)) if batches else saved
        except Exception as error:
            failure = None if isinstance(error, StatementRefused) else error
        for journal, batch in batches.items():
            if journal in saved:
                _note_committed(batch)
            else:
                journal._note_failed(batch, failure)
    return [journal for journal in journals if journal not in saved]


def _save_those_free(tx: Tx, batches: Mapping[Journal, Batch]) -> set[Journal]:
    # An earlier try may have landed, or still be committing. Settle that first, since any batch may yet be put back.
    for journal in sorted((it for it in batches if batches[it].tried_at is not None), key=lambda it: it.thread_id):
        batches[journal].drop_what_landed(tx.lock(journal.thread_id))
    threads = tx.lock_those_free([it.thread_id for it in batches])
    ours = [it for it in batches if it.thread_id in threads and threads[it.thread_id].epoch == it.epoch]
    for journal in sorted(ours, key=lambda it: threads[it.thread_id].tenant):  # Costs lock their tenant's account.
        journal._save(tx, batches[journal])
    return set(ours)


def _note_committed(batch: Batch) -> None:
    if batch.checkpoints or batch.writes:
        faults.reach("checkpoint.committed")


def _is_followed(thread: Thread, lease: float) -> bool:
    """Return whether anyone follows a thread. Its lease must be newly renewed, which gives the database's time."""
    return (thread.followed_until or 0) > (thread.lease_until or 0) - lease
