"""Where one node asks a model several times, each replayed reply goes to the call that first got it."""

import asyncio
import threading
from functools import partial

import pytest
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt

from counterfoil import effect
from tests.graph.replay.drafting import EMPTY, approving, mailer
from tests.support.agents import HELLO, Log, agent, call, pipeline, tool_messages, tool_node_agent
from tests.support.providers import chat_openai


def _looping(write, **options):
    graph = StateGraph(Log).add_node("write", write).add_edge(START, "write")
    graph.add_conditional_edges("write", lambda state: END if len(state["log"]) == 2 else "write")
    return graph.compile(**options)


def _in_tasks(draft, mail):
    @task
    def write(to):
        mail(to, text := draft())
        return text

    return entrypoint()(lambda _: {"log": [it.result() for it in [write("ann"), write("bob")]]})


def _around_tasks(draft, mail):
    drafting = task(name="drafting")(lambda: draft())

    async def write(_):
        first, second = await drafting(), await asyncio.to_thread(draft)
        await asyncio.to_thread(mail, "ann", first)
        await asyncio.to_thread(mail, "bob", second)
        return {"log": [first, second]}

    return pipeline(write)


def _each(draft, mail):
    def write(state):
        mail(["ann", "bob"][len(state["log"])], text := draft())
        return {"log": [text]}

    return write


def _in_branches(draft, mail):
    graph = StateGraph(Log).add_node("write", _each(draft, mail))
    return graph.add_conditional_edges(START, lambda _: [Send("write", {"log": it}) for it in ([], [0])]).compile()


def _after_a_subgraph(draft, mail, **options):
    inner = pipeline(("draft", lambda _: {"log": [draft()]}), **options)

    def write(_):
        texts = [*inner.invoke(EMPTY)["log"], draft()]
        for to, text in zip(("ann", "bob"), texts, strict=True):
            mail(to, text)
        return {"log": texts}

    return pipeline(write)


def _through_own_threads(draft, mail):
    inner = pipeline(("draft", lambda _: {"log": [draft()]}))

    def write(_):
        texts = [inner.invoke(EMPTY, {"configurable": {"thread_id": "mine"}})["log"][0] for _ in range(2)]
        for to, text in zip(("ann", "bob"), texts, strict=True):
            mail(to, text)
        return {"log": texts}

    return pipeline(write)


SHAPES = {
    "a cycle": lambda *given: _looping(_each(*given)),
    "tasks": _in_tasks,
    "around tasks": _around_tasks,
    "branches": _in_branches,
    "a subgraph": lambda *given: pipeline(("inner", _looping(_each(*given)))),
    "a subgraph with a memory": lambda *given: pipeline(("inner", _looping(_each(*given), checkpointer=True))),
    "a subgraph that saves nothing": lambda *given: pipeline(("inner", _looping(_each(*given), checkpointer=False))),
    "after a subgraph": _after_a_subgraph,
    "after a subgraph that saves nothing": partial(_after_a_subgraph, checkpointer=False),
    "after graphs with threads of their own": _through_own_threads,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_two_drafts_from_one_prompt_each_stay_with_their_mail(make_app, provider, shape):
    chat, sent = chat_openai(provider.url), []
    app = make_app(SHAPES[shape](lambda: chat.invoke("Write").text, mailer(sent)))

    run, approved = approving(app, app.start(EMPTY))

    assert sorted(approved) == ["Draft 1.", "Draft 2."]
    assert sorted(sent) == list(zip(("ann", "bob"), run.output["log"], strict=True))
    assert len(provider.requests) == run.usage.model_calls == 2


@pytest.mark.parametrize("build", [agent, tool_node_agent])
def test_tools_that_run_side_by_side_keep_their_own_drafts(make_app, provider, build):
    chat, mail = chat_openai(provider.url), mailer(sent := [])
    turn, drafted = {"first": "ann"}, threading.Event()

    @tool
    def write(to: str) -> str:
        """Write to someone."""
        if to != turn["first"]:
            drafted.wait(30 if turn["first"] == "ann" else 0.5)  # Later the other may not run.
        text = chat.invoke("Write").text
        drafted.set()
        mail(to, text)
        return text

    app = make_app(build([write], [call("write", to="ann"), call("write", to="bob")]))
    run = app.start(HELLO)
    turn["first"] = "bob"
    drafted.clear()
    run, approved = approving(app, run)

    assert sorted(sent) == [("ann", "Draft 1."), ("bob", "Draft 2.")]
    assert [it.text for it in tool_messages(run)] == sorted(approved) == ["Draft 1.", "Draft 2."]


def test_a_batch_of_equal_prompts_comes_back_in_its_order(make_app, provider):
    rounds, last_began = [], threading.Event()

    class Reordering(type(chat_openai(provider.url))):
        def invoke(self, input, config=None, **options):
            if len(rounds) == 1 and config["tags"] == ["first"]:
                last_began.wait(30)
            reply = super().invoke(input, config, **options)
            if len(rounds) == 1:
                last_began.set()
            return reply

    chat = Reordering(model="gpt-4o-mini", base_url=f"{provider.url}/v1", api_key="test")

    def write(_):
        configs = [{"tags": [tag], "max_concurrency": len(rounds) + 1} for tag in ("first", "last")]
        rounds.append([it.text for it in chat.batch(["Write"] * 2, configs)])
        interrupt("Which?")

    app = make_app(pipeline(write))
    app.answer(app.start(EMPTY).questions[0].id, 0)

    assert rounds == [["Draft 1.", "Draft 2."]] * 2


def test_a_pool_of_threads_may_ask_in_any_order(make_app, provider):
    chat, rounds = chat_openai(provider.url), []

    def write(_):
        names = ["ann", "bob", "cy"][:: -1 if rounds else 1]
        with ContextThreadPoolExecutor() as pool:
            rounds.append(dict(zip(names, pool.map(lambda to: chat.invoke(to).text, names), strict=True)))
        interrupt("Good?")

    app = make_app(pipeline(write))
    app.answer(app.start(EMPTY).questions[0].id, "Yes")

    assert (rounds[0], len(provider.requests)) == (rounds[1], 3)


def test_a_pause_waits_for_a_concurrent_call_that_is_being_paid_for(make_app, provider):
    paused, sent = threading.Event(), []

    def draft(request):
        if (to := request["messages"][0]["content"]) == "bob":
            paused.wait(30)
            threading.Event().wait(0.3)  # For a run that does not wait to report its pause.
        return f"Dear {to}"

    @effect(key="{to}", approve=True)
    async def mail(to: str, text: str) -> None:
        sent.append(text)

    async def write(_):
        async def one(to):
            text = (await chat.ainvoke(to)).text
            try:
                await mail(to, text)
            finally:
                paused.set()

        await asyncio.gather(one("ann"), one("bob"))

    provider.script(draft)
    chat, app = chat_openai(provider.url), make_app(pipeline(write))
    run, _ = approving(app, app.start(EMPTY))

    assert (sorted(sent), len(provider.requests), run.usage.input_tokens) == (["Dear ann", "Dear bob"], 2, 20)
