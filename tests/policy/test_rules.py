"""A policy's rules for effects, and approvals that need more than one person."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from counterfoil import App, Conflict, Forbidden, Policy, Principal, effect
from counterfoil.policy.rules import ruling
from tests.support.agents import ALICE, FINANCE, HELLO, OPERATOR, agent, call, statuses, tool_messages
from tests.support.effects import make_refund
from tests.support.processes import killed

REFUND = call("refund", order="A1", cents=500)
CAROL, DAVE = Principal("carol", roles={"finance"}), Principal("dave", roles={"finance"})
TWO = Policy({"effects": {"refund": {"role": "finance", "approvers": 2}}})


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"refund": {"deny": True}}, "denied"),
        ({"Refund": {"deny": True}, "refund_all": {"deny": True}, "fund": {"deny": True}}, "sent"),
        ({"*": {"approve": True}}, "asked"),
        ({"*": {"approve": True}, "ref*": {"deny": True}}, "denied"),
        ({"refund": [{"approve": False}, {"role": "finance"}]}, "asked"),
        ({"refund": {"role": "finance", "approve": False}}, "sent"),
        ({"refund": {"when": "cents > 499.5", "approve": True}}, "asked"),
        ({"refund": {"when": "cents > 500", "approve": True}}, "sent"),
        ({"refund": {"when": "to.mail.endsWith('@b.example')", "deny": True}}, "denied"),
        ({"refund": {"when": "has(args.note) && note == ''", "deny": True}}, "sent"),
        ({"refund": {"when": "principal.id == 'alice' && !('finance' in principal.roles)", "deny": True}}, "denied"),
        # Rules that cannot be evaluated.
        ({"refund": {"when": "amount > 1", "approve": True}}, "denied"),
        ({"refund": {"when": "to.phone == '1'", "approve": True}}, "denied"),
        ({"refund": {"when": "to > 1", "approve": True}}, "denied"),
        ({"refund": {"when": "cents", "approve": True}}, "denied"),
        ({"refund": {"when": "cents / 0 > 1", "approve": True}}, "denied"),
        ({"refund": {"when": "__import__('os').getpid() < 0", "approve": True}}, "denied"),
    ],
)
def test_what_the_rules_say(rules, expected):
    arguments = {"cents": 500, "to": {"mail": "a@b.example"}, "principal": {"id": "root", "roles": ["finance"]}}

    ruled = ruling(Policy({"effects": rules}), "refund", arguments, ALICE)

    assert ("denied" if ruled.denial else "asked" if ruled.approval_reason else "sent") == expected


def test_a_rule_that_cannot_be_evaluated_denies_and_the_model_is_told(make_app, service):
    policy = Policy({"effects": {"refund": {"when": "amount > 100", "approve": True}}})

    run = make_app(agent([make_refund(service)], REFUND), policy=policy).start(HELLO)

    [message] = tool_messages(run)
    assert (message.status, run.effects[0].error.code, service.count()) == ("error", "denied", 0)
    assert "could not be evaluated" in message.content
    assert "'amount'" in message.content


def test_a_condition_sees_validated_arguments_with_decimals_as_numbers(make_app):
    @effect(key="{price}")
    def buy(price: Decimal, count: int = 3) -> str:
        """Buy."""
        return "Bought."

    rule = {"when": "price > 99.5 && count == 3", "approve": True, "reason": "That is dear."}
    graph = agent([buy], call("buy", price="20.00"), call("buy", price="100.00"))

    run = make_app(graph, policy=Policy({"effects": {"buy": rule}})).start(HELLO)

    assert (statuses(run), run.approvals[0].why) == (["committed", "proposed"], "That is dear.")


def test_a_policy_adds_to_what_the_code_requires_and_takes_nothing_away(make_app, service):
    rules = {"refund": {"approve": False, "role": "audit"}}
    policy = Policy({"effects": rules, "approvals": {"expires": "1h"}})
    app = make_app(agent([make_refund(service, approve=True, role="finance")], REFUND), policy=policy)
    [approval] = app.start(HELLO).approvals

    assert (approval.role, approval.roles) == ("finance", ("finance", "audit"))
    assert (approval.expires_at - approval.created_at).total_seconds() == pytest.approx(3600)
    for short in (FINANCE, Principal("eve", roles={"audit", "operator"})):
        with pytest.raises(Forbidden, match="the role 'finance' and the role 'audit'"):
            app.approve(approval.id, by=short)
    assert service.count() == 0
    app.approve(approval.id, by=Principal("fay", roles={"finance", "audit"}))
    assert service.count() == 1


def test_two_approvers_are_two_people_and_neither_is_the_requester(make_app, service):
    app = make_app(agent([make_refund(service)], REFUND), policy=TWO)
    [approval] = app.start(HELLO, by=DAVE).approvals

    run = app.approve(approval.id, by=FINANCE, reason="Seen the parcel")
    assert (run.status, run.approvals[0].approved_by, run.approvals[0].approvers) == ("waiting", ("bob",), 2)
    for by, error, code in (
        (FINANCE, Conflict, "already_approved"),
        (DAVE, Forbidden, "own_request"),
        (OPERATOR, Forbidden, "forbidden"),
    ):
        with pytest.raises(error) as refused:
            app.approve(approval.id, by=by)
        assert refused.value.code == code
    assert (app.recover(), service.count()) == ([], 0)

    assert (app.approve(approval.id, by=CAROL).status, service.count()) == ("succeeded", 1)
    assert app.approvals(by=DAVE)[0].approved_by == ("bob", "carol")
    events = [(it.kind, it.data.get("by"), it.data.get("reason")) for it in app.events(run.thread, by=DAVE)]
    assert {("approval.signed", "bob", "Seen the parcel"), ("approval.approved", "carol", None)} <= set(events)


def test_one_person_approving_many_times_at_once_is_one_approver(make_app, service):
    app = make_app(agent([make_refund(service)], REFUND), policy=TWO)
    [approval] = app.start(HELLO).approvals

    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(app.approve, approval.id, by=FINANCE) for _ in range(8)]

    assert [type(it.exception()) for it in tries].count(Conflict) == 7
    assert (app.approvals()[0].approved_by, service.count()) == (("bob",), 0)


def test_a_first_approval_survives_a_kill_and_a_softer_policy(db, service):
    def app(policy):
        return App(agent([make_refund(service)], REFUND), db, policy=policy)

    killed(lambda: (it := app(TWO)).approve(it.start(HELLO).approvals[0].id, by=FINANCE), "approval.decided")

    with app(Policy()) as restarted:
        [approval] = restarted.approvals(status="pending")
        assert (approval.approved_by, restarted.recover(), service.count()) == (("bob",), [], 0)
        assert (restarted.approve(approval.id, by=CAROL).status, service.count()) == ("succeeded", 1)


def test_one_rejection_outweighs_an_approval_and_new_arguments_start_from_nobody(make_app, service):
    app = make_app(agent([make_refund(service)], REFUND, call("refund", order="A1", cents=400)), policy=TWO)
    [first] = app.start(HELLO).approvals
    app.approve(first.id, by=FINANCE)

    [second] = app.reject(first.id, by=CAROL).approvals

    assert (second.approvers, second.approved_by, service.count()) == (2, (), 0)


def test_a_requester_who_may_not_approve_may_still_withdraw(make_app, service):
    policy = Policy({"approvals": {"self_approval": False}})
    app = make_app(agent([make_refund(service, approve=True)], REFUND, REFUND), policy=policy)
    [approval] = app.start(HELLO, by=ALICE).approvals

    with pytest.raises(Forbidden, match="their own request"):
        app.approve(approval.id, by=ALICE)
    [again] = app.reject(approval.id, by=ALICE).approvals

    assert (app.approve(again.id, by=OPERATOR).status, service.count()) == ("succeeded", 1)
