"""Takes one call of `sleep` or `wait_for` to its outcome, or to a pause.

Like an effect's call it is synchronous, and runs in a thread for async code.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter, ValidationError

from counterfoil.core import faults
from counterfoil.core.action import Claims
from counterfoil.core.errors import InvalidInput, LegClosed, Problem, TimedOut, Unavailable, describe
from counterfoil.core.run import WaitKind
from counterfoil.core.values import moment
from counterfoil.gate.declare.parameters import summarise
from counterfoil.gate.host import CallLocation
from counterfoil.gate.leg import Leg, PausedCall
from counterfoil.gate.waiting.matching import Earlier, Origin
from counterfoil.store.schema import SignalRecord, WaitCallStatus, filled
from counterfoil.store.waiting import calls
from counterfoil.store.waiting.calls import Progress, Request

NO_RACE = (
    "Waits cannot be raced. For a signal or a deadline, write one `await_for(name, timeout=...)`. For either of two "
    "messages, send both under one name, and wait with `type=Paid | Cancelled`."
)
# Past this many calls behind a pause, the code is catching it in a loop that will never end.
_DEFERRALS = 8
# An attempt has one `Claims` for each name that it calls.
_earlier: WeakKeyDictionary[Claims, Earlier] = WeakKeyDictionary()


class WaitCall:
    def __init__(
        self, leg: Leg, request: Request, origin: Callable[[CallLocation], Origin], type: TypeAdapter[Any] | None
    ) -> None:
        """Begin a call. Do so in the caller's own thread, so that calls are numbered in the order of the code."""
        self._leg, self._request, self._type = leg, request, type
        self._name = "sleep()" if request.name is None else f"wait_for({request.name!r})"
        self._place = leg.host.locate(self._name)
        self._earlier_pause = self._place.attempt.pause
        self._origin = origin(self._place)
        self._earlier = _earlier.setdefault(self._place.site.claims, Earlier())
        self._in_flight = leg.enter_call()

    def run(self) -> Any:
        """Return the signal's value, or None for a timer. Raise `TimedOut`, or the host's pause."""
        try:
            return self._run()
        except Unavailable as error:
            self._leg.close(error)
            raise LegClosed from None
        finally:
            self._in_flight.close()

    def _run(self) -> Any:
        leg, place, site = self._leg, self._place, self._place.site
        if not place.can_pause:
            why = "Its graph was invoked with a thread_id of its own, and so cannot pause. Invoke it without one."
            raise fail(leg, "cannot_wait", f"{self._name} was refused. {why}")
        place.await_durable()
        if self._earlier_pause is not None and self._origin.branch is None:  # This code has caught a pause.
            if next(self._earlier.deferrals) >= _DEFERRALS:
                cure = "Let langgraph.errors.GraphInterrupt through any `except Exception`, then retry the run."
                raise fail(
                    leg, "pause_swallowed", f"A loop in {site.node!r} keeps catching the pause of {self._name}. {cure}"
                )
            leg.deferred_scopes.add(site.scope)
            raise self._earlier_pause
        leg.check()
        leg.paused_calls.pop((site.scope, self._name, site.ordinal), None)  # From an earlier attempt of this task.
        progress = self._pursue()
        call = progress.call
        if call.status == WaitCallStatus.PENDING:
            paused = PausedCall(None, call.id, self._name, site, wait_id=call.id)
            raise leg.pause_call(paused, place, {"wait": call.id, "kind": call.kind.value})
        if progress.signal is not None:
            return self._received(progress.signal)
        if call.kind == WaitKind.SIGNAL:
            raise TimedOut(
                f"The signal {call.name!r} had not come by {moment(filled(call.deadline)):%Y-%m-%d %H:%M:%S} UTC."
            )
        return None

    def _pursue(self) -> Progress:
        """Find or begin the wait, and take it as far as it can go now."""
        leg, run, request, origin, site = self._leg, self._leg.run, self._request, self._origin, self._place.site
        db = leg.journal.db
        asked = db.encryption.digest(
            repr((origin.branch, *((request.seconds, request.until) if request.name is None else ())))
        )
        read = partial(db.read, partial(calls.in_scope, thread_id=run.thread_id, scope=site.scope, request=request))
        earlier = self._earlier.claim(origin, asked, site.ordinal, read)
        if earlier is None:
            fits = partial(origin.may_have_made, asked=asked)
            progress = leg.transact(
                lambda tx: (
                    calls.take_over(tx, run, request, site, fits)
                    or calls.begin(tx, run, request, site, list(origin.lines), asked)
                )
            )
            faults.reach("wait.begun")
        elif earlier.call.status == WaitCallStatus.PENDING:
            progress = leg.transact(partial(calls.advance, run=run, call_id=earlier.call.id))
        else:
            return earlier
        progress = self._take_signal(progress)
        if progress.call.status == WaitCallStatus.RECEIVED:
            faults.reach("signal.used")
        elif progress.call.status == WaitCallStatus.ELAPSED and request.kind == WaitKind.TIMER:
            faults.reach("timer.fired")
        return progress

    def _take_signal(self, progress: Progress) -> Progress:
        """Try the signals that are offered, until one fits. Its type is user code, which no transaction may run."""
        unfit: set[str] = set()
        while progress.call.status == WaitCallStatus.PENDING and progress.signal is not None:
            try:
                signal_value(progress.signal.value, self._type)
                settle = partial(calls.use)
            except InvalidInput as error:
                unfit.add(progress.signal.id)
                settle = partial(calls.refuse, why=error.message)
            progress = self._leg.transact(partial(settle, run=self._leg.run, offer=progress, unfit=unfit))
        return progress

    def _received(self, signal: SignalRecord) -> Any:
        try:
            return signal_value(signal.value, self._type)
        except InvalidInput as error:
            cure = "Put the type right, then retry the run."
            raise fail(self._leg, "contract", f"{self._name} had its signal already. {error} {cure}") from None


def signal_value(value: Any, type: TypeAdapter[Any] | None) -> Any:
    """Return a signal's JSON value as the type that is waited for. Raise `InvalidInput` if it does not fit."""
    if type is None:
        return value
    try:
        return type.validate_json(json.dumps(value), by_alias=True, by_name=True)
    except Exception as error:  # A validator that trips over a bad value must not jam the wait.
        why = summarise(error) if isinstance(error, ValidationError) else describe(error)
        raise InvalidInput(f"Its value is not of the type that is waited for ({why}).") from None


def fail(leg: Leg, code: str, message: str) -> LegClosed:
    """Fail the run, and return what to raise. Code that caught an ordinary error would go on as if it had waited."""
    leg.close(Problem(code, message))
    return LegClosed()
