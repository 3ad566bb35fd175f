"""A call costs what `genai-prices` gives for the provider's own reply, through each real client."""

import inspect
import itertools
from dataclasses import replace
from decimal import Decimal, localcontext
from functools import partial

import anthropic
import instructor
import openai
import pytest
from google import genai
from langchain_google_genai import ChatGoogleGenerativeAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from counterfoil import App, Policy, metered
from counterfoil.policy.prices import Tokens, cost_of
from counterfoil.testing import Provider, Reply
from tests.graph.metering.bills import BILLS, serving
from tests.keeping.whole import ONLY_IN_FULL
from tests.support.agents import pipeline
from tests.support.providers import anthropic_options, chat_anthropic, chat_openai, openai_options, pydantic_ai_model

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated", "ignore:Inheritance class Aiohttp")

HI = [{"role": "user", "content": "Hi"}]


class Triage(BaseModel):
    urgency: int


def _google(url):
    return genai.Client(api_key="test", vertexai=False, http_options={"base_url": url})


def _chat_model(bill, url, **options):
    if bill.api == "google":
        return ChatGoogleGenerativeAI(model=bill.model, base_url=url, api_key="test", vertexai=False, **options)
    if bill.api == "anthropic":
        return chat_anthropic(url, bill.model, **options)
    return chat_openai(url, bill.model, stream_usage=True, use_responses_api=bill.api == "responses", **options)


async def _langchain(bill, url, streamed, **options):
    chat = _chat_model(bill, url, **options)
    messages = [it async for it in chat.astream("Hi")] if streamed else [await chat.ainvoke("Hi")]
    assert "counterfoil" not in repr(messages)


def _langchain_sync(bill, url, streamed):
    assert "counterfoil" not in repr(_chat_model(bill, url, streaming=streamed).invoke("Hi"))


async def _pydantic_ai(bill, url, streamed):
    if bill.api == "google":
        model = GoogleModel(bill.model, provider=GoogleProvider(client=_google(url)))
    elif bill.api == "anthropic":
        client = anthropic.AsyncAnthropic(**anthropic_options(url))
        model = AnthropicModel(bill.model, provider=AnthropicProvider(anthropic_client=client))
    elif bill.api == "responses":
        client = openai.AsyncOpenAI(**openai_options(url))
        model = OpenAIResponsesModel(bill.model, provider=OpenAIProvider(openai_client=client))
    else:
        model = pydantic_ai_model(url, bill.model)
    agent = Agent(model, capabilities=[metered()], model_settings={"max_tokens": 99})
    if streamed:
        async with agent.run_stream("Hi") as result:
            await result.get_output()
    else:
        await agent.run("Hi")


async def _instructor(bill, url, streamed, *, is_async=True):
    options = {}
    if bill.api == "google":
        client = instructor.from_genai(_google(url), mode=instructor.Mode.JSON, use_async=is_async)
    elif bill.api == "anthropic":
        make = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        client, options = instructor.from_anthropic(make(**anthropic_options(url))), {"max_tokens": 99}
    else:
        mode = instructor.Mode.RESPONSES_TOOLS if bill.api == "responses" else instructor.Mode.TOOLS
        client = instructor.from_openai(
            (openai.AsyncOpenAI if is_async else openai.OpenAI)(**openai_options(url)), mode
        )
    create = metered(client).create_partial if streamed else metered(client).create
    made = create(model=bill.model, response_model=Triage, messages=HI, **options)
    if streamed:
        made = ([it async for it in made] if is_async else list(made))[-1]
    assert (await made if inspect.isawaitable(made) else made).urgency == 1


CLIENTS = {
    "langchain": _langchain,
    "langchain sync": _langchain_sync,
    "langchain v1": partial(_langchain, output_version="v1"),
    "pydantic ai": _pydantic_ai,
    "instructor": _instructor,
    "instructor sync": partial(_instructor, is_async=False),
}


@pytest.fixture
def usage_of(sqlite_db):
    def usage_of(ask, *given, **budget):
        async def awaiting(_):
            await ask(*given)

        node = awaiting if inspect.iscoroutinefunction(ask) else lambda _: ask(*given)
        with App(pipeline(("ask", node)), sqlite_db, policy=Policy({"budget": budget})) as app:
            run = app.start({"log": []})
        assert run.error is None, run.error.traceback
        return run.usage

    return usage_of


def _cases():
    """The short form has every fifth case, and two streams that need a tap through every client."""
    cases = itertools.product(BILLS, CLIENTS, ("whole", "streamed"))
    for number, (kind, client, how) in enumerate(cases):
        is_kept = number % 5 == 0 or (kind in ("mixed writes", "gemini image") and how == "streamed")
        yield pytest.param(kind, client, how, marks=() if is_kept else ONLY_IN_FULL)


@pytest.mark.parametrize(("kind", "client", "how"), list(_cases()))
def test_a_call_costs_what_its_reply_does(usage_of, kind, client, how):
    with serving(bill := BILLS[kind]) as url:
        usage = usage_of(CLIENTS[client], bill, url, how == "streamed")

    assert (usage.model_calls, usage.cost) == (1, bill.price())
    assert usage.cost != cost_of(bill.model, None, Tokens(usage.input_tokens, usage.output_tokens), {})


def test_a_cache_write_costs_more_the_longer_it_lasts():
    assert [BILLS[f"{time} writes"].price() for time in ("5-minute", "1-hour")] == [Decimal("0.375"), Decimal("0.6")]


@pytest.mark.parametrize("kind", ["chat priority", "responses priority"])
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_structured_output_keeps_its_tier(usage_of, kind, streamed):
    with serving(bill := BILLS[kind]) as url:
        chat = _chat_model(bill, url, streaming=streamed).with_structured_output(Triage)

        assert usage_of(lambda: chat.invoke("Hi") and None).cost == bill.price()


@pytest.mark.parametrize("client", ["langchain", "pydantic ai", "instructor"])
def test_the_model_that_answered_is_the_one_that_is_priced(usage_of, client):
    bill = BILLS["chat flex"]

    with serving(replace(bill, fields={**bill.fields, "model": "gpt-5"})) as url:
        assert usage_of(CLIENTS[client], replace(bill, model="my-deployment"), url, False).cost == bill.price()


def test_an_instructor_stream_that_reports_nothing_is_estimated_with_its_reply(usage_of):
    bill = replace(BILLS["chat flex"], usage=None)

    with serving(bill) as url:
        usage = usage_of(_instructor, bill, url, True, tokens=999)

    assert min(usage.input_tokens, usage.output_tokens) > 0


def test_a_stream_that_is_left_early_is_charged_for_its_prompt(usage_of):
    with serving(bill := BILLS["1-hour writes"]) as url:
        usage = usage_of(lambda: next(_chat_model(bill, url).stream("Hi")) and None)

    assert usage.cost == bill.price()


def test_a_stated_price_holds_whatever_model_answers(usage_of):
    with Provider(Reply("Hi", input_tokens=1000, output_tokens=0, model="gpt-5")) as provider:
        chat = chat_openai(provider.url, "house")
        usage = usage_of(lambda: chat.invoke("Hi") and None, prices={"house": {"input": 1000, "output": 0}})

    assert usage.cost == 1


def test_cost_is_exact_whatever_precision_the_program_has_set(usage_of):
    def ask():
        with localcontext(prec=2):
            for model in ("house", "claude-sonnet-4-5", "house"):
                chat_openai(provider.url, model).invoke("Hi")

    with Provider(*[Reply("Hi", input_tokens=1111, output_tokens=0)] * 3) as provider:
        usage = usage_of(ask, cost=100, prices={"house": {"input": 1000, "output": 0}})

    assert usage.cost == Decimal("2.225333")


def test_the_address_says_whose_prices_hold():
    tokens, url = Tokens(1_000_000), "https://api.groq.com/openai/v1"

    assert cost_of("openai/gpt-oss-120b", "openai", tokens, {}, url) == cost_of(
        "openai/gpt-oss-120b", "groq", tokens, {}
    )
    assert cost_of("openai/gpt-oss-120b", "openai", tokens, {}, url) != cost_of(
        "openai/gpt-oss-120b", "openai", tokens, {}
    )


@pytest.mark.parametrize(
    "tokens",
    [Tokens(1000, 0, 900, details={"input_audio_tokens": 900}), Tokens(1000, details={"input_audio_tokens": 5000})],
    ids=["cached audio", "more audio than input"],
)
def test_counts_that_do_not_add_up_still_have_a_price(tokens):
    assert cost_of("gpt-realtime", "openai", tokens, {}) >= cost_of("gpt-realtime", "openai", Tokens(1000), {}) > 0
