"""Undoes a list of effects in order, in any leg, and works out beforehand how each would be undone."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from counterfoil.core.effect import HOLDS_KEY, Declined, Ending
from counterfoil.core.errors import InvalidInput, Problem
from counterfoil.gate.call.flow import Call
from counterfoil.gate.declare.catalog import Catalog, declared
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given
from counterfoil.gate.leg import Leg
from counterfoil.store.effects import ledger
from counterfoil.store.schema import EffectRecord
from counterfoil.store.undoing import stuck_undos

UNAVAILABLE = "undo_unavailable"


@dataclass(frozen=True)
class Step:
    """How one effect would be undone."""

    original: EffectRecord
    undo: Definition | None
    """None if nothing is declared to undo it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The undo's, as the ledger stores them."""
    obstacle: Problem | None = None
    """Why its undo cannot be called."""

    @property
    def has_undo(self) -> bool:
        """Whether it has one, even if that cannot be found here."""
        return self.undo is not None or self.obstacle is not None


def plan(
    catalog: Catalog, originals: Sequence[EffectRecord], run_id: str | None = None, known: Collection[Definition] = ()
) -> list[Step]:
    """Return a step for each effect, and send nothing. Undos among them are left out, since they are never undone.

    `run_id` names the run whose own effects, made by a node or a graph's factory, may be used. `known` are preferred.
    """
    kinds = {row.name: row for row in originals}
    found = {name: _definitions_of(row, catalog, run_id, known) for name, row in kinds.items()}
    return [_step(row, found[row.name], run_id) for row in originals if not any(it.undoes for it in found[row.name])]


def _definitions_of(
    row: EffectRecord, catalog: Catalog, run_id: str | None, known: Collection[Definition]
) -> list[Definition]:
    """Return the effect's code, or all that it may be. The app has not seen one that only an earlier process called."""

    def declared_in(run: str | None) -> list[Definition]:
        alike = (it for it in declared() if (it.name, it.origin, it.made_in) == (row.name, row.origin, run))
        return sorted(alike, key=lambda it: -it.number)

    if ours := [it for it in known if it.name == row.name] or (declared_in(run_id) if run_id else []):
        return ours[:1]
    if (seen := catalog.find(row)) is not None:
        return [seen]
    if len(declared_in(None)) > 1:
        gc.collect()  # A definition is in a cycle with its function, and so outlives its last user.
    alike = declared_in(None)
    return alike[:1] if all(alike[0].is_same_effect(other) for other in alike) else alike


def _step(original: EffectRecord, definitions: Sequence[Definition], run_id: str | None) -> Step:
    undo = next((it.undo for it in definitions if it.undo is not None), None)
    if undo is None:
        why = f"{original.name!r} had an undo when it was sent, which this process lacks. Declare both at import time."
        return Step(original, None, obstacle=Problem(UNAVAILABLE, why) if original.had_undo else None)
    parameters = undo.parameters
    arguments = {name: value for name, value in original.arguments.items() if name in parameters}
    if original.erased_at is not None or original.key is None:
        why = "its record has been erased" if original.erased_at else "it was sent without a key"
        return Step(original, undo, obstacle=Problem(Ending.MISMATCH, f"{original.name!r} cannot be undone: {why}."))
    if len(definitions) > 1:
        why = f"this process has several effects named {original.name!r}. Pass the right one to undo()"
    elif undo.made_in not in (None, run_id):
        why = "it was declared during another run. Declare it and its original outside the node"
    elif parameters.required_injected:
        why = (
            f"only its caller can give it {parameters.required_injected[0]!r}. Give that a default, or call it yourself"
        )
    else:
        try:
            parameters.restore(arguments)
            return Step(original, undo, arguments)
        except InvalidInput as error:
            why = f"it does not take the arguments that were sent ({error})"
    return Step(original, undo, arguments, Problem(UNAVAILABLE, f"{undo.name!r} cannot be called: {why}."))


class Undoing:
    """One pass over a list of effects. It is synchronous, like the gate, and a replay sends nothing twice."""

    def __init__(self, leg: Leg, loop: Loop, known: Collection[Definition] = ()) -> None:
        self._leg, self._loop, self._known = leg, loop, known
        self._db = leg.services.heartbeat.db
        self._call: Call | None = None
        self._is_abandoned = False

    def run(self, effect_ids: Sequence[str]) -> list[EffectRecord]:
        """Undo each effect in turn, free of budgets, and return those that stand because they have no undo.

        A pause leaves as it does from any call. A refusal puts its original in the inbox, and is raised as `Declined`.
        """
        leg = self._leg
        originals = self._db.read(lambda tx: [ledger.get(tx, id) for id in effect_ids])
        steps = plan(leg.services.catalog, originals, leg.run.id, self._known)
        for step in steps:
            try:
                self._take(step)
            except Declined as refusal:
                if self._standing([step]):  # Otherwise it never happened, or someone else undid it meanwhile.
                    names = ", ".join(row.name for row in self._standing(steps))
                    message = f"{step.original.name!r} could not be undone. {refusal.message} Still standing: {names}."
                    raise leg.host.refusal(message, refusal.code) from None
        return self._standing([step for step in steps if not step.has_undo])

    def abandon(self) -> None:
        """Note that the caller was cancelled, so that nothing more is sent."""
        self._is_abandoned = True
        if self._call is not None:
            self._call.abandon()

    def _standing(self, steps: Sequence[Step]) -> list[EffectRecord]:
        rows = self._db.read(lambda tx: [ledger.get(tx, step.original.id) for step in steps])
        return [row for row in rows if row.status in HOLDS_KEY]

    def _take(self, step: Step) -> None:
        leg, undo = self._leg, step.undo
        if step.obstacle is not None:
            leg.transact(partial(stuck_undos.add, original_id=step.original.id, run_id=leg.run.id, why=step.obstacle))
            raise Declined(step.obstacle.message, code=step.obstacle.code)
        if undo is None:
            return
        function, parameters = undo.body
        self._call = call = Call(leg, undo, function, parameters, self._loop, listed=step.original)
        if self._is_abandoned:  # Checked after the call is noted, so that one side always sees the other.
            call.abandon()
        try:
            parameters.call(
                lambda *args, **kwargs: call.run(args, kwargs), Given(parameters.restore(step.arguments), {})
            )
        finally:
            self._call = None
