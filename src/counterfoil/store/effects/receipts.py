"""Recording that an effect happened. For an undo, the same transaction stops the runs that relied on its original."""

from typing import Any

from counterfoil.core.effect import EffectStatus
from counterfoil.core.run import RunStatus
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger
from counterfoil.store.effects.ledger import Receipt
from counterfoil.store.runs import runs, stops
from counterfoil.store.schema import EffectRecord
from counterfoil.store.undoing import reliance


def record(tx: Tx, effect: EffectRecord, receipt: Receipt, **evidence: Any) -> EffectRecord:
    effect = ledger.commit(tx, effect, receipt, **evidence)
    if effect.undoes is not None:
        stop_reliance(tx, effect.undoes)
    return effect


def stop_reliance(tx: Tx, original_id: str) -> None:
    """Mark each thread that tells of an undone effect, and fail its live run if that took the effect to stand."""
    original = ledger.get(tx, original_id)
    for thread_id in reliance.threads_told_of(tx, original) if original.status == EffectStatus.UNDONE else ():
        thread = tx.lock(thread_id)
        thread.undone_at = tx.now
        if (live := runs.live_run(tx, thread)) and (problem := reliance.problem_of(tx, live, thread)):
            stops.end(tx, live, RunStatus.FAILED, problem)
