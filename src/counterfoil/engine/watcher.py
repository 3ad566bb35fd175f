"""One thread that polls the database for all the open streams of a process.

A notification can be lost, and there are none behind PgBouncer, from a program that uses the library, or between
unrelated processes on SQLite. Nothing announces that a key has expired. So each stream names its topics, and the
watcher reads a few counters for all of them at once, and wakes the streams whose counters have moved.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

from counterfoil.core.errors import Unavailable
from counterfoil.store.db.database import Database
from counterfoil.store.streams import topics
from counterfoil.store.streams.topics import Topic

log = logging.getLogger("counterfoil")

_POLL_SECONDS = 0.5
# A topic that is new, or has changed unannounced, is polled this often for this long. Tokens are probably coming.
_QUICK_SECONDS, _LIVELY_SECONDS = 0.04, 2.0
_RENEWAL_SECONDS = 2.0
_UNKNOWN = object()


@dataclass
class _Watched:
    lively_until: float
    value: object = _UNKNOWN
    was_announced: bool = False
    wakers: set[Callable[[], None]] = field(default_factory=set)


class Watcher:
    def __init__(self, db: Database, followed: Callable[[], list[int]]) -> None:
        """`followed` gives the threads whose drivers are to go on writing tokens for followers here."""
        self._db, self._followed = db, followed
        self._guard = threading.Condition()
        self._subjects: dict[Hashable, dict[Topic, _Watched]] = {}
        self._thread: threading.Thread | None = None
        self._is_closed = self._is_resting = False
        self._lively_until = -inf
        """No topic is lively after this, so a quiet process need not look through them."""

    def close(self) -> None:
        with self._guard:
            self._is_closed = True
            self._guard.notify()
        if self._thread is not None:
            self._thread.join(_POLL_SECONDS)  # Or it could open the database again.

    def add(self, topic: Topic, wake: Callable[[], None]) -> None:
        with self._guard:
            self._lively_until = time.monotonic() + _LIVELY_SECONDS
            new = _Watched(self._lively_until)
            watched = self._subjects.setdefault(topic.subject, {}).setdefault(topic, new)
            watched.wakers.add(wake)
            if topic.at_first is not None:  # This stream has not heard what others on the topic may have.
                watched.value = topic.at_first
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="counterfoil-watcher", daemon=True)
                self._thread.start()
            elif self._is_resting:
                self._guard.notify()

    def remove(self, topic: Topic, wake: Callable[[], None]) -> None:
        with self._guard:
            of_subject = self._subjects[topic.subject]
            of_subject[topic].wakers.discard(wake)
            if not of_subject[topic].wakers:
                del of_subject[topic]
            if not of_subject:
                del self._subjects[topic.subject]

    def note_announced(self, subjects: Iterable[Hashable]) -> None:
        """Pass over these at the next poll, since their streams have been woken. The one after wakes them again."""
        with self._guard:
            for subject in subjects:
                for it in self._subjects.get(subject, {}).values():
                    it.value, it.lively_until, it.was_announced = _UNKNOWN, -inf, True

    def _run(self) -> None:
        polled_at = renewed_at = time.monotonic()
        while not self._is_closed:
            with self._guard:
                if not self._lively():
                    self._is_resting, was_idle = True, not self._subjects
                    self._guard.wait(polled_at + _POLL_SECONDS - time.monotonic() if self._subjects else None)
                    self._is_resting = False
                    if was_idle:  # Or a lone request would begin with a poll.
                        polled_at = time.monotonic()
            time.sleep(_QUICK_SECONDS if self._lively() else 0)
            if is_whole := (now := time.monotonic()) >= polled_at + _POLL_SECONDS:
                polled_at = now
            self._poll(self._unannounced() if is_whole else self._lively())
            if now >= renewed_at + _RENEWAL_SECONDS and not self._is_closed and (followed := self._followed()):
                renewed_at = now
                with suppress(Exception):  # A poll reports what is wrong with the database.
                    self._db.write(partial(topics.keep_followed, thread_ids=followed))

    def _all(self) -> list[tuple[Topic, _Watched]]:
        return [it for of_subject in self._subjects.values() for it in of_subject.items()]

    def _lively(self) -> dict[Topic, _Watched]:
        with self._guard:
            now = time.monotonic()
            watched = self._all() if self._lively_until > now else ()
            return {topic: it for topic, it in watched if it.lively_until > now and topic.is_urgent}

    def _unannounced(self) -> dict[Topic, _Watched]:
        with self._guard:
            due = {}
            for topic, it in self._all():
                if not it.was_announced:
                    due[topic] = it
                it.was_announced = False
            return due

    def _poll(self, due: dict[Topic, _Watched]) -> None:
        if not due or self._is_closed:
            return
        values: dict[Topic, object] = dict.fromkeys(due, _UNKNOWN)  # If the poll fails, each stream finds out why.
        try:
            values = self._db.read(partial(topics.read, topics=due))
        except Exception as error:
            log.warning("Could not poll for open streams: %s", error, exc_info=not isinstance(error, Unavailable))
        with self._guard:
            for topic, it in due.items():
                if values[topic] is _UNKNOWN or values[topic] != it.value:
                    if values[topic] is _UNKNOWN:
                        it.lively_until = -inf
                    elif it.value is not _UNKNOWN:
                        self._lively_until = it.lively_until = time.monotonic() + _LIVELY_SECONDS
                    it.value = values[topic]
                    for wake in it.wakers:
                        wake()
