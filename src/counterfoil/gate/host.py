"""What the gate needs of its host: where a call was made, how to pause it, and how to refuse it."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.core.action import Claims, Reach, Site
from counterfoil.core.effect import Declined
from counterfoil.store.schema import EffectRecord


class Attempt:
    """Numbers the calls that are made in one execution of a node, or of one tool call in it."""

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.pause: BaseException | None = None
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
