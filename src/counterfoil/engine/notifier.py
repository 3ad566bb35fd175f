"""Waking the tasks that wait for a commit. A notification can be lost, so they also poll."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from counterfoil.core.limits import KB
from counterfoil.core.stream import Part
from counterfoil.store.db.database import Database
from counterfoil.store.db.notify import WORK, Notifications
from counterfoil.store.db.transaction import Tx

POLL_SECONDS = 0.5
# A listener hears of these many notifications from before it began, so it need not read first.
_REMEMBERED = 256

# A driver looks for more work by itself when its run stops.
_BRING_WORK = ("run.accepted", "run.queued", "run.retried", "run.cancelled", "run.failed", "request.")


# What a slow reader's tail holds at most. It finds the rest in the database.
_TAIL_PARTS, _TAIL_PART_BYTES = 64, 16 * KB


class Tail:
    """The parts of an SDK run that this process has just committed. Reading them back would slow the run."""

    def __init__(self) -> None:
        self._parts: deque[Part | None] = deque(maxlen=_TAIL_PARTS)

    def add(self, part: Part) -> None:
        self._parts.append(part if len(part.data) <= _TAIL_PART_BYTES else None)

    def take(self, after: int) -> list[Part]:
        """Remove and return the parts past the cursor `after`, or return nothing if that would leave a gap."""
        held = [self._parts.popleft() for _ in range(len(self._parts))]
        page = [part for part in held if part is not None and part.seq > after]
        return page if all(held) and all(part.seq == seq for seq, part in enumerate(page, after + 1)) else []


class Notifier:
    def __init__(self, db: Database) -> None:
        self._guard = threading.Lock()
        self._listeners: dict[Hashable, set[Callable[[], object]]] = {}
        self._tails: WeakValueDictionary[str, Tail] = WeakValueDictionary()
        self._latest: deque[Hashable] = deque(maxlen=_REMEMBERED)
        self._others = None if db.path else Notifications(db, self.notify_here)
        db.on_commit.append(self.on_commit)

    def close(self) -> None:
        if self._others is not None:
            self._others.close()

    def tail_of(self, sdk_run_id: str) -> Tail:
        """Return a tail for one reader, which is filled for as long as the reader keeps a reference to it."""
        self._tails[sdk_run_id] = tail = Tail()
        return tail

    def on_commit(self, tx: Tx) -> None:
        for part in tx.parts:
            if (tail := self._tails.get(part.leg_id)) is not None:
                tail.add(part)
        started = {event["run_id"] for event in tx.events if event["kind"] == "run.started"}
        brings_work = any(it["kind"].startswith(_BRING_WORK) and it["run_id"] not in started for it in tx.events)
        self.announce(*tx.locked_threads, *tx.notifications, *([WORK] if brings_work else []))

    def announce(self, *subjects: int | str) -> None:
        """Wake the listeners to these subjects, here and in the other processes on a PostgreSQL database."""
        self.notify_here(*subjects)
        if self._others is not None:
            self._others.tell(subjects)

    def notify_here(self, *subjects: Hashable) -> None:
        with self._guard:
            self._latest += subjects
            for subject in subjects:
                for wake in self._listeners.get(subject, ()):
                    wake()

    @contextmanager
    def listening(self, subject: Hashable) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yield a function that waits for the subject, and returns at once if it has been notified since."""
        loop, notified = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            loop.call_soon_threadsafe(notified.set)

        async def pause() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await notified.wait()
            notified.clear()

        with self._guard:
            self._listeners.setdefault(subject, set()).add(wake)
            if subject in self._latest:
                notified.set()
        try:
            yield pause
        finally:
            with self._guard:
                self._listeners[subject].discard(wake)
                if not self._listeners[subject]:
                    del self._listeners[subject]
