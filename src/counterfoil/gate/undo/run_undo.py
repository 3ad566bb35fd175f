"""`undo()` and `aundo()`, which reverse what the present run has done."""

import asyncio
import sys
from collections.abc import Sequence

from counterfoil.core import faults
from counterfoil.core.effect import Effect
from counterfoil.core.errors import CounterfoilError, InvalidInput, LegClosed, Unavailable
from counterfoil.gate.concurrency import await_thread, running_loop
from counterfoil.gate.current import is_inside_effect, outside_run
from counterfoil.gate.declare.catalog import definition_of
from counterfoil.gate.declare.decorator import own_leg
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.leg import Halt, Leg, Ungated
from counterfoil.gate.undo import replays
from counterfoil.gate.undo.steps import Undoing
from counterfoil.store.undoing import undo_lists


def undo(*effects: object) -> list[Effect]:
    """Reverse what this run has sent, or inherited by a fork, newest first.

    Under a `Send`, or in a `@task` that fans out, it covers only that branch. In a tool it leaves out the other tool
    calls of the same message.

    If that message calls the same tool with other arguments, earlier effects could be either call's, so it fails with
    `cannot_undo`. Each undo's parameters are filled by name from the original's arguments. No budget refuses an undo.

    Args:
        effects: Reverse only these, as in `undo(book)`.

    Returns:
        The effects that still stand, because nothing is declared to undo them.

    Raises:
        Declined: An undo was refused. Its original is in the inbox, and the older ones were not tried.
    """
    if running_loop() is not None:
        raise CounterfoilError("undo() would block this event loop. Write `await aundo()`.", code="cannot_undo")
    leg, only = _leg("undo()"), _definitions(effects)
    return leg.undo(only, None) if isinstance(leg, Ungated) else _RunUndo(leg, only, leg.loop).run()


async def aundo(*effects: object) -> list[Effect]:
    """Do what `undo` does, from async code."""
    leg, only = _leg("aundo()"), _definitions(effects)
    if isinstance(leg, Ungated):
        return await await_thread(leg.undo, only, asyncio.get_running_loop())
    call = _RunUndo(leg, only, asyncio.get_running_loop())
    try:
        return await await_thread(call.run)
    except asyncio.CancelledError:
        call.undoing.abandon()
        raise


def _leg(what: str) -> Leg | Ungated:
    if (leg := own_leg()) is None:
        raise outside_run(what)
    if leg.is_inside_effect() if isinstance(leg, Ungated) else is_inside_effect():
        raise CounterfoilError(
            f"{what} was called inside an effect, which makes one outside change. Call it from a node or a plain tool.",
            code="nested_effect",
        )
    return leg


def _definitions(effects: Sequence[object]) -> list[Definition]:
    found = []
    for effect in effects:
        if (definition := definition_of(effect)) is None:
            raise InvalidInput(f"undo() takes the effects to reverse, as in undo(book). Got {effect!r:.80}.")
        if definition.undoes is not None:
            raise InvalidInput(
                f"{definition.name!r} is an undo. Name the effect to reverse, as in undo({definition.undoes.name})."
            )
        found.append(definition)
    return found


class _RunUndo:
    def __init__(self, leg: Leg, only: Sequence[Definition], loop: Loop) -> None:
        """Begin a call. Do so in the caller's own thread, so that calls are numbered in the order of the code."""
        self._leg, self._names = leg, sorted({it.name for it in only})
        name = f"undo({', '.join(self._names)})"
        self._place = leg.host.locate(name)
        self._call, self._reach = f"{name} {self._place.site.ordinal}", self._place.reach()
        self._handling = sys.exception()
        self._place.attempt.relied_on.pop(self._place.strand(), None)
        self.undoing = Undoing(leg, loop, only)

    def run(self) -> list[Effect]:
        leg = self._leg
        try:
            with leg.enter_call():
                return [leg.services.effect_of(row.id) for row in self.undoing.run(self._listed())]
        except Unavailable as error:
            leg.close(error)
            raise LegClosed from None

    def _listed(self) -> list[str]:
        leg, place = self._leg, self._place
        self._require_no_pause()
        if unsteady := place.await_durable() or place.unsteady:
            raise CounterfoilError(
                f"undo() cannot be called here: {unsteady}, so a replay could not be told from a new call. Call it "
                "from the node around this code, or call each undo itself.",
                code="cannot_undo",
            )
        place.note_undo(None, True)
        leg.undos.is_in_use = True  # From the moment that the list is stored, other branches must look for it.
        listed = leg.transact(
            lambda tx: undo_lists.at_site(tx, leg.run, place.site, self._call, self._names, self._reach)
        )
        leg.undos.reach(listed.scope, listed.call, listed)
        faults.reach("undo.listed")
        return listed.effect_ids

    def _require_no_pause(self) -> None:
        """Undo nothing for code that has caught a pause, as `except Exception` does. Its call may yet succeed."""
        leg, place = self._leg, self._place
        if place.attempt.lost_a_call:
            leg.close(Halt.AGAIN)
            raise LegClosed
        if place.attempt.pause is not None:
            leg.deferred_scopes.add(place.site.scope)
            raise place.attempt.pause
        if pause := replays.caught_pause(leg, place, self._handling):
            raise pause
