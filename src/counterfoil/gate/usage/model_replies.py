"""Keeps models' replies until their task's result is saved, so that a task which runs again gets the same ones.

A reply is found by its scope, its request and its occurrence, which counts equal requests in that scope. A scope is a
task or a tool call. Below the top-level task it is named by its position and not by its id, since a subgraph that
saves no steps gives its tasks new ids each time.
"""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import ormsgpack

from counterfoil.core.errors import describe
from counterfoil.gate.concurrency import setting
from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.leg import Leg, active_leg
from counterfoil.store.runs.runs import new_id

log = logging.getLogger("counterfoil")


class Key(NamedTuple):
    path: str
    request: str
    occurrence: int


@dataclass(eq=False)
class Scope:
    """Tracks the model calls of one execution of a task or of a tool call."""

    replies: "Replies"
    parent: "Scope | None"
    path: str
    is_over: bool = False
    """A pause does not set this, since the scope's concurrent calls go on after it."""
    first_call: int = 0
    next_call: int = 0
    """Its host numbers a task's calls of subgraphs, and goes on counting in a retry. A replay begins at 0."""
    kept_calls: set[int] = field(default_factory=set)
    """The calls that get the same number in a replay, because their subgraphs save steps."""
    children: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    taken: set[Key] = field(default_factory=set)


_scope: ContextVar[Scope | None] = ContextVar("counterfoil_reply_scope", default=None)


def current_scope() -> Scope | None:
    """Return the scope of a model call made here, or None if it is not to be recorded.

    An effect's body is never replayed, so its calls are not.
    """
    scope = _scope.get()
    while scope is not None and scope.is_over:  # A subgraph's last task leaves its scope in the caller's context.
        scope = scope.parent
    return scope if scope is not None and scope.replies.leg is active_leg() and not is_inside_effect() else None


@dataclass
class Watch:
    """Tells code that counts replies, such as a contract's repair, whether the last one came from the record."""

    was_replayed: bool = False

    def restart(self) -> None:
        """Follow the calls that this context makes from now on."""
        self.was_replayed = False
        _watch.set(self)


_watch: ContextVar[Watch | None] = ContextVar("counterfoil_reply_watch", default=None)


class Replies:
    """Holds the replies of one leg, and those that earlier legs of its run left."""

    def __init__(self, leg: Leg, stored: Mapping[str, bytes]) -> None:
        self.leg = leg
        self.calls_in_flight = 0
        self._ids: dict[Key, str] = {}
        self._inherited: dict[Key, bytes] = {}
        self._tasks: dict[str, Scope] = {}
        self._lock = threading.Lock()
        for id, value in stored.items():
            *key, reply = ormsgpack.unpackb(value)
            self._ids[Key(*key)], self._inherited[Key(*key)] = id, reply

    def enter(self, position: str, task_id: str | None = None, call: int = 0) -> Scope:
        """Begin a scope in this context. A task that begins twice in one leg is being retried, and starts afresh.

        `call` says in which of its caller's calls of subgraphs it runs.
        """
        parent = current_scope()
        with self._lock:
            earlier = self._tasks.get(task_id or "")
            if earlier is not None and earlier.parent is parent:
                self._discard(path := earlier.path)
            elif parent is None:
                path = f"{task_id or position}/"
            else:
                parent.next_call = max(parent.next_call, call + 1)
                position = f"{call if call in parent.kept_calls else max(call - parent.first_call, 0)} {position}"
                path = f"{parent.path}{position}#{parent.children[position]}/"
                parent.children[position] += 1
            calls_made = earlier.next_call if earlier is not None and earlier.parent is parent else 0
            scope = Scope(self, parent, path, first_call=calls_made, next_call=calls_made)
            if task_id is not None:
                self._tasks[task_id] = scope
        _scope.set(scope)
        return scope

    def release(self, task_id: str) -> None:
        """Drop the replies of a task whose result is in the journal."""
        with self._lock:
            if (scope := self._tasks.pop(task_id, None)) is not None:
                self._discard(scope.path)

    def _discard(self, path: str) -> None:
        for key in [key for key in self._ids if key.path.startswith(path)]:
            self._inherited.pop(key, None)
            self.leg.journal.drop_reply(self._ids.pop(key))

    @contextmanager
    def call(self, scope: Scope, request: str) -> Iterator["Call"]:
        """Number a call among its equals. One that fails gives its number back, since a replay may not fail there."""
        with self._lock:
            key = next(it for n in itertools.count() if (it := Key(scope.path, request, n)) not in scope.taken)
            scope.taken.add(key)
            call = Call(scope, key, self._inherited.get(key))
        if (watch := _watch.get()) is not None:
            watch.was_replayed = call.recorded is not None
        try:
            yield call
        except BaseException:  # A timeout cancels it.
            with self._lock:
                scope.taken.discard(key)
            raise

    def keep(self, call: "Call", pack: Callable[[], bytes]) -> None:
        """Queue a reply for whichever commit comes next."""
        try:
            reply = pack()
        except Exception as error:  # The call itself succeeded, and has been paid for.
            log.warning("A model's reply cannot be recorded, so a replay will ask for it again: %s", describe(error))
            return
        with self._lock:
            if not call.scope.is_over:
                id = self._ids[call.key] = new_id()
                self.leg.journal.add_reply(id, ormsgpack.packb([*call.key, reply]))

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Mark a wait for a provider, which holds back the report of a pause. Calls within it are part of it."""
        with self._lock:
            self.calls_in_flight += 1
        try:
            with setting(_scope, None):  # So those calls are neither replayed nor recorded.
                yield
        finally:
            with self._lock:
                self.calls_in_flight -= 1


@dataclass(frozen=True)
class Call:
    scope: Scope
    key: Key
    recorded: bytes | None
    """The reply that an earlier leg got."""
