"""Telling other processes of a commit, by PostgreSQL's `NOTIFY`. A notification may be lost, so waiters also poll.

It is sent after the commit and not in it, since transactions that notify commit one at a time.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from sqlalchemy import func, select

from counterfoil.core.errors import Unavailable
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs.runs import new_id

if TYPE_CHECKING:
    from psycopg.pq.abc import PGconn

WORK = "work"
"""The subject which says that a run may be ready to claim. A thread's subject is its row's id."""

_CHANNEL = "counterfoil"
_NOTIFY = f"SELECT pg_notify('{_CHANNEL}', $1)".encode()
# A busy process sends no more often than this. An idle one sends at once.
_GATHER_SECONDS = 0.01
_SUBJECTS_AT_ONCE = 350  # A payload holds 8,000 bytes.
_RETRY_SECONDS = 1.0


def send(db: Database, subjects: Iterable[int | str]) -> None:
    """Notify at once, from a process that does not listen."""
    notify = select(func.pg_notify(_CHANNEL, _payload("-", subjects)))
    with suppress(Unavailable):
        db.write(lambda tx: tx.first(notify))


def _payload(sender: str, subjects: Iterable[int | str]) -> str:
    return " ".join(map(str, [sender, *subjects]))


class Notifications:
    """Sends and receives notifications in the background, on one connection of its own.

    A listener is also sent its own notifications. On the same connection they come with the reply, and wake nobody.
    """

    def __init__(self, db: Database, on_heard: Callable[..., None]) -> None:
        self._url, self._on_heard, self._id = db.url, on_heard, new_id()[:8]
        self._unsent: set[int | str] = set()
        self._guard, self._closed = threading.Lock(), threading.Event()
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        threading.Thread(target=self._run, name="counterfoil-notify", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._wake()

    def tell(self, subjects: Iterable[int | str]) -> None:
        with self._guard:
            had_none = not self._unsent
            self._unsent.update(subjects)
        if had_none and self._unsent:
            self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # It is closed, or has plenty to wake it.
            self._waker.send(b".")

    def _take(self) -> list[int | str]:
        with self._guard:
            return [self._unsent.pop() for _ in range(min(len(self._unsent), _SUBJECTS_AT_ONCE))]

    def _run(self) -> None:
        import psycopg

        with self._waker, self._woken:
            while not self._closed.is_set():
                with suppress(psycopg.Error), engines.connect_directly(self._url, autocommit=True) as connection:
                    if not engines.is_pooled(connection):  # Which would notify whoever next has the session.
                        connection.execute(f"LISTEN {_CHANNEL}")
                    self._serve(connection.pgconn)
                self._closed.wait(_RETRY_SECONDS)
                with self._guard:  # By now their waiters have polled.
                    self._unsent.clear()

    def _serve(self, libpq: "PGconn") -> None:
        """Send and receive until this is closed, or the connection is lost."""
        sends_at = 0.0
        with selectors.DefaultSelector() as selector:
            for source in (libpq.socket, self._woken):
                selector.register(source, selectors.EVENT_READ)
            while not self._closed.is_set():
                if time.monotonic() >= sends_at and (subjects := self._take()):
                    libpq.exec_params(_NOTIFY, [_payload(self._id, subjects).encode()])
                    sends_at = time.monotonic() + _GATHER_SECONDS
                libpq.consume_input()
                while notification := libpq.notifies():
                    sender, *heard = notification.extra.decode(errors="replace").split(" ")
                    if sender != self._id:
                        self._on_heard(*(int(it) if it.isdecimal() else it for it in heard))
                ready = selector.select(sends_at - time.monotonic() if self._unsent else None)
                if any(key.fileobj is self._woken for key, _ in ready):
                    self._woken.recv(1024)
