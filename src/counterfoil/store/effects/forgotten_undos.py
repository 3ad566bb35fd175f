"""Undos that may have been sent in the time that a restored database has forgotten.

While the gap is open, a new run is not told that an effect from that time stands until its undo has been ruled out. The
undo is put on record as presumed sent and unapproved, so a lookup or a person settles it, and it is never sent.
"""

from counterfoil.core.action import Action, Site
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import after_restore, gaps, ledger, undos
from counterfoil.store.effects.calls import Recorded, RecordedCall
from counterfoil.store.effects.history import History
from counterfoil.store.effects.proposals import propose
from counterfoil.store.schema import EffectRecord, RunRecord, calls, filled

_SCOPE = "restored"
_WHY = "The database was restored from a backup, and its original may have been undone after that backup was taken."


def is_possible(call: RecordedCall, effect: EffectRecord) -> bool:
    """Return whether the effect that answers a call may have been undone without the ledger's knowledge.

    A run that was unfinished in the backup comes to its own undos again, and so needs no such check.
    """
    if call.action.undo is None or effect.status != EffectStatus.COMMITTED or effect.erased_at is not None:
        return False
    if call.run.forgot_until is not None or (gap := gaps.current(call.tx)) is None:
        return False
    if filled(effect.sent_at) > gap.until:
        return False
    tried = [it for it in undos.of_original(call, effect).same if it.created_at >= gap.until]
    for undo in tried:
        if undo.scope == _SCOPE and undo.status == EffectStatus.PROPOSED:
            ledger.abandon(call.tx, undo, Ending.DROPPED, "It was looked for after a restore, and was never sent.")
    return not any(undo.scope == _SCOPE or undo.attempts for undo in tried)


def presume(tx: Tx, run: RunRecord, undo: Action, site: Site) -> None:
    """Put the undo on record, and make the call at `site` new again, so that it waits for the undo's outcome."""
    call = RecordedCall(tx, run, undo, Site(_SCOPE, path=site.path, node=site.node), Recorded())
    undos.take_turn(call)
    tx.execute(calls.delete().filter_by(run_id=run.id, scope=site.scope, effect_id=undo.undoes))
    history = History.of(call)
    if (gap := gaps.current(tx)) is not None and history.holder(undo) is None:
        after_restore.presume_proposal(tx, gap, propose(call, history), _WHY)
