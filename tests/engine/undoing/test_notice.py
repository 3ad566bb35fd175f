"""What a model is sent, over HTTP, once an effect of its conversation was undone from outside."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint
from langgraph.types import interrupt
from pydantic_ai import Agent

from counterfoil import effect, metered
from counterfoil.testing import Reply
from tests.engine.undoing.trips import booking, sent
from tests.support.agents import ALICE, HELLO, OPERATOR

AGAIN = {"messages": [("user", "Is it booked?")]}
BOOK, CANCEL = (Reply(calls=[(name, {"trip": "T1"})]) for name in ("flight", "unflight"))


def is_told(request):
    return json.dumps('- flight with {"trip": "T1"}')[1:-1] in json.dumps(request["messages"])


@pytest.fixture
def chat(make_app, service, provider):
    """An agent's app, and a run of it that has booked."""

    def chat(model=lambda: ChatOpenAI(model="gpt-4o")):
        provider.script(BOOK, "Booked")
        app = make_app(create_agent(model(), booking(service, "flight"), system_prompt="Book trips."))
        run = app.start(HELLO)
        provider.script("I see")
        return app, run

    return chat


@pytest.mark.parametrize("model", [lambda: ChatOpenAI(model="gpt-4o"), lambda: ChatAnthropic(model="claude-haiku-4-5")])
def test_an_agent_is_told_ahead_of_the_users_message_and_its_state_is_left_alone(chat, provider, model):
    app, run = chat(model)
    app.undo(run.id)
    later = app.start(AGAIN, thread=run.thread)
    [prompt] = (json.dumps(request["messages"]) for request in provider.requests)

    assert prompt.index("Booked") < prompt.index("no longer stand") < prompt.index("Is it booked?")
    assert is_told(provider.requests[0])
    assert [it.type for it in later.output["messages"]] == ["human", "ai", "tool", "ai", "human", "ai"]
    assert later.models == run.models


def test_it_is_told_until_it_has_booked_again_and_no_other_thread_is(chat, provider, service):
    app, run = chat()
    app.undo(run.id)
    provider.script("Hi", "No", BOOK, "Booked again", "Yes")
    app.start(HELLO)
    for _ in range(3):
        app.start(AGAIN, thread=run.thread)

    assert [is_told(request) for request in provider.requests] == [False, True, True, True, False]
    assert sent(service) == ["flight", "unflight", "flight"]


def test_it_is_told_of_another_conversations_undo_and_not_of_its_own(chat, provider):
    app, run = chat()
    provider.script(CANCEL, "Cancelled")
    other = app.start(HELLO)
    app.start(AGAIN, thread=run.thread)
    request = provider.requests[-1]
    provider.script(BOOK, CANCEL, "Done")
    app.start(AGAIN, thread=other.thread)

    assert is_told(request)
    assert not any(map(is_told, provider.requests))


async def _streamed(model, text):
    return [chunk async for chunk in model.astream(text)]


@pytest.mark.parametrize(
    "ask",
    [
        lambda text: ChatOpenAI(model="gpt-4o").invoke(text),
        lambda text: list(ChatOpenAI(model="gpt-4o").stream(text)),
        lambda text: ChatOpenAI(model="gpt-4o").ainvoke(text),
        lambda text: _streamed(ChatOpenAI(model="gpt-4o"), text),
        lambda text: Agent("openai-chat:gpt-4o", capabilities=[metered()]).run(text),
    ],
    ids=["invoke", "stream", "ainvoke", "astream", "pydantic_ai"],
)
def test_a_plain_nodes_model_is_told_once_and_a_replay_does_not_ask_again(make_app, service, provider, ask):
    flight, _ = booking(service, "flight")

    @entrypoint()
    async def desk(text):
        if text != "Book":
            if hasattr(asked := ask(text), "__await__"):
                await asked
            await asyncio.to_thread(flight, "T1")
            return interrupt("Go on?")
        return await asyncio.to_thread(flight, "T1")

    app = make_app(desk)
    run = app.start("Book")
    app.undo(run.id)

    assert app.answer(app.start("Again", thread=run.thread).questions[0].id, "yes").output == "yes"
    [request] = provider.requests
    assert (is_told(request), len(request["messages"])) == (True, 2)


def test_it_is_not_told_the_values_that_an_approver_gave_another_conversation(make_app, service, provider):
    @effect(key="{trip}", approve=True, editable="seat", authorize=lambda who, seat: who == ALICE or seat == "9C")
    def seat(trip: str, seat: str) -> dict:
        """Take a seat."""
        return service.send("seat")

    @effect(key="{trip}", undoes=seat)
    def unseat(trip: str) -> dict:
        return service.send("unseat")

    app = make_app(create_agent(ChatOpenAI(model="gpt-4o"), [seat]))
    provider.script(*[Reply(calls=[("seat", {"trip": "T1", "seat": "9C"})]), "Done"] * 2, "I see")
    run = app.approve(app.start(HELLO, by=ALICE).approvals[0].id, arguments={"seat": "window 1A"}, by=OPERATOR)
    other = app.start(HELLO)
    app.undo(run.id, by=OPERATOR)
    app.start(AGAIN, thread=other.thread)

    prompt = json.dumps(provider.requests[-1]["messages"])
    assert ("no longer stand" in prompt, "window 1A" in prompt) == (True, False)
