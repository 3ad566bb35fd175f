"""Spelling a business key so that equal values give equal text, and telling when two keys only look different."""

import copy
import dataclasses
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, MutableMapping, Set
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Context, Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel

_BRACES = re.compile(r"(?:frozenset\()?(\{.*\})\)?", re.DOTALL)
_INSTANT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)")
_DECIMAL = re.compile(r"\d+(?:\.\d+)?E[+-]\d{1,2}\b|\d+\.\d+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-f]{4}|\\[\\nrt])+")
_TEXTS = re.compile(r"""\[(["'][^][]*["'])\]""")  # It may have been made from a set.
_SPACE_BY_SIGN = re.compile(r" (?=\W)|(?<=\W) ")
# Past this, a decimal keeps its exponent, since writing out its zeros could take any amount of memory.
_DIGITS = 100


@dataclasses.dataclass(frozen=True)
class Key:
    text: str
    """The canonical key, which is the same for equal arguments."""
    literal: str
    """The key as spelled from the arguments as they were given, which is how 0.1.0 stored every key."""


class _Sorted:
    """Makes a set iterate and print in one order, whatever the process's hash seed."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_rank))  # type: ignore[misc]

    def __repr__(self) -> str:
        return "{" + items + "}" if (items := ", ".join(map(repr, self))) else "set()"


class _Set(_Sorted, set[Any]):
    pass


class _FrozenSet(_Sorted, frozenset[Any]):
    pass


class _WholeFloat(float):
    def __repr__(self) -> str:
        return str(int(self))


def _rank(item: Any) -> tuple[Any, ...]:
    return (0, item) if isinstance(item, int | float | Decimal) else (1, repr(item))


def canonical(value: Any) -> Any:
    """Return an equal value of the same kind, which prints the same however it was spelled. Zones stay as they are."""
    return _rebuilt(value, _spelled_once)


def canonical_result(value: Any) -> Any:
    """Return what a key's function gave, with equal numbers and equal instants each in one form."""

    def one_form(leaf: Any) -> Any:
        is_whole = isinstance(leaf, float | Decimal) and abs(leaf) < 10**_DIGITS and leaf == int(leaf)
        return int(leaf) if is_whole else _spelled_once(_in_utc(leaf))

    return _rebuilt(value, one_form)


def in_utc(value: Any) -> Any:
    """Return the value with each of its instants in UTC."""
    return _rebuilt(value, _in_utc)


def a_minute_off(value: Any) -> Any:
    """Return the value with each of its instants moved by a minute, within its hour."""
    return _rebuilt(value, lambda leaf: leaf.replace(minute=leaf.minute ^ 1) if _is_instant(leaf) else leaf)


def has_zone(value: Any) -> bool:
    """Return whether the value holds an instant that is not given in Python's own UTC."""
    zones = []

    def note(leaf: Any) -> Any:
        zones.append(_is_instant(leaf) and leaf.tzinfo is not UTC)
        return leaf

    _rebuilt(value, note)
    return any(zones)


def _is_instant(leaf: Any) -> bool:
    return isinstance(leaf, datetime) and leaf.utcoffset() is not None


def _in_utc(leaf: Any) -> Any:
    return leaf.astimezone(UTC) if _is_instant(leaf) else leaf


def _spelled_once(leaf: Any) -> Any:
    if isinstance(leaf, Decimal) and leaf.is_finite():
        short = leaf.normalize(Context(prec=len(leaf.as_tuple().digits))) or Decimal(0)
        return Decimal(f"{short:f}") if abs(short.adjusted()) < _DIGITS else short
    if isinstance(leaf, float) and leaf.is_integer():
        return _WholeFloat(leaf)
    return leaf


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy with `change` applied to each leaf, and with its sets and mappings sorted."""
    if isinstance(value, Enum):
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _rebuilt(item, change) for name, item in BaseModel.__iter__(value)})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, _rebuilt(getattr(value, field.name), change))
        return twin
    if isinstance(value, MutableMapping):
        pairs = [(_rebuilt(key, change), _rebuilt(item, change)) for key, item in value.items()]
        mapping = copy.copy(value)
        mapping.clear()
        for key, item in sorted(pairs, key=lambda pair: _rank(pair[0])):
            mapping[key] = item
        return mapping
    if isinstance(value, Set):
        return (_FrozenSet if isinstance(value, frozenset) else _Set)(_rebuilt(item, change) for item in value)
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))([_rebuilt(item, change) for item in value])
    return change(value)


def folded(key: str) -> str:
    """Return the form that keys share when they differ only in case, Unicode form, quotes, the white space around
    their parts, or the order of a set or of a list of texts that is one part.

    The ledger holds digests of this, and of `loose`, so neither may change without a migration.
    """
    key = key[:1] + _TEXTS.sub(r"{\1}", key[1:]) if key.startswith('["') else _TEXTS.sub(r"{\1}", key)
    if key.startswith(("[", "{")):  # A tuple or a mapping, in which JSON has escaped the text.
        key = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), key).replace('"', "")
    key = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", key).casefold())
    return _unordered(_SPACE_BY_SIGN.sub("", " ".join(key.split())))


def loose(literal: str) -> str:
    """Return the form that the literal spellings of one value share. A few other keys share it too."""

    def instant(match: re.Match[str]) -> str:
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(match[0]).astimezone(UTC).isoformat()
        return match[0]

    numbers = _DECIMAL.sub(lambda match: f"{_spelled_once(Decimal(match[0])):f}", _INSTANT.sub(instant, literal))
    return _unordered(numbers)


def _unordered(key: str) -> str:
    def items(match: re.Match[str]) -> str:
        return "{" + ",".join(sorted(filter(None, (item.strip() for item in re.split("[{},]", match[1]))))) + "}"

    return _BRACES.sub(items, key)
