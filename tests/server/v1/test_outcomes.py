"""What an approver can open of an action that she approved, and what an operator is given to settle it by."""

import subprocess
import sys

import pytest

from tests.cli.command import environment
from tests.server.desks import desks, on_both_databases
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.shop import POLICY, SECRET, ask, shop


def graphs(service):
    refund = make_refund(service, name="repay", approve=True, role="finance")
    return shop(service) | {"plain": pipeline(("pay", lambda _: refund("A1", 5) and None))}


shared, desk = desks(graphs, POLICY)


def as_user(desk, name, role):
    return desk.server.http(desk.server.key(name, role, tenant=desk.tenant))


@pytest.fixture
def bob(desk):
    return as_user(desk, "bob", "finance")


def approved(desk, bob, order):
    approval = ask(desk, order)
    bob.post(f"/v1/approvals/{approval['id']}/approve", json={"wait": True}).raise_for_status()
    return approval


@on_both_databases
@pytest.mark.parametrize(("order", "status"), [("paid", "done"), ("lost", "unknown")])
def test_her_role_opens_the_run_and_the_effect_but_not_the_conversation(desk, bob, order, status):
    it, lee = approved(desk, bob, order), as_user(desk, "lee", "legal")
    effect, run = f"/v1/effects/{it['effect_id']}", f"/v1/runs/{it['run_id']}"
    hers = [f"/v1/approvals/{it['id']}", run, effect, f"{effect}/background"]
    closed = [f"{run}/{end}" for end in ("graph", "budget", "undo")]
    closed += [f"{effect}/undo", *(f"/v1/{end}?thread={it['thread']}" for end in ("events", "checkpoints"))]

    replies = [bob.get(path).raise_for_status() for path in hers]

    assert (replies[0].json()["outcome"]["status"], replies[1].json()["limited"]) == (status, True)
    assert [SECRET in reply.text for reply in replies] == [False] * 4
    assert SECRET in desk.server.http(desk.key).get(run).text
    assert {bob.get(path).status_code for path in closed} | {lee.get(path).status_code for path in hers} == {403}
    assert {bob.post(path).status_code for path in (f"{run}/cancel", f"{run}/undo", f"{effect}/undo")} == {403}


def test_an_editor_can_follow_her_change_to_another_role_but_not_decide_it(desk, bob):
    first = f"/v1/approvals/{ask(desk, 'paid')['id']}"
    bob.post(f"{first}/approve", json={"arguments": {"cents": 60_000}})

    second = f"/v1/approvals/{bob.get(first).json()['outcome']['replaced_by']}"

    assert (bob.get(second).json()["role"], bob.post(f"{second}/approve").status_code) == ("director", 403)


def test_one_that_an_edit_of_the_state_voids_says_so_and_names_the_next(desk, bob):
    chat = desk.chat("plain")
    [first] = chat.pause({"log": []})

    chat.edit({"log": ["edited"]})
    [second] = chat.pause(None)

    outcome = bob.get(f"/v1/approvals/{first['id']}").json()["outcome"]
    assert (outcome["reason"], outcome["replaced_by"]) == ("The thread's state was edited.", second["id"])


def test_the_schemas_of_a_change_and_of_a_result(desk, bob):
    it = approved(desk, bob, "lost")

    schemas = bob.get(f"/v1/approvals/{it['id']}/background").json()["schemas"]
    result = bob.get(f"/v1/effects/{it['effect_id']}/background").json()["result_schema"]

    assert schemas == {"cents": {"type": "integer", "exclusiveMinimum": 0}}
    assert (result["required"], result["properties"]["number"]["type"]) == (["number"], "integer")


def test_she_sees_who_settled_it_and_why_and_a_callback_is_no_operator(desk, bob):
    olga, bank = as_user(desk, "olga", "operator"), as_user(desk, "bank", "service")
    by_bank, by_olga = (f"/v1/effects/{approved(desk, bob, order)['effect_id']}" for order in ("slow 1", "slow 2"))

    bank.post("/v1/completions", json={"reference": "r1", "outcome": "declined"})
    olga.post(f"{by_olga}/resolve", json={"outcome": "declined", "reason": "I rang them."})

    first, second = (bob.get(f"{path}/background").json() for path in (by_bank, by_olga))
    assert (first["is_refused"], first["settlements"], second["is_refused"]) == (True, [], False)
    assert [(it["said"], it["by"], it["reason"]) for it in second["settlements"]] == [
        ("declined", "olga", "I rang them.")
    ]
    assert bob.get(by_bank).json()["error"]["message"] == "The service declined it."


def test_only_a_reader_of_its_run_is_told_why_an_undo_is_stuck(desk, bob):
    path = f"/v1/effects/{approved(desk, bob, 'regretted')['effect_id']}/background"
    readers = desk.server.http(desk.key), bob, as_user(desk, "ada", "auditor")

    found = [it.get(path).json() for it in readers]

    assert "The shop is closed." in found[0]["stuck_undo"]["why"]
    assert [it["stuck_undo"]["why"] for it in found[1:]] == [None, None]
    assert [it["may_undo"] for it in found] == [True, False, False]


def test_the_command_says_what_came_of_each(desk, bob, tmp_path):
    for order in ("paid", "refused"):
        approved(desk, bob, order)
    command = [sys.executable, "-m", "counterfoil", "approvals", "--status", "used", "--url", desk.server.url]

    done = subprocess.run(
        command, env=environment(COUNTERFOIL_API_KEY=desk.key), cwd=tmp_path, capture_output=True, text=True
    )

    assert "The service refused it. The card has expired." in done.stdout, done.stderr
    assert 'It was done. Result: {"number": 1}' in done.stdout
