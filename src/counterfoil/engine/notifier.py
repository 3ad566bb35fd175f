"""Waking the tasks that wait for a commit, and handing tokens to those who read them in this process.

A notification can be lost. So a background task also polls for itself, and the watcher polls for all open streams.
"""

import asyncio
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Flag, auto
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from counterfoil.core import beat
from counterfoil.core.limits import KB
from counterfoil.core.stream import IN_OUTCOME, Part
from counterfoil.core.tokens import Audience, Token
from counterfoil.engine.watcher import Watcher
from counterfoil.store.db.database import Database
from counterfoil.store.db.notify import WORK, Notifications
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams.topics import Topic

POLL_SECONDS = 0.5
# A listener hears of these many notifications from before it began, so it need not read first.
_REMEMBERED = 256

# A driver looks for more work by itself when its run stops.
_BRING_WORK = ("run.accepted", "run.queued", "run.retried", "run.cancelled", "run.failed", "request.")

# What is held for a slow reader, at most. It finds the rest in the database.
_TAIL_PARTS, _TAIL_PART_BYTES, _TOKENS = 64, 16 * KB, 256

# A reader who hears of a commit elsewhere asks, at most this often, that its driver store tokens without delay.
_HASTE, _ASKING_SECONDS, _HASTE_SECONDS = "haste:", 1.0, 3.0


class Tail:
    """The parts of an SDK run that this process has just committed. Reading them back would slow the run."""

    def __init__(self, siblings: "WeakSet[Tail]") -> None:
        self._parts: deque[Part | None] = deque(maxlen=_TAIL_PARTS)
        self._siblings = siblings  # The set lasts as long as any of its tails.
        siblings.add(self)

    def add(self, part: Part) -> None:
        self._parts.append(part if len(part.data) <= _TAIL_PART_BYTES and part.data != IN_OUTCOME else None)

    def take(self, after: int) -> list[Part] | None:
        """Remove and return the parts past the cursor `after`, or return None if that would leave a gap."""
        held = [self._parts.popleft() for _ in range(len(self._parts))]
        page = [part for part in held if part is not None and part.seq > after]
        return page if all(held) and all(part.seq == seq for seq, part in enumerate(page, after + 1)) else None


class News(Flag):
    """Where something was committed. It is false if nothing was."""

    HERE = auto()
    ELSEWHERE = auto()


_NO_NEWS = News(0)


class Listener:
    """One task's place to wait. Any thread may wake it."""

    def __init__(self, audience: Audience | None) -> None:
        self.audience, self.asks_after = audience, 0.0
        self.tokens: deque[Token] = deque()
        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()
        self._guard, self._news, self._is_woken = threading.Lock(), _NO_NEWS, False

    def wake(self, news: News = News.ELSEWHERE) -> None:
        with self._guard:
            was_woken, self._is_woken = self._is_woken, True
            self._news |= news
        if not was_woken:
            with suppress(RuntimeError):  # Its loop was closed under it.
                self._loop.call_soon_threadsafe(self._event.set)

    def hand(self, token: Token) -> None:
        if len(self.tokens) < _TOKENS and len(token.data) <= _TAIL_PART_BYTES:
            self.tokens.append(token)
            self.wake(_NO_NEWS)

    async def wait(self, seconds: float | None = None) -> News:
        """Wait for a commit or a token, for at most `seconds`. One that came since the last call counts."""
        timer = None if seconds is None else self._loop.call_later(seconds, self._event.set)
        try:
            await self._event.wait()
        finally:
            if timer is not None:
                timer.cancel()
        self._event.clear()
        with self._guard:
            news, self._news, self._is_woken = self._news, _NO_NEWS, False
        return news


class Others(Protocol):
    """A way to notify other processes: PostgreSQL's, or that of the workers on one port."""

    def tell(self, subjects: Iterable[int | str]) -> None: ...
    def close(self) -> None: ...


class Notifier:
    def __init__(self, db: Database, *, tells_others: bool) -> None:
        self._guard = threading.Lock()
        self._listeners: dict[Hashable, frozenset[Listener]] = {}
        self._tails: WeakValueDictionary[str, WeakSet[Tail]] = WeakValueDictionary()
        self._latest: deque[Hashable] = deque(maxlen=_REMEMBERED)
        self._hurried: OrderedDict[int, float] = OrderedDict()
        """The threads that another process is reading, and until when that holds. The earliest comes first."""
        self._watcher = Watcher(db, self._followed)
        self.others: Others | None = Notifications(db, self.notify_here) if tells_others and not db.path else None
        db.on_commit.append(self.on_commit)

    def close(self) -> None:
        self._watcher.close()
        if self.others is not None:
            self.others.close()
        self._wake(tuple(self._listeners), News.ELSEWHERE)

    def tail_of(self, sdk_run_id: str) -> Tail:
        """Return a tail for one reader, which is filled for as long as the reader keeps a reference to it."""
        with self._guard:
            return Tail(self._tails.setdefault(sdk_run_id, WeakSet()))

    def on_commit(self, tx: Tx) -> None:
        with self._guard:
            for part in tx.parts:
                for tail in self._tails.get(part.leg_id, ()):
                    tail.add(part)
        started = {event["run_id"] for event in tx.events if event["kind"] == "run.started"}
        brings_work = any(it["kind"].startswith(_BRING_WORK) and it["run_id"] not in started for it in tx.events)
        self.announce(*tx.changed_threads, *tx.notifications, *([WORK] if brings_work else []))

    def announce(self, *subjects: int | str) -> None:
        """Wake the listeners to these subjects, here and in the other processes that can be reached."""
        self._wake(subjects, News.HERE)
        if self.others is not None:
            self.others.tell(subjects)

    def notify_here(self, *subjects: Hashable) -> None:
        now = time.monotonic()
        for listener in self._wake(subjects, News.ELSEWHERE):
            if listener.audience and now >= listener.asks_after and self.others is not None:
                listener.asks_after = now + _ASKING_SECONDS
                self.others.tell([f"{_HASTE}{listener.audience.thread_id}"])
        with self._guard:
            for asked in (it for it in subjects if isinstance(it, str) and it.startswith(_HASTE)):
                self._hurried[thread_id := int(asked.removeprefix(_HASTE))] = now + _HASTE_SECONDS
                self._hurried.move_to_end(thread_id)
            while next(iter(self._hurried.values()), now) < now:
                self._hurried.popitem(last=False)

    def _wake(self, subjects: tuple[Hashable, ...], news: News) -> frozenset[Listener]:
        with self._guard:
            self._latest += subjects
            heard = {subject: self._listeners[subject] for subject in subjects if subject in self._listeners}
        if heard:
            self._watcher.note_announced(heard)
        for listener in (woken := frozenset[Listener]().union(*heard.values())):
            listener.wake(news)
        return woken

    def hand_over(self, audience: Audience, token: Token) -> bool:
        """Give a token to its readers in this process, and return whether those seem to be all that it has."""
        listeners = self._listeners.get(audience, ())
        for listener in listeners:
            listener.hand(token)
        return bool(listeners) and self._hurried.get(audience.thread_id, 0) < time.monotonic()

    def _followed(self) -> list[int]:
        return [it.thread_id for it in list(self._listeners) if isinstance(it, Audience) and it.are_followers]

    @contextmanager
    def listening(self, subject: Hashable) -> Iterator[Callable[[], Awaitable[object]]]:
        """Yield a function that waits for the subject or a poll, and returns at once if it has been notified since."""
        with self._listener([subject]) as listener:
            yield lambda: listener.wait(beat.about(POLL_SECONDS))

    @contextmanager
    def watching(self, *topics: Topic, tokens_for: Audience | None = None) -> Iterator[Listener]:
        """Yield a listener that is woken when a topic may have changed, and so has no need to poll."""
        with self._listener([topic.subject for topic in topics], tokens_for) as listener:
            for topic in topics:
                self._watcher.add(topic, listener.wake)
            try:
                yield listener
            finally:
                for topic in topics:
                    self._watcher.remove(topic, listener.wake)

    @contextmanager
    def _listener(self, subjects: list[Hashable], audience: Audience | None = None) -> Iterator[Listener]:
        listener, subjects = Listener(audience), [*subjects, audience] if audience else subjects
        with self._guard:
            for subject in subjects:
                self._listeners[subject] = self._listeners.get(subject, frozenset()) | {listener}
                if subject in self._latest:
                    listener.wake(News.HERE)
        try:
            yield listener
        finally:
            with self._guard:
                for subject in subjects:
                    self._listeners[subject] -= {listener}
                    if not self._listeners[subject]:
                        del self._listeners[subject]
