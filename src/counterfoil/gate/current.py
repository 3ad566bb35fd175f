"""Tells running code about its run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from counterfoil.core.effect import Effect
from counterfoil.core.errors import CounterfoilError
from counterfoil.core.principal import Principal
from counterfoil.gate.concurrency import setting
from counterfoil.policy.document import Policy


@dataclass(frozen=True)
class Current:
    principal: Principal
    """Who asked for the run. Not whoever approved or resumed it."""
    run_id: str
    request_id: str | None
    thread: str
    context: Any
    policy: Policy
    """The policy with which the run began."""
    reference: str | None = field(default=None, kw_only=True)
    """In a lookup, the reference under which the service accepted the effect. None if that is not on record."""
    _idempotency_key: str | None = field(default=None, repr=False)
    _undoing: Callable[[], Effect] | None = field(default=None, repr=False, compare=False)
    _requests: set[Any] = field(default_factory=set, init=False, repr=False, compare=False)

    @property
    def idempotency_key(self) -> str:
        """Return the key to give the service. It is the same on every attempt of one effect."""
        if self._idempotency_key is None:
            raise CounterfoilError(
                "current().idempotency_key exists only inside an effect's body or its lookup.", code="outside_effect"
            )
        return self._idempotency_key

    @property
    def undoing(self) -> Effect:
        """Return the effect that this one reverses. Raises `Declined` if the ledger has none."""
        if self._undoing is None:
            raise CounterfoilError(
                "current().undoing exists only in the code of an effect that has `undoes=`.", code="outside_effect"
            )
        return self._undoing()


_current: ContextVar[Current | None] = ContextVar("counterfoil_current", default=None)
on_read: ContextVar[Callable[[], None]] = ContextVar("counterfoil_current_on_read", default=lambda: None)
"""This is called whenever code reads `current()`, whose results may then be personal."""


def current() -> Current:
    """Return the run that this code is part of."""
    found = _current.get()
    if found is None:
        raise outside_run("current()")
    on_read.get()()
    return found


def outside_run(what: str) -> CounterfoilError:
    return CounterfoilError(
        f"{what} was called outside a Counterfoil run. Run the graph with App(graph).start(...), "
        "`counterfoil run` or `counterfoil serve` instead of graph.invoke. In a unit test, use "
        "`with counterfoil.testing.ungated():`. In a thread of your own, use contextvars.copy_context().run. "
        "Another process cannot take part in a run: return its results, and call the effect from the node.",
        code="outside_run",
    )


def using(
    value: Current, idempotency_key: str | None = None, undoing: Callable[[], Effect] | None = None
) -> AbstractContextManager[None]:
    return setting(_current, replace(value, _idempotency_key=idempotency_key, _undoing=undoing))


def requests_of_effect() -> set[Any]:
    """Return the set in which this attempt of an effect counts its requests to its own server."""
    return current()._requests


def run_id_here() -> str | None:
    return None if (found := _current.get()) is None else found.run_id


def is_in_run() -> bool:
    return _current.get() is not None


def is_inside_effect() -> bool:
    return (found := _current.get()) is not None and found._idempotency_key is not None
