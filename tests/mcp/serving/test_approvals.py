"""A governed server's calls that wait for a person."""

import asyncio
from contextlib import closing

import pytest

from counterfoil import (
    Forbidden,
    Principal,
    effect,
)
from counterfoil.core import limits
from counterfoil.gate.call.service_question import Asking
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs import held_requests
from tests.mcp.serving.governed import A1, Shop, as_async, code, one_database, raising, told, value
from tests.support.agents import ALICE, FINANCE, OPERATOR
from tests.support.effects import make_mail, make_refund
from tests.support.processes import at


@pytest.mark.parametrize(("kind", "key"), [("sync", None), ("async", "k")])
async def test_an_approved_call_goes_through_once_however_it_is_raced(db, app, service, kind, key):
    options = {"approve": True, "role": "finance"}
    shop = Shop(db, make_refund(service, **options) if kind == "sync" else as_async(make_refund(service), **options))

    asked = [told(result) for result in await asyncio.gather(*(shop(key=key) for _ in range(5)))]
    [approval] = app.approvals(by=OPERATOR)
    assert asked == [{"status": "pending", "code": "approval_required", "approval_id": approval.id}] * 5
    assert (approval.arguments, approval.requester) == (A1, "alice")
    with pytest.raises(Forbidden):
        app.approve(approval.id, by=ALICE)
    assert (app.approve(approval.id, by=FINANCE).status, service.count()) == ("waiting", 0)

    results = await asyncio.gather(*(shop(key=key) for _ in range(5)))
    assert ([value(result) for result in results], service.received()) == ([{"number": 1}] * 5, [A1])
    assert {run.status for run in app.runs(by=OPERATOR)} == {"succeeded"}
    assert [it.status for it in app.approvals(by=OPERATOR)] == ["used"]


async def test_an_approval_is_for_its_caller_and_its_arguments_alone(db, app, service):
    shop = Shop(db, make_refund(service, approve=True))
    id = told(await shop())["approval_id"]
    app.approve(id, by=OPERATOR)

    others = [await shop(arguments={**A1, "cents": 9000}), await shop(key=id)]
    for shop.by in (FINANCE, Principal("alice", "elsewhere")):
        others.append(await shop())
    shop.by = ALICE

    assert {code(result) for result in others} == {"pending approval_required"}
    assert len({id, *(told(result)["approval_id"] for result in others)}) == 5
    assert code(await shop(arguments={**A1, "cents": 9000, "approval_id": id})) == "declined invalid_arguments"
    assert service.count() == 0
    assert value(await shop()) == {"number": 1}
    assert code(await shop(arguments={**A1, "cents": 9000})) == "declined key_conflict"


async def test_a_rejection_is_told_and_is_final_only_for_a_key(db, app, service):
    shop = Shop(db, make_refund(service, approve=True))
    for key in ("k", None):
        app.reject(told(await shop(key=key))["approval_id"], by=OPERATOR, reason="Too much")
        refused = await shop(key=key)
        assert (code(refused), "Too much" in refused.content[0].text) == ("declined rejected", True)
        assert told(await shop(key="k"))["code"] == "rejected"

    assert (code(await shop()), service.count()) == ("pending approval_required", 0)


@one_database
async def test_an_expiry_is_told(db, service):
    shop = Shop(db, make_refund(service, approve=True, expires=0.001))

    assert code(await shop()) == "pending approval_required"
    assert (code(await shop()), service.count()) == ("declined approval_expired", 0)


async def test_a_decided_call_is_never_queued_and_ends_if_its_client_stays_away(db, app, service, monkeypatch):
    shop = Shop(db, make_refund(service, approve=True), make_mail(service, then=raising(TimeoutError())))
    approved, rejected, _ = [told(await shop(key=key))["approval_id"] for key in "abc"]
    await shop("mail", {"to": "ann"}, "d")
    app.approve(approved, by=OPERATOR)
    app.reject(rejected, by=OPERATOR)
    app.recover()

    assert {run.status for run in app.runs(by=OPERATOR)} == {"waiting"}
    with closing(Database(engines.parse(db), 10)) as store:
        assert store.read(lambda tx: held_requests.size(tx, "default")) == 0

    monkeypatch.setattr(limits, "UNCLAIMED_SECONDS", -60)  # The approvals still have their day.
    app.recover()
    assert {run.status for run in app.runs(by=OPERATOR)} == {"waiting"}

    monkeypatch.setattr(limits, "UNCLAIMED_SECONDS", -2 * 86400)
    app.recover()
    ends = {run.request_id: run.error.code if run.error else run.status for run in app.runs(by=OPERATOR)}
    assert ends == {"a": "approval_expired", "b": "rejected", "c": "approval_expired", "d": "waiting"}
    assert (code(await shop(key="a")), service.count("refund")) == ("declined approval_expired", 0)


@one_database
async def test_a_decision_that_comes_while_the_call_is_parking_is_acted_on(db, app, service, hooks):
    hooks.append(at("leg.stopping", lambda: app.approve(app.approvals(by=OPERATOR)[0].id, by=OPERATOR)))

    assert value(await Shop(db, make_refund(service, approve=True))()) == {"number": 1}


@one_database
async def test_a_cancelled_run_sends_nothing(db, app, service, hooks):
    shop = Shop(db, make_refund(service))
    hooks.append(at("effect.starting", lambda: app.cancel(app.runs(by=OPERATOR)[0].id, by=OPERATOR)))

    assert code(await shop(key="k")) == "unknown interrupted"
    assert (code(await shop(key="k")), service.count()) == ("declined cancelled", 0)


@one_database
async def test_a_further_servers_approval_is_passed_on_and_its_question_is_declined(db, service):
    questions = [{"approval_id": "theirs"}, None, {"message": "Sure?"}]

    @effect(key=None)
    def relay() -> int:
        if question := questions.pop(0):
            raise Asking("id", question)
        return 7

    shop = Shop(db, relay)

    assert told(await shop("relay", {}, "a"))["approval_id"] == "theirs"
    assert value(await shop("relay", {}, "a")) == {"result": 7}
    assert code(await shop("relay", {}, "b")) == "declined question"


@pytest.mark.parametrize("key", [None, "k"])
async def test_the_same_call_after_an_edit_sends_the_new_values_and_is_told(db, app, service, key):
    shop = Shop(db, make_refund(service, approve=True, editable=["cents"]))
    app.approve(told(await shop(key=key))["approval_id"], arguments={"cents": "ninety"}, by=OPERATOR)
    again = await shop(key=key)
    assert (code(again), "valid integer" in again.content[0].text) == ("pending approval_required", True)

    app.approve(told(again)["approval_id"], arguments={"cents": 90}, by=OPERATOR)

    for result in (await shop(key=key), await shop(key=key)):
        assert (value(result), "cents from 500 to 90" in result.content[-1].text) == ({"number": 1}, True)
    assert service.received() == [{**A1, "cents": 90}]
