"""Finding a wait among those that earlier attempts of its task made.

Counting them would not do: a replay skips a loop that polls, and concurrent calls come in any order. Nor would their
arguments, which often hold the time. So a wait is known by the lines of code that led to it, and then by its arguments.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from counterfoil.core import limits
from counterfoil.store.schema import WaitCallRecord
from counterfoil.store.waiting.calls import Progress


class Line(NamedTuple):
    """One frame of a call's stack. It is the same on every machine that has the same code."""

    function: str
    code: str
    """A digest of the function's code."""
    number: int
    """Counted from the function's first line."""
    text: str
    """A digest of the line itself, by which it is known once its function has been edited."""

    def is_same(self, other: "Line") -> bool:
        is_there = self.number == other.number if self.code == other.code else self.text == other.text
        return self.function == other.function and is_there


@dataclass(frozen=True)
class Origin:
    """Where in its task's code a wait was called."""

    lines: Sequence[Line]
    """The outermost comes first."""
    branch: str | None
    """In a coroutine or a thread that the task began, as with `gather`, a digest of the arguments that it was given."""

    def led_to(self, recorded: Sequence[Any]) -> bool | None:
        """Return whether the same lines led to a recorded call, or None if changes to the code hide that."""
        for ours, theirs in itertools.zip_longest(self.lines, (Line(*line) for line in recorded)):
            if ours is None or theirs is None:
                return None
            if not ours.is_same(theirs):
                return False if (ours.function, ours.code) == (theirs.function, theirs.code) else None
        return True

    def may_have_made(self, call: WaitCallRecord, asked: str) -> bool:
        """Return whether the same lines led to a recorded call or, where that is hidden, it asked for the same."""
        is_same_line = self.led_to(call.callers)
        return call.asked == asked if is_same_line is None else is_same_line


class Earlier:
    """The recorded waits of one kind and name that the present attempt has not come back to."""

    def __init__(self) -> None:
        self._left: list[Progress] | None = None
        self._changed = threading.Condition()
        self._is_patient = True
        self.deferrals = itertools.count()
        """Counts the calls that came after a pause."""

    def claim(self, origin: Origin, asked: str, ordinal: int, read: Callable[[], list[Progress]]) -> Progress | None:
        """Return the recorded wait that this call replays, or None if the call is new."""
        with self._changed:
            if self._left is None:
                self._left = read()
            left = self._left

            def alike() -> list[Progress]:
                return [it for it in left if origin.may_have_made(it.call, asked)]

            equal = (it for it in left if it.call.asked == asked and origin.led_to(it.call.callers))
            if origin.branch is not None:  # Of equal calls side by side, each keeps its own.
                equal = (it for it in sorted(equal, key=lambda it: it.call.position != ordinal))
            if (found := next(equal, None)) is None:
                if origin.branch is not None and self._is_patient:  # They may be its siblings', who are on their way.
                    self._is_patient = self._changed.wait_for(lambda: not alike(), limits.HOLD_SECONDS)
                found = min(alike(), key=lambda it: it.call.asked != asked, default=None)
            if found is not None:
                left.remove(found)
                self._changed.notify_all()
            return found
