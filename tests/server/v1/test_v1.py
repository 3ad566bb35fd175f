"""Our own routes. Every reply here is also checked against the server's OpenAPI document."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import pytest
from jsonschema import Draft202012Validator
from langgraph.types import interrupt
from starlette.routing import compile_path

from counterfoil import current
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import HELLO
from tests.support.service import eventually


def graphs(service):
    def doubt():
        if service.first_time(current().run_id):
            raise TimeoutError

    large = make_refund(service, approve=True, role="finance", name="large")
    small, doubtful = make_refund(service, name="small"), make_refund(service, then=doubt, name="doubtful")

    def paying(effect):
        return pipeline(("pay", lambda state: {"log": [effect(state["log"][0], 5)]}))

    def ask(state):
        return {"log": [interrupt({"text": "Which?"})]}

    def stumble(state):
        if service.first_time("stumble"):
            raise ValueError("Not yet.")
        return {"log": ["up"]}

    return {
        "large": paying(large),
        "small": paying(small),
        "doubtful": paying(doubtful),
        "asking": pipeline(ask),
        "stumbling": pipeline(stumble),
        "made": lambda config: paying(large),
        "agent": agent([make_refund(service, approve=True)], call("refund", order="A", cents=5)),
    }


class Client:
    def __init__(self, server, *user):
        self.http = server.http(server.key(*user))
        self._document = self.http.get("/openapi.json").json()

    def get(self, path, expect=200, **query):
        return self._checked("get", path, expect, params={name: it for name, it in query.items() if it is not None})

    def post(self, path, expect=200, key=None, **body):
        return self._checked("post", path, expect, json=body or None, headers={"idempotency-key": key} if key else {})

    def start(self, graph, *log, **options):
        return self.post("/runs", graph=graph, input={"log": log}, **{"wait": True, **options})

    def all(self, path, between=lambda: None, **query):
        page = self.get(path, **query)
        yield from page["items"]
        while page["next"] is not None:
            between()
            page = self.get(path, cursor=page["next"], **query)
            yield from page["items"]

    def _checked(self, method, path, expect, **request):
        reply = self.http.request(method, f"/v1{path}", **request)
        assert reply.status_code == expect, reply.text
        [route] = (it for name, it in self._document["paths"].items() if compile_path(name)[0].match(f"/v1{path}"))
        content = route[method]["responses"]["200" if reply.is_success else "4XX"]["content"]
        schema = {**content[reply.headers["content-type"]]["schema"], "components": self._document["components"]}
        assert "$ref" in schema
        Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(reply.json())
        return reply.json()


@pytest.fixture
def server(serve, service):
    return serve(partial(graphs, service))


@pytest.fixture
def alice(server):
    return Client(server, "alice")


def ids(found):
    return [it["id"] for it in found]


def test_approving_and_rejecting(server, alice, service):
    bob = Client(server, "bob", "finance")
    assert bob.get("/me") == {"id": "bob", "tenant": "default", "roles": ["finance"], "read_only": False}
    assert "large, small" in alice.post("/runs", 422, input={})["detail"]
    runs = [alice.start(graph, order) for graph, order in (("made", "A"), ("large", "B"), ("large", "C"))]
    first, second, third = (run["approvals"][0] for run in runs)
    assert (runs[0]["status"], first["arguments"]) == ("waiting", {"order": "A", "cents": 5})
    assert bob.get("/approvals", status="pending")["items"] == [third, second, first]
    assert bob.get(f"/approvals/{first['id']}") == first
    assert (bob.get("/runs")["items"], bob.get(f"/runs/{runs[0]['id']}")["limited"]) == ([], True)
    assert "finance" in alice.post(f"/approvals/{first['id']}/approve", 403)["detail"]
    server.restart()  # The new process has not called the factory.

    done = bob.post(f"/approvals/{first['id']}/approve", wait=True, reason="Fine")
    assert (done["status"], done["output"]) == ("succeeded", None)
    hidden = {"output": {"log": ["A", {"number": 1}]}, "request": runs[0]["request"], "limited": False}
    assert alice.get(f"/runs/{done['id']}") == {**done, **hidden}
    assert alice.get(f"/effects/{first['effect_id']}") == done["effects"][0]
    assert ids(alice.get("/effects", status="committed")["items"]) == [first["effect_id"]]
    used = alice.get(f"/approvals/{first['id']}")
    assert (used["status"], used["decided_by"], used["reason"]) == ("used", "bob", "Fine")
    assert bob.post(f"/approvals/{first['id']}/reject", 409)["code"] == "already_decided"

    bob.post(f"/approvals/{second['id']}/reject")
    eventually(lambda: alice.get(f"/runs/{runs[1]['id']}")["status"] == "failed")
    assert alice.post(f"/runs/{runs[2]['id']}/cancel")["status"] == "cancelled"
    assert bob.post(f"/approvals/{third['id']}/approve", 409)["code"] == "approval_void"
    assert service.received() == [first["arguments"]]
    assert alice.get("/runs/" + "0" * 32, 404)["code"] == alice.get("/effects/x", 404)["code"] == "not_found"


def test_answering_retrying_and_resolving(server, alice, service):
    olga = Client(server, "olga", "operator")
    [question] = alice.start("asking")["questions"]
    assert alice.get("/questions")["items"] == [question]
    assert alice.get(f"/questions/{question['id']}").items() > question.items()
    assert alice.post(f"/questions/{question['id']}/answer", value=[1], wait=True)["output"] == {"log": [[1]]}
    alice.post(f"/questions/{question['id']}/answer", 409, value=[2])
    assert alice.get("/questions")["items"] == []
    answered = {**question, "status": "answered", "answer": [1], "answered_by": "alice"}
    assert alice.get("/questions", status="answered")["items"] == [answered]

    failed = alice.start("stumbling")
    assert (failed["status"], failed["error"]["traceback"]) == ("failed", None)
    assert "in stumble" in olga.get(f"/runs/{failed['id']}")["error"]["traceback"]
    assert "in stumble" not in json.dumps([alice.get("/runs"), alice.get("/events", thread=failed["thread"])])
    assert alice.post(f"/runs/{failed['id']}/retry", wait=True)["output"] == {"log": ["up"]}
    alice.post(f"/runs/{failed['id']}/retry", 409)

    paths = [f"/effects/{alice.start('doubtful', order)['effects'][0]['id']}/resolve" for order in "ABC"]
    assert len(olga.get("/effects", status="unknown")["items"]) == 3
    alice.post(paths[0], 403, outcome="never_applied")
    assert olga.post(paths[0], 422, outcome="never_applied", result={})["detail"].startswith("result: ")
    olga.post(paths[0], 422, outcome="applied", result="not a dict")
    applied = olga.post(paths[0], outcome="applied", result={"number": 77}, wait=True)
    again = olga.post(paths[1], outcome="never_applied", reason="I asked them", wait=True)
    declined = olga.post(paths[2], outcome="declined", message="Card closed", wait=True)
    assert (applied["output"]["log"], again["output"]["log"]) == (["A", {"number": 77}], ["B", {"number": 4}])
    assert declined["effects"][0]["error"]["message"] == "Card closed"
    assert olga.post(paths[0], 409, outcome="never_applied")["code"] == "not_unknown"
    assert [it["order"] for it in service.received()] == ["A", "B", "C", "B"]


def test_an_idempotency_key(server, alice, service):
    for order, thread in (("A", None), ("B", "named")):
        with ThreadPoolExecutor(8) as pool:
            twins = [pool.submit(alice.start, "small", order, key=order, thread=thread) for _ in range(8)]
        [(_, status)] = {(it.result()["id"], it.result()["status"]) for it in twins}
        assert status == "succeeded"
    server.restart()

    run = alice.start("small", "B", key="B", thread="named", wait=False)
    assert (run, run["request_id"]) == (twins[0].result(), "B")
    bob = Client(server, "bob")
    for client, graph, order, options in (
        (alice, "small", "C", {}),
        (alice, "large", "A", {}),
        (alice, "small", "A", {"thread": "named"}),
        (alice, "small", "A", {"context": {"a": 1}}),
        (bob, "small", "A", {}),
    ):
        assert client.start(graph, order, key="A", expect=409, **options)["code"] == "request_mismatch"
    assert len(alice.get("/runs")["items"]) == alice.http.post("/threads/count", json={}).json() == 2
    assert service.count() == 2


def test_a_config_means_what_it_does_to_the_library(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, partial(graphs, service))
    alice, named = Client(server, "alice"), {"configurable": {"thread_id": "t"}}

    assert alice.start("small", "A", config=named)["thread"] == "t"
    assert alice.start("small", "B", config=named, thread="t")["output"]["log"][::2] == ["A", "B"]
    assert "different threads" in alice.start("small", "C", config=named, thread="u", expect=422)["detail"]
    Client(server, "bob").start("small", "C", config=named, expect=403)
    assert "fork" in alice.start("small", "C", config={"configurable": {"checkpoint_id": "1"}}, expect=422)["detail"]
    assert alice.start("small", "C", config={"thread_id": "t"}, expect=422)["errors"][0]["field"] == "config.thread_id"
    assert len(alice.get("/runs")["items"]) == 2


def test_paging_has_no_gap_or_duplicate_while_rows_are_added(alice):
    def add(count, graph="large"):  # Runs that are accepted together have the same time.
        batch = [{"assistant_id": graph, "input": {"log": [next(orders)]}} for _ in range(count)]
        alice.http.post("/runs/batch", json=batch).raise_for_status()
        eventually(lambda: all(it["status"] == "waiting" for it in alice.get("/runs")["items"]))

    orders = map(str, range(1000))
    add(5)
    add(5, "asking")
    for path, graph in (("/runs", "large"), ("/approvals", "large"), ("/effects", "large"), ("/questions", "asking")):
        whole = alice.get(path)["items"]
        assert [it["created_at"] for it in whole] == sorted((it["created_at"] for it in whole), reverse=True)
        assert ids(alice.all(path, partial(add, 1, graph), limit=3)) == ids(whole)
        assert len(alice.get(path)["items"]) > len(whole)

    runs = alice.get("/runs")["items"]
    assert alice.get("/runs", limit=len(runs))["next"] is None
    assert alice.get("/runs", thread=runs[3]["thread"])["items"] == [runs[3]]
    assert alice.get("/runs", id_prefix=runs[3]["id"][:12])["items"] == [runs[3]]
    assert alice.get("/runs", status="failed") == {"items": [], "next": None}


def test_history_and_forks(server, alice, service):
    first = alice.start("small", "A")
    thread = first["thread"]
    history = alice.get("/checkpoints", thread=thread)["items"]
    assert [it["next"] for it in history] == [[], ["pay"], ["__start__"]]
    assert list(alice.all("/checkpoints", thread=thread, limit=1)) == history
    alice.get("/checkpoints", 404, thread=thread, cursor="absent")
    before = history[1]["id"]
    assert alice.get("/ids", thread=thread[:8], checkpoint=before[:-2]) == {"thread": thread, "checkpoint": before}
    assert thread not in Client(server, "bob").get("/ids", 404, thread=thread[:8])["detail"]

    fork = alice.post("/forks", thread=thread, checkpoint=before, update={"log": ["x"]}, as_node="__start__", wait=True)
    assert (fork["output"], service.count()) == ({"log": ["A", "x", {"number": 1}]}, 1)
    assert ids(alice.get("/runs", thread=thread)["items"]) == [fork["id"], first["id"]]
    assert [it["status"] for it in alice.http.get(f"/threads/{thread}/runs").json()] == ["success"] * 2
    alice.post("/forks", 404, thread=thread, checkpoint="absent")
    alice.post("/forks", 422, thread=thread, checkpoint=before, update={"log": []}, as_node="absent")

    waiting = alice.start("large", "B", thread="t")
    alice.start("large", "C", thread="t", expect=409)
    assert alice.start("large", "C", thread="t", supersede=True)["status"] == "waiting"
    assert alice.get(f"/runs/{waiting['id']}")["status"] == "cancelled"
    alice.http.delete(f"/threads/{thread}").raise_for_status()
    assert alice.get(f"/runs/{first['id']}")["effects"][0]["status"] == "committed"


def events_in(lines, until):
    for line in lines:
        if line.startswith("data: "):
            yield (event := json.loads(line.removeprefix("data: ")))
            if event["kind"] == until:
                return


def test_events_and_their_stream(server, alice):
    run = alice.post("/runs", graph="agent", thread="t", input=HELLO, wait=True)
    follow = partial(alice.http.stream, "GET", "/v1/events/stream?thread=t&cursor=1")
    with follow() as reply:
        lines = reply.iter_lines()
        streamed = list(events_in(lines, "run.waiting"))
        alice.post(f"/approvals/{run['approvals'][0]['id']}/approve")
        streamed += events_in(lines, "run.succeeded")

    events = list(alice.all("/events", thread="t", limit=2))
    assert [it["seq"] for it in events] == list(range(1, len(events) + 1))
    assert [it for it in streamed if it["kind"] != "token"] == events[1:]
    assert "effect.committed" in [it["kind"] for it in events]
    other = alice.start("asking", thread="t")
    assert alice.get("/events", thread="t", run=run["id"])["items"] == [it for it in events if it["run_id"]]
    assert {it["run_id"] for it in alice.get("/events", thread="t", cursor=len(events))["items"]} == {other["id"]}

    with follow(headers={"last-event-id": str(len(events))}) as reply:
        lines = reply.iter_lines()
        assert next(it for it in lines if it.startswith("id: ")) == f"id: {len(events) + 1}"
        list(events_in(lines, "run.waiting"))
        server.revoke(alice.http.headers["x-api-key"])
        rest = list(islice(lines, 4))  # With no further event to prompt it.
        assert rest[1] == "event: error"
        assert (json.loads(rest[2].removeprefix("data: "))["error"], list(lines)) == ("unauthenticated", [])


def test_an_approver_who_cannot_read_a_run_is_not_given_its_state(serve_on, sqlite_db, service):
    def build():
        return agent([make_refund(service, approve=True, role="finance")], call("refund", order="A1", cents=50))

    server = serve_on(sqlite_db, build)
    alice, bob = server.http(server.key("alice")), server.http(server.key("bob", "finance"))
    [approval] = alice.post("/v1/runs", json={"input": {"messages": ["s3cret"]}, "wait": True}).json()["approvals"]

    decided = bob.post(f"/v1/approvals/{approval['id']}/approve", json={"wait": True})

    assert (decided.json()["status"], "s3cret" in decided.text) == ("succeeded", False)
