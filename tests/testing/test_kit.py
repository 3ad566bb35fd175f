"""The kit's own checks, which have to be able to fail. The manual's examples show them passing."""

import asyncio
import json
import os
import re

import pytest
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from counterfoil import InvalidInput, current
from counterfoil.testing import Reply, call_node, crash, trajectory
from tests.cli.command import python, run_module
from tests.support.agents import HELLO, agent, call, pipeline
from tests.support.effects import make_refund


@pytest.fixture
def counterfoil_db(sqlite_db):
    return sqlite_db


def test_each_check_of_a_trajectory_fails_with_the_path(make_app, service):
    calls = [call("refund", order=order, cents=5) for order in ("A1", "A2")]
    app = make_app(agent([make_refund(service, approve=lambda order: order == "A2")], calls))
    path = trajectory(app, app.approve(app.start(HELLO).approvals[0].id))

    path.visited("model", "model").routed("tools", "model").called("refund", "refund").looped("tools", 2).never("mail")
    for check, *given in (
        ("visited", "tools", "model", "tools"),
        ("routed", "model", "model"),
        ("called", "refund"),
        ("never", "refund"),
        ("looped", "model", range(3, 9)),
        ("ended", "failed"),
        ("sent_once", "refund"),
        ("sent_once", "mail"),
    ):
        with pytest.raises(AssertionError, match=re.escape("model -> tools + tools -> model")):
            getattr(path, check)(*given)


def test_a_crash_that_never_comes_fails_the_test(make_app):
    app = make_app(agent([]))

    with pytest.raises(AssertionError, match=r"returned before it had reached effect\.sent"):
        crash(lambda: app.start(HELLO), at="effect.sent")
    with pytest.raises(InvalidInput, match="The points are"):
        crash(print, at="sent")


async def test_one_node_alone_gets_its_runtime():
    def greet(state, runtime: Runtime):
        return {"log": [*state["log"], runtime.context, current().thread, runtime.store is not None]}

    graph = pipeline(greet, ("ask", lambda _: interrupt("Which?")))

    assert call_node(graph, "greet", {"log": [1]}, context="shop", thread="t") == {"log": [1, "shop", "t", True]}
    assert call_node(graph, "ask", {"log": []})["__interrupt__"][0].value == "Which?"
    with pytest.raises(InvalidInput, match="It has: greet, ask"):
        call_node(graph, "other", {})


TEXT, ARGUMENTS = "Zoë's lamp is on its way", {"order": "A1, the long one"}


@pytest.mark.parametrize("name", ["openai", "responses", "anthropic"])
def test_the_provider_streams_pieces_that_langchains_clients_put_together(provider, name):
    from langchain.chat_models import init_chat_model

    options = {"use_responses_api": name == "responses", "stream_usage": True} if name != "anthropic" else {}
    model = init_chat_model("anthropic:claude-sonnet-4-5" if name == "anthropic" else "openai:gpt-4o-mini", **options)
    provider.script(Reply(TEXT, [("refund", ARGUMENTS)] * 2, input_tokens=42))

    model = model.bind_tools([{"name": "refund", "description": "Refund.", "parameters": {"type": "object"}}])
    first, *rest = model.stream("Hi")

    for reply in (sum(rest, first), model.invoke("Hi")):
        assert (reply.text, [it["args"] for it in reply.tool_calls]) == (TEXT, [ARGUMENTS] * 2)
        assert reply.usage_metadata["input_tokens"] == 42
    assert len(rest) > 10


@pytest.mark.parametrize(
    "name", ["openai-chat:gpt-4o-mini", "openai-responses:gpt-4o-mini", "anthropic:claude-sonnet-4-5"]
)
def test_the_provider_serves_pydantic_ai(provider, name):
    from pydantic_ai import Agent

    seen, helper = [], Agent(name)

    @helper.tool_plain
    def refund(order: str) -> str:
        seen.append(order)
        return "Refunded"

    async def stream():
        async with helper.run_stream("Hi") as result:
            return await result.get_output()

    provider.script(Reply(calls=[("refund", ARGUMENTS)]), TEXT)

    assert (asyncio.run(stream()), seen, len(provider.requests)) == (TEXT, [ARGUMENTS["order"]], 2)


def test_the_provider_serves_pydantic_ais_client_for_openrouter(provider):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openrouter import OpenRouterModel
    from pydantic_ai.providers.openrouter import OpenRouterProvider

    client = OpenRouterProvider(openai_client=AsyncOpenAI(base_url=os.environ["OPENAI_BASE_URL"]))
    provider.script(TEXT)

    assert asyncio.run(Agent(OpenRouterModel("openai/gpt-4o-mini", provider=client)).run("Hi")).output == TEXT


THEIRS = """
import asyncio, os, httpcore, httpx, httpx2, openai, pytest

def ask():
    with openai.OpenAI(max_retries=0, api_key="s3cret-in-no-variable") as client:
        said = [{"role": "user", "content": "My key is " + os.environ["SHOP_SECRET"]}]
        chunks = client.chat.completions.create(model="m", messages=said, stream=True)
        return "".join(choice.delta.content or "" for it in chunks for choice in it.choices)

def test_recorded(recording):
    assert ask() == "A reply in several pieces"

def call_out():  # Through a proxy that is the test's own, so that nothing could leave this machine.
    with httpx.Client(proxy=os.environ["OWN_PROXY"], trust_env=False) as client:
        return client.post("http://models.invalid/v1/chat/completions", json={}).status_code

def test_swallowed():
    from counterfoil import Principal
    try:
        call_out()
    except BaseException:
        pass

def test_async():
    from counterfoil import Principal
    client = httpx2.AsyncClient(proxy=os.environ["OWN_PROXY"], trust_env=False)
    asyncio.run(client.post("http://models.invalid/v1/messages", json={}))

def test_mocked_below_the_transport(monkeypatch):
    monkeypatch.setattr(httpcore.HTTPProxy, "handle_request", lambda *_: httpcore.Response(200, content=b""))
    assert call_out() == 200

@pytest.mark.live_model
def test_asked_for():
    assert call_out() == 404

@pytest.fixture(scope="module")
def mock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: httpx.Response(201))
        yield

@pytest.mark.parametrize("n", [1, 2])
def test_mocked_for_long(mock, n):
    assert call_out() == 201
"""


def test_recordings_hold_no_secret_and_a_live_call_fails_unless_asked_for(tmp_path, provider):
    (tmp_path / "test_theirs.py").write_text(THEIRS)
    secrets = {
        "OPENAI_API_KEY": "sk-s3cret-0123456789",
        "SHOP_SECRET": "s3cret-of-the-shop",
        "OPENAI_ORG_ID": "org-s3cret",
    }

    def outcomes(*arguments):
        env = {**secrets, "OWN_PROXY": provider.url}
        result = run_module("pytest", "-rA", "-p", "no:schemathesis", *arguments, cwd=tmp_path, env=env)
        return {
            name: outcome for outcome, name in re.findall(r"^(PASSED|FAILED|ERROR) \S+::test_(\w+)", result.out, re.M)
        }

    provider.script("A reply in several pieces")
    passed = ("recorded", "asked_for", "mocked_below_the_transport", "mocked_for_long")
    assert outcomes("--record-models") == {"swallowed": "FAILED", "async": "FAILED", **dict.fromkeys(passed, "PASSED")}
    [cassette] = tmp_path.glob("cassettes/test_theirs/*.yaml")
    assert ("s3cret" in json.dumps(provider.requests), "s3cret" in cassette.read_text()) == (True, False)

    provider.script("Another")
    assert (outcomes("-k", "recorded"), provider.requests) == ({"recorded": "PASSED"}, [])


BYSTANDER = """
import os, httpx

def test_their_own_service():
    with httpx.Client(proxy=os.environ["OWN_PROXY"], trust_env=False) as client:
        assert client.post("http://surveys.invalid/7/responses", json={}).status_code == 404
"""


def test_a_project_that_never_imports_counterfoil_is_left_alone(tmp_path, provider):
    (tmp_path / "test_theirs.py").write_text(BYSTANDER)
    env = {"OWN_PROXY": provider.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    python("-m", "pytest", "-p", "counterfoil.testing.plugin", cwd=tmp_path, env=env).exits(0)
