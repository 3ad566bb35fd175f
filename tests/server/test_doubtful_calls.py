"""Seeing and answering a doubtful call through a server."""

import json
import uuid
from copy import copy
from functools import partial

import pytest

from tests.cli.command import Project, suggested
from tests.server.background.test_webhooks import listen, settings  # noqa: F401
from tests.server.desks import desks, on_both_databases
from tests.server.mcp.test_mcp import state, use
from tests.support.doubtful import refunded, refunding, start
from tests.support.server import APPROVE, REJECT, refusal
from tests.support.service import eventually

# The verb, what the calls of a1 and b1 get, and what is sent besides A1 and B1.
ANSWERS = [("approve", [3, 4], ["a1", "b1"]), ("same", [1, 2], []), ("reject", ["rejected"] * 2, [])]


shared, desk = desks(refunding)


@pytest.fixture
def server(desk):
    """The module's server, with the keys and the first refunds of this test's tenant."""
    server, key = copy(desk.server), partial(desk.server.key, tenant=desk.tenant)
    server.alice, server.olga = key("alice"), key("olga", "operator")
    server.sent = [it["id"] for it in start(server.http(key("carol")), "A1", "B1")["effects"]]
    return server


@on_both_databases
def test_an_operator_answers_each_call_and_the_requester_cannot(server, service):
    alice, olga = server.http(server.alice), server.http(server.olga)
    run = start(alice, "a1", "b1")
    [asked] = run["approvals"]
    path = f"/v1/approvals/{asked['id']}"
    assert (asked["doubtful"], [(it["id"], it["arguments"]) for it in asked["already_sent"]]) == (
        True,
        [(server.sent[0], None)],
    )
    assert alice.get(path).json()["already_sent"][0]["arguments"] is None
    for shown in (olga.get(path).json(), *olga.get("/v1/approvals").json()["items"]):
        assert shown["already_sent"][0]["arguments"] == {"order": "A1", "cents": 5}
    assert [alice.post(f"{path}/{verb}").status_code for verb, *_ in ANSWERS] == [403] * 3
    assert olga.post(f"{path}/same", json={"effect": server.sent[1]}).json()["code"] == "which_effect"

    [second] = olga.post(f"{path}/same", json={"reason": "A typo", "wait": True}).json()["approvals"]
    assert olga.post(f"{path}/approve").json()["code"] == "already_decided"
    olga.post(f"/v1/approvals/{second['id']}/approve", json={"wait": True}).raise_for_status()

    assert alice.get(f"/v1/runs/{run['id']}").json()["output"]["receipts"] == [1, 3]
    assert refunded(service) == ["A1", "B1", "b1"]
    [same] = olga.get("/v1/approvals", params={"status": "same"}).json()["items"]
    assert (same["same_as"], same["decided_by"], same["reason"]) == (server.sent[0], "olga", "A typo")
    waits = [it for it in olga.get(f"/v1/traces/{run['id']}").json()["spans"] if it["kind"] == "approval"]
    assert [it["end"] is not None for it in waits] == [True, True]


@pytest.mark.parametrize(("verb", "receipts", "more"), ANSWERS)
@on_both_databases
def test_one_answer_covers_the_node_on_a_route(server, service, verb, receipts, more):
    [asked] = start(server.http(server.alice), "a1", "b1")["approvals"]

    run = server.http(server.olga).post(
        f"/v1/approvals/{asked['id']}/{verb}", json={"rest_of_node": True, "wait": True}
    )

    assert (run.json()["output"]["receipts"], refunded(service)) == (receipts, ["A1", "B1", *more])


@pytest.mark.parametrize(("verb", "receipts", "more"), ANSWERS)
@on_both_databases
def test_one_answer_covers_the_node_on_the_websocket(server, service, join, verb, receipts, more):
    run = start(server.http(server.alice), "a1", "b1")
    alice, olga = join(server, server.alice), join(server, server.olga)
    for client, arguments in ((alice, None), (olga, {"order": "A1", "cents": 5})):
        client.ask("subscribe", thread=run["thread"])
        asked = client.until("approval", change="requested")["approval"]
        assert (asked["doubtful"], asked["already_sent"][0]["arguments"]) == (True, arguments)
    assert alice.ask(verb, id=asked["id"])["status"] == 403

    assert olga.ask(verb, id=asked["id"], rest_of_node=True)["run_id"] == run["id"]

    alice.until("run_ended", status="succeeded")
    change = {"approve": "approved", "reject": "rejected"}.get(verb, verb)
    assert alice.until("approval", change=change)["approval"]["rest_of_node"] is True
    assert any(it["payload"].get("change") == "reworded" for it in alice.pushed) == (verb == "same")
    assert server.http(server.alice).get(f"/v1/runs/{run['id']}").json()["output"]["receipts"] == receipts
    assert refunded(service) == ["A1", "B1", *more]


@on_both_databases
def test_no_resume_decides_a_doubtful_call_even_an_operators(server, service):
    sdk = server.sdk(server.olga)
    thread = sdk.threads.create()["thread_id"]
    [shown] = sdk.runs.wait(thread, "agent", input={"orders": ["a1"]})["__interrupt__"]
    at = sdk.threads.get_state(thread)["checkpoint"]

    assert "action_requests" not in shown["value"]  # A stock front end would offer a plain Approve.
    assert (shown["value"]["doubtful_call"], shown["value"]["args"]) == ("refund", {"order": "a1", "cents": 5})
    for resume, where in ((APPROVE, None), (APPROVE, at), ({shown["id"]: APPROVE}, None), ({shown["id"]: REJECT}, at)):
        problem = refusal(sdk.runs.wait, thread, "agent", command={"resume": resume}, checkpoint=where)
        assert (problem["status"], f"/v1/approvals/{shown['id']}/same" in problem["detail"]) == (409, True)
        assert "decisions" not in problem["detail"]
    assert sdk.runs.wait(thread, "agent", input=None)["__interrupt__"] == [shown]

    server.http(server.olga).post(f"/v1/approvals/{shown['id']}/same", json={"wait": True}).raise_for_status()
    assert (sdk.threads.get_state(thread)["values"]["receipts"], refunded(service)) == ([1], ["A1", "B1"])


def test_the_command_shows_the_doubt_and_answers_it(serve, service, tmp_path):
    server, command = serve(lambda: refunding(service, role="finance")), Project(tmp_path)
    alice = server.http(server.key("alice"))
    command.env = {"COUNTERFOIL_URL": server.url, "COUNTERFOIL_API_KEY": server.key("bob", "finance")}
    [_, other] = start(alice, "A1", "B1")["effects"]
    start(alice, "a1")
    command(*suggested(command("approvals").exits(0), "approve")).exits(0)
    run = start(alice, "A1 ", "b1")

    listed = command("approvals").exits(0)
    for words in ("doubtful", '"order": "A1"', '"order": "a1"', "They differ in: order", "finance, or an operator"):
        assert words in listed.out
    same = suggested(listed, "same")[:2]
    command(*same).refuses(2, "--as")
    command(*same, "--as", other["id"][:8]).refuses(2, "--as")
    [original] = [
        it["id"] for it in command("approvals", "--json").json()[0]["already_sent"] if it["arguments"]["order"] == "A1"
    ]
    [second] = command(*same, "--as", original[:8], "--json").json(3)["approvals"]
    command("reject", second["id"], "--rest-of-node").exits(0)

    assert alice.get(f"/v1/runs/{run['id']}").json()["output"]["receipts"] == [1, "rejected"]
    assert refunded(service) == ["A1", "B1", "a1"]
    decided = command("approvals", "--status", "all").exits(0).out
    assert (f"the same as effect {original[:8]}" in decided, "covers the rest of the node pay" in decided) == (
        True,
        True,
    )


async def test_webhooks_metrics_and_an_mcp_client_are_told_of_the_doubt(serve, service, listen):  # noqa: F811
    listener = listen()
    server = serve(lambda: refunding(service), env=settings(listener))
    http = server.http()
    start(http, "A1")
    assert 'counterfoil_calls_doubtful{tenant="default"} 0.0' in http.get("/metrics").text

    [wait] = state(await use(server, None, "agent", {"orders": ["a1"]}, uuid.uuid4().hex))["waiting_for"]

    assert (wait["kind"], wait["details"]["doubtful"]) == ("approval", True)
    assert 'counterfoil_calls_doubtful{tenant="default"} 1.0' in http.get("/metrics").text
    [needed] = eventually(lambda: [it["data"] for it in listener.verified(2) if it["type"] == "approval.needed"])
    assert (needed["approval"], needed["doubtful"], "A1" in json.dumps(needed)) == (wait["id"], True, False)
    http.post(f"/v1/approvals/{wait['id']}/same").raise_for_status()
    assert 'counterfoil_calls_doubtful{tenant="default"} 0.0' in http.get("/metrics").text
