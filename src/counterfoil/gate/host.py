"""What the gate needs of its host: where a call was made, how to pause it, and how to refuse it."""

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from counterfoil.core.action import Claims, Reach, Site
from counterfoil.core.effect import Declined
from counterfoil.gate.concurrency import is_current, running_loop
from counterfoil.store.schema import EffectRecord


class Attempt:
    """Numbers the calls that are made in one execution of a node, or of one tool call in it."""

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.pause: BaseException | None = None
        """A pause that its code may have caught. A call that begins after this is set waits behind it."""
        self.lost_a_call = False
        self.repeats: list[str] = []
        """The effects whose stored result it was given."""
        self.reworded: list[tuple[str, dict[str, Any] | None]] = []
        """The effects that were sent with other arguments, each with those arguments if the caller may see them."""
        self.edits: list[str] = []
        """A sentence on each effect whose arguments an approver changed."""
        self.relied_on: dict[object, set[str]] = {}
        """For each coroutine or thread that it began, the undoable effects given to that since its own last undo."""
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._claims: defaultdict[str, Claims] = defaultdict(Claims)
        self._lock = threading.Lock()

    def next_site(self, name: str, **where: Any) -> Site:
        with self._lock:
            return Site(self.scope, next(self._counters[name]), self._claims[name], **where)


@dataclass(frozen=True)
class CallLocation:
    site: Site
    attempt: Attempt
    unsteady: str | None = None
    """Why a replay would not come back to this site, if it would not."""
    can_pause: bool = True
    await_durable: Callable[[], str | None] = lambda: None
    """Waits until whatever the site rests on is in the journal, or says why it cannot."""
    key: str | None = None
    """The key under which this very call was sent, where the host knows. A key's function may not give it again."""
    tool_call_id: str | None = None
    """The id of the tool call that the result may answer. The site has that of the outermost tool."""
    reach: Callable[[], Reach] = Reach
    pauses: tuple[type[BaseException], ...] = ()
    """The exceptions with which the host's own code pauses."""
    strand: Callable[[], object | None] = lambda: None
    """Identifies the running coroutine or thread, if the task began it. Call this from the caller's own."""
    note_undo: Callable[[EffectRecord | None, bool], None] = lambda original, is_owed: None
    """Tells the tasks around the call that it is of an undo, which bears on how they may be run again."""
    loop: asyncio.AbstractEventLoop | None = field(default_factory=running_loop)
    """The event loop that the caller is on."""

    def note_pause(self, pause: BaseException) -> None:
        """Note this call's pause on its attempt, just ahead of the caller's hearing of it.

        An async caller hears on its loop, so siblings that are ready there still begin, however quick the call was.
        """
        if self.loop is not None and not is_current(self.loop):
            with suppress(RuntimeError):  # The loop has been closed.
                self.loop.call_soon_threadsafe(setattr, self.attempt, "pause", pause)
                return
        self.attempt.pause = pause


class Host(Protocol):
    def locate(self, name: str) -> CallLocation: ...

    def pause(self, id: str, value: dict[str, Any]) -> BaseException: ...

    def refusal(self, message: str, code: str) -> Declined: ...


class Paused(BaseException):
    """Unwinds a call that has to wait, in a run that has no graph."""


class GraphlessHost:
    """Hosts the calls of a run that has no graph, all in one scope."""

    def __init__(self, scope: str, key: str | None = None) -> None:
        self.attempt, self._key = Attempt(scope), key

    def locate(self, name: str) -> CallLocation:
        return CallLocation(self.attempt.next_site(name, path=self.attempt.scope), self.attempt, key=self._key)

    def pause(self, id: str, value: dict[str, Any]) -> BaseException:
        return Paused()

    def refusal(self, message: str, code: str) -> Declined:
        return Declined(message, code=code)
