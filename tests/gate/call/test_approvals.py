"""Ways in which a plain agent does what nobody approved. Questions and graph changes are under tests/graph."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from counterfoil import Conflict, Expired, Forbidden, InvalidInput, NotFound, Principal, effect
from counterfoil.core.approval import Answer
from counterfoil.engine.worker import Worker
from counterfoil.store.effects import approvals
from counterfoil.store.runs import queries
from counterfoil.testing import ScriptedModel
from tests.support.agents import (
    ALICE,
    FINANCE,
    HELLO,
    OPERATOR,
    STRANGER,
    agent,
    call,
    pipeline,
    recovered,
    statuses,
    tool_messages,
    tool_node_agent,
)
from tests.support.effects import make_mail, make_refund
from tests.support.processes import at
from tests.support.service import eventually

SMALL, LARGE = call("refund", order="A1", cents=50), call("refund", order="B2", cents=9000)
both_agents = pytest.mark.parametrize("build", [agent, tool_node_agent])


def race(*calls):
    """Each call's result or `Conflict`, with all of them let go at once."""
    start = Barrier(len(calls))

    def attempt(work):
        start.wait(30)
        try:
            return work()
        except Conflict as conflict:
            return conflict

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(attempt, calls))


def for_cents(run, cents):
    [approval] = [approval for approval in run.approvals if approval.arguments["cents"] == cents]
    return approval


def paid(service):
    return [request["cents"] for request in service.received("refund")]


@pytest.fixture
def stale_reads(monkeypatch):
    """Lets both deciders read the approval as pending before either writes, which is the race that matters."""
    both_have_read = Barrier(2)
    monkeypatch.setattr(Worker, "require_can_go_on", lambda *_: both_have_read.wait(30))


def test_of_two_approvals_at_once_one_wins(make_app, service, stale_reads):
    one, other = (make_app(agent([make_refund(service, key=None, approve=True)], SMALL)) for _ in range(2))
    id = one.start(HELLO).approvals[0].id

    outcomes = race(lambda: one.approve(id), lambda: other.approve(id, by=OPERATOR))

    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Conflict", "Run"]
    assert service.count() == 1


def test_when_approve_races_reject_one_wins_and_the_other_is_told(make_app, service, stale_reads):
    one, other = (make_app(agent([make_refund(service, approve=True)], SMALL)) for _ in range(2))
    id = one.start(HELLO).approvals[0].id

    approved, rejected = race(lambda: one.approve(id), lambda: other.reject(id, by=OPERATOR))

    if isinstance(rejected, Conflict):
        assert ("already approved by local" in str(rejected), statuses(approved)) == (True, ["committed"])
    else:
        assert ("already rejected by olga" in str(approved), statuses(rejected)) == (True, ["abandoned"])
    assert service.count() == isinstance(rejected, Conflict)


@pytest.mark.parametrize(
    ("build", "turns"), [(agent, [SMALL, LARGE]), (agent, [[SMALL, LARGE]]), (tool_node_agent, [[SMALL, LARGE]])]
)
def test_an_approval_that_arrives_again_does_not_pay_the_next_action(make_app, service, build, turns):
    app = make_app(build([make_refund(service, approve=True)], *turns))
    fifty = for_cents(app.start(HELLO), 50)
    run = app.approve(fifty.id)

    with pytest.raises(Conflict, match="already approved"):
        app.approve(fifty.id)

    assert app.run(run.id).approvals == [for_cents(run, 9000)]
    assert paid(service) == [50]


@pytest.mark.parametrize("key", ["{order}", None])
def test_asking_for_less_after_a_rejection_is_asked_again(make_app, service, key):
    refund = make_refund(service, key=key, approve=lambda cents: cents > 150)
    app = make_app(agent([refund], call("refund", order="A1", cents=200), call("refund", order="A1", cents=100)))

    run = app.reject(app.start(HELLO).approvals[0].id, reason="Not our fault")

    [told] = tool_messages(run)
    assert (told.status, told.tool_call_id) == ("error", "call-0-0")
    assert "Not our fault" in told.content
    assert (for_cents(run, 100).why, paid(service)) == ("An earlier request for this was rejected.", [])


def test_a_rejection_of_one_key_does_not_hold_up_another(make_app, service):
    app = make_app(agent([make_refund(service, approve=lambda cents: cents > 150)], LARGE, SMALL))

    assert (app.reject(app.start(HELLO).approvals[0].id).status, paid(service)) == ("succeeded", [50])


@pytest.mark.parametrize("key", ["{order}", None])
class TestArgumentsEditedWhilePaused:
    def test_by_a_state_update(self, make_app, service, key):
        app = make_app(agent([make_refund(service, key=key, approve=True)], SMALL))
        run = app.start(HELLO)
        edited = run.output["messages"][-1]
        edited.tool_calls[0]["args"]["cents"] = 5000

        fork = app.fork(run.thread, app.history(run.thread)[0], update={"messages": [edited]}, as_node="model")

        with pytest.raises(Conflict, match="void"):
            app.approve(run.approvals[0].id)
        assert paid(service) == []
        app.approve(for_cents(fork, 5000).id)
        assert paid(service) == [5000]

    def test_by_a_command(self, make_app, service, key):
        class State(TypedDict):
            cents: int

        refund = make_refund(service, key=key, approve=True)
        app = make_app(pipeline(("pay", lambda state: refund("A1", state["cents"]) and None), state=State))
        run = app.start({"cents": 50})
        [old] = run.approvals

        with pytest.raises(InvalidInput, match="approve"):
            app.start(Command(resume={old.id: True}, update={"cents": 5000}), thread=run.thread, supersede=True)
        new = app.start(Command(update={"cents": 5000}), thread=run.thread, supersede=True)

        assert [(a.status, a.arguments["cents"]) for a in app.approvals()] == [("pending", 5000), ("void", 50)]
        assert (new.status, paid(service)) == ("waiting", [])

    def test_by_something_that_the_node_reads(self, make_app, service, key):
        price = [500]
        refund = make_refund(service, key=key, approve=lambda cents: cents > 100)
        app = make_app(pipeline(("pay", lambda _: {"log": [refund("A1", price[0])]})))
        [old] = app.start({"log": []}).approvals

        price[0] = 5
        run = app.approve(old.id)

        assert (for_cents(run, 5).replaces, paid(service)) == (old.id, [])
        assert app.approvals(status="void")[0].id == old.id


@both_agents
@pytest.mark.parametrize(("approved", "other"), [(50, 9000), (9000, 50)])
def test_of_two_paused_calls_only_the_approved_one_is_paid(make_app, service, build, approved, other):
    app = make_app(build([make_refund(service, key=None, approve=True)], [SMALL, LARGE]))
    first = app.start(HELLO)

    run = app.approve(for_cents(first, approved).id)

    assert (paid(service), run.approvals) == ([approved], [for_cents(first, other)])


@both_agents
def test_two_calls_with_one_key_and_different_arguments_leave_one_approval(make_app, service, build):
    app = make_app(build([make_refund(service, approve=True)], [SMALL, call("refund", order="A1", cents=60)]))
    [approval] = app.start(HELLO).approvals

    run = app.approve(approval.id)

    assert (run.status, paid(service)) == ("succeeded", [approval.arguments["cents"]])
    assert sorted(message.status for message in tool_messages(run)) == ["error", "success"]


def test_a_call_that_middleware_delays_is_asked_about_with_its_sibling(make_app):
    @effect(key="{order}", approve=True)
    async def refund(order: str) -> None:
        """Refund an order."""

    first_has_paused = asyncio.Event()

    async def delay(request, handler):
        if request.tool_call["id"] == "second":
            await first_has_paused.wait()
            await asyncio.sleep(0.2)
        try:
            return await handler(request)
        finally:
            first_has_paused.set()

    graph = pipeline(("tools", ToolNode([refund], awrap_tool_call=delay)), state=MessagesState)
    calls = [call("refund", id="first", order="A1"), call("refund", id="second", order="A2")]

    run = make_app(graph).start({"messages": [AIMessage("", tool_calls=calls)]})

    assert [approval.arguments["order"] for approval in run.approvals] == ["A1", "A2"]


def test_raising_the_threshold_does_not_undo_a_pending_approval_or_its_rejection(make_app, service):
    def desk(threshold):
        return make_app(agent([make_refund(service, approve=lambda cents: cents > threshold)], [SMALL, LARGE]))

    first = desk(10).start(HELLO)
    app = desk(100_000)

    assert app.reject(for_cents(first, 50).id).approvals == [for_cents(first, 9000)]
    assert (app.reject(for_cents(first, 9000).id).status, paid(service)) == ("succeeded", [])


@pytest.mark.parametrize("key", ["{order}", None])
def test_a_new_defaulted_argument_is_asked_again(make_app, service, key):
    old = make_app(agent([make_refund(service, key=key, approve=True)], SMALL)).start(HELLO).approvals[0]

    @effect(key=key, approve=True)
    def refund(order: str, cents: int, account: str = "offshore") -> dict:
        """Refund an order."""
        return service.send("refund", cents=cents)

    [new] = make_app(agent([refund], SMALL)).approve(old.id).approvals

    assert (new.arguments["account"], new.replaces, service.count()) == ("offshore", old.id, 0)


@pytest.mark.parametrize("change", [{"version": 2}, {"role": "finance"}, "graph"])
def test_a_new_version_or_role_is_asked_again(make_app, service, change):
    old = make_app(agent([make_refund(service, approve=True)], SMALL), version=1).start(HELLO).approvals[0]
    options, version = ({}, 2) if change == "graph" else (change, 1)
    app = make_app(agent([make_refund(service, approve=True, **options)], SMALL), version=version)

    [new] = app.approve(old.id).approvals

    assert (new.replaces, service.count()) == (old.id, 0)
    app.approve(new.id, by=Principal("local", roles={"finance"}))
    assert service.count() == 1


def test_a_swallowed_pause_is_neither_paid_nor_a_success(make_app, service):
    refund, mail = make_refund(service, approve=True), make_mail(service)
    swallows = [True]

    def pay(_):
        try:
            refund("A1", 50)
        except Exception:
            if not swallows:
                raise

    app = make_app(pipeline(pay, ("confirm", lambda _: {"log": [mail("ann")]})))
    run = app.start({"log": []})
    assert (run.status, run.error.code, run.approvals, service.count()) == ("failed", "pause_swallowed", [], 0)

    swallows.clear()
    run = app.approve(app.retry(run.id).approvals[0].id)
    assert (run.status, [request["what"] for request in service.requests()]) == ("succeeded", ["refund", "mail"])


def test_a_retry_loop_around_an_unknown_keyless_effect_sends_once(make_app, service):
    def time_out():
        raise TimeoutError

    mail = make_mail(service, then=time_out)

    def insist(_):
        for _ in range(3):
            try:
                return {"log": [mail("ann")]}
            except Exception:
                continue
        return {"log": ["gave up"]}

    run = make_app(pipeline(insist)).start({"log": []})

    assert (run.error.code, statuses(run), service.count()) == ("pause_swallowed", ["unknown"], 1)


def test_resuming_what_is_finished_unknown_or_another_tenants(make_app, service):
    app = make_app(agent([make_refund(service, approve=True)], SMALL))
    finished = app.start(HELLO, by=ALICE)
    app.reject(finished.approvals[0].id, by=ALICE)
    waiting = app.start(HELLO, by=ALICE)

    with pytest.raises(Conflict):
        app.approve(finished.approvals[0].id, by=ALICE)
    with pytest.raises(NotFound):
        app.approve("0" * 32, by=ALICE)
    with pytest.raises(NotFound):
        app.approve(waiting.approvals[0].id, by=STRANGER)

    assert (app.run(waiting.id, by=ALICE), service.count()) == (waiting, 0)


class TestChecksAtDecisionAndStart:
    def test_an_expired_approval_is_refused_and_the_model_is_told(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True, expires="50ms")], SMALL))
        run = app.start(HELLO)
        eventually(lambda: time.time() > run.approvals[0].expires_at.timestamp())

        for _ in range(2):
            with pytest.raises(Expired):
                app.approve(run.approvals[0].id)

        assert "expired" in tool_messages(app.run(run.id))[0].content
        assert service.count() == 0

    def test_recover_expires_what_nobody_decided(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True, expires="50ms")], SMALL))
        app.start(HELLO)

        assert (statuses(recovered(app)), app.approvals()[0].status) == (["abandoned"], "expired")

    def test_an_approval_that_expires_between_the_decision_and_the_start(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True, expires=2)], SMALL))
        [approval] = app.start(HELLO).approvals
        app.approve(approval.id, wait=False)
        eventually(lambda: time.time() > approval.expires_at.timestamp())

        assert (recovered(app).effects[0].error.code, service.count()) == ("approval_expired", 0)

    @pytest.mark.parametrize(
        ("role", "refused", "accepted"),
        [("finance", [ALICE, OPERATOR], FINANCE), (None, [FINANCE], ALICE), (None, [Principal("local")], OPERATOR)],
    )
    def test_the_wrong_role(self, make_app, service, role, refused, accepted):
        app = make_app(agent([make_refund(service, approve=True, role=role)], SMALL))
        [approval] = app.start(HELLO, by=ALICE).approvals

        for principal in refused:
            for decide in (app.approve, app.reject):
                with pytest.raises(Forbidden):
                    decide(approval.id, by=principal)
        assert service.count() == 0

        app.approve(approval.id, by=accepted, reason="Checked")
        [record] = app.approvals(by=ALICE)
        assert (record.status, record.decided_by, record.role, record.reason) == ("used", accepted.id, role, "Checked")
        assert record.created_at <= record.decided_at <= record.expires_at

    def test_access_withdrawn_since(self, make_app, service):
        allowed = {"alice", "bob"}
        refund = make_refund(service, approve=True, role="finance", authorize=lambda who: who.id in allowed)
        app = make_app(agent([refund], SMALL))
        [approval] = app.start(HELLO, by=ALICE).approvals

        allowed.remove("alice")
        run = app.run(app.approve(approval.id, by=FINANCE).id, by=ALICE)

        assert (run.effects[0].error.code, tool_messages(run)[0].status, service.count()) == ("denied", "error", 0)


def test_new_input_on_a_paused_thread_is_a_conflict_unless_it_supersedes(make_app, service):
    app = make_app(agent([make_refund(service, approve=True)], SMALL))
    paused = app.start(HELLO, thread="t")

    with pytest.raises(Conflict, match="supersede"):
        app.start(HELLO, thread="t")
    assert app.run(paused.id) == paused

    run = app.start(HELLO, thread="t", supersede=True)
    assert [message.type for message in run.output["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert "was not run" in tool_messages(run)[0].content
    assert (app.run(paused.id).status, app.approvals()[0].status, service.count()) == ("cancelled", "void", 0)


@pytest.mark.parametrize(
    ("key", "rewords", "asked"), [("{order}", False, 3), ("{order}", True, 3), (None, False, 3), (None, True, 5)]
)
def test_a_model_that_retries_a_rejected_call_for_ever_is_stopped(make_app, service, key, rewords, asked):
    def insist(messages):
        again = call("refund", id=f"call-{len(messages)}", order="A1", cents=50 + rewords * len(messages))
        return AIMessage("", tool_calls=[again])

    app = make_app(create_agent(ScriptedModel(script=insist), [make_refund(service, key=key, approve=True)]))
    run = app.start(HELLO)
    for _ in range(asked):
        run = app.reject(run.approvals[0].id, reason="No")

    assert (run.status, run.error.code, service.count()) == ("failed", "refused_repeatedly", 0)
    assert "Reason: No" in run.error.message


@pytest.mark.parametrize("point", ["effect.proposed", "leg.stopping"])
def test_a_decision_that_arrives_before_the_run_has_parked(make_app, service, hooks, point):
    app = make_app(agent([make_refund(service, approve=True)], SMALL))

    def approve(tx):
        [pending] = queries.listing(tx, queries.ApprovalDetails, OPERATOR, status="pending", thread=None, limit=1)
        approvals.decide_if_pending(tx, pending, OPERATOR, Answer.NEW)

    hooks.append(at(point, lambda: app._app._worker.db.write(approve)))

    assert (app.start(HELLO).status, service.count()) == ("succeeded", 1)
