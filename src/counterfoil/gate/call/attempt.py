"""Runs an effect's body once its start is on record, and records how it went."""

import sys
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from counterfoil.core import faults
from counterfoil.core.effect import OPEN, Accepted, Declined, EffectStatus, Ending, Failed, NotSent
from counterfoil.core.errors import CounterfoilError, describe
from counterfoil.gate.call import acceptance
from counterfoil.gate.call.lost_replies import trouble_behind
from counterfoil.gate.call.service_question import Asking
from counterfoil.gate.concurrency import in_thread, outcome_of
from counterfoil.gate.current import using
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.leg import Leg
from counterfoil.gate.undo import original
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, receipts
from counterfoil.store.runs import runs
from counterfoil.store.schema import EffectRecord

# An async body is cancelled at its timeout. This lets it say so, before it is taken to be still running.
_UNWIND = 0.05


def send(
    leg: Leg,
    definition: Definition,
    effect: EffectRecord,
    body: Callable[[], Any],
    arguments: dict[str, Any],
    *,
    loop: Loop,
    after_doubt: bool,
    on_not_sent: Callable[[str], object],
) -> EffectRecord:
    """Run an effect's body once, and record the outcome.

    `after_doubt` says that an earlier attempt may have been applied, so this one's failure settles nothing.
    """
    heartbeat, timeout = leg.services.heartbeat, definition.timeout

    def judge(error: BaseException, unrelated: BaseException | None) -> Callable[[Tx], EffectRecord]:
        if accepted := acceptance.acceptances_in(error, unrelated):
            return lambda tx: acceptance.record(tx, effect, accepted)
        message = describe(error)
        if isinstance(error, Asking) and (error.covers_earlier_attempts or not after_doubt):
            return lambda tx: ledger.mark_not_applied(tx, effect, ours=True, evidence="question")
        is_explicit = isinstance(error, Declined | NotSent | Failed)
        if is_explicit or isinstance(error, definition.declines):
            trouble = trouble_behind(error, unrelated=unrelated, of_earlier_attempt=after_doubt)
            # The body may say that nothing was sent for want of a connection. A listed type is only ever an answer.
            if trouble and (trouble.may_have_arrived or after_doubt or not is_explicit):
                doubt = f"{trouble.what} is no answer, so the service may have acted. {message}"
                return lambda tx: ledger.mark_unknown(tx, effect, doubt)
        if isinstance(error, Declined):
            return lambda tx: ledger.fail(tx, effect, Ending.DECLINED, message, error.code)
        if isinstance(error, NotSent | Failed):
            if after_doubt:
                return lambda tx: ledger.mark_unknown(tx, effect, message)
            if isinstance(error, NotSent):
                on_not_sent(message)
                return lambda tx: ledger.mark_not_applied(tx, effect, ours=True, evidence="not_sent", message=message)
            return lambda tx: ledger.fail(tx, effect, Ending.FAILED, message, error.code)
        # On a resend, a listed type may also cover "that key is still in progress".
        if isinstance(error, definition.declines) and not after_doubt:
            code = error.code if isinstance(error, CounterfoilError) else type(error).__name__
            return lambda tx: ledger.fail(tx, effect, Ending.DECLINED, str(error)[:2000] or code, code)
        return lambda tx: ledger.mark_unknown(tx, effect, message)

    def attempt() -> EffectRecord:
        being_handled, undoing = sys.exception(), original.reader(leg.services, definition, effect.undoes)
        acceptance.keep_from_retries()
        with heartbeat.sending(effect.id), using(leg.current, effect.idempotency_key, undoing):
            faults.reach("effect.started")
            try:
                value = outcome_of(body(), loop, timeout)
                if isinstance(value, Accepted):  # Taken for a result, it would commit what may yet be declined.
                    raise value
            except BaseException as error:
                faults.reach("effect.sent")
                recorded = heartbeat.db.write(judge(error, being_handled))
                if isinstance(error, KeyboardInterrupt) or (isinstance(error, Asking) and _awaits_answer(recorded)):
                    raise
            else:
                faults.reach("effect.sent")
                receipt = definition.receipt(value, arguments, leg.services.codec, loop)
                recorded = heartbeat.db.write(lambda tx: commit(tx, receipt))
        faults.reach("effect.accepted" if recorded.status == EffectStatus.ACCEPTED else "effect.recorded")
        if recorded.undoes is not None and recorded.status == EffectStatus.COMMITTED:
            faults.reach("effect.undone")
        return recorded

    def commit(tx: Tx, receipt: ledger.Receipt) -> EffectRecord:
        committed = receipts.record(tx, effect, receipt)
        if leg.run.recoveries:
            runs.note_progress(tx, leg.run.id)
        return committed

    if timeout is None:
        return attempt()
    # A thread cannot be stopped, so an attempt that overruns goes on, and records its own late outcome.
    running = in_thread(attempt)
    if wait([running], timeout + _UNWIND).done:
        return running.result()
    message = f"It did not finish within {timeout:g} s."
    return heartbeat.db.write(lambda tx: ledger.mark_unknown(tx, effect, message, still_running=True))


def _awaits_answer(effect: EffectRecord) -> bool:
    return bool(effect.known_not_applied and effect.status in OPEN)
