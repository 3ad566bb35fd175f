"""Finding out whether other processes are using a database, before work that they would not survive."""

from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Connection, func, select

from counterfoil.store.db.sqlite_file import owners_folder
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import threads, workers

LAPSING = "If they have just stopped, wait for their leases to lapse."


def has_owner(path: Path) -> bool:
    """Return whether a living process has an `App` or a server on this SQLite file."""
    try:
        for owner in owners_folder(path).glob("*.lock"):
            with FileLock(owner, blocking=False):
                pass
    except Timeout:
        return True
    return False


def has_lease(connection: Connection) -> bool:
    """Return whether a worker is registered, or a run is being driven. That is all that PostgreSQL can tell."""
    now, leases = Tx(connection).now, (workers.c.alive_until, threads.c.lease_until)
    return any(connection.scalar(select(func.count()).where(until > now)) for until in leases)
