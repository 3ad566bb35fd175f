"""What is wrong with a request comes back as problem+json, with the field and the cause."""

import json
import socket
import warnings

import pytest

from counterfoil.core import limits
from tests.support.agents import pipeline
from tests.support.server import refusal
from tests.support.service import eventually

JSON = {"content-type": "application/json"}
RUN = {"assistant_id": "agent", "input": {"log": []}}
HUGE = 2**70
NO_PROTOCOL = r"is not supported\. Use `runs\.stream"


def quiet():
    return pipeline(("rest", lambda state: {}))


def problem(reply):
    assert reply.headers["content-type"] == "application/problem+json", reply.text
    body = reply.json()
    assert body["status"] == reply.status_code
    return f"{body['status']} {body['code']} {body['detail']}"


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_bodies_that_cannot_be_read(serve_on, sqlite_db):
    server = serve_on(sqlite_db, quiet)
    http = server.http()

    def post(content, headers=JSON):
        return problem(http.post("/threads", content=content, headers=headers))

    megabyte = b" " * limits.MB
    assert post(megabyte * 10 + b"{}") == "413 too_large The body is larger than 10 MB."
    assert post(iter([megabyte] * 10 + [b"{}"])) == "413 too_large The body is larger than 10 MB."
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as raw:  # It is refused unread.
        raw.sendall(b"POST /threads HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert raw.recv(12) == b"HTTP/1.1 413"
    assert post(json.dumps({"metadata": {"a": "x" * 70_000}})).startswith("413 too_large The metadata is larger")
    for headers in ({}, {"content-type": "text/plain"}, {"content-type": "application/x-www-form-urlencoded"}):
        assert post("{}", headers).startswith("415 not_json Send the body as JSON")

    assert post('{"metadata": }').endswith("not valid JSON: Expecting value: line 1 column 14 (char 13)")
    assert post(b'{"thread_id": "\xff"}').startswith("422 bad_json")
    assert post("[1]").startswith("422 invalid_input body: ")
    assert post(f'{{"metadata": {nested(70)}}}').startswith("422 too_deep metadata: It is nested more than 64 levels")
    assert post(nested(100_000)).startswith("422 too_deep The body is nested")
    assert post('{"metadata": {"a": "\\ud800"}}').startswith("422 unstorable metadata: It holds text that is not valid")
    assert post('{"\\ud800": 1}').startswith("422 unstorable A field's name holds text")
    for number in ("NaN", "-Infinity", "1e999", "9" * 2000):
        assert post(f'{{"metadata": {{"a": {number}}}}}').startswith("422 unstorable metadata: It holds ")
    assert post("9" * 5000).startswith("422 bad_json")
    assert http.post("/threads/count", json={}).json() == 0

    with_mark = {"content": b'\xef\xbb\xbf{"thread_id": "marked"}'}
    reply = http.post("/threads", **with_mark, headers={"content-type": "Application/JSON; charset=utf-8"})
    assert reply.json()["thread_id"] == "marked"
    assert http.post("/threads", content=megabyte * 9 + b"{}", headers=JSON).is_success

    assert problem(http.get("/thread")).startswith("404 no_route There is no route '/thread'")
    assert problem(http.get("/threads/marked/")).startswith("404 no_route")
    wrong = http.put("/threads/marked")
    assert (problem(wrong)[:22], wrong.headers["allow"]) == ("405 method_not_allowed", "GET, PATCH, DELETE")
    assert "Traceback" not in server.log


def test_fields_that_cannot_be_used(serve):
    server = serve(quiet)
    http = server.http()
    http.post("/threads/t/runs/wait", json={**RUN, "if_not_exists": "create"})
    item = {"namespace": ["a"], "key": "k", "value": {}}
    wrong = [
        ("limit", "POST /threads/search", {"limit": 1001}),
        ("limit", "POST /assistants/search", {"limit": 0}),
        ("limit", "POST /store/items/search", {"limit": HUGE}),
        ("limit", "GET /v1/runs?limit=1001", None),
        ("limit", "GET /threads/t/runs?limit=ten", None),
        ("offset", "POST /threads/search", {"offset": HUGE}),
        ("cursor", "GET /v1/runs?cursor=nonsense", None),
        ("cursor", f"GET /v1/events?thread=t&cursor={HUGE}", None),
        ("status", "GET /v1/runs?status=asleep", None),
        ("thread", "GET /v1/events", None),
        ("thread", "GET /v1/runs?thread=%00", None),
        ("thread_id", "POST /threads", {"thread_id": "a\0"}),
        ("thread_id", "POST /threads", {"thread_id": "a/b"}),
        ("thread_id", "GET /threads/a%00", None),
        ("thread_id", f"GET /threads/{'x' * 201}", None),
        ("ids.0", "POST /threads/search", {"ids": ["\0"]}),
        ("ttl.ttl", "POST /threads", {"ttl": {"ttl": 1e300}}),
        ("ttl.ttl", "POST /threads", {"ttl": {"ttl": 10**400}}),
        ("select", "POST /threads/search", {"select": ["colour"]}),
        ("extract.a", "POST /threads/search", {"extract": {"a": "values..log"}}),
        ("name", "POST /assistants", {"graph_id": "agent", "name": "\0"}),
        ("config.recursion_limit", "POST /assistants", {"graph_id": "agent", "config": {"recursion_limit": HUGE}}),
        ("namespace", "PUT /store/items", {**item, "namespace": ["a.b"]}),
        ("namespace", "PUT /store/items", {**item, "namespace": []}),
        ("value", "PUT /store/items", {**item, "value": [1]}),
        ("colour", "POST /v1/runs", {"input": {}, "colour": "red"}),
        ("input", "POST /v1/runs", {}),
        ("input", "POST /v1/runs", {"input": None}),
    ]
    for field, route, body in wrong:
        said = problem(http.request(*route.split(), json=body))
        assert said.startswith(f"422 invalid_input {field}: "), (route, said)
    assert http.post("/threads/search", json={"limit": 0, "status": "odd"}).json()["errors"] == [
        {"field": "limit", "cause": "Input should be greater than or equal to 1"},
        {"field": "status", "cause": "Input should be 'idle', 'busy', 'interrupted' or 'error'"},
    ]
    assert "NUL" in problem(http.put("/store/items", json={**item, "key": "\0"}))
    assert problem(http.post("/assistants/agent/latest", json={"version": HUGE})).startswith("404")
    assert http.get(f"/v1/events?thread=t&cursor={2**62}").json()["items"] == []

    odd = {"nul\0": "a\0b", "huge": HUGE, "emoji": "\N{BANKNOTE WITH EURO SIGN}"}  # These can be kept, so they are.
    assert http.post("/threads", json={"metadata": odd}).json()["metadata"] == odd
    assert http.post("/threads/count", json={"metadata": odd}).json() == 1
    made = http.post("/assistants", json={"graph_id": "agent", "metadata": odd, "description": "\0"}).json()
    assert made["metadata"] == odd
    assert http.put("/store/items", json={**item, "value": odd}).is_success
    assert http.post("/store/items/search", json={"filter": odd}).json()["items"][0]["value"] == odd
    run = http.post("/v1/runs", json={"input": {"log": ["a\0b"]}, "wait": True}).json()
    assert run["output"] == {"log": ["a\0b"]}
    for body in ({"input": {"log": [HUGE]}}, {"input": {}, "context": odd}, {"input": {}, "config": {"metadata": odd}}):
        assert http.post("/v1/runs", json={**body, "wait": True}).status_code in (200, 422)
    assert "Traceback" not in server.log


def test_each_tenant_has_its_own_rate(serve_on, sqlite_db):
    server = serve_on(sqlite_db, quiet, env={"COUNTERFOIL_RATE": "3/hour"})
    alice, bob, other = (server.http(server.key(name, tenant=tenant)) for name, tenant in ("a1", "b1", "a2"))
    assert [server.http().get("/v1/me").status_code for _ in range(4)] == [401] * 4  # These use up nobody's.

    assert [it.post("/threads").status_code for it in (alice, bob, alice, alice, bob)] == [200, 200, 200, 429, 429]

    refused = alice.get("/v1/me")
    assert problem(refused).startswith("429 rate_limited This tenant has passed its rate of requests, 3 per 1 hour.")
    assert 1 <= int(refused.headers["retry-after"]) <= 3600
    assert other.get("/v1/me").status_code == alice.get("/ok").status_code == 200


def test_each_tenant_has_its_own_queue(serve, service):
    def hold(state):
        service.signal("running")
        service.wait("go")
        return {"log": [service.send("ran")]}

    server = serve(lambda: pipeline(hold), env={"COUNTERFOIL_MAX_QUEUED": "2", "COUNTERFOIL_CONCURRENCY": "1"})
    alice, other = server.http(server.key("alice")), server.http(server.key("alice", tenant="other"))
    alice.post("/runs", json=RUN).raise_for_status()
    service.wait("running")
    keyed = {"json": {"input": {}}, "headers": {"idempotency-key": "k"}}
    assert alice.post("/runs/batch", json=[RUN] * 3).status_code == 429
    assert alice.post("/v1/runs", **keyed).is_success
    assert alice.post("/runs", json=RUN).is_success

    for refused in (alice.post("/runs/stream", json=RUN), alice.post("/v1/runs", json={"input": {}})):
        assert problem(refused).startswith("429 queue_full This tenant already has 2 runs waiting")
        assert refused.headers["retry-after"] == "5"
    assert alice.post("/v1/runs", **keyed).is_success  # A repeat adds nothing.
    assert other.post("/runs", json=RUN).is_success

    service.signal("go")
    eventually(lambda: service.count() == 4)
    assert alice.post("/runs/wait", json=RUN).json() == {"log": [{"number": 5}]}


def test_what_is_not_supported_says_so(serve_on, sqlite_db):
    server = serve_on(sqlite_db, quiet)
    sdk = server.sdk()
    sdk.runs.wait("t", "agent", input={}, interrupt_before=["rest"], if_not_exists="create")

    for transport in ("sse", "websocket"):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            starting, following = (
                sdk.threads.stream(it, assistant_id="agent", transport=transport) for it in (None, "t")
            )
        with starting, pytest.raises(RuntimeError, match=NO_PROTOCOL):
            starting.run.start(input=RUN["input"])
        with following, pytest.raises(Exception, match=NO_PROTOCOL):
            _ = following.output

    steps = [{"updates": [{"values": None, "as_node": "rest", "command": {"goto": "rest"}}]}]
    assert refusal(sdk.threads.create, graph_id="agent", supersteps=steps)["code"] == "not_supported"
    assert sdk.threads.count() == 1
    assert "Traceback" not in server.log
