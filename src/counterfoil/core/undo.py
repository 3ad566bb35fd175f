"""What undoing a run or an effect from outside would do."""

from dataclasses import dataclass
from typing import Any

from counterfoil.core.effect import Effect
from counterfoil.core.errors import Problem

UNDONE = "undone"
"""The code of a run that cannot go on, because an effect that it relies on was undone."""


@dataclass(frozen=True)
class UndoStep:
    effect: Effect
    """The original."""
    undo: str
    """The name of the effect that reverses it."""
    arguments: dict[str, Any]
    """What that effect would be called with."""
    needs_operator: bool
    """Whether another run was given the original as a repeat."""


@dataclass(frozen=True)
class UndoPlan:
    id: str
    """Pass it to `undo` as `plan`, which then does exactly this or nothing."""
    run_id: str
    thread: str
    steps: list[UndoStep]
    """Newest first, as they would be carried out."""
    without_undo: list[Effect]
    """The effects that would still stand, because nothing is declared to undo them."""
    ends: tuple[str, ...]
    """The ids of the live runs that would fail with `undone`."""
    obstacle: Problem | None
    """Why `undo` would refuse this caller now."""
