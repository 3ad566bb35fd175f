"""Limits that no pause, crash, branch or fork gets past. Each test counts what reached another process."""

import asyncio
import decimal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt

from counterfoil import App, Declined, Expired, Forbidden, Policy, Principal, effect
from counterfoil.core.values import moment
from counterfoil.store.effects import budgets
from counterfoil.testing import ScriptedModel
from tests.support.agents import (
    ALICE,
    HELLO,
    OPERATOR,
    Log,
    agent,
    call,
    model,
    pipeline,
    recovered,
    statuses,
    tool_messages,
    tool_node_agent,
)
from tests.support.effects import make_mail, make_refund
from tests.support.processes import Process, die, killed
from tests.support.service import eventually

EMPTY = {"log": []}


def budget(**limits):
    return Policy({"budget": limits})


def counted(service, then=lambda: "Yes"):
    def script(_):
        service.send("model")
        return then()

    return ScriptedModel(script=script)


def looping(service, name="mail", **args):
    return counted(service, lambda: AIMessage("", tool_calls=[call(name, id="1", **(args or {"to": "ann"}))]))


def refunds(*amounts):
    return [call("refund", order=f"A{number}", cents=cents) for number, cents in enumerate(amounts)]


def fanned(branch, width=20):
    graph = StateGraph(Log).add_node("branch", branch)
    return graph.add_conditional_edges(START, lambda _: [Send("branch", n) for n in range(width)]).compile()


def test_three_of_nine_refunds_are_paid_across_restarts_though_the_file_says_99(db, service, tmp_path):
    path = tmp_path / "policy.yaml"

    def app():
        return App(agent([make_refund(service, approve=True)], *refunds(*[50] * 9)), db, policy=path)

    path.write_text("policies: {a: {budget: {model_calls: 3}}}")
    killed(lambda: (app().start(HELLO), die()))
    path.write_text("policies: {a: {budget: {model_calls: 99}}}")
    with app() as reader:
        while pending := reader.approvals(status="pending"):
            killed(lambda id=pending[0].id: (app().approve(id), die()))
        [run] = reader.runs()

    assert (run.status, run.error.code, run.usage.model_calls) == ("failed", "budget_model_calls", 3)
    assert service.count() == 3


@pytest.mark.parametrize(
    ("limits", "calls", "mails"),
    [
        ({"model_calls": 3}, 3, 3),
        ({"model_calls": 0}, 0, 0),
        ({"tool_calls": 3}, 4, 3),
        ({"steps": 5}, 3, 2),
        ({"effects": 3}, 4, 3),
        ({"amount": 10}, 3, 2),
    ],
    ids=str,
)
def test_a_looping_model_stops_at_each_limit_and_a_retry_or_fork_resets_nothing(
    make_app, service, limits, calls, mails
):
    app = make_app(create_agent(looping(service), [make_mail(service, amount=4)]), policy=budget(**limits))

    run = app.start(HELLO)
    assert (run.error.code, service.count("model"), service.count("mail")) == (
        f"budget_{next(iter(limits))}",
        calls,
        mails,
    )

    assert app.retry(run.id).error.code == run.error.code
    for _ in range(2):
        assert app.fork(run.thread, app.history(run.thread)[0]).error.code == run.error.code
    assert (service.count("model"), service.count("mail")) == (calls, mails)


def test_a_fork_from_the_very_start_has_only_what_is_left_and_new_input_has_it_all(make_app, service):
    chat = counted(service)
    app = make_app(
        pipeline(*((name, lambda _: chat.invoke("Hi") and None) for name in "ab")), policy=budget(model_calls=3)
    )
    run = app.start(EMPTY)

    fork = app.fork(run.thread, app.history(run.thread)[-1])
    assert (fork.error.code, fork.usage.model_calls, service.count()) == ("budget_model_calls", 1, 3)
    assert (app.start(EMPTY, thread=run.thread).status, service.count()) == ("succeeded", 5)


def test_with_no_policy_a_looping_model_is_stopped(sqlite_db):
    chat = ScriptedModel(script=lambda _: "Again")

    def think(_):
        while True:
            with suppress(Exception):
                chat.invoke("Hi")

    with App(pipeline(think), sqlite_db) as app:
        run = app.start(EMPTY)

    assert (run.error.code, run.usage.model_calls) == ("budget_model_calls", 250)
    assert "budget.model_calls" in run.error.message


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("limit", ["model_calls", "tool_calls", "steps", "effects", "amount"])
def test_twenty_parallel_branches_get_exactly_the_limit(make_app, service, limit, kind):
    chat, mail = counted(service), tool(make_mail(service, key="{to}", amount=1))

    def branch(number):
        chat.invoke("Hi")
        return {"log": [mail.invoke({"to": str(number)})]}

    async def abranch(number):
        await chat.ainvoke("Hi")
        return {"log": [await mail.ainvoke({"to": str(number)})]}

    run = make_app(fanned(branch if kind == "sync" else abranch), policy=budget(**{limit: 5})).start(EMPTY)

    assert (run.error.code, service.count("mail")) == (f"budget_{limit}", 5)
    assert service.count("model") == (5 if limit in ("model_calls", "steps") else 20)


@pytest.mark.parametrize("limit", ["model_calls", "tool_calls"])
def test_a_deep_agents_subagent_draws_on_the_same_budget(make_app, service, limit):
    clerk = {"name": "clerk", "description": "Mails.", "system_prompt": "Mail.", "model": looping(service)}
    boss = model(call("task", description="Mail Ann", subagent_type="clerk"))
    graph = create_deep_agent(boss, subagents=[{**clerk, "tools": [make_mail(service)]}])

    run = make_app(graph, policy=budget(**{limit: 4})).start(HELLO)

    assert (run.error.code, service.count("mail"), getattr(run.usage, limit)) == (f"budget_{limit}", 3, 4)


def overloaded():
    raise ConnectionError


def _calling(runnable, **options):
    return pipeline(
        ("ask", lambda _: runnable.invoke("Hi", options.get("config")) and None), **options.get("graph", {})
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda chat: create_agent(chat, middleware=[ModelRetryMiddleware(max_retries=9, initial_delay=0)]),
        lambda chat: create_agent(chat, middleware=[ModelFallbackMiddleware(*[chat] * 9)]),
        lambda chat: _calling(chat.with_fallbacks([chat] * 9)),
        lambda chat: _calling(chat.with_retry(stop_after_attempt=20, wait_exponential_jitter=False)),
        lambda chat: _calling(chat.with_fallbacks([chat] * 9), config={"callbacks": []}),
        lambda chat: _calling(chat, graph={"retry_policy": RetryPolicy(0.001, max_attempts=9, jitter=False)}),
    ],
    ids=["retry middleware", "fallback middleware", "fallbacks", "with_retry", "own callbacks", "RetryPolicy"],
)
def test_retries_and_fallbacks_each_count(sqlite_db, service, build):
    with App(build(counted(service, overloaded)), sqlite_db, policy=budget(model_calls=3)) as app:
        run = app.start({**HELLO, **EMPTY})

    assert (run.error.code, service.count()) == ("budget_model_calls", 3)


@pytest.mark.parametrize("where", ["node", "subgraph", "own thread", "no checkpointer"])
def test_code_that_swallows_the_veto_neither_pays_nor_is_saved(make_app, service, where):
    chat, refund = counted(service), make_refund(service)
    saver = {"own thread": InMemorySaver(), "no checkpointer": False}.get(where)
    child = pipeline(("ask", lambda _: chat.invoke("Is it fraud?") and None), checkpointer=saver)
    config = {"configurable": {"thread_id": "own"}} if where == "own thread" else None

    def check(state):
        with suppress(Exception):
            chat.invoke("Is it fraud?") if where == "node" else child.invoke(state, config)
        with suppress(Exception):
            refund("A1", 50)
        return {"log": ["no fraud"]}

    run = make_app(pipeline(check), policy=budget(model_calls=0)).start(EMPTY)

    assert (run.error.code, run.output["log"], service.count()) == ("budget_model_calls", [], 0)


def test_a_kill_gives_no_model_call_back(db, service):
    def app():
        return App(create_agent(counted(service, die)), db, lease=1, policy=budget(model_calls=2))

    killed(lambda: app().start(HELLO))
    killed(lambda: recovered(app()))

    assert (Process(lambda: recovered(app()).error.code).result(), service.count()) == ("budget_model_calls", 2)


@pytest.mark.parametrize("build", [agent, tool_node_agent])
def test_calls_that_come_back_after_a_pause_or_a_kill_count_once(db, service, build):
    def app():
        graph = build([make_refund(service, approve=True)], refunds(10, 10, 10))
        steps = 5 if build is agent else 3
        return App(graph, db, lease=1, policy=budget(tool_calls=3, effects=3, amount=30, steps=steps))

    with app() as here:
        first, second, third = here.start(HELLO).approvals
        here.approve(first.id)
        here.approve(second.id)
        killed(lambda: app().approve(third.id), "effect.recorded")
        run = recovered(here)

    assert (run.status, run.usage.tool_calls, service.count()) == ("succeeded", 3, 3)


def test_nobody_is_asked_for_an_amount_that_cannot_be_paid(make_app, service):
    refund = make_refund(service, amount="cents", approve=lambda cents, **_: cents > 50)

    run = make_app(agent([refund], *refunds(50, 51)), policy=budget(amount=100)).start(HELLO)

    assert (run.error.code, statuses(run), service.count()) == ("budget_amount", ["committed"], 1)
    assert "50 of 100 is used, and 51 more" in run.error.message


def test_an_amount_is_checked_again_when_its_approval_is_used(make_app, service):
    app = make_app(
        agent([make_refund(service, amount="cents", approve=True)], refunds(60, 60)), policy=budget(amount=100)
    )

    runs = [app.approve(approval.id) for approval in app.start(HELLO).approvals]

    assert (runs[-1].error.code, service.count()) == ("budget_amount", 1)


def test_a_declined_amount_is_given_back_and_a_repeat_costs_nothing(make_app, service):
    def decline_once():
        if service.first_time("decline"):
            raise Declined("No funds")

    turns = [*refunds(100), *refunds(100), *refunds(100)]
    graph = agent([make_refund(service, amount="cents", then=decline_once)], *turns)

    run = make_app(graph, policy=budget(amount=100, tenant_per_day={"amount": 100})).start(HELLO)

    assert (run.status, statuses(run)) == ("succeeded", ["failed", "committed"])


def test_no_amount_earns_credit_or_slips_through_as_text_or_rounding(make_app):
    @effect(key=None, amount="sum")
    def pay(sum: decimal.Decimal | None) -> str:
        """Pay."""
        return "Paid."

    def spend(_):
        decimal.setcontext(decimal.Context(prec=3))
        with pytest.raises(Declined, match="None is not a number"):
            pay(None)
        for sum in ("-1000", "0.1", "0.2", "1e-999999"):
            pay(decimal.Decimal(sum))

    run = make_app(pipeline(spend), policy=budget(amount="1000.3")).start(EMPTY)

    assert (run.error.code, statuses(run)) == ("budget_amount", ["abandoned", *["committed"] * 3])


def test_a_tenants_amount_holds_across_racing_runs_and_ends_with_the_day(make_app, service, monkeypatch):
    graph = agent([make_mail(service, amount=30)], call("mail", to="ann"))
    apps = [make_app(graph, policy=budget(tenant_per_day={"amount": 100})) for _ in range(2)]

    with ThreadPoolExecutor(10) as pool:
        runs = list(pool.map(lambda number: apps[number % 2].start(HELLO), range(10)))

    assert ([run.error.code for run in runs if run.error], service.count()) == (["budget_tenant_amount"] * 7, 3)
    assert apps[0].start(HELLO, by=Principal("alice", "other")).status == "succeeded"
    monkeypatch.setattr(budgets, "moment", lambda now: moment(now + 86400))
    assert apps[0].retry(next(run.id for run in runs if run.error)).status == "succeeded"


def test_a_model_call_inside_an_effect_is_counted_but_does_not_cut_the_send_short(make_app, service):
    chat = counted(service)
    graph = agent([make_mail(service, then=lambda: chat.invoke("Hi"))], call("mail", to="ann"))

    run = make_app(graph, policy=budget(model_calls=1)).start(HELLO)

    assert (run.error.code, statuses(run), run.usage.model_calls) == ("budget_model_calls", ["committed"], 2)


def test_a_run_that_a_node_starts_has_its_own_budget_and_counts_once(make_app, service):
    chat = counted(service)
    inner = make_app(pipeline(("ask", lambda _: [chat.invoke("Hi") for _ in range(3)] and None)))
    outer = make_app(pipeline(("start", lambda _: {"log": [inner.start(EMPTY).id]})), policy=budget(model_calls=1))

    run = outer.start(EMPTY)

    assert (run.status, run.usage.model_calls, run.usage.steps) == ("succeeded", 0, 1)
    assert inner.run(run.output["log"][0]).usage.model_calls == 3


class TestActiveTime:
    @pytest.mark.parametrize("kind", ["sync", "async"])
    def test_it_ends_a_node_that_never_does(self, make_app, service, kind):
        async def wait(_):
            await (asyncio.to_thread(service.wait, "end") if kind == "sync" else asyncio.Event().wait())

        run = make_app(pipeline(wait), policy=budget(active_time="100ms")).start(EMPTY)
        service.signal("end")

        assert (run.error.code, run.usage.active_time >= 0.1) == ("budget_active_time", True)

    def test_it_adds_up_over_legs_and_leaves_out_waiting(self, make_app, service):
        def pause():
            time.sleep(0.1)

        app = make_app(agent([make_refund(service, approve=True, then=pause)], *refunds(1, 2)), policy=budget())
        run, in_calls = app.start(HELLO), 0
        before = run.usage.active_time
        while run.approvals:
            time.sleep(0.2)
            began = time.monotonic()
            run = app.approve(run.approvals[0].id)
            in_calls += time.monotonic() - began

        assert 0.2 <= run.usage.active_time - before <= in_calls

    def test_a_send_in_flight_is_still_recorded(self, make_app, service):
        def overrun():
            eventually(lambda: app.runs()[0].usage.active_time >= 1.5)
            look.invoke({})
            child.invoke(EMPTY)

        look = tool("look", description="Look.")(lambda: "Seen")
        child = pipeline(("step", lambda _: None))

        app = make_app(pipeline(("pay", lambda _: mail("ann") and None)), policy=budget(active_time=1.5))
        mail = make_mail(service, then=overrun)

        run = app.start(EMPTY)

        assert (run.error.code, statuses(run)) == ("budget_active_time", ["committed"])


class TestAskingForMore:
    def test_a_grant_doubles_the_limit_and_a_refusal_fails_the_run(self, make_app, service):
        graph = create_agent(looping(service), [make_mail(service)])
        app = make_app(graph, policy=budget(model_calls=2, when_spent="ask"))

        run = app.start(HELLO, by=ALICE)
        [asked] = run.approvals
        assert (run.status, run.questions, asked.effect, asked.effect_id) == ("waiting", [], "raise_budget", None)
        assert asked.arguments == {"budget": "model_calls", "used": 2, "limit": 2, "new_limit": 4}
        with pytest.raises(Forbidden):
            app.approve(asked.id, by=ALICE)

        [again] = make_app(graph).approve(asked.id, by=OPERATOR).approvals
        assert (again.arguments["new_limit"], service.count("mail")) == (8, 4)
        run = app.reject(again.id, by=OPERATOR, reason="It is looping.")
        assert (run.status, run.error.code, service.count("mail")) == ("failed", "budget_model_calls", 4)
        assert "It is looping." in run.error.message

    def test_branches_that_were_let_through_are_not_run_again(self, make_app, service):
        chat = counted(service)

        async def branch(number):
            await chat.ainvoke("Hi")
            return {"log": [number]}

        app = make_app(fanned(branch), policy=budget(model_calls=5, when_spent="ask"))
        run = app.start(EMPTY)
        for _ in range(2):
            run = app.approve(run.approvals[0].id, by=OPERATOR)

        assert (sorted(run.output["log"]), service.count()) == (list(range(20)), 20)

    def test_an_approved_effect_waits_for_its_budget_and_is_sent_once(self, make_app, service):
        graph = agent([make_refund(service, amount="cents", approve=True)], refunds(60, 60, 1))
        app = make_app(graph, policy=budget(amount=100, when_spent="ask", role="finance"))
        approvals = sorted(app.start(HELLO).approvals, key=lambda it: -it.arguments["cents"])

        [asked] = [app.approve(approval.id) for approval in approvals][-1].approvals
        assert (asked.effect, asked.role, service.count()) == ("raise_budget", "finance", 2)
        run = app.run(app.approve(asked.id, by=Principal("bob", roles={"finance"})).id)

        assert ([message.status for message in tool_messages(run)], service.count()) == (["success"] * 3, 3)

    def test_runs_that_ask_for_a_tenants_limit_raise_it_once(self, make_app, service):
        graph = agent([make_mail(service, amount=10)], call("mail", to="ann"))
        app = make_app(graph, policy=budget(tenant_per_day={"amount": 10}, when_spent="ask"))
        waiting = [app.start(HELLO) for _ in range(3)][1:]

        runs = [app.approve(run.approvals[0].id, by=OPERATOR) for run in waiting]

        assert ([run.status for run in runs], service.count()) == (["succeeded", "waiting"], 2)

    def test_a_grant_that_comes_while_the_run_is_being_driven_is_not_asked_for_again(self, make_app, service):
        chat = counted(service)

        def ask(_):
            interrupt("Go on?")
            app.approve(run.approvals[0].id, by=OPERATOR, wait=False)

        graph = StateGraph(Log).add_node(ask).add_node("think", lambda _: chat.invoke("Hi") and None)
        graph.add_edge(START, "ask").add_edge(START, "think")
        app = make_app(graph, policy=budget(model_calls=0, when_spent="ask"))
        run = app.start(EMPTY)

        assert (app.answer(run.questions[0].id, "Yes").status, len(app.approvals())) == ("succeeded", 1)

    def test_a_request_that_is_no_longer_needed_is_withdrawn(self, make_app, service, monkeypatch):
        mail = make_mail(service, amount=10)
        graph = StateGraph(Log).add_node("pay", lambda _: mail("ann") and None).add_edge(START, "pay")
        graph.add_node("ask", lambda _: {"log": [interrupt("One?"), interrupt("Two?")]}).add_edge(START, "ask")
        app = make_app(graph, policy=budget(tenant_per_day={"amount": 10}, when_spent="ask"))
        _, run = app.start(EMPTY), app.start(EMPTY)
        assert run.approvals[0].effect == "raise_budget"

        monkeypatch.setattr(budgets, "moment", lambda now: moment(now + 86400))
        run = app.answer(run.questions[0].id, "Yes")

        assert (statuses(run), run.questions[0].value, run.approvals) == (["committed"], "Two?", [])

    @pytest.mark.parametrize("option", ["approve", "authorize"])
    def test_a_model_that_judges_an_effect_waits_for_its_budget_too(self, make_app, service, option):
        chat = counted(service)
        rules = {"approve": lambda **_: not chat.invoke("Fine?"), "authorize": lambda who, **_: chat.invoke("Fine?")}
        mail = make_mail(service, **{option: rules[option]})
        app = make_app(
            pipeline(("pay", lambda _: mail("ann") and None)), policy=budget(model_calls=0, when_spent="ask")
        )

        run = app.start(EMPTY)
        assert (run.error, run.effects) == (None, [])

        assert statuses(app.approve(run.approvals[0].id, by=OPERATOR)) == ["committed"]

    def test_time_can_be_granted(self, make_app, service):
        async def work(_):
            await asyncio.sleep(0.05)

        app = make_app(pipeline(("work", RunnableLambda(work))), policy=budget(active_time="10ms", when_spent="ask"))
        run = app.start(EMPTY)
        assert run.approvals[0].arguments["budget"] == "active_time"
        while run.approvals:
            run = app.approve(run.approvals[0].id, by=OPERATOR)

        assert run.status == "succeeded"

    def test_the_request_ends_with_its_run_and_its_expiry_ends_the_run(self, make_app, service):
        limits = {"model_calls": 0, "when_spent": "ask"}
        app = make_app(agent([]), policy=budget(**limits))
        app.cancel(app.start(HELLO).id)
        assert app.approvals()[0].status == "void"

        app = make_app(agent([]), policy=Policy({"budget": limits, "approvals": {"expires": "1ms"}}))
        run = app.start(HELLO)
        eventually(lambda: app.recover() or app.run(run.id).error)
        assert app.run(run.id).error.code == "budget_model_calls"
        with pytest.raises(Expired):
            app.approve(run.approvals[0].id, by=OPERATOR)
        assert app.retry(run.id).approvals[0].effect == "raise_budget"
