"""Who may call a governed server, and what its policy allows."""

import pytest

from counterfoil import (
    Policy,
    Principal,
)
from tests.mcp.serving.governed import A1, Shop, code, one_database, told, value
from tests.support.agents import ALICE, OPERATOR
from tests.support.effects import make_refund

POLICY = "{mode: only, policies: {only: {effects: {refund: [%s]}}}}"


@one_database
async def test_authorize_sees_the_callers_present_roles(db, app, service):
    clerk = Principal("alice", roles={"clerk"})
    shop = Shop(db, make_refund(service, approve=True, authorize=lambda principal: "clerk" in principal.roles))
    assert code(await shop()) == "declined denied"

    shop.by = clerk
    for key in "ab":
        app.approve(told(await shop(key=key))["approval_id"], by=OPERATOR)
    shop.by = ALICE
    assert (code(await shop(key="a")), service.count()) == ("declined denied", 0)

    shop.by = clerk
    assert value(await shop(key="b")) == {"number": 1}
    shop.by = ALICE
    assert code(await shop(key="b")) == "unknown denied"  # "Declined" would say that it was not done.


@one_database
async def test_the_policy_file_applies_and_can_stop_an_approved_call(db, app, service, tmp_path, monkeypatch):
    file = tmp_path / "policy.yaml"
    file.write_text(POLICY % "{when: args.cents > 100, approve: true}")
    monkeypatch.setenv("COUNTERFOIL_POLICY", str(file))
    shop = Shop(db, make_refund(service))

    assert value(await shop(arguments={"order": "B2", "cents": 5})) == {"number": 1}
    app.approve(told(await shop())["approval_id"], by=OPERATOR)
    file.write_text(POLICY % "{deny: true}")
    assert (code(await shop()), service.count()) == ("declined denied", 1)


@one_database
async def test_a_tenants_budget_refuses_or_asks(db, app, service):
    def shop(when_spent):
        policy = Policy({"budget": {"tenant_per_day": {"amount": 600}, "when_spent": when_spent}})
        return Shop(db, make_refund(service, amount="cents"), policy=policy)

    asking, second = shop("ask"), {**A1, "order": "B2"}
    assert value(await asking()) == {"number": 1}
    assert code(await shop("fail")(arguments=second)) == "declined budget_tenant_amount"

    id = told(await asking(arguments=second))["approval_id"]
    assert (told(await asking(arguments=second))["approval_id"], service.count()) == (id, 1)
    app.approve(id, by=OPERATOR)
    assert value(await asking(arguments=second)) == {"number": 2}


@one_database
async def test_a_caller_who_cannot_be_identified_does_nothing(db, service):
    for principal in (lambda _: None, lambda _: {}["hunter2"]):
        result = await Shop(db, make_refund(service), principal=principal)()
        assert result.content[0].text.startswith("The server could not tell who is calling")
    assert service.count() == 0


@one_database
@pytest.mark.parametrize("role", ["service", "auditor"])
async def test_a_service_or_an_auditor_can_call_no_effect(db, service, role):
    result = await Shop(db, make_refund(service), principal=lambda _: Principal("bank", roles={role}))()
    assert (code(result), service.count()) == ("declined forbidden", 0)
