"""Pairing the call of an undo with its original, and keeping the two kinds of call from overtaking each other.

An undo's identity is its original's id, so the ledger's one effect for each key is also one undo for each original,
and a new original has a new undo. An undo that found no original has the identity of an ordinary keyed effect.

An undo's idempotency key is made from its original's, which a restore does not change.
"""

from dataclasses import dataclass, replace

from counterfoil.core import keys
from counterfoil.core.action import Reversal, identity
from counterfoil.core.effect import HAPPENED, OPEN, EffectStatus
from counterfoil.core.values import digest
from counterfoil.store.effects import ledger
from counterfoil.store.effects.calls import RecordedCall
from counterfoil.store.effects.history import History
from counterfoil.store.schema import EffectRecord, effects, filled


def take_turn(call: RecordedCall) -> None:
    """Admit an effect and its undo one at a time for each key. With no row yet, there is nothing else to lock."""
    action = call.action
    if action.reversal is not None or action.undo is not None:
        name = action.reversal.name if action.reversal else action.name
        call.tx.lock_digest(digest(call.run.tenant, name, keys.folded(filled(action.key))))


def _history(call: RecordedCall, name: str) -> History:
    return History.of(call, replace(call.action, name=name, reversal=None))


@dataclass(frozen=True)
class Pairing:
    """What the ledger has for one call of an undo."""

    original: EffectRecord | None
    originals: History
    """What there is under the same key, of the effect that the undo reverses."""

    @classmethod
    def of(cls, call: RecordedCall) -> "Pairing":
        reversal = filled(call.action.reversal)
        originals = _history(call, reversal.name)
        original_id = reversal.original_id if reversal.is_listed else _original_id(call, originals)
        return cls(None if original_id is None else call.tx.get(effects, original_id, lock=True), originals)

    def mismatch(self, call: RecordedCall) -> str | None:
        """Return why a new undo must not be sent, or None."""
        reversal, original = filled(call.action.reversal), self.original
        name = repr(reversal.name)
        if original is None:
            if self.originals.holder(call.action) is not None:
                return f"This was asked for before the present {name} was done, so it does not undo that."
            if any(row.status in (*OPEN, *HAPPENED) for row in self.originals.lookalikes):
                return f"{name} was done under a key that is written differently. Write it as it was written then."
            return None
        if original.ending is not None:
            return f"{name} turned out not to have happened, so there is nothing to undo."
        if original.erased_at is not None:
            since = "is no longer kept" if original.is_stub else "has been erased"
            return f"The record of {name} {since}, so nothing shows what was done or who may undo it."
        if _unpaired_undo(call, original) is not None:
            return f"{call.action.name!r} has already been sent under this key, with other arguments."
        return reversal.mismatch

    def adopt(self, call: RecordedCall) -> None:
        """Pair the original with this very call, if that was sent before its effect was declared as an undo."""
        action, original = call.action, self.original
        if original is None or not action.allowed or filled(action.reversal).mismatch is not None:
            return
        sent = _unpaired_undo(call, original)
        if sent is not None and sent.arguments_digest == action.arguments_digest:
            ours = call.tx.encryption.digest(identity(sent.tenant, "", action, call.site, 0))
            sent = call.tx.update(effects, sent.id, identity=ours, folded=None, undoes=original.id)
            if sent.status == EffectStatus.COMMITTED:
                ledger.mark_undone(call.tx, sent)


def _original_id(call: RecordedCall, originals: History) -> str | None:
    """Return the original of a direct call. One that has come before keeps its own, whatever holds the key now."""
    action = call.action
    earlier = ledger.get(call.tx, call.binding.effect_id) if call.binding else None
    earlier = earlier or next((row for row in call.unaccounted() if row.key == action.key), None)
    if earlier is not None and earlier.name == action.name:
        return earlier.undoes
    if earlier is not None and earlier.ending is None:  # It was waiting for this one.
        return earlier.id
    undone = (row for row in reversed(originals.same) if row.status == EffectStatus.UNDONE)
    original = originals.holder(action) or next(undone, None)
    return None if original is None else original.id


def _unpaired_undo(call: RecordedCall, original: EffectRecord) -> EffectRecord | None:
    """Return a send of the undo that followed a standing original without knowing of it."""
    sent = _history(call, call.action.name).holder(call.action) if original.status == EffectStatus.COMMITTED else None
    return sent if sent is not None and filled(sent.sent_at) > filled(original.sent_at) else None


def of_original(call: RecordedCall, original: EffectRecord) -> History:
    """Return the history of the undo of an effect that answers this call."""
    return History.of(call, replace(call.action, reversal=Reversal(original.name, original.id)))


def in_flight_against(call: RecordedCall, holder: EffectRecord | None) -> EffectRecord | None:
    """Return the open undo for which the call of an original must wait: that of its key's holder, or of its key."""
    action = call.action
    if action.undo is None or (holder is not None and holder.status != EffectStatus.COMMITTED):
        return None
    undo = (_history(call, action.undo) if holder is None else of_original(call, holder)).holder(action)
    return undo if undo is not None and undo.status in OPEN else None


def undone_here(call: RecordedCall, history: History) -> EffectRecord | None:
    """Return the undone effect that this call was given in an earlier attempt, with other arguments or task ids.

    Were the call taken as new, the undo that follows it would be answered from the record, and leave it standing.
    """
    passed_over = call.site.passed_over
    for row in (row for row in history.same if row.status == EffectStatus.UNDONE):
        if call.is_unaccounted(row):
            return row
        is_passed_over = passed_over is not None and row.run_id == call.run.id and passed_over.includes(row.path)
        if is_passed_over and _is_still_to_come(call, ledger.get(call.tx, filled(row.undone_by))):
            return row
    return None


def _is_still_to_come(call: RecordedCall, undo: EffectRecord) -> bool:
    """Return whether one of the tasks around this call made the undo, and has yet to come back to it."""
    return call.site.path.startswith(f"{undo.path}|") and not call.site.has_come_to(undo.scope, filled(undo.undoes))
