"""JSON given on the command line: in place, as `@file`, or as `-` for standard input."""

import json
import sys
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
