"""An approver who may not read a thread is shown the same of it, whichever way they decide."""

import json
import subprocess
import sys

import pytest
from langgraph.types import interrupt
from websockets.sync.client import connect

from counterfoil import App, Declined, Principal, effect
from tests.cli.command import environment
from tests.server.desks import desks, on_both_databases
from tests.support.agents import ALICE, FINANCE, OPERATOR, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, REJECT, refusal

SECRET = "PRIVATE"
ENDINGS = ("finishes", "fails", "asks", "needs legal", "needs finance")


def graph(service):
    mail, refund = make_mail(service), make_refund(service, approve=True, role="finance")

    @effect(key=None, approve=True, role="legal")
    def sue(whom: str) -> None: ...

    def pay(state):
        mail(SECRET)
        try:
            refund("A1", 5)
        except Declined:
            return {"log": ["declined"]}

    def end(state):
        return {
            "finishes": lambda: {"log": [SECRET]},
            "fails": lambda: int(SECRET),
            "asks": lambda: interrupt(SECRET),
            "needs legal": lambda: sue(SECRET),
            "needs finance": lambda: refund("A2", 5),
        }[state["log"][0]]()

    return pipeline(pay, end)


shared, desk = desks(lambda service: {"agent": graph(service)})


def status_after(ending):
    return {"finishes": "succeeded", "fails": "failed"}.get(ending, "waiting")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("verb", ["approve", "reject"])
def test_from_the_library(db, service, verb, ending):
    with App(graph(service), db) as app:
        [approval] = app.start({"log": [ending, SECRET]}, by=ALICE, request_id=SECRET).approvals

        run = getattr(app, verb)(approval.id, by=FINANCE)

        assert SECRET in repr(app.run(run.id, by=ALICE))
    assert (run.status, run.output, SECRET in repr(run)) == (status_after(ending), None, False)
    assert (run.effects[0].id, bool(run.effects[0].result)) == (approval.effect_id, verb == "approve")
    assert [it.arguments["order"] for it in run.approvals] == ["A2"] * (ending == "needs finance")


@pytest.mark.parametrize(
    "by", [Principal("alice", roles={"finance"}), Principal("olga", roles={*OPERATOR.roles, "finance"})]
)
def test_one_who_may_read_the_thread_gets_the_whole_run(sqlite_db, service, by):
    with App(graph(service), sqlite_db) as app:
        run = app.approve(app.start({"log": ["finishes"]}, by=ALICE).approvals[0].id, by=by)

        assert (run, run.output) == (app.run(run.id, by=ALICE), {"log": ["finishes", SECRET]})


@pytest.fixture
def key(desk):
    return desk.server.key("bob", "finance", tenant=desk.tenant)


def paused(desk, ending):
    chat = desk.chat("agent")
    [shown] = chat.pause({"log": [ending, SECRET]}, metadata={"topic": SECRET})
    return chat, shown["id"]


def assert_limited(result, ending):
    assert SECRET not in json.dumps(result)
    assert list(result) == {"fails": ["__error__"], "needs finance": ["__interrupt__"]}.get(ending, [])


@pytest.mark.parametrize("ending", ENDINGS)
class TestThroughTheServer:
    @on_both_databases
    def test_by_waiting_and_joining(self, desk, key, service, ending):
        (chat, id), bob = paused(desk, ending), desk.server.http(key)

        reply = bob.post(
            f"/threads/{chat.id}/runs/wait", json={"assistant_id": "agent", "command": {"resume": {id: APPROVE}}}
        )

        assert_limited(reply.json(), ending)
        assert bob.get(reply.headers["location"]).json() == reply.json()
        assert SECRET not in bob.get(f"{reply.headers['content-location']}/stream").text
        assert SECRET in desk.server.http(desk.key).get(reply.headers["location"]).text
        assert service.count("refund") == 1

    def test_by_streaming(self, desk, key, ending):
        (chat, id), bob = paused(desk, ending), desk.server.sdk(key)
        modes = ["values", "debug", "checkpoints", "tasks", "events"]

        first, *rest = bob.runs.stream(chat.id, "agent", command={"resume": {id: REJECT}}, stream_mode=modes)

        assert (first.event, SECRET in repr(rest)) == ("metadata", False)
        assert [it.event for it in rest] == {"fails": ["error"], "needs finance": ["values"]}.get(ending, [])
        assert [it[:2] for it in bob.runs.join_stream(chat.id, first.data["run_id"])] == [
            it[:2] for it in (first, *rest)
        ]

    def test_under_v1(self, desk, key, ending):
        _, id = paused(desk, ending)

        reply = desk.server.http(key).post(f"/v1/approvals/{id}/approve", json={"wait": True})

        assert (reply.json()["status"], SECRET in reply.text) == (status_after(ending), False)
        assert reply.json()["effects"][0]["status"] == "committed"


def test_over_the_websocket(desk, key):
    _, id = paused(desk, "fails")
    with connect(
        f"ws://127.0.0.1:{desk.server.port}/v1/ws", additional_headers={"x-api-key": key}, proxy=None
    ) as socket:
        socket.send(json.dumps({"action": "approve", "payload": {"id": id}}))

        assert json.loads(socket.recv(30))["payload"].keys() == {"run_id", "thread", "status", "trace_id"}


def test_with_the_command(desk, key, tmp_path):
    _, id = paused(desk, "needs legal")
    command = [sys.executable, "-m", "counterfoil", "approve", id, "--url", desk.server.url, "--json"]

    done = subprocess.run(
        command, env=environment(COUNTERFOIL_API_KEY=key), cwd=tmp_path, capture_output=True, text=True
    )

    assert (json.loads(done.stdout)["status"], SECRET in done.stdout + done.stderr) == ("waiting", False)


def test_a_refusal_names_nothing_else_of_the_thread(desk, key):
    chat, id = paused(desk, "needs legal")
    bob = chat.by(desk.server.sdk(key))
    bob.resume({id: APPROVE})

    problem = bob.refused({id: APPROVE})

    assert (problem["code"], chat.interrupts[0]["id"] in problem["detail"]) == ("already_decided", False)


def test_a_webhook_is_no_way_to_the_state(serve, service):
    hook = f"http://127.0.0.1:{service.port}/hook"
    server = serve(lambda: graph(service), env={"COUNTERFOIL_WEBHOOK_HOSTS": f"127.0.0.1:{service.port}"})
    alice, bob = server.sdk(server.key("alice")), server.sdk(server.key("bob", "finance"))
    [shown] = alice.runs.wait("t", "agent", input={"log": ["finishes"]}, if_not_exists="create")["__interrupt__"]

    problem = refusal(bob.runs.create, "t", "agent", command={"resume": {shown["id"]: APPROVE}}, webhook=hook)

    assert (problem["status"], problem["detail"].startswith("webhook:"), service.count("refund")) == (403, True, 0)
