"""When a cron fires. Expressions are read by croniter, as on LangGraph's server, and `;` joins several."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from counterfoil.core.errors import InvalidInput

_CURE = 'Use a cron expression, such as "0 9 * * 1-5".'


def next_time(schedule: str, timezone: str | None, after: float, end: float | None) -> float | None:
    """Return the schedule's first time after `after`, or None if it has no more by `end`."""
    try:
        zone = ZoneInfo(timezone) if timezone else UTC
    except (LookupError, ValueError, OSError):
        raise InvalidInput(f'timezone: There is no zone {timezone!r}. Use a name such as "Europe/Paris".') from None
    times = [_next_of(expression.strip(), zone, after) for expression in schedule.split(";")]
    return min((it for it in times if it is not None and (end is None or it <= end)), default=None)


def require_a_time(schedule: str) -> None:
    """Refuse a schedule that is malformed or will never fire, such as one for 31 February."""
    if next_time(schedule, None, datetime.now(UTC).timestamp(), None) is None:
        raise InvalidInput(f"schedule: {schedule!r} names no time that is still to come. {_CURE}")


def _next_of(expression: str, zone: tzinfo, after: float) -> float | None:
    from croniter import CroniterBadDateError, croniter  # Importing it starts a subprocess.

    # When clocks go back, croniter gives a time of day twice, and a daily job would do the day's work again.
    # As in cron itself, only a schedule with `*` for its minutes or hours goes on through the repeated hour.
    is_interval = any(field.startswith(("*", "@hourly")) for field in expression.lower().split()[:2])
    try:
        times = croniter(expression, datetime.fromtimestamp(after, zone))
        following: float = times.get_next(float)
        while not is_interval and datetime.fromtimestamp(following, zone).fold:
            following = times.get_next(float)
    except CroniterBadDateError:
        return None
    except ValueError as error:
        raise InvalidInput(f"schedule: {str(error).rstrip('.')}. {_CURE}") from None
    return following
