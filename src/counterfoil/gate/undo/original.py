"""Checks one call of an undo against the effect that it reverses.

The arguments that the two share must be equal, and the original's `authorize` must pass. Where the ledger has no
original, reading `current().undoing` raises `Declined`; a body that does not read it can cancel what was booked
elsewhere.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from counterfoil.core.action import Action, Reversal, Site, digest_of, stored_arguments
from counterfoil.core.effect import Declined, Effect
from counterfoil.core.errors import InvalidInput
from counterfoil.core.keys import Key
from counterfoil.core.principal import Principal
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given
from counterfoil.gate.leg import Leg, Services
from counterfoil.store.effects import forgotten_undos
from counterfoil.store.schema import EffectRecord, filled


def reader(services: Services, undo: Definition, original_id: str | None) -> Callable[[], Effect] | None:
    """Return what gives `current().undoing` to an effect's code, or None if the effect is no undo."""
    if undo.undoes is None:
        return None
    services.catalog.add(undo.undoes)  # Which gives its result its type.
    return partial(_nothing, undo.undoes.name) if original_id is None else partial(services.effect_of, original_id)


def _nothing(name: str) -> Effect:
    raise Declined(f"No {name!r} is on record for this, so there is nothing to undo.", code="nothing_to_undo")


def sought(undo: Definition, key: Key, given: Given, stored: dict[str, Any]) -> Action:
    """Return as much of a call's action as finds its original."""
    literal, reversal = None if key.literal == key.text else key.literal, Reversal(filled(undo.undoes).name)
    return Action(undo.name, key.text, stored, digest_of(given.arguments), literal_key=literal, reversal=reversal)


def presume_undone(leg: Leg, site: Site, undo: Definition, original: EffectRecord) -> None:
    """Record that an undo may have been sent for this effect, in the time that a restore has forgotten."""
    given = Given(undo.parameters.restore({k: v for k, v in original.arguments.items() if k in undo.parameters}), {})
    action = sought(undo, Key(filled(original.key), filled(original.key)), given, stored_arguments(given.arguments))
    action = replace(action, origin=undo.origin, reversal=Reversal(original.name, original.id))
    leg.services.catalog.add(undo)
    leg.transact(partial(forgotten_undos.presume, run=leg.run, undo=action, site=site))
    leg.recorded[site.scope, original.name].effects.pop(original.id, None)


def require_same_key(undo: Definition, key: Key, given: Given, stored: dict[str, Any], loop: Loop) -> None:
    """Refuse an undo whose key is made in another way than its original's, and which would so never find that."""
    original = filled(undo.undoes)
    try:
        theirs = filled(original.key(given.copy().arguments, stored, loop))
    except Exception:  # It reads an argument that the undo lacks.
        return
    if theirs.text != key.text:
        raise InvalidInput(
            f"It finds its original by their key, but its own is {key.text!r:.80} where that of {original.name!r} is "
            f"{theirs.text!r:.80}. Give both the same `key`, then retry the run."
        )


@dataclass(frozen=True)
class Original:
    undo: Definition
    record: EffectRecord | None
    is_listed: bool
    """Whether the call comes from a list, as `undo()` makes, and not from the graph's own code."""

    @property
    def id(self) -> str | None:
        return None if self.record is None else self.record.id

    def reversal(self, stored: dict[str, Any]) -> Reversal:
        name, mismatch = filled(self.undo.undoes).name, None
        if changed := self._changed(stored):
            mismatch = (
                f"Its {' and '.join(map(repr, changed))} must be what {name!r} was sent with, since an undo reverses "
                "the whole of it. Nothing was done."
            )
        return Reversal(name, self.id, self.is_listed, mismatch)

    def _changed(self, stored: dict[str, Any]) -> list[str]:
        """Return the parameters that the two effects share, and whose values are not equal."""
        sent = self.record.arguments if self.record else {}
        changed = [name for name in stored if name in sent and stored[name] != sent[name]]
        with suppress(InvalidInput):  # As typed values, they may be equal after all.
            restore = self.undo.parameters.restore
            ours, theirs = restore(stored), restore(stored | {name: sent[name] for name in changed})
            return [name for name in changed if digest_of({name: ours[name]}) != digest_of({name: theirs[name]})]
        return changed

    def allows(self, principal: Principal, arguments: dict[str, Any], loop: Loop) -> bool:
        """Ask the original's `authorize`, about what was sent or, with no record of that, the undo's own arguments."""
        original = filled(self.undo.undoes)
        if not original.has_authorize:
            return True
        if self.record is not None and self.record.erased_at is None:
            return original.allows(principal, original.parameters.restore(self.record.arguments), loop)
        if original.can_authorize(arguments):
            return original.allows(principal, arguments, loop)
        return self.undo.has_authorize
