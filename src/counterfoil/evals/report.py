"""An eval's results, what they come to, and whether a second eval did worse."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from statistics import mean, median
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from counterfoil.core import statistics
from counterfoil.core.errors import InvalidInput
from counterfoil.core.statistics import Rate


class Trial(BaseModel):
    case: str
    repeat: int
    digest: str
    """The case's digest, so that an edited case is not compared with its earlier self."""
    checks: dict[str, str | None]
    """By the check's name, why it failed, or None if it passed."""
    path: list[str]
    tools: list[str]
    answer: str
    cost: float
    seconds: float
    violations: int
    interventions: int
    catches: dict[str, tuple[int, int]]

    @property
    def failures(self) -> dict[str, str]:
        return {name: why for name, why in self.checks.items() if why is not None}


@dataclass(frozen=True)
class Summary:
    passed: Rate
    """The mean over cases. Its interval counts each case once, since repeats of one are not independent."""
    all_of_k: dict[int, Rate]
    """By k, the chance that k tries of a case all pass (pass^k)."""
    checks: dict[str, Rate]
    catch_rates: dict[str, Rate]
    needed_a_person: Rate
    violations: int
    cost: float
    median_seconds: float
    slowest_seconds: float


def _rate(values: list[float]) -> Rate:
    rate = Rate.from_counts(sum(values), len(values))
    assert rate is not None
    return rate


class Report(BaseModel):
    format: Literal[1] = 1
    graph: str
    policy_hash: str | None
    real_effects: bool
    planned: int
    trials: list[Trial]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InvalidInput(f"{file} cannot be read: {error.strerror}.") from error
        except (ValidationError, UnicodeDecodeError):
            raise InvalidInput(f"{file} is not a report that `counterfoil eval --out` wrote.") from None

    def by_case(self) -> dict[str, list[Trial]]:
        cases = defaultdict[str, list[Trial]](list)
        for trial in self.trials:
            cases[trial.case].append(trial)
        return cases

    def summary(self) -> Summary | None:
        if not (cases := list(self.by_case().values())):
            return None
        counts = [(sum(not it.failures for it in trials), len(trials)) for trials in cases]
        ks = range(1, min(tries for _, tries in counts) + 1)
        all_of_k = {k: _rate([statistics.chance_of_all(*count, k) for count in counts]) for k in ks}
        checks, caught, missed = {}, Counter[str](), Counter[str]()
        for name in dict.fromkeys(name for it in self.trials for name in it.checks):
            marks = ([it.checks[name] is None for it in trials if name in it.checks] for trials in cases)
            checks[name] = _rate([mean(it) for it in marks if it])
        for name, (refused, let_through) in (pair for it in self.trials for pair in it.catches.items()):
            caught[name] += refused
            missed[name] += let_through
        rates = {name: Rate.from_counts(caught[name], caught[name] + missed[name]) for name in caught}
        seconds = [it.seconds for it in self.trials]
        return Summary(
            passed=all_of_k[1],
            all_of_k=all_of_k,
            checks=checks,
            catch_rates={name: rate for name, rate in rates.items() if rate},
            needed_a_person=_rate([mean(it.interventions > 0 for it in trials) for trials in cases]),
            violations=sum(it.violations for it in self.trials),
            cost=sum(it.cost for it in self.trials),
            median_seconds=median(seconds),
            slowest_seconds=max(seconds),
        )


@dataclass(frozen=True)
class Change:
    case: str
    before: float
    after: float
    why: str | None


@dataclass(frozen=True)
class Comparison:
    is_worse: bool
    p_value: float
    before: Rate
    after: Rate
    changes: list[Change]
    """The cases whose pass rate changed, worst first."""
    unpaired: list[str]
    """Cases that only one report has, or that were edited in between."""


def compare(old: Report, new: Report, alpha: float) -> Comparison:
    befores, afters = old.by_case(), new.by_case()
    paired = [name for name in befores if name in afters and befores[name][0].digest == afters[name][0].digest]
    if not paired:
        raise InvalidInput("The two reports have no case in common. Run both on the same file.")

    def rates(cases: dict[str, list[Trial]]) -> dict[str, Fraction]:
        return {name: Fraction(sum(not it.failures for it in cases[name]), len(cases[name])) for name in paired}

    before, after = rates(befores), rates(afters)
    changes = [
        Change(
            name,
            float(before[name]),
            float(after[name]),
            next((why for it in afters[name] for why in it.failures.values()), None),
        )
        for name in sorted(paired, key=lambda name: after[name] - before[name])
        if before[name] != after[name]
    ]
    p_value = statistics.chance_of_no_more([after[name] - before[name] for name in paired])
    was, now = (_rate([float(it) for it in side.values()]) for side in (before, after))
    return Comparison(p_value < alpha, p_value, was, now, changes, sorted({*befores, *afters} - {*paired}))
