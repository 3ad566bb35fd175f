"""Every call, tried as another tenant, as another user, and as nobody."""

import pytest
from langgraph.types import interrupt

from counterfoil import Forbidden, InvalidInput, NeverApplied, NotFound, Principal
from counterfoil.core.principal import superuser
from tests.support.agents import ALICE, FINANCE, HELLO, OPERATOR, STRANGER, agent, call
from tests.support.effects import make_mail, make_refund

MALLORY = Principal("mallory")


def ask() -> str:
    """Ask a person."""
    return interrupt("Sure?")


@pytest.fixture
def app(make_app, service):
    tools = [make_refund(service, approve=True, role="finance"), make_mail(service, then=lambda: 1 / 0), ask]
    return make_app(agent(tools, [call("refund", order="A1", cents=50), call("mail", to="ann"), call("ask")]))


def test_no_call_reaches_another_tenants_or_another_users_things(app, service):
    run = app.start(HELLO, by=ALICE, thread="t")
    checkpoint = app.history("t", by=ALICE)[0].id
    [unknown] = app.effects(by=ALICE, status="unknown")
    record = app.events("t", by=ALICE)
    calls = [
        lambda by: app.run(run.id, by=by),
        lambda by: app.approve(run.approvals[0].id, by=by),
        lambda by: app.reject(run.approvals[0].id, by=by),
        lambda by: app.answer(run.questions[0].id, "yes", by=by),
        lambda by: app.resolve(unknown.id, NeverApplied(), by=by),
        lambda by: app.cancel(run.id, by=by),
        lambda by: app.retry(run.id, by=by),
        lambda by: app.history("t", by=by),
        lambda by: app.fork("t", checkpoint, by=by),
        lambda by: app.events("t", by=by),
        lambda by: next(app.events("t", follow=True, by=by)),
    ]

    for by, error in [(STRANGER, NotFound), (MALLORY, Forbidden), (None, InvalidInput), ("alice", InvalidInput)]:
        for attempt in calls:
            with pytest.raises(error):
                attempt(by)
    with pytest.raises(Forbidden):
        app.start(HELLO, by=MALLORY, thread="t", supersede=True)
    with pytest.raises(Forbidden):
        app.approve(run.approvals[0].id)  # Leaving `by` out grants nothing.

    assert (app.run(run.id, by=ALICE), app.events("t", by=ALICE), service.count()) == (run, record, 1)


def test_lists_show_what_is_the_callers_own_or_theirs_to_decide(app):
    app.start(HELLO, by=ALICE)

    def counts(by):
        return len(app.runs(by=by)), len(app.approvals(by=by)), len(app.effects(by=by))

    assert [counts(by) for by in (ALICE, OPERATOR, superuser("root"))] == [(1, 1, 2)] * 3
    assert counts(FINANCE) == (0, 1, 1)
    assert [counts(by) for by in (MALLORY, STRANGER, superuser("root", "elsewhere"))] == [(0, 0, 0)] * 3


def test_thread_names_and_request_ids_are_per_tenant(app):
    ours = app.start(HELLO, by=ALICE, thread="t", request_id="r")

    theirs = app.start({"messages": [("user", "Hi")]}, by=STRANGER, thread="t", request_id="r")

    assert theirs.id != ours.id
    assert [message.content for message in theirs.output["messages"] if message.type == "human"] == ["Hi"]


def test_identity_does_not_come_from_the_request(make_app, service):
    seen = []
    app = make_app(agent([make_mail(service, authorize=seen.append)], call("mail", to="ann")))
    claims = {"tenant": "elsewhere", "principal": "olga", "roles": ["operator"], "user_id": "olga"}

    app.start(HELLO, by=ALICE, context=claims, config={"configurable": claims, "metadata": claims})

    assert seen == [ALICE]


@pytest.mark.parametrize("arguments", [("",), (None,), ("a\0",), ("a", ""), ("a", "t", "finance"), ("a", "t", [1])])
def test_a_malformed_principal_is_refused(arguments):
    with pytest.raises(InvalidInput):
        Principal(*arguments)
