"""Killing or freezing this process when it reaches a named fault point."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack

from counterfoil.core import faults
from counterfoil.core.errors import InvalidInput
from counterfoil.store.db import database


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def freeze() -> None:
    """Stop this process between two transactions. Inside one, it would hold SQLite's only write lock."""
    with ExitStack() as held:
        for open_database in list(database._open):
            held.enter_context(open_database._turn)
        signal.raise_signal(signal.SIGSTOP)


def at(point: str, action: Callable[[], object], nth: int = 1) -> Callable[[str], None]:
    """Return a hook that calls `action` the nth time that this process reaches `point`."""
    if point not in faults.POINTS:
        raise InvalidInput(f"There is no point {point!r}. The points are: {', '.join(faults.POINTS)}.")
    reached = iter(range(1, sys.maxsize))  # From Python 3.14, `itertools.count` cannot be pickled for a child process.

    def hook(name: str) -> None:
        if name == point and next(reached) == nth:
            action()

    return hook
