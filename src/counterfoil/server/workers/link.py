"""A worker's link to its supervisor, which is two inherited sockets. One brings connections, and the other messages.

A message is a line of JSON: a list whose first item is one of these words.

    To the supervisor                       To a worker
    started ID AUTHENTICATION               (an empty line, first: load the project)
    took           a connection             stop           drain or, the second time, hurry
    leaving        send no more of them     died ID        another worker has ended
    count TENANT   a request                wait SECONDS   the answer to the oldest `count`
    notify SUBJECT...                       notify SUBJECT...
"""

import asyncio
import json
import os
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import closing, suppress
from typing import Any, Protocol, Self

VARIABLE = "_COUNTERFOIL_LINK"
# A busy worker notifies the others no more often than this. An idle one does so at once.
_GATHER_SECONDS = 0.005
_LONGEST_LINE = 1 << 24


class Messages:
    """Either end of the socket for messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end, limit=_LONGEST_LINE))

    def send(self, *message: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps(message).encode() + b"\n")

    async def __aiter__(self) -> AsyncIterator[list[Any]]:
        """Yield messages until the other process has ended."""
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                yield json.loads(await self._reader.readuntil())


class Served(Protocol):
    """What a link asks of its worker's server."""

    def accept(self, connection: socket.socket) -> Coroutine[Any, Any, None]: ...
    def forget(self, worker_id: str) -> Coroutine[Any, Any, None]: ...
    def stop(self, asked_by: str) -> None: ...


class Link:
    def __init__(self, messages: int, connections: int, started_at: float, is_first: bool) -> None:
        self.started_at, self.is_first = started_at, is_first
        self._end, self._connections = socket.socket(fileno=messages), socket.socket(fileno=connections)
        for end in (self._end, self._connections):
            end.set_inheritable(False)
        self._messages: Messages | None = None
        self._counts: deque[asyncio.Future[int]] = deque()
        self._guard, self._unsent, self._is_gathering = threading.Lock(), set[int | str](), False
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def inherited(cls) -> Self | None:
        """Return this process's link, if a supervisor started it. The programs that it starts will find none."""
        return cls(*json.loads(os.environ.pop(VARIABLE))) if VARIABLE in os.environ else None

    def await_turn(self) -> bool:
        """Wait until this worker may load the project. Return False if the supervisor has ended instead."""
        return bool(self._end.recv(1))

    async def open(self, served: Served, on_heard: Callable[..., None]) -> None:
        self._loop, self._messages = asyncio.get_running_loop(), await Messages.over(self._end)
        self._connections.setblocking(False)
        self._loop.add_reader(self._connections, self._take_connection, served)
        self._spawn(self._listen(self._messages, served, on_heard))

    def send(self, *message: object) -> None:
        if self._messages is not None:
            self._messages.send(*message)

    async def count(self, tenant: str) -> int:
        """Have the supervisor count a request against the rate, which is that of all the workers together."""
        if self._messages is None:
            return 0
        self._counts.append(answer := asyncio.Future[int]())
        self.send("count", tenant)
        return await asyncio.shield(answer)

    def tell(self, subjects: Iterable[int | str]) -> None:
        """Notify the other workers. Any thread may call this."""
        with self._guard:
            self._unsent.update(subjects)
            if self._unsent and self._messages is not None and not self._is_gathering:
                self._is_gathering = True
                self._loop.call_soon_threadsafe(self._notify)

    def close(self) -> None:
        with self._guard:
            self._messages = None

    def _notify(self) -> None:
        with self._guard:
            subjects, self._unsent, self._is_gathering = self._unsent, set(), bool(self._unsent)
        if subjects:
            self.send("notify", *subjects)
            self._loop.call_later(_GATHER_SECONDS, self._notify)

    def _take_connection(self, served: Served) -> None:
        with suppress(BlockingIOError):
            sent, descriptors, *_ = socket.recv_fds(self._connections, 1, 1)
            if not sent:
                self._loop.remove_reader(self._connections)
                return
            self.send("took")  # Before any of it is read, since until then the supervisor may give it to another.
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self._spawn(served.accept(socket.socket(fileno=descriptor)))

    async def _listen(self, messages: Messages, served: Served, on_heard: Callable[..., None]) -> None:
        with closing(self):
            async for message in messages:
                match message:
                    case ["notify", *subjects]:
                        on_heard(*subjects)
                    case ["wait", seconds]:
                        self._counts.popleft().set_result(seconds)
                    case ["died", worker_id]:
                        self._spawn(served.forget(worker_id))
                    case ["stop"]:
                        served.stop("the supervisor")
        while self._counts:
            self._counts.popleft().set_result(0)
        served.stop("the supervisor's end")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
