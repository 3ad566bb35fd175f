"""Telling other processes of a commit, by PostgreSQL's `NOTIFY`. A notification may be lost, so waiters also poll.

It is sent after the commit and not in it, since transactions that notify commit one at a time.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from sqlalchemy import func, select

from counterfoil.core.errors import Unavailable
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs.runs import new_id

WORK = "work"
"""The subject which says that a run may be ready to claim. A thread's subject is its row's id."""

_CHANNEL = "counterfoil"
# A busy process sends no more often than this. An idle one sends at once.
_GATHER_SECONDS = 0.01
_SUBJECTS_AT_ONCE = 350  # A payload holds 8,000 bytes.
_RETRY_SECONDS = 1.0


def send(db: Database, subjects: Iterable[int | str], sender: str = "-") -> None:
    notify = select(func.pg_notify(_CHANNEL, " ".join(map(str, [sender, *subjects]))))
    with suppress(Unavailable):
        db.write(lambda tx: tx.first(notify))


class Notifications:
    """Sends and receives notifications in the background. It listens on a connection of its own."""

    def __init__(self, db: Database, on_heard: Callable[..., None]) -> None:
        self._db, self._on_heard, self._id = db, on_heard, new_id()[:8]
        self._unsent: set[int | str] = set()
        self._guard, self._has_news, self._closed = threading.Lock(), threading.Event(), threading.Event()
        for work in (self._send, self._listen):
            threading.Thread(target=work, name="counterfoil-notify", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()

    def tell(self, subjects: Iterable[int | str]) -> None:
        with self._guard:
            self._unsent.update(subjects)
            if self._unsent:
                self._has_news.set()

    def _send(self) -> None:
        while self._has_news.wait() and not self._closed.is_set():
            with self._guard:
                subjects = [self._unsent.pop() for _ in range(min(len(self._unsent), _SUBJECTS_AT_ONCE))]
                if not self._unsent:
                    self._has_news.clear()
            send(self._db, subjects, self._id)
            self._closed.wait(_GATHER_SECONDS)

    def _listen(self) -> None:
        import psycopg

        while not self._closed.is_set():
            with suppress(psycopg.Error), engines.connect_directly(self._db.url, autocommit=True) as connection:
                if engines.is_pooled(connection):  # Which would notify whoever next has the session.
                    return
                connection.execute(f"LISTEN {_CHANNEL}")
                while not self._closed.is_set():
                    for notification in connection.notifies(timeout=_RETRY_SECONDS):
                        sender, *subjects = notification.payload.split(" ")
                        if sender != self._id:
                            self._on_heard(*(int(it) if it.isdecimal() else it for it in subjects))
            self._closed.wait(_RETRY_SECONDS)
