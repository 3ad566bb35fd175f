"""A model's reply is given again when its node runs again, with real clients and providers faked at HTTP."""

import asyncio
from functools import partial

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.globals import get_llm_cache, set_llm_cache
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langgraph.func import entrypoint
from langgraph.types import RetryPolicy, interrupt
from pydantic_ai import Agent

from counterfoil import App, InvalidInput, Policy, current, effect, metered
from counterfoil.testing import Reply
from tests.graph.replay.drafting import CLIENTS, EMPTY, Mail, approving, mailer
from tests.support.agents import pipeline, recovered
from tests.support.processes import Process, killed
from tests.support.providers import chat_openai, pydantic_ai_model


async def _joined(chunks):
    return "".join([chunk.text async for chunk in chunks])


async def _text_of(reply):
    return (await reply).text


def _chain(chat):
    return ChatPromptTemplate([("user", "Write to {to}")]) | chat | StrOutputParser()


WAYS = {
    "invoke": lambda chat: chat.invoke([HumanMessage("Write", id=str(object()))]).text,
    "ainvoke": lambda chat: asyncio.run(_text_of(chat.ainvoke("Write"))),
    "batch": lambda chat: chat.batch(["Write"])[0].text,
    "stream": lambda chat: "".join(chunk.text for chunk in chat.stream("Write")),
    "astream": lambda chat: asyncio.run(_joined(chat.astream("Write"))),
    "token streaming": lambda chat: chat.invoke("Write", stream=True).text,
    "chain": lambda chat: _chain(chat).invoke({"to": "ann"}),
    "streamed chain": lambda chat: "".join(_chain(chat).stream({"to": "ann"})),
    "callbacks of its own": lambda chat: chat.invoke("Write", {"callbacks": []}).text,
    "bound tools": lambda chat: chat.bind_tools([Mail]).invoke("Write").tool_calls[0]["args"]["body"],
    "structured": lambda chat: chat.with_structured_output(Mail).invoke("Write").text,
    "structured stream": lambda chat: [*chat.with_structured_output(Mail).stream("Write")][-1].text,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("client", CLIENTS)
def test_the_approved_draft_is_sent_and_kept_and_paid_for_once(sqlite_db, provider, client, way):
    mail = mailer(sent := [])

    def write(_):
        mail("ann", text := WAYS[way](CLIENTS[client](provider.url)))
        return {"log": [text]}

    with App(pipeline(write), sqlite_db) as app:
        waiting = app.start(EMPTY)
        run, approved = approving(app, waiting)

    text = "Draft 1. Regards." if "structured" in way else "Draft 1."
    assert (approved, sent, run.output["log"], len(provider.requests)) == ([text], [("ann", text)], [text], 1)
    assert (run.usage.model_calls, run.usage.input_tokens, run.usage.output_tokens) == (1, 10, 5)
    assert run.usage.cost == waiting.usage.cost > 0


@pytest.mark.parametrize("output", [str, Mail])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_metered_pydantic_ai_agents_draft_is_replayed(sqlite_db, provider, streamed, output):
    mail = mailer(sent := [])

    async def write(_):
        writer = Agent(pydantic_ai_model(provider.url), output_type=output, capabilities=[metered()])
        if streamed:
            async with writer.run_stream("Write") as result:
                return await send(await result.get_output())
        return await send((await writer.run("Write")).output)

    async def send(draft):
        await asyncio.to_thread(mail, "ann", text := getattr(draft, "text", draft))
        return {"log": [text]}

    with App(pipeline(write), sqlite_db) as app:
        run, approved = approving(app, app.start(EMPTY))

    assert approved == run.output["log"] == [sent[0][1]] == ["Draft 1." if output is str else "Draft 1. Regards."]
    assert (len(provider.requests), run.usage.model_calls, run.usage.input_tokens) == (1, 1, 10)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("mode", ["values", "messages"])
def test_the_replayed_message_is_the_first_one_and_a_stream_shows_it_once(make_app, provider, client, mode):
    chat, seen = CLIENTS[client](provider.url), []

    async def write(_):
        seen.append(await chat.ainvoke("Write"))
        interrupt("Good?")
        return {"log": [seen[-1]]}

    app = make_app(pipeline(write))
    list(app.stream(EMPTY, stream_mode=mode))
    run = app.answer(app.runs()[0].questions[0].id, "Yes")

    assert run.output["log"] == [seen[0]] == [seen[1]]
    assert [bool(request.get("stream")) for request in provider.requests] == [mode == "messages"]


def _desk(url, service, approve=True):
    @effect(key="{to}", approve=approve)
    def mail(to: str, text: str) -> None:
        service.send("mail", current().idempotency_key, text=text)

    def write(_):
        chat = chat_openai(url, cache=InMemoryCache())
        mail("ann", text := chat.with_structured_output(Mail).invoke("Write").text)
        return {"log": [text]}

    return pipeline(write)


def test_another_process_sends_what_was_approved(db, make_app, provider, service):
    url = provider.url

    def begin():
        with App(_desk(url, service), db) as app:
            return app.start(EMPTY).id

    run_id = Process(begin).result()
    app = make_app(_desk(url, service))
    run, approved = approving(app, app.run(run_id))

    assert approved == run.output["log"] == ["Draft 1. Regards."]
    assert (len(provider.requests), run.usage.model_calls) == (1, 1)


@pytest.mark.parametrize(("point", "approve"), [("effect.proposed", True), ("effect.recorded", False)])
def test_after_a_kill_the_draft_is_the_one_in_the_ledger(db, make_app, provider, service, point, approve):
    url = provider.url
    killed(lambda: App(_desk(url, service, approve=approve), db, lease=0.3).start(EMPTY), point)

    app = make_app(_desk(url, service, approve=approve))
    run, _ = approving(app, recovered(app))

    assert [it.arguments["text"] for it in run.effects] == run.output["log"] == ["Draft 1. Regards."]
    assert (len(provider.requests), run.usage.model_calls, run.usage.input_tokens) == (1, 1, 10)


@pytest.mark.parametrize("client", CLIENTS)
def test_an_async_node_that_streams_tokens_is_replayed_after_a_kill(sqlite_db, provider, service, client):
    url = provider.url

    @effect(key="{to}", approve=True)
    async def mail(to: str, text: str) -> None:
        service.send("mail", current().idempotency_key, text=text)

    async def write(_):
        await mail("ann", text := await _joined(CLIENTS[client](url).astream("Write")))
        return {"log": [text]}

    killed(lambda: App(pipeline(write), sqlite_db).start(EMPTY), "effect.proposed")

    with App(pipeline(write), sqlite_db) as app:
        run, approved = approving(app, recovered(app))

    assert approved == run.output["log"] == ["Draft 1."]
    assert (len(provider.requests), run.usage.model_calls, run.usage.input_tokens) == (1, 1, 10)


def test_a_loop_on_one_prompt_gets_a_new_draft_each_time_round(make_app, provider):
    chat = chat_openai(provider.url)

    @entrypoint()
    def write(_):
        while interrupt(text := chat.invoke("Write").text) != "Yes":
            pass
        return text

    app = make_app(write)
    run, shown = app.start("Go"), []
    for answer in "No", "No", "Yes":
        shown.append(run.questions[0].value)
        run = app.answer(run.questions[0].id, answer)

    assert (shown, run.output, run.usage.model_calls) == (["Draft 1.", "Draft 2.", "Draft 3."], "Draft 3.", 3)


def test_the_draft_outlasts_an_answer_of_the_wrong_shape(make_app, provider):
    def write(_):
        text = chat_openai(provider.url).invoke("Write").text
        return {"log": [text, interrupt(text)["ok"]]}

    app = make_app(pipeline(write))
    [question] = app.start(EMPTY).questions
    with pytest.raises(InvalidInput):
        app.answer(question.id, {})
    run = app.answer(question.id, {"ok": True})

    assert run.output["log"] == ["Draft 1.", True]


def _picky(chat, wanted):
    def write(_):
        if (text := chat.invoke("Write").text) != wanted:
            raise ConnectionError(text)
        return {"log": [text, interrupt(text)]}

    return write


@pytest.mark.parametrize("where", ["node", "parent", "parent that saves nothing"])
def test_a_retry_policy_asks_again_and_its_last_draft_is_replayed(make_app, provider, where):
    mail = mailer(sent := [])

    def write(_):
        if (text := chat_openai(provider.url).invoke("Write").text) == "Draft 1.":
            raise ConnectionError
        mail("ann", text)

    node = write if where == "node" else pipeline(write, checkpointer=None if where == "parent" else False)
    app = make_app(pipeline(("write", node), retry_policy=RetryPolicy(initial_interval=0, jitter=False)))
    _, approved = approving(app, app.start(EMPTY))

    assert (approved, sent, len(provider.requests)) == (["Draft 2."], [("ann", "Draft 2.")], 2)


def test_a_retry_policy_does_not_get_the_replayed_draft_that_failed(make_app, provider):
    def write(_):
        text = chat_openai(provider.url).invoke("Write").text
        interrupt("Go on?")
        if text == "Draft 1.":
            raise ConnectionError
        return {"log": [text]}

    app = make_app(pipeline(write, retry_policy=RetryPolicy(initial_interval=0, jitter=False)))

    assert app.answer(app.start(EMPTY).questions[0].id, "Yes").output["log"] == ["Draft 2."]


def test_a_failed_run_that_is_retried_asks_again(make_app, provider):
    app = make_app(pipeline(_picky(chat_openai(provider.url), "Draft 2.")))

    assert app.retry(app.start(EMPTY).id).questions[0].value == "Draft 2."


def test_a_call_that_succeeded_at_its_second_try_is_replayed_at_the_first(make_app, provider):
    provider.script(Reply(status=500), "Draft 1.", "Draft 2.")
    chat = chat_openai(provider.url).with_retry(wait_exponential_jitter=False)
    app = make_app(pipeline(_picky(chat, "Draft 1.")))

    run = app.answer(app.start(EMPTY).questions[0].id, "Yes")

    assert (run.output["log"], len(provider.requests)) == (["Draft 1.", "Yes"], 2)


def test_a_call_that_followed_a_timeout_is_replayed_at_the_first_try(make_app, provider):
    chat, rounds = chat_openai(provider.url), []

    class Stalling(AsyncCallbackHandler):
        async def on_chat_model_start(self, *_, **__):
            await asyncio.sleep(0 if rounds else 30)

    async def write(_):
        try:
            reply = await asyncio.wait_for(chat.ainvoke("Write", {"callbacks": [Stalling()]}), 30 if rounds else 0.05)
        except TimeoutError:
            reply = await chat.ainvoke("Write")
        rounds.append(reply.text)
        interrupt("Good?")

    app = make_app(pipeline(write))
    app.answer(app.start(EMPTY).questions[0].id, "Yes")

    assert rounds == ["Draft 1."] * 2


def test_a_fork_asks_again(make_app, provider):
    app = make_app(pipeline(("write", lambda _: interrupt(chat_openai(provider.url).invoke("Write").text))))
    first = app.start(EMPTY)
    app.cancel(first.id)

    assert app.fork(first.thread, app.history(first.thread)[0]).questions[0].value == "Draft 2."


@pytest.mark.parametrize(
    "other",
    [
        lambda chat: chat.invoke("Write more"),
        lambda chat: chat.invoke("Write", temperature=0.1),
        lambda chat: chat.invoke("Write", stop=["x"]),
        lambda chat: chat.invoke([("system", "Write")]),
        lambda chat: chat.model_copy(update={"model_name": "gpt-4o"}).invoke("Write"),
    ],
    ids=["prompt", "option", "stop", "role", "model"],
)
def test_another_request_is_not_given_the_recorded_reply(sqlite_db, provider, other):
    chat, texts = chat_openai(provider.url), []

    def write(_):
        texts.append((other(chat) if texts else chat.invoke("Write")).text)
        interrupt("Good?")

    with App(pipeline(write), sqlite_db) as app:
        app.answer(app.start(EMPTY).questions[0].id, "Yes")

    assert texts == ["Draft 1.", "Draft 2."]


def test_an_effects_own_call_is_not_mistaken_for_its_nodes(make_app, provider):
    chat = chat_openai(provider.url)

    @effect(key=None)
    def post() -> str:
        return chat.invoke("Write").text

    def write(_):
        return {"log": [post(), chat.invoke("Write").text, interrupt("Good?")]}

    app = make_app(pipeline(write))

    assert app.answer(app.start(EMPTY).questions[0].id, "Yes").output["log"] == ["Draft 1.", "Draft 2.", "Yes"]


def test_a_replay_needs_no_budget(make_app, provider):
    graph = pipeline(_picky(chat_openai(provider.url), "Draft 1."))
    app = make_app(graph, policy=Policy({"budget": {"model_calls": 1, "tokens": 5}}))

    assert app.answer(app.start(EMPTY).questions[0].id, "Yes").status == "succeeded"


@pytest.mark.parametrize("where", ["global", "model", "off"])
def test_the_users_cache_works_behind_the_record(make_app, provider, where, request):
    cache = InMemoryCache()
    request.addfinalizer(partial(set_llm_cache, None))
    chat = chat_openai(provider.url, cache={"global": None, "model": cache, "off": False}[where])
    app = make_app(pipeline(("write", lambda _: {"log": [text := chat.invoke("Write").text, interrupt(text)]})))
    set_llm_cache(cache if where != "model" else None)

    first, second = app.start(EMPTY), app.start(EMPTY)
    cache.clear()
    texts = [app.answer(run.questions[0].id, "Yes").output["log"][0] for run in (first, second)]

    assert texts == ["Draft 1.", "Draft 2." if where == "off" else "Draft 1."]
    assert len(provider.requests) == len(set(texts))
    assert get_llm_cache() is (cache if where != "model" else None)


def test_callbacks_hear_of_a_replayed_call(make_app, provider):
    heard = []

    class Listener(BaseCallbackHandler):
        def on_llm_end(self, response, **_):
            heard.append(response.generations[0][0].text)

    app = make_app(pipeline(_picky(chat_openai(provider.url, callbacks=[Listener()]), "Draft 1.")))
    app.answer(app.start(EMPTY).questions[0].id, "Yes")

    assert heard == ["Draft 1."] * 2
