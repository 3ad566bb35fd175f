"""What a process does in the background, on threads that user code cannot block.

It commits journals, renews leases and vouches for sends in flight. On SQLite it also holds a file lock,
which the OS drops when the process dies, so that a restart need not wait for the lease to lapse.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from counterfoil.core.errors import LeaseLost, Unavailable
from counterfoil.store import ledger
from counterfoil.store.database import Database
from counterfoil.store.journal import Journal
from counterfoil.store.runs import Owner, new_id
from counterfoil.store.transaction import Thread

log = logging.getLogger("counterfoil")

# How long a checkpoint may wait for company. A kill within it loses steps that started no effect.
# One that nobody is watching waits this long again, which halves the commits of a quick run.
_LINGER = 0.01
# A lease is renewed at least this often, which is also how soon a cancel from elsewhere is noticed.
_LONGEST_BEAT = 1.0


class Keeper:
    def __init__(self, db: Database, lease: float) -> None:
        self.db = db
        self.owner = Owner(new_id(), lease, self._has_died)
        self._folder = db.path and Path(f"{db.path}-owners")
        self._lock = self._hold_lock()
        self._guard = threading.Lock()
        self._journals: set[Journal] = set()
        self._dirty: set[Journal] = set()
        self._sends: list[str] = []
        self._work, self._closed = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._commit_batches, name="counterfoil-journal", daemon=True),
            threading.Thread(target=self._beat, name="counterfoil-heartbeat", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        self._work.set()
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

    def _note_added(self, journal: Journal) -> None:
        if journal not in self._dirty:
            with self._guard:
                self._dirty.add(journal)
            self._work.set()

    def _commit_batches(self) -> None:
        while self._work.wait() and not self._closed.wait(_LINGER):
            with self._guard:
                is_watched = any(journal.followed or journal.pending.parts for journal in self._dirty)
            if not is_watched:
                self._closed.wait(_LINGER)
            with self._guard:
                self._work.clear()
                due, self._dirty = self._dirty & self._journals, set()
            for journal in due:
                _attempt(journal.flush_unless_held)
            if self._closed.is_set():
                return

    def _beat(self) -> None:
        interval = min(self.owner.lease / 4, _LONGEST_BEAT)
        while not self._closed.wait(interval):
            with self._guard:
                journals, sends = list(self._journals), set(self._sends)
            for journal in journals:
                if time.monotonic() - journal.renewed_at > interval / 2:
                    _attempt(journal.renew)
            if sends:
                _attempt(partial(self.db.write, partial(ledger.vouch, effect_ids=sends, owner=self.owner)))

    def _hold_lock(self) -> FileLock | None:
        if self._folder is None:
            return None
        try:
            self._folder.mkdir(exist_ok=True)
            for stale in self._folder.glob("*.lock"):
                self._has_died(stale.stem)
            lock = FileLock(self._folder / f"{self.owner.id}.lock", thread_local=False)
            lock.acquire()
        except OSError as error:
            raise Unavailable(f"Cannot write to {self._folder}: {error.strerror}. Check the folder.") from error
        return lock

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
