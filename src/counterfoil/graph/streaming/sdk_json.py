"""Encodes a graph's values as the JSON that LangGraph's server gives, which its clients expect.

`conformance/differential` compares the two, type by type.
"""

import dataclasses
import re
from base64 import b64encode
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import meteorjson
import pydantic_core
from langgraph.errors import EmptyInputError, GraphBubbleUp, InvalidUpdateError, TaskNotFound
from langgraph.types import Send

from counterfoil.core.errors import CounterfoilError

_OPTIONS = meteorjson.OPT_NON_STR_KEYS | meteorjson.OPT_SERIALIZE_NUMPY
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DEEPEST = 150
# The message of any other error, such as a driver's, may hold an address or a password.
_TOLD_ERRORS = (
    *(ValueError, TypeError, KeyError, AttributeError, RuntimeError, TimeoutError),
    *(EmptyInputError, GraphBubbleUp, InvalidUpdateError, TaskNotFound, CounterfoilError),
)


class Cycle:
    """Stands where a value holds itself. It has no JSON form."""


def dumps(value: Any) -> bytes:
    """Encode any value. A part that has no JSON form is null, and never spoils the rest."""
    try:
        return meteorjson.dumps(value, _substitute, _OPTIONS)
    except TypeError:  # A lone surrogate, a long integer, an odd key or a cycle.
        return meteorjson.dumps(repaired(value, _encoded))


def dumps_saved(value: Any) -> bytes:
    """Encode values that were read from a checkpoint. LangGraph's server shows some of them as they are stored."""
    try:
        return meteorjson.dumps(value, _saved_substitute, _OPTIONS | meteorjson.OPT_PASSTHROUGH_DATETIME)
    except TypeError:
        return dumps(repaired(value, _as_saved))


def plain(value: Any) -> Any:
    return pydantic_core.from_json(dumps(value), cache_strings="keys")  # Or each id would stay in its cache.


def repaired(value: Any, leaf: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """Return the value as lists, dicts and valid text, with no cycle. `leaf` converts whatever has no parts."""
    if id(value) in within or len(within) > _DEEPEST:
        return leaf(Cycle())
    within = (*within, id(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
        value = {name: getattr(value, name, None) for name in names}
    elif not isinstance(value, dict | list) and (parts := _parts_if_any(value)) is not None:
        value = parts
    if isinstance(value, dict):
        return {_key(key): repaired(item, leaf, within) for key, item in value.items()}
    if isinstance(value, list):
        return [repaired(item, leaf, within) for item in value]
    return _SURROGATE.sub("?", value) if isinstance(value, str) and not isinstance(value, Enum) else leaf(value)


def _substitute(value: Any) -> Any:
    """Return what stands for a value that the encoder does not know."""
    parts = _parts(value)
    return _scalar(value) if parts is None else parts


def _saved_substitute(value: Any) -> Any:
    saved = _as_saved(value)
    return _substitute(value) if saved is value else saved


def _as_saved(value: Any) -> Any:
    """Return the arguments from which a checkpoint would rebuild the value, for the types where they differ from it."""
    match value:
        case Decimal():
            return str(value)
        case datetime():
            return value.isoformat()
        case date():
            return [value.year, value.month, value.day]
        case time():
            names = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
            return {name: _as_saved(getattr(value, name)) for name in names}
        case timedelta():
            return [value.days, value.seconds, value.microseconds]
        case timezone():
            return [_as_saved(value.utcoffset(None))]
        case ZoneInfo():
            return value.key
        case PurePath():
            return list(value.parts)
        case re.Pattern():
            return [value.pattern, value.flags]
    return value


def _parts(value: Any) -> Any:
    if isinstance(value, Send):
        return {"node": value.node, "args": value.arg}
    for method in () if isinstance(value, type) else ("model_dump", "dict", "_asdict"):
        if callable(fields := getattr(value, method, None)):
            return fields()
    if isinstance(value, BaseException):
        message = str(value) if isinstance(value, _TOLD_ERRORS) else "An internal error occurred"
        return {"error": type(value).__name__, "message": message}
    return list(value) if isinstance(value, set | frozenset | deque | tuple) else None


def _parts_if_any(value: Any) -> Any:
    try:
        return _parts(value)
    except Exception:  # The object's own method failed.
        return None


def _scalar(value: Any) -> Any:
    match value:
        case bytes() | bytearray():
            return b64encode(value).decode()
        case Decimal():
            is_whole = value.is_finite() and int(value.as_tuple().exponent) >= 0 and value.adjusted() < 309
            return int(value) if is_whole else float(value)
        case timedelta():
            return value.total_seconds()
        case tzinfo():
            return value.tzname(None)
        case re.Pattern():
            return value.pattern
        case UUID() | PurePath() | IPv4Address() | IPv4Network() | IPv6Address() | IPv6Network():
            return _SURROGATE.sub("?", str(value))
        case date() | time():  # A subclass, such as pandas' `Timestamp`.
            return value.isoformat()
        case float():
            return float(value)
    return None  # Not its repr, which for a client or a connection may hold a password.


def _encoded(value: Any) -> meteorjson.Fragment:
    try:
        number = _scalar(value) if isinstance(value, Decimal) else value
        return meteorjson.Fragment(
            str(number) if type(number) is int else meteorjson.dumps(value, _substitute, _OPTIONS)
        )
    except (TypeError, ValueError):
        return meteorjson.Fragment("null")


def _key(key: Any) -> str:
    data = meteorjson.dumps(repaired(key, _encoded))
    return str(meteorjson.loads(data)) if data.startswith(b'"') else data.decode()


def as_data(value: Any) -> Any:
    """Return the value as its JSON would be read, but leave in place each object that has no JSON form.

    This is for what is stored, so a decimal whose digits a float would lose becomes text.
    """

    def convert(leaf: Any) -> Any:
        data = leaf if type(leaf) in (int, bool) else plain(leaf)
        if isinstance(leaf, Decimal) and leaf.is_finite() and (data is None or Decimal(str(data)) != leaf):
            return str(leaf)
        return leaf if data is None and not isinstance(leaf, float | Decimal) else data

    return repaired(value, convert)
