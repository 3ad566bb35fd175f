"""CEL's operators, adapted to arguments that a model wrote.

Plain CEL refuses `price * 2` for a decimal price and `timestamp(day)` for a date. It says that `"500" == 500` is
false, which lets a call past its rule. The library can neither overload an operator nor show its syntax tree. So a
condition's text is rewritten to call the functions here, which hand every other case back to CEL.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from counterfoil.core.budget import exactly

if TYPE_CHECKING:
    from cel import Program

_TOKEN = re.compile(
    r"""//[^\n]*
    | [bB]?[rR][bB]?(?:\"\"\".*?\"\"\"|'''.*?'''|"[^"]*"|'[^']*')
    | [bB]?(?:\"\"\"(?:\\.|.)*?\"\"\"|'''(?:\\.|.)*?'''|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
    | `[^`]*` | 0[xX]\w+ | (?:\d*\.)?\d+(?:[eE][+-]?\d+)?[uU]? | \w+ | [=!<>]= | && | \|\| | \S""",
    re.VERBOSE | re.DOTALL,
)
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_SEPARATORS = (",", ":", "?", "||", "&&")
# From the loosest to the tightest.
_LEVELS = (_SEPARATORS, ("==", "!=", "in", "<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_OPERATORS = {"!", *(symbol for level in _LEVELS for symbol in level)}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "%": operator.mod}
_WITHOUT_ZONE = re.compile(r"\d{4}-\d\d-\d\d(T[\d:.]+)?")
_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false"}


def rewritten(text: str) -> str:
    """Return a valid condition with `a * b` as `_operate(a, '*', b)`, and `timestamp(a)` as `timestamp(_zoned(a))`."""
    return _group((token for token in _TOKEN.findall(text) if not token.startswith("//")), None)


def _group(tokens: Iterator[str], closing: str | None) -> str:
    parts: list[str] = []
    for token in tokens:
        if token == closing:
            break
        if token not in _BRACKETS:
            parts.append(token)
            continue
        inside = _group(tokens, _BRACKETS[token])
        if token == "(" and parts[-1:] == ["timestamp"] and parts[-2:-1] != ["."]:
            inside = f"_zoned({inside})"
        parts.append(f"{token}{inside}{_BRACKETS[token]}")
    return _joined(parts, 0)


def _joined(parts: list[str], level: int) -> str:
    if level == len(_LEVELS):
        return " ".join(parts)
    pieces, start = [], 0
    for index, part in enumerate(parts):
        is_sign = part == "-" and (index == 0 or parts[index - 1] in _OPERATORS)
        if part in _LEVELS[level] and not is_sign:
            pieces += [_joined(parts[start:index], level + 1), part if part in _SEPARATORS else f"'{part}'"]
            start = index + 1
    pieces.append(_joined(parts[start:], level + 1))
    return " ".join(pieces) if level == 0 or len(pieces) == 1 else f"_operate({', '.join(pieces)})"


def _operate(value: Any, *rest: Any) -> Any:
    for symbol, other in zip(rest[::2], rest[1::2], strict=True):
        value = _apply(value, symbol, other)
    return value


def _apply(left: Any, symbol: str, right: Any) -> Any:
    types = {type(left), type(right)}
    if symbol in _ARITHMETIC and types in ({float}, {float, int}) and math.isfinite(left) and math.isfinite(right):
        if symbol in "/%" and not right:
            raise ValueError("it divides by zero")
        with exactly():
            return float(_ARITHMETIC[symbol](Decimal(str(left)), Decimal(str(right))))  # So 19.99 * 100 is 1999.
    if symbol == "in" and isinstance(right, list | dict):
        for item in [it for it in right if _kind(it) == _kind(left)] or right:
            _require_comparable(left, item)
    elif symbol in _LEVELS[1]:
        _require_comparable(left, right)
    return _plain(symbol).execute({"left": left, "right": right})


@cache
def _plain(symbol: str) -> "Program":
    import cel

    return cel.compile(f"left {symbol} right")


def _kind(value: Any) -> str | None:
    return None if isinstance(value, list | dict | None) else _KINDS.get(type(value), f"a {type(value).__name__}")


def _require_comparable(left: Any, right: Any) -> None:
    if isinstance(left, list) and isinstance(right, list):
        for pair in zip(left, right, strict=False):
            _require_comparable(*pair)
    elif isinstance(left, dict) and isinstance(right, dict):
        for key in left.keys() & right.keys():
            _require_comparable(left[key], right[key])
    elif "text" in (kinds := {_kind(left), _kind(right)}) and (others := kinds - {"text", None}):
        raise ValueError(f"it compares text with {others.pop()}")


def _zoned(value: Any) -> Any:
    """Return a date as its midnight in UTC, and a time without a zone as UTC."""
    found = _WITHOUT_ZONE.fullmatch(value) if isinstance(value, str) else None
    return value if found is None else f"{value}{'' if found[1] else 'T00:00:00'}Z"


FUNCTIONS: dict[str, Callable[..., Any]] = {"_operate": _operate, "_zoned": _zoned}
