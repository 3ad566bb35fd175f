"""Figures, and how they stand against their targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

SQLITE, POSTGRES, AWAY = "SQLite", "PostgreSQL", "PostgreSQL, 1 ms away"


class Invalid(Exception):
    """The work that was measured is not the work that was meant, so its figures say nothing."""


def require(found: object, expected: object) -> None:
    if found != expected:
        raise Invalid(f"Found {found!r:.300} in place of {expected!r:.300}.")


@dataclass(frozen=True)
class Result:
    measure: str
    unit: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    """For the ratio of ours to theirs or, if `is_absolute`, for ours."""
    more_is_better: bool = False
    is_absolute: bool = False
    database: str | None = None
    """The column in the table of ratios, where results with the same `measure` share a row."""
    setup: str = ""
    """How ours was run, if not as it comes."""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def is_met(self) -> bool:
        figure = self.ours if self.is_absolute else self.ratio
        return self.target is None or (figure >= self.target if self.more_is_better else figure <= self.target)

    @property
    def verdict(self) -> str:
        if self.target is None:
            return " | "
        bound, unit = "least" if self.more_is_better else "most", f" {self.unit}" if self.is_absolute else ""
        return f"at {bound} {self.target:.3g}{unit} | {'met' if self.is_met else 'missed'}"


def show(title: str, samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Gives the medians."""
    print(f"\n{title}")
    for name, some in samples.items():
        low, _, high = quantiles(some, n=4, method="inclusive") if len(some) > 1 else [some[0]] * 3
        print(f"  {name:<44}{median(some):>9.2f}   quartiles {low:.2f} to {high:.2f}, of {len(some)}", flush=True)
    return {name: median(some) for name, some in samples.items()}


def table(results: Sequence[Result]) -> bool:
    """Print every figure and then the ratios by database. Return whether every target is met."""
    print("\n| Measure | Counterfoil | Compared with | Ratio | Target | |\n|---|---|---|---|---|---|")
    for it in results:
        ours, theirs = (f"{figure:.{1 if figure >= 10 else 2}f} {it.unit}" for figure in (it.ours, it.theirs))
        name = f"{it.measure}, on {it.database}" if it.database else it.measure
        ours = f"{it.setup}, {ours}" if it.setup else ours
        print(f"| {name} | {ours} | {it.peer}, {theirs} | {it.ratio:.2f} | {it.verdict} |")
    _ratios([it for it in results if it.database])
    return all(it.is_met for it in results)


def _ratios(results: Sequence[Result]) -> None:
    rows: dict[str, dict[str | None, str]] = {}
    for it in results:
        cell = f"{it.ratio:.2f}" if it.target is None else f"{it.ratio:.2f} ({it.verdict.replace(' |', ':')})"
        rows.setdefault(it.measure, {})[it.database] = cell
    if rows:
        print(f"\n| Ratio in one run | {SQLITE} | {POSTGRES} | {AWAY} |\n|---|---|---|---|")
    for measure, cells in rows.items():
        print(f"| {measure} | {' | '.join(cells.get(it, '') for it in (SQLITE, POSTGRES, AWAY))} |")
