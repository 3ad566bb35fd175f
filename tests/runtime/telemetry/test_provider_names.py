"""A model's span names its provider as the GenAI conventions do, through each real client, and has its cost."""

from contextlib import closing

import instructor
import openai
import pytest
from google import genai
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import AzureChatOpenAI
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GenAiProviderNameValues
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.azure import AzureProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.google_cloud import GoogleCloudProvider

from counterfoil import App, metered
from counterfoil.gate.usage import provider_names
from counterfoil.runtime.telemetry import traces
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.graph.metering.bills import BILLS, serving
from tests.support.agents import pipeline
from tests.support.providers import chat_anthropic, chat_openai

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated", "ignore:Inheritance class Aiohttp")

GPT, CLAUDE, GEMINI = "chat flex", "searches", "gemini audio"


class Triage(BaseModel):
    urgency: int


def azure(url):
    return {"azure_endpoint": url, "api_key": "test", "api_version": "2024-10-21", "max_retries": 0}


def google(url, vertexai=False):
    return genai.Client(api_key="test", vertexai=vertexai, http_options={"base_url": url})


def pydantic_ai(model):
    return Agent(model, capabilities=[metered()]).run("Hi")


def instructed(client, model):
    return metered(client).create(model=model, response_model=Triage, messages=[{"role": "user", "content": "Hi"}])


CALLS = {
    "langchain openai": (GPT, "openai", lambda url, model: chat_openai(url, model).ainvoke("Hi")),
    "langchain anthropic": (CLAUDE, "anthropic", lambda url, model: chat_anthropic(url, model).ainvoke("Hi")),
    "langchain azure": (
        GPT,
        "azure.ai.openai",
        lambda url, model: AzureChatOpenAI(model=model, **azure(url)).ainvoke("Hi"),
    ),
    "langchain google": (
        GEMINI,
        "gcp.gen_ai",
        lambda url, model: ChatGoogleGenerativeAI(model=model, base_url=url, api_key="k", vertexai=False).ainvoke("Hi"),
    ),
    "pydantic ai azure": (
        GPT,
        "azure.ai.openai",
        lambda url, model: pydantic_ai(
            OpenAIChatModel(model, provider=AzureProvider(openai_client=openai.AsyncAzureOpenAI(**azure(url))))
        ),
    ),
    "pydantic ai gemini": (
        GEMINI,
        "gcp.gemini",
        lambda url, model: pydantic_ai(GoogleModel(model, provider=GoogleProvider(client=google(url)))),
    ),
    "pydantic ai vertex": (
        GEMINI,
        "gcp.vertex_ai",
        lambda url, model: pydantic_ai(GoogleModel(model, provider=GoogleCloudProvider(client=google(url, True)))),
    ),
    "instructor google": (
        GEMINI,
        "gcp.gen_ai",
        lambda url, model: instructed(instructor.from_genai(google(url), instructor.Mode.JSON, use_async=True), model),
    ),
}


@pytest.mark.parametrize("client", CALLS)
def test_a_span_has_the_conventions_name_and_a_cost(db, client):
    kind, name, call = CALLS[client]

    async def ask(_):
        await call(url, BILLS[kind].model)

    with serving(BILLS[kind]) as url, App(pipeline(ask), db) as app:
        run = app.start({"log": []})
    with closing(Database(engines.parse(db), 10)) as database:
        spans = database.read(lambda tx: traces.read(tx, [run.id])).spans

    assert run.error is None, run.error.traceback
    [said] = [it.attributes for it in spans if it.kind == "model"]
    assert (said["gen_ai.provider.name"], said["counterfoil.cost"] > 0) == (name, True)


def test_other_clients_names_become_the_conventions_or_stay():
    theirs = ["amazon_bedrock", "bedrock-mantle", "google_vertexai", "azure_ai", "ibm", "mistral", "xai", "groq"]

    assert {provider_names.conventional(it) for it in theirs} < {it.value for it in GenAiProviderNameValues}
    assert provider_names.conventional("github-copilot") == "github-copilot"
