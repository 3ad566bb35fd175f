"""The graph whose effects 0.1.0 paid under keys that equal values spell in several ways.

The kept databases hold its version and the names of its node, state keys, effects and arguments, so none of those may
change. They were written on the source of 0.1.0, by the `make_books.py` that this folder's history has.
"""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import TypedDict

from langgraph.graph import START, StateGraph

from counterfoil import App, current, effect

_A_CENTURY = timedelta(days=36_500)


class State(TypedDict, total=False):
    day: int
    then: str
    receipts: list


def as_first_spelled(day):
    return {
        "when": datetime(2026, 3, day, 1, 30, tzinfo=timezone(timedelta(hours=2))),
        "amount": Decimal(f"{day}.50"),
        "lines": {"rug": day, "lamp": 1},
        "people": {f"ann{day}", "bob", "cy", "di", "ed"},
    }


def in_utc_and_sorted(day):
    first = as_first_spelled(day)
    return first | {
        "when": first["when"].astimezone(UTC),
        "amount": Decimal(f"{day}.5"),
        "lines": {"lamp": 1, "rug": day},
    }


def in_a_third_way(day):
    first = as_first_spelled(day)
    return first | {"when": first["when"].astimezone(timezone(timedelta(hours=-8))), "amount": Decimal(f"{day}.500")}


def open_books(db, send, spell):
    """`send(effect, idempotency_key)` pays, and `spell(day)` gives the values that a run pays under."""

    def declare(name, parameter, key, **options):
        def by_when(when: datetime) -> str:
            return send(name, current().idempotency_key)

        def by_amount(amount: Decimal) -> str:
            return send(name, current().idempotency_key)

        def by_lines(lines: dict[str, int]) -> str:
            return send(name, current().idempotency_key)

        def by_people(people: set[str]) -> str:
            return send(name, current().idempotency_key)

        body = {"when": by_when, "amount": by_amount, "lines": by_lines, "people": by_people}[parameter]
        declared = effect(key=key, name=name, expires=_A_CENTURY, **options)(body)
        return lambda values: declared(values[parameter])

    always = [
        *(declare(f"{it}_in_template", it, f"pay-{{{it}}}") for it in ("when", "amount", "lines", "people")),
        declare("when_from_function", "when", lambda when: when),
        declare("when_as_text", "when", lambda when: when.isoformat()),
        declare("amount_from_function", "amount", lambda amount: ("pay", amount)),
        declare("lines_from_function", "lines", lambda lines: lines),
        declare("people_as_text", "people", lambda people: str(people)),
        declare("keyless", "amount", None),
    ]
    last = {
        "approved": declare("approved", "when", "{when}", approve=True, role="finance"),
        "approved_keyless": declare("approved_keyless", "amount", None, approve=True, role="finance"),
        "lost": declare("lost", "amount", "{amount}"),
    }

    def pay(state):
        calls = [*always, last[state["then"]]] if "then" in state else always
        return {"receipts": [call(spell(state["day"])) for call in calls]}

    return App({"books": StateGraph(State).add_node(pay).add_edge(START, "pay")}, db, version=1)
