"""Budget limits: checking them, reporting one that is spent, and raising it by a grant."""

from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from functools import partial
from typing import Any

from counterfoil.core.errors import Problem

Number = int | Decimal

# The thread's own context belongs to the user's code, which may have lowered its precision.
_EXACT = Context(prec=60)
_LEAST, _MOST = Decimal("1e-18"), Decimal("1e30")
total = _EXACT.add
exactly = partial(localcontext, _EXACT)

# As the name of the effect, on an approval that raises a limit instead.
RAISE_BUDGET = "raise_budget"


@dataclass(frozen=True)
class Spent:
    name: str
    """The key in the policy, or `tenant_cost` or `tenant_amount`."""
    limit: Number
    used: Number
    wanted: Number = 0
    """What was asked for on top of `used`, where that is known beforehand."""
    day: str | None = None
    """The day in UTC, for a tenant's limit."""

    @property
    def new_limit(self) -> Decimal:
        """The limit after a grant. Doubling lets a step finish in the end, though it starts over at each grant."""
        most = max(self.limit, self.used)
        return max(total(most, most), total(self.used, self.wanted)) or Decimal(1)

    def __str__(self) -> str:
        whose = f"tenant's {self.name.removeprefix('tenant_')} for {self.day} (UTC)" if self.day else self.name
        more = f", and {plain(self.wanted)} more is asked for" if self.name.endswith("amount") else ""
        return f"The budget for {whose} is spent: {plain(self.used)} of {plain(self.limit)} is used{more}."

    def problem(self) -> Problem:
        key = self.name.replace("tenant_", "tenant_per_day.")
        advice = f"Look for a loop, or raise budget.{key} in the policy and then fork the run or start another."
        return Problem(code(self.name), f"{self} {advice}")

    def request(self) -> dict[str, Any]:
        """Return the arguments of the approval that would raise this limit."""
        numbers = {"used": self.used, "limit": self.limit, "new_limit": self.new_limit}
        day = {"day": self.day} if self.day else {}
        return {"budget": self.name, **day, **{key: plain(number) for key, number in numbers.items()}}


class Overspent(Exception):
    def __init__(self, spent: Spent) -> None:
        self.spent = spent


def code(name: str) -> str:
    return f"budget_{name}"


def is_code(error_code: str) -> bool:
    """Return whether a run that failed with this code had spent a budget."""
    return error_code.startswith(code(""))


def plain(number: Number) -> int | str:
    """Return a number as JSON data. A fraction of money is text, which keeps it exact."""
    return int(number) if number == int(number) else f"{number:f}".rstrip("0")


def require_room(name: str, limit: Number | None, used: Number, wanted: Number = 0, day: str | None = None) -> None:
    """Raise `Overspent` unless `wanted` fits. With 0, some room must be left, since the size is known only later."""
    if limit is not None and (total(used, wanted) > limit if wanted else used >= limit):
        raise Overspent(Spent(name, limit, used, wanted, day))


@dataclass(frozen=True)
class Caps:
    """The budget limits that the ledger enforces."""

    effects: int | None = None
    amount: Decimal | None = None
    tenant_amount: Decimal | None = None


def size_of(amount: Any) -> Decimal | None:
    """Return what a stored amount counts for, or None if it is no number. A negative amount earns no credit."""
    try:
        size = Decimal(str(amount)).copy_abs()
    except ArithmeticError:
        return None
    return size and max(size, _LEAST) if size.is_finite() and size < _MOST else None
