"""Gives generated programs values that stay equal while their form changes from one process to the next."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

PEOPLE = (
    *("ann", "bob", "cyd", "dee", "eli", "fay", "gus", "hal", "ida", "jon", "kim", "lou"),
    *("max", "ned", "ora", "pat", "quin", "rex", "sue", "tom", "uma", "vic", "wes", "xia"),
)


def _form(spelling: int) -> int:
    """Pick one of three forms, by the place in the program and this process's hash seed."""
    return (hash("form") + spelling) % 3


def due(to: str, spelling: int) -> datetime:
    """Return the person's own instant, in one of three time zones."""
    instant = datetime(2030, 1, 1, 12, tzinfo=UTC) + timedelta(hours=PEOPLE.index(to))
    return instant.astimezone(timezone(timedelta(hours=(0, 1, -5)[_form(spelling)])))


def price(to: str, spelling: int) -> Decimal:
    """Return the person's own amount, with up to two trailing zeros. Some differ only in the place of the point."""
    digits, tens = divmod(PEOPLE.index(to), 3)
    return Decimal(f"{(digits + 1) * 10**tens}.0{'0' * _form(spelling)}") / 2


def delay(to: str) -> float:
    """Return how many seconds of other work come before a call, so that concurrent calls change places."""
    return hash(to) % 5 * 0.003
