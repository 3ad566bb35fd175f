"""Equal values are one key, and keys that only look different are put to a person."""

import os
import subprocess
import sys
import uuid
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pytest
from langgraph.func import entrypoint
from langgraph.types import interrupt
from pydantic import BaseModel

from counterfoil import Conflict, Declined, Forbidden, InvalidInput, Principal, current, effect
from tests.support.agents import ALICE, FINANCE, OPERATOR, statuses
from tests.support.processes import meeting

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
TOKYO = NOON.astimezone(ZoneInfo("Asia/Tokyo"))
CHATHAM = NOON.astimezone(timezone(timedelta(hours=13, minutes=45)))  # Where it is the next day.
# 8 and 0 share a bucket, so these two equal sets iterate in different orders under any hash seed.
UP, DOWN = {0, 8}, {8, 0}


class Order(BaseModel):
    items: set[int]
    total: Decimal


@dataclass(frozen=True)
class Slot:
    at: datetime


class Line(NamedTuple):
    price: Decimal


def payer(service, key, **options):
    """An app's graph that pays for the value of a name in `values`, which a checkpoint would otherwise respell."""
    values = {}

    @effect(key=key, **options)
    def pay(value: Any, cents: int = 1) -> dict:
        return service.send("pay", current().idempotency_key)

    @entrypoint()
    def desk(name: str):
        try:
            return pay(*values[name])
        except Declined as refusal:
            return f"{refusal.code}: {refusal.message}"

    def ask(app, *arguments, **start):
        values[name := uuid.uuid4().hex] = arguments
        return app.start(name, **start)

    return desk, ask


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("{value}", UP, DOWN),
        ("{value}", frozenset(UP), DOWN),
        ("{value}", {"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}),
        ("{value}", Decimal("10.5"), Decimal("10.50")),
        ("{value}", Decimal("100"), Decimal("1E+2")),
        ("{value}", 10, 10.0),
        ("{value}", NOON, TOKYO),
        ("{value!r}", CHATHAM, TOKYO),
        ("{value:%Y-%m-%d %H:%M}", NOON, CHATHAM),
        ("{value}", Order(items=UP, total=Decimal("1.0")), Order(items=DOWN, total=Decimal("1"))),
        ("{value.at}", Slot(NOON), Slot(TOKYO)),
        ("{value.price}", Line(Decimal("2.50")), Line(Decimal("2.5"))),
        ("{value}", [UP, {"at": NOON}], [DOWN, {"at": TOKYO}]),
        (lambda value: value, Decimal("10.5"), Decimal("10.50")),
        (lambda value: (value, "x"), NOON, TOKYO),
        (lambda value: value.isoformat(), CHATHAM, TOKYO),
        (lambda value: "-".join(map(str, value)), UP, DOWN),
        (lambda value: list(value), UP, DOWN),
        (lambda value: list(value.items()), {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (lambda value: value.most_common(), Counter("ab"), Counter("ba")),
        (lambda value: f"{value['x']}{value['y']}", defaultdict(int, x=1), defaultdict(int, x=1)),
        (lambda value: value * 2, Decimal("0.50"), Decimal("0.5")),
    ],
)
def test_equal_values_are_one_key(make_app, service, key, one, other):
    assert list(UP) != list(DOWN)
    desk, ask = payer(service, key)
    app = make_app(desk)

    assert [ask(app, value).output for value in (one, other)] == [{"number": 1}] * 2
    assert service.count() == 1


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("{value}", "v1.10", "v1.1"),
        ("{value}", [0, 8], [8, 0]),
        ("{value}", NOON, NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo"))),
        ("{value}", {"from": "a", "to": "b"}, {"from": "b", "to": "a"}),
        # Monday night and Tuesday morning in New York are one day in UTC.
        (
            "{value:%Y-%m-%d}",
            *(datetime(2026, 3, *at, tzinfo=ZoneInfo("America/New_York")) for at in ((2, 23), (3, 9))),
        ),
    ],
)
def test_other_values_are_other_keys(make_app, service, key, one, other):
    desk, ask = payer(service, key)
    app = make_app(desk)

    assert [ask(app, value).output for value in (one, other)] == [{"number": 1}, {"number": 2}]


PROGRAM = """
import sys
from counterfoil import App, effect
from langgraph.func import entrypoint

@effect(key="{invoices}")
def pay(invoices: set[str]) -> None:
    print("paid")

@effect(key=lambda invoices: f"{set(invoices)}")
def remind(invoices: list[str]) -> None:
    print("reminded")

@entrypoint()
def desk(invoices):
    pay(set(invoices))
    remind(invoices)
    print(set(invoices))

with App(desk, sys.argv[1]) as app:
    assert app.start([f"INV-{number}" for number in range(6)]).status == "succeeded"
"""


def test_a_set_is_one_key_under_any_hash_seed(db):
    def lines(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", PROGRAM, db], env=environment, text=True).splitlines()

    (*first, order), (*second, other_order) = lines("1"), lines("2")

    assert (first, second, order != other_order) == (["paid", "reminded"], [], True)


class TestKeysThatLookAlike:
    @pytest.mark.parametrize("other", ["É-1", " é-1\n", "e\u0301-1", "é-\uff11"])
    def test_a_person_is_asked(self, make_app, service, other):
        desk, ask = payer(service, "{value}")
        app = make_app(desk)
        first = ask(app, "é-1", by=ALICE)

        [approval] = ask(app, other, by=ALICE).approvals

        assert (approval.doubtful, service.count()) == (True, 1)
        assert [sent["id"] for sent in approval.already_sent] == [first.effects[0].id]
        for answer in (app.approve, app.reject, app.same):
            with pytest.raises(Forbidden, match="may already have been sent"):
                answer(approval.id, by=ALICE)

    def test_the_same_is_remembered(self, make_app, service):
        desk, ask = payer(service, "{value}")
        app = make_app(desk)
        original = ask(app, "a1").effects[0]
        [approval] = ask(app, "A1").approvals

        run = app.same(approval.id, by=OPERATOR, reason="One order.")

        assert (run.output, ask(app, "A1").output, service.count()) == ({"number": 1}, {"number": 1}, 1)
        [answered] = app.approvals(by=OPERATOR)
        assert (answered.status, answered.same_as, answered.decided_by) == ("same", original.id, "olga")
        assert ask(app, "A1", 2).approvals[0].doubtful
        with pytest.raises(Conflict, match="already answered"):
            app.approve(approval.id, by=OPERATOR)

    def test_a_new_one_is_sent_and_holds_its_own_key(self, make_app, service):
        desk, ask = payer(service, "{value}")
        app = make_app(desk)
        ask(app, "ab")

        assert app.approve(ask(app, "AB").approvals[0].id, by=OPERATOR).output == {"number": 2}

        assert [ask(app, value).output for value in ("ab", "AB")] == [{"number": 1}, {"number": 2}]
        assert len(ask(app, "Ab").approvals[0].already_sent) == 2

    def test_of_two_at_once_one_is_sent(self, make_app, service, hooks):
        desk, ask = payer(service, "{value}")
        app = make_app(desk)
        hooks.append(meeting("effect.starting", 4))

        with ThreadPoolExecutor(4) as pool:
            runs = list(pool.map(lambda value: ask(app, value), ["ab", "Ab", "aB", "AB"]))

        assert (sorted(run.status for run in runs), service.count()) == (["succeeded", *["waiting"] * 3], 1)

    def test_an_approval_does_not_cover_one_that_was_sent_after_it_was_asked_for(self, make_app, service):
        desk, ask = payer(service, "{value}", approve=True, role="finance")
        app = make_app(desk)
        first, second = (ask(app, value).approvals[0] for value in ("a1", "A1"))
        app.approve(first.id, by=FINANCE)

        [again] = app.approve(second.id, by=FINANCE).approvals

        assert (again.doubtful, again.replaces, service.count()) == (True, second.id, 1)
        with pytest.raises(Forbidden, match="needs the role 'finance'"):
            app.approve(again.id, by=OPERATOR)
        assert (app.same(again.id, by=OPERATOR).output, service.count()) == ({"number": 1}, 1)

    def test_a_rejection_is_not_dodged_by_case(self, make_app, service):
        desk, ask = payer(service, "{value}", approve=lambda cents: cents > 100)
        app = make_app(desk)
        app.reject(ask(app, "a1", 500).approvals[0].id)

        assert "was rejected" in ask(app, "A1", 50).approvals[0].why

    def test_only_those_who_decide_see_the_arguments_of_another_user(self, make_app, service):
        desk, ask = payer(service, "{value}")
        app, mallory = make_app(desk), Principal("mallory")
        ask(app, "a1", 4711, by=ALICE)

        run = ask(app, "A1", by=mallory)

        assert "4711" not in repr([it.already_sent for it in (*run.approvals, *app.approvals(by=mallory))])
        assert app.approvals(by=OPERATOR)[0].already_sent[0]["arguments"] == {"value": "a1", "cents": 4711}
        app.same(run.approvals[0].id, by=OPERATOR)
        assert "4711" not in repr([it.arguments for it in app.run(run.id, by=mallory).effects])


@pytest.mark.parametrize(
    ("by", "options", "is_shown"),
    [
        (ALICE, {}, True),
        (Principal("mallory"), {}, False),
        (Principal("mallory"), {"authorize": lambda principal: True}, True),
        (Principal("mallory"), {"authorize": lambda principal, cents: cents == 1 or principal == ALICE}, False),
    ],
)
def test_a_conflict_shows_another_users_arguments_only_where_authorize_allows(make_app, service, by, options, is_shown):
    desk, ask = payer(service, "{value}", **options)
    app = make_app(desk)
    ask(app, "A1", 4711, by=ALICE)

    told = ask(app, "A1", by=by).output

    assert (told.startswith("key_conflict"), "4711" in told) == (True, is_shown)


class Client:
    pass


class TestKeysWithNoStableForm:
    def test_a_class_that_prints_its_address_is_refused_when_it_is_declared(self):
        with pytest.raises(InvalidInput, match=r"no stable form.*order\.id"):

            @effect(key="{client}")
            def pay(client: Client): ...

    @pytest.mark.parametrize("key", [lambda order: hash(order), lambda order: f"x{id(order)}"])
    def test_hash_and_id_are_refused_when_they_are_declared(self, key):
        with pytest.raises(InvalidInput, match="another number in each process"):

            @effect(key=key)
            def pay(order: str): ...

    @pytest.mark.parametrize("key", [lambda: Client(), lambda: f"{Client()}", "{value.upper}"])
    def test_any_other_fails_the_run_and_leaves_the_ledger_as_it_was(self, make_app, service, key):
        desk, ask = payer(service, key)

        run = ask(make_app(desk), "A1")

        assert (run.error.code, "Make it of ids" in run.error.message) == ("unstable_key", True)
        assert (run.effects, service.count()) == ([], 0)

    def test_text_that_merely_looks_like_an_address_is_a_key(self, make_app, service):
        desk, ask = payer(service, "{value}")

        assert statuses(ask(make_app(desk), "<Foo object at 0x7f3a>")) == ["committed"]

    @pytest.mark.parametrize(
        ("key", "extra"),
        [
            (lambda: uuid.uuid4(), lambda: "fixed"),
            ("{extra}", lambda: str(uuid.uuid4())),
            ("{order}:{extra}", lambda: datetime.now(UTC)),
            ("{order}:{extra}", lambda: f"Dear customer, this is draft {uuid.uuid4().hex[:4]} of our reply."),
        ],
    )
    def test_one_that_changes_on_a_replay_is_doubtful(self, make_app, service, short_hold, key, extra):
        @effect(key=key)
        def pay(order: str, extra: Any) -> dict:
            return service.send("pay", current().idempotency_key)

        @entrypoint()
        def desk(order: str):
            return pay(order, extra()), interrupt("More?"), interrupt("Sure?")

        app = make_app(desk)
        [approval] = app.answer(app.start("A1").questions[0].id, "no").approvals
        run = app.answer(app.same(approval.id, by=OPERATOR).questions[0].id, "yes")

        assert (list(run.output), service.count()) == ([{"number": 1}, "no", "yes"], 1)


@pytest.mark.parametrize("key", [lambda value: (value, "t"), "refund:{value}:t"], ids=["tuple", "template"])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ann", " ann "),
        ("jos\u00e9", "jose\u0301"),
        ("\u00e9mile", "\u00c9mile"),
        (1001, "1001 "),
        (["x", "y"], ["y", "x"]),
    ],
)
def test_a_part_of_a_key_that_looks_alike_is_doubtful(make_app, service, key, one, other):
    desk, ask = payer(service, key)
    app = make_app(desk)
    ask(app, one)

    assert ([it.doubtful for it in ask(app, other).approvals], service.count()) == ([True], 1)


def test_the_parts_of_a_key_keep_their_order(make_app, service):
    desk, ask = payer(service, lambda value: tuple(value))
    app = make_app(desk)

    assert [ask(app, it).status for it in (["a", "b"], ["b", "a"])] == ["succeeded"] * 2
