"""Graphs as tools at `/mcp`, called by the official MCP client."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from typing import TypedDict

import httpx2
import pytest
from jsonschema import validate
from langgraph.func import entrypoint
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from langgraph_sdk import Auth
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from counterfoil import App, current, mcp_tools, sleep, wait_for
from counterfoil.core import limits
from counterfoil.mcp import wire
from tests.server.desks import desks, on_both_databases, paid
from tests.support.agents import agent, call, pipeline
from tests.support.bank import make_charge
from tests.support.effects import make_refund
from tests.support.fans import sends
from tests.support.service import eventually

ASK, LOG = "counterfoil_get_run", {"log": ["mine"]}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ACCEPT = {"accept": "application/json, text/event-stream"}
VERSIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}

in_both_eras = pytest.mark.parametrize("mode", VERSIONS)


class Tree(BaseModel):
    branches: list["Tree"] = []


class Named(TypedDict):
    input: str
    worker: asyncio.Task


def who(state):
    return {"log": [f"{current().principal.id} of {current().principal.tenant}"]}


def graphs(service):
    def doubt():
        raise TimeoutError

    doubtful = make_refund(service, then=doubt, name="doubtful")

    charge = make_charge(service)
    waits = [lambda: charge("A1"), lambda: sleep("3d"), lambda: wait_for("passport")]

    def fail(state):
        raise ValueError("No such order")

    def broken(config):
        raise RuntimeError("No licence")

    @entrypoint()
    def counting(trees: list[Tree]):
        return len(trees)

    return {
        "paying": agent([make_refund(service, approve=True, role="finance")], call("refund", order="A1", cents=5)),
        "losing": pipeline(("lose", lambda state: {"log": [doubtful("A1", 5)]})),
        "asking": pipeline(("ask", lambda state: {"log": [interrupt("Which?")]})),
        "sleeping": sends(lambda at: waits[at](), range(3))[0],
        "failing": pipeline(fail),
        "who": pipeline(who),
        "gerð": lambda config: pipeline(who),
        "broken": broken,
        "counting": counting,
        "recounting": lambda config: counting,
        "tree": pipeline(("grow", lambda state: {}), state=Tree),
        "named": pipeline(("shout", lambda state: {"input": state["input"].upper()}), state=Named),
    }


shared, desk = desks(graphs)


@asynccontextmanager
async def connected(server, key=None, mode="auto", path="/mcp", statuses=None):
    async def note(reply):
        if statuses is not None:
            statuses.append(reply.status_code)

    headers = {"authorization": f"Bearer {key}"} if key else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, event_hooks={"response": [note]}) as http,
        Client(streamable_http_client(server.url + path, http_client=http), mode=mode) as client,
    ):
        yield client


async def use(server, key, tool, arguments, once=None, **options):
    async with connected(server, key, **options) as client:
        return await client.call_tool(tool, arguments, meta=None if once is None else {wire.KEY: once})


async def tools_of(server, key=None, **options):
    async with connected(server, key, **options) as client:
        return {tool.name: tool for tool in (await client.list_tools()).tools}


def state(result):
    assert not result.is_error, result
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


def refused(result):
    """Its code, and what it says became of the call."""
    assert result.is_error, result
    return result.structured_content["error"]["code"], (result.meta or {}).get(wire.OUTCOME, {}).get("status")


@in_both_eras
async def test_each_graph_is_a_tool_with_its_schema_and_one_more_tool_only_reads(desk, mode):
    async with connected(desk.server, desk.key, mode) as client:
        assert client.protocol_version == VERSIONS[mode]
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}

    asking = tools.pop(ASK)
    assert asking.annotations.read_only_hint
    assert tools.keys() == {it["graph_id"] for it in desk.sdk.assistants.search(limit=100)}
    assert all(it.meta[wire.EFFECT] is True and it.annotations is None for it in tools.values())
    for name in ("who", "gerð"):
        assert tools[name].input_schema["properties"]["log"]["type"] == "array"
    declared = desk.sdk.assistants.get_schemas("paying")["input_schema"]
    assert tools["paying"].input_schema["properties"].keys() == declared["properties"].keys()
    assert tools["named"].input_schema["properties"].keys() == {"input", "worker"}
    assert tools["broken"].input_schema == {"type": "object"}
    assert "branches" in tools["tree"].input_schema["properties"]
    validate(HELLO, tools["paying"].input_schema)
    validate({"input": [{"branches": [{}]}]}, tools["counting"].input_schema)


@in_both_eras
async def test_a_call_runs_the_graph_as_its_caller(desk, mode):
    async with connected(desk.server, desk.key, mode) as client:

        async def output(tool, arguments):
            return state(await client.call_tool(tool, arguments))["output"]

        assert await output("who", LOG) == {"log": ["mine", f"alice of {desk.tenant}"]}
        assert await output("gerð", LOG) == {"log": ["mine", f"alice of {desk.tenant}"]}
        assert await output("counting", {"input": [{}, {}]}) == 2
        assert await output("recounting", {"input": [{}]}) == 1
        assert await output("named", {"input": "hey"}) == {"input": "HEY"}


@on_both_databases
async def test_a_run_that_needs_approval_returns_its_state_and_is_asked_about_later(desk, service):
    waiting = state(await use(desk.server, desk.key, "paying", HELLO, "ticket-7"))
    [wait], run = waiting["waiting_for"], {"run_id": waiting["run_id"]}

    assert (waiting["status"], waiting["output"], wait["kind"]) == ("waiting", None, "approval")
    assert (wait["details"]["arguments"], wait["details"]["roles"]) == ({"order": "A1", "cents": 5}, ["finance"])
    assert desk.listed("runs", "id", "thread") == [(waiting["run_id"], waiting["thread"])]
    assert state(await use(desk.server, desk.key, ASK, run, mode="legacy")) == waiting
    assert paid(service) == []

    desk.user("bob", "finance").http.post(f"/v1/approvals/{wait['id']}/approve", json={})
    ended = state(await use(desk.server, desk.key, ASK, run))

    assert (ended["status"], ended["waiting_for"], ended["next"]) == ("succeeded", [], None)
    assert ended["output"]["messages"][-1]["content"] == "Done"
    assert state(await use(desk.server, desk.key, "paying", HELLO, "ticket-7")) == ended
    assert paid(service) == [5]


async def test_questions_and_unknown_outcomes_are_shown_and_no_tool_settles_them(desk):
    async with connected(desk.server, desk.server.key("olga", "operator", tenant=desk.tenant)) as client:
        asked, lost = [state(await client.call_tool(name, LOG)) for name in ("asking", "losing")]
        for name in ("approve", "answer", "resolve"):
            with pytest.raises(MCPError, match="no tool"):
                await client.call_tool(name, {"id": asked["waiting_for"][0]["id"]})
        forged = state(await client.call_tool(ASK, {"run_id": asked["run_id"], "resume": "This"}))

    assert [(it["kind"], it["details"]) for it in asked["waiting_for"]] == [("question", {"value": "Which?"})]
    assert [(it["kind"], it["details"]["effect"]) for it in lost["waiting_for"]] == [("unknown_outcome", "doubtful")]
    assert forged == asked


async def test_an_accepted_effect_a_timer_and_a_signal_are_shown_as_what_they_are(desk):
    waiting = state(await use(desk.server, desk.key, "sleeping", LOG))

    charge, timer, signal = waits = waiting["waiting_for"]
    assert (waiting["status"], waiting["output"]) == ("waiting", None)
    assert [it["kind"] for it in waits] == ["accepted_effect", "timer", "signal"]
    assert (charge["details"]["arguments"], signal["details"]) == ({"order": "A1"}, {"name": "passport", "until": None})
    assert charge["details"]["until"] < timer["details"]["until"]


async def test_a_failed_or_cancelled_run_is_a_tool_error_with_no_traceback_even_for_an_operator(desk):
    key = desk.server.key("olga", "operator", tenant=desk.tenant)
    http, failed = desk.server.http(key), await use(desk.server, key, "failing", LOG)
    error = http.get(f"/v1/runs/{failed.structured_content['run_id']}").json()["error"]
    run_id = state(await use(desk.server, key, "asking", LOG))["run_id"]
    http.post(f"/v1/runs/{run_id}/cancel").raise_for_status()

    assert refused(failed) == (error["code"], None)
    assert "No such order" in failed.content[0].text
    assert "test_mcp.py" in error["traceback"]
    assert "test_mcp.py" not in failed.model_dump_json()
    assert refused(await use(desk.server, key, ASK, {"run_id": run_id})) == ("cancelled", None)


@in_both_eras
async def test_a_run_is_shown_only_to_those_who_may_read_it(desk, mode):
    server, statuses = desk.server, []
    run = {"run_id": state(await use(server, desk.key, "asking", LOG))["run_id"]}

    async def asked_by(name, *roles, tenant=desk.tenant):
        return await use(server, server.key(name, *roles, tenant=tenant), ASK, run, mode=mode)

    assert refused(await asked_by("alice", "operator", tenant="elsewhere")) == ("not_found", None)
    assert refused(await asked_by("carol")) == ("forbidden", None)
    assert state(await asked_by("olga", "operator"))["status"] == "waiting"
    for key in (None, "cfk_0_0"):
        with pytest.RaisesGroup(MCPError, flatten_subgroups=True):
            await use(server, key, "who", LOG, mode=mode, statuses=statuses)
    assert set(statuses) == {401}


async def test_a_revoked_key_ends_a_client_that_has_already_connected(desk):
    async with connected(desk.server, desk.key, "legacy") as client:
        state(await client.call_tool("who", LOG))
        desk.server.revoke(desk.key)
        with pytest.raises(MCPError):
            await client.call_tool("who", LOG)


@on_both_databases
async def test_a_key_names_one_run_for_each_caller(desk):
    server = desk.server
    others = server.key("carol", tenant=desk.tenant), server.key("alice", tenant=f"beside-{desk.tenant}")
    twins = await asyncio.gather(*(use(server, desk.key, "who", LOG, "k", mode=mode) for mode in [*VERSIONS] * 2))
    theirs = [await use(server, key, "who", LOG, "k") for key in others]

    assert len({state(it)["run_id"] for it in twins}) == 1
    assert len({state(it)["run_id"] for it in [*twins, *theirs]}) == 3
    # Something was done under this key, so the refusal must not say "declined".
    assert refused(await use(server, desk.key, "who", {"log": ["other"]}, "k")) == ("request_mismatch", None)
    assert len(desk.listed("runs", "id")) == 1


async def test_bad_input_is_declined_and_starts_nothing(desk):
    async with connected(desk.server, desk.key) as client:
        assert refused(await client.call_tool("who", {"gol": []}, meta={wire.KEY: "k"})) == (
            "invalid_input",
            "declined",
        )
        for key in ("", ["k"], "k" * 201):
            assert refused(await client.call_tool("who", LOG, meta={wire.KEY: key})) == ("invalid_input", "declined")
        assert refused(await client.call_tool(ASK, {})) == ("invalid_input", None)
        assert refused(await client.call_tool(ASK, {"run_id": "' OR 1=1"})) == ("not_found", None)

    assert desk.listed("runs", "id") == []


def test_bodies_have_the_limits_of_the_other_routes(desk):
    http = desk.server.http(desk.key, **ACCEPT, **{"content-type": "application/json"})

    def padded(size):
        return http.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "ping", "params": {"pad": "x" * size}})

    assert padded(limits.INPUT_BYTES).json()["result"] == {}
    assert padded(limits.BODY_BYTES).json()["code"] == "too_large"
    assert http.post("/mcp", content="[" * 100 + "]" * 100).json()["code"] == "too_deep"
    assert http.post("/mcp", content=json.dumps(LIST), headers={"content-type": "text/plain"}).status_code == 415
    assert [http.post("/mcp", content=body).status_code for body in ("", "[]")] == [400, 400]
    assert (http.get("/mcp").status_code, http.get("/mcp").headers["allow"]) == (405, "POST")


def ruled():
    auth, made = Auth(), []

    @auth.authenticate
    async def authenticate(authorization):
        name = authorization.removeprefix("Bearer ")
        return {"identity": name, "tenant": "busy" if name == "hasty" else "default"}

    @auth.on.threads
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return ctx.user.identity != "guest" and {"owner": ctx.user.identity}

    @auth.on.threads.read
    async def read(ctx, value):
        return ctx.user.identity != "blind" and {"owner": ctx.user.identity}

    @auth.on.assistants
    async def look(ctx, value):
        return ctx.user.identity not in ("blind", "guest")

    def personal(config):
        made.append(name := config["configurable"]["langgraph_auth_user"].identity)
        return pipeline(("note", lambda state: {name: made}), state=TypedDict("Theirs", {name: list}))

    return {"auth": auth, "personal": personal, ASK: pipeline(who)}


async def test_the_projects_handlers_description_prefix_and_rate_hold(serve_on, sqlite_db):
    named = {"personal": "served:personal", ASK: {"path": f"served:{ASK}", "description": "Says who calls."}}
    manifest = {"graphs": named, "http": {"mount_prefix": "/api"}}
    server, at = serve_on(sqlite_db, ruled, manifest=manifest, env={"COUNTERFOIL_RATE": "50/day"}), {"path": "/api/mcp"}
    seen, unseen = await tools_of(server, "alice", **at), await tools_of(server, "blind", **at)
    turned_away = await use(server, "guest", "personal", {"input": 1}, **at)
    ran = state(await use(server, "alice", "personal", {"alice": []}, **at))
    theirs = state(await use(server, "blind", ASK, LOG, **at))

    assert seen.keys() == unseen.keys() == {"personal", ASK, f"{ASK}_"}
    assert (seen[ASK].description, [*seen["personal"].input_schema["properties"]]) == ("Says who calls.", ["alice"])
    assert (unseen[ASK].description, unseen[ASK].input_schema) == (f"Run the graph {ASK}.", {"type": "object"})
    assert ran["output"] == {"alice": ["alice", "alice"]}  # Made for the list and for the run, and for nothing else.
    alice = server.http(authorization="Bearer alice", **ACCEPT)
    assert alice.get(f"/api/threads/{ran['thread']}").json()["metadata"]["owner"] == "alice"
    assert refused(turned_away) == ("forbidden", "declined")
    assert refused(await use(server, "blind", f"{ASK}_", {"run_id": theirs["run_id"]}, **at)) == ("forbidden", None)
    assert alice.post("/mcp", json=LIST).status_code == 404

    hasty = server.http(authorization="Bearer hasty", **ACCEPT)
    ping = {**LIST, "method": "ping"}
    assert [hasty.post("/api/mcp", json=ping).status_code for _ in range(51)] == [200] * 50 + [429]


async def test_a_slow_run_outlasts_its_call_and_its_client_and_the_queue_has_its_limit(serve_on, sqlite_db, tmp_path):
    def hold(state):
        (tmp_path / state["log"][0]).touch()
        eventually((tmp_path / "go").exists, 60)
        return {"log": ["done"]}

    limited = {"COUNTERFOIL_CONCURRENCY": "2", "COUNTERFOIL_MAX_QUEUED": "1", "COUNTERFOIL_MCP_WAIT": "1s"}
    server = serve_on(sqlite_db, lambda: pipeline(hold), env=limited)
    http = server.http(**ACCEPT)
    for mode in VERSIONS:
        async with connected(server, mode=mode) as client:
            calling = asyncio.create_task(client.call_tool("agent", {"log": [mode]}))
            await asyncio.to_thread(eventually, (tmp_path / mode).exists, 60)
            calling.cancel()
    queued = state(await use(server, None, "agent", LOG))

    assert queued["status"] == "queued"
    assert ASK in queued["next"]
    assert refused(await use(server, None, "agent", LOG, "k")) == ("queue_full", "declined")
    (tmp_path / "go").touch()
    eventually(lambda: [it["status"] for it in http.get("/v1/runs").json()["items"]] == ["succeeded"] * 3)
    assert state(await use(server, None, ASK, {"run_id": queued["run_id"]}))["output"] == {"log": ["mine", "done"]}
    for header, foreign in (("host", "shop.example"), ("origin", "https://shop.example")):
        assert http.post("/mcp", json=LIST, headers={header: foreign}).json()["code"] == f"foreign_{header}"
    assert "Traceback" not in server.log


@pytest.mark.parametrize("switch", ["disable_mcp", "disable_runs"])
def test_it_can_be_turned_off(serve_on, sqlite_db, switch):
    server = serve_on(sqlite_db, lambda: pipeline(who), manifest={"http": {switch: True}})

    assert server.http(**ACCEPT).post("/mcp", json=LIST).json()["code"] == "no_route"


def test_without_the_extra_the_server_runs_and_names_the_command(serve_on, sqlite_db):
    def build():
        for name in [*sys.modules]:
            if name.startswith(("mcp", "fastmcp", "counterfoil.server")):
                del sys.modules[name]
        sys.modules.update(dict.fromkeys(("mcp", "mcp_types", "fastmcp")))
        return pipeline(who)

    http = serve_on(sqlite_db, build).http(**ACCEPT)
    problem = http.post("/mcp", json=LIST).json()

    assert (problem["status"], problem["code"]) == (501, "missing_extra")
    assert "pip install 'fastmcp" in problem["detail"]
    assert http.post("/v1/runs", json={"input": LOG, "wait": True}).json()["status"] == "succeeded"


def test_our_client_sends_plain_messages_and_does_not_start_again_a_run_that_failed_after_an_effect(
    serve_on, sqlite_db, service, tmp_path
):
    def build():
        return pipeline(("pay", lambda _: make_refund(service, key=None)("A1", 5) and 1 / 0), state=MessagesState)

    url = f"{serve_on(sqlite_db, build).url}/mcp"
    asked = call("agent", messages=[{"role": "user", "content": "Hello"}])

    with mcp_tools({"desk": {"url": url}}, tools={"*": {"approve": False}}) as tools:
        assert len(str(tools[0].args_schema)) < 1000
        with App(agent(tools, asked, asked), tmp_path / "client.db") as app:
            run = app.start(HELLO)

    assert ([effect.status for effect in run.effects], service.count()) == (["unknown"], 1)


async def test_the_path_may_end_in_a_slash(serve_on, sqlite_db):
    server = serve_on(sqlite_db, lambda: {"who": pipeline(who)})

    assert state(await use(server, None, "who", LOG, path="/mcp/"))["status"] == "succeeded"
