"""Takes one call of an effect from its arguments to a result, a refusal or a pause.

The gate is synchronous. For an async effect it runs in a thread and only the body runs on the event loop,
so cancelling the caller can interrupt neither a send nor its record.

Three things leave the gate: the result, a `Declined`, and the host's pause. Anything else closes the leg,
because an exception could reach the model as a tool error, and a model that sees an error tries again.
"""

import sys
import threading
import time
from collections.abc import Callable, Set
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from counterfoil.core import faults, likeness, limits
from counterfoil.core.action import NOT_VALID, Action, stored_arguments
from counterfoil.core.budget import Caps, Overspent, Spent
from counterfoil.core.effect import FATAL, OPEN, EffectStatus, Ending
from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import CounterfoilError, InvalidInput, LegClosed, Problem, Unavailable, describe
from counterfoil.core.keys import Key
from counterfoil.gate.call import edited
from counterfoil.gate.call.checks import Checks
from counterfoil.gate.call.delivery import Delivery, OutcomeUnknown
from counterfoil.gate.call.service_question import Asking
from counterfoil.gate.concurrency import running_loop
from counterfoil.gate.current import is_inside_effect, using
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given, Parameters
from counterfoil.gate.leg import Halt, Leg, PausedCall
from counterfoil.gate.undo import original, replays
from counterfoil.gate.undo.branches import Branch
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, read_ahead, undos
from counterfoil.store.effects.admission import Admission, NextAction, admit
from counterfoil.store.effects.calls import RecordedCall
from counterfoil.store.runs import runs
from counterfoil.store.schema import EffectRecord, filled

_HOLD_POLL = 0.01

stand_in: ContextVar[Callable[[Definition], tuple[Definition, Callable[..., Any]]] | None] = ContextVar(
    "counterfoil_stand_in", default=None
)
"""An eval sets this to a function that returns the replacement for an effect and its body."""


class _Leaving(BaseException):
    """Ends a call without a result. It carries what the caller is to get, and the error's code if there is one."""

    def __init__(self, signal: BaseException, code: str | None = None) -> None:
        self.signal, self.code = signal, code


class Call:
    def __init__(
        self,
        leg: Leg,
        definition: Definition,
        function: Callable[..., Any],
        parameters: Parameters,
        loop: Loop,
        *,
        listed: EffectRecord | None = None,
    ) -> None:
        """Begin a call. Do so in the caller's own thread, so that calls are numbered in the order of the code.

        `listed` is the original of an undo that is called from a list. No budget stops such a call.
        """
        if is_inside_effect():
            raise CounterfoilError(
                f"The effect {definition.name!r} was called inside another effect. An effect makes one "
                "outside change: call both from a node or a plain tool instead.",
                code="nested_effect",
            )
        self.leg, self.definition, self.function, self.parameters = leg, definition, function, parameters
        self.loop, self._listed = loop, listed
        self._handling = None if listed else sys.exception()
        self.place = leg.host.locate(definition.name)
        self._earlier_pause = self.place.attempt.pause
        self._park_key = self.place.site.scope, definition.name, self.place.site.ordinal
        self._branch = Branch(leg, self.place, definition)
        self._abandoned = threading.Event()
        self._open_effect: EffectRecord | None = None
        self._in_flight = leg.enter_call()
        self._span = leg.tracer.begin(
            "effect", f"effect {definition.name}", {"counterfoil.effect.name": definition.name}
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = None
        try:
            with self._span.running():
                return self._run(args, kwargs)
        except (_Leaving, Exception) as error:
            leaving = error if isinstance(error, _Leaving) else self._leaving_on(error)
            code = leaving.code
            raise leaving.signal from None
        finally:
            self._span.finish(code)
            self._in_flight.close()

    def _leaving_on(self, error: Exception) -> _Leaving:
        if isinstance(error, Asking):
            return _Leaving(self.leg.ask(error, self.definition.name, self.place))
        if isinstance(error, Unavailable):
            self.leg.close(error)
            return _Leaving(LegClosed())
        # Any other error may come of a veto, met by a model that one of the effect's options called.
        if spent := error.spent if isinstance(error, Overspent) else self._veto():
            return _Leaving(self.leg.veto_here(spent, self.place))
        code = error.code if isinstance(error, CounterfoilError) else "effect_error"
        return self._failure(code, f"The effect {self.definition.name!r} could not be called. {describe(error)}")

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leg, definition, place = self.leg, self.definition, self.place
        leg.services.catalog.add(definition)
        if (replace_effect := stand_in.get()) is not None:
            self.definition, self.function = replace_effect(definition)
        unsteady = place.await_durable() or place.unsteady
        if unsteady and not definition.is_keyed:
            raise InvalidInput(
                f"It has key=None, but {unsteady}, so a replay could not be told from a new call. Give it a key.",
                code="key_required",
            )
        if place.attempt.lost_a_call:  # This may be a retry of it, which only a replay can tell.
            leg.close(Halt.AGAIN)
            raise LegClosed
        self._defer_behind(self._earlier_pause)
        if spent := self._veto():  # It may be acting on a stand-in for what was refused.
            raise Overspent(spent)
        try:
            given = self.parameters.take(args, kwargs)
            stored = stored_arguments(given.arguments)
            given = given.copy()  # The caller may go on changing its own.
            known = self._listed.key if self._listed else place.key
            key = Key(known, known) if known else definition.key(given.copy().arguments, stored, self.loop)
        except InvalidInput as error:
            raise self._refusal(f"{NOT_VALID} {error}", "invalid_arguments") from None
        self._span.add_content("gen_ai.tool.call.arguments", stored)
        leg.paused_calls.pop(self._park_key, None)  # From an earlier attempt of this task.

        if key is not None and self.definition.undoes is not None:
            return self._undo(key, given, stored)
        checks = Checks(leg.current, leg.meter.caps, leg.services.policy, self.definition, self.loop)
        proposal = checks.action(key, given, stored)
        return self._deliver(self._pursue(checks, proposal, given), proposal, given)

    def _undo(self, key: Key, given: Given, stored: dict[str, Any]) -> Any:
        """Find the original, since the rules read it, and go on as any call does. Start again if it has changed."""
        leg, definition = self.leg, self.definition
        if not self._listed and (pause := replays.caught_pause(leg, self.place, self._handling)):
            raise _Leaving(pause)
        asked, caps = original.sought(definition, key, given, stored), Caps() if self._listed else leg.meter.caps
        while True:
            record = self._listed or leg.transact(partial(self._original, action=asked))
            is_owed = replays.answers_error(leg, record, self._handling)
            self.place.note_undo(record, is_owed or self._listed is not None)
            if record is None:
                original.require_same_key(definition, key, given, stored, self.loop)
            elif is_owed:
                replays.note_handler(leg, self.place.site, record)
            found = original.Original(definition, record, is_listed=self._listed is not None)
            with using(leg.current, undoing=original.reader(leg.services, definition, found.id)):
                checks = Checks(leg.current, caps, leg.services.policy, definition, self.loop, found)
                proposal = checks.action(key, given, stored)
                admission = self._pursue(checks, proposal, given)
                if admission.next_action is not NextAction.RECHECK:
                    return self._deliver(admission, proposal, given)

    def _original(self, tx: Tx, action: Action) -> EffectRecord | None:
        recorded = self.leg.recorded[self.place.site.scope, action.name]
        return undos.Pairing.of(RecordedCall(tx, self.leg.run, action, self.place.site, recorded)).original

    def _defer_behind(self, pause: BaseException | None) -> None:
        if pause is not None:  # Code that caught the pause may believe that the action was done.
            self.leg.deferred_scopes.add(self.place.site.scope)
            raise _Leaving(pause)

    def _pursue(self, checks: Checks, proposal: Action, given: Given) -> Admission:
        """Go to the ledger, and send if it says so, until there is something to tell the caller."""
        delivery = Delivery(self.leg, checks, self.function, self.parameters, self._check)
        may_hold = running_loop() is None  # On a loop, its siblings could not run meanwhile.
        asked = proposal, given
        while True:
            allowed = checks.allows(given)
            action = replace(proposal, allowed=allowed, denial=proposal.denial or checks.denial_now(given))
            if spent := self._veto():  # An `approve` rule's error is swallowed.
                raise Overspent(spent)
            faults.reach("effect.starting")
            self._check()
            try:
                admission = self.leg.transact(
                    partial(self._admit, action=action, may_hold=may_hold), partial(self._expect, action=action)
                )
            except replays.UndoOwed:
                replays.before_send(self.leg, self.place.site, self._check, may_hold=running_loop() is None)
                continue
            except Overspent as over:
                if action.edit is None or self.leg.failure_for(over.spent) is None:
                    raise
                proposal, given = edited.refused(*asked, action.edit, over)
                continue
            if admission.next_action is NextAction.REVISE:
                proposal, given = edited.revised(checks, admission.effect, *asked)
                continue
            if admission.next_action is NextAction.HOLD:
                may_hold = self._hold(admission.awaited)
                continue
            if admission.next_action is NextAction.SEEK_UNDO:
                original.presume_undone(self.leg, self.place.site, filled(self.definition.undo), admission.effect)
                continue
            if admission.next_action is NextAction.RECHECK:
                return admission
            if admission.next_action is NextAction.AWAIT_OTHER:
                try:
                    delivery.await_other(admission.effect)
                except OutcomeUnknown as doubt:
                    return Admission(NextAction.AWAIT_OUTCOME, doubt.effect)
                continue
            effect = self._noted(admission).effect
            if admission.next_action is not NextAction.SETTLE:
                self.place.site.fresh.add(effect.id)
            if admission.next_action is NextAction.SEND:
                effect = delivery.send(effect, given)
                if effect.status not in OPEN:
                    return self._noted(Admission(NextAction.DELIVER, effect))
            elif admission.next_action not in (NextAction.AWAIT_OUTCOME, NextAction.SETTLE):
                return admission
            try:
                delivery.see_out(effect, action, given, until_cleared=admission.next_action is NextAction.SETTLE)
            except OutcomeUnknown as doubt:
                return self._noted(Admission(NextAction.AWAIT_OUTCOME, doubt.effect))

    def _hold(self, awaited: Set[str]) -> bool:
        """Wait while sibling calls are accounting for these effects. Return whether they accounted for them all."""
        claimed, left, deadline = self.place.site.claims.effects, set(awaited), 0.0
        faults.reach("effect.held")
        while True:
            self._defer_behind(self.place.attempt.pause)
            found = {id for id in left if id in claimed}
            if found or not deadline:
                deadline = time.monotonic() + limits.HOLD_SECONDS
            left -= found
            if not left or time.monotonic() > deadline:
                return not left
            self._check()
            self.leg.sleep(_HOLD_POLL)

    def _noted(self, admission: Admission) -> Admission:
        """Put the effect's state on the span at once, because a crash test reads its id there during the send."""
        effect = admission.effect
        facts = {
            "id": effect.id,
            "status": effect.status,
            "attempts": effect.attempts,
            "repeat": admission.repeat or None,
            "undoes": effect.undoes,
            "edited": effect.asked is not None or None,
        }
        self._span.attributes.update({f"counterfoil.effect.{name}": value for name, value in facts.items()})
        return admission

    def _veto(self) -> Spent | None:
        leg = self.leg
        return leg.spent if leg.spent is not None and not self._listed and leg.has_vetoed(self.place.site) else None

    def _expect(self, tx: Tx, action: Action) -> None:
        leg, site = self.leg, self.place.site
        read_ahead.with_fence(tx, leg.run, leg.current.thread, action, site, leg.recorded[site.scope, action.name])

    def _admit(self, tx: Tx, action: Action, may_hold: bool) -> Admission:
        leg, site = self.leg, self.place.site
        recorded, action = leg.recorded[site.scope, action.name], self._branch.checked(tx, action)
        admission = admit(tx, leg.run, action, site, leg.services.heartbeat.owner, recorded, may_hold=may_hold)
        is_new = admission.next_action is NextAction.SEND and action.reversal is None
        if is_new and leg.undos.is_in_use and leg.undos.above(site):
            raise replays.UndoOwed
        if admission.next_action in (NextAction.SEND, NextAction.AWAIT_OUTCOME, NextAction.SETTLE):
            self._open_effect = admission.effect
        if self._abandoned.is_set():  # Checked after that is noted, so that one side always sees the other.
            raise LegClosed
        return admission

    def abandon(self) -> None:
        """Note that the caller was cancelled. An unsent effect is never sent, and a sent one is no failure."""
        self._abandoned.set()
        if (effect := self._open_effect) is not None:
            self.place.attempt.lost_a_call = True
            self.leg.paused_calls[self._park_key] = PausedCall(
                effect.id, effect.id, effect.name, self.place.site, is_lost=True
            )

    def _check(self) -> None:
        self.leg.check()
        if self._abandoned.is_set():
            raise LegClosed

    def _deliver(self, admission: Admission, action: Action, given: Given) -> Any:
        effect, name = admission.effect, self.definition.name
        replays.note_outcome(self.leg, self.place.site, effect)
        self._branch.note_result(effect)
        if admission.next_action is NextAction.AWAIT_OUTCOME:
            status = "accepted" if effect.status == EffectStatus.ACCEPTED else "unknown"
            raise self._pause(effect, effect.id, {status: effect.id, "effect": effect.name})
        if admission.approval is not None:
            faults.reach("effect.proposed")
            value = {"approval": admission.approval.id, "effect": name, "arguments": effect.arguments}
            raise self._pause(effect, admission.approval.id, value)
        if admission.next_action is NextAction.DENY:
            raise self._refusal(ledger.DENIAL, Ending.DENIED)
        if admission.next_action is NextAction.GIVE_UP:
            last = effect.problem.message
            raise self._failure("refused_repeatedly", f"{name!r} was asked for again after several refusals. {last}")
        if admission.next_action is NextAction.KEEPS_CHANGING:
            raise self._keeps_changing(effect, action)
        if effect.ending in FATAL:
            raise self._failure(effect.problem.code, f"The effect {name!r} failed: {effect.problem.message}")
        note = edited.note_on(effect, action)
        if effect.ending is not None:
            raise self._refusal(" ".join(filter(None, (effect.problem.message, note))), effect.problem.code)
        if effect.erased_at is not None:
            since = "is no longer kept" if effect.is_stub else "has been erased"
            raise self._refusal(f"This action was already done, so it was not done again. Its result {since}.", ERASED)
        if note is not None:
            if admission.repeat and self.definition.has_authorize and not self._may_see(effect):
                raise self._conflict(effect)
            self.place.attempt.edits.append(note)
        if not effect.has_arguments(action.arguments_digest):
            if not admission.reworded:
                raise self._conflict(effect)
            self.place.attempt.reworded.append((name, effect.arguments if self._may_see(effect) else None))
        if admission.repeat:
            self.place.attempt.repeats.append(name)
        result, is_own_thread = self._result(effect, given), effect.thread_id == self.leg.run.thread_id
        if is_own_thread and not admission.repeat:
            return result
        return self.leg.services.codec.for_repeat(result, self.place.tool_call_id, is_own_thread=is_own_thread)

    def _result(self, effect: EffectRecord, given: Given) -> Any:
        try:
            result = self.definition.result.load(effect.result, effect.packed_result, self.leg.services.codec)
            # A flaw is checked anew, so that `retry` goes on once the type or `verify` has been put right.
            flaw = (effect.error or effect.unverified) and self.definition.flaw_in(
                result, edited.as_sent(self.definition, effect, given).arguments, self.loop
            )
        except InvalidInput as error:
            flaw = effect.problem.message if effect.error else error.message
        if flaw:
            if not effect.error:
                self.leg.services.heartbeat.db.write(partial(ledger.note_flaw, effect=effect, flaw=str(flaw)))
            raise self._failure(
                "contract",
                f"The effect {effect.name!r} was carried out, but its result cannot be used. {flaw} "
                f"Fix the code or resolve effect {effect.id} with the right result, then retry. It is not sent again.",
            )
        return result

    def _may_see(self, effect: EffectRecord) -> bool:
        """Return whether the caller may be told an effect's arguments. Another user's need `authorize` to say so."""
        leg = self.leg
        if not self.definition.has_authorize:
            if effect.thread_id == leg.run.thread_id:
                return True
            return bool(
                leg.services.heartbeat.db.read(lambda tx: runs.get(tx, effect.run_id)).requester == leg.run.requester
            )
        try:
            return self.definition.allows(leg.current.principal, self.parameters.restore(effect.arguments), self.loop)
        except InvalidInput:
            return False

    def _conflict(self, effect: EffectRecord) -> _Leaving:
        return self._refusal(
            "This action was already done with other arguments, so this call was not carried out."
            + (f" What was done: {effect.name} with {effect.arguments}." if self._may_see(effect) else ""),
            "key_conflict",
        )

    def _keeps_changing(self, proposal: EffectRecord, action: Action) -> _Leaving:
        changed = likeness.names_of(likeness.differences(proposal.arguments, action.arguments))
        what = " and ".join(map(repr, changed[:5])) or "key"
        return self._failure(
            "arguments_keep_changing",
            f"The {what} of {action.name!r} changes each time its node runs, so no approval can be used, and it was "
            "not sent. Work it out in an earlier node or in a @task, where it is saved, or inside the effect's body. "
            "Then retry the run.",
        )

    def _pause(self, effect: EffectRecord, interrupt_id: str, value: dict[str, Any]) -> _Leaving:
        if self._abandoned.is_set():
            return _Leaving(LegClosed())
        return _Leaving(
            self.leg.pause_call(PausedCall(effect.id, interrupt_id, effect.name, self.place.site), self.place, value)
        )

    def _refusal(self, message: str, code: str) -> _Leaving:
        return _Leaving(self.leg.host.refusal(message, str(code)), str(code))

    def _failure(self, code: str, message: str) -> _Leaving:
        self.leg.close(Problem(str(code), message))
        return _Leaving(LegClosed(), str(code))
