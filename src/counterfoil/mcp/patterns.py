"""Matching a JSON Schema's patterns, which are ECMAScript's and come from someone else's server, in bounded time."""

import math
import re
import time
from functools import lru_cache

import regex

_SECONDS = 0.25
# Compiling writes out each repeat's minimum count, and has no timeout.
_LARGEST = 100_000
_COUNT = re.compile(r"(\)\s*)?(?<!\\u)\{(\d+)(?:,\d*)?\}")
# What only ECMAScript can spell. The last choice steps over any other escape.
_FOREIGN = re.compile(
    r"\\u\{(?P<point>[0-9a-fA-F]+)\}|\\k<(?P<group>\w+)>|\\c(?P<control>[a-zA-Z])|(?P<any>\[\^\])|\\."
)
# Without the `u` flag these are halves of a character, which Python's text does not have.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Matcher:
    """Matches patterns for one check of a value, all within a quarter of a second."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS
        self.was_unsure = False

    def search(self, pattern: str, text: str) -> bool | None:
        """Return whether the text matches, or None if the pattern cannot be read or time has run out."""
        began, found = time.thread_time(), None
        try:
            if self._seconds_left > 0 and (compiled := _compiled(pattern)):
                found = compiled.search(text, timeout=self._seconds_left, concurrent=True) is not None
            self._seconds_left -= time.thread_time() - began
        except (TimeoutError, MemoryError):
            self._seconds_left = 0
        self.was_unsure |= found is None
        return found


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> regex.Pattern[str] | None:
    try:
        counts = [(bool(is_group), int(count) or 1) for is_group, count in _COUNT.findall(pattern)]
        size = len(pattern) + sum(count for is_group, count in counts if not is_group)
        if size * math.prod(count for is_group, count in counts if is_group) > _LARGEST or _SURROGATE.search(pattern):
            return None
        return regex.compile(_FOREIGN.sub(_respelled, pattern), cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        return None


def _respelled(found: re.Match[str]) -> str:
    if found["point"]:
        return f"\\U{int(found['point'], 16):08x}"
    if found["group"]:
        return f"(?P={found['group']})"
    if found["control"]:
        return f"\\x{ord(found['control']) % 32:02x}"
    return r"[\s\S]" if found["any"] else found[0]
