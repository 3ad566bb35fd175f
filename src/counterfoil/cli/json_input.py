"""JSON given on the command line: in place, as `@file`, or as `-` for standard input."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput

# Indentation and escapes make a file larger than the value in it, whose own limit is checked later.
_LONGEST = 8 * limits.INPUT_BYTES


def parse(given: str | None, what: str, advice: str = "") -> Any:
    if given is None:
        return None
    is_file = given == "-" or given.startswith("@")
    source = _read(given, what) if is_file else given
    what = f"{what} ({given})" if is_file else what
    try:
        return json.loads(source, parse_constant=_refuse_constant, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise InvalidInput(f"{what} is nested more than {limits.DEPTH} levels deep.", code="too_deep") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{what} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid JSON: {error}. {advice}".strip()) from error


def result(given: str | None, *, is_applied: bool) -> Any:
    """Parse `--result`, which the outcome `applied` needs and no other takes."""
    if is_applied != (given is not None):
        raise InvalidInput("`applied` needs --result (null, if the effect returns nothing). No other outcome takes it.")
    return parse(given, "--result", """Text needs its quotes: --result '"sent"'.""")


def assignments(given: Sequence[str], present: Mapping[str, Any]) -> dict[str, Any]:
    """Parse each NAME=VALUE of `--set`. A value is JSON, but may lack its quotes if the present one is text."""
    values: dict[str, Any] = {}
    for name, sign, text in (it.partition("=") for it in given):
        if not (name and sign) or name in values:
            raise InvalidInput(f"--set takes NAME=VALUE, such as cents=9000, once for each name. Got {name!r:.80}.")
        is_bare = isinstance(present.get(name), str) and not text.startswith('"') and text != "null"
        values[name] = text if is_bare else parse(text, f"--set {name:.80}", "Text needs its quotes here.")
    return values


def _read(given: str, what: str) -> bytes:
    try:
        with sys.stdin.buffer if given == "-" else open(given[1:], "rb") as file:
            data = file.read(_LONGEST + 1)
    except OSError as error:
        raise InvalidInput(f"{what} cannot be read from {given.removeprefix('@')}: {error.strerror}.") from error
    if len(data) > _LONGEST:
        raise InvalidInput(f"{what} is larger than {limits.INPUT_BYTES // limits.KB} KB.", code="too_large")
    return data


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"the key {key!r:.80} appears twice")
        data[key] = value
    return data
