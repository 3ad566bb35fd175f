"""A server's session: shared by all who have the same address and credentials, and reopened when it fails.

The tools are listed before every call. That checks their pins, which nothing else could for a server that keeps no
session, and it finds a dead session while the call has certainly not been sent.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import AsyncIterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager

from counterfoil.core.effect import NotSent
from counterfoil.mcp import background
from counterfoil.mcp.connection import Connection
from counterfoil.mcp.files.config import Server
from counterfoil.mcp.pins import Pin

# A graph factory loads its tools anew for each leg, and should find the session still there.
_LINGER_SECONDS = 300
_EXIT_SECONDS = 5


class Session:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: Connection | None = None
        self._opening = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self.holders = 0
        background.private.add(server.private)

    @asynccontextmanager
    async def checked(self) -> AsyncIterator[tuple[Connection, dict[str, Pin]]]:
        """Yield a connection and the tools that it has just listed. Raises `NotSent` if the server is unreachable."""
        connection, listing = await self._reach(may_reopen=True)
        try:
            yield connection, listing
        finally:
            self._leave(connection)

    async def _reach(self, *, may_reopen: bool) -> tuple[Connection, dict[str, Pin]]:
        connection, is_new = Connection(self._server), True
        try:
            async with asyncio.timeout(float(self._server.settings.start_timeout)):
                async with self._opening:
                    if self._connection is not None and not self._connection.is_retired:
                        connection, is_new = self._connection, False
                    connection.users += 1
                    if is_new:
                        await connection.open()
                        self._connection = connection
                return connection, await connection.listing()
        except BaseException as error:
            # A caller who left says nothing against a connection that others can go on using.
            connection.is_retired |= isinstance(error, Exception) or connection is not self._connection
            self._leave(connection)
            if not isinstance(error, Exception):
                raise
            failure = error
        # Outside the handler, or the gate would take the listing's timeout for the call's.
        if is_new or not may_reopen:
            await asyncio.sleep(0.05)  # For a process's last words.
            raise NotSent(f"The MCP server {self._server.name!r} cannot be reached. {connection.explain(failure)}")
        return await self._reach(may_reopen=False)

    def _leave(self, connection: Connection) -> None:
        """Release a connection. A retired one is closed by its last user, so that calls in flight get their replies."""
        connection.users -= 1
        if connection.is_retired and connection.users <= 0:
            self._closing.add(task := asyncio.create_task(connection.close()))
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        if (connection := self._connection) is not None:
            self._connection, connection.is_retired = None, True
            connection.users += 1
            self._leave(connection)
        await asyncio.gather(*self._closing)


# By process too: a child of `os.fork` must not write to its parent's pipes.
_open: dict[tuple[int, str], Session] = {}
_lock = threading.RLock()


def of(server: Server) -> Session:
    with _lock:
        key = os.getpid(), server.identity
        return _open.get(key) or _open.setdefault(key, Session(server))


class Hold:
    """Keeps a server's session open, until it is released or no tool refers to it any more."""

    def __init__(self, server: Server) -> None:
        self.server = server
        with _lock:
            of(server).holders += 1
        self._release = weakref.finalize(self, _let_go, os.getpid(), server, _LINGER_SECONDS)
        self._release.atexit = False

    def release(self) -> None:
        if self._release.detach() and (closing := _let_go(os.getpid(), self.server, 0)):
            wait([closing], _EXIT_SECONDS)


def _let_go(pid: int, server: Server, delay: float) -> Future[None] | None:
    async def close_if_unheld() -> None:
        session = of(server)
        session.holders -= 1
        await asyncio.sleep(delay)
        with _lock:
            if session.holders > 0 or _open.get((pid, server.identity)) is not session:
                return
            del _open[pid, server.identity]
        await session.close()

    return background.submit(close_if_unheld()) if pid == os.getpid() else None


@atexit.register
def _close_all() -> None:
    ours = [session for (pid, _), session in list(_open.items()) if pid == os.getpid()]
    wait([background.submit(session.close()) for session in ours], _EXIT_SECONDS)
