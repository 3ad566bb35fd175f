"""Showing text so that nothing in it can hide."""

import json
import re

_BEYOND_ASCII = re.compile(r"[^ -~]")
# Python calls these printable, but they draw nothing: joiners, fillers, variation selectors, the blank Braille cell.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)


def visible(text: str) -> str:
    """Replace unprintable characters with JSON's escapes, so that JSON stays JSON and keeps its value."""
    return _BEYOND_ASCII.sub(_shown, text)


def _shown(match: re.Match[str]) -> str:
    character = match[0]
    return character if character.isprintable() and not _BLANK.match(character) else json.dumps(character)[1:-1]
