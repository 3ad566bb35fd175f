"""What a rule's `when` makes of dates, decimals, and values of another type than it expects."""

from datetime import date, datetime
from decimal import Decimal, localcontext

import cel
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil import Policy, effect
from counterfoil.policy import conditions
from tests.support.agents import HELLO, agent, call, statuses, tool_messages

FACTS = {"price": 19.99, "count": 3, "text": "500", "day": "2026-03-01", "ids": ["7"], "note": None, "_operate": 1}


@pytest.mark.parametrize(
    "condition",
    [
        *("price * count == 59.97", "price * 100 == 1999", "count * 0.1 == 0.3", "1 + price - 20 > 0", "price % 1 > 0"),
        *("price / 2 < 10", "count / 2 == 1", "-price * -1 == price", "count - -1 * 2 == 5", "1e-1 * 10 == 1"),
        "timestamp(day) == timestamp('2026-03-01T00:00:00Z') && timestamp(day).getDayOfWeek() == 0",
        "timestamp(day + 'T09:30:00') - timestamp('2026-03-01') == duration('9h30m')",
        "timestamp('2026-03-01T01:00:00+02:00') < timestamp(day)",
        *("int(text) == 500", "text != null", "note != 5", "text in [1, '500']", "!(text in [1, 'all'])"),
        *("type(text) == int && text == 500 || text == '500'", "ids.exists(it, it + '1' == '71')", "_operate == 1"),
        *("'a == (1' + \"'\" == '''a == (1\\''''", r"size(r'\' + '*') == 2", "count == 3 // it's (so\n && true"),
        "{'a': count > 2 ? 1 + 1 : 0, 'b': [1, 2,][0]}['a'] == 2",
    ],
)
def test_a_condition_that_holds(condition):
    with localcontext(prec=2):  # As a program that handles money may set it.
        assert conditions.holds(condition, FACTS)


@pytest.mark.parametrize(
    "condition",
    [
        *("text == 500", "500.0 != text", "text > 100", "count == '3'", "text in [500, 600]", "7 in ids", "ids == [7]"),
        *("ids.exists(it, it == 7)", "{'a': text} == {'a': 500}", "text == true", "day == timestamp(day)"),
    ],
)
def test_text_cannot_be_compared_with_another_type(condition):
    with pytest.raises(ValueError, match=r"^it compares text with"):
        conditions.holds(condition, FACTS)


def test_a_decimal_cannot_be_divided_by_zero():
    with pytest.raises(ValueError, match="divides by zero"):
        conditions.holds("price / (count - 3) < 100", FACTS)


def _combined(parts):
    signs = st.sampled_from(["+", "-", "*", "/", "%", "==", "!=", "<", ">=", "&&", "||"])
    shapes = st.sampled_from(["{0}{3}{1}", "({0}{3}{1})", "{0} in [{1},{2}]", "{0}<{1}?{2}:-count", "[{0},{1}][1]"])
    return st.builds(str.format, shapes, parts, parts, parts, signs)


@given(st.recursive(st.sampled_from(["1", "7", "0x1e", "count", "(-2)", "size('a+(')"]), _combined, max_leaves=9))
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
def test_on_integers_a_condition_means_what_it_does_in_plain_cel(expression):
    try:
        expected = cel.evaluate(expression, FACTS)
    except Exception:
        with pytest.raises(ValueError, match=r"."):
            conditions.holds(f"[{expression}] != []", FACTS)
    else:
        assert conditions.holds(f"[{expression}] == [expected]", {**FACTS, "expected": expected})


def test_a_rule_reads_an_effects_dates_and_decimals(make_app):
    @effect(key=None)
    def book(day: date, at: datetime, price: Decimal, nights: int) -> str:
        """Book a room."""
        return "Booked."

    rule = {"when": "price * nights > 100 && timestamp(day) < timestamp(at)", "approve": True}
    calls = [call("book", day="2026-03-01", at="2026-03-01T15:00", price="40.50", nights=nights) for nights in (2, 3)]

    run = make_app(agent([book], *calls), policy=Policy({"effects": {"book": rule}})).start(HELLO)

    assert statuses(run) == ["committed", "proposed"]


def test_an_amount_that_comes_as_text_does_not_slip_past_its_rule(make_app):
    @effect(key=None)
    def pay(details: dict) -> str:
        """Pay."""
        return "Paid."

    policy = Policy({"effects": {"pay": {"when": "details.amount == 500", "approve": True}}})

    run = make_app(agent([pay], call("pay", details={"amount": "500"})), policy=policy).start(HELLO)

    assert statuses(run) == ["abandoned"]
    assert "it compares text with a number" in tool_messages(run)[0].content
