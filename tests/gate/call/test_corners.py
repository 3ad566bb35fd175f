"""Less obvious ways to send twice, or to tell the model something false."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from counterfoil import App, Applied, Declined, NeverApplied, NotSeen, NotSent, Principal, current, effect
from tests.support.agents import ALICE, HELLO, OPERATOR, Log, agent, call, pipeline, recovered, statuses, tool_messages
from tests.support.effects import finder, make_mail, make_refund
from tests.support.service import eventually

REFUND, DUE = call("refund", order="A1", cents=50), call("mail", to="ann")
BOB = Principal("bob")


def time_out():
    raise TimeoutError


def test_a_body_that_changes_its_argument_changes_neither_the_resend_nor_the_key(make_app, service):
    @effect(key=lambda payment: payment["amount"], approve=True, lookup=finder(service))
    def pay(payment: dict) -> dict:
        """Pay."""
        payment["amount"] *= 100
        if service.first_time("send"):
            raise NotSent
        service.send("pay", current().idempotency_key, **payment)
        raise TimeoutError

    app = make_app(agent([pay], call("pay", payment={"amount": 5})))

    run = app.approve(app.start(HELLO).approvals[0].id)

    assert (tool_messages(run)[0].status, service.received()) == ("success", [{"amount": 500}])


@pytest.mark.parametrize("is_caught", [True, False])
def test_a_task_whose_failure_was_caught_renumbers_later_ones_on_replay(make_app, service, is_caught):
    mail = task(make_mail(service))

    @task(retry_policy=None if is_caught else RetryPolicy(initial_interval=0, jitter=False))
    def flaky():
        if service.first_time("flaky"):
            raise ConnectionError

    @entrypoint()
    def flow(_):
        mail("first").result()
        try:
            flaky().result()
        except ConnectionError:
            task(lambda: None, name="fall_back")().result()
        mail("second").result()
        interrupt("Go on?")
        mail("third").result()

    app = make_app(flow)

    run = app.answer(app.start("go").questions[0].id, True)

    sent = [request["to"] for request in service.received()]
    assert (sent, len(run.approvals)) == ((["first", "second"], 1) if is_caught else (["first", "second", "third"], 0))


def test_a_command_that_takes_over_a_forks_tasks_still_asks(make_app, service):
    mail = make_mail(service)
    app = make_app(pipeline(("write", lambda _: {"log": [mail("ann")]})))
    first = app.start({"log": []})
    app.fork(first.thread, next(c for c in app.history(first.thread) if c.next == ("write",)))

    run = app.start(Command(update={"log": ["edit"]}), thread=first.thread, supersede=True)

    assert (len(run.approvals), service.count()) == (1, 1)


def test_a_lookup_runs_as_the_run_that_sent_the_effect(make_app, service):
    asked_as = []

    def lookup():
        asked_as.append((current().principal, current().context))
        return NotSeen()

    app = make_app(agent([make_refund(service, then=time_out, lookup=lookup)], REFUND))
    for by in (ALICE, BOB):
        app.start(HELLO, by=by, context=by.id)

    assert asked_as == [(ALICE, "alice")] * 2


@pytest.mark.parametrize(("error", "status"), [(KeyError("In progress"), "unknown"), (Declined("No."), "failed")])
def test_only_an_explicit_refusal_ends_a_resend(make_app, service, error, status):
    def then():
        raise TimeoutError if service.count() == 1 else error

    run = make_app(agent([make_refund(service, dedupe_window="1h", declines=KeyError, then=then)], REFUND)).start(HELLO)

    assert statuses(run) == [status]


def test_two_branches_that_reword_one_action_come_to_rest(make_app, service):
    refund, prices = make_refund(service, approve=True), itertools.count()

    def branch(_):
        try:
            refund("A1", next(prices))
        except Declined as refusal:
            return {"log": [refusal.code]}

    graph = StateGraph(Log).add_node(branch).add_conditional_edges(START, lambda _: [Send("branch", n) for n in (1, 2)])

    run = make_app(graph).start({"log": []})

    assert (run.status, len(run.approvals), run.output["log"]) == ("waiting", 1, ["superseded"])


class TestTheCallerTimesOutInMidSend:
    @pytest.fixture
    def mail(self, service):
        @effect(key=None)
        async def mail(to: str) -> dict:
            """Mail someone."""
            receipt = service.send("mail", to=to)
            self.sending.set()
            await self.gave_up.wait()
            return receipt

        self.sending, self.gave_up = asyncio.Event(), asyncio.Event()
        return mail

    async def impatiently(self, work):
        running = asyncio.ensure_future(work)
        if not self.gave_up.is_set():
            await self.sending.wait()
            running.cancel()
            await asyncio.wait([running])
            self.gave_up.set()
            raise TimeoutError
        return await running

    def test_the_model_gets_the_result_and_not_the_timeout(self, make_app, service, mail):
        @wrap_tool_call
        async def deadline(request, handler):
            return await self.impatiently(handler(request))

        run = make_app(agent([mail], DUE, middleware=[ToolRetryMiddleware(max_retries=0), deadline])).start(HELLO)

        assert ([message.content for message in tool_messages(run)], service.count()) == (['{"number": 1}'], 1)

    def test_a_retry_in_the_node_does_not_send_again(self, make_app, service, mail):
        async def write(_):
            try:
                return {"log": [await self.impatiently(mail("ann"))]}
            except TimeoutError:
                return {"log": [await mail("ann")]}

        assert (make_app(pipeline(write)).start({"log": []}).output["log"], service.count()) == ([{"number": 1}], 1)


def test_closing_an_app_does_not_disown_an_attempt_that_is_still_running(db, make_app, service):
    def graph():
        return agent([make_refund(service, timeout=1, then=lambda: service.wait("go on"))], REFUND)

    with App(graph(), db, lease=1) as first:
        [unknown] = first.start(HELLO).effects
    app = make_app(graph())

    assert (app.resolve(unknown.id, NeverApplied(), by=OPERATOR).status, service.count()) == ("waiting", 1)
    service.signal("go on")
    assert (recovered(app).status, service.count()) == ("succeeded", 1)


def test_another_users_effect_with_the_same_key_is_neither_shown_nor_taken_for_this_call(make_app, service):
    refund = make_refund(service, then=time_out)
    app = make_app({"small": agent([refund], REFUND), "large": agent([refund], call("refund", order="A1", cents=9000))})
    [unknown] = app.start(HELLO, by=ALICE, graph="small").effects
    waiting = app.start(HELLO, by=BOB, graph="large")
    app.cancel(waiting.id, by=BOB)
    app.resolve(unknown.id, Applied({"number": 1}), by=OPERATOR)

    [shown] = app.run(waiting.id, by=BOB).effects
    [told] = tool_messages(app.start(HELLO, by=BOB, graph="large", thread=waiting.thread))

    assert (shown.id, shown.arguments, shown.result) == (unknown.id, {}, None)
    assert (told.status, "was not run" in told.content) == ("error", True)


def test_a_sync_call_on_the_event_loop_does_not_wait_for_ever_on_a_send_that_needs_the_loop(make_app, service):
    async def verify(_):
        return True

    refund = make_refund(service, verify=verify, then=lambda: service.wait("blocking"))

    async def on_the_loop(_):
        service.signal("blocking")
        return {"log": [refund("A1", 50)]}

    app = make_app({"thread": agent([refund], REFUND), "loop": pipeline(on_the_loop)})
    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(app.start, HELLO, graph="thread")
        eventually(service.count)
        run = app.start({"log": []}, graph="loop")
        assert sender.result().status == "succeeded"
    app.recover()

    assert (app.run(run.id).output, service.count()) == ({"log": [{"number": 1}]}, 1)
