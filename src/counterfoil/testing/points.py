"""Acting on this process when it reaches a named point."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack

from counterfoil.core import faults
from counterfoil.core.errors import InvalidInput
from counterfoil.store import database


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def freeze() -> None:
    """Stop between two transactions. Inside one, a process would hold SQLite's only write lock."""
    with ExitStack() as held:
        for open_database in list(database._open):
            held.enter_context(open_database._turn)
        signal.raise_signal(signal.SIGSTOP)


def at(point: str, action: Callable[[], object], nth: int = 1) -> Callable[[str], None]:
    """A hook that acts the nth time that this process reaches the point."""
    if point not in faults.POINTS:
        raise InvalidInput(f"There is no point {point!r}. The points are: {', '.join(faults.POINTS)}.")
    reached = [0]

    def hook(name: str) -> None:
        if name == point:
            reached[0] = count = reached[0] + 1
            if count == nth:
                action()

    return hook
