"""Tokens, cost and prompts, with real clients and providers faked at HTTP."""

import asyncio
import hashlib
from contextlib import suppress
from decimal import Decimal

import anthropic
import instructor
import openai
import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.caches import InMemoryCache
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.fallback import FallbackModel

from counterfoil import App, InvalidInput, Policy, Principal, effect, metered
from counterfoil.policy.prices import Tokens, cost_of
from counterfoil.testing import Provider, Reply, ScriptedModel
from tests.support.agents import HELLO, pipeline, statuses
from tests.support.providers import anthropic_options, chat_anthropic, chat_openai, openai_options, pydantic_ai_model

EMPTY = {"log": []}
PRICES = {"*": {"input": 1000, "output": 2000}}
SYSTEM = "Be brief, Zoë."


class Triage(BaseModel):
    urgency: int = Field(le=3)


@pytest.fixture
def provider():
    with Provider(Reply(data={"urgency": 1}, input_tokens=100, output_tokens=50)) as provider:
        yield provider


@pytest.fixture
def run_under(sqlite_db):
    def run(graph, input=EMPTY, **limits):
        with App(graph, sqlite_db, policy=Policy({"budget": limits})) as app:
            return app.start(input)

    return run


def _langchain(make, how="ainvoke", **options):
    def asker(url, name):
        chat = make(url, name, **options)

        async def ask(text):
            messages = [("system", SYSTEM), ("user", text)]
            return await chat.ainvoke(messages) if how == "ainvoke" else [it async for it in chat.astream(messages)]

        return ask

    return asker


def _pydantic_ai(url, name):
    return Agent(pydantic_ai_model(url, name), instructions=SYSTEM, capabilities=[metered()]).run


def _pydantic_ai_stream(url, name):
    agent = Agent(pydantic_ai_model(url, name), system_prompt=SYSTEM, capabilities=[metered()])

    async def ask(text):
        async with agent.run_stream(text) as result:
            await result.get_output()

    return ask


def _instructor(make):
    def asker(url, name):
        client = metered(metered(make(url)))

        def ask(text):
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
            return client.create(model=name, response_model=Triage, messages=messages, max_tokens=99)

        return ask

    return asker


ASKERS = {
    "openai": _langchain(chat_openai),
    "openai stream": _langchain(chat_openai, "astream", stream_usage=True),
    "anthropic": _langchain(chat_anthropic),
    "anthropic stream": _langchain(chat_anthropic, "astream"),
    "pydantic ai": _pydantic_ai,
    "pydantic ai stream": _pydantic_ai_stream,
    "instructor": _instructor(lambda url: instructor.from_openai(openai.AsyncOpenAI(**openai_options(url)))),
    "instructor anthropic": _instructor(
        lambda url: instructor.from_anthropic(anthropic.AsyncAnthropic(**anthropic_options(url)))
    ),
}


@pytest.mark.parametrize("kind", ASKERS)
class TestEachClient:
    def graph(self, provider, kind, *, name=None, times=9, text="Hi"):
        async def ask_often(_):
            ask = ASKERS[kind](provider.url, name or self.name(kind))
            for _ in range(times):
                await ask(text)

        return pipeline(ask_often)

    def name(self, kind):
        return "claude-sonnet-4-5" if "anthropic" in kind else "gpt-4o-mini"

    def test_its_model_prompt_tokens_and_cost_are_recorded(self, provider, run_under, kind):
        provider.script(Reply(data={"urgency": 1}, input_tokens=1000, output_tokens=50, cached_tokens=800))

        run = run_under(self.graph(provider, kind, times=2))

        cached, full = (cost_of(self.name(kind), None, Tokens(1000, 50, read), {}) for read in (800, 0))
        assert (run.usage.model_calls, run.usage.input_tokens, run.usage.output_tokens) == (2, 2000, 100)
        assert 0 < run.usage.cost == 2 * cached < 2 * full
        assert run.models == {self.name(kind): [hashlib.sha256(SYSTEM.encode()).hexdigest()]}

    @pytest.mark.parametrize(
        ("limits", "calls"), [({"model_calls": 3}, 3), ({"tokens": 300}, 2), ({"cost": 0.41}, 3)], ids=str
    )
    def test_it_stops_at_the_limit_or_one_call_past_it(self, provider, run_under, kind, limits, calls):
        run = run_under(self.graph(provider, kind), prices=PRICES, **limits)

        assert (run.error.code, len(provider.requests)) == (f"budget_{next(iter(limits))}", calls)

    def test_under_a_cost_limit_a_model_with_no_price_is_not_called(self, provider, run_under, kind):
        run = run_under(self.graph(provider, kind, name="home-made"), cost=5)

        assert (run.error.code, provider.requests) == ("unpriced_model", [])
        assert "'home-made'" in run.error.message

    def test_an_oversized_prompt_is_not_sent(self, provider, run_under, kind):
        assert run_under(self.graph(provider, kind, times=1, text="word " * 200), context_tokens=500).error is None

        run = run_under(self.graph(provider, kind, text="word " * 500), context_tokens=500)

        assert (run.error.code, run.usage.model_calls, len(provider.requests)) == ("budget_context_tokens", 0, 1)

    async def test_outside_a_run_it_works_as_ever(self, provider, kind):
        await ASKERS[kind](provider.url, self.name(kind))("Hi")

        assert len(provider.requests) == 1


def test_prices_are_genai_prices_unless_the_policy_states_them():
    million, stated = (
        Tokens(1_000_000, 0),
        Policy({"budget": {"prices": {**PRICES, "my-*": {"input": 0, "output": 0}}}}),
    )

    assert cost_of("gpt-4o-2024-08-06", "openai", million, {}) == Decimal("2.5")
    assert cost_of("openai/gpt-4o", "openai", million, {}) == Decimal("2.5")
    assert cost_of("models/gemini-2.5-flash", "google_genai", million, {}) > 0
    assert cost_of("deepseek-chat", "openai", million, {}) > 0
    assert [cost_of(name, None, million, stated._ours.budget.prices) for name in ("gpt-4o", "my-own")] == [1000, 0]


def test_instructors_own_retries_count(provider, run_under):
    provider.script(Reply(data={"urgency": 8}))
    client = metered(instructor.from_openai(openai.OpenAI(**openai_options(provider.url))))

    def ask(_):
        with suppress(Exception):
            client.create(
                model="gpt-4o", response_model=Triage, messages=[{"role": "user", "content": "Hi"}], max_retries=9
            )

    assert (run_under(pipeline(ask), model_calls=3).error.code, len(provider.requests)) == ("budget_model_calls", 3)


def test_pydantic_ais_fallbacks_and_tools_count(provider, run_under):
    provider.script(lambda request: Reply(status=500) if request["model"] == "gpt-4o" else Reply(calls=[("look", {})]))
    looks = []

    async def ask(_):
        either = FallbackModel(pydantic_ai_model(provider.url, "gpt-4o"), pydantic_ai_model(provider.url))
        agent = Agent(either, capabilities=[metered()])
        agent.tool_plain(name="look")(lambda: looks.append(1))
        await agent.run("Hi")

    run = run_under(pipeline(ask), model_calls=5)
    assert (run.error.code, len(provider.requests), list(run.models)) == (
        "budget_model_calls",
        5,
        ["gpt-4o", "gpt-4o-mini"],
    )
    looks.clear()
    assert (run_under(pipeline(ask), tool_calls=3).error.code, len(looks)) == ("budget_tool_calls", 3)


def test_metered_says_what_it_takes(provider):
    with pytest.raises(InvalidInput, match=r"capabilities=\[metered\(\)\]"):
        metered(Agent(pydantic_ai_model(provider.url)))


def test_a_provider_that_reports_nothing_is_not_free(run_under):
    chat = ScriptedModel(script=lambda _: "word " * 40)

    def ask(_):
        while True:
            chat.invoke("word " * 40)

    run = run_under(pipeline(ask), cost=0.5, prices=PRICES)

    assert (run.error.code, run.usage.model_calls) == ("budget_cost", 4)


def test_a_reply_from_langchains_cache_is_free(provider, run_under):
    chat = chat_openai(provider.url, cache=InMemoryCache())

    run = run_under(pipeline(*((name, lambda _: chat.invoke("Hi") and None) for name in "ab")), tokens=999)

    assert (run.usage.input_tokens, len(provider.requests)) == (100, 1)


def test_a_tenants_cost_counts_all_of_its_runs_whatever_their_policy(make_app, provider):
    graph = create_agent(chat_openai(provider.url))
    make_app(graph, policy=Policy({"budget": {"prices": PRICES}})).start(HELLO)
    app = make_app(graph, policy=Policy({"budget": {"prices": PRICES, "tenant_per_day": {"cost": 0.4}}}))

    runs = [app.start(HELLO), app.start(HELLO), app.start(HELLO, by=Principal("ann", "other"))]

    assert ([run.error and run.error.code for run in runs], len(provider.requests)) == (
        [None, "budget_tenant_cost", None],
        3,
    )


def test_a_request_cannot_name_a_cheaper_model_in_its_metadata(sqlite_db):
    graph = create_agent(ScriptedModel(script=lambda _: "Hi"))

    with App(graph, sqlite_db, policy=Policy({"budget": {"cost": 5}})) as app:
        run = app.start(HELLO, config={"metadata": {"ls_model_name": "gpt-4o-mini"}})

    assert run.error.code == "unpriced_model"


def _history(turns):
    return {"messages": [(role, "word " * 160) for _ in range(turns) for role in ("assistant", "user")]}


def test_summarising_keeps_a_long_thread_under_context_tokens(provider, run_under):
    provider.script(Reply("In short."))
    chat = chat_openai(provider.url)
    summarising = SummarizationMiddleware(chat, trigger=("tokens", 1500), keep=("messages", 2))

    assert run_under(create_agent(chat), _history(6), context_tokens=2000).error.code == "budget_context_tokens"
    run = run_under(create_agent(chat, middleware=[summarising]), _history(6), context_tokens=2000)

    assert (run.status, run.usage.model_calls) == ("succeeded", 2)
    assert max(len(str(request["messages"])) for request in provider.requests) < 2000 * 4.2


def test_deep_agents_takes_the_refusal_as_its_cue_to_summarise(provider, run_under, caplog):
    provider.script(Reply("In short."))

    graph = create_deep_agent(chat_openai(provider.url))

    run = run_under(graph, _history(75), context_tokens=30_000)

    assert (run.status, run.usage.model_calls) == ("succeeded", 2)
    assert run_under(graph, _history(3), context_tokens=1000).error.code == "budget_context_tokens"
    assert not caplog.records


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "streamed"])
@pytest.mark.parametrize("ending", ["stop", "length"])
def test_a_reply_that_its_client_cannot_parse_has_been_paid_for(provider, run_under, how, ending):
    provider.script(Reply(data={"urgency": 8}, ending=ending, input_tokens=100, output_tokens=50))
    chat = chat_openai(provider.url, streaming=how == "streamed", stream_usage=True).with_structured_output(Triage)
    insisting = chat.with_retry(stop_after_attempt=5, wait_exponential_jitter=False)

    async def ask(_):
        await (
            insisting.ainvoke("word " * 80) if how == "ainvoke" else asyncio.to_thread(insisting.invoke, "word " * 80)
        )

    run = run_under(pipeline(ask), tokens=200)

    assert (run.error.code, len(provider.requests)) == ("budget_tokens", 2)
    assert how == "streamed" or (run.usage.input_tokens, run.usage.output_tokens) == (200, 100)


def test_a_request_that_the_provider_turns_down_costs_nothing(provider, run_under):
    provider.script(Reply(status=400))

    run = run_under(create_agent(chat_openai(provider.url)), HELLO, tokens=200)

    assert (run.error.code, run.usage.model_calls, run.usage.input_tokens) == ("graph_error", 1, 0)


@pytest.mark.parametrize("kind", ["openai", "pydantic ai", "instructor"])
def test_an_oversized_prompt_does_not_cut_an_effect_short(provider, run_under, kind):
    @effect(key=None)
    async def post() -> str:
        await ASKERS[kind](provider.url, "gpt-4o-mini")("word " * 500)
        return "Posted."

    async def node(_):
        await post()

    run = run_under(pipeline(node), context_tokens=500)

    assert (run.status, statuses(run)) == ("succeeded", ["committed"])
