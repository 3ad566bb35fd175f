"""One stretch of a run under one lease, as the gate sees it."""

import threading
import time
from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter

from counterfoil.core.action import Site
from counterfoil.core.budget import Overspent, Spent
from counterfoil.core.effect import Effect
from counterfoil.core.errors import LegClosed, Problem, Unavailable
from counterfoil.gate.call.service_question import Asking
from counterfoil.gate.concurrency import setting
from counterfoil.gate.current import Current
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given, Parameters
from counterfoil.gate.declare.results import Codec
from counterfoil.gate.host import CallLocation, Host
from counterfoil.gate.undo.owed import OwedUndos
from counterfoil.gate.usage.budget_meter import Meter
from counterfoil.gate.usage.span_recorder import Tracer
from counterfoil.policy.source import Source
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects.calls import Recorded
from counterfoil.store.runs.heartbeat import Heartbeat
from counterfoil.store.runs.journal import Expect, Journal
from counterfoil.store.schema import RunRecord
from counterfoil.store.undoing import undo_lists
from counterfoil.store.waiting.calls import Request

T = TypeVar("T")

BUDGET_PAUSE = "0" * 32
"""The id of the interrupt with which a spent budget stops a task."""
# Room for retries and fallbacks, each of which is refused in turn. Past it, the code is ignoring the refusal.
_VETOES = 8


class Halt(Enum):
    OVER = auto()  # The graph came to a stop by itself.
    PARKED = auto()  # A call had to wait where the host cannot pause.
    HANDED_BACK = auto()  # The process is shutting down.
    AGAIN = auto()  # The open step has to be run again, from its checkpoint.


# A Problem fails the run. An exception means that the lease or the database is gone.
Closure = Halt | Problem | Spent | BaseException


@dataclass(frozen=True)
class PausedCall:
    effect_id: str | None
    """This is None if the call waits for an answer to a question, a timer or a signal."""
    interrupt_id: str
    name: str
    site: Site
    is_lost: bool = False
    """Its caller was cancelled while the effect was in flight, and has not heard the outcome."""
    asking: Asking | None = None
    wait_id: str | None = None
    """Set for a call of `sleep` or `wait_for`."""


@dataclass(frozen=True)
class Services:
    heartbeat: Heartbeat
    catalog: Catalog
    codec: Codec
    current_of: Callable[[str], Current]
    """What `current()` gives in the run that has this id."""
    effect_of: Callable[[str], Effect]
    policy: Source
    traces_content: bool


@dataclass
class Leg:
    run: RunRecord
    current: Current
    journal: Journal
    services: Services
    loop: AbstractEventLoop
    meter: Meter
    host: Host = field(init=False)
    tracer: Tracer = field(init=False)
    undos: OwedUndos = field(init=False)
    closure: Closure | None = None
    on_close: Callable[[], object] = lambda: None
    paused_calls: dict[tuple[str, str, int], PausedCall] = field(default_factory=dict)
    """The calls that are waiting, by scope, name and ordinal."""
    recorded: defaultdict[tuple[str, str], Recorded] = field(default_factory=lambda: defaultdict(Recorded))
    """The calls that the ledger already has, by scope and name."""
    deferred_scopes: set[str] = field(default_factory=set)
    answers: Mapping[str, Any] = field(default_factory=dict)
    """The answers to the questions that services have asked, by the question's id."""
    calls_in_flight: int = 0
    spent: Spent | None = None
    """The first budget that ran out."""
    vetoed: dict[str, list[str]] = field(default_factory=dict)
    """By scope, the path of each call that a budget stopped."""
    notice: tuple[float | None, str | None] = None, None
    """What its models are told of undone effects, after the thread's `undone_at` as of which that was read."""
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _closed: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.journal.on_broken = self.close
        self.tracer = Tracer(self.run, self.journal, has_content=self.services.traces_content)
        lists = partial(undo_lists.of_thread, thread_id=self.run.thread_id)
        self.undos = OwedUndos(partial(self.journal.db.read, lists) if self.run.has_undone else None)

    def close(self, closure: Closure) -> None:
        """Stop the leg from starting anything more. The reason is kept here, as user code can swallow any exception."""
        with self._lock:
            if self.closure is not None:
                return
            self.closure = closure
        self._closed.set()
        self.on_close()

    def check(self) -> None:
        if self.closure is None and time.monotonic() - self.journal.renewed_at > self.journal.lease:
            self.commit()  # The process was frozen, and may have been replaced.
        self.close_if_out_of_time()
        if self.closure is not None:
            raise LegClosed

    def close_if_out_of_time(self) -> None:
        try:
            self.meter.require_time()
        except Overspent as over:
            self.close(over.spent)

    def veto(self, spent: Spent, scope: str, path: str, *, can_pause: bool) -> BaseException:
        """Return what to raise for a spent budget. A pause stops only this task, so others finish and are saved."""
        with self._lock:
            self.spent = self.spent or spent
            self.vetoed.setdefault(scope, []).append(path)
        if can_pause and len(self.vetoed[scope]) <= _VETOES:
            return self.host.pause(BUDGET_PAUSE, {"budget": spent.name})
        self.close(self.spent)
        return LegClosed()

    def veto_here(self, spent: Spent, place: CallLocation | None = None) -> BaseException:
        place = place or self.host.locate("")
        return self.veto(spent, place.site.scope, place.site.path, can_pause=place.can_pause)

    def failure_for(self, spent: Spent) -> Problem | None:
        """Return the problem with which a spent budget fails the run, or None if the run is to pause and ask."""
        return spent.problem() if self.meter.budget.when_spent == "fail" else None

    def pause_call(self, call: PausedCall, place: CallLocation, value: Any) -> BaseException:
        """Record that a call has to wait, and return the exception that stops it."""
        self.paused_calls[place.site.scope, call.name, place.site.ordinal] = call
        if not place.can_pause:
            self.close(Halt.PARKED)
            return LegClosed()
        pause = self.host.pause(call.interrupt_id, value)
        place.note_pause(pause)
        return pause

    def ask(self, asking: Asking, name: str, place: CallLocation) -> BaseException:
        return self.pause_call(PausedCall(None, asking.id, name, place.site, asking=asking), place, asking.value)

    def vetoed_paths(self) -> list[str]:
        with self._lock:
            return [paths[0] for paths in self.vetoed.values()]

    def has_vetoed(self, site: Site) -> bool:
        """Return whether the code at this site can have caught a veto, its own or that of a graph which it called."""
        return site.scope in self.vetoed or any(path.startswith(f"{site.path}|") for path in self.vetoed_paths())

    def sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise LegClosed

    def transact(self, work: Callable[[Tx], T], expect: Expect | None = None) -> T:
        """Run `work` in a transaction that checks the lease, after everything that the leg has queued."""

        def if_open(tx: Tx) -> T:
            if self.closure is not None:
                raise LegClosed
            return work(tx)

        try:
            return self.journal.transact(if_open, expect)
        except Unavailable:
            raise LegClosed from None

    def commit(self) -> None:
        """Make all that is queued durable, and see that the lease is still held."""
        self.transact(lambda _: None)

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        """Queue an event, unless the leg is closed."""
        if self.closure is None:
            with self.journal.adding() as batch:
                batch.events.append((kind, data))

    def enter_call(self) -> ExitStack:
        """Close what this returns when the call of the effect is over."""
        with ExitStack() as stack:
            for leg, watch in _watchers.get():
                if leg is self:
                    stack.enter_context(watch())
            self._count_call(1)
            stack.callback(self._count_call, -1)
            return stack.pop_all()

    def _count_call(self, change: int) -> None:
        with self._lock:
            if change > 0 and self.closure is not None:
                raise LegClosed
            self.calls_in_flight += change


Watch = Callable[[], AbstractContextManager[None]]
_watchers: ContextVar[tuple[tuple[object, Watch], ...]] = ContextVar("counterfoil_watchers", default=())


def watched_by(watch: Watch) -> AbstractContextManager[None]:
    """Run each effect that this context goes on to call in its leg inside `watch()`, which may refuse it."""
    return setting(_watchers, (*_watchers.get(), (active.get(), watch)))


class Ungated(ABC):
    """Stands in for a leg in a unit test: effects run their bodies, nothing waits, and nothing is recorded."""

    @abstractmethod
    def call(
        self, definition: Definition, function: Callable[..., Any], parameters: Parameters, given: Given
    ) -> Any: ...

    @abstractmethod
    async def acall(
        self, definition: Definition, function: Callable[..., Any], parameters: Parameters, given: Given
    ) -> Any: ...

    @abstractmethod
    def wait(self, request: Request, type: TypeAdapter[Any] | None) -> Any: ...

    @abstractmethod
    def undo(self, only: Collection[Definition], loop: Loop) -> list[Effect]: ...

    @abstractmethod
    def is_inside_effect(self) -> bool:
        """Return whether a body is running. `current()` cannot tell, since the whole block has an idempotency key."""


active: ContextVar[Leg | Ungated | None] = ContextVar("counterfoil_leg", default=None)


def active_leg() -> Leg | None:
    """Return the leg that this code runs in, or None outside a run and in a unit test."""
    return leg if isinstance(leg := active.get(), Leg) else None


def activated(leg: Leg | Ungated) -> AbstractContextManager[None]:
    return setting(active, leg)
