"""The few statistics that evals and reliability need. Intervals are for 95%."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import comb, lcm, sqrt
from statistics import NormalDist
from typing import Self

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float
    of: int

    @classmethod
    def from_counts(cls, hits: float, of: int) -> Self | None:
        """Return a rate with Wilson's interval, which holds up near 0 and 1, or None if `of` is 0."""
        if not of:
            return None
        value, pull = hits / of, _Z**2 / of
        middle, half = value + pull / 2, _Z * sqrt(value * (1 - value) / of + pull / (4 * of))
        return cls(value, max((middle - half) / (1 + pull), 0), min((middle + half) / (1 + pull), 1), of)

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%}, of {self.of:,})"


def chance_of_all(passes: int, tries: int, k: int) -> float:
    """Return the unbiased estimate that `k` new tries of a case would all pass."""
    return comb(passes, k) / comb(tries, k)


def chance_of_no_more(differences: Sequence[Fraction]) -> float:
    """Return the exact, one-sided p-value of a paired permutation test: the chance of so low a sum by random signs.

    Where each difference is 1, 0 or -1, this is McNemar's exact test.
    """
    scale = lcm(*(it.denominator for it in differences))
    sums = {0: 1.0}
    for size, count in Counter(abs(int(it * scale)) for it in differences if it).items():
        chances = [(size * (2 * heads - count), comb(count, heads) / 2**count) for heads in range(count + 1)]
        before, sums = sums, {}
        for total, chance in before.items():
            for more, share in chances:
                sums[total + more] = sums.get(total + more, 0) + chance * share
    seen = sum(differences) * scale
    return min(sum(chance for total, chance in sums.items() if total <= seen), 1.0)
