"""Asks the service about an unknown or accepted effect. This works from the stored row alone, with or without a leg."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from counterfoil.core import faults
from counterfoil.core.action import idempotency_key
from counterfoil.core.effect import Accepted, Applied, Declined, Ending, NeverApplied, NotSeen
from counterfoil.core.errors import describe
from counterfoil.gate.call import acceptance
from counterfoil.gate.call.lost_replies import trouble_behind
from counterfoil.gate.concurrency import in_thread, outcome_of
from counterfoil.gate.current import Current, using
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.leg import Services
from counterfoil.gate.undo import original
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import after_restore, ledger, receipts
from counterfoil.store.schema import EffectRecord, filled

log = logging.getLogger("counterfoil")

# For an effect with no timeout of its own: a lookup that hangs must not hold up its run or the sweeper.
_LOOKUP_SECONDS = 30.0
# After a restore: how many attempts in a row may have failed without a trace at the service, and how many in all.
# The second only stops a lookup that declines whatever the key.
_UNSEEN_FAILURES, _MOST_FAILURES = 4, 50


class _Finding(NamedTuple):
    key: str
    answer: object
    arguments: dict[str, Any]
    skipped: int = 0


def reconcile(
    services: Services, definition: Definition, effect: EffectRecord, current: Current, loop: Loop
) -> EffectRecord:
    """Ask once, record what was learned, and set when to look again."""
    db, owner = services.heartbeat.db, services.heartbeat.owner
    if definition.lookup is None:
        return db.write(lambda tx: ledger.schedule(tx, effect, again=ledger.may_resend(effect, tx.now)))

    # Read before asking: an answer says nothing of an attempt that ended, or a time that came, after it.
    effect, asked_at = db.read(partial(ledger.get_with_time, effect_id=effect.id))
    current = replace(current, reference=effect.reference)
    settles_at = definition.settle and filled(effect.sent_at) + definition.settle
    spellings = db.read(partial(after_restore.forgotten_keys, effect=effect))
    undoing = original.reader(services, definition, effect.undoes)

    def ask(key: str) -> _Finding:
        with using(current, key, undoing):
            return _Finding(key, *_ask(definition, effect, loop))

    key, answer, arguments, skipped = _search(spellings, ask) if spellings else ask(filled(effect.idempotency_key))
    faults.reach("effect.looked_up")
    if isinstance(answer, Applied):
        with using(current, key, undoing):
            receipt = definition.receipt(answer.result, arguments, services.codec, loop)
        return db.write(partial(_commit, effect=effect, receipt=receipt, key=key, skipped=skipped))
    if isinstance(answer, Declined):
        refusal = (Ending.DECLINED, answer.message, answer.code)
        return db.write(lambda tx: ledger.fail(tx, effect, *refusal, evidence="lookup"))
    if isinstance(answer, Accepted):
        return db.write(partial(_accept, effect=effect, accepted=answer, key=key, skipped=skipped))
    if not ledger.is_sending(effect, owner, asked_at):
        if isinstance(answer, NeverApplied):
            return db.write(lambda tx: ledger.mark_not_applied(tx, effect, evidence="lookup"))
        if isinstance(answer, NotSeen) and settles_at and asked_at >= settles_at:
            return db.write(lambda tx: ledger.mark_not_applied(tx, effect, evidence="settle"))
    return db.write(lambda tx: ledger.schedule(tx, effect, again=True, by=settles_at))


def _search(spellings: list[tuple[str, int]], ask: Callable[[str], _Finding]) -> _Finding:
    """Look up each key that a forgotten attempt may have had. Each failure and undo would have moved it on."""
    found: list[_Finding] = []
    for identity, first in spellings:
        failures, last = first, first + _UNSEEN_FAILURES
        while failures <= min(last, first + _MOST_FAILURES):
            found.append(finding := ask(idempotency_key(identity, failures)))
            if not isinstance(finding.answer, NeverApplied | NotSeen | Declined):
                return finding._replace(skipped=failures - first)
            failures += 1
            if isinstance(finding.answer, Declined):
                last = failures + _UNSEEN_FAILURES
    unsure = (it for it in found if isinstance(it.answer, NotSeen))
    return next(unsure, found[0])


def _commit(tx: Tx, effect: EffectRecord, receipt: ledger.Receipt, key: str, skipped: int) -> EffectRecord:
    if key != effect.idempotency_key:
        ledger.note_key(tx, effect, key, skipped)
    return receipts.record(tx, effect, receipt, evidence="lookup")


def _accept(tx: Tx, effect: EffectRecord, accepted: Accepted, key: str, skipped: int) -> EffectRecord:
    if key != effect.idempotency_key:
        ledger.note_key(tx, effect, key, skipped)
    acceptance.record(tx, effect, [accepted], evidence="lookup")
    return ledger.schedule(tx, effect, again=True)


def _ask(definition: Definition, effect: EffectRecord, loop: Loop) -> tuple[object, dict[str, Any]]:
    lookup, timeout = definition.lookup, max(definition.timeout or 0, _LOOKUP_SECONDS)
    assert lookup is not None
    being_handled = sys.exception()
    try:
        arguments = definition.parameters.restore(effect.arguments)
        value = in_thread(lambda: lookup(arguments)).result(timeout)
        answer = outcome_of(value, loop, timeout)
    except (Declined, Accepted) as raised:
        answer, arguments = raised, {}
    except (Exception, BaseExceptionGroup) as error:
        if accepted := acceptance.acceptances_in(error, being_handled):
            return accepted[0], {}
        log.warning("The lookup of effect %s (%s) failed: %s", effect.id, effect.name, describe(error))
        return None, {}
    if isinstance(answer, Declined) and (
        trouble := trouble_behind(answer, unrelated=being_handled, of_earlier_attempt=True)
    ):
        log.warning("The lookup of effect %s (%s) met %s, which settles nothing.", effect.id, effect.name, trouble.what)
        return None, {}
    if not isinstance(answer, Applied | NeverApplied | NotSeen | Declined | Accepted):
        log.warning(
            "The lookup of %s must return Applied(result), NeverApplied() or NotSeen(). It returned a %s.",
            effect.name,
            type(answer).__name__,
        )
    return answer, arguments
