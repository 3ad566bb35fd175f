"""`get_client()` and `get_sync_client()` with no URL, in a server's own graphs and routes."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

import httpx
import pytest
from fastapi import FastAPI
from langgraph.config import get_stream_writer
from langgraph.graph import StateGraph
from langgraph_sdk import Auth, get_client, get_sync_client

from counterfoil import App, Principal, current
from counterfoil.runtime import local_client
from counterfoil.testing import Provider, Reply
from tests.server.desks import desks, new_id
from tests.support.providers import chat_openai
from tests.support.server import Worker, refusal
from tests.support.service import eventually


class State(TypedDict, total=False):
    ask: Any
    got: Any


def graph_of(node):
    return StateGraph(State).add_node("node", node).set_entry_point("node").compile()


def checked(client):
    """If the client were the SDK's own, a request would go to a port that is not ours."""
    assert isinstance(client.http.client._transport, local_client._Transport)
    return client


def graphs(service):
    client = checked(get_client())  # Made once, as the project is imported, and shared by every user's runs.

    def who(state, config):
        by, user = current().principal, config["configurable"].get("langgraph_auth_user")
        return {"got": [by.id, by.tenant, sorted(by.roles), user and user.get("team")]}

    async def waits(state):
        graph, *rest = state["ask"]
        return {"got": (await client.runs.wait(None, graph, input={"ask": rest}))["got"]}

    def waits_in_a_thread(state):
        graph, *rest = state["ask"]
        return {"got": checked(get_sync_client(url=None)).runs.wait(None, graph, input={"ask": rest})["got"]}

    async def polls(state):
        graph, *rest = state["ask"]
        thread = (await client.threads.create())["thread_id"]
        run = await client.runs.create(thread, graph, input={"ask": rest})
        while (await client.runs.get(thread, run["run_id"]))["status"] != "success":
            await asyncio.sleep(0.05)
        return {"got": (await client.threads.get_state(thread))["values"]["got"]}

    def requests(state):
        method, path, options = state["ask"]
        if options.pop("held", False):
            service.signal("holding")
            service.wait("go")
        response = checked(get_sync_client()).http.client.request(method, path, **options)
        return {"got": [response.status_code, response.json().get("code")]}

    def speaks(state):
        get_stream_writer()("first")
        service.wait("heard")
        return {"got": "last"}

    async def listens(state):
        heard = []
        async for part in client.runs.stream(None, "speaks", input={"ask": 1}, stream_mode=["custom", "updates"]):
            if part.event == "custom":
                await asyncio.to_thread(service.signal, "heard")
            heard += [part.data] if part.event in ("custom", "updates") else []
        return {"got": heard}

    async def blocks(state):
        return {"got": checked(get_sync_client()).threads.search()}

    nodes = who, waits, waits_in_a_thread, polls, requests, speaks, listens, blocks
    return {node.__name__: graph_of(node) for node in nodes}


shared, desk = desks(graphs)


def ask(sdk, graph, *words, thread=None):
    return sdk.runs.wait(thread, graph, input={"ask": words}, if_not_exists="create")["got"]


@pytest.mark.parametrize("graph", ["waits", "waits_in_a_thread", "polls"])
def test_a_run_that_a_run_starts_has_its_user_and_tenant(desk, graph):
    elsewhere = new_id()
    assert ask(desk.sdk, graph, "who") == ["alice", desk.tenant, [], None]
    assert ask(desk.user("bob", "finance", tenant=elsewhere), graph, "who") == ["bob", elsewhere, ["finance"], None]


def test_a_run_reaches_only_what_its_user_can_whatever_key_it_sends(desk):
    own, bobs = (sdk.threads.create()["thread_id"] for sdk in (desk.sdk, desk.user("bob")))
    foreign = desk.user("alice", tenant=new_id()).threads.create()["thread_id"]
    options = {"headers": {"x-api-key": desk.server.key("olga", "operator", tenant=desk.tenant)}}
    statuses = [ask(desk.sdk, "requests", "GET", f"/threads/{it}", options)[0] for it in (own, bobs, foreign)]
    assert statuses == [200, 403, 404]


def test_a_run_whose_key_is_revoked_can_ask_for_nothing_more(desk, service):
    thread = desk.sdk.threads.create()["thread_id"]
    run = desk.sdk.runs.create(thread, "requests", input={"ask": ["POST", "/threads", {"json": {}, "held": True}]})
    service.wait("holding")
    desk.server.revoke(desk.key)
    service.signal("go")
    assert desk.user("alice").runs.join(thread, run["run_id"])["got"] == [401, "unauthenticated"]


def test_a_stream_arrives_while_its_run_goes_on(desk):
    assert ask(desk.sdk, "listens") == ["first", {"node": {"got": "last"}}]


def test_waiting_on_its_own_thread_is_refused(desk):
    thread, body = new_id(), {"json": {"assistant_id": "who", "input": {"ask": 1}}}
    got = ask(desk.sdk, "requests", "POST", f"/threads/{thread}/runs/wait", body, thread=thread)
    assert got == [
        409,
        "thread_busy",
    ]


def test_the_sync_client_in_async_code_is_refused(desk):
    with pytest.raises(Exception, match=r"Await get_client\(\)"):
        ask(desk.sdk, "blocks")


def chains_end(server):
    chains = [("waits", "polls", "waits_in_a_thread", "who"), ("polls", "waits", "who"), ("waits", "who")]
    sdk = server.sdk(server.key("alice"))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda chain: ask(sdk, *chain), chains)) == [["alice", "default", [], None]] * 3


def test_runs_that_wait_for_runs_end_though_there_is_one_slot(serve, service):
    assert chains_end(serve(lambda: graphs(service), env={"COUNTERFOIL_CONCURRENCY": "1"}))


def test_a_worker_answers_its_own_runs(serve_on, postgres_db, service, tmp_path):
    server = serve_on(postgres_db, lambda: graphs(service), arguments=["--no-worker"])
    with Worker(tmp_path / "worker", postgres_db, lambda: graphs(service), env={"COUNTERFOIL_CONCURRENCY": "1"}):
        assert chains_end(server)


def with_auth(service):
    auth, app = Auth(), FastAPI()

    @auth.authenticate
    async def authenticate(authorization):
        assert authorization
        if authorization == "asks the server":
            await checked(get_client(headers={"authorization": authorization})).threads.create()
        return {"identity": authorization, "team": "red"}

    @auth.on.threads.search
    async def never(ctx, value):
        return False

    @app.get("/who")
    async def who():
        try:
            return (await checked(get_client()).runs.wait(None, "who", input={"ask": 1}))["got"]
        except httpx.HTTPStatusError as error:
            return error.response.status_code

    return {**graphs(service), "auth": auth, "app": app}


def test_the_projects_handlers_and_custom_routes_see_the_same_user(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: with_auth(service), manifest={"http": {"mount_prefix": "/api"}})
    alice, search = ["alice", "default", [], "red"], ["POST", "/threads/search", {"json": {}}]
    with get_sync_client(url=f"{server.url}/api", api_key=None, headers={"authorization": "alice"}) as sdk:
        assert ask(sdk, "waits", "who") == alice
        assert ask(sdk, "requests", *search) == [403, "forbidden"]
        assert sdk.http.get("/who") == alice
    with App({"requests": graphs(service)["requests"]}, sqlite_db) as app:
        run = app.start({"ask": search}, by=Principal("alice"), wait=False)
        assert eventually(lambda: (app.run(run.id, by=Principal("alice")).output or {}).get("got")) == [
            403,
            "forbidden",
        ]


def test_code_that_runs_for_nobody_gains_no_rights(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: with_auth(service), manifest={"http": {"enable_custom_route_auth": False}})
    assert server.http().get("/who").json() == 401
    assert refusal(server.sdk(authorization="asks the server").threads.create)["status"] == 401
    assert "has no user yet" in server.log


def test_the_library_says_that_it_has_no_server(sqlite_db, service):
    with App(graphs(service), sqlite_db) as app:
        for graph in ("waits", "waits_in_a_thread"):
            error = app.start({"ask": ["who"]}, graph=graph).error
            assert error.code == "no_server"
            assert "counterfoil serve" in error.message


def deep_agents(url):
    from deepagents import create_deep_agent

    researcher = {"name": "researcher", "description": "Finds things out.", "graph_id": "researcher"}
    return {
        "lead": create_deep_agent(chat_openai(url), system_prompt="You lead.", subagents=[researcher]),
        "researcher": create_deep_agent(chat_openai(url), system_prompt="You research."),
    }


@pytest.mark.slow
def test_a_deep_agent_starts_an_async_subagent_which_reports_back(serve_on, sqlite_db, service):
    def reply(request):
        system, *_, last = map(json.dumps, request["messages"])
        if "You research." in system:
            service.wait("lead is idle")
            return "It is 42."
        if "Find it" in last:
            return Reply(calls=[("start_async_task", {"description": "Look", "subagent_type": "researcher"})])
        return "It says 42." if "It is 42." in last else "Started."

    with Provider(reply) as provider:
        url = provider.url
        server = serve_on(sqlite_db, lambda: deep_agents(url))
        alice, bob = (server.sdk(server.key(name)) for name in ("alice", "bob"))
        thread = alice.threads.create()["thread_id"]
        started = alice.runs.wait(thread, "lead", input={"messages": ["Find it"]})
        service.signal("lead is idle")
        eventually(lambda: alice.threads.get_state(thread)["values"]["messages"][-1]["content"] == "It says 42.")
    [task] = started["async_tasks"]
    assert alice.threads.get(task)["metadata"]["parent_thread_id"] == thread
    assert refusal(bob.threads.get, task)["status"] == 403
