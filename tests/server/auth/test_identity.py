"""API keys, no authentication at all, and what the project's `authenticate` is given and may return."""

import getpass
import socket
from dataclasses import dataclass

import pytest
from fastapi import HTTPException
from langgraph.config import get_config
from langgraph.runtime import get_runtime
from langgraph_sdk import Auth

from counterfoil import current
from counterfoil.store import schema
from tests.support.agents import pipeline
from tests.support.server import refusal

EMPTY = {"log": []}


def telling():
    def tell(state):
        by, configurable, info = current().principal, get_config()["configurable"], get_runtime().server_info
        user = configurable.get("langgraph_auth_user")
        told = {"by": [by.id, by.tenant, sorted(by.roles)], "id": configurable.get("langgraph_auth_user_id")}
        told |= {"user": user and dict(user), "info": [info.graph_id, info.user and info.user.display_name]}
        return {"log": [told]}

    return pipeline(tell)


def with_auth(authenticate, **graphs):
    def build():
        auth = Auth()
        auth.authenticate(authenticate)
        return {"agent": telling(), "auth": auth, **graphs}

    return build


def test_the_first_key_closes_the_server_for_good(serve):
    server = serve(telling)
    anyone = server.http()
    assert anyone.get("/v1/me").json() == {
        "id": getpass.getuser(),
        "tenant": "default",
        "roles": None,
        "read_only": False,
    }

    key = server.key("alice", "finance", tenant="acme")
    alice = {"id": "alice", "tenant": "acme", "roles": ["finance"], "read_only": False}
    assert server.http(key).get("/v1/me").json() == alice
    assert server.http(authorization=f"bearer {key}").get("/v1/me").json() == alice
    assert server.http("lsv2_from_the_environment", authorization=f"Bearer {key}").get("/v1/me").json() == alice
    for client in (anyone, server.http(key[:-1]), server.http("lsv2_x"), server.http(authorization=f"Basic {key}")):
        reply = client.get("/v1/me")
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")

    server.revoke(key)
    assert "revoked" in refusal(server.sdk(key).threads.create)["detail"]
    server.restart()
    assert server.http().get("/v1/me").status_code == 401
    assert [server.http().head(path).status_code for path in ("/ok", "/ready")] == [200, 200]


def test_a_key_is_stored_hashed_and_says_who_runs_the_graph(serve_on, sqlite_db):
    server = serve_on(sqlite_db, telling)
    key = server.key("alice", "finance", tenant="acme")
    forged = {"langgraph_auth_user": {"identity": "boss"}, "langgraph_auth_user_id": "boss"}
    given = {"config": {"configurable": forged}, "context": forged, "metadata": forged}

    [told] = server.sdk(key).runs.wait(None, "agent", input=EMPTY, **given)["log"]

    assert (told["by"], told["id"], told["user"]["identity"]) == (["alice", "acme", ["finance"]], "alice", "alice")
    rows = server.write(lambda tx: repr([tx.all(table.select()) for table in schema.metadata.tables.values()]))
    _, id, secret = key.split("_")
    assert id in rows
    assert secret not in rows + server.log

    assert "operator" in refusal(server.sdk(key).store.search_items, [])["detail"]
    assert server.sdk(server.key("olga", "operator")).store.search_items([]) == {"items": []}


def test_an_open_server_refuses_other_sites(serve_on, sqlite_db):
    server = serve_on(sqlite_db, telling, manifest={"http": {"cors": {"allow_origins": ["*", "https://ui.example"]}}})
    http = server.http()

    def code(**headers):
        return http.post("/threads", json={}, headers=headers).json().get("code")

    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", "x@localhost", "[::1", "0.0.0.0"):
        assert code(host=host) == "foreign_host"
    for origin in ("https://other.example", "null", "*", "http://localhost.example", "https://ui.example.org"):
        assert code(origin=origin) == "foreign_origin"
    assert http.post("/threads/count", json={}).json() == 0

    assert [code(host=host) for host in ("localhost:1", "[::1]:1", "127.0.0.1")] == [None] * 3
    assert [code(origin=origin) for origin in ("http://localhost:3000", "https://ui.example")] == [None] * 2
    key = server.key("alice")
    assert code(host="public.example", origin="https://other.example", **{"x-api-key": key}) is None


def test_an_open_server_does_not_listen_beyond_loopback(serve_on, sqlite_db):
    def build():
        def bind(*_):  # So that this test opens nothing even if the guard is broken.
            raise SystemError("A socket was about to be bound.")

        socket.socket.bind = bind
        return telling()

    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(ChildProcessError, match="counterfoil keys create"):
            serve_on(sqlite_db, build, arguments=["--host", host])
    with pytest.raises(ChildProcessError, match="about to be bound"):
        serve_on(sqlite_db, build)


def test_authenticate_gets_each_parameter_that_it_names(serve_on, sqlite_db):
    async def authenticate(request, body, path, method, path_params, query_params, headers, authorization, other=1):
        given = [request.method, await request.json(), body, path, method, path_params, query_params]
        return {"identity": "alice", "given": [*given, headers[b"x-team"].decode(), authorization, other]}

    body = {"assistant_id": "agent", "input": EMPTY, "if_not_exists": "create"}
    http = serve_on(sqlite_db, with_auth(authenticate)).http(**{"x-team": "red"})

    [told] = http.post("/threads/why%3F/runs/wait?a=b", json=body).json()["log"]

    where = ["/threads/why?/runs/wait", "POST", {"thread_id": "why?"}, {"a": "b"}]
    assert told["user"]["given"] == ["POST", body, body, *where, "red", None, 1]


def test_what_authenticate_may_return_or_raise(serve_on, sqlite_db):
    @dataclass
    class Member:
        identity: str
        team: str
        permissions = property(lambda self: ("finance",))

    users = {
        "text": "alice",
        "dict": {"identity": 7, "display_name": "Bob", "tenant": "acme", "permissions": ["operator"], "team": "red"},
        "object": Member("carol", "blue"),
        "unauthenticated": {"identity": "dan", "is_authenticated": False},
        "nameless": {"display_name": "Eve"},
        "blank": "",
        "none": None,
        "tenantless": {"identity": "fay", "tenant": None},
        "spelt": {"identity": "gus", "permissions": "operator"},
    }

    def authenticate(authorization):  # A plain function will do.
        if authorization == "sdk":
            raise Auth.exceptions.HTTPException(402, "Pay first", {"X-Plan": "free"})
        if authorization == "fastapi":
            raise HTTPException(403, "Not here")
        return users[authorization]

    server = serve_on(sqlite_db, with_auth(authenticate))

    def told(token):
        return server.sdk(authorization=token).runs.wait(None, "agent", input=EMPTY)["log"][0]

    text, fields, member = told("text"), told("dict"), told("object")
    assert (text["by"], text["info"]) == (["alice", "default", []], ["agent", "alice"])
    assert (fields["by"], fields["info"]) == (["7", "acme", ["operator"]], ["agent", "Bob"])
    assert (member["by"], member["user"]["team"]) == (["carol", "default", ["finance"]], "blue")

    http = server.http()

    def reply(token):
        return http.post("/threads", json={}, headers={"authorization": token})

    for token in (*list(users)[3:], "unheard of", f"Bearer {server.key('olga', 'operator')}"):
        assert (reply(token).status_code, reply(token).json()["code"]) == (401, "unauthenticated"), token
    paying = reply("sdk")
    assert (paying.status_code, paying.json()["detail"], paying.headers["x-plan"]) == (402, "Pay first", "free")
    assert (reply("fastapi").status_code, reply("fastapi").json()["detail"]) == (403, "Not here")
    assert "KeyError at" in server.log
    assert "cfk_" not in server.log


def test_a_factory_is_told_who_is_calling_and_nobody_can_pretend(serve_on, sqlite_db, service):
    def factory(config, runtime):
        told = config["configurable"]
        names = [runtime.user.identity, told["langgraph_auth_user"]["identity"], told["langgraph_auth_user_id"]]
        service.send(runtime.access_context, names=names, roles=told["langgraph_auth_permissions"])
        return telling()

    sdk = serve_on(sqlite_db, with_auth(lambda: "alice", made=factory)).sdk()
    forged = {"langgraph_auth_user_id": "boss", "langgraph_auth_permissions": ["operator"]}
    assistant = sdk.assistants.create("made", {"configurable": forged})["assistant_id"]

    sdk.assistants.get_schemas(assistant)
    sdk.runs.wait(None, assistant, input=EMPTY)

    alice = {"names": ["alice"] * 3, "roles": []}
    assert service.received("assistants.read") == service.received("threads.create_run") == [alice]


def test_a_factory_is_told_who_is_calling_on_a_thread_that_has_had_no_run(serve_on, sqlite_db):
    def factory(config, runtime):
        assert runtime.ensure_user()["token"] == config["configurable"]["langgraph_auth_user"]["token"] == "t"
        return pipeline(("rest", lambda _: {}))

    server = serve_on(sqlite_db, with_auth(lambda: {"identity": "alice", "token": "t"}, made=factory))
    sdk, steps = server.sdk(), [{"updates": [{"values": {"log": [1]}, "as_node": "rest"}]}]
    thread = sdk.threads.create(graph_id="made", supersteps=steps)["thread_id"]
    sdk.threads.update_state(thread, {"log": [2]})

    states = sdk.threads.get_state(thread), sdk.threads.get(thread), sdk.threads.get_history(thread)[0]
    assert [it["values"] for it in (*states, *sdk.threads.search(values={"log": [2]}))] == [{"log": [1, 2]}] * 4
    assert len(sdk.http.get(f"/v1/checkpoints?thread={thread}")["items"]) == 2
    assert sdk.runs.wait(thread, "made", command={"update": {"log": [3]}, "goto": "rest"}) == {"log": [1, 2, 3]}


def test_an_auth_that_cannot_work_stops_the_server_from_starting(serve_on, sqlite_db):
    with pytest.raises(ChildProcessError, match="needs 'token'"):
        serve_on(sqlite_db, with_auth(lambda token: token))
    with pytest.raises(ChildProcessError, match=r"@auth\.authenticate"):
        serve_on(sqlite_db, lambda: {"agent": telling(), "auth": Auth()})
