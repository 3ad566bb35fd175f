"""Digests of what a `@task`, a subgraph or `interrupt()` is called with, by which the call is known on a replay."""

import dataclasses
import dis
import hashlib
import inspect
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from counterfoil.core import likeness

# A longer list is read at both ends. Calls that differ only in what is not read are told apart by their order.
_ITEMS, _CONTAINERS, _DEPTH = 100, 5000, 16
_SCALAR = str | int | float | date | UUID | Decimal
_NAMES_SOMETHING = re.compile(r"(^|_)(id|pk|key|no|number)$")
_PROSE_WORDS = 8
_WORD_THAT_NAMES = re.compile(r"\S*[\d@]\S*")


class Digests(NamedTuple):
    exact: str
    timeless: str
    """Leaves out readings of the clock."""
    outline: str
    """Also leaves out fractions, the wording of long texts, and random ids that are not all there is."""


def fields_of(value: Any) -> dict[Any, Any]:
    """Return a state's entries as they are now, since its node may change them in place."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(vars(value)) if isinstance(value, BaseModel) else {}


def identifying(value: Any) -> Any:
    """Return as much of a value as says which one it is, and is not changed by using it."""
    if value is None or isinstance(value, _SCALAR):
        return value
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    attributes = {**{name: getattr(value, name, None) for name in slots}, **getattr(value, "__dict__", {})}
    return {
        name: it
        for name, it in (fields_of(value) or attributes).items()
        if isinstance(name, str) and not name.startswith("_")
        if isinstance(it, str | UUID) or (isinstance(it, int) and _NAMES_SOMETHING.search(name))
    }


def of_task(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a task's arguments by name. A task that is defined in a loop also has what it closes over."""
    input = {"args": args, **kwargs}
    with suppress(TypeError, ValueError):  # The task itself will say what is wrong.
        bound = inspect.signature(function).bind_partial(*args, **kwargs)
        bound.apply_defaults()
        input = dict(bound.arguments)
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                if name not in _assigned_in(function.__code__) and (value := identifying(cell.cell_contents)):
                    input[name] = value
    return input


@lru_cache(256)
def _assigned_in(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}


def digests(input: Any, state: Mapping[Any, Any]) -> Digests:
    """Return the digests of a call's input. `state` has the entries of the caller's own input."""
    plain, now = {"input": _Plain(state).of(input, 0)}, time.time()
    timeless = [(path, likeness.without_clock(value, now)) for path, value in likeness.leaves(plain)]
    steady = [(path, _steady(value)) for path, value in timeless if not isinstance(value, float)]
    named = [(path, value) for path, value in steady if not likeness.is_random(value)]
    return Digests(_digest(plain), _digest(timeless), _digest(named or steady or timeless))


def _steady(value: Any) -> Any:
    is_prose = isinstance(value, str) and len(value.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS
    return [word for word in value.split() if _WORD_THAT_NAMES.fullmatch(word)] if is_prose else value


def _digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data).encode(), digest_size=12).hexdigest()


class _Plain:
    """Turns any value into JSON data that is the same in another process.

    What is passed on unchanged from the caller's own input is not read: it comes from a checkpoint, and may be large.
    """

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state, self._left = state, _CONTAINERS
        self._passed_on = {id(value): str(name) for name, value in state.items() if isinstance(value, dict | list)}

    def of(self, value: Any, depth: int) -> Any:
        if isinstance(value, Enum):
            return value.name
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, date | time_of_day):
            return value.isoformat()
        if isinstance(value, UUID | PurePath | Decimal):
            return str(value)
        if isinstance(value, bytes):
            return hashlib.blake2b(value, digest_size=16).hexdigest()
        if id(value) in self._passed_on:
            return {"state": self._passed_on[id(value)]}
        self._left -= 1
        if (self._left < 0 and depth > 2) or depth > _DEPTH:
            return None
        if isinstance(value, set | frozenset):
            return sorted((self.of(item, _DEPTH) for item in value), key=repr)
        if isinstance(value, list | tuple):
            items = value if len(value) <= 2 * _ITEMS else [*value[:_ITEMS], len(value), *value[-_ITEMS:]]
            return [self.of(item, depth + 1) for item in items]
        entries = sorted(_entries(value).items(), key=lambda entry: str(entry[0]))
        return {str(name): self.of(item, depth + 1) for name, item in entries if not self._is_passed_on(name, item)}

    def _is_passed_on(self, name: Any, value: Any) -> bool:
        own = self._state.get(name, ...)
        return own is value or (isinstance(value, str | int | float) and type(own) is type(value) and own == value)


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, BaseMessage):  # Its id is often random.
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        return {"content": value.content, "tool_calls": calls}
    if isinstance(value, Mapping) and "callbacks" in value and "configurable" in value:  # A `RunnableConfig`.
        return {}
    return fields_of(value) or identifying(value)  # A client, or a row of an ORM.
