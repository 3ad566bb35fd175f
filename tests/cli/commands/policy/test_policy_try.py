"""`policy try`, on a ledger that real runs wrote."""

from contextlib import closing
from decimal import Decimal

import pytest
from langchain_core.tools import tool

from counterfoil import App, Declined, Policy, Principal, effect
from counterfoil.cli.commands.policy import replay
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.schema import effects, events
from tests.support.agents import pipeline

ADA = Principal("ada", roles={"sales"})
PROJECT = "from tests.cli.commands.policy.test_policy_try import graph"
OLD = {
    "effects": {
        "pay": [
            {"when": "to == 'asked'", "role": "audit"},
            {"when": "to == 'big'", "approvers": 2, "role": "audit"},
            {"when": "to == 'banned'", "deny": True},
        ],
        "wipe": {"deny": True},
    }
}


@effect(key=None, approve=lambda total: total > 100, role="finance", authorize=lambda _, to: to != "theirs")
def pay(to: str, total: Decimal) -> None: ...


@effect(key=None, approve=True)
def wipe() -> None: ...


@effect(key=None, amount="size")
def post(size: str) -> None: ...


@tool
def send_parcel(size: str) -> None:
    """Post a parcel."""
    post(size)


def graph(*calls):
    def act(state):
        for function, *arguments in calls:
            try:
                function(*arguments)
            except Declined:
                continue

    return pipeline(act)


def record(db, *calls, by=ADA, policy=OLD):
    with App(graph(*calls), db, policy=Policy(policy)) as app:
        return app.start({}, by=by)


def stored(db):
    with closing(Database(engines.parse(db), 10)) as database:
        return database.read(lambda tx: [tx.all(table.select()) for table in (effects, events)])


@pytest.fixture
def cli(on_each_db, request):
    on_each_db.write("graph.py", PROJECT)
    on_each_db.env["PYTHONPATH"] = str(request.config.rootpath)
    return on_each_db


def tried(cli, policy, *options):
    cli.policy(only=policy)
    report = cli("policy", "try", "policy.yaml", "--json", *options).json()
    return {it["arguments"].get("to", it["name"]): it for it in report["effects"]}, report["summary"]


def test_each_effect_is_decided_again(cli, db):
    denied = (pay, "banned", 1), (pay, "theirs", 1), (wipe,)
    record(db, (pay, "small\x1b[2J", Decimal("9.5")), (post, "lots"), *denied, (pay, "asked", 1))
    record(db, (pay, "big", 500))
    record(db, (pay, "stranger", 1), by=Principal("eve", "other"))
    before = stored(db)

    same, summary = tried(cli, OLD)
    assert summary == {"effects": 7, "would": {"free": 2, "approval": 2, "denied": 3}, "changed": 0, "changes": []}
    assert all(it["was"]["deciders"] == it["would"]["deciders"] for it in same.values())

    none, _ = tried(cli, {})
    assert {name: (it["would"]["decision"], it["change"]) for name, it in none.items()} == {
        "big": ("approval", "looser"),
        "asked": ("free", "looser"),
        "wipe": ("approval", "looser"),
        "theirs": ("denied", None),
        "banned": ("free", "looser"),
        "post": ("free", None),
        "small\x1b[2J": ("free", None),
    }
    assert none["big"]["would"]["deciders"] == {"roles": ["finance"], "approvers": 1, "self_approval": True}
    assert [name for name, it in none.items() if it["would"]["by_code"]] == ["big", "wipe", "theirs"]
    assert [name for name, it in none.items() if it["would"]["code_may_ask"]] == ["banned"]

    rules = [
        {"when": "total > 9 && total < 10 && 'sales' in principal.roles", "role": "legal"},
        {"when": "to == 'asked'", "role": "legal"},
        {"when": "to == 'big' && missing", "approve": True},
    ]
    changed, summary = tried(
        cli, {"effects": {"pay": rules, "wipe": {"deny": True}}, "budget": {"amount": 9}}, "--changed"
    )
    assert {name: it["change"] for name, it in changed.items()} == {
        "big": "stricter",
        "asked": "other_approvers",
        "banned": "looser",
        "post": "stricter",
        "small\x1b[2J": "stricter",
    }
    assert changed["small\x1b[2J"]["would"]["deciders"]["roles"] == ["finance", "legal"]
    assert (summary["effects"], summary["changed"]) == (7, 5)
    text = cli("policy", "try", "policy.yaml").exits(0).out
    for words in (
        '"small\\u001b[2J"',
        "was:   needs approval from 2 people with the roles finance and audit, not the requester (approval pending",
        "would: denied: The policy does not allow this action, so it was not done. Its rule for 'pay' could not be",
        "would: sent freely, unless the code asks for approval",
        "Of 7 effects, 5 would change.",
        "1 pay: sent freely -> needs approval, STRICTER",
    ):
        assert words in text

    assert list(tried(cli, {}, "--tenant", "other")[0]) == ["stranger"]
    cli.write("graph.py", "def (")
    assert tried(cli, {})[0]["big"]["would"] == none["big"]["would"]
    assert "Warning: A role that the code names" in cli("policy", "try", "policy.yaml").err
    assert stored(db) == before


def test_a_ledger_of_several_pages_whose_effects_share_a_moment(cli, db):
    record(db, (post, "1"))
    [first], _ = stored(db)
    ids = [f"{number:032x}" for number in range(2 * replay.PAGE + 1)]

    def copy(tx):
        for number, id in enumerate(ids):
            tx.insert(effects, **{**first._asdict(), "id": id, "identity": id, "created_at": 1000.0 - number // 150})

    with closing(Database(engines.parse(db), 10)) as database:
        database.write(copy)
    cli.policy(only={})
    assert [it["id"] for it in cli("policy", "try", "policy.yaml", "--json").json()["effects"]] == [first.id, *ids]


def test_no_database_is_made(project):
    project.policy(only={})
    assert "no effects" in project("policy", "try", "policy.yaml").exits(0).out
    assert project("policy", "try", "policy.yaml", "--json").json()["effects"] == []
    project("policy", "try", "policy.yaml", "--db", "typo.db").refuses(4, "no Counterfoil database")
    assert list(project.root.glob("*.db")) == []


def test_a_rule_that_names_a_tool_is_tried_and_checked(cli, db):
    record(db, (send_parcel.invoke, {"size": "big"}), policy={})
    asks = {"effects": {"send_parcel": {"when": "size == 'big'", "role": "audit"}}}

    assert tried(cli, asks)[0]["post"]["change"] == "stricter"
    assert cli("policy", "check", "policy.yaml", "--json").json()["warnings"] == []

    cli.policy(only={"effects": {"send_parcel": {"when": "weight > 1", "deny": True}}})
    [warning] = cli("policy", "check", "policy.yaml", "--json").json()["warnings"]
    assert "'weight' is not an argument of the effect 'post'" in warning["message"]
