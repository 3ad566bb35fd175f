"""Helpers for testing programs that use Counterfoil. pytest loads `plugin`, which has the fixtures, by itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterfoil.testing.alone import call_node, ungated
    from counterfoil.testing.model import ScriptedModel
    from counterfoil.testing.path import Trajectory, trajectory
    from counterfoil.testing.provider import Provider
    from counterfoil.testing.recovery import crash, replay, stalled, twice
    from counterfoil.testing.replies import Reply

__all__ = [
    "Provider",
    "Reply",
    "ScriptedModel",
    "Trajectory",
    "call_node",
    "crash",
    "replay",
    "stalled",
    "trajectory",
    "twice",
    "ungated",
]

# Names load on first use, or every run of pytest would wait for LangGraph.
_HOMES = ("replies", "provider", "model", "alone", "recovery", "path")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'counterfoil.testing' has no attribute {name!r}")
        homes = (import_module(f"counterfoil.testing.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))
