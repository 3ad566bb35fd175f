"""Each way into a server takes the attempt that a resolution speaks of, and refuses a stale one."""

import json

import pytest
from websockets.sync.client import connect

from tests.cli.command import Project, suggested
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.server import HELLO
from tests.support.service import eventually


@pytest.fixture
def server(serve, service):
    def time_out():
        raise TimeoutError

    return serve(lambda: agent([make_refund(service, then=time_out)], call("refund", order="A1", cents=5)))


@pytest.mark.parametrize("named", [{}, {"attempt": 1}], ids=["bare", "named"])
def test_a_repeated_request_sends_nothing_more(server, service, named):
    http, sdk = server.http(), server.sdk()
    thread = sdk.threads.create()["thread_id"]
    [shown] = sdk.runs.wait(thread, "agent", input=HELLO)["__interrupt__"]
    path, again = f"/v1/effects/{shown['id']}/resolve", {"outcome": "never_applied", **named}

    assert http.post(path, json={**again, "wait": True}).json()["effects"][0]["attempts"] == 2
    refused = http.post(path, json={**again, "wait": True})

    assert (refused.status_code, service.count()) == (409, 2)
    assert (refused.json()["code"], shown["value"]["attempt"]) == ("stale_attempt", 1)
    assert sdk.threads.get_state(thread)["interrupts"][0]["value"]["attempt"] == 2
    assert {http.post(path, json={**again, "attempt": it}).status_code for it in (0, "2", True, 2.5)} == {422}
    with connect(f"ws://127.0.0.1:{server.port}/v1/ws", proxy=None) as socket:

        def resolve(**given):
            socket.send(json.dumps({"action": "resolve", "payload": {"id": shown["id"], **again, **given}}))
            return json.loads(socket.recv(30))

        assert resolve()["payload"]["code"] == "stale_attempt"
        assert resolve(attempt=2)["action"] == "accepted"
    eventually(lambda: service.count() == 3)


def test_the_suggested_command_can_be_repeated_safely(server, service, tmp_path):
    command = Project(tmp_path)
    waiting = command("run", "Hello", "--url", server.url).exits(3)
    resend = suggested(waiting, r"resolve \w+ never-applied")

    again = command(*resend).exits(3)
    command(*resend).refuses(5, "attempt 2")

    assert service.count() == 2
    command(*suggested(again, r"resolve \w+ never-applied")).exits(3)
    assert service.count() == 3
