"""Arguments and results on their way through the ledger."""

import dataclasses
import enum
import functools
import hashlib
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import pytest
import rfc8785
from pydantic import BaseModel, Field, SecretStr

from counterfoil import Applied, Declined, InvalidInput, effect
from counterfoil.core import limits
from counterfoil.core.values import content_digest, digest, seconds
from tests.support.agents import OPERATOR, pipeline, statuses


class Receipt(BaseModel):
    total: Decimal
    day: date
    note: str = Field("", alias="Note", exclude=True)


@dataclasses.dataclass
class Parcel:
    sizes: tuple[int, int]


class Speed(enum.Enum):
    FAST = "fast"


RECEIPT = Receipt(total=Decimal("10.50"), day=date(2026, 1, 2), Note="kept")
NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)
TYPED = [
    (Receipt, RECEIPT),
    (list[Receipt], [RECEIPT]),
    (Parcel, Parcel((1, 2))),
    (Decimal, Decimal("0.10")),
    (int, 2**70 + 1),
    (datetime, NOON),
    (uuid.UUID, uuid.UUID(int=7)),
    (Speed, Speed.FAST),
    (set[str], {"a", "b"}),
    (dict[int, str], {1: "nul \0 and \U0001f4b8"}),
    (bytes, b"\xff\x00"),
    (str | None, None),
]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def run_node(make_app, body):
    """Returns the app, its run, and what `body` returned or the refusal that it met."""
    seen = []

    def node(_):
        try:
            seen.append(body())
        except Declined as refusal:
            seen.append(refusal)

    app = make_app(pipeline(node))
    return app, app.start({"log": []}), seen


def declared(body, value=Any, returns=Any, **options):
    body.__annotations__ = {"value": value, "return": returns}
    return effect(**{"key": "constant", "name": "echo", **options})(body)


@pytest.mark.parametrize(("kind", "value"), [*TYPED, (Any, Parcel(1)), (Any, (1, NOON)), (dict, {"at": NOON})])
def test_a_result_comes_back_with_its_type(make_app, kind, value):
    echo = declared(lambda: value, returns=kind)

    app, run, [results] = run_node(make_app, lambda: [echo(), echo()])

    assert [(type(found), found) for found in [*results, app.effects()[0].result]] == [(type(value), value)] * 3
    assert len(run.effects) == 1


@pytest.mark.parametrize(("kind", "value"), TYPED)
def test_a_lookup_gets_the_stored_arguments_typed(make_app, kind, value):
    asked = []
    echo = declared(lambda value: 1 / 0, value=kind, lookup=lambda value: asked.append(value) or Applied(0))

    run_node(make_app, lambda: echo(value))

    assert [(type(found), found) for found in asked] == [(type(value), value)]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (Decimal("10.50"), Decimal("10.5"), True),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), True),
        (1.0, 1, True),
        (2**53 + 1, 2**53, False),
        (2**60, str(2**60), False),
        (Decimal("1." + "0" * 40 + "1"), Decimal(1), False),
        (RECEIPT, RECEIPT.model_copy(update={"note": "hidden from model_dump"}), False),
        ([1, 2], [2, 1], False),
        (True, 1, False),
    ],
)
def test_which_arguments_are_the_same(one, other, same):
    assert (content_digest(one, "It", limits.KB) == content_digest(other, "It", limits.KB)) is same


def test_arguments_are_compared_after_validation_and_defaults(make_app):
    @effect(key="{order}")
    def refund(order: str, cents: int = 50, *, schema: Decimal = Decimal(1)) -> int:
        return cents

    _, run, [results] = run_node(make_app, lambda: [refund("A1"), refund(cents="50", order="A1", schema="1.0")])

    assert (results, len(run.effects)) == ([50, 50], 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "type object"),
        (float("nan"), "the number nan"),
        ("\ud800", "not valid Unicode"),
        (iter([1]), "type list_iterator"),
        ({"token": SecretStr("hunter2")}, "holds a secret"),
        ("x" * limits.ARGUMENT_BYTES, "larger than 256 KB"),
        (functools.reduce(lambda inner, _: [inner] * 100, range(10), 0), "larger than 256 KB"),
        (nested(5000), "nested more than 64"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() and len(value) < 40 else "",
)
def test_arguments_that_cannot_be_stored_are_refused_and_leave_no_row(make_app, value, message):
    echo = declared(lambda value: pytest.fail("sent"))

    _, run, [refusal] = run_node(make_app, lambda: echo(value))

    assert (refusal.code, message in refusal.message, run.effects) == ("invalid_arguments", True, [])


@pytest.mark.parametrize(
    ("result", "options"),
    [
        ("not a number", {"returns": int}),
        (object(), {}),
        (SecretStr("hunter2"), {}),
        ("x" * limits.VALUE_BYTES, {}),
        (nested(100), {}),
        (0, {"verify": lambda result: result > 0}),
        (0, {"verify": lambda result: 1 / result}),
    ],
    ids=["type", "unstorable", "secret", "large", "deep", "verify", "verify raises"],
)
def test_a_bad_result_is_committed_with_a_contract_error_and_a_person_can_supply_a_good_one(make_app, result, options):
    sent = []
    echo = declared(lambda: sent.append(1) or result, **options)

    app, run, seen = run_node(make_app, echo)
    assert (run.error.code, statuses(run), run.effects[0].error.code) == ("contract", ["committed"], "contract")
    assert app.retry(run.id).error.code == "contract"

    app.resolve(run.effects[0].id, Applied(7), by=OPERATOR)
    assert (app.retry(run.id).status, seen, sent) == ("succeeded", [7], [1])


def test_retry_goes_on_once_verify_is_put_right(make_app):
    least = [10]
    echo = declared(lambda value: value, verify=lambda result, value: result == value >= least[0])
    app, run, seen = run_node(make_app, lambda: echo(5))

    least[0] = 1

    assert (run.status, app.retry(run.id).status, seen) == ("failed", "succeeded", [5])


@pytest.mark.parametrize(
    ("given", "expected"), [("24h", 86400), ("1h 30m", 5400), ("250ms", 0.25), (1.5, 1.5), (timedelta(days=2), 172800)]
)
def test_durations(given, expected):
    assert seconds(given, "It") == expected


@pytest.mark.parametrize("given", ["", "24", "1 month", "-1h", 0, True, None, float("inf"), float("nan")])
def test_bad_durations(given):
    with pytest.raises(InvalidInput, match="positive duration"):
        seconds(given, "It")


def test_a_digest_is_that_of_the_rfc_8785_form_for_every_character():
    """Stored keys are found by it, so it may never change."""
    text = "".join(chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000)

    for parts in (), (text,), ("key", None, 1, 2.0, True, {"b": ["\n"], "a": 1}, ""):
        assert digest(*parts) == hashlib.sha256(rfc8785.dumps(parts)).hexdigest()
