"""What a trace holds."""

import asyncio
import json
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ChatMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from counterfoil import App, NeverApplied, Policy, contract, metered
from counterfoil.runtime.telemetry import traces
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.testing import Provider, Reply
from tests.cli.command import Project
from tests.support.agents import HELLO, OPERATOR, agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.processes import Process
from tests.support.providers import chat_openai, openai_options, pydantic_ai_model
from tests.support.shops import Shop

EMPTY = {"log": []}
PRICED = Policy({"budget": {"prices": {"*": {"input": 1000, "output": 2000}}}})


def spans_of(db, run):
    with closing(Database(engines.parse(db), 10)) as database:
        return database.read(lambda tx: traces.read(tx, [run.id])).spans


def outline(spans):
    depths = {}
    for span in spans:
        depths[span.span_id] = depths.get(span.parent_id, -1) + 1
    return ["." * depths[it.span_id] + it.name + (f" !{it.error}" if it.error else "") for it in spans]


@pytest.mark.parametrize("has_content", [False, True])
def test_an_agents_trace_has_its_model_calls_tools_effects_and_approval(db, service, setenv, has_content):
    setenv(COUNTERFOIL_TRACE_CONTENT=has_content)
    replies = Reply(calls=[("refund", {"order": "s3cret-order", "cents": 5})], input_tokens=100), Reply("s3cret-reply")
    with Provider(*replies) as provider:
        graph = create_agent(chat_openai(provider.url), [make_refund(service, approve=True)])
        with App(graph, db, policy=PRICED) as app:
            run = app.start({"messages": ["s3cret-prompt"]})
            waiting = [it.name for it in spans_of(db, run) if it.end is None]
            app.approve(run.approvals[0].id, by=OPERATOR)

    spans = spans_of(db, run)
    turn, use = ["..model", "...chat gpt-4o-mini"], ["..tools", "...execute_tool refund", "....effect refund"]
    assert outline(spans) == [f"invoke_agent {run.graph}", ".leg", *turn, *use, ".approval refund", ".leg", *use, *turn]
    assert waiting == [f"invoke_agent {run.graph}", "approval refund"]
    assert all(spans[0].start <= it.start <= it.end <= spans[0].end for it in spans)
    wanted = {"gen_ai.provider.name": "openai", "gen_ai.usage.input_tokens": 100, "counterfoil.cost": 0.11}
    assert wanted.items() <= spans[3].attributes.items()
    assert spans[7].attributes["user.id"] == "olga"
    assert [it.attributes["counterfoil.effect.status"] for it in spans if it.kind == "effect"] == [
        "proposed",
        "committed",
    ]
    text = json.dumps([it.attributes for it in spans])
    assert [f"s3cret-{it}" in text for it in ("prompt", "order", "reply")] == [has_content] * 3


def test_subgraphs_gates_questions_doubt_and_errors(sqlite_db, service):
    @contract
    def ticket(policy):
        class Ticket(BaseModel):
            urgency: int

        return Ticket

    def lose():
        if service.first_time("send"):
            raise TimeoutError

    def fail(_):
        raise ValueError("s3cret")

    refund = make_refund(service, then=lose)
    inner = pipeline(("check", lambda _: {"log": [ticket.gate({"urgency": "high"}).outcome.value]}))
    nodes = ("inner", inner), ("ask", lambda _: interrupt("Sure?")), ("pay", lambda _: refund("A1", 5) and None), fail
    with App({"desk": pipeline(*nodes)}, sqlite_db) as app:
        run = app.answer(app.start(EMPTY).questions[0].id)
        app.resolve(run.effects[0].id, NeverApplied(), by=OPERATOR)

    spans = spans_of(sqlite_db, run)
    assert outline(spans) == [
        *("invoke_agent desk !graph_error", ".leg", "..inner", "...check", "....gate ticket !invalid", "..ask"),
        *(".question ask", ".leg", "..ask", "..pay", "...effect refund", ".unknown refund"),
        *(".leg !graph_error", "..pay", "...effect refund", "..fail !ValueError"),
    ]
    assert "s3cret" not in repr(spans)


def test_parallel_calls_each_have_their_own_parent(sqlite_db):
    async def look(name: str) -> str:
        """Look."""
        await asyncio.sleep(0.01)
        return name

    with App(agent([look], [call("look", name=str(it)) for it in range(3)]), sqlite_db) as app:
        assert outline(spans_of(sqlite_db, app.start(HELLO)))[4:10] == ["..tools", "...execute_tool look"] * 3


def test_an_mcp_call_is_inside_its_effect(sqlite_db, tmp_path, service):
    with closing(Shop(tmp_path, service)) as shop:
        tools = shop.tools(refund={"approve": False})
        with App(agent(tools, call("refund", order="A1", cents=5)), sqlite_db) as app:
            found = outline(spans_of(sqlite_db, app.start(HELLO)))

    assert found[5:8] == ["...execute_tool refund", "....effect shop/refund", ".....tools/call refund"]


@pytest.mark.parametrize("has_provider", [False, True])
def test_pydantic_ais_spans_nest_inside_and_a_hosts_provider_stays(sqlite_db, collector, setenv, has_provider):
    def host(url, env):
        import os

        from pydantic_ai import Agent
        from pydantic_ai.capabilities import Instrumentation

        os.environ.update(env)

        class Unhashable(TracerProvider):  # As Logfire's is.
            __hash__ = None

        provider, kept = Unhashable(shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(kept))
        if has_provider:
            trace.set_tracer_provider(provider)
        helper = Agent(pydantic_ai_model(url), name="helper", capabilities=[Instrumentation(), metered()])

        async def think(_):
            await helper.run("s3cret")

        with provider.get_tracer("host").start_as_current_span("request") as request:  # noqa: SIM117
            with App({"desk": pipeline(think)}, sqlite_db, policy=PRICED) as app:
                run = app.start(EMPTY)
        theirs = {it.name: f"{it.context.trace_id:032x}" for it in kept.get_finished_spans()}
        return run, f"{request.context.span_id:016x}", theirs, trace.get_tracer_provider() is provider

    with Provider(Reply("Fine")) as provider:
        url, env = provider.url, collector.env
        with Process(lambda: host(url, env)) as process:
            run, request, theirs, is_in_place = process.result()

    spans, guests = spans_of(sqlite_db, run), {"invoke_agent helper", "chat gpt-4o-mini"}
    assert outline(spans) == ["invoke_agent desk", ".leg", "..think", "...invoke_agent helper", "....chat gpt-4o-mini"]
    assert (spans[0].parent_id, spans[-1].attributes["counterfoil.cost"], is_in_place) == (request, 0.02, has_provider)
    assert "s3cret" not in repr(spans)
    assert theirs == dict.fromkeys({"request", *(guests if has_provider else ())}, run.trace_id)
    assert {it.name for it in collector.spans} & guests == (set() if has_provider else guests)


def test_a_guests_failed_call_has_its_error(sqlite_db):
    import instructor
    import openai
    from pydantic_ai import Agent

    def extract(_):
        client = metered(instructor.from_openai(openai.OpenAI(**openai_options(provider.url))))
        client.create(model="gpt-4o-mini", response_model=int, messages=[{"role": "user", "content": "Hi"}])

    async def think(_):
        await Agent(pydantic_ai_model(provider.url), capabilities=[metered()]).run("Hi")

    graphs = {"extract": pipeline(extract), "think": pipeline(think)}
    with Provider(Reply(status=400), Reply(status=400)) as provider, App(graphs, sqlite_db) as app:
        spans = [span for name in graphs for span in spans_of(sqlite_db, app.start(EMPTY, graph=name))]

    assert [it.error for it in spans if it.kind == "model"] == ["BadRequestError", "ModelRequestRejectedError"]


def test_keeping_content_uses_up_no_iterator(sqlite_db, setenv):
    @tool
    def rows() -> object:
        """Read them."""
        return {"rows": iter("ab")}

    setenv(COUNTERFOIL_TRACE_CONTENT=True)
    with App(pipeline(("read", lambda _: {"log": list(rows.invoke({})["rows"])})), sqlite_db) as app:
        assert app.start(EMPTY).output["log"] == ["a", "b"]


def test_only_an_operator_is_served_content_and_hosts(serve_on, sqlite_db, service):
    def build():
        def look() -> str:
            """Look."""
            return "Half an emoji: \ud83d"

        def brief(_):
            tool(look).invoke({})
            return {"messages": [ChatMessage("s3cret-rules", role="system")]}

        desk = agent([make_refund(service, approve=True, role="finance")], call("refund", order="A1", cents=5))
        return StateGraph(MessagesState).add_sequence([brief, ("desk", desk)]).add_edge(START, "brief").compile()

    server = serve_on(sqlite_db, build, env={"COUNTERFOIL_TRACE_CONTENT": "true"})
    alice, bob, olga = (server.http(server.key(*it)) for it in (["alice"], ["bob", "finance"], ["olga", "operator"]))
    run = alice.post("/v1/runs", json={"input": {"messages": ["Hi"]}, "wait": True}).json()

    hers, his, whole = (it.get(f"/v1/traces/{run['id']}") for it in (alice, bob, olga))

    assert (his.status_code, len(hers.json()["spans"])) == (403, len(whole.json()["spans"]))
    for private in ("s3cret-rules", "host.name", "Half an emoji: ?"):
        assert (private in hers.text, private in whole.text) == (False, True)
    background = bob.get(f"/v1/approvals/{run['approvals'][0]['id']}/background").json()
    assert [it["text"] for it in background["messages"]] == ["Hi"]


def test_spans_are_kept_for_the_stated_time(make_app, db, setenv):
    run = make_app(agent([])).start(HELLO)
    make_app(agent([])).recover()
    assert len(spans_of(db, run)) == 4

    setenv(COUNTERFOIL_TRACE_KEEP="0.001")
    make_app(agent([])).recover()

    assert [it.kind for it in spans_of(db, run)] == ["run"]


def test_the_command_shows_a_trace(sqlite_db, tmp_path):
    with App(pipeline(("odd\x1b[2J", lambda _: None)), sqlite_db) as app:
        run = app.start(EMPTY)
    command = Project(tmp_path)

    shown = command("trace", run.id[:8], "--db", sqlite_db).exits(0).out

    assert (run.trace_id in shown, "    odd" in shown, "\x1b" in shown) == (True, True, False)
    assert len(command("trace", run.id, "--db", sqlite_db, "--json").json()["spans"]) == 3
    command("trace", run.id, "--db", sqlite_db, "--tenant", "other").refuses(4, "There is no run")
