"""Deleting and pruning threads on a caller's behalf."""

from collections.abc import Iterable
from contextlib import suppress

from counterfoil.runtime.admin import retention
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.service import Service
from counterfoil.store.db.database import off_loop
from counterfoil.store.runs import threads


async def delete(service: Service, caller: Caller, name: str) -> None:
    thread = await authorization.thread(service, caller, "delete", name)
    await service.write(lambda tx: threads.delete(tx, thread.id, caller.by))


async def prune_each(service: Service, caller: Caller, names: Iterable[str], strategy: str) -> int:
    """Delete or prune the named threads that the caller may delete, and return how many were changed."""
    done = 0
    for name in names:
        with suppress(*authorization.DENIALS):
            if strategy == "delete":
                await delete(service, caller, name)
                done += 1
            else:
                thread = await authorization.thread(service, caller, "delete", name)
                done += await off_loop(retention.keep_latest, service.db, thread.id)
    return done
