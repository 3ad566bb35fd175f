"""Keeps a step that runs again from going on as if it had undone nothing, and one that only pauses from undoing."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from counterfoil.core import limits
from counterfoil.core.action import Site
from counterfoil.core.effect import Declined, EffectStatus
from counterfoil.core.errors import Problem, TimedOut
from counterfoil.core.undo import UNDONE
from counterfoil.gate.call.lost_replies import errors_in
from counterfoil.gate.host import CallLocation
from counterfoil.gate.leg import Halt, Leg
from counterfoil.gate.undo.owed import Debt
from counterfoil.store.effects import ledger
from counterfoil.store.schema import EffectRecord, filled
from counterfoil.store.undoing import undo_lists

_POLL = 0.01


class UndoOwed(Exception):
    """Rolls back the admission of a send."""


def caught_pause(leg: Leg, place: CallLocation, handling: BaseException | None) -> BaseException | None:
    """Return the pause that the code around an undo is handling, as `except Exception` does with an `interrupt()`.

    A spent budget that will fail the run only looks like a pause.
    """
    if leg.spent is not None and leg.has_vetoed(place.site):
        return None if leg.failure_for(leg.spent) else leg.veto_here(leg.spent, place)
    errors = () if handling is None else errors_in(handling)
    return next((it for it in errors if isinstance(it, place.pauses)), None)


def is_passing(error: BaseException | None) -> bool:
    """Return whether this is an error that a later attempt may not meet. A recorded outcome comes again."""
    return error is not None and not isinstance(error, Declined | TimedOut)


def answers_error(leg: Leg, original: EffectRecord | None, handling: BaseException | None) -> bool:
    """Return whether the direct call of an undo takes back the run's own effect, for an error that may pass.

    Other direct calls are not owed, since code may ask the service what is left to cancel.
    """
    return is_passing(handling) and original is not None and original.run_id == leg.run.id


def note_handler(leg: Leg, site: Site, original: EffectRecord) -> None:
    """Have later attempts owe the direct call of an undo."""
    debt = Debt(leg.run.thread_id, site.scope, original.id, site.path, [original.id])
    leg.transact(partial(undo_lists.keep, run=leg.run, listed=debt))
    leg.undos.reach(debt.scope, debt.call, debt)


def note_outcome(leg: Leg, site: Site, effect: EffectRecord) -> None:
    """Note a call that was given an undo's outcome, or an effect that its task went on to undo by a direct call."""
    if effect.undoes is not None:
        leg.undos.reach(site.scope, effect.undoes)
    elif effect.status == EffectStatus.UNDONE:
        undo = leg.journal.db.read(partial(ledger.get, effect_id=filled(effect.undone_by)))
        if undo.scope == site.scope and not undo.is_listed:
            leg.undos.owe(Debt(leg.run.thread_id, site.scope, effect.id, site.path, [effect.id]))


def before_send(leg: Leg, site: Site, check: Callable[[], None], *, may_hold: bool) -> None:
    """Give the calls that run beside this one time to come to the undos that are owed, and settle the rest."""
    deadline = time.monotonic() + limits.HOLD_SECONDS * may_hold
    while (debts := leg.undos.above(site)) and time.monotonic() < deadline:
        check()
        leg.sleep(_POLL)
    settle(leg, debts)


def settle(leg: Leg, debts: Sequence[Debt]) -> None:
    """Run the step again as one that has yet to send what it undid. If an earlier step sent that, fail the run."""
    if not debts or leg.closure is not None:
        return
    undone, is_forgotten = leg.transact(partial(undo_lists.start_over, lists=debts))
    if not is_forgotten:
        names = " and ".join(sorted({repr(effect.name) for effect in undone}))
        message = (
            f"An earlier attempt of this step undid {names}. This attempt has not come back to that undo, and would go "
            "on as if nothing had been undone, so it was stopped. Start a new run, or fork from before what was undone."
        )
        leg.close(Problem(UNDONE, message))
    elif undone:
        leg.close(Halt.AGAIN)
    for debt in debts if is_forgotten else ():
        leg.undos.forget(debt)
