"""A limit that has been reached, and what a grant makes of it."""

from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

from counterfoil.core.errors import Problem

Number = int | Decimal

# The thread's own context belongs to the user's code, which may have lowered its precision.
_EXACT = Context(prec=60)
_LEAST, _MOST = Decimal("1e-18"), Decimal("1e30")
total = _EXACT.add

# As the name of the effect, on an approval that raises a limit instead.
RAISE_BUDGET = "raise_budget"


@dataclass(frozen=True)
class Spent:
    name: str
    """The key in the policy, or `tenant_cost` or `tenant_amount`."""
    limit: Number
    used: Number
    wanted: Number = 0
    """What was asked for on top of that, where it is known beforehand."""
    day: str | None = None
    """For a tenant's limit."""

    @property
    def new_limit(self) -> Decimal:
        """Doubling lets a step finish in the end, though it starts over at each grant."""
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
        """As the arguments of an approval."""
        numbers = {"used": self.used, "limit": self.limit, "new_limit": self.new_limit}
        day = {"day": self.day} if self.day else {}
        return {"budget": self.name, **day, **{key: plain(number) for key, number in numbers.items()}}


class Overspent(Exception):
    def __init__(self, spent: Spent) -> None:
        self.spent = spent


def code(name: str) -> str:
    return f"budget_{name}"


def plain(number: Number) -> int | str:
    """As JSON. A fraction of money is text, which keeps it exact."""
    return int(number) if number == int(number) else f"{number:f}".rstrip("0")


def require_room(name: str, limit: Number | None, used: Number, wanted: Number = 0, day: str | None = None) -> None:
    """With nothing `wanted`, there has to be some room left, since the size is known only afterwards."""
    if limit is not None and (total(used, wanted) > limit if wanted else used >= limit):
        raise Overspent(Spent(name, limit, used, wanted, day))


@dataclass(frozen=True)
class Caps:
    """The limits that the ledger keeps."""

    effects: int | None = None
    amount: Decimal | None = None
    tenant_amount: Decimal | None = None


def size_of(amount: Any) -> Decimal | None:
    """What a stored amount counts for, if it is a number. A negative one must not earn credit."""
    try:
        size = Decimal(str(amount)).copy_abs()
    except ArithmeticError:
        return None
    return size and max(size, _LEAST) if size.is_finite() and size < _MOST else None
