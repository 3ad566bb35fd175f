"""The success rate of a chain of steps, with and without checks. It assumes that steps fail independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Repairs:
    accuracy: float = 1.0
    """The chance that a repair is right. A wrong repair meets the same check again."""
    most: int = 1
    cost: float = 1.0
    """The cost of one repair, where a step costs 1."""


@dataclass(frozen=True)
class Line:
    step: int
    without_gates: float
    with_gates: float
    cost: float
    """The expected cost with checks, if every step is run."""


def _after_an_error(catch: float, repairs: Repairs) -> tuple[float, float]:
    """Return the chance that an error is put right, and the expected number of repairs."""
    tried = sum(catch * (catch * (1 - repairs.accuracy)) ** attempt for attempt in range(repairs.most))
    return tried * repairs.accuracy, tried


def lines(accuracies: Sequence[float], catches: Sequence[float], repairs: Repairs) -> Iterator[Line]:
    bare, gated, cost = 1.0, 1.0, 0.0
    for step, (accuracy, catch) in enumerate(zip(accuracies, catches, strict=True), 1):
        mended, tried = _after_an_error(catch, repairs)
        bare *= accuracy
        gated *= accuracy + (1 - accuracy) * mended
        cost += 1 + (1 - accuracy) * tried * repairs.cost
        yield Line(step, bare, gated, cost)


def success(accuracies: Sequence[float], catch: float, repairs: Repairs) -> float:
    return [*lines(accuracies, [catch] * len(accuracies), repairs)][-1].with_gates


def catch_for(target: float, accuracies: Sequence[float], repairs: Repairs) -> float | None:
    """Return the least catch rate, the same at each step, that reaches `target`, or None if even 100% would not."""
    if success(accuracies, 1, repairs) < target - 1e-12:
        return None
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (low, middle) if success(accuracies, middle, repairs) >= target else (middle, high)
    return high
