"""Effects whose code, which is someone else's, has changed since it was reviewed.

This is kept for the whole process because a withheld tool is in no graph, and so no app could find it.
"""

from functools import partial

from counterfoil.core.effect import Ending
from counterfoil.store import ledger, runs
from counterfoil.store.database import Database
from counterfoil.store.transaction import Row, Tx

DENIAL = "This tool has changed since it was reviewed, so it is withheld and nothing was done."

effects: set[tuple[str, str | None]] = set()
"""By name and reviewed version."""


def void_approvals(db: Database) -> None:
    """Their runs are woken, and told."""

    def void(tx: Tx, seen: Row) -> None:
        if (effect := ledger.locked(tx, seen)).status == seen.status:
            ledger.abandon(tx, effect, Ending.DENIED, DENIAL)
            runs.wake_if_waiting(tx, effect.thread_id, effect.run_id)

    for seen in db.read(ledger.awaiting_approval) if effects else ():
        if (seen.name, seen.version) in effects:
            db.write(partial(void, seen=seen))
