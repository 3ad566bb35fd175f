"""A node or tool that called its own server runs again, and what it started is not started twice."""

import asyncio
import json
from typing import Any, TypedDict

import pytest
from langgraph.graph import StateGraph
from langgraph.types import RetryPolicy, interrupt
from langgraph_sdk import get_client, get_sync_client
from sqlalchemy import select

from counterfoil import effect
from counterfoil.store.admin import retention
from counterfoil.store.schema import legs, threads
from counterfoil.store.streams import stream_parts
from counterfoil.testing import Provider, Reply
from tests.server.desks import Chat, desks, new_id, on_both_databases
from tests.server.http.test_local_requests import checked
from tests.support.providers import chat_openai
from tests.support.service import eventually


class State(TypedDict, total=False):
    ask: Any
    got: Any
    messages: Any


def graph_of(node, **options):
    return StateGraph(State).add_node("node", node, **options).set_entry_point("node").compile()


def graphs(service):
    client, sync = checked(get_client()), checked(get_sync_client())

    @effect(key=None)
    def mail(to: str) -> dict:
        return service.send("mail", to=to)

    def child(state):
        if state["ask"] == "fails before" and service.first_time("child"):
            raise ConnectionError("before")
        sent = mail(state["ask"])
        if state["ask"] == "fails after":
            raise ConnectionError("after")
        return {"got": sent["number"]}

    def start(to, thread=None, graph="child", **options):
        return sync.runs.wait(thread, graph, input={"ask": to}, **options)["got"]

    def in_background():
        thread = sync.threads.create()["thread_id"]
        run = sync.runs.create(thread, "child", input={"ask": "ann"})["run_id"]
        return [thread, run, sync.runs.join(thread, run)]

    def in_a_batch():
        runs = sync.runs.create_batch([{"assistant_id": "child", "input": {"ask": "ann"}}] * 2)
        return sorted(sync.runs.join(run["thread_id"], run["run_id"])["got"] for run in runs)

    def on_one_thread():
        thread = sync.threads.create(thread_id=f"named-{service.account}")["thread_id"]
        return [start("ann", thread), start("ann", thread)]

    def resources():
        thread = sync.threads.create()["thread_id"]
        return [
            sync.threads.copy(thread)["thread_id"],
            sync.assistants.create("child")["assistant_id"],
            sync.crons.create("child", schedule="0 0 1 1 *", input={"ask": "ann"})["cron_id"],
            sync.crons.create_for_thread(thread, "child", schedule="0 0 1 1 *", input={"ask": "ann"})["cron_id"],
        ]

    def after_a_refusal():
        thread = f"late-{service.account}"
        if service.first_time("too early"):
            with pytest.raises(Exception, match="thread"):
                start("ann", thread)
        sync.threads.create(thread_id=thread)
        return start("ann", thread)

    def with_a_message():
        messages = [{"role": "user", "content": "Hello", "id": new_id()}]
        return sync.runs.wait(None, "child", input={"ask": "ann", "messages": messages})["got"]

    def drafted():
        return "first" if service.first_time("draft") else "second"

    ways = {
        "wait": lambda: start("ann"),
        "stream": lambda: list(sync.runs.stream(None, "child", input={"ask": "ann"}))[-1].data,
        "background": in_background,
        "batch": in_a_batch,
        "loop": lambda: [start("ann") for _ in range(3)],
        "one thread": on_one_thread,
        "resources": resources,
        "refusal": after_a_refusal,
        "message id": with_a_message,
        "order": lambda: {to: start(to) for to in sorted(["ann", "bob"], reverse=drafted() == "first")},
        "own key": lambda: [start("ann", headers={"Idempotency-Key": "order-1"}) for _ in range(2)],
        "draft": lambda: start(drafted()),
        "grandchild": lambda: start(drafted(), graph="delegates"),
        "random thread": lambda: start("ann", new_id(), if_not_exists="create"),
        "random key": lambda: start("ann", headers={"Idempotency-Key": new_id()}),
        "harmless": lambda: start(drafted(), graph="echo"),
    }

    def pauses(state):
        try:
            got = ways[state["ask"]]()
        except Exception as error:  # As a tool does, whose model would then try again.
            got = repr(error)
        service.send("got", got=got)
        interrupt("Go on?")
        return {"got": got}

    async def hold():
        if await asyncio.to_thread(service.first_time, "hold"):
            await asyncio.to_thread(service.signal, "holding")
            await asyncio.Event().wait()

    async def is_killed(state):
        async def one(to):
            thread = (await client.threads.create())["thread_id"]
            return (await client.runs.wait(thread, "child", input={"ask": to}))["got"]

        got = await asyncio.gather(one("ann"), one("bob"))
        await hold()
        return {"got": sorted(got)}

    @effect(key=None, dedupe_window="1h")
    def delegate(to: str) -> int:
        got = start(to)
        if service.first_time("delegate"):
            raise TimeoutError
        return got

    def delegates(state):
        return {"got": start(state["ask"])}

    def turn(state):
        got = start("ann")
        interrupt("Go on?")
        return {"got": got}

    turns = StateGraph(State).add_sequence([("first", turn), ("second", turn)]).set_entry_point("first")
    retry = RetryPolicy(initial_interval=0.01, max_attempts=2, retry_on=Exception)
    return {
        **{node.__name__: graph_of(node) for node in (child, pauses, is_killed, delegates)},
        "retries": graph_of(delegates, retry_policy=retry),
        "turns": turns.compile(),
        "echo": graph_of(lambda state: {"got": state["ask"]}),
        "in_an_effect": graph_of(lambda state: {"got": delegate("ann")}),
    }


shared, desk = desks(graphs)


@pytest.mark.parametrize(
    ("way", "mails"),
    {
        "wait": 1,
        "stream": 1,
        "background": 1,
        "batch": 2,
        "loop": 3,
        "one thread": 2,
        "resources": 0,
        "refusal": 1,
        "message id": 1,
        "order": 2,
        "own key": 1,
    }.items(),
)
def test_a_node_that_paused_gets_what_it_got_before(desk, service, way, mails):
    chat = desk.chat("pauses")
    chat.pause({"ask": way})
    chat.resume("yes")
    first, second = service.received("got")
    assert service.count("mail") == mails
    assert first == second
    assert "Error" not in str(first)


@on_both_databases
@pytest.mark.parametrize("way", ["draft", "grandchild", "random thread", "random key"])
def test_another_request_in_place_of_one_that_acted_fails_the_run(desk, service, way):
    chat = desk.chat("pauses")
    chat.pause({"ask": way})
    with pytest.raises(Exception, match="child_mismatch"):
        chat.resume("yes")
    assert service.count("mail") == 1


def test_another_request_in_place_of_one_that_sent_nothing_runs(desk):
    chat = desk.chat("pauses")
    chat.pause({"ask": "harmless"})
    assert chat.resume("yes")["got"] == "second"


@on_both_databases
def test_a_node_whose_state_was_edited_while_it_paused_gets_what_it_got_before(desk, service):
    chat = desk.chat("turns")
    chat.pause({"ask": 1})
    for _ in range(2):
        chat.edit({"got": "edited"}, as_node="__start__")
        chat.pause(None)
    assert service.count("mail") == 1
    chat.resume("yes")
    assert chat.resume("yes")["got"] == service.count("mail") == 2


def test_a_later_turn_and_a_fork_start_their_own(desk, service):
    chat = desk.chat("delegates")
    assert [chat.run({"ask": "ann"})["got"] for _ in range(2)] == [1, 2]
    assert chat.run(checkpoint=chat.before("node"))["got"] == 3


@pytest.mark.parametrize("graph", ["retries", "delegates"])
def test_a_child_that_failed_runs_again_only_if_it_sent_nothing(desk, service, graph):
    for ask, succeeds in (("fails before", True), ("fails after", False)):
        chat = desk.chat(graph)
        result = outcome_of(chat, {"ask": ask})
        if graph == "delegates":  # With no input, the failed run is retried.
            result = outcome_of(chat, None)
        assert ("got" in result) is succeeds
    assert service.received("mail") == [{"to": "fails before"}, {"to": "fails after"}]


def outcome_of(chat, input):
    return chat.join(chat.start(input))


def test_an_effect_that_is_sent_again_gets_the_same_child(desk, service):
    assert desk.chat("in_an_effect").run({"ask": 1})["got"] == 1
    assert service.count("mail") == 1


@on_both_databases
def test_a_child_with_no_thread_is_kept_while_its_parent_can_come_back(desk):
    def is_kept(tx):
        [child] = tx.all(threads.select().where(threads.c.tenant == desk.tenant, threads.c.is_temporary))
        return retention.idle_thread(tx, child.id) is None

    def kept():
        found = []
        desk.server.write(lambda tx: found.append(is_kept(tx)))
        return found[-1]

    chat = desk.chat("pauses")
    chat.pause({"ask": "wait"})
    assert kept()
    chat.resume("yes")
    assert not kept()


@on_both_databases
def test_a_childs_stream_is_kept_while_its_parent_can_come_back(desk, service):
    def expire(tx):
        own = legs.c.thread_id.in_(select(threads.c.id).where(threads.c.tenant == desk.tenant, threads.c.is_temporary))
        tx.execute(legs.update().where(own).values(parts_until=1))
        stream_parts.purge(tx)

    chat = desk.chat("pauses")
    chat.pause({"ask": "stream"})
    desk.server.write(expire)
    assert chat.resume("yes")["got"] == {"ask": "ann", "got": 1}


def test_a_node_that_was_killed_gets_the_same_children(serve, service):
    server = serve(lambda: graphs(service))
    chat = Chat(server.sdk(), "is_killed")
    run = chat.start({"ask": 1})
    service.wait("holding")
    server.restart()
    assert chat.by(server.sdk()).join(run)["got"] == [1, 2]
    assert service.count("mail") == 2


def deep_agents(url, service):
    from deepagents import create_deep_agent
    from langchain.agents.middleware import wrap_tool_call

    @effect(key=None)
    def mail(to: str) -> dict:
        """Send a mail."""
        return service.send("mail", to=to)

    @wrap_tool_call
    async def holds(request, handler):
        result = await handler(request)
        if await asyncio.to_thread(service.first_time, "hold"):
            await asyncio.Event().wait()
        return result

    writer = {"name": "writer", "description": "Writes.", "graph_id": "writer"}
    return {
        "lead": create_deep_agent(chat_openai(url), system_prompt="You lead.", subagents=[writer], middleware=[holds]),
        "writer": create_deep_agent(chat_openai(url), [mail], system_prompt="You write."),
    }


@pytest.mark.slow
def test_a_deep_agent_that_was_killed_starts_its_subagent_once(serve_on, sqlite_db, service):
    def reply(request):
        system, *_, last = request["messages"]
        if last["role"] != "user" or "Tell Ann" not in json.dumps(last)[:60]:
            return "Done."
        if "You write." in json.dumps(system):
            return Reply(calls=[("mail", {"to": "ann"})])
        return Reply(calls=[("start_async_task", {"description": "Tell Ann", "subagent_type": "writer"})])

    with Provider(reply) as provider:
        url = provider.url
        server = serve_on(sqlite_db, lambda: deep_agents(url, service))
        chat = Chat(server.sdk(), "lead")
        run = chat.start({"messages": ["Tell Ann"]})
        eventually(lambda: server.sdk().threads.search(metadata={"graph_id": "writer"}, status="idle"), 60)
        server.restart()
        sdk = server.sdk()
        [task] = chat.by(sdk).join(run)["async_tasks"]
        assert [it["thread_id"] for it in sdk.threads.search(metadata={"subagent_name": "writer"})] == [task]
        assert len(sdk.runs.list(task)) == service.count("mail") == 1
