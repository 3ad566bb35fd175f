"""Takes an admitted effect to an outcome: sends it, waits for another sender, looks it up, and sends it again.

A resend inside a `dedupe_window` does not show what became of the first attempt. So only a result or an explicit
`Declined` ends the effect then: `Failed`, `NotSent` and the types in `declines` leave it unknown.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from counterfoil.core import limits
from counterfoil.core.action import Action
from counterfoil.core.effect import OPEN, EffectStatus, Ending
from counterfoil.gate.call import edited
from counterfoil.gate.call.attempt import send
from counterfoil.gate.call.checks import Checks
from counterfoil.gate.call.reconcile import reconcile
from counterfoil.gate.concurrency import LONGEST_BLOCK, is_current
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.declare.parameters import Given, Parameters
from counterfoil.gate.leg import Leg
from counterfoil.store.effects import ledger
from counterfoil.store.schema import EffectRecord

_FIRST_BACKOFF = 0.1  # Doubling, so that all the sends of one call are over in about two seconds.
_LONGEST_POLL = 0.1  # While another caller is sending the same action.


class OutcomeUnknown(Exception):
    """The effect is still open, and this call can do no more about it."""

    def __init__(self, effect: EffectRecord) -> None:
        self.effect = effect


class Delivery:
    def __init__(
        self, leg: Leg, checks: Checks, function: Callable[..., Any], parameters: Parameters, check: Callable[[], None]
    ) -> None:
        """Prepare to send one call. `check` raises once the call may start nothing more."""
        self._checks, self._function, self._parameters, self._check = checks, function, parameters, check
        self._leg, self._definition, self._loop = leg, checks.definition, checks.loop
        self._db, self._owner = self._leg.services.heartbeat.db, self._leg.services.heartbeat.owner
        self._why_not_sent: list[str] = []

    def send(self, effect: EffectRecord, given: Given, *, after_doubt: bool = False) -> EffectRecord:
        body = partial(self._parameters.call, self._function, given.copy())
        attempt = partial(send, self._leg, self._definition, effect, body, given.arguments, loop=self._loop)
        return attempt(after_doubt=after_doubt, on_not_sent=self._why_not_sent.append)

    def see_out(self, effect: EffectRecord, action: Action, given: Given, *, until_cleared: bool = False) -> None:
        """Return once an open effect has an outcome, or raise `OutcomeUnknown`.

        With `until_cleared`, it is enough to know that it was never applied, and it is then not sent again.
        """
        sends, asked = 1, False
        while (effect := self._await_sender(effect)).status in OPEN:
            if not effect.known_not_applied and not asked:
                effect, asked = self._reconcile(effect, self._definition), True
                continue
            if until_cleared and effect.known_not_applied:
                if effect.sender is not None:
                    raise OutcomeUnknown(effect)
                return
            if effect.run_id != self._leg.run.id:  # Only the run that was authorised to send it may send it again.
                raise OutcomeUnknown(effect)
            if sends >= limits.SENDS:
                if not effect.known_not_applied:
                    raise OutcomeUnknown(effect)
                ending = Ending.NOT_SENT if effect.status == EffectStatus.STARTED else Ending.NEVER_APPLIED
                message = " ".join([f"It did not get through in {effect.attempts} attempts.", *self._why_not_sent[-1:]])
                self._db.write(partial(ledger.fail, seen=effect, ending=ending, message=message))
                return
            resent = self._resend(effect, action, given, backoff=_FIRST_BACKOFF * 2 ** (sends - 1))
            if resent is None:
                latest = self._db.read(partial(ledger.get, effect_id=effect.id))
                if _state(latest) == _state(effect):
                    raise OutcomeUnknown(effect)
                effect = latest
            else:
                effect, sends, asked = resent, sends + 1, False

    def await_other(self, effect: EffectRecord) -> None:
        """Return once the call's original, or an undo of its key, has an outcome. Otherwise raise `OutcomeUnknown`."""
        other = self._definition.undoes or self._definition.undo
        deadline = time.monotonic() + limits.HOLD_SECONDS
        effect = self._await_sender(effect)
        if other is not None and other.name == effect.name and not effect.known_not_applied:
            effect = self._reconcile(effect, other)
        if effect.status not in OPEN:
            return
        if not effect.known_not_applied or effect.sender is not None or effect.run_id != self._leg.run.id:
            raise OutcomeUnknown(effect)
        # Its own call is about to send it again, unless that no longer comes. Then nothing else would end it.
        while _state(self._db.read(partial(ledger.get, effect_id=effect.id))) == _state(effect):
            if time.monotonic() > deadline:
                message = "It was never applied, and its call did not come back."
                self._db.write(partial(ledger.fail, seen=effect, ending=Ending.DROPPED, message=message))
            self._leg.sleep(_LONGEST_POLL)

    def _reconcile(self, effect: EffectRecord, definition: Definition) -> EffectRecord:
        """Look up an unknown effect as the run that sent it, since another run could search the wrong account."""
        leg, is_ours = self._leg, effect.run_id == self._leg.run.id
        # The sweeper looks up an accepted one, unless its code exists only inside the node.
        is_transient = definition.is_transient
        is_wanted = effect.status == EffectStatus.UNKNOWN or (effect.status == EffectStatus.ACCEPTED and is_transient)
        if not is_wanted or (is_transient and not is_ours):
            return effect
        current = leg.current if is_ours else leg.services.current_of(effect.run_id)
        return reconcile(leg.services, definition, effect, current, self._loop)

    def _await_sender(self, effect: EffectRecord) -> EffectRecord:
        """Wait out an attempt that is in flight and within its time."""
        delay = 0.005
        deadline = time.monotonic() + (LONGEST_BLOCK if is_current(self._leg.loop) else math.inf)
        while effect.status in OPEN and effect.sender is not None:
            if time.monotonic() > deadline:
                raise OutcomeUnknown(effect)
            effect, now = self._db.read(partial(ledger.get_with_time, effect_id=effect.id))
            if not ledger.is_sending(effect, self._owner, now):
                return self._db.write(partial(ledger.mark_unknown_if_deserted, seen=effect, owner=self._owner))
            if effect.status == EffectStatus.UNKNOWN:
                break
            self._check()
            self._leg.sleep(delay)
            delay = min(delay * 2, _LONGEST_POLL)
        return effect

    def _resend(self, effect: EffectRecord, action: Action, given: Given, backoff: float) -> EffectRecord | None:
        if not self._db.read(lambda tx: ledger.may_resend(effect, tx.now)):
            return None
        self._leg.sleep(backoff)
        if effect.arguments_digest != action.arguments_digest:  # What goes again is what went before.
            given = Given(self._parameters.restore(effect.arguments), given.injected)
        else:
            given = edited.as_sent(self._definition, effect, given)
        denial = self._checks.denial_now(given) if self._checks.allows(given) else ledger.DENIAL
        self._check()
        started = self._leg.transact(partial(ledger.resend_if_safe, seen=effect, owner=self._owner, denial=denial))
        return None if started is None else self.send(started, given, after_doubt=not effect.known_not_applied)


def _state(effect: EffectRecord) -> tuple[Any, ...]:
    return effect.status, effect.attempts, effect.known_not_applied
