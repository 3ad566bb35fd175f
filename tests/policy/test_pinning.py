"""A run keeps the policy that it began with. The current one can only stop an effect."""

import pytest
from langgraph.types import interrupt

from counterfoil import App, NeverApplied, NotFound, Policy, current
from tests.support.agents import (
    ALICE,
    HELLO,
    OPERATOR,
    STRANGER,
    agent,
    call,
    pipeline,
    recovered,
    statuses,
    tool_messages,
)
from tests.support.effects import make_refund
from tests.support.processes import Process, die, killed

MODES = """
mode: {}
policies:
  strict: {{tone: {{word: no way}}, effects: {{refund: {{approve: true}}}}}}
  lenient: {{tone: {{word: sure}}}}
"""
REFUND = call("refund", order="A1", cents=50)
OFF = Policy({"effects": {"ref*": {"deny": True, "reason": "Refunds are stopped."}}})


def test_a_paused_run_ends_under_its_own_policy_after_a_change_and_a_restart(db, service, tmp_path):
    path = tmp_path / "policy.yaml"

    def app():
        def pay(state):
            make_refund(service)(current().thread, 50)

        def note(state):
            return {"log": [current().policy.mode, current().policy["tone"]["word"]]}

        return App(pipeline(pay, note), db, policy=path)

    path.write_text(MODES.format("strict"))
    killed(lambda: (app().start({"log": []}, thread="old"), die()))
    path.write_text(MODES.format("lenient"))

    with app() as restarted:
        [approval] = restarted.approvals(status="pending")
        new, old = restarted.start({"log": []}, thread="new"), restarted.approve(approval.id)
        strict = restarted.policy(old.policy_hash)

    assert (old.output["log"], new.output["log"]) == (["strict", "no way"], ["lenient", "sure"])
    assert strict == Policy.load(path, "strict")
    assert strict.hash == approval.policy_hash == old.effects[0].policy_hash != new.effects[0].policy_hash


def test_an_app_follows_its_file_and_a_worker_without_one_keeps_to_the_runs(db, tmp_path):
    path = tmp_path / "policy.yaml"

    def graph():
        return pipeline(("note", lambda _: {"log": [current().policy.tone.word]}))

    path.write_text(MODES.format("strict"))
    with App(graph(), db, policy=path) as app:
        app.start({"log": []}, wait=False)
        path.write_text(MODES.format("lenient"))
        assert app.start({"log": []}).output["log"] == ["sure"]

    assert Process(lambda: App(graph(), db).recover()[0].output["log"]).result() == ["no way"]


def test_a_policy_is_fetched_only_in_a_tenant_that_has_had_it(make_app):
    app = make_app(agent([]), policy=Policy({"note": "é\0"}))
    hash = app.start(HELLO, by=ALICE).policy_hash

    assert app.policy(hash) == {"note": "é\0"}
    assert app.policy(make_app(agent([])).start(HELLO).policy_hash) == {}
    with pytest.raises(NotFound):
        app.policy(hash, by=STRANGER)


def test_the_current_policy_stops_an_effect_that_was_approved_under_another(make_app, service):
    graph = agent([make_refund(service, approve=True)], REFUND)
    [approval] = make_app(graph).start(HELLO).approvals

    run = make_app(graph, policy=OFF).approve(approval.id)

    assert (run.status, statuses(run), service.count()) == ("succeeded", ["abandoned"], 0)
    assert "Refunds are stopped." in tool_messages(run)[0].content


def test_the_current_policy_adds_nothing_else(make_app, service):
    graph = agent([make_refund(service)], REFUND)
    make_app(graph).start(HELLO, wait=False)
    stricter = Policy({"effects": {"refund": {"when": "absent > 1", "approvers": 2}}, "budget": {"effects": 0}})

    assert (recovered(make_app(graph, policy=stricter)).status, service.count()) == ("succeeded", 1)


def test_the_current_policy_stops_a_second_attempt(make_app, service):
    def time_out():
        raise TimeoutError

    graph = agent([make_refund(service, then=time_out)], REFUND)
    [effect] = make_app(graph).start(HELLO).effects

    run = make_app(graph, policy=OFF).resolve(effect.id, NeverApplied(), by=OPERATOR)

    assert (run.effects[0].error.code, service.count()) == ("denied", 1)


def test_a_denial_does_not_hide_what_had_been_done(db, service):
    def app(policy=None):
        return App(agent([make_refund(service)], REFUND), db, lease=1, policy=policy)

    killed(lambda: app().start(HELLO), "effect.recorded")
    with app(OFF) as restarted:
        [message] = tool_messages(recovered(restarted))

    assert (message.status, service.count()) == ("success", 1)


def test_a_fork_has_the_current_policy_or_else_its_parents(make_app):
    graph = pipeline(("ask", lambda _: {"log": [interrupt(current().policy.n)]}))
    run = make_app(graph, policy=Policy({"n": 1})).start({"log": []})

    def asked_by_fork(**options):
        app = make_app(graph, **options)
        return app.fork(run.thread, app.history(run.thread)[0]).questions[0].value

    assert [asked_by_fork(), asked_by_fork(policy=Policy({"n": 2}))] == [1, 2]
