"""Lists the effects that are disabled because their third-party code has changed since it was reviewed.

This is kept for the whole process because a withheld tool is in no graph, and so no app could find it.
"""

from functools import partial

from counterfoil.core.effect import Ending
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, ledger_queries
from counterfoil.store.runs import runs
from counterfoil.store.schema import EffectRecord

DENIAL = "This tool has changed since it was reviewed, so it is withheld and nothing was done."

effects: set[tuple[str, str | None]] = set()
"""Each is a name and the version that was reviewed."""


def void_approvals(db: Database) -> None:
    """Deny the disabled effects that await approval, and wake their runs to tell them."""

    def void(tx: Tx, seen: EffectRecord) -> None:
        if (effect := ledger.locked(tx, seen)).status == seen.status:
            ledger.abandon(tx, effect, Ending.DENIED, DENIAL)
            runs.wake_if_waiting(tx, effect.thread_id, effect.run_id)

    for seen in db.read(ledger_queries.awaiting_approval) if effects else ():
        if (seen.name, seen.version) in effects:
            db.write(partial(void, seen=seen))
