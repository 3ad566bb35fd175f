"""Ways in which a plain agent acts twice. Each test counts what reached a service in another process."""

import asyncio
import operator
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt

from counterfoil import App, Applied, Declined, NeverApplied, NotSeen, current, effect
from counterfoil.testing import ScriptedModel
from tests.support.agents import (
    HELLO,
    OPERATOR,
    agent,
    call,
    model,
    pipeline,
    recovered,
    statuses,
    tool_messages,
    tool_node_agent,
)
from tests.support.effects import finder, make_mail, make_refund
from tests.support.processes import die, killed, meeting
from tests.support.service import eventually

REFUND = call("refund", order="A1", cents=50)
DUE = call("mail", to="ann")
RETRY_ALL = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=Exception)
both_agents = pytest.mark.parametrize("build", [agent, tool_node_agent])


def time_out():
    raise TimeoutError("no reply")


class TestKilledAfterPayingBeforeTheCheckpoint:
    def test_a_lookup_finishes_the_run_alone(self, db, make_app, service):
        def graph():
            return agent([make_refund(service, lookup=finder(service))], REFUND)

        killed(lambda: App(graph(), db, lease=1).start(HELLO), "effect.sent")
        run = recovered(make_app(graph()))

        assert (run.status, statuses(run), service.count()) == ("succeeded", ["committed"], 1)
        assert tool_messages(run)[0].content == '{"number": 1}'

    def test_a_dedupe_window_finishes_the_run_alone(self, db, make_app, service):
        def graph():
            return agent([make_refund(service, dedupe_window="1h")], REFUND)

        killed(lambda: App(graph(), db, lease=1).start(HELLO), "effect.sent")
        run = recovered(make_app(graph()))

        assert (run.status, run.effects[0].result) == ("succeeded", {"number": 1})
        assert [request["applied"] for request in service.requests()] == [True, False]

    @pytest.mark.parametrize("key", ["{order}", None])
    def test_with_neither_it_waits_as_unknown(self, db, make_app, service, key):
        def graph():
            return agent([make_refund(service, key=key)], REFUND)

        killed(lambda: App(graph(), db, lease=1).start(HELLO), "effect.sent")
        app = make_app(graph())
        run = recovered(app)

        assert (run.status, statuses(run), tool_messages(run)) == ("waiting", ["unknown"], [])
        assert app.recover() == []
        run = app.resolve(run.effects[0].id, Applied({"number": 1}), by=OPERATOR)
        assert (run.status, service.count()) == ("succeeded", 1)


def test_the_model_asks_again_under_a_new_id_after_its_message_was_lost(db, make_app, service):
    def graph():
        refund = make_refund(service, lookup=finder(service))

        def script(messages):
            asked = AIMessage("", tool_calls=[{**REFUND, "id": uuid.uuid4().hex}])
            return "Done" if isinstance(messages[-1], ToolMessage) else asked

        forgetful = create_agent(ScriptedModel(script=script), [refund], checkpointer=False)
        return pipeline(("desk", lambda _: {"log": [forgetful.invoke(HELLO)["messages"][-2].content]}))

    killed(lambda: App(graph(), db, lease=1).start({"log": []}), "effect.sent")
    run = recovered(make_app(graph()))

    assert (run.status, run.output["log"], service.count()) == ("succeeded", ['{"number": 1}'], 1)


@pytest.mark.parametrize("key", ["{order}", None])
@pytest.mark.parametrize("retrier", ["policy", "middleware"])
@pytest.mark.parametrize("has_lookup", [True, False])
def test_a_timeout_whose_request_went_through_is_not_retried(make_app, service, key, retrier, has_lookup):
    refund = make_refund(service, key=key, then=time_out, lookup=finder(service) if has_lookup else None)
    if retrier == "policy":
        graph = tool_node_agent([refund], REFUND, retry_policy=RETRY_ALL)
    else:
        graph = agent([refund], REFUND, middleware=[ToolRetryMiddleware(initial_delay=0, jitter=False)])

    run = make_app(graph).start(HELLO)

    assert service.count() == 1
    assert (run.status, statuses(run)) == (("succeeded", ["committed"]) if has_lookup else ("waiting", ["unknown"]))
    assert [message.status for message in tool_messages(run)] == (["success"] if has_lookup else [])


def test_not_seen_while_the_request_is_on_its_way_sends_nothing_more(make_app, service):
    on_its_way, lookups = [], []

    def look():
        lookups.append(1)
        return finder(service)()

    @effect(key="{order}", lookup=look)
    def refund(order: str, cents: int) -> dict:
        """Refund an order."""
        on_its_way.append(current().idempotency_key)
        raise TimeoutError

    app = make_app(agent([refund], REFUND))
    run = app.start(HELLO)
    assert (run.status, statuses(run), len(lookups)) == ("waiting", ["unknown"], 1)
    eventually(lambda: app.recover() == [] and len(lookups) > 1)

    service.send("refund", on_its_way[0])
    assert recovered(app).status == "succeeded"
    assert (len(on_its_way), service.count()) == (1, 1)


@pytest.mark.parametrize("before", [("model",), ("tools",), ("__start__",)])
def test_a_fork_from_before_the_payment_gets_the_stored_receipt(make_app, service, before):
    app = make_app(agent([make_refund(service, approve=True)], REFUND))
    first = app.approve(app.start(HELLO).approvals[0].id)

    fork = app.fork(first.thread, next(c for c in reversed(app.history(first.thread)) if c.next == before))

    assert (fork.status, fork.effects, service.count()) == ("succeeded", first.effects, 1)
    assert tool_messages(fork)[0].content.startswith('{"number": 1}')


def test_a_fork_asks_before_it_repeats_a_keyless_effect(make_app, service):
    app = make_app(agent([make_mail(service)], DUE))
    first = app.start(HELLO)

    fork = app.fork(first.thread, next(c for c in app.history(first.thread) if c.next == ("tools",)))

    assert (fork.status, service.count()) == ("waiting", 1)
    assert [sent["id"] for sent in fork.approvals[0].already_sent] == [first.effects[0].id]
    assert (app.approve(fork.approvals[0].id, by=OPERATOR).status, service.count()) == ("succeeded", 2)


@both_agents
@pytest.mark.parametrize("approve", [False, True])
def test_a_repeated_call_is_one_effect_and_every_call_gets_an_answer(make_app, service, build, approve):
    app = make_app(build([make_refund(service, approve=approve)], [REFUND, REFUND, REFUND], REFUND))
    run = app.start(HELLO)
    if approve:
        [approval] = run.approvals
        run = app.approve(approval.id)

    answers = [message.content for message in tool_messages(run)]
    assert (run.status, statuses(run), service.count()) == ("succeeded", ["committed"], 1)
    assert all(answer.startswith('{"number": 1}') for answer in answers)
    assert sorted("already been done" in answer for answer in answers) == [False, True, True, True]


@both_agents
@pytest.mark.parametrize("second", ["bea", "ann"])
def test_two_calls_that_share_an_id_are_two_effects_with_two_approvals(make_app, service, build, second):
    calls = [call("mail", id="same", to="ann"), call("mail", id="same", to=second)]
    app = make_app(build([make_mail(service, approve=True)], calls))
    first, other = app.start(HELLO).approvals

    assert (app.approve(first.id).status, service.received()) == ("waiting", [first.arguments])
    assert app.approve(other.id).status == "succeeded"
    assert sorted(sent["to"] for sent in service.received()) == sorted(["ann", second])


def test_an_id_that_comes_back_in_a_later_message_is_a_new_call(make_app, service):
    same = call("mail", id="same", to="ann")
    run = make_app(agent([make_mail(service)], same, same)).start(HELLO)

    assert (run.status, service.count()) == ("succeeded", 2)


class TestASiblingInOneToolNode:
    def test_pauses(self, make_app, service):
        def ask() -> str:
            """Ask a person."""
            return interrupt("Sure?")

        app = make_app(tool_node_agent([make_mail(service), ask], [call("ask"), DUE]))
        run = app.start(HELLO)
        assert (run.status, service.count()) == ("waiting", 1)

        run = app.answer(run.questions[0].id, "yes")
        assert (run.status, service.count()) == ("succeeded", 1)
        assert [message.content for message in tool_messages(run)] == ["yes", '{"number": 1}']

    def test_fails(self, make_app, service):
        def flaky() -> str:
            """Fail once, after the mail."""
            service.wait("mailed")
            if service.first_time("flaky"):
                raise ConnectionError
            return "fine"

        mail = make_mail(service, then=lambda: service.signal("mailed"))
        app = make_app(tool_node_agent([mail, flaky], [DUE, call("flaky")]))
        run = app.start(HELLO)
        assert run.status == "failed"

        assert (app.retry(run.id).status, service.count()) == ("succeeded", 1)


@pytest.mark.parametrize("automatic", [False, True])
def test_an_async_sibling_fails_while_a_mail_is_in_flight(make_app, service, automatic):
    in_flight, failed = asyncio.Event(), asyncio.Event()

    @effect(key=None)
    async def mail(to: str) -> dict:
        receipt = service.send("mail", to=to)
        in_flight.set()
        await failed.wait()
        await asyncio.sleep(0.05)  # The cancellation lands here.
        return receipt

    async def send(_):
        return {"log": [await mail("ann")]}

    async def stumble(_):
        await in_flight.wait()
        if not failed.is_set():
            failed.set()
            raise ConnectionError
        return {}

    async def both(state):
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(send(state))
            group.create_task(stumble(state))
        return sending.result()

    if automatic:
        run = make_app(pipeline(both, retry_policy=RETRY_ALL)).start({"log": []})
    else:
        graph = pipeline(send).builder.add_node(stumble).add_edge(START, "stumble")
        app = make_app(graph)
        run = app.start({"log": []})
        assert (run.status, statuses(run)) == ("failed", ["committed"])
        run = app.retry(run.id)

    assert (run.status, run.output["log"], service.count()) == ("succeeded", [{"number": 1}], 1)


def test_three_send_branches_in_a_subgraph_each_mail_and_then_pause(make_app, service):
    class State(TypedDict):
        log: Annotated[list, operator.add]

    mail = make_mail(service)

    def branch(to):
        mail(to)
        return {"log": [interrupt(to)]}

    inner = StateGraph(State).add_node("branch", branch)
    inner.add_conditional_edges(START, lambda _: [Send("branch", to) for to in "abc"])
    app = make_app(pipeline(("inner", inner.compile())))

    run = app.start({"log": []})
    for left in (3, 2, 1):
        assert len(run.questions) == left
        run = app.answer(run.questions[0].id, run.questions[0].value.upper())

    assert (run.status, run.output["log"], service.count()) == ("succeeded", ["A", "B", "C"], 3)


def test_a_deep_agents_subagent_is_gated_like_any_other_caller(make_app, service):
    clerk = {
        "name": "clerk",
        "description": "Refunds orders.",
        "system_prompt": "Refund.",
        "model": model(REFUND),
        "tools": [make_refund(service, approve=True)],
    }
    app = make_app(create_deep_agent(model(call("task", description="A1", subagent_type="clerk")), subagents=[clerk]))

    run = app.start(HELLO)
    assert (run.status, run.approvals[0].arguments, service.count()) == ("waiting", REFUND["args"], 0)
    assert (app.approve(run.approvals[0].id).status, service.count()) == ("succeeded", 1)


@pytest.mark.parametrize("retrier", ["policy", "middleware", "loop"])
class TestASubagentMailsAndFailsAndItsParentIsRetried:
    def graph(self, service, retrier, key):
        mail = make_mail(service, key=key)

        def write(_):
            return {"log": [mail("ann")]}

        def stumble(_):
            if service.first_time("stumble"):
                raise ConnectionError

        child = pipeline(write, stumble)

        def delegate() -> str:
            """Hand the job to a subagent."""
            return str(child.invoke({"log": []}))

        def insist(_):
            try:
                return child.invoke({"log": []})
            except ConnectionError:
                return child.invoke({"log": []})

        if retrier == "middleware":
            return agent([delegate], call("delegate"), middleware=[ToolRetryMiddleware(initial_delay=0)]), HELLO
        graph = pipeline(insist) if retrier == "loop" else pipeline(("child", child), retry_policy=RETRY_ALL)
        return graph, {"log": []}

    def test_with_a_key_it_is_sent_once(self, make_app, service, retrier):
        graph, input = self.graph(service, retrier, "{to}")

        assert (make_app(graph).start(input).status, service.count()) == ("succeeded", 1)

    def test_without_one_a_person_is_asked(self, make_app, service, retrier):
        graph, input = self.graph(service, retrier, None)
        app = make_app(graph)

        run = app.start(input)
        assert (run.status, service.count()) == ("waiting", 1)
        assert [sent["arguments"] for sent in run.approvals[0].already_sent] == [{"to": "ann"}]
        assert (app.same(run.approvals[0].id, by=OPERATOR).status, service.count()) == ("succeeded", 1)


def test_a_crash_brings_back_the_retry_that_sent_a_mail_and_not_the_first_attempt(db, make_app, service):
    def graph():
        mail = make_mail(service)

        def stumble(_):
            if service.first_time("stumble"):
                raise ConnectionError

        child = pipeline(stumble, ("write", lambda _: {"log": [mail("ann")]}))
        return pipeline(("child", child), retry_policy=RETRY_ALL)

    killed(lambda: App(graph(), db, lease=1).start({"log": []}), "effect.recorded")
    run = recovered(make_app(graph()))

    assert (run.status, service.count()) == ("succeeded", 1)


def test_calling_a_subgraph_twice_on_purpose_asks_nobody(make_app, service):
    mail = make_mail(service)
    child = pipeline(("write", lambda _: {"log": [mail("ann")]}))

    run = make_app(pipeline(("twice", lambda state: child.invoke(child.invoke(state))))).start({"log": []})

    assert (run.status, service.count()) == ("succeeded", 2)


@pytest.mark.parametrize("key", ["{order}", None])
def test_declined_and_then_killed_gives_the_stored_refusal(db, make_app, service, key):
    def decline():
        raise Declined("The card is closed.", code="closed")

    def graph():
        return agent([make_refund(service, key=key, then=decline)], REFUND)

    killed(lambda: App(graph(), db, lease=1).start(HELLO), "effect.recorded")
    run = recovered(make_app(graph()))

    [answer] = tool_messages(run)
    assert (answer.status, answer.content, answer.tool_call_id) == ("error", "The card is closed.", "call-0-0")
    assert (run.status, run.effects[0].error.code, service.count()) == ("succeeded", "closed", 1)


def test_unknown_then_cancelled_then_never_applied_is_failed_and_not_sent(make_app, service):
    answers = [NotSeen(), NeverApplied()]
    app = make_app(agent([make_refund(service, then=time_out, lookup=lambda: answers.pop(0))], REFUND))
    run = app.cancel(app.start(HELLO).id)
    assert (run.status, statuses(run)) == ("cancelled", ["unknown"])

    eventually(lambda: app.recover() == [] and not answers)

    run = app.run(run.id)
    assert (run.status, statuses(run), service.count()) == ("cancelled", ["failed"], 1)


def test_two_threads_refund_one_order_at_the_same_moment(make_app, service, hooks):
    hooks.append(meeting("effect.starting", 4))
    apps = [make_app(agent([make_refund(service)], REFUND)) for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda app: app.start(HELLO), apps))

    assert service.count() == 1
    assert {(run.status, tool_messages(run)[0].content[:13]) for run in runs} == {("succeeded", '{"number": 1}')}


def test_a_second_thread_waits_on_the_first_ones_unknown_effect(make_app, service):
    app = make_app(agent([make_refund(service, then=time_out)], REFUND))
    first, second = app.start(HELLO), app.start(HELLO)
    assert (second.status, second.effects[0].id) == ("waiting", first.effects[0].id)

    app.resolve(first.effects[0].id, Applied({"number": 1}), by=OPERATOR)

    assert (app.run(second.id).status, service.count()) == ("succeeded", 1)


@pytest.mark.parametrize("key", ["{to}", None])
def test_a_node_that_rewords_its_mail_after_a_crash_does_not_send_it_again(db, make_app, service, key):
    def graph():
        @effect(key=key)
        def mail(to: str, text: str) -> dict:
            return service.send("mail", to=to, text=text)

        def write(_):
            first = service.first_time("draft")
            receipt = mail("ann", "Hi" if first else "Hello")
            return die() if first else {"log": [receipt]}

        return pipeline(write)

    killed(lambda: App(graph(), db, lease=1).start({"log": []}))
    run = recovered(app := make_app(graph()))
    if key is None:
        assert run.approvals[0].already_sent[0]["arguments"] == {"to": "ann", "text": "Hi"}
        run = app.same(run.approvals[0].id, by=OPERATOR)

    assert (run.output["log"], service.count()) == ([{"number": 1}], 1)


def test_keyless_calls_that_come_back_in_another_order_keep_their_results(db, make_app, service):
    def graph():
        mail = make_mail(service)

        def write(_):
            first = service.first_time("write")
            receipts = {to: mail(to)["number"] for to in ("ab" if first else "ba")}
            return die() if first else {"log": [receipts]}

        return pipeline(write)

    killed(lambda: App(graph(), db, lease=1).start({"log": []}))

    assert (recovered(make_app(graph())).output["log"], service.count()) == ([{"a": 1, "b": 2}], 2)
