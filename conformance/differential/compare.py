"""Finds where two servers' replies differ, other than in their ids and in the times at which things happened."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from difflib import SequenceMatcher
from typing import Any

ABSENT = "<absent>"

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?")
_PORT = re.compile(r"(?<=127\.0\.0\.1:)\d+")


@dataclass(frozen=True)
class Difference:
    path: str
    """The scenario, the step and the keys that lead to the value, joined by slashes. A list's index is left out."""
    there: Any
    here: Any


def masked(value: Any) -> Any:
    """Replace ids and recent times. A time's zone stays, as does any time that a graph or a schedule chose."""

    def time(match: re.Match[str]) -> str:
        when = datetime.fromisoformat(match[0]).replace(tzinfo=UTC)
        return "<time>" if abs(when - datetime.now(UTC)) < timedelta(days=1) else match[0]

    if isinstance(value, dict):
        return {masked(key): masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return _PORT.sub("<port>", _TIME.sub(time, _ID.sub("<id>", value))) if isinstance(value, str) else value


@dataclass
class Comparison:
    """Compares one scenario's replies. An id there must stand for the same id here throughout, and the reverse."""

    _here_for: dict[str, str] = field(default_factory=dict)
    _there_for: dict[str, str] = field(default_factory=dict)

    def of(self, path: str, there: Any, here: Any) -> Iterator[Difference]:
        if isinstance(there, dict) and isinstance(here, dict) and ("refused" in there) == ("refused" in here):
            yield from self._of_objects(path, there, here)
        elif isinstance(there, list) and isinstance(here, list):
            yield from self._of_lists(path, there, here)
        elif json.dumps(masked(there)) != json.dumps(masked(here)):  # As JSON, in which 1 is neither 1.0 nor true.
            yield Difference(path, masked(there), masked(here))
        elif isinstance(there, str) and not self._pairs(there, here):
            yield Difference(path, masked(there), "<another id>")

    def _pairs(self, there: str, here: str) -> bool:
        return all(
            self._here_for.setdefault(theirs, ours) == ours and self._there_for.setdefault(ours, theirs) == theirs
            for theirs, ours in zip(_ID.findall(there), _ID.findall(here), strict=True)
        )

    def _of_objects(self, path: str, there: dict[str, Any], here: dict[str, Any]) -> Iterator[Difference]:
        unpaired = list(here)
        for key, value in there.items():
            if (ours := next((it for it in unpaired if masked(it) == masked(key)), None)) is None:
                yield Difference(f"{path}/{masked(key)}", masked(value), ABSENT)
                continue
            unpaired.remove(ours)
            yield from self.of(f"{path}/{masked(key)}", key, ours)
            yield from self.of(f"{path}/{masked(key)}", value, here[ours])
        for key in unpaired:
            yield Difference(f"{path}/{masked(key)}", ABSENT, masked(here[key]))

    def _of_lists(self, path: str, there: list[Any], here: list[Any]) -> Iterator[Difference]:
        """Pair the items in order. If one list is longer, align them first, so that one extra is one difference."""
        blocks = [("equal", 0, len(there), 0, len(here))]
        if len(there) != len(here):
            blocks = SequenceMatcher(None, [*map(_kind, there)], [*map(_kind, here)], autojunk=False).get_opcodes()
        for verdict, start, end, our_start, our_end in blocks:
            theirs, ours = there[start:end], here[our_start:our_end]
            if verdict == "equal":
                for pair in zip(theirs, ours, strict=True):
                    yield from self.of(path, *pair)
            else:
                yield from (Difference(path, masked(item), ABSENT) for item in theirs)
                yield from (Difference(path, ABSENT, masked(item)) for item in ours)


def _kind(item: Any) -> str:
    """Return what an item is aligned by: for a stream's part, its name and what it tells of."""
    if not isinstance(item, dict):
        return json.dumps(masked(item))
    if len(item) == 1 and isinstance(data := next(iter(item.values())), dict):
        return json.dumps(masked([*item, *map(data.get, ("event", "type", "name")), "__interrupt__" in data]))
    return json.dumps(masked([*item.values()]) if len(item) == 1 else "object")
