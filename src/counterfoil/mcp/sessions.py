"""A server's session: shared by all who have the same address and credentials, and reopened when it fails.

The tools are listed before every call. That checks their pins, which nothing else could for a server that keeps no
session, and it finds a dead session while the call has certainly not been sent.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any

from counterfoil.core.effect import NotSent
from counterfoil.mcp import background
from counterfoil.mcp.config import Server
from counterfoil.mcp.link import Link
from counterfoil.mcp.pins import Pin

# A graph factory loads its tools anew for each leg, and should find the session still there.
_LINGER_SECONDS = 300
_EXIT_SECONDS = 5


class Session:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._link: Link | None = None
        self._opening = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self.holders = 0
        background.private.add(server.private)

    @asynccontextmanager
    async def checked(self) -> AsyncIterator[tuple[Link, dict[str, Pin]]]:
        """A link that has just listed these tools. Raises `NotSent`."""
        link, listing = await self._reach(may_reopen=True)
        try:
            yield link, listing
        finally:
            self._leave(link)

    async def _reach(self, *, may_reopen: bool) -> tuple[Link, dict[str, Pin]]:
        link, is_new = Link(self._server), True
        try:
            async with asyncio.timeout(float(self._server.settings.start_timeout)):
                async with self._opening:
                    if self._link is not None and not self._link.is_retired:
                        link, is_new = self._link, False
                    link.users += 1
                    if is_new:
                        await link.open()
                        self._link = link
                return link, await link.listing()
        except BaseException as error:
            # A caller who left says nothing against a link that others can go on using.
            link.is_retired |= isinstance(error, Exception) or link is not self._link
            self._leave(link)
            if not isinstance(error, Exception):
                raise
            if is_new or not may_reopen:
                await asyncio.sleep(0.05)  # For a process's last words.
                name = self._server.name
                raise NotSent(f"The MCP server {name!r} cannot be reached. {link.explain(error)}") from None
        return await self._reach(may_reopen=False)

    def _leave(self, link: Link) -> None:
        """A retired link is closed by its last user, so that calls in flight on it still get their replies."""
        link.users -= 1
        if link.is_retired and link.users <= 0:
            self._spawn(link.close())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._closing.add(task := asyncio.create_task(work))
        task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        if (link := self._link) is not None:
            self._link, link.is_retired = None, True
            link.users += 1
            self._leave(link)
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
