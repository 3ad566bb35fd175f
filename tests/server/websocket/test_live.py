"""The WebSocket, from a client that knows only its messages."""

import importlib
import json
from typing import Generic, TypeVar

import pytest
from chanx.client_generator.generator import ClientGenerator
from langgraph.types import interrupt
from langgraph_sdk import Auth
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus

from counterfoil import App, InvalidInput, Progress, progress
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund

T = TypeVar("T")
HI = {"messages": ["Hi"]}


def desk(service):
    def build():
        class Searching(Progress):
            query: str

        class Page(Progress, Generic[T]):
            first: T

        class Opaque(Progress, arbitrary_types_allowed=True):
            view: memoryview

        def garble(_):
            raise ValueError("No file \udcff")

        def search(_):
            progress(Page[int](first=1))
            progress(Searching(query="lamps"))
            progress("Found one")

        refund = make_refund(service, key=None, approve=True)
        deep = pipeline(
            ("outer", pipeline(("inner", pipeline(search)))), ("ask", lambda _: {"log": [interrupt("Which?")]})
        )
        chat = agent([refund], call("refund", order="A1", cents=50), "It is on its way")
        return {"agent": chat, "deep": deep, "garbled": pipeline(garble)}

    return build


def test_a_run_from_start_to_end_and_again_from_any_cursor(serve, service, join):
    server = serve(desk(service))
    client = join(server)
    run = client.ask("start", graph="agent", input=HI, request_id="one", traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
    client.ask("subscribe", thread=run["thread"])
    approval = client.until("approval", change="requested")["approval"]
    client.until("run", status="waiting")

    assert client.ask("approve", id=approval["id"], reason="Fine")["run_id"] == run["run_id"]
    assert client.ask("approve", id=approval["id"])["status"] == 409
    assert client.until("run_ended")["status"] == "succeeded"
    assert (approval["arguments"], run["trace_id"], service.count()) == ({"order": "A1", "cents": 50}, "ab" * 16, 1)
    assert client.ask("start", graph="agent", input=HI, request_id="one")["run_id"] == run["run_id"]
    seen = [(it["action"], it["payload"]) for it in client.pushed]
    assert "".join(it["text"] for action, it in seen if action == "token") == "It is on its way"
    assert [it["change"] for action, it in seen if action == "effect"] == ["proposed", "started", "committed"]
    record = [it["seq"] for action, it in seen if action != "token"]
    assert record == list(range(1, len(record) + 1))
    for at in range(len(seen) - 1):
        token = max((it["number"] for action, it in seen[: at + 1] if action == "token"), default=0)
        client.pushed.clear()
        client.ask("subscribe", thread=run["thread"], cursor=seen[at][1]["seq"], after_token=token)
        client.until("run_ended")
        assert [(it["action"], it["payload"]["seq"]) for it in client.pushed] == [
            (a, it["seq"]) for a, it in seen[at + 1 :]
        ]


def test_progress_from_a_subgraph_questions_rejections_and_the_inbox(serve_on, sqlite_db, service, join):
    client = join(serve_on(sqlite_db, desk(service), env={"DJANGO_SETTINGS_MODULE": "shop.settings"}))
    client.ask("watch_inbox")
    client.until("inbox_changed")
    client.pushed.clear()
    client.ask("subscribe", thread=client.ask("start", graph="deep", input={"log": []})["thread"])

    report = client.until("progress.Searching")
    assert (report["node"], report["value"]) == ("outer/inner/search", {"query": "lamps"})
    assert client.until("progress.Note")["value"] == {"text": "Found one"}
    assert client.until("progress.Page")["value"] == {"first": 1}
    client.until("inbox_changed")
    client.ask("answer", id=client.until("question")["question"]["id"], value="That one")
    client.until("run_ended", status="succeeded")

    for verb, ending in (("reject", "succeeded"), ("cancel", "cancelled")):
        run = client.ask("start", graph="agent", input=HI)
        client.ask("subscribe", thread=run["thread"])
        approval = client.until("approval", thread=run["thread"])["approval"]
        client.ask(verb, id=approval["id"] if verb == "reject" else run["run_id"])
        assert (client.until("run_ended", thread=run["thread"])["status"], service.count()) == (ending, 0)

    client.ask("subscribe", thread=client.ask("start", graph="garbled", input={"log": []})["thread"])
    assert client.until("run_ended", status="failed")["message"] == "ValueError: No file ?"
    assert client.ask("subscribe", thread=run["thread"], cursor=1000)["code"] == "unknown_cursor"


def test_an_operator_resolves_an_unknown_effect_and_the_thread_hears_who(serve, service, join):
    def build():
        doubtful = make_refund(service, then=lambda: 1 / 0)
        return pipeline(("pay", lambda _: {"log": [doubtful("A", 5)]}))

    server = serve(build)
    owner, operator = join(server, server.key("alice")), join(server, server.key("olga", "operator"))
    owner.ask("subscribe", thread=owner.ask("start", input={"log": []})["thread"])
    unknown = owner.until("effect", change="unknown")
    finding = {"id": unknown["effect_id"], "outcome": "applied", "result": {"number": 1}}

    assert owner.ask("resolve", **finding)["status"] == 403
    assert operator.ask("resolve", **finding | {"outcome": "never_applied"})["status"] == 422
    assert operator.ask("resolve", **finding)["run_id"] == unknown["run_id"]

    assert (unknown["by"], owner.until("effect", change="committed")["by"]) == (None, "olga")
    assert owner.until("run_ended")["status"] == "succeeded"
    assert (operator.ask("resolve", **finding)["code"], service.count()) == ("not_unknown", 1)


def test_the_models_that_chanx_generates_take_every_message(serve_on, sqlite_db, service, join, tmp_path, monkeypatch):
    server = serve_on(sqlite_db, desk(service))
    client = join(server)
    client.ask("subscribe", thread=client.ask("start", graph="agent", input=HI)["thread"])
    client.ask("approve", id=client.until("approval")["approval"]["id"])
    client.until("run_ended")
    (tmp_path / "asyncapi.json").write_text(server.http().get("/asyncapi.json").text)

    ClientGenerator(str(tmp_path / "asyncapi.json"), str(tmp_path / "generated_client")).generate()

    monkeypatch.syspath_prepend(tmp_path)
    incoming = TypeAdapter(importlib.import_module("generated_client.live.messages").IncomingMessage)
    assert [incoming.validate_python(it).action for it in client.pushed] == [it["action"] for it in client.pushed]


def test_a_malformed_message_gets_a_typed_error_and_the_connection_lives(serve_on, sqlite_db, service, join):
    server = serve_on(sqlite_db, desk(service))
    client = join(server)
    frames = [
        *(b"\x00", "", "{", "[]", "null", '"hello"', "[" * 100_000, '{"action": {}}', '{"action": "fly", "ref": 1}'),
        *('{"action": "approve"}', '{"action": "hello", "topic": "x"}', '{"action": "hello", "ref": "\\ud800"}'),
        '{"action": "subscribe", "payload": {"thread": "a\\u0000", "cursor": -1}}',
        '{"action": "start", "payload": {"graph": "agent", "input": {"x": NaN}, "by": "root"}}',
    ]

    for frame in frames:
        client.socket.send(frame)
        reply = client.reply()
        assert (reply["action"], reply["payload"]["status"]) == ("refused", 422), frame[:80]

    assert client.ask("start", graph="agent", input={"messages": ["Half an emoji: \ud83d"]})["status"] == 422
    assert client.ask("cancel", id="x" * 201)["errors"][0]["field"] == "payload.id"
    assert client.ask("subscribe", thread="nothing")["code"] == "not_found"
    with pytest.raises(ConnectionClosed):
        client.socket.send(" " * 11_000_000), client.take()
    assert (len(server.log.splitlines()), server.http().get("/v1/runs").json()["items"]) == (2, [])


def test_it_has_the_keys_tenants_and_rate_of_the_routes(serve_on, sqlite_db, service, join):
    server = serve_on(sqlite_db, desk(service), env={"COUNTERFOIL_RATE": "20/hour"})
    keys = server.key("alice"), server.key("carol"), server.key("alice", "operator", tenant="elsewhere")
    owner, colleague = (join(server, key) for key in keys[:2])
    stranger = join(server, additional_headers={"X-Api-Key": keys[2]})
    run = owner.ask("start", graph="agent", input=HI)
    owner.ask("subscribe", thread=run["thread"])
    approval = owner.until("approval")["approval"]["id"]
    tries = {"subscribe": {"thread": run["thread"]}, "approve": {"id": approval}, "cancel": {"id": run["run_id"]}}

    for client, status in ((colleague, 403), (stranger, 404)):
        assert [client.ask(action, **given)["status"] for action, given in tries.items()] == [status] * 3
    nobody = join(server)
    assert (nobody.ask("approve", id=approval)["status"], nobody.close_code()) == (401, 4401)
    assert join(server, "cf_guess").me["status"] == 401
    assert owner.ask("hello", token=keys[1])["code"] == "other_user"
    assert [stranger.ask("hello", token=None).get("status") for _ in range(18)][-2:] == [None, 429]

    server.revoke(keys[0])
    assert (owner.reply()["payload"]["status"], owner.close_code(), service.count()) == (401, 4401, 0)


def test_a_projects_auth_rules_it_and_no_other_origin_gets_to_use_its_cookies(serve_on, sqlite_db, service, join):
    def build():
        auth = Auth()

        @auth.authenticate
        async def authenticate(headers, request, path_params):
            if headers[b"cookie"] == b"reader" and request.method != "GET":
                seen = [request.url.path, path_params, await request.json()]
                raise Auth.exceptions.HTTPException(403, json.dumps(seen))
            return headers[b"cookie"].decode()

        @auth.on.threads.read
        async def forbid(ctx, value):
            return False

        return {**desk(service)(), "auth": auth}

    http = {"mount_prefix": "/api", "cors": {"allow_origins": ["*", "https://shop.example"]}}
    server = serve_on(sqlite_db, build, manifest={"http": http})

    def joined(origin, query=""):
        return join(server, prefix="/api", query=query, origin=origin, additional_headers={"Cookie": "alice"})

    for origin, query, status in (("https://evil.example", "", 403), ("null", "", 403), (None, "?key=1", 422)):
        with pytest.raises(InvalidStatus, match=f"HTTP {status}"):
            joined(origin, query)
    for client in map(joined, ("https://shop.example", server.url)):
        assert client.ask("subscribe", thread=client.ask("start", graph="agent", input=HI)["thread"])["status"] == 403
    reader = join(server, prefix="/api", additional_headers={"Cookie": "reader"})
    assert reader.ask("hello", token=None)["id"] == "reader"
    assert reader.ask("start", graph="agent", input=HI)["status"] == 403
    shown = json.loads(reader.ask("approve", id="a1", reason="Fine")["detail"])
    assert shown == ["/api/v1/approvals/a1/approve", {"id": "a1"}, {"reason": "Fine"}]


def test_a_server_with_no_keys_refuses_other_origins(serve_on, sqlite_db, service, join):
    with pytest.raises(InvalidStatus, match="HTTP 403"):
        join(serve_on(sqlite_db, desk(service)), origin="https://evil.example")


def test_progress_is_checked_in_a_run_and_out_of_one(sqlite_db):
    progress("Nobody hears this")
    for given, words in (({"done": 1}, "subclass of Progress"), ("x" * 20_000, "larger than")):
        with pytest.raises(InvalidInput, match=words):
            progress(given)
    with pytest.raises(InvalidInput, match="already has a Progress type"):
        type("Note", (Progress,), {"__module__": "shop"})
    with App(pipeline(("work", lambda _: progress("Half"))), sqlite_db) as app:
        events = app.events(app.start({"log": []}).thread)

    assert [it.data for it in events if it.kind == "progress"] == [
        {"type": "Note", "node": "work", "value": {"text": "Half"}}
    ]
