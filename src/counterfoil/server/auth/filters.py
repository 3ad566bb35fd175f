"""The filters that a project's `Auth` handlers return: reading one, and matching metadata against it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.graph.streaming import plain_json


@dataclass(frozen=True)
class Condition:
    key: str
    value: Any
    is_containment: bool

    def fits(self, metadata: Mapping[str, Any]) -> bool:
        return self.key in metadata and (contains if self.is_containment else _same)(metadata[self.key], self.value)


@dataclass(frozen=True)
class Filter:
    """Metadata fits if it meets every condition, and fits at least one filter of each choice."""

    conditions: Sequence[Condition] = ()
    choices: Sequence[Sequence["Filter"]] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.conditions or self.choices)

    def fits(self, metadata: Mapping[str, Any]) -> bool:
        return all(it.fits(metadata) for it in self.conditions) and all(
            any(it.fits(metadata) for it in choice) for choice in self.choices
        )

    def implied(self) -> list[list[dict[str, Any]]]:
        """Return groups of metadata for an index to look up. Whatever fits has at least one member of each group."""
        groups = [[{it.key: it.value for it in self.conditions}]] if self.conditions else []
        for choice in self.choices:
            if all(of_each := [it.implied() for it in choice]):
                groups.append([member for first, *_ in of_each for member in first])
        return groups


def parse(given: Any) -> Filter:
    """Read a filter. Anything that is not understood is refused, since skipping it would let more in."""
    budget = iter(range(limits.FILTER_TERMS))
    return _parsed(plain_json.plain(given), budget, depth=0)


def _parsed(given: Any, budget: Iterator[int], depth: int) -> Filter:
    if not isinstance(given, dict):
        raise InvalidInput(f"A filter must be a dict, and this is a {type(given).__name__}.")
    if depth > limits.FILTER_DEPTH:
        raise InvalidInput(f"A filter can nest $or and $and {limits.FILTER_DEPTH} deep. Flatten it.")
    conditions: list[Condition] = []
    choices: list[Sequence[Filter]] = []
    for key, value in given.items():
        if next(budget, None) is None:
            raise InvalidInput(f"A filter can have {limits.FILTER_TERMS} keys in all. Use fewer, as with $contains.")
        if key not in ("$or", "$and"):
            conditions += _conditions(key, value)
            continue
        if not isinstance(value, list) or not value:
            raise InvalidInput(f"A filter's {key} must be a list of at least one filter.")
        parts = [_parsed(it, budget, depth + 1) for it in value]
        choices += [parts] if key == "$or" else [[part] for part in parts]
    return Filter(conditions, choices)


def _conditions(key: str, given: Any) -> list[Condition]:
    operators = given if isinstance(given, dict) else {"$eq": given}
    if key.startswith("$") or not operators or operators.keys() - {"$eq", "$contains"}:
        raise InvalidInput(f"A filter can use only $eq, $contains, $or and $and, and it has {key!r}: {given!r}.")
    return [
        Condition(key, value if name == "$eq" or isinstance(value, list) else [value], name == "$contains")
        for name, value in operators.items()
    ]


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def contains(whole: Any, part: Any) -> bool:
    """Return whether `whole` contains `part`, as PostgreSQL's `@>` compares JSON."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        if not isinstance(whole, list):
            return False
        plain = {(isinstance(it, bool), it) for it in whole if not isinstance(it, dict | list)}
        return all(
            any(contains(it, item) for it in whole)
            if isinstance(item, dict | list)
            else (isinstance(item, bool), item) in plain
            for item in part
        )
    return _same(whole, part)
