"""Listing the tools that the servers offer now, beside those in the lock file."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from counterfoil.core.effect import NotSent
from counterfoil.mcp import background, extra, pins
from counterfoil.mcp.files import config
from counterfoil.mcp.files.config import Given, Server
from counterfoil.mcp.pins import Pin, Pins

extra.require("MCP")
try:
    from counterfoil.mcp import sessions
except ImportError as error:
    raise extra.missing("MCP") from error


@dataclass(frozen=True)
class Survey:
    holds: dict[str, sessions.Hold]
    found: Pins
    """The tools of the servers that answered."""
    unreachable: dict[str, str]
    pinned: Pins | None
    """The tools in the lock file, or None if there is no such file."""
    lock: Path | None

    def release(self) -> None:
        for hold in self.holds.values():
            hold.release()


def take(given: Given, lock: str | os.PathLike[str] | None, *, may_lack_lock: bool = False) -> Survey:
    servers = config.read(given)
    path = Path(lock) if lock is not None else servers.file and pins.beside(servers.file)
    is_absent = path is None or ((lock is None or may_lack_lock) and not os.path.lexists(path))
    pinned = None if path is None or is_absent else pins.read(path)
    holds = {name: sessions.Hold(it) for name, it in servers.servers.items() if isinstance(it, Server)}

    async def listing(server: Server | str) -> dict[str, Pin] | str:
        if isinstance(server, str):
            return server
        try:
            async with sessions.of(server).checked() as (_, tools):
                return tools
        except NotSent as error:
            return error.message

    async def all_at_once() -> list[dict[str, Pin] | str]:
        return await asyncio.gather(*map(listing, servers.servers.values()))

    background.censor_logs()
    listed = dict(zip(servers.servers, background.submit(all_at_once()).result(), strict=True))
    found = {name: it for name, it in listed.items() if not isinstance(it, str)}
    return Survey(holds, found, {name: it for name, it in listed.items() if isinstance(it, str)}, pinned, path)
