"""Reads the `goto` of a caller's command."""

from typing import Any

from langgraph.constants import END
from langgraph.types import Command


def _targets(input: Any) -> list[Any]:
    goto = input.goto if isinstance(input, Command) else ()
    return list(goto) if isinstance(goto, list | tuple) else [goto]


def jumps(input: Any) -> bool:
    return any(target != END for target in _targets(input))


def ends(input: Any) -> bool:
    """Return whether it goes only to `END`. LangGraph would pause again, but chat front ends dismiss a pause so."""
    return _targets(input) == [END]
