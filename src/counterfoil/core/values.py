"""Checking, storing and comparing the values that callers hand over."""

import dataclasses
import hashlib
import json
import math
import re
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import UTC, datetime, timedelta
from decimal import Context, Decimal
from enum import Enum
from json.encoder import encode_basestring
from typing import Any
from uuid import UUID

import rfc8785
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput

Duration = timedelta | float | str

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*")
_CENTURY = 100 * 365 * 86400
# LangChain gives each message a random id, which its own comparison ignores too.
_AUTOMATIC_ID = re.compile(r"lc_[0-9a-f-]{36}")
_as_text = json.JSONEncoder(ensure_ascii=False).encode
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def seconds(value: Duration, what: str) -> float:
    """Return the seconds in a `timedelta`, a number, or text such as "24h" or "1h30m"."""
    total: float = math.nan
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, str) and not _SPAN.sub("", value.strip()):
        total = sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(value))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    if not 0 < total <= _CENTURY:
        raise InvalidInput(
            f'{what} must be a positive duration: a timedelta, seconds, or text such as "30s" or "24h". Got {value!r}.'
        )
    return float(total)


def typed_seconds(value: Any) -> float:
    """Parse a duration in a Pydantic validator. A file or an environment variable may give a number as text."""
    is_number = isinstance(value, Decimal) or str(value).replace(".", "", 1).isdecimal()
    try:
        return seconds(float(value) if is_number and not isinstance(value, bool) else value, "It")
    except InvalidInput:
        raise ValueError(f"It must be a positive duration, such as 30s, 2h or 90d. Got {value!r:.80}") from None


def checked_name(value: object, what: str) -> str:
    """Return `value` if it is a name that both databases can store and index, or else raise `InvalidInput`."""
    if not isinstance(value, str) or not 0 < len(value) <= limits.NAME_LENGTH or _UNPRINTABLE.search(value):
        raise InvalidInput(
            f"{what} must be text of 1 to {limits.NAME_LENGTH} characters with no control characters. "
            f"Got {value!r:.80}."
        )
    return value


def checked_id(value: object, what: str) -> str:
    """Check a name as `checked_name` does, but also take a UUID or an integer, as programs often hold ids."""
    return checked_name(str(value) if isinstance(value, UUID) or type(value) is int else value, what)


def moment(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC)


def digest(*parts: Any) -> str:
    """Return the SHA-256 of plain JSON values, in RFC 8785 form."""
    # Most are texts, which the standard library writes just as the RFC does, and much sooner.
    written = [encode_basestring(part).encode() if type(part) is str else rfc8785.dumps(part) for part in parts]
    return hashlib.sha256(b"[%b]" % b",".join(written)).hexdigest()


def as_json(value: Any, what: str, limit: int) -> Any:
    """Return the value as plain JSON data, with every field of a model, whatever its serializers leave out."""
    data = _Walk(what, limit, comparing=False).plain(value)
    if len(_as_text(data).encode()) > limit:
        raise too_large(what, limit)
    return data


def as_facts(value: Any, what: str, limit: int) -> Any:
    """Do what `as_json` does, but give a decimal as a number that can be compared, and not as text."""
    return _Walk(what, limit, comparing=False, decimal=float).plain(value)


def content_digest(value: Any, what: str, limit: int, other: Callable[[Any], Any] | None = None) -> str:
    """Return a digest that is the same for equal values, however they are spelled or ordered.

    `other` stands in for objects that have no JSON form; without it they are refused.
    """
    return digest(_Walk(what, limit, comparing=True, other=other).plain(value))


def too_large(what: str, limit: int) -> InvalidInput:
    return InvalidInput(
        f"{what} is larger than {limit // limits.KB} KB. Store it elsewhere and pass a reference.", code="too_large"
    )


@dataclasses.dataclass
class _Walk:
    what: str
    limit: int
    comparing: bool
    other: Callable[[Any], Any] | None = None
    decimal: Callable[[Decimal], Any] = str
    size: int = 0  # A lower bound, so that an oversized value is refused without being read to its end.

    def plain(self, value: Any, depth: int = 0) -> Any:
        if depth > limits.DEPTH:
            raise InvalidInput(
                f"{self.what} is nested more than {limits.DEPTH} levels deep. Flatten it.", code="too_deep"
            )
        self.size += 1 + (len(value) if isinstance(value, str | bytes) else 0)
        if self.size > self.limit:
            raise too_large(self.what, self.limit)
        if isinstance(value, Enum):
            return self.plain(value.value, depth)
        if value is None or isinstance(value, str | int | float | Decimal):
            return self._scalar(value)
        if hasattr(value, "get_secret_value"):
            raise InvalidInput(
                f"{self.what} holds a secret ({type(value).__name__}), which would be stored. "
                "Read secrets where they are used instead of passing them.",
                code="secret",
            )
        if isinstance(value, RootModel):
            return self.plain(value.root, depth)
        if isinstance(value, BaseModel):
            value = dict(BaseModel.__iter__(value))
            if self.comparing and isinstance(value.get("id"), str) and _AUTOMATIC_ID.fullmatch(value["id"]):
                value["id"] = None
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            data = {self._key(key, depth): self.plain(item, depth + 1) for key, item in value.items()}
            if len(data) < len(value):
                raise self._unstorable("two keys that are the same as text")
            return data
        if isinstance(value, list | tuple | deque):
            return [self.plain(item, depth + 1) for item in value]
        if isinstance(value, Set):
            return sorted((self.plain(item, depth + 1) for item in value), key=json.dumps)
        return self._object(value, depth)

    def _key(self, key: Any, depth: int) -> str:
        plain = self.plain(key, depth + 1)
        return plain if isinstance(plain, str) else json.dumps(plain)

    def _scalar(self, value: str | float | Decimal | None) -> Any:
        if isinstance(value, str):
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self._unstorable("text that is not valid Unicode") from None
            return value
        if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
            if self.other:
                return str(value)
            raise self._unstorable(f"the number {value}")
        if isinstance(value, Decimal):
            exact = Context(prec=len(value.as_tuple().digits))
            return self.decimal(value.normalize(exact) if self.comparing else value)
        if isinstance(value, int) and abs(value) >= 2**53:
            if value.bit_length() > 4096:  # Python refuses to print much longer ones.
                raise self._unstorable("an integer of more than 4096 bits")
            # RFC 8785 has only doubles, in which neighbouring integers this large are equal.
            return {"\0integer": str(value)} if self.comparing else value
        return value

    def _object(self, value: Any, depth: int) -> Any:
        if isinstance(value, bytes | bytearray):
            return urlsafe_b64encode(value).decode()
        if self.comparing and isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(UTC)
        try:
            if isinstance(value, Iterator):  # Reading it would use it up.
                raise TypeError
            data = to_jsonable_python(value)
        except (TypeError, ValueError):
            if self.other is None:
                raise self._unstorable(f"a value of type {type(value).__name__}") from None
            data = self.other(value)
        return self.plain(data, depth + 1)

    def _unstorable(self, thing: str) -> InvalidInput:
        return InvalidInput(
            f"{self.what} holds {thing}, which cannot be stored. Use JSON data, dates, decimals, "
            "dataclasses or Pydantic models.",
            code="unstorable",
        )
