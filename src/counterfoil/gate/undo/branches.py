"""Keeps a branch from sending more, as if its effects stood, once an `undo()` outside it has listed them."""

from dataclasses import replace

from counterfoil.core.action import Action
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.host import CallLocation
from counterfoil.gate.leg import Leg
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import EffectRecord
from counterfoil.store.undoing import undo_lists


class Branch:
    """The work that led to one call of an effect. Make it in the caller's own thread."""

    def __init__(self, leg: Leg, place: CallLocation, definition: Definition) -> None:
        self._leg, self._site, self._has_undo = leg, place.site, definition.undo is not None
        relied_on = place.attempt.relied_on
        strand = place.strand() if self._has_undo or relied_on else None
        if definition.undoes is not None:
            relied_on.pop(strand, None)
        self._given = set[str]() if strand is None else relied_on.setdefault(strand, set())

    def note_result(self, effect: EffectRecord) -> None:
        if self._has_undo and effect.ending is None:
            self._given.add(effect.id)

    def checked(self, tx: Tx, action: Action) -> Action:
        """Return the action, with a denial if it is too late for it. A step that owes the undo is for `replays`."""
        undos = self._leg.undos
        if not undos.is_in_use or action.reversal is not None or action.denial or undos.above(self._site):
            return action
        if (taken := undo_lists.taken_from(tx, self._leg.run, self._site, self._given)) is None:
            return action
        why = f"It was not sent, because an undo() outside its branch has taken back that branch's {taken.name!r}."
        return replace(action, denial=why)
