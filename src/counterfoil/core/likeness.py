"""Comparing the arguments of two calls that are not equal, as plain JSON data.

Nothing here decides that an action was done. These guesses choose between asking a person, asking again, and failing
the run with advice. A stored result is handed out only on the strength of a key, equal arguments, or a person's word.
"""

import re
from collections.abc import Collection, Iterator, Set
from contextlib import suppress
from datetime import datetime
from typing import Any

from counterfoil.core.keys import folded

Path = tuple[str, ...]
Arguments = dict[str, Any]
Outline = frozenset[tuple[Path, Any]]

_NUMBER = re.compile(r"\s*[+-]?\d[\d,]*(\.\d+)?\s*")
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b", re.IGNORECASE)
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:?\d\d)?|\b\d{10,19}(\.\d+)?\b")
# A run of hex digits, or a long one of mixed letters and digits, as `uuid4().hex[:8]` and `token_urlsafe` give.
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?=[0-9]{0,32}[a-f])[0-9a-f]{6,64}(?![A-Za-z0-9])"
    r"|(?<![\w-])(?=[\w-]{0,32}[a-z])(?=(?:[a-z0-9_-]{0,16}[A-Z]){4})[\w-]{16,128}(?![\w-])"
)
_DATE = r"(?P<date>\d{4}-\d\d-\d\d[T ])?"
_CLOCK = re.compile(_DATE + r"(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(?P<seconds>:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?")
_STAMP = re.compile(r"(?<![\d.])(?:(?P<day>20\d{6})[T_-]?(?P<time>\d{6})\d*|\d{10,19}(\.\d+)?)(?!\d)")
_JUST_NOW = 120
_NAMES_AN_ID = re.compile(r"(^|_)ids?$|[a-z]I[dD]s?$")
_NAMES_PROSE = re.compile(r"(^|_)(text|body|subject|message|content|note|comment|summary|description|draft|reply)$")
_ANY = "\0"
_DAY = 86400


def leaves(value: Any, path: Path = (), *, by_position: bool = True) -> Iterator[tuple[Path, Any]]:
    """Yield each value in the data that holds no others, with its place."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*path, name), by_position=by_position)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, str(index)) if by_position else path, by_position=by_position)
    else:
        yield path, value


def values_in(data: Any) -> set[str]:
    """Return every text and number in the data, as text."""
    return {str(value) for _, value in leaves(data, by_position=False)}


def differences(one: Arguments, other: Arguments) -> dict[Path, tuple[Any, Any]]:
    """Return the two values at each place where they differ. One that is absent is `...`."""
    ours, theirs = dict(leaves(one)), dict(leaves(other))
    pairs = ((path, (ours.get(path, ...), theirs.get(path, ...))) for path in ours | theirs)
    return {path: pair for path, pair in pairs if pair[0] != pair[1]}


def names_of(paths: Collection[Path]) -> list[str]:
    """Return each place as a user would write it, such as `payment.ref`."""
    return list(dict.fromkeys(".".join(part for part in path if not part.isdecimal()) for path in paths))


def is_rewording(one: Arguments, other: Arguments) -> bool:
    """Return whether nothing but text differs. A number that is written as text is a number.

    An address, an account or a code is no text, unless only its case, a time or a random id in it differs. One word
    is taken for such a code, unless it is a plain word under a name like `text` or `subject`.
    """
    found = differences(one, other)
    changed = (value for pair in found.values() for value in pair if value is not ...)
    if not all(isinstance(value, str) and not _NUMBER.fullmatch(value) for value in changed):
        return False
    pairs = (pair for path, pair in found.items() if not (_NAMES_PROSE.search(path[-1]) and all(map(_is_word, pair))))
    return not any(_is_code(a) and _is_code(b) and _bare(a) != _bare(b) for a, b in pairs)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value.isalpha() and not value.isupper()


def _is_code(value: Any) -> bool:
    return isinstance(value, str) and value.isascii() and (len(value.split()) == 1 or value.isupper())


def _bare(text: str) -> str:
    return folded(_CLOCK.sub(_ANY, _TIME.sub(_ANY, _without_random(text))))


def _without_random(text: str) -> str:
    return _TOKEN.sub(_ANY, _RANDOM.sub(_ANY, text))


def is_random(value: Any) -> bool:
    """Return whether the value is one word, with a random id in it."""
    return isinstance(value, str) and len(value) < 100 and " " not in value and _without_random(value) != value


def differ_by_chance(one: Arguments, other: Arguments, times: tuple[float, float]) -> bool:
    """Return whether two calls, made at these times, differ only by random ids and readings of the clock.

    Where nothing is left that is equal, such a value is taken to name what is acted on.
    """

    def steady(value: Any, at: float) -> Any:
        value = without_clock(value, at)
        return _without_random(value) if isinstance(value, str) else value

    pairs = differences(one, other).values()
    return len(pairs) < len(list(leaves(one))) and all(steady(a, times[0]) == steady(b, times[1]) for a, b in pairs)


def without_clock(value: Any, now: float) -> Any:
    """Return the value without whatever in it was read from the clock at about the time `now`, in any zone."""

    def is_now(minute: str) -> bool:  # Zones differ by quarters of an hour.
        return (int(minute) - now // 60 + 1) % 15 < 3

    def clock(found: re.Match[str]) -> str:
        is_whole = found["seconds"] in (None, ":00") and int(found["minute"]) % 5 == 0  # As a slot in a calendar is.
        is_today = not found["date"] or _is_near(found["date"][:10] + "T12:00+00:00", now, 2 * _DAY)
        return _ANY if is_today and is_now(found["minute"]) and not is_whole else found[0]

    def stamp(found: re.Match[str]) -> str:
        if found["day"]:
            return _ANY if is_now(found["time"][2:4]) and _is_near(found["day"], now, 2 * _DAY) else found[0]
        return _ANY if _is_near(found[0], now, _JUST_NOW) else found[0]

    if isinstance(value, str):
        return _STAMP.sub(stamp, _CLOCK.sub(clock, value) if ":" in value else value)
    return _ANY if isinstance(value, int | float) and value > 1e9 and _is_near(str(value), now, _JUST_NOW) else value


def outline(arguments: Arguments, *, keyed_at: float | None = None) -> Outline:
    """Return the arguments without what tends to change when code runs again: prose, times, random ids and order.

    For a keyless call, amounts go too. A key is the user's word that calls differ, so for a keyed call less goes:
    `keyed_at` is when it was made, and only times near that count as readings of the clock.
    """
    found = list(leaves(arguments, by_position=False))
    # With nothing else to name what is acted on, a UUID in a keyed call is taken to be that name.
    is_named = any(isinstance(value, str) and _steady(value, keyed_at, True) == value for _, value in found)
    masks_ids = keyed_at is None or is_named

    def masked(path: Path, value: Any) -> Any:
        if isinstance(value, str):
            return _steady(value, keyed_at, masks_ids)
        if value is None or isinstance(value, bool) or _NAMES_AN_ID.search(path[-1]):
            return value
        return _ANY if keyed_at is None or _is_near(str(value), keyed_at) else value

    return frozenset((path, masked(path, value)) for path, value in found)


def _steady(text: str, keyed_at: float | None, masks_ids: bool) -> str:
    words = len(text.split(maxsplit=4))
    if words >= (3 if keyed_at is None else 4) or (len(text) > 20 and not text.isascii()):  # Some scripts have no gaps.
        return _ANY
    text = _RANDOM.sub(_ANY, text) if masks_ids else text
    text = _TIME.sub(lambda found: _ANY if keyed_at is None or _is_near(found[0], keyed_at) else found[0], text)
    if words > 1 and keyed_at is None:
        text = re.sub(r"\d+", _ANY, text)
    return ",".join(sorted(part.strip() for part in text.split(",")))


def _is_near(time: str, now: float, within: float = _DAY) -> bool:
    with suppress(ValueError, OverflowError):
        if any(abs(float(time) / unit - now) < within for unit in (1, 1e3, 1e6, 1e9)):
            return True
    with suppress(ValueError, OverflowError, OSError):
        return abs(datetime.fromisoformat(time.rstrip(".")).timestamp() - now) < within
    return False


def are_items_of(given: Set[str], one: Arguments, other: Arguments) -> bool:
    """Return whether the calls differ by values that their task was given, as two turns of a loop do."""
    ours, theirs = (set(leaves(arguments, by_position=False)) for arguments in (one, other))
    places = [{path for path, value in own if str(value) in given} for own in (ours - theirs, theirs - ours)]
    return bool(places[0] & places[1])


def differ_as(example: dict[Path, tuple[Any, Any]], found: dict[Path, tuple[Any, Any]]) -> bool:
    """Return whether two calls differ only where the example's did, and by no more than case where that is all."""
    return all(path in example and (_is_slight(pair) or not _is_slight(example[path])) for path, pair in found.items())


def _is_slight(pair: tuple[Any, Any]) -> bool:
    return all(isinstance(value, str) for value in pair) and folded(pair[0]) == folded(pair[1])
