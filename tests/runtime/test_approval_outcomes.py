"""What an approver is told has come of an approval, in each way that one can go."""

from typing import Annotated

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.prebuilt import InjectedState
from langgraph.types import Command

from counterfoil import (
    App,
    Applied,
    ApprovalOutcome,
    Conflict,
    Declined,
    Failed,
    Forbidden,
    Policy,
    Principal,
    effect,
)
from tests.keeping.whole import back_up, restore
from tests.support.agents import ALICE, FINANCE, OPERATOR, agent, call, pipeline
from tests.support.bank import BANK, PAID, REFUSED, checkout, make_charge
from tests.support.effects import make_refund
from tests.support.trips import Trips

SECRET = "PRIVATE"
GO = {"log": [SECRET]}
HERS = {"approve": True, "role": "finance"}


def paying(refund):
    def pay(_):
        try:
            refund("A1", 50)
        except Declined:
            return {"log": ["declined"]}

    return pipeline(pay)


def ask(app, input=GO):
    [approval] = app.start(input, by=ALICE).approvals
    return approval


def outcome(app, approval, by=FINANCE):
    return next(it.outcome for it in app.approvals(by=by) if it.id == approval.id)


def raising(error):
    def then():
        raise error

    return then


def test_it_is_followed_from_the_first_signature_to_its_result(db, service):
    policy, seen = Policy({"effects": {"refund": {"role": "finance", "approvers": 2}}}), []

    def look():
        seen.extend(it.outcome for it in app.approvals(by=FINANCE))

    def pay(_):
        look()
        refund("A1", 5)

    refund = make_refund(service, then=look)
    with App(pipeline(pay), db, policy=policy) as app:
        asked = ask(app)
        look()
        app.approve(asked.id, by=FINANCE)
        look()
        app.approve(asked.id, by=Principal("dana", roles={"finance"}))

        assert seen == [None, *map(ApprovalOutcome, ("signed", "approved", "sending"))]
        assert outcome(app, asked) == ApprovalOutcome("done", result={"number": 1})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (Declined("The card has expired."), ApprovalOutcome("refused", "The card has expired.")),
        (Failed(SECRET), ApprovalOutcome("failed")),
        (TimeoutError(SECRET), ApprovalOutcome("unknown")),
    ],
)
def test_a_refusal_is_quoted_and_an_exception_is_not(sqlite_db, service, error, expected):
    with App(paying(make_refund(service, then=raising(error), **HERS)), sqlite_db) as app:
        asked = ask(app)

        run = app.approve(asked.id, by=FINANCE)

        assert outcome(app, asked) == expected
        assert (run, run.limited, SECRET in repr(run)) == (app.run(run.id, by=FINANCE), True, False)
        assert str(error) in app.run(run.id, by=ALICE).effects[0].error.message
        with pytest.raises(Forbidden):
            app.run(run.id, by=Principal("lee", roles={"legal"}))


def test_a_result_does_not_bring_the_conversation_along(sqlite_db):
    @effect(key=None, **HERS)
    def hand_over(state: Annotated[dict, InjectedState], id: Annotated[str, InjectedToolCallId]) -> Command:
        """Hand the customer over."""
        return Command(update={"messages": [*state["messages"], ToolMessage("Done", tool_call_id=id)]})

    with App(agent([hand_over], call("hand_over")), sqlite_db) as app:
        asked = ask(app, {"messages": [SECRET]})

        run = app.approve(asked.id, by=FINANCE)

        assert (outcome(app, asked), SECRET in repr(run)) == (ApprovalOutcome("done"), False)
        assert SECRET in repr(app.run(run.id, by=ALICE).effects)


@pytest.mark.parametrize(
    ("settle", "expected"),
    [
        (lambda app, _: app.complete("t1", PAID, by=BANK), ApprovalOutcome("done", result={"cents": 5})),
        (lambda app, _: app.complete("t1", REFUSED, by=BANK), ApprovalOutcome("refused", "No funds.")),
        (
            lambda app, _: app.complete("t1", Declined(""), by=BANK),
            ApprovalOutcome("refused", "The service declined it."),
        ),
        (
            lambda app, id: app.resolve(id, Declined("Not on the statement."), by=OPERATOR),
            ApprovalOutcome("failed", "Not on the statement.", settled_by="olga"),
        ),
    ],
)
def test_an_accepted_one_ends_on_the_word_of_its_service_or_an_operator(db, service, settle, expected):
    with App(checkout(make_charge(service, **HERS)), db) as app:
        asked = ask(app, "A1")
        app.approve(asked.id, by=FINANCE)
        assert outcome(app, asked) == ApprovalOutcome("accepted")

        settle(app, asked.effect_id)

        assert outcome(app, asked) == expected


def test_a_refusal_that_its_service_contradicts_is_not_known(sqlite_db, service):
    with App(checkout(make_charge(service, **HERS)), sqlite_db) as app:
        asked = ask(app, "A1")
        app.approve(asked.id, by=FINANCE)
        app.complete("t1", REFUSED, by=BANK)

        with pytest.raises(Conflict):
            app.complete("t1", Applied({"cents": 5}), by=BANK)

        assert outcome(app, asked).status == "unknown"


def test_undone_since(sqlite_db, service):
    trips = Trips(service, book=HERS)
    with App(pipeline(("book", lambda _: trips.book("T1") and None)), sqlite_db) as app:
        asked = ask(app)
        app.undo(app.approve(asked.id, by=FINANCE).id, by=ALICE)

        assert outcome(app, asked).status == "undone"


def test_rejected_expired_and_the_same(db, clock, service):
    refund = make_refund(service, **HERS)
    with App(pipeline(("pay", lambda state: refund(state["log"][0], 5) and None)), db) as app:
        app.approve(ask(app, {"log": ["A1"]}).id, by=FINANCE)
        rejected, same, expired = (ask(app, {"log": [order]}) for order in ("B1", "a1", "C1"))

        app.reject(rejected.id, by=FINANCE, reason="It was delivered.")
        app.same(same.id, by=FINANCE)
        clock.advance("2d")
        app.recover()

        assert outcome(app, rejected) == ApprovalOutcome("rejected", "It was delivered.")
        assert [outcome(app, it).status for it in (same, expired)] == ["same", "expired"]


class TestVoid:
    def test_by_a_policy_that_has_since_denied_it(self, db, service):
        graph, denying = paying(make_refund(service, **HERS)), {"refund": {"deny": True, "reason": "Refunds are off."}}
        with App(graph, db) as app:
            asked = ask(app)
        with App(graph, db, policy=Policy({"effects": denying})) as app:
            app.approve(asked.id, by=FINANCE)

            found = outcome(app, asked)
        assert (found.status, found.reason.endswith("Refunds are off."), service.count()) == ("blocked", True, 0)

    def test_by_a_cancel(self, db, service):
        with App(paying(make_refund(service, **HERS)), db) as app:
            asked = ask(app)
            app.cancel(asked.run_id, by=ALICE)

            assert outcome(app, asked) == ApprovalOutcome("cancelled", "Its run was cancelled.")
            app.erase(thread=asked.thread, by=OPERATOR)
            assert outcome(app, asked) == ApprovalOutcome("cancelled")

    @pytest.mark.parametrize(
        ("instead", "expected"),
        [
            (raising(ValueError(SECRET)), ApprovalOutcome("run_failed", "Its run failed.")),
            (lambda: None, ApprovalOutcome("withdrawn", "Its run finished without it.")),
        ],
    )
    def test_by_a_run_that_does_not_come_back_to_it(self, sqlite_db, service, instead, expected):
        refund, passes = make_refund(service, **HERS), iter([False, True, False])
        with App(pipeline(("pay", lambda _: instead() if next(passes) else refund("A1", 5))), sqlite_db) as app:
            asked = ask(app)
            if app.approve(asked.id, by=FINANCE).status == "failed":
                assert app.retry(asked.run_id, by=ALICE).status == "waiting"

            assert outcome(app, asked) == expected

    def test_by_a_change_or_a_replay_it_names_the_next(self, db, service):
        refund, cents = make_refund(service, editable=["cents"], **HERS), iter([50, 60, 60])
        with App(pipeline(("pay", lambda _: refund("A1", next(cents)) and None)), db) as app:
            first = ask(app)
            [second] = app.approve(first.id, by=FINANCE).approvals
            app.approve(second.id, by=FINANCE, arguments={"cents": 40})
            third = app.approvals(by=FINANCE)[0]

            assert [outcome(app, it) for it in (first, second, third)] == [
                ApprovalOutcome("replaced", "Its call came back with another cents.", replaced_by=second.id),
                ApprovalOutcome("replaced", "An approver changed its cents.", replaced_by=third.id),
                ApprovalOutcome("done", result={"number": 1}),
            ]

    def test_by_a_restore_after_which_it_may_have_been_sent(self, sqlite_db, tmp_path, service):
        graph = paying(make_refund(service, **HERS))
        with App(graph, sqlite_db) as app:
            asked = ask(app)
        restore(back_up(sqlite_db, tmp_path / "backup"), restored := f"sqlite:///{tmp_path / 'restored.db'}")

        with App(graph, restored) as app:
            [found] = app.approvals(by=FINANCE)

        assert (found.id, found.status, found.outcome.status) == (asked.id, "void", "unknown")


class TestBudgets:
    def two_approved(self, db, service, when_spent):
        refunds = [call("refund", order=order, cents=60) for order in ("A1", "A2")]
        policy = Policy({"budget": {"amount": 100, "when_spent": when_spent, "role": "finance"}})
        app = App(agent([make_refund(service, amount="cents", **HERS)], refunds), db, policy=policy)
        first, second = app.start({"messages": ["Hi"]}, by=ALICE).approvals
        app.approve(first.id, by=FINANCE)
        return app, second, app.approve(second.id, by=FINANCE)

    def test_a_spent_one_blocks_what_was_approved(self, sqlite_db, service):
        app, second, _ = self.two_approved(sqlite_db, service, "fail")
        with app:
            assert outcome(app, second) == ApprovalOutcome("blocked", "Its run's budget was spent.")

    @pytest.mark.parametrize(("verb", "expected"), [("approve", ["done", "done"]), ("reject", ["rejected", "blocked"])])
    def test_an_approved_one_waits_for_a_higher_limit(self, db, service, verb, expected):
        app, second, run = self.two_approved(db, service, "ask")
        with app:
            assert outcome(app, second) == ApprovalOutcome("approved", "Its run waits for a higher budget.")

            getattr(app, verb)(run.approvals[0].id, by=FINANCE)

            assert [outcome(app, it).status for it in (run.approvals[0], second)] == expected
