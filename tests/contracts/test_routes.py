"""What holds for every route of repair, with the providers' real clients."""

import json
import sys
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain.tools import ToolRuntime
from langgraph.errors import GraphBubbleUp
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt

from counterfoil import App, ContractError, ContractMiddleware, InvalidInput, contract, metered
from counterfoil.testing import Reply, ungated
from tests.contracts import tickets
from tests.contracts.tickets import ASK, FORGED, GOOD, ROUTES, TEXT, TOO_URGENT, attempts, graph_for, policy, ticket
from tests.support.agents import OPERATOR, recovered
from tests.support.processes import Process
from tests.support.providers import chat_openai

every_route = pytest.mark.parametrize("route", ROUTES)
FOUR_FAILURES = [("invalid", number) for number in (1, 2, 3, 4)]


@every_route
def test_an_urgency_of_8_is_repaired_on_the_second_attempt(route, provider, app_of):
    provider.script(Reply(data=TOO_URGENT), Reply(data=GOOD))
    app = app_of(graph_for(route, provider.url))

    run = app.start(ASK)

    assert run.error is None
    assert run.output["structured_response"] == app.run(run.id).output["structured_response"] == GOOD
    assert attempts(app, run) == [("invalid", 1), ("passed", 2)]
    first, second = provider.requests
    assert "urgency: Input should be less than or equal to 3" in json.dumps(second["messages"])
    assert route.startswith("nodes") or "A customer's problem." in json.dumps(first)
    for event in tickets.gate_events(app, run):
        assert event.data["route"] == route.partition("-")[0]
        assert (event.data["policy_hash"], event.data["schema_hash"]) == (policy().hash, ticket.schema_hash(policy()))


@every_route
def test_forged_evidence_passes_the_schema_and_fails_the_gate_four_times(route, provider, app_of):
    assert ticket.model(policy()).model_validate(FORGED)
    provider.script(Reply(data=FORGED))
    app = app_of(graph_for(route, provider.url))

    run = app.start(ASK)

    assert (run.status, run.error.code) == ("failed", "contract_invalid")
    assert "evidence: Must be a quotation" in run.error.message
    assert attempts(app, run) == FOUR_FAILURES
    assert len(provider.requests) == 4


@every_route
def test_spellings_and_replies_that_are_no_answer(route, provider, app_of):
    spelled = {"priority": "3", "tags": "fire", "evidence": GOOD["evidence"]}
    wrong = Reply("Let me think."), Reply(data='{"urgency": '), Reply(data={**GOOD, "urgency": "abc"})
    provider.script(*wrong, Reply(data=spelled))
    app = app_of(graph_for(route, provider.url))

    run = app.start(ASK)

    assert run.error is None
    assert run.output["structured_response"] == GOOD
    assert attempts(app, run) == [*FOUR_FAILURES[:3], ("passed", 4)]


@every_route
def test_a_refusal_or_a_cut_off_reply_is_not_retried(route, provider, app_of):
    app = app_of(graph_for(route, provider.url))
    for reply, outcome in (
        (Reply(ending="refusal"), "refused"),
        (Reply(data=GOOD, ending="content_filter"), "refused"),
        (Reply(data='{"urgency": 3, "ta', ending="length"), "cut_off"),
        (Reply(data=GOOD, ending="length"), "cut_off"),
    ):
        provider.script(reply, Reply(data=GOOD))

        run = app.start(ASK)

        assert run.error.code == f"contract_{outcome}"
        assert attempts(app, run) == [(outcome, 1)]
        assert len(provider.requests) == 1


@every_route
def test_a_providers_error_is_no_attempt(route, provider, app_of):
    provider.script(Reply(data=TOO_URGENT), Reply("Out to lunch", status=500))
    app = app_of(graph_for(route, provider.url))

    run = app.start(ASK)

    assert (run.error.code, attempts(app, run)) == ("graph_error", [("invalid", 1)])
    assert "Out to lunch" in run.error.message
    assert "InstructorRetryException" not in run.error.message


@every_route
def test_a_bug_in_a_check_is_not_blamed_on_the_model(route, provider, app_of):
    buggy = contract(name="buggy", checks=[lambda value: 1 / 0])(ticket.model)
    provider.script(Reply(data=GOOD))

    run = app_of(graph_for(route, provider.url, buggy)).start(ASK)

    assert run.error.message.startswith("ZeroDivisionError")
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("route", "database"),
    [
        *((route, "sqlite") for route in ("nodes-openai-sync", "instructor-openai-sync", "pydantic_ai-openai-async")),
        ("tool_strategy-openai-async", "postgres"),
    ],
)
def test_a_crash_does_not_reset_the_count(route, database, provider, request):
    db, url, asked = request.getfixturevalue(f"{database}_db"), provider.url, threading.Event()

    def kill(_):
        process.kill()
        asked.set()
        return Reply(data=TOO_URGENT)

    provider.script(Reply(data=TOO_URGENT), Reply(data=TOO_URGENT), kill, Reply(data=TOO_URGENT))
    with Process(lambda: App(graph_for(route, url), db, policy=policy(), lease=1).start(ASK)) as process:
        assert asked.wait(80)

    with App(graph_for(route, url), db, policy=policy(max_retries=20)) as app:
        run = recovered(app)

        assert run.error.code == "contract_invalid"
        assert attempts(app, run) == FOUR_FAILURES
    assert len(provider.requests) == 5  # One of them was never answered.


@every_route
def test_waiting_for_a_budget_does_not_reset_the_count(route, provider, app_of):
    provider.script(Reply(data=TOO_URGENT))
    app = app_of(graph_for(route, provider.url), policy(budget={"model_calls": 3, "when_spent": "ask"}))
    [grant] = app.start(ASK).approvals
    assert len(provider.requests) == 3

    run = app.approve(grant.id, by=OPERATOR)

    assert (run.error.code, attempts(app, run), len(provider.requests)) == ("contract_invalid", FOUR_FAILURES, 4)


def test_a_pause_does_not_reset_the_count_but_a_retry_does(provider, make_app):
    class AskingFirst(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            if sum(message.type == "ai" for message in request.messages) == 2:
                interrupt("Go on?")
            return handler(request)

    provider.script(Reply(data=TOO_URGENT))
    agent = create_agent(chat_openai(provider.url), middleware=[ContractMiddleware(ticket), AskingFirst()])
    app = make_app(agent, policy=policy())

    run = app.answer(app.start(ASK).questions[0].id, "yes")

    assert (run.error.code, attempts(app, run), len(provider.requests)) == ("contract_invalid", FOUR_FAILURES, 4)
    provider.script(Reply(data=TOO_URGENT), Reply(data=GOOD))
    run = app.retry(run.id)
    assert (run.status, attempts(app, run)[4:]) == ("succeeded", [("invalid", 1), ("passed", 2)])


@pytest.mark.parametrize("route", ["pydantic_ai", "tool_strategy"])
def test_a_repair_that_is_replayed_gives_its_value_and_records_no_more_attempts(route, provider, app_of):
    agent = create_agent(chat_openai(provider.url), middleware=[ContractMiddleware(ticket)], checkpointer=False)
    guest, values = tickets.pydantic_agent(provider.url, capabilities=[metered()]), []

    def node(_):
        is_guest = route == "pydantic_ai"
        values.append(
            ticket.extract(guest, TEXT).model_dump() if is_guest else agent.invoke(ASK)["structured_response"]
        )
        interrupt("Good?")

    provider.script(Reply(data=TOO_URGENT), Reply(data=GOOD))
    app = app_of(tickets.one_node(node), policy(max_retries=1))

    run = app.answer(app.start(ASK).questions[0].id, "yes")

    assert (run.status, values, len(provider.requests)) == ("succeeded", [GOOD] * 2, 2)
    assert attempts(app, run) == [("invalid", 1), ("passed", 2)]


def test_a_node_that_is_replayed_gets_the_same_failure_and_each_of_its_repairs_has_its_own_count(provider, app_of):
    client = tickets.instructor_client(provider.url)

    def node(state):
        with pytest.raises(ContractError, match="urgency") as caught:
            ticket.extract(client, TEXT, model="gpt-4o-mini")
        assert caught.value.verdict.errors[0].path == "urgency"
        interrupt("The first could not be read. Go on?")
        return {"structured_response": ticket.extract(client, TEXT, model="gpt-4o-mini").model_dump()}

    provider.script(*[Reply(data=TOO_URGENT)] * 3, Reply(data=GOOD))
    app = app_of(tickets.one_node(node), policy(max_retries=1))

    run = app.answer(app.start(ASK).questions[0].id, "yes")

    assert run.output["structured_response"] == GOOD
    assert attempts(app, run) == [("invalid", 1), ("invalid", 2), ("invalid", 1), ("passed", 2)]


def test_a_retry_policy_does_not_multiply_the_attempts(provider, app_of):
    provider.script(Reply(data=TOO_URGENT))
    client, graph = tickets.instructor_client(provider.url), StateGraph(tickets.State)
    graph.add_node("work", lambda _: ticket.extract(client, TEXT, model="m"), retry_policy=RetryPolicy(0.001))

    run = app_of(graph.add_edge(START, "work"), policy(max_retries=0)).start(ASK)

    assert (run.error.code, len(provider.requests)) == ("contract_invalid", 1)


class Stop(BaseException):
    pass


@pytest.mark.parametrize("signal", [GraphBubbleUp(), Stop()], ids=["bubble", "base"])
def test_a_stop_inside_a_model_call_leaves_every_route_as_itself(signal, provider):
    from instructor import Instructor, Mode, patch
    from pydantic_ai.capabilities import AbstractCapability

    def stop(*_, **__):
        raise signal

    class Stopping(AgentMiddleware):
        wrap_model_call = stop

    class Capability(AbstractCapability):
        async def before_model_request(self, *_):
            stop()

    client = Instructor(None, patch(create=stop), Mode.TOOLS)
    agent = create_agent(chat_openai(provider.url), middleware=[ContractMiddleware(ticket), Stopping()])
    for work in (
        lambda: agent.invoke(ASK),
        lambda: ticket.extract(client, TEXT, model="m"),
        lambda: ticket.extract(tickets.pydantic_agent(provider.url), TEXT, capabilities=[Capability()]),
    ):
        with ungated(policy=policy()), pytest.raises(type(signal)) as caught:
            work()
        assert caught.value is signal


def look_up(order: str) -> str:
    """Find an order."""
    return FORGED["evidence"]


LOOK_UP = ("look_up", {"order": "A1"})


def test_an_agent_uses_its_tools_between_attempts_and_keeps_the_count(provider, app_of):
    provider.script(*[Reply(data=FORGED), Reply(calls=[LOOK_UP])] * 5)
    app = app_of(create_agent(chat_openai(provider.url), [look_up], middleware=[ContractMiddleware(ticket)]))

    run = app.start(ASK)

    assert (run.error.code, attempts(app, run), len(provider.requests)) == ("contract_invalid", FOUR_FAILURES, 7)
    provider.script(Reply(data=FORGED), Reply(data=GOOD))
    later = app.start(ASK, thread=run.thread)
    assert attempts(app, later) == [("invalid", 1), ("passed", 2)]
    assert set(later.output) == {"messages", "structured_response"}


def test_an_answer_beside_other_calls_waits_and_an_earlier_answer_is_cleared(provider, app_of):
    seen = []

    def peek(order: str, runtime: ToolRuntime) -> str:
        """Find an order."""
        seen.append(runtime.state.get("structured_response"))
        return "Found"

    app = app_of(create_agent(chat_openai(provider.url), [peek], middleware=[ContractMiddleware(ticket)]))
    provider.script(Reply(data=GOOD))
    first = app.start(ASK)
    provider.script(Reply(calls=[("peek", {"order": "A1"})], data=GOOD), Reply(data={**GOOD, "urgency": 1}))

    run = app.start(ASK, thread=first.thread)

    assert (run.output["structured_response"]["urgency"], seen, attempts(app, run)) == (1, [None], [("passed", 1)])


def test_a_cut_off_call_of_a_real_tool_is_not_run(provider, app_of):
    provider.script(Reply(calls=[LOOK_UP], ending="length"), Reply(data=GOOD))
    agent = create_agent(chat_openai(provider.url), [look_up], middleware=[ContractMiddleware(ticket)])

    run = app_of(agent).start(ASK)

    assert (run.error.code, run.usage.tool_calls) == ("contract_cut_off", 0)


def test_two_answers_at_once_and_a_call_of_no_tool_are_invalid(provider, app_of):
    provider.script(Reply(calls=[("Ticket", GOOD)], data=GOOD), Reply(calls=[("other", GOOD)]), Reply(data=GOOD))
    app = app_of(create_agent(chat_openai(provider.url), middleware=[ContractMiddleware(ticket)]))

    events = tickets.gate_events(app, app.start(ASK))

    assert [[e["code"] for e in event.data.get("errors", ())] for event in events] == [
        ["many_answers"],
        ["no_answer"],
        [],
    ]


def test_feedback_is_not_part_of_the_input(provider, app_of):
    quoting_us = {**GOOD, "evidence": "That answer was not accepted."}
    provider.script(Reply(data=FORGED), Reply(calls=[LOOK_UP]), Reply(data=quoting_us), Reply(data=GOOD))
    middleware = [ContractMiddleware(ticket, ProviderStrategy), ModelRetryMiddleware()]
    app = app_of(create_agent(chat_openai(provider.url), [look_up], middleware=middleware))

    assert attempts(app, app.start(ASK)) == [("invalid", 1), ("invalid", 2), ("passed", 3)]


def test_one_agent_offers_each_run_the_schema_of_its_policy(provider, app_of):
    provider.script(Reply(data=GOOD))
    agent = create_agent(chat_openai(provider.url), middleware=[ContractMiddleware(ticket)])

    for most in 3, 9:
        assert app_of(agent, policy(most=most)).start(ASK).status == "succeeded"

    offered = [request["tools"][0]["function"] for request in provider.requests]
    assert [(tool["name"], tool["parameters"]["properties"]["urgency"]["maximum"]) for tool in offered] == [
        ("Ticket", 3),
        ("Ticket", 9),
    ]


@pytest.mark.parametrize("route", ["tool_strategy-anthropic-async", "provider_strategy-openai-async"])
def test_streamed_replies(route, provider, app_of):
    app = app_of(graph_for(route, provider.url))
    provider.script(Reply(data=TOO_URGENT), Reply(ending="refusal"))

    *_, run = app.stream(ASK, stream_mode="messages")

    assert attempts(app, run) == [("invalid", 1), ("refused", 2)]
    assert all(request["stream"] for request in provider.requests)


def test_extract_works_outside_a_run_and_gives_the_contracts_own_model(provider):
    for source, options in (
        (tickets.instructor_client(provider.url), {"model": "m"}),
        (tickets.pydantic_agent(provider.url), {}),
    ):
        provider.script(Reply(data=FORGED), Reply(data=GOOD))

        value = ticket.extract(source, "File the ticket.", input=TEXT, policy=policy(), **options)

        assert value == ticket.model(policy())(**GOOD)


def test_extract_says_what_it_cannot_take(provider, monkeypatch):
    client, agent = tickets.instructor_client(provider.url), tickets.pydantic_agent(provider.url)
    for source, options, words in (
        (client, {"max_retries": 9}, "Leave out `max_retries`"),
        (agent, {"retries": 9}, "Leave out"),
        (tickets.instructor_client(provider.url, is_async=True), {}, "aextract"),
        ("gpt", {}, "an Instructor client or a Pydantic AI agent, not a str.$"),
    ):
        with pytest.raises(InvalidInput, match=words):
            ticket.extract(source, TEXT, policy=policy(), **options)

    monkeypatch.setitem(sys.modules, "instructor", None)
    with pytest.raises(InvalidInput, match=r"pip install 'instructor'$") as caught:
        ticket.extract("gpt", TEXT, policy=policy())
    assert caught.value.code == "missing_extra"
