"""The heartbeat: a process's background work, on threads that user code cannot block.

It commits journals, renews leases and vouches for sends in flight. On SQLite it also holds a file lock,
which the OS drops when the process dies, so that a restart need not wait for the lease to lapse.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from pathlib import Path

from filelock import FileLock, Timeout

from counterfoil.core.errors import LeaseLost, Unavailable
from counterfoil.store.db.database import Database
from counterfoil.store.db.sqlite_file import owners_folder
from counterfoil.store.db.transaction import Thread
from counterfoil.store.effects import ledger
from counterfoil.store.runs.journal import Journal, commit_together
from counterfoil.store.runs.runs import Owner, new_id

log = logging.getLogger("counterfoil")

# How long a checkpoint that is being watched waits for company. A kill within it loses steps that started no effect.
# A part of a stream waits only if another was committed within this time.
_LINGER = 0.01
# One that nobody is watching waits until its run has been quiet for twice that, as it is during a call to a model.
# Each other run that has one waiting adds as much again, since a busy process's steps are far apart.
# Steps that keep coming quickly are also quick to repeat, and the first of them waits this long.
_LONGEST_LINGER = 0.25
# A lease is renewed at least this often, which is also how soon a cancel from elsewhere is noticed.
_LONGEST_BEAT = 1.0
# Journals that are due at once share a transaction. More than this would keep other writers waiting.
_TOGETHER = 32


class Heartbeat:
    def __init__(self, db: Database, lease: float) -> None:
        self.db = db
        self.owner = Owner(new_id(), lease, self._has_died)
        self._folder = db.path and owners_folder(db.path)
        self._lock = self._hold_lock()
        self._guard = threading.Condition()
        self._journals: set[Journal] = set()
        self._due: dict[Journal, float] = {}
        self._deadlines: dict[Journal, float] = {}
        self._wakes_at = inf
        self._sends: list[str] = []
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._commit_batches, name="counterfoil-journal", daemon=True),
            threading.Thread(target=self._beat, name="counterfoil-heartbeat", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        with self._guard:
            self._guard.notify()
        for thread in self._threads:
            thread.join()
        if self._lock is not None:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)

    @contextmanager
    def journal(self, thread: Thread, run_id: str) -> Iterator[Journal]:
        """Keep a lease that was just claimed, for as long as the block lasts."""
        journal = Journal(self.db, thread, run_id, self.owner.lease, self._note_added)
        with self._guard:
            self._journals.add(journal)
        try:
            yield journal
        finally:
            with self._guard:
                self._journals.discard(journal)
                self._due.pop(journal, None)
                self._deadlines.pop(journal, None)

    @property
    def is_sending(self) -> bool:
        return bool(self._sends)

    @contextmanager
    def sending(self, effect_id: str) -> Iterator[None]:
        with self._guard:
            self._sends.append(effect_id)
        try:
            yield
        finally:
            with self._guard:
                self._sends.remove(effect_id)

    def _note_added(self, journal: Journal, wait: float | None) -> None:
        """Set when a journal is to commit. With `wait`, all that is new is a token, which can wait that long."""
        now = time.monotonic()
        if wait is not None:
            deadline = (now // wait + 1) * wait  # The same moment for all journals, so that they commit together.
        elif journal.has_parts_ready:
            deadline = max(now, journal.parts_taken_at + _LINGER)
        else:
            deadline = now + (_LINGER if journal.followed else _LONGEST_LINGER)
        with self._guard:
            if journal in self._journals:
                self._deadlines[journal] = deadline = min(deadline, self._deadlines.get(journal, inf))
                quiet = now + _LINGER * (2 + len(self._due) - (journal in self._due))
                self._due[journal] = due = min(deadline, quiet if wait is None else self._due.get(journal, inf))
                if due < self._wakes_at:
                    self._guard.notify()

    def _next_due(self) -> list[Journal]:
        """Wait until any journals are due to be committed, and return them. Return none once this is closed."""
        with self._guard:
            while not self._closed.is_set():
                now, self._wakes_at = time.monotonic(), min(self._due.values(), default=inf)
                if self._wakes_at <= now:
                    due = [journal for journal, at in self._due.items() if at <= now]
                    for journal in due:
                        del self._due[journal], self._deadlines[journal]
                    return due
                self._guard.wait(self._wakes_at - now if self._due else None)
        return []

    def _commit_batches(self) -> None:
        while due := self._next_due():
            self._commit_all([journal for journal in due if journal.pending], Journal.flush_unless_held)

    def _commit_all(self, journals: list[Journal], commit_alone: Callable[[Journal], None]) -> None:
        groups = [journals[start : start + _TOGETHER] for start in range(0, len(journals), _TOGETHER)]
        left = [it for group in groups for it in (commit_together(self.db, group) if len(group) > 1 else group)]
        for journal in left:
            if journal in self._journals:
                _attempt(partial(commit_alone, journal))

    def _beat(self) -> None:
        interval = min(self.owner.lease / 4, _LONGEST_BEAT)
        while not self._closed.wait(interval):
            _attempt(self._replace_lost_lock)
            with self._guard:
                journals, sends = list(self._journals), set(self._sends)
            stale = [journal for journal in journals if time.monotonic() - journal.renewed_at > interval / 2]
            for journal in stale:
                _attempt(journal.queue_usage)
            self._commit_all(stale, Journal.renew)
            if sends:
                _attempt(
                    partial(self.db.write, partial(ledger.renew_attempt_leases, effect_ids=sends, owner=self.owner))
                )

    def _hold_lock(self) -> FileLock | None:
        if self._folder is None or self.db.path is None:
            return None
        try:
            mode = self.db.path.stat().st_mode & 0o666  # Whoever may use the database may use these, and nobody else.
            with suppress(FileExistsError):
                self._folder.mkdir(0o700)
                self._folder.chmod(mode | (mode & 0o444) >> 2)
            for stale in self._folder.glob("*.lock"):
                self._has_died(stale.stem)
            lock = FileLock(self._folder / f"{self.owner.id}.lock", mode=mode, thread_local=False)
            lock.acquire()
        except OSError as error:
            raise Unavailable(f"Cannot write to {self._folder}: {error.strerror}. Check the folder.") from error
        return lock

    def _replace_lost_lock(self) -> None:
        """Take the lock again if its file was deleted, or other processes would take this one for dead."""
        if self._lock is not None and not Path(self._lock.lock_file).exists():
            self._lock.release()
            self._lock = self._hold_lock()

    def _has_died(self, owner_id: str) -> bool:
        if self._folder is None or owner_id == self.owner.id:
            return False
        path = self._folder / f"{owner_id}.lock"
        try:
            with FileLock(path, blocking=False), suppress(OSError):
                path.unlink()
        except (Timeout, OSError):  # Where the lock cannot be tried, the lease decides.
            return False
        return True


def _attempt(work: Callable[[], object]) -> None:
    try:
        work()
    except (LeaseLost, Unavailable):
        pass  # The journal has told its leg.
    except Exception:
        log.exception("A background write failed")
