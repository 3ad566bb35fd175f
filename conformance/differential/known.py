"""Reads `differences.yaml`, the one list of the ways in which we differ from `langgraph dev`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from conformance.differential.compare import ABSENT, Difference

_KINDS = {"<text>": str, "<number>": int | float, "<object>": dict, "<list>": list}


@dataclass(frozen=True, eq=False)
class Case:
    at: str
    there: Any = ABSENT
    here: Any = ABSENT

    def covers(self, found: Difference) -> bool:
        return (
            bool(re.fullmatch(self.at, found.path)) and _fits(self.there, found.there) and _fits(self.here, found.here)
        )


@dataclass(frozen=True)
class Entry:
    what: str
    why: str
    cases: list[Case]


def _fits(pattern: Any, value: Any) -> bool:
    if isinstance(pattern, str) and pattern in _KINDS:
        return isinstance(value, _KINDS[pattern]) and value != ABSENT
    if pattern == "<accepted>":
        return isinstance(value, dict) and value.get("status") == 200
    if isinstance(pattern, dict) and isinstance(value, dict):
        keys = pattern.keys() - {"..."}
        has_keys = keys <= value.keys() if "..." in pattern else keys == value.keys()
        return has_keys and all(_fits(pattern[key], value[key]) for key in keys)
    if isinstance(pattern, list) and isinstance(value, list):
        return len(pattern) == len(value) and all(map(_fits, pattern, value))
    return type(pattern) is type(value) and pattern == value


def entries() -> list[Entry]:
    listed = yaml.safe_load(Path(__file__).with_name("differences.yaml").read_text(encoding="utf-8"))
    return [Entry(it["what"], it["why"], [Case(**case) for case in it["cases"]]) for it in listed]


def sort_out(found: Iterable[Difference]) -> tuple[list[Difference], list[Case]]:
    """Return the differences that are not listed, and the listed cases that did not occur."""
    cases = [case for entry in entries() for case in entry.cases]
    unlisted, seen = [], set()
    for difference in found:
        covering = [case for case in cases if case.covers(difference)]
        seen.update(covering)
        unlisted += [] if covering else [difference]
    return unlisted, [case for case in cases if case not in seen]
