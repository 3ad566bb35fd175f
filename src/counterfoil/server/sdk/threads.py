"""Deleting threads on a caller's behalf."""

from collections.abc import Iterable

from counterfoil.core.errors import Forbidden, NotFound
from counterfoil.server import access
from counterfoil.server.identity import Caller
from counterfoil.server.problems import Refused
from counterfoil.server.service import Service
from counterfoil.store import threads


async def delete(service: Service, caller: Caller, name: str) -> None:
    thread = await access.thread(service, caller, "delete", name)
    service.worker.drop(await service.write(lambda tx: threads.delete(tx, thread.id, caller.by)))


async def delete_each(service: Service, caller: Caller, names: Iterable[str]) -> int:
    """Passing over those that are not the caller's to delete. Returns how many were."""
    deleted = 0
    for name in names:
        try:
            await delete(service, caller, name)
        except (NotFound, Forbidden, Refused):
            continue
        deleted += 1
    return deleted
