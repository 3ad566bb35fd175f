"""Asking the service about an unknown effect. This works from the stored row alone, with or without a leg."""

import logging
from functools import partial
from typing import Any

from counterfoil.core import faults
from counterfoil.core.effect import Applied, Declined, Ending, NeverApplied, NotSeen
from counterfoil.core.errors import describe
from counterfoil.gate.current import Current, using
from counterfoil.gate.definition import Definition, Loop
from counterfoil.gate.leg import Services
from counterfoil.gate.running import in_thread, outcome_of
from counterfoil.store import ledger
from counterfoil.store.transaction import Row

log = logging.getLogger("counterfoil")

# For an effect with no timeout of its own: a lookup that hangs must not hold up its run or the sweeper.
_LOOKUP_SECONDS = 30.0


def reconcile(services: Services, definition: Definition, effect: Row, current: Current, loop: Loop) -> Row:
    """Ask once, record what was learned, and set when to look again."""
    db, owner = services.keeper.db, services.keeper.owner
    if definition.lookup is None:
        return db.write(lambda tx: ledger.schedule(tx, effect, again=ledger.may_resend(effect, tx.now)))

    # Read before asking: an answer says nothing of an attempt that ended, or a time that came, after it.
    effect, asked_at = db.read(partial(ledger.get_with_time, effect_id=effect.id))
    settles_at = definition.settle and effect.sent_at + definition.settle
    with using(current, effect.idempotency_key):
        answer, arguments = _ask(definition, effect, loop)
        faults.reach("effect.looked_up")
        if isinstance(answer, Applied):
            receipt = definition.receipt(answer.result, arguments, services.codec, loop)
            return db.write(partial(ledger.commit, effect=effect, receipt=receipt, evidence="lookup"))
    if isinstance(answer, Declined):
        refusal = (Ending.DECLINED, answer.message, answer.code)
        return db.write(lambda tx: ledger.fail(tx, effect, *refusal, evidence="lookup"))
    if not ledger.is_sending(effect, owner, asked_at):
        if isinstance(answer, NeverApplied):
            return db.write(lambda tx: ledger.clear(tx, effect, evidence="lookup"))
        if isinstance(answer, NotSeen) and settles_at and asked_at >= settles_at:
            return db.write(lambda tx: ledger.clear(tx, effect, evidence="settle"))
    return db.write(lambda tx: ledger.schedule(tx, effect, again=True, by=settles_at))


def _ask(definition: Definition, effect: Row, loop: Loop) -> tuple[object, dict[str, Any]]:
    lookup, timeout = definition.lookup, max(definition.timeout or 0, _LOOKUP_SECONDS)
    assert lookup is not None
    try:
        arguments = definition.parameters.restore(effect.arguments)
        value = in_thread(lambda: lookup(arguments)).result(timeout)
        answer = outcome_of(value, loop, timeout)
    except Declined as declined:
        return declined, {}
    except Exception as error:
        log.warning("The lookup of effect %s (%s) failed: %s", effect.id, effect.name, describe(error))
        return None, {}
    if not isinstance(answer, Applied | NeverApplied | NotSeen | Declined):
        log.warning(
            "The lookup of %s must return Applied(result), NeverApplied() or NotSeen(). It returned a %s.",
            effect.name,
            type(answer).__name__,
        )
    return answer, arguments
