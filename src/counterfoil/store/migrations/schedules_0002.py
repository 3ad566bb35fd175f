"""The part of migration 0002 that rewrites a schedule from cronsim's dialect into croniter's, keeping its times.

| | cronsim | croniter |
|---|---|---|
| Seconds | The first of six fields | The last |
| `5-5` | 5 | Every value |
| `1/2` as a weekday | Reaches Sunday, as 7 | Stops at Saturday |
| The last Friday, the last working day | `5L`, `LW` | `L5`, `31W` |
| A day must match both of its fields | If either begins with `*` | If either has `#`, `W` or a weekday's `L` |
"""

from contextlib import suppress
from itertools import product

from croniter import croniter

_DAY, _MONTH, _WEEKDAY = 2, 3, 4
_VALUES = (range(60), range(24), range(1, 32), range(1, 13), range(8), range(60))  # In croniter's order.
_NAMES = {
    name: number
    for first, names in ((0, "SUN MON TUE WED THU FRI SAT"), (1, "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"))
    for number, name in enumerate(names.split(), first)
}


def rewritten(schedule: str) -> str:
    """Return a schedule that 0.1.0 accepted in today's dialect. A field that means the same in both is unchanged."""
    fields = schedule.split()
    if len(fields) == 6:
        fields.append(fields.pop(0))
    plain = [_plain(index, text) for index, text in enumerate(fields)]
    days = _days(fields[_DAY].upper(), fields[_WEEKDAY].upper(), plain[_DAY], plain[_WEEKDAY])
    return "; ".join(" ".join([*plain[:_DAY], day, plain[_MONTH], weekday, *plain[5:]]) for day, weekday in days)


def _days(day_field: str, weekday_field: str, days: str, weekdays: str) -> list[tuple[str, str]]:
    """Return pairs of fields whose days, taken together, are those that the two old fields gave."""
    day_terms = [term.partition("/")[0] for term in day_field.split(",")]
    days = ",".join(filter(None, [days, "L" * ("L" in day_terms and not _is_all(_DAY, days))]))
    day_forms = list(filter(None, [days, "31W" * ("LW" in day_terms)]))
    counted = ",".join(
        f"L{int(term[:-1]) % 7}" if term.endswith("L") else f"{_number(term.partition('#')[0]) % 7}#{term[-1]}"
        for term in weekday_field.split(",")
        if term.endswith("L") or "#" in term
    )
    weekday_forms = list(filter(None, [weekdays, counted]))
    every_day, every_weekday = _is_all(_DAY, days), _is_all(_WEEKDAY, weekdays)
    if not (day_field.startswith("*") or weekday_field.startswith("*")):
        if every_day or every_weekday:
            return [("*", "*")]
        if day_forms == [days] and weekday_forms == [weekdays]:
            return [(days, weekdays)]
        return [*product(day_forms, "*"), *product("*", weekday_forms)]
    if every_day or every_weekday:
        return list(product("*" if every_day else day_forms, "*" if every_weekday else weekday_forms))
    # Each of a month's five Mondays is every Monday, in a form that croniter requires together with the day.
    each = ",".join(f"{day}#{nth}" for day in sorted(_values(_WEEKDAY, weekday_field)) for nth in range(1, 6))
    return list(product(day_forms, filter(None, [each, counted])))


def _plain(index: int, text: str) -> str:
    """Return a field without its `L` and `#` terms, spelled so that croniter reads the same values."""
    values = _values(index, text.upper())
    if _read(index, text) == values:
        return text
    return ",".join(map(str, sorted(values)))


def _read(index: int, text: str) -> set[int | str] | None:
    """Return what croniter makes of a field, or None if it is not plain values."""
    with suppress(ValueError):
        expanded, counted = croniter.expand(" ".join(text if it == index else "*" for it in range(6)))
        return None if counted else set(_values(index, "*") if expanded[index] == ["*"] else expanded[index])
    return None


def _is_all(index: int, text: str) -> bool:
    return bool(text) and _read(index, text) == _values(index, "*")


def _values(index: int, field: str) -> set[int]:
    special = {_DAY: ("L",), _WEEKDAY: ("L", "#")}.get(index, ())
    terms = (term for term in field.split(",") if not any(mark in term for mark in special))
    return {value % 7 if index == _WEEKDAY else value for term in terms for value in _term(_VALUES[index], term)}


def _term(whole: range, term: str) -> range:
    span, _, step = term.partition("/")
    if span == "*":
        return whole[:: int(step or 1)]
    first, _, last = span.partition("-")
    end = _number(last) if last else whole[-1] if step else _number(first)
    return range(_number(first), end + 1, int(step or 1))


def _number(text: str) -> int:
    return _NAMES[text] if text in _NAMES else int(text)
