"""What stands in for a run in a unit test. It runs bodies at once, and remembers only enough to undo them."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter

from counterfoil.core import limits
from counterfoil.core.action import stored_arguments
from counterfoil.core.effect import Accepted, Applied, Declined, Effect, EffectStatus
from counterfoil.core.errors import InvalidInput, TimedOut
from counterfoil.core.values import as_json
from counterfoil.gate.concurrency import outcome_of, setting
from counterfoil.gate.current import Current, using
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given, Parameters
from counterfoil.gate.leg import Ungated
from counterfoil.gate.waiting.call import signal_value
from counterfoil.graph.execution.refusal import refusal
from counterfoil.store.runs.runs import new_id
from counterfoil.store.schema import filled
from counterfoil.store.waiting.calls import Request

T = TypeVar("T")

Script = Mapping[str, T] | Iterable[tuple[str, T]]
"""A value for each name or, where a name comes more than once, a list of pairs."""

_in_body = ContextVar("counterfoil_in_ungated_body", default=False)


def _queues(script: Script[T]) -> defaultdict[str, deque[T]]:
    queues = defaultdict[str, deque[T]](deque)
    for name, value in script.items() if isinstance(script, Mapping) else script:
        queues[name].append(value)
    return queues


@dataclass
class _Sent:
    definition: Definition
    arguments: dict[str, Any]
    action: str
    """What makes it the same as another call."""
    idempotency_key: str
    result: Any = None
    reference: str | None = None


class UnitLeg(Ungated):
    def __init__(
        self, current: Current, key: str | None, signals: Script[Any], completions: Script[Applied[Any] | Declined]
    ) -> None:
        self._current, self._signals, self._completions = current, _queues(signals), _queues(completions)
        if not all(isinstance(it, Applied | Declined) for each in self._completions.values() for it in each):
            raise InvalidInput("Each of `completions` must be Applied(result) or Declined(message).")
        self.idempotency_key, self._is_key_fixed = key or new_id(), key is not None
        """The block's own, which a lookup reads. The first action has it too."""
        self._keys: dict[tuple[str, str], str] = {}
        self._standing: list[_Sent] = []

    def is_inside_effect(self) -> bool:
        return _in_body.get()

    def call(self, definition: Definition, function: Callable[..., Any], parameters: Parameters, given: Given) -> Any:
        with self._sending(definition, given) as sent:
            sent.result = parameters.call(function, given)
        return sent.result

    async def acall(
        self, definition: Definition, function: Callable[..., Any], parameters: Parameters, given: Given
    ) -> Any:
        with self._sending(definition, given) as sent:
            sent.result = await parameters.call(function, given)
        return sent.result

    @contextmanager
    def _sending(self, definition: Definition, given: Given) -> Iterator[_Sent]:
        action = _action_of(definition, given.arguments)
        fresh = self.idempotency_key if self._is_key_fixed or not self._keys else new_id()
        sent = _Sent(definition, given.arguments, action, self._keys.setdefault((definition.name, action), fresh))
        reverses = definition.undoes.name if definition.undoes else None
        original = next((it for it in self._standing if (it.definition.name, it.action) == (reverses, action)), None)
        undoing = partial(self._read_original, reverses, original) if reverses else None
        try:
            with setting(_in_body, True), using(self._current, sent.idempotency_key, undoing):
                yield sent
        except Accepted as accepted:
            if not self._completions[definition.name]:
                raise
            self._complete(sent, accepted)
        if reverses is None:
            if not any(it.definition is definition and it.action == action for it in self._standing):
                self._standing.append(sent)
        elif original is not None:
            self._standing.remove(original)
            self._renew_keys(original, sent)

    def _complete(self, sent: _Sent, accepted: Accepted) -> None:
        outcome = self._completions[sent.definition.name].popleft()
        if isinstance(outcome, Declined):
            self._renew_keys(sent)
            raise refusal(outcome.message, outcome.code) from None
        sent.result, sent.reference = sent.definition.result.check(outcome.result), str(accepted.reference)

    def _renew_keys(self, *over: _Sent) -> None:
        """Let these actions be done again, by a service that drops repeats of an idempotency key."""
        if not self._is_key_fixed:
            self._keys.update({(it.definition.name, it.action): new_id() for it in over})

    def _read_original(self, name: str, original: _Sent | None) -> Effect:
        if original is None:
            raise Declined(f"No {name!r} with this key was called in this block.", code="nothing_to_undo")
        return self._as_effect(original)

    def _as_effect(self, sent: _Sent) -> Effect:
        now, run = datetime.now(UTC), self._current
        return Effect(
            id=sent.idempotency_key,
            name=sent.definition.name,
            arguments=stored_arguments(sent.arguments),
            status=EffectStatus.COMMITTED,
            result=sent.result,
            error=None,
            key=sent.action if sent.definition.undo else None,
            idempotency_key=sent.idempotency_key,
            reference=sent.reference,
            undoes=None,
            undone_by=None,
            run_id=run.run_id,
            thread=run.thread,
            node="",
            attempts=1,
            amount=None,
            approved_by=(),
            approved_via={},
            policy_hash=run.policy.hash,
            created_at=now,
            updated_at=now,
            summary=None,
            asked=None,
        )

    def undo(self, only: Collection[Definition], loop: Loop) -> list[Effect]:
        listed = [it for it in reversed(self._standing) if not only or it.definition in only]
        for original in listed:
            if (undo := original.definition.undo) is not None:
                function, parameters = filled(undo.body)
                given = parameters.take((), {name: it for name, it in original.arguments.items() if name in parameters})
                with self._sending(undo, given):
                    outcome_of(parameters.call(function, given), loop)
        return [self._as_effect(it) for it in listed if it.definition.undo is None]

    def wait(self, request: Request, type: TypeAdapter[Any] | None) -> Any:
        if request.name is None:
            return None
        while self._signals[request.name]:
            value = as_json(self._signals[request.name].popleft(), "A signal's value", limits.SIGNAL_BYTES)
            with suppress(InvalidInput):  # As in a run, one that does not fit is passed over.
                return signal_value(value, type)
        if request.seconds is None:
            raise AssertionError(f"wait_for({request.name!r}) would wait for good. Give it a value in `signals`.")
        raise TimedOut(f"The signal {request.name!r} had not come in time.")


def _action_of(definition: Definition, arguments: dict[str, Any]) -> str:
    """Return a call's key where an undo needs it. Other keys are left alone, as they may read a context."""
    if definition.undo or definition.undoes:
        return filled(definition.key(arguments, stored_arguments(arguments), None)).text
    return repr(arguments) if definition.is_keyed else new_id()
