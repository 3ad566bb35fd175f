"""Keeping a server's credentials out of results, errors and logs."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

_MARK = "[secret]"
# Hiding anything shorter would garble text and protect nothing.
_SHORTEST = 6
_SHORTEST_RANDOM_KEY = 20
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(r"key|token|secret|pass|pwd$|auth|credential|cookie|dsn|^pat$")
# These only have such a word in them.
_LOOKALIKE = re.compile(
    r"key(word|board|space|map|frame|cloak)s?|(mon|tur|hoc|hot)keys?|tokeni[sz].*|secretar.*|author(s|ity)?"
    r"|(by|com)pass|pass(through|thru|ive|enger|es)s?"
)
# A name that ends in one of these says something about a secret, as `TOKEN_URL` and `AUTH_MODE` do.
_ABOUT_A_SECRET = re.compile(
    r"(.*path|.*file|.*dir|directory|name|user|username|email|type|mode|method|scheme|provider|algorithm|format|prefix|scope"
    r"|host|domain|region|issuer|audience|endpoint|version|enabled|required|limit|budget|count|size|length|ttl|timeout"
    r"|expiry|lifetime|seconds|ms)s?"
)
# A key of one of these kinds opens nothing.
_PLAIN_KEYS = ("sort", "primary", "foreign", "partition", "project", "space", "cache", "routing")
_PLAIN_URL = re.compile(r"https?://[\w.:-]+(/[a-zA-Z._-]{0,15}\d?)*")
_SCHEMES = ("bearer", "basic", "token", "bot", "apikey")


def secrets_in(name: str, value: str) -> list[str]:
    """Return what has to be hidden of a variable, a header or an option. In doubt, that is its value."""
    words = [word.lower() for word in _WORD.findall(name)]
    telling = [word for word in words if _SECRET_WORD.search(word) and not _LOOKALIKE.fullmatch(word)]
    if not telling or name in ("PWD", "OLDPWD") or _ABOUT_A_SECRET.fullmatch(words[-1]):
        return []
    is_count = value.isdecimal() and (telling[-1].endswith(("tokens", "keys")) or words[0] in ("max", "min", "num"))
    is_plain_key = telling == ["key"] and words[-1] == "key" and len(words) > 1 and words[-2] in _PLAIN_KEYS
    is_address = words[-1] in ("url", "uri") and "secret" not in words and _PLAIN_URL.fullmatch(value)
    # Azure calls its access keys primary and secondary, so only what is too short to be one is let through.
    if is_count or is_address or (is_plain_key and len(value) < _SHORTEST_RANDOM_KEY):
        return []
    scheme, _, token = value.partition(" ")
    has_scheme = scheme.lower() in _SCHEMES or any("auth" in word for word in telling)
    return [value, token.strip()] if token and has_scheme else [value]


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        # Each line too, since a log is read line by line.
        parts = (part for value in values for part in (value, *map(str.strip, value.splitlines())))
        given = {part for part in parts if len(part) >= _SHORTEST}
        spellings = {form for it in given for form in (it, quote(it, safe=""), json.dumps(it)[1:-1], repr(it)[1:-1])}
        self._pattern = spellings and re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    def hidden_in(self, data: Any) -> Any:
        """Return text or JSON data with each secret replaced by a mark."""
        if not isinstance(self._pattern, re.Pattern):
            return data
        if isinstance(data, dict):
            return {self.hidden_in(key): self.hidden_in(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hidden_in(item) for item in data]
        return self._pattern.sub(_MARK, data) if isinstance(data, str) else data
