"""Approving with a change: who signs what, and which changes are refused."""

import itertools
from threading import Barrier

import pytest
from langgraph.func import entrypoint

from counterfoil import App, Conflict, Expired, Forbidden, InvalidInput, Policy, Principal, Run, current
from counterfoil.engine.worker import Worker
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.runs import waits
from counterfoil.store.schema import approvals
from tests.gate.call.test_approvals import paid, race
from tests.support.agents import ALICE, FINANCE, HELLO, OPERATOR, agent, call, recovered, tool_messages
from tests.support.effects import make_refund
from tests.support.processes import at, killed

REFUND = call("refund", order="A1", cents=120)
CAROL, DAVE = Principal("carol", roles={"finance"}), Principal("dave", roles={"finance"})
CHIEF = Principal("erin", roles={"finance", "chief"})
TWO = Policy({"effects": {"refund": {"approvers": 2}}})
LARGE = Policy({"effects": {"refund": {"when": "cents > 1000", "role": "chief"}}})


def editable(service, **options):
    return make_refund(service, **{"approve": True, "role": "finance", "editable": ["cents"], **options})


@pytest.fixture
def asked(make_app, service):
    """Starts a run that waits to refund 120, and returns its app and the approval."""

    def start(policy=None, **options):
        app = make_app(agent([editable(service, **options)], REFUND), policy=policy)
        return app, app.start(HELLO, by=ALICE).approvals[0]

    return start


def pending(app):
    return app.approvals(by=OPERATOR, status="pending")


@pytest.mark.parametrize("key", ["{order}", None])
def test_the_new_values_are_sent_and_both_are_on_record(asked, service, key):
    app, first = asked(key=key, amount="cents", summary="Refund {cents} cents")
    assert (first.editable, first.asked, first.summary) == (("cents",), None, "Refund 120 cents")

    app.approve(first.id, arguments={"cents": 90}, by=FINANCE, reason="Less the postage")

    run = app.run(first.run_id, by=ALICE)
    [sent], [new, old] = run.effects, app.approvals(by=OPERATOR)
    assert (run.status, paid(service)) == ("succeeded", [90])
    assert (sent.arguments["cents"], sent.asked["cents"], sent.amount, sent.summary) == (90, 120, 90, "Refund 90 cents")
    assert (old.id, old.status, old.arguments, old.asked) == (first.id, "void", first.arguments, None)
    assert (new.status, new.replaces, new.approved_by, new.reason) == ("used", old.id, ("bob",), "Less the postage")
    assert (new.arguments, new.asked) == (sent.arguments, first.arguments)
    assert "an approver changed cents from 120 to 90" in tool_messages(run)[0].content
    [event] = [it for it in app.events(run.thread, by=ALICE) if it.kind == "approval.edited"]
    assert (event.data["by"], event.data["changed"], event.data["replaces"]) == ("bob", ["cents"], old.id)


def test_values_that_change_nothing_are_a_plain_approval(asked, service):
    app, first = asked()

    app.approve(first.id, arguments=first.arguments, by=FINANCE)

    assert ([it.status for it in app.approvals(by=OPERATOR)], paid(service)) == (["used"], [120])


class TestTwoApproversAtOnce:
    @pytest.fixture
    def at_once(self, asked, make_app, service, monkeypatch):
        """Runs each decision in its own app. All have read the approval as pending before any of them writes."""

        def decide(policy, *decisions):
            app, first = asked(policy)
            apps = [make_app(agent([editable(service)], REFUND), policy=policy) for _ in decisions]
            all_have_read = Barrier(len(decisions))
            with monkeypatch.context() as patch:
                patch.setattr(Worker, "require_can_go_on", lambda *_: all_have_read.wait(30))
                calls = [
                    lambda it=it, how=how: it.approve(first.id, **how) for it, how in zip(apps, decisions, strict=True)
                ]
                return app, [isinstance(outcome, Run) for outcome in race(*calls)]

        return decide

    @pytest.mark.parametrize("other", [None, {"cents": 70}])
    def test_one_wins_and_what_they_saw_is_sent(self, at_once, service, other):
        app, won = at_once(None, {"by": FINANCE, "arguments": {"cents": 90}}, {"by": CAROL, "arguments": other})

        assert sorted(won) == [False, True]
        expected = (90, ("bob",)) if won[0] else ((other or {"cents": 120})["cents"], ("carol",))
        assert [(*paid(service), it.approved_by) for it in app.effects(by=OPERATOR)] == [expected]

    def test_a_signature_for_the_old_values_never_counts_for_the_new(self, at_once, service):
        app, won = at_once(TWO, {"by": FINANCE, "arguments": {"cents": 90}}, {"by": CAROL})

        [new] = pending(app)
        assert (won[0], new.arguments["cents"], new.approved_by, paid(service)) == (True, 90, ("bob",), [])

    def test_an_edit_that_was_checked_before_an_approval_landed_changes_nothing(self, asked, service):
        checks = itertools.count()

        def approve_meanwhile(principal, cents):
            if cents == 90 and not next(checks):
                app.approve(first.id, by=CAROL, wait=False)
            return True

        app, first = asked(authorize=approve_meanwhile)

        with pytest.raises(Conflict, match="already approved by carol"):
            app.approve(first.id, arguments={"cents": 90}, by=FINANCE)
        assert (recovered(app).effects[0].approved_by, paid(service)) == (("carol",), [120])


def test_earlier_signatures_do_not_carry_over(asked, service):
    app, first = asked(TWO)
    app.approve(first.id, by=CAROL)

    [second] = app.approve(first.id, arguments={"cents": 90}, by=FINANCE).approvals
    assert (second.approved_by, paid(service)) == (("bob",), [])
    with pytest.raises(Conflict, match="is void"):
        app.approve(first.id, by=DAVE)
    [third] = app.approve(second.id, arguments={"cents": 80}, by=CAROL).approvals
    assert (third.approved_by, third.asked["cents"], paid(service)) == (("carol",), 120, [])

    [sent] = app.approve(third.id, by=FINANCE).effects
    assert (sent.approved_by, paid(service)) == (("carol", "bob"), [80])
    assert [it.arguments["cents"] for it in app.approvals(by=OPERATOR)] == [80, 90, 120]


def test_an_edit_back_to_what_was_asked_is_sent_as_that(asked, service):
    app, first = asked(TWO)
    [second] = app.approve(first.id, arguments={"cents": 90}, by=FINANCE).approvals
    [third] = app.approve(second.id, arguments={"cents": 120}, by=CAROL).approvals

    [sent] = app.approve(third.id, by=FINANCE).effects

    assert (sent.asked, paid(service)) == (None, [120])
    assert "changed" not in tool_messages(app.run(first.run_id, by=ALICE))[0].content


def test_an_edit_past_a_threshold_waits_for_its_role(asked, service):
    app, first = asked(LARGE)

    assert app.approve(first.id, arguments={"cents": 5000}, by=FINANCE).status == "waiting"

    [new] = pending(app)
    assert (new.roles, new.approved_by, paid(service)) == (("finance", "chief"), (), [])
    with pytest.raises(Forbidden):
        app.approve(new.id, by=FINANCE)
    app.approve(new.id, by=CHIEF)
    assert paid(service) == [5000]


def test_an_edit_below_the_threshold_needs_nobody_else(asked, service):
    policy = Policy({"effects": {"refund": {"when": "cents > 100", "role": "finance", "approvers": 2}}})
    app, first = asked(policy, approve=False, role=None)

    [sent] = app.approve(first.id, arguments={"cents": 90}, by=FINANCE).effects

    assert (sent.approved_by, paid(service)) == (("bob",), [90])


def test_a_requester_cannot_sign_values_that_need_another_person(make_app, service):
    policy = Policy({"effects": {"refund": {"when": "cents > 1000", "approve": True, "self_approval": False}}})
    app = make_app(agent([editable(service, role=None)], REFUND), policy=policy)

    [new] = app.approve(app.start(HELLO).approvals[0].id, arguments={"cents": 5000}).approvals

    assert (new.approved_by, paid(service)) == ((), [])
    with pytest.raises(Forbidden, match="their own request"):
        app.approve(new.id, arguments={"cents": 90})


def test_only_one_who_may_approve_may_edit(asked):
    app, first = asked()

    for by in (ALICE, OPERATOR):
        with pytest.raises(Forbidden):
            app.approve(first.id, arguments={"cents": 90}, by=by)
    assert pending(app) == [first]


def test_an_overdue_approval_is_not_renewed_by_an_edit(asked, service, clock):
    app, first = asked()
    clock.advance("25h")

    with pytest.raises(Expired):
        app.approve(first.id, arguments={"cents": 90}, by=FINANCE)
    assert (pending(app), paid(service)) == ([], [])


def below_500(principal, cents):
    return principal == current().principal == ALICE and cents < 500


REFUSALS = {
    "type": ({}, "ninety", "valid integer"),
    "key": ({"key": lambda order, cents: (order, cents > 500)}, 900, "another key"),
    "authorize": ({"authorize": below_500}, 900, "`authorize`"),
    "raising": ({"amount": lambda cents: 1 / cents}, 0, "ZeroDivisionError"),
    "policy": ({"policy": Policy({"effects": {"refund": {"when": "cents > 500", "deny": True}}})}, 900, "policy"),
    "budget": ({"policy": Policy({"budget": {"amount": 500}}), "amount": "cents"}, 900, "budget for amount"),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_refused_change_leaves_the_approval_as_it_was(asked, service, kind):
    options, cents, why = REFUSALS[kind]
    app, first = asked(**options)

    with pytest.raises(InvalidInput, match=why) as refusal:
        app.approve(first.id, arguments={"cents": cents}, by=FINANCE)

    assert (refusal.value.code, app.approvals(by=OPERATOR)) == ("edit_refused", [first])
    app.approve(first.id, by=FINANCE)
    assert paid(service) == [120]


@pytest.mark.parametrize(
    ("options", "arguments", "why"),
    [
        ({}, {"order": "B2"}, "Only cents"),
        ({}, {"cent": 90}, "Only cents"),
        ({"editable": ()}, {"cents": 90}, "Nothing in it is `editable`"),
        ({}, [("cents", 90)], "by name"),
        ({}, {"cents": float("nan")}, "cannot be stored"),
        ({}, {"cents": "9" * 300_000}, "larger than"),
    ],
    ids=["fixed", "misspelled", "none", "list", "nan", "huge"],
)
def test_only_editable_arguments_can_be_changed(asked, options, arguments, why):
    app, first = asked(**options)

    with pytest.raises(InvalidInput, match=why):
        app.approve(first.id, arguments=arguments, by=FINANCE)
    assert pending(app) == [first]


def test_a_budget_that_asks_is_asked_for_the_new_amount(asked, service):
    app, first = asked(Policy({"budget": {"amount": 500, "when_spent": "ask"}}), amount="cents")
    app.approve(first.id, arguments={"cents": 900}, by=FINANCE)

    [more] = pending(app)
    assert (more.effect, more.editable, paid(service)) == ("raise_budget", (), [])
    app.approve(more.id, by=OPERATOR)
    assert paid(service) == [900]


def test_a_rule_that_names_the_calling_tool_applies_to_the_new_values(make_app, service):
    refund = editable(service)

    def settle(cents: int) -> dict:
        """Settle a complaint."""
        return refund("A1", cents)

    policy = Policy({"effects": {"settle": {"when": "cents > 500", "deny": True}}})
    app = make_app(agent([settle], call("settle", cents=120)), policy=policy)
    [first] = app.start(HELLO).approvals
    app.close()
    app = make_app(agent([settle, refund]), policy=policy)

    with pytest.raises(InvalidInput, match="policy"):
        app.approve(first.id, arguments={"cents": 900}, by=FINANCE, wait=False)


class TestADeciderWithoutTheCode:
    def test_the_run_checks_the_values_and_sends_them(self, asked, make_app, service):
        app, first = asked(amount="cents", summary="Refund {cents} cents")

        [unchecked] = make_app({}).approve(first.id, arguments={"cents": "90"}, by=FINANCE).effects

        [sent] = recovered(app).effects
        assert (unchecked.summary, sent.summary, sent.amount) == (None, "Refund 90 cents", 90)
        assert (sent.arguments["cents"], sent.approved_by, paid(service)) == (90, ("bob",), [90])

    @pytest.mark.parametrize("kind", REFUSALS)
    def test_a_refused_change_comes_back_as_first_asked_with_the_reason(self, asked, make_app, service, kind):
        options, cents, why = REFUSALS[kind]
        app, first = asked(**options)
        make_app({}).approve(first.id, arguments={"cents": cents}, by=FINANCE)

        [again] = recovered(app).approvals

        assert (again.arguments, again.asked, again.approved_by, paid(service)) == (first.arguments, None, (), [])
        assert why in again.why
        app.approve(again.id, by=FINANCE)
        assert paid(service) == [120]

    @pytest.mark.parametrize("rule", [{"role": "chief"}, {"approvers": 2}, {"approve": True, "self_approval": False}])
    def test_values_that_need_someone_else_wait_for_them(self, asked, make_app, service, rule):
        app, first = asked(Policy({"effects": {"refund": {"when": "cents > 1000", **rule}}}))
        make_app({}).approve(first.id, arguments={"cents": 5000}, by=Principal("alice", roles={"finance"}))

        [new] = recovered(app).approvals

        assert (new.arguments["cents"], new.asked["cents"], new.approved_by, paid(service)) == (5000, 120, (), [])

    def test_an_effect_that_its_node_makes_is_checked_while_the_approver_waits(self, make_app, service):
        @entrypoint()
        def desk(order):
            return editable(service)(order, 120)

        app = make_app(desk)

        with pytest.raises(InvalidInput, match=r"valid integer.*waits as approval"):
            app.approve(app.start("A1").approvals[0].id, arguments={"cents": "ninety"}, by=FINANCE)
        app.approve(pending(app)[0].id, arguments={"cents": 90}, by=FINANCE)
        assert paid(service) == [90]


def test_an_edit_that_lands_while_the_run_checks_the_last_one_is_the_one_that_counts(asked, service, hooks):
    app, first = asked(TWO)
    [second] = app.approve(first.id, arguments={"cents": 90}, by=FINANCE).approvals

    def edit_and_sign():
        [third] = app.approve(second.id, arguments={"cents": 80}, by=CAROL, wait=False).approvals
        app.approve(third.id, by=DAVE, wait=False)

    worker_of(app).db.write(lambda tx: waits.wake(tx, tx.get(approvals, second.id), is_over=False))
    hooks.append(at("effect.starting", edit_and_sign, 2))

    assert (recovered(app).effects[0].approved_by, paid(service)) == (("carol", "dave"), [80])


def test_a_new_version_asks_again_for_the_new_values(asked, make_app, service):
    app, first = asked(version=1)
    app.approve(first.id, arguments={"cents": 90}, by=FINANCE, wait=False)

    [again] = recovered(make_app(agent([editable(service, version=2)], REFUND))).approvals

    assert (again.arguments["cents"], again.approved_by, paid(service)) == (90, (), [])


@pytest.mark.parametrize("point", ["approval.edited", "effect.recorded"])
def test_after_a_kill_the_new_values_are_sent_once(asked, db, service, point):
    app, first = asked()
    killed(
        lambda: App(agent([editable(service)], REFUND), db, lease=0.5).approve(
            first.id, arguments={"cents": 90}, by=FINANCE
        ),
        point,
    )

    assert ("from 120 to 90" in tool_messages(recovered(app))[0].content, paid(service)) == (True, [90])
