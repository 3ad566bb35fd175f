"""Keeping a server's credentials out of results, errors and logs."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

_MARK = "[secret]"
# Hiding anything shorter would garble text and protect nothing.
_SHORTEST = 6
_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie|dsn|(^|_)pat$", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not name.lower().endswith(("path", "file", "dir"))


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        # Each line too, since a log is read line by line.
        parts = (part for value in values for part in (value, *map(str.strip, value.splitlines())))
        given = {part for part in parts if len(part) >= _SHORTEST}
        spellings = {form for it in given for form in (it, quote(it, safe=""), json.dumps(it)[1:-1], repr(it)[1:-1])}
        self._pattern = spellings and re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    def hidden_in(self, data: Any) -> Any:
        """Text, or JSON data."""
        if not isinstance(self._pattern, re.Pattern):
            return data
        if isinstance(data, dict):
            return {self.hidden_in(key): self.hidden_in(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hidden_in(item) for item in data]
        return self._pattern.sub(_MARK, data) if isinstance(data, str) else data
